"""A small engine for each of TensorRT's layer types.

Most come from a conversion, so they have the forms that the rules give them. Those that only NVIDIA's ONNX
parser makes are added by hand.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn, randn
from torch.nn import functional as F

from ... import simulator
from ...backend.building.engine import build_network
from ...backend.lowering import NetworkBuilder
from ...backend.lowering import Tensor as Wire
from ...building.builder import Builder
from ...core.aliases import Raw, TrtObject
from ...core.errors import Unsupported
from ...core.options import Options
from ...core.ports import Binding
from ...core.profile import Profile
from ...core.program import Method, Program
from ...core.spec import Input
from ...core.text import dtype_name
from ...ir.compat import private
from ...runtime.torch import cuda_torch
from ...runtime.torch.loaded_program import LoadedProgram
from .checks import FP16, Skip, agree, check, compare

_X, _IMAGE, _HEADS = (6, 16), (2, 4, 9, 10), (2, 4, 32, 64)
_ROWS = [Input(min=(2, 16), max=(9, 16))]


def _converted(kinds: str, function: Callable[..., Raw], *shapes: tuple[int, ...], **options: Raw) -> None:
    """A check of `function` on random inputs. It is there for these layer types, so it must have them."""

    @check(kinds)
    def _() -> None:
        (engine,) = agree(function, *map(randn, shapes), **options).engines
        assert engine.network is not None
        if absent := set(kinds.split(", ")) - {layer.kind for layer in engine.network.layers}:
            raise Skip(f"With TensorRT {engine.version}, conversions do without {', '.join(sorted(absent))}.")


def _weights(*shape: int) -> Tensor:
    return randn(shape, generator=torch.Generator().manual_seed(len(shape)))


_KERNEL, _MATRIX, _VECTOR = _weights(4, 2, 3, 3), _weights(32, 16), _weights(16)
_ORDER = torch.tensor([3, 0, 5, 1])


def _activations(x: Tensor) -> list[Tensor]:
    return [f(x) for f in (F.relu, F.sigmoid, F.tanh, F.leaky_relu, F.elu, F.softplus, F.hardsigmoid, F.gelu)]


def _unary(x: Tensor) -> list[Tensor]:
    functions = (torch.exp, torch.sin, torch.cos, torch.atan, torch.erf, torch.floor, torch.round, torch.sign)
    return [*(f(x) for f in functions), x.abs().sqrt(), x.abs().log(), x.reciprocal()]


def _elementwise(x: Tensor, y: Tensor) -> list[Tensor]:
    a, b = (x * 50).int(), (y.abs() * 5).int() + 1
    return [x + y, x - y, x * y, x / y, x.abs() ** y, torch.minimum(x, y), (x < y) ^ (x > 0), a // b, a % b]


def _slices(x: Tensor) -> list[Tensor]:
    padded = [F.pad(x, (1, 2, 2, 1), mode) for mode in ("constant", "reflect", "replicate")]
    return [x[:, 1:, ::2], x.flip(3), x.repeat(1, 2, 1, 1), *padded]


def _resizes(x: Tensor) -> list[Tensor]:
    return [F.interpolate(x, (13, 7), mode=mode) for mode in ("nearest", "bilinear", "bicubic")]


def _halving(x: Tensor) -> Tensor:
    return torch.while_loop(lambda y: y.abs().sum() > 1, lambda y: (y / 2,), (x,))[0]


def _branches(x: Tensor) -> list[Tensor]:
    return [
        torch.cond(flag, lambda y: y.sin(), lambda y: y * 2, (x,)) for flag in (x.sum() > 0, x.sum() <= 0)
    ]


def _fake_int8(x: Tensor) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(x, 2**-5, 0, -128, 127)


with torch.random.fork_rng([]):
    torch.default_generator.manual_seed(0)
    _GRU = nn.GRU(16, 8, bidirectional=True)

_converted("ACTIVATION", _activations, _X)
_converted("UNARY", _unary, _X)
_converted("ELEMENTWISE", _elementwise, _X, _X)
_converted("CAST", lambda x: [(x * 9).int(), (x * 9).long(), (x > 0).float()], _X)
_converted("SELECT", lambda x, y: torch.where(x > 0, x, y), _X, _X)
_converted("IDENTITY, CONSTANT", lambda x: [x, x + _VECTOR], _X)
_converted("PARAMETRIC_RELU", lambda x: F.prelu(x, _VECTOR), _X)
_converted("SHUFFLE", lambda x: x.permute(3, 0, 2, 1).reshape(10, 8, 9), _IMAGE)
_converted("SLICE", _slices, _IMAGE)
_converted("CONCATENATION", lambda x, y: [torch.cat([x, y], 0), torch.cat([y, x, y], 1)], _X, _X)
_converted("SHAPE, FILL", lambda x: x * torch.arange(x.shape[0])[:, None], _X, shapes=_ROWS)
_converted("GATHER", lambda x: [x[_ORDER], x.gather(1, (x.abs() * 3).long())], _X)
_converted("SCATTER", lambda x, y: x.index_copy(0, _ORDER, y[:4]), _X, _X)
_converted("REDUCE", lambda x: [x.sum(1), x.mean((2, 3)), x.amax(0), x.amin(3), x.prod(1)], _IMAGE)
_converted("CUMULATIVE", lambda x: [x.cumsum(0), x.cumsum(1)], _X)
_converted("TOPK", lambda x: [*x.topk(5), *x.sort(0)], _X)
_converted("SOFTMAX", lambda x: [x.softmax(1), x.softmax(3)], _IMAGE)
_converted("NORMALIZATION", lambda x: [F.layer_norm(x, (10,)), F.group_norm(x, 2, _VECTOR[:4])], _IMAGE)
_converted("MATRIX_MULTIPLY", lambda x, y: [F.linear(x, _MATRIX), x @ y.T], _X, _X)
_converted("CONVOLUTION", lambda x: F.conv2d(x, _KERNEL, _VECTOR[:4], (1, 2), 1, (2, 1), 2), _IMAGE)
_converted("DECONVOLUTION", lambda x: F.conv_transpose2d(x, _KERNEL, _VECTOR[:2], 2, 1, 1), _IMAGE)
_converted("POOLING", lambda x: [F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1)], _IMAGE)
_converted("RESIZE", _resizes, _IMAGE)
_converted("GRID_SAMPLE", lambda x, grid: F.grid_sample(x, grid, align_corners=False), _IMAGE, (2, 5, 6, 2))
_converted("QUANTIZE, DEQUANTIZE", _fake_int8, _X)
_converted(
    "ATTENTION_INPUT, ATTENTION_OUTPUT",
    functools.partial(F.scaled_dot_product_attention, is_causal=True),
    *[(1, 2, 512, 64)] * 3,
    precision="fp16",
    limit=FP16,
)
_converted("TRIP_LIMIT, RECURRENCE, LOOP_OUTPUT", _halving, _X)
_converted("ITERATOR", _GRU, (6, 2, 16), shapes=[Input(min=(2, 2, 16), max=(9, 2, 16))])
_converted("CONDITION, CONDITIONAL_INPUT, CONDITIONAL_OUTPUT", _branches, _X)


#: For each layer type: what adds it to a network, the same in PyTorch, and the inputs of both.
BY_HAND: dict[str, tuple[Callable[..., TrtObject], Callable[..., Tensor], list[Tensor]]] = {}


def define(builder: Builder, kind: str) -> simulator.Network:
    add, _, inputs = BY_HAND[kind]
    net = NetworkBuilder(builder, private.FakeTensorMode())
    with net.active():
        wires = [net.input(f"x{index}", x.dtype, x.shape) for index, x in enumerate(inputs)]
        output = add(net, *wires).get_output(0)
    output.name = "y"
    net.raw.mark_output(output)
    return simulator.read(net.raw, net.trt, builder.memory)


def _by_hand(
    kind: str, add: Callable[..., TrtObject], pytorch: Callable[..., Tensor], *inputs: Tensor
) -> None:
    BY_HAND[kind] = add, pytorch, list(inputs)

    @check(kind)
    def _() -> None:
        builder = Builder(Options())
        if builder.backend.name == "rtx" and kind in ("NON_ZERO", "NMS"):
            raise Skip("TensorRT-RTX does not build it.")
        try:
            network = define(builder, kind)
        except Unsupported as error:
            if "has no" not in str(error):
                raise
            raise Skip(f"{error}.") from None
        tensors, want = {f"x{index}": x for index, x in enumerate(inputs)}, pytorch(*inputs)
        given, made = (
            tuple(Binding(name, dtype_name(x.dtype), tuple(x.shape)) for name, x in ends.items())
            for ends in (tensors, {"y": want})
        )
        program = Program.of(
            Method.of(given, made, [build_network(builder, network, given, made, Profile())])
        )
        with contextlib.closing(LoadedProgram(program)) as loaded:
            got = loaded.run({name: cuda_torch.to_device(x) for name, x in tensors.items()})["y"].cpu()
            compare([got], [loaded.simulate(tensors)["y"]], [want])


def _summed(net: NetworkBuilder, layer: TrtObject, axis: int) -> TrtObject:
    """The length of these layers' results depends on data, and that of an engine's outputs must not."""
    numbers = net.layer("cast", layer.get_output(0), torch.float32).get_output(0)
    return net.layer("reduce", numbers, net.trt.ReduceOperation.SUM, 1 << axis, False)


def _nms(net: NetworkBuilder, boxes: Wire, scores: Wire) -> TrtObject:
    return _summed(net, net.layer("nms", boxes, scores, net.constant(3, torch.int32)), 0)


def _asserted(net: NetworkBuilder, x: Wire) -> TrtObject:
    sizes = net.layer("shape", x).get_output(0)
    same = net.layer("elementwise", sizes, net.constant(list(_X)), net.trt.ElementWiseOperation.EQUAL)
    net.layer("assertion", same.get_output(0), "the shape is as declared")
    return net.layer("unary", x, net.trt.UnaryOperation.NEG)


def _scale(net: NetworkBuilder, x: Wire) -> TrtObject:
    shift, scale = (net.weights(net.constant(part)) for part in (_VECTOR[:4], _VECTOR[4:8]))
    return net.layer("scale_nd", x, net.trt.ScaleMode.CHANNEL, shift, scale, net.weights(None), 1)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned = torch.complex(*x.chunk(2, -1)) * torch.complex(cos, sin)[:, None]
    return torch.cat([turned.real, turned.imag], -1)


def _reversed(x: Tensor, lengths: Tensor) -> Tensor:
    return torch.stack([torch.cat([row[:n].flip(0), row[n:]]) for row, n in zip(x, lengths.tolist())])


def _ragged_softmax(x: Tensor, lengths: Tensor) -> Tensor:
    return x.masked_fill(torch.arange(x.shape[-1]) >= lengths, -torch.inf).softmax(-1)


_LENGTHS, _ANGLES = torch.tensor([1, 5, 16, 2, 9, 3], dtype=torch.int32), _weights(2, 32, 32)
_by_hand("ASSERTION", _asserted, torch.neg, _weights(*_X))
_by_hand(
    "LRN",
    lambda net, x: net.layer("lrn", x, 3, 0.5, 0.75, 2.0),
    lambda x: F.local_response_norm(x, 3, 0.5, 0.75, 2.0),
    _weights(*_IMAGE),
)
_by_hand("SCALE", _scale, lambda x: x * _VECTOR[4:8, None, None] + _VECTOR[:4, None, None], _weights(*_IMAGE))
_by_hand(
    "EINSUM",
    lambda net, x, y: net.layer("einsum", [x, y], "ik,jk->ij"),
    lambda x, y: x @ y.T,
    _weights(*_X),
    _MATRIX,
)
_by_hand(
    "PADDING",
    lambda net, x: net.layer("padding_nd", x, (1, 2), (0, 3)),
    lambda x: F.pad(x, (2, 3, 1, 0)),
    _weights(*_IMAGE),
)
_by_hand(
    "SQUEEZE",
    lambda net, x: net.layer("squeeze", x, net.constant([1])),
    lambda x: x[:, 0],
    _weights(6, 1, 4),
)
_by_hand(
    "UNSQUEEZE", lambda net, x: net.layer("unsqueeze", x, net.constant([1])), lambda x: x[:, None], _MATRIX
)
_by_hand(
    "ONE_HOT",
    lambda net, x: net.layer("one_hot", x, net.constant([0.0, 1.0]), net.constant(17, torch.int32), -1),
    lambda x: F.one_hot(x.long(), 17).float(),
    _LENGTHS,
)
_by_hand(
    "REVERSE_SEQUENCE",
    lambda net, x, lengths: net.layer("reverse_sequence", x, lengths, batch_axis=0, sequence_axis=1),
    _reversed,
    _weights(*_X),
    _LENGTHS,
)
_by_hand(
    "RAGGED_SOFTMAX",
    lambda net, x, lengths: net.layer("ragged_softmax", x, lengths),
    _ragged_softmax,
    _weights(1, *_X),
    _LENGTHS.reshape(1, 6, 1),
)
_by_hand(
    "ROTARY_EMBEDDING",
    lambda net, x, cos, sin: net.layer("rotary_embedding", x, cos, sin, False, 0),
    _rotated,
    _weights(*_HEADS),
    _ANGLES.cos(),
    _ANGLES.sin(),
)
_by_hand(
    "NON_ZERO",
    lambda net, x: _summed(net, net.layer("non_zero", x), 1),
    lambda x: x.nonzero().sum(0).float(),
    _MATRIX.relu(),
)
# The second box lies on the first and scores less, so the others are kept: rows of (image, class, box).
_by_hand(
    "NMS",
    _nms,
    lambda boxes, scores: torch.tensor([[0.0, 0, 0], [0, 0, 2]]).sum(0),
    torch.tensor([[[0.0, 0, 4, 4], [1, 1, 5, 5], [8, 8, 9, 9]]]),
    torch.tensor([[[0.9], [0.8], [0.7]]]),
)
