"""Transformers' mixtures of experts, without the sorting that PyTorch's grouped product needs.

Each sort is dozens of kernels, and our operator for experts takes its rows in any order.
"""

from __future__ import annotations

from transformers.integrations import moe

from converter import trace_as

trace_as(moe.grouped_mm_experts_forward)(moe.batched_mm_experts_forward)
