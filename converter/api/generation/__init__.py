"""Converts a model of Transformers for `generate`."""

from .conversion import check, compare, convert, unwrapped, verify

__all__ = ["check", "compare", "convert", "unwrapped", "verify"]
