"""Rewrites around attention, after which the builder launches fewer kernels for it."""

from .grouped import share_grouped_heads
from .masks import unfold_masks
from .projections import arrange_projections

__all__ = ["arrange_projections", "share_grouped_heads", "unfold_masks"]
