"""One loaded engine: its contexts, CUDA graphs and compiled kernels. It knows of no tensor library."""
