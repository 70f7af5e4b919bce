"""Reads checkpoints in the format of `compressed-tensors`, which vLLM and llm-compressor use.

Transformers loads their layers packed, and expands them in place on the model's first call. Either form is
read here with that library's own code, and the user's model stays as it is.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from ...core.aliases import Raw
from ...core.errors import InputError
from ...ir.compat import private
from ...ir.ops.stored_weights import FP8, Activations, Stored, over_blocks

_FORMATS = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "fp8"}


def _quantized(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, module in model.named_modules():
        if type(vars(module).get("quantization_scheme")).__module__.startswith("compressed_tensors."):
            yield path, module


def _format(settings: Raw) -> str | None:
    return settings and _FORMATS.get((getattr(settings.type, "value", settings.type), settings.num_bits))


def formats_in(model: nn.Module) -> set[str]:
    return {_format(module.quantization_scheme.weights) or "int8" for _, module in _quantized(model)}


def stand_ins(model: nn.Module) -> dict[int, nn.Module]:
    """For each quantized layer, by its id, a plain one whose weight is `Stored`."""
    found = {}
    for path, module in _quantized(model):
        try:
            with torch.no_grad(), torch.inference_mode(False):
                stored = _read(module)
        except NotImplementedError as error:
            raise InputError(
                f"{path} is quantized by compressed-tensors in a form that cannot be converted: {error}. "
                "Use a checkpoint with int4, int8 or fp8 linear layers, or convert the float model with "
                "weight_only=."
            ) from None
        found[id(module)] = layer = nn.Linear(module.in_features, module.out_features, False, "meta").eval()
        bias = None if module.bias is None else nn.Parameter(module.bias.detach().cpu(), False)
        private.own_parameters(layer).update(weight=stored, bias=bias)
    return found


def remove_hook(copy: nn.Module) -> None:
    """That which would expand the layers."""
    for module in copy.modules():
        if (handle := vars(module).pop("ct_decompress_hook", None)) is not None:
            private.member(module, "_forward_pre_hooks").pop(handle.id, None)


def _read(module: Raw) -> Stored:
    from compressed_tensors.compressors import BaseCompressor

    scheme, tensors = module.quantization_scheme, {n: t.cpu() for n, t in module.state_dict().items()}
    hooked = any(private.member(module, hooks) for hooks in ("_forward_hooks", "_forward_pre_hooks"))
    if not isinstance(module, nn.Linear) or scheme.output_activations or hooked:
        raise NotImplementedError("it is no plain linear layer")
    if (format := _format(scheme.weights)) is None:
        raise NotImplementedError("TensorRT has no such weights")
    dtype, tensors["weight_scale"] = tensors["weight_scale"].dtype, tensors["weight_scale"].float()
    if module.quantization_status == "compressed":
        compressor = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
        tensors = compressor.decompress(tensors, scheme)
    weight, scale = tensors["weight"].float(), torch.atleast_2d(tensors["weight_scale"])
    if any(size % blocks for size, blocks in zip(weight.shape, scale.shape)):
        raise NotImplementedError("its blocks do not divide its weight")
    scale = scale.where(scale != 0, 1)
    zero = torch.zeros(()) if scheme.weights.symmetric else tensors["weight_zero_point"].reshape(scale.shape)
    offset = None if scheme.weights.symmetric else (-zero * scale).expand(len(weight), -1)
    steps = (weight if offset is None else weight - over_blocks(offset, weight.shape)) / over_blocks(
        scale, weight.shape
    )
    top = 448 if format == "fp8" else 2 ** (scheme.weights.num_bits - 1) - 1
    codes = steps.clamp(-top, top).to(FP8) if format == "fp8" else steps.round().clamp(-top - 1, top).char()
    made = Stored(
        format, dtype, _activations(module), codes=codes, scale=scale, offset=offset, pre_scale=None
    )
    rounded = module.quantization_status in ("compressed", "decompressed")  # or the layer rounds on each call
    if rounded and not (made.dense().float() - weight).norm() <= 2 * torch.finfo(dtype).eps * weight.norm():
        raise NotImplementedError("its scales do not give its weights")
    return made


def _activations(module: Raw) -> Activations | None:
    if (given := module.quantization_scheme.input_activations) is None:
        return None
    if (format := _format(given)) not in ("int8", "fp8") or given.strategy not in ("token", "tensor"):
        raise NotImplementedError(f"its inputs are quantized by {given.strategy} to {given.num_bits} bits")
    fixed = None
    if not given.dynamic:
        fixed = float(module.input_scale), 0 if given.symmetric else int(module.input_zero_point)
    ends = (-448, 448) if format == "fp8" else (-128, 127)
    return Activations(format, given.strategy == "token", given.symmetric, *ends, fixed=fixed)
