"""Programs whose tensors live in host memory, and pass through the GPU in tiles."""
