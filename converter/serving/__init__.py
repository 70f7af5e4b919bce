"""Saved models in inference servers. Nothing here imports torch."""

from .triton import export_triton

__all__ = ["export_triton"]
