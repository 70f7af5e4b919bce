"""JetMoE's experts, which it gives their rows by a Python list of counts."""

from __future__ import annotations

import torch
from transformers.models.jetmoe import modeling_jetmoe as jetmoe

from converter import trace_as


@trace_as(jetmoe.JetMoeTopKGating.forward)
def route(gate: jetmoe.JetMoeTopKGating, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The rows stay in their order, and each row's expert takes the place of the counts."""
    logits = gate.layer(x).float()
    scores, choices = logits.topk(gate.top_k, dim=1)
    rows = torch.arange(choices.numel(), device=x.device)
    return rows, rows // gate.top_k, scores.softmax(1).to(x.dtype).flatten(), choices.flatten(), logits


@trace_as(jetmoe.JetMoeParallelExperts.forward)
def experts(layer: jetmoe.JetMoeParallelExperts, x: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    return (layer.weight[choices] @ x[..., None])[..., 0]
