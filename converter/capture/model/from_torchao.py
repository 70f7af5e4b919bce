"""Reads the weights that torchao has quantized.

It hides them in tensor subclasses, many of whose kernels run on one kind of device only. Each layer that is
rebuilt here is compared with torchao's own, as verification then sees only the rebuilt one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn

from ...core.aliases import Raw
from ...core.errors import InputError, warn
from ...ir.compat import private
from ...ir.ops.stored_weights import FP8, Activations, Stored, over_blocks


def _is_torchao(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and type(tensor).__module__.startswith("torchao.")


def _quantized(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Raw]]:
    for path, module in model.named_modules():
        for name, weight in private.own_parameters(module).items():
            if _is_torchao(weight):
                yield path, module, name, weight


def formats_in(model: nn.Module) -> set[str]:
    """Those of its quantized weights."""
    return {_format(weight) for *_, weight in _quantized(model)}


def unpacked(model: nn.Module) -> dict[int, nn.Module]:
    """For each quantized weight, by its id. `install` puts them to use in a copy of the model."""
    found: dict[int, nn.Module] = {}
    for path, module, name, weight in _quantized(model):
        with torch.no_grad(), torch.inference_mode(False):
            found[id(weight)] = _checked(module, weight, f"{path}.{name}".lstrip("."))
    return found


def install(model: nn.Module) -> None:
    """In a copy whose quantized parameters have been replaced by what `unpacked` gave."""
    for module in list(model.modules()):
        parameters = private.own_parameters(module)
        if names := tuple(name for name, value in parameters.items() if isinstance(value, Stored)):
            for name in names:
                module.add_module(f"{name}_stored", parameters.pop(name))
            module.__class__ = _with_stored(module.__class__, names)


@functools.cache
def _with_stored(kind: type[nn.Module], names: tuple[str, ...]) -> type[nn.Module]:
    def dense(name: str) -> property:
        return property(lambda module: getattr(module, f"{name}_stored").dense())

    members: dict[str, object] = {"__module__": kind.__module__, **{name: dense(name) for name in names}}
    if kind.forward is nn.Linear.forward and "weight" in names:
        members["forward"] = lambda self, input: self.weight_stored.times(input, self.bias)
    return type(kind.__name__, (kind,), members)


def _checked(module: nn.Module, weight: Raw, name: str) -> Stored:
    problem = f"{name} is a {type(weight).__name__} of torchao, in a form that cannot be converted"
    cure = "Quantize with Int8WeightOnlyConfig or the like, or convert the float model with weight_only=."
    try:
        codes, scale, offset = _unpack(weight)
        parts = {
            "codes": codes,
            "scale": scale,
            "offset": offset,
            "pre_scale": getattr(weight, "act_pre_scale", None),
        }
        made = Stored(_format(weight), weight.dtype, _activations(weight), **parts)
    except (AttributeError, NotImplementedError, RuntimeError, ValueError) as error:
        raise InputError(f"{problem} ({str(error)[:200]}). {cure}") from None
    if (made.activations or made.pre_scale is not None) and type(module).forward is not nn.Linear.forward:
        raise InputError(f"{problem}: it changes its input, and is not used by a plain nn.Linear. {cure}")
    if weight.ndim == 2:
        x = torch.randn(32, weight.shape[1], generator=torch.Generator().manual_seed(0)).to(weight.dtype)
        try:
            want = F.linear(x.to(weight.device), weight).float().cpu()
        except (AttributeError, AssertionError, ImportError, NotImplementedError, RuntimeError):
            warn(f"torchao cannot run {type(weight).__name__} here, so how it was read could not be checked.")
        else:
            limit = 1e-3 if weight.dtype is torch.float32 and not made.activations else 2e-2
            if not (made.times(x, None).float() - want).norm() <= limit * want.norm():
                raise InputError(f"{problem}: its codes and scales do not give torchao's results. {cure}")
    return made


def _format(weight: Raw) -> str:
    if getattr(getattr(weight, "qdata", None), "dtype", None) is FP8:
        return "fp8"
    target = getattr(weight, "target_dtype", torch.int8)
    return "int4" if type(weight).__name__.startswith("Int4") or f"{target}"[-1] in "1234" else "int8"


def _unpack(weight: Raw) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Codes, scales, and offsets if it is asymmetric."""
    kind, offset = type(weight).__name__, None
    if kind in ("Int4OpaqueTensor", "Int4TilePackedTo4dTensor", "Int4Tensor") and weight.ndim == 2:
        packed = getattr(weight, "scale_and_zero", None)
        parts = (weight.scale, weight.zero_point) if packed is None else packed.unbind(-1)
        blocks = weight.shape[1] // weight.block_size[-1]
        scale, offset = (part.T[: len(weight), :blocks].float() for part in parts)
        # Each kernel packs its codes in its own way, so they are read from its product with the identity.
        rows = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        dense = F.linear(rows, weight).T.float()
        if getattr(weight, "act_pre_scale", None) is not None:
            dense = dense / weight.act_pre_scale
        steps = (dense - over_blocks(offset, dense.shape)) / over_blocks(scale, dense.shape)
        codes = steps.nan_to_num(0).round().clamp(-8, 7).to(torch.int8)
    elif kind in ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor"):
        codes, zero = weight.qdata, getattr(weight, "zero_point", None)
        blocks = [size // block for size, block in zip(codes.shape, weight.block_size)]
        scale = weight.scale.float().reshape(blocks)
        if zero is not None and zero.any():
            offset = (-zero.reshape(blocks) * scale).expand(len(codes), *blocks[1:])
        if codes.dtype not in (torch.int8, FP8):
            raise NotImplementedError(f"TensorRT has no {codes.dtype}")
        if not (scale > 0).all():  # as fp8 has for a row of zeros
            codes = codes.float().nan_to_num(0).mul(over_blocks(scale, codes.shape).sign()).to(codes.dtype)
    else:
        raise NotImplementedError("its layout is unknown")
    return codes, scale.abs().where(scale != 0, 1), offset


def _activations(weight: Raw) -> Activations | None:
    if getattr(weight, "activation_quantization", None) is not None:
        return Activations("int8", per_row=True, symmetric=False, least=torch.finfo(torch.float32).tiny)
    if (given := getattr(weight, "act_quant_kwargs", None)) is None:
        return None
    granularity = type(given.granularity).__name__
    if granularity not in ("PerRow", "PerTensor"):
        raise NotImplementedError(f"its inputs are quantized by {granularity}")
    if _format(weight) == "fp8":
        bounds, tiny = (given.hp_value_lb, given.hp_value_ub), torch.finfo(torch.float32).tiny
        return Activations("fp8", granularity == "PerRow", True, -448, 448, tiny, bounds)
    low, high = (-64, 63) if getattr(given, "reduce_range", False) else (-128, 127)
    fixed = None
    if (scale := getattr(weight, "act_quant_scale", None)) is not None:
        fixed = float(scale), int(weight.act_quant_zero_point or 0)
    symmetric = given.mapping_type.name != "ASYMMETRIC"
    return Activations("int8", granularity == "PerRow", symmetric, low, high, fixed=fixed)
