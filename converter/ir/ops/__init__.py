"""Operators of our own, and definitions of ATen's random ones. Each also runs in PyTorch."""
