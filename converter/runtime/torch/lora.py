"""PEFT's LoRA layers within a converted model, whose adapters its library may add, scale, disable or remove.

The engine computes `x @ A.T @ B.T * scaling` for the one adapter that was active when it was converted,
with `A` and `B` as inputs. Whatever is active now is written in that form: the adapters' ranks are put
side by side, their scalings go into `B`, and zeros fill what is left of the rank.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import torch
from torch import nn

from ...core.aliases import Json, Raw
from ...core.errors import InputError
from ...ir.compat import private

Tensors = dict[str, torch.Tensor]


def layers_in(model: nn.Module) -> dict[str, Raw]:
    return {path: layer for path, layer in model.named_modules() if "lora_A" in vars(layer)["_modules"]}


def active(layer: Raw) -> dict[str, float]:
    """The scaling of each adapter that takes part in a call."""
    names = () if layer.disable_adapters or layer.merged else layer.active_adapters
    return {name: layer.scaling[name] for name in names if name in layer.scaling}


def as_converted(model: nn.Module) -> dict[str, Json]:
    """For each LoRA layer of PEFT, by its path, the scalings that are built into the engine."""
    return {
        path: active(layer) for path, layer in layers_in(model).items() if hasattr(layer, "active_adapters")
    }


def signature(layers: Mapping[str, Raw]) -> list[object]:
    """It changes with all that `weights` reads, but for what `Watch` notices."""
    return [
        (path, name, scaling, [private.version(w) for w in _matrices(layer, name) if type(w) is nn.Parameter])
        for path, layer in layers.items()
        for name, scaling in active(layer).items()
    ]


def _matrices(layer: Raw, adapter: str) -> Iterator[torch.Tensor]:
    return (table[adapter].weight for table in (layer.lora_A, layer.lora_B) if adapter in table)


def weights(
    layers: Mapping[str, Raw], converted: Mapping[str, Json], now: Mapping[str, torch.Tensor]
) -> Tensors:
    """The engine's inputs for these layers. `now` has its swappable weights by name."""
    found = Tensors()
    for path in {**converted, **layers}:
        built, wanted = converted.get(path, {}), active(layers[path]) if path in layers else {}
        names = [f"{path}.lora_{side}.{adapter}.weight" for adapter in built for side in "AB"]
        if wanted == built and not any(name in now for name in names):
            continue
        if len(built) != 1 or not all(name in now for name in names) or not all(built.values()):
            raise InputError(
                f"The adapters of {path!r} have changed, but the engine has no swappable LoRA there. "
                "Convert with one active adapter in all the layers that a LoRA may reach, and "
                "swappable=['*.lora_*']."
            )
        a, b = (torch.zeros_like(now[name], dtype=torch.float32) for name in names)
        start = 0
        for adapter, scaling in wanted.items():
            _require_plain(path, layers[path], adapter, wanted == built)
            down, up = (weight.detach().float().cpu() for weight in _matrices(layers[path], adapter))
            if (end := start + len(down)) > len(a):
                raise InputError(
                    f"The adapters of {path!r} have a rank of {end} together, and the engine has room for "
                    f"{len(a)}. Unload one, or convert with an adapter of a higher rank."
                )
            a[start:end], b[:, start:end], start = down, up * (scaling / next(iter(built.values()))), end
        found |= dict(zip(names, (a, b)))
    return found


def _require_plain(path: str, layer: Raw, adapter: str, unchanged: bool) -> None:
    variants: Collection[str] = getattr(layer, "lora_variant", ())
    if not unchanged and (variants or layer.lora_B[adapter].bias is not None):
        raise InputError(
            f"An adapter of {path!r} is DoRA or has a bias, so it cannot be swapped in. Convert with it."
        )
