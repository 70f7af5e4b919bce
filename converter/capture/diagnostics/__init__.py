"""Errors for models that cannot be traced, or whose tensors cannot be allocated."""
