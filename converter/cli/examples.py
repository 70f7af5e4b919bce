"""Completes what was typed after `--input`, once the model is known: photographs, and bare numbers."""

from __future__ import annotations

import dataclasses
import inspect

import torch
from torch import nn

from ..core import images
from ..core.aliases import Json, Raw
from ..core.errors import InputError
from ..core.spec import Input
from ..passes.precision.images import own_preprocessing
from .inputs import Typed


def completed(typed: list[Typed], model: nn.Module | None, mean: Raw, std: Raw) -> tuple[list[Input], Json]:
    """The inputs, and how their photographs were prepared, if there are any."""
    specs, steps = [], None
    for each in typed:
        if each.photograph:
            spec = each.spec or _usual_size(each, model)
            name, dtype = each.name or each.photograph.name, each.dtype or "float32"
            if not images.is_image_shape(spec.opt):
                raise InputError(f"{each.photograph} needs an input with 1, 3 or 4 channels, not {spec.opt}.")
            kind = "uint8" if dtype.endswith("uint8") else "float32"
            steps = images.preprocessing(own_preprocessing(model), mean, std, name, kind, spec.opt)
            example = torch.from_numpy(images.photograph(each.photograph, spec.opt, steps).astype(kind))
            ends: Raw = {"min": spec.min, "opt": spec.opt, "max": spec.max}
            specs.append(Input(**ends, axes=spec.axes, example=example, name=each.name, dtype=each.dtype))
        elif each.number is not None:
            is_shape = each.number > 0 and _takes_tensor(model, each.name or "")
            specs.append(
                Input((each.number,), name=each.name)
                if is_shape
                else Input(value=each.number, name=each.name)
            )
        elif each.spec:
            specs.append(each.spec)
    return specs, steps and dataclasses.asdict(steps)


def _takes_tensor(model: nn.Module | None, name: str) -> bool:
    """By the parameter's annotation, or else its default. Without either, only the first one does."""
    parameters = inspect.signature(model.forward).parameters if model else {}
    if (parameter := parameters.get(name)) is None:
        return True
    if parameter.annotation is not parameter.empty:
        return "Tensor" in str(parameter.annotation)
    return parameter.default is parameter.empty and name == next(iter(parameters))


def _usual_size(typed: Typed, model: nn.Module | None) -> Input:
    config = getattr(model, "config", None)
    if size := (getattr(model, "pretrained_cfg", None) or {}).get("input_size"):
        return Input((1, *size))
    if isinstance(side := getattr(config, "image_size", None), int):
        return Input((1, getattr(config, "num_channels", 3), side, side))
    raise InputError(
        f"The model does not say what size its images have. Give one, as in 1x3x224x224={typed.photograph}."
    )
