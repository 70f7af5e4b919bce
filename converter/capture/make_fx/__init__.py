"""One run of PyTorch's tracer on the CPU, and the user's lines within it."""
