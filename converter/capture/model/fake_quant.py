"""Makes the `FakeQuantize` modules of torch.ao and torchao traceable, with the scales that they have now."""

from __future__ import annotations

import functools

import torch
from torch import nn

_PARTS = ("fake_quant_enabled", "activation_post_process", "scale", "zero_point", "ch_axis")


def freeze_quantizers(model: nn.Module) -> bool:
    """They branch on flags held in tensors, and go on observing in eval mode. `model` is a private copy.

    Returns whether there were any.
    """
    found = [module for module in _quantizers(model) if "forward" not in vars(module)]
    for module in found:
        module.forward = functools.partial(_quantize, module, bool(module.fake_quant_enabled))
    return bool(found)


def observing(model: nn.Module) -> int:
    """How many quantizers would go on changing their scales in PyTorch."""
    return sum(bool(getattr(module, "observer_enabled", False)) for module in _quantizers(model))


def _quantizers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if all(hasattr(module, part) for part in _PARTS)]


def _quantize(module: nn.Module, enabled: bool, x: torch.Tensor) -> torch.Tensor:
    if not enabled:
        return x
    observer, zero = module.activation_post_process, module.zero_point.int()
    ends = (observer.quant_min, observer.quant_max)
    if module.scale.numel() > 1:
        return torch.fake_quantize_per_channel_affine(x, module.scale, zero, module.ch_axis, *ends)
    return torch.fake_quantize_per_tensor_affine(x, module.scale, zero, *ends)
