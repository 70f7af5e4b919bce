"""Engines, with pieces that stay in PyTorch between them."""
