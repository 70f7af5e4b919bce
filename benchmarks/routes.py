"""The ways from a PyTorch model to a TensorRT engine that are compared. All use the same builder."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import types
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import torch
from torch import nn

from converter import Input, to_trt
from converter.building.builder import Builder
from converter.core import _trt
from converter.core.options import Options
from converter.core.ports import Binding
from converter.core.profile import Profile, Shapes
from converter.core.program import Engine

Inputs = tuple[torch.Tensor, ...]


def ours(model: nn.Module, inputs: Inputs, verify: bool) -> Engine:
    return to_trt(model, list(inputs), verify=verify).engines[0]


def through_onnx(
    model: nn.Module,
    inputs: Inputs,
    dynamo: bool = True,
    ranges: Sequence[Input] = (),
    int8: bool = False,
    target: tuple[str, ...] = (),
) -> Engine:
    """`torch.onnx.export`, then NVIDIA's parser. `ranges` makes the inputs dynamic."""
    builder = Builder(Options(target=target))
    parser = builder.onnx_parser()
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.onnx")
        inputs, dynamic = _to_export(inputs, ranges)
        torch.onnx.export(model, inputs, path, dynamo=dynamo, dynamic_shapes=dynamic, verbose=False)
        if not parser.parse_from_file(_quantized(path, inputs) if int8 else path):
            raise RuntimeError(parser.get_error(0).desc())
        return _build(builder, ranges)


def _to_export(inputs: Inputs, ranges: Sequence[Input]) -> tuple[Inputs, list[dict[int, object]] | None]:
    """The exporter takes a batch of 1 as fixed."""
    if not ranges:
        return inputs, None
    dynamic = [dict.fromkeys(each.axes, torch.export.Dim.DYNAMIC) for each in ranges]
    return tuple(torch.cat([x, x]) if len(x) == 1 else x for x in inputs), dynamic


def _quantized(path: str, inputs: Inputs) -> str:
    """By ONNX Runtime's quantizer, in the form that TensorRT fuses: symmetric, and only before a product."""
    import onnx
    from onnxruntime import quantization

    graph = onnx.load(path, load_external_data=False).graph
    sample = {end.name: x.numpy() for end, x in zip(graph.input, inputs)}
    weights, products = {tensor.name for tensor in graph.initializer}, ["Conv", "MatMul", "Gemm"]
    layers = [node for node in graph.node if node.op_type in products and node.input[1] in weights]
    quantization.quantize_static(
        path,
        result := f"{path}.int8.onnx",
        types.SimpleNamespace(get_next=functools.partial(next, iter([sample]), None)),
        nodes_to_quantize=[node.name for node in layers],
        per_channel=True,
        extra_options={
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": products,
            "AddQDQPairToWeight": True,
        },
    )
    return result


def through_torch_tensorrt(
    model: nn.Module, inputs: Inputs, ranges: Sequence[Input] = (), target: tuple[str, ...] = ()
) -> Engine:
    """Torch-TensorRT's passes and converters. They fill our builder's network, so no GPU is needed."""
    builder, built = Builder(Options(target=target)), []

    def run(interpreter, *args, **kwargs):
        interpreter.ctx.net = builder.network
        interpreter._construct_trt_network_def()
        built.append(_build(builder, ranges))
        raise InterruptedError

    with _as_on_a_gpu():
        import torch_tensorrt
        from torch_tensorrt.dynamo.conversion import TRTInterpreter

        examples, dynamic = _to_export(inputs, ranges)
        program = torch.export.export(model, examples, dynamic_shapes=dynamic)
        shapes = [
            torch_tensorrt.Input(min_shape=each.min, opt_shape=each.opt, max_shape=each.max, dtype=x.dtype)
            for each, x in zip(ranges, inputs)
        ]
        with mock.patch.object(TRTInterpreter, "run", run):
            try:
                convert = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine
                convert(program, shapes or list(inputs))
            except RuntimeError:  # as which it passes on the interruption
                if not built:
                    raise
    return built[0]


@contextlib.contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """Answer what Torch-TensorRT asks of the GPU, and leave its tensors on the CPU."""
    properties = types.SimpleNamespace(major=8, minor=6, name="none", total_memory=2**34)
    answers = {
        "current_device": 0,
        "get_device_capability": (8, 6),
        "get_device_properties": properties,
        "mem_get_info": (2**34, 2**34),
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, return_value=answer))
        import torch_tensorrt

        stack.enter_context(mock.patch.object(torch_tensorrt.Device, "to", return_value=torch.device("cpu")))
        yield


def _build(builder: Builder, ranges: Sequence[Input]) -> Engine:
    taken, given = _bindings(builder, "input"), _bindings(builder, "output")
    profile = Profile({end.name: Shapes(each.min, each.opt, each.max) for end, each in zip(taken, ranges)})
    return builder.with_kernels(builder.build(taken, given, profile), profile)


def _bindings(builder: Builder, side: str) -> list[Binding]:
    dtypes = {builder.backend.dtype(name): name for name in _trt.DTYPES}
    tensors = map(getattr(builder.network, f"get_{side}"), range(getattr(builder.network, f"num_{side}s")))
    return [Binding(tensor.name, dtypes[tensor.dtype], tuple(tensor.shape)) for tensor in tensors]


OURS, VERIFIED, ONNX, LEGACY = "trt-converter", "trt-converter, verified", "ONNX", "ONNX, legacy exporter"
TORCH_TENSORRT = "Torch-TensorRT"
ROUTES: dict[str, Callable[[nn.Module, Inputs], Engine]] = {
    OURS: functools.partial(ours, verify=False),
    VERIFIED: functools.partial(ours, verify=True),
    ONNX: through_onnx,
    LEGACY: functools.partial(through_onnx, dynamo=False),
}
