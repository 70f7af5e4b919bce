"""The functions of `steps.py` as modules to convert, each with its inputs."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Sequence

import torch
from torch import nn

from ...capture import (
    Adapter,
    WithCalls,
)
from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.spec import Input
from ...runtime.torch.generation.cache import Tensors
from ...runtime.torch.generation.layout import CacheLayout
from . import steps
from .probing import random_tokens
from .real_calls import filled


@dataclasses.dataclass(frozen=True)
class ModelPart:
    module: nn.Module
    inputs: dict[str, Input]
    #: The inputs that belong to the cache, and stay in place from one token to the next.
    steady: Collection[str] = ()
    calls: Sequence[Tensors] = ()
    calibration: Sequence[Tensors] | None = None

    @property
    def input_shape(self) -> WithCalls:
        return WithCalls(self.inputs, [{name: call[name] for name in self.inputs} for call in self.calls])


def parts_of(model: Raw, layout: CacheLayout, source: Input | None, found: Tensors) -> dict[str, ModelPart]:
    length, dtype = layout.max_tokens, getattr(torch, layout.dtype)

    def rows(*sizes: int | tuple[int, int, int], axis: str = "", **given: Raw) -> Input:
        """A tuple is the least, usual and greatest size of `axis`."""
        ends = [
            (1, layout.max_batch, layout.max_batch),
            *((n,) * 3 if isinstance(n, int) else n for n in sizes),
        ]
        names = {0: "batch"} | {i + 1: axis for i, n in enumerate(sizes) if axis and not isinstance(n, int)}
        low, usual, high = zip(*ends)
        return Input(min=low, opt=usual, max=high, axes=names, **given)

    most = 1 if layout.recurs else length
    new, slots = (1, 1, most), (layout.slots_for(1), layout.slots_for(1), length)
    # The examples reach the last position, which a model with a shorter table of positions refuses.
    decoder = {
        "input_ids": rows(new, axis="tokens", example=random_tokens(model, layout.max_batch, most)),
        "mask": rows(slots, axis="slots", example=torch.arange(length)[None] != slots[0] // 3 + 1),
        "start": Input(example=torch.tensor(length - 1)),
        **{n: rows(heads, length, width, dtype=dtype) for n, (heads, width) in layout.widths.items()},
        **{name: rows(*shape, dtype=getattr(torch, own)) for name, (own, shape) in layout.states.items()},
    }
    if layout.takes_positions:
        places = on_axes(layout, torch.arange(length).flip(0)[None, :most])
        decoder["position_ids"] = rows(new, *places.shape[2:], axis="tokens", example=places)
    if layout.marks_images:
        decoder["token_type_ids"] = rows(new, axis="tokens", example=torch.arange(most)[None] // 3 % 2)
    if layout.embeds:
        decoder["embeds"] = rows(new, layout.embeds, axis="tokens", dtype=dtype)
        decoder["replaced"] = rows(new, axis="tokens", example=torch.arange(most)[None] % 2 == 0)
    if layout.most_logits > 1:
        decoder["last"] = Input(
            min=(1,), opt=(1,), max=(layout.most_logits,), dtype=torch.bool, axes={0: "scored"}
        )
    parts, crossed = {}, {}
    for name, (_, arguments) in layout.towers.items():
        fixed = {key: torch.tensor([layout.fixed[key]]) for key in arguments if key in layout.fixed}
        given = {
            k: Input(example=_own_floats(model, found[f"{name}.{k}"])) for k in arguments if k not in fixed
        }
        parts[name] = ModelPart(Adapter(model, _with(steps.tower, name, fixed)), given)
    if source:
        text = layout.source_mask == "takes"
        sizes = [
            low if low == high else (low, usual, high)
            for low, usual, high in zip(source.min, source.opt, source.max)
        ]
        if not text and any(isinstance(size, tuple) for size in sizes[1:]):
            raise InputError(f"source= must be one shape, as the encoder takes {layout.source}.")
        span = sizes[1] if text else found["hidden"].shape[1]
        example = None if source.example is None else source.example[:1]
        given = {
            "source": rows(
                *sizes[1:], axis="source", example=example, dtype=torch.int64 if text else model.dtype
            )
        }
        encoded = {"hidden": rows(span, found["hidden"].shape[2], axis="source", dtype=found["hidden"].dtype)}
        if text:
            mask = torch.arange(source.max[1])[None].ne(2).long()
            given["source_mask"] = encoded["source_mask"] = rows(span, axis="source", example=mask)
        parts["encoder"] = ModelPart(Adapter(model, steps.encoder), given)
        parts["source"] = ModelPart(Adapter(model, _with(steps.source, layout)), encoded)
        crossed = {name: tensor for name, tensor in found.items() if name != "hidden"}
        decoder |= encoded
        decoder |= {
            n: rows(t.shape[1], span, t.shape[3], axis="source", dtype=dtype) for n, t in crossed.items()
        }
    step = Adapter(model, _with(steps.decoder, layout))
    return parts | {"decoder": ModelPart(step, decoder, ("mask", *crossed))}


def on_axes(layout: CacheLayout, places: torch.Tensor) -> torch.Tensor:
    """Positions that differ from axis to axis, where a token has several."""
    return places[..., None] // torch.arange(1, layout.position_axes + 1) if layout.position_axes else places


def _own_floats(model: Raw, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(model.dtype) if tensor.is_floating_point() else tensor


def _with(step: Callable[..., Tensors], *first: Raw) -> Callable[..., Tensors]:
    return lambda model, **tensors: step(model, *first, **tensors)


def on_real_values(
    part: ModelPart, calls: list[Tensors], tokens: list[Tensors], layout: CacheLayout
) -> ModelPart:
    """The real calls are checked as they are. The examples for other sizes are made of their values."""
    inputs, last = {name: copy.copy(spec) for name, spec in part.inputs.items()}, calls[-1]
    for name, spec in inputs.items():
        if name in layout.widths:
            spec.example = filled(last[name], int(last["start"]))
        elif name == "input_ids":
            spec.example = torch.cat([call["input_ids"][:1] for call in (calls[0], *tokens)], 1)[
                :, : spec.max[1]
            ]
        elif name == "embeds":
            spec.example = calls[0][name]
        elif name == "position_ids":
            last_then_in_order = torch.arange(layout.max_tokens).roll(1)
            spec.example = on_axes(layout, last_then_in_order[None, : spec.max[1]])
        elif name not in ("mask", "start", "source_mask", "replaced", "last", "token_type_ids"):
            spec.example = last[name]
    return dataclasses.replace(part, inputs=inputs, calls=calls)
