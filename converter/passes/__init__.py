"""Rewrites of captured graphs. They need no TensorRT, and their results run in PyTorch."""
