"""Groups of nodes that are lowered together, as the builder then makes fewer or leaner kernels."""
