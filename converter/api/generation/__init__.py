"""Converting Transformers' models for generation."""

from .conversion import check, convert, unwrapped

__all__ = ["check", "convert", "unwrapped"]
