"""The converted model on torch tensors."""
