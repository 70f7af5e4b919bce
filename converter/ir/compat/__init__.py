"""All that depends on PyTorch's internals: the private names that we use, and what we patch."""
