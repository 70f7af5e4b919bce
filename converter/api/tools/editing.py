"""Graph tools: list a model's convolutions, split them, and replace operators. They need no TensorRT."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import fx, nn

from ...capture import capture
from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.spec import is_size
from ...core.units import read_bytes
from ...ir import traits
from ...ir.graph import arguments, attribute, called, copy_module, finish, is_constant, largest, origin, val
from ...tiling.analysis import sizes_in_bytes
from . import replace
from .convolutions import ChannelSplitter, convolutions, most_parts, name_of, split_rows
from .tracing import publish

_WAYS = ("out_channels", "in_channels", "rows")


@dataclass(frozen=True, eq=False)
class Conv:
    """One call of a convolution. Shapes, FLOPs and bytes are those at the largest input."""

    #: The module's path, such as "layer1.0.conv2".
    name: str
    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    transposed: bool
    #: Copies. The weight is None if it is computed from the model's inputs.
    weight: torch.Tensor | None = field(repr=False)
    bias: torch.Tensor | None = field(repr=False)
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    #: Two for each multiply-add.
    flops: int
    #: Its input and its output, which are in memory together, in the model's dtype.
    activation_bytes: int
    weight_bytes: int


def find_convs(
    model: nn.Module,
    input_shape: Raw,
    *,
    min_channels: int = 0,
    min_flops: float = 0,
    min_activation_bytes: int | str = 0,
    min_weight_bytes: int | str = 0,
) -> list[Conv]:
    """Each convolution that reaches all the thresholds, in the order they run.

    `min_channels` is compared with the output channels. Bytes may be written like "64MiB".
    """
    least = _Thresholds(min_channels, min_flops, min_activation_bytes, min_weight_bytes)
    graph = capture(model, input_shape).graph.graph
    return [_record(node) for node in convolutions(graph) if least.reached(node)]


def split_conv(
    model: nn.Module,
    input_shape: Raw,
    name: str | None = None,
    *,
    parts: int = 2,
    by: str = "out_channels",
    min_channels: int = 0,
    min_flops: float = 0,
    min_activation_bytes: int | str = 0,
    min_weight_bytes: int | str = 0,
) -> fx.GraphModule:
    """A copy of `model` in which `conv2` has become `conv2_1`, `conv2_2`..., with the same result.

    With no `name`, every convolution that reaches the thresholds (those of `find_convs`) is split.
    `by` is "out_channels" or "rows", whose parts are concatenated, or "in_channels", whose parts are added.
    This makes single layers smaller. To need less memory in all, give `to_trt` a `memory_budget`.
    """
    if by not in _WAYS:
        raise InputError(f"Cannot split by {by!r}. Use one of: {', '.join(map(repr, _WAYS))}.")
    if not is_size(parts) or parts < 2:
        raise InputError(f"parts= must be a whole number of at least 2, not {parts!r}.")
    least = _Thresholds(min_channels, min_flops, min_activation_bytes, min_weight_bytes)
    captured = capture(model, input_shape)
    module = copy_module(captured.graph)
    found = convolutions(module.graph)
    chosen = [node for node in found if name is None or name_of(node) == name]
    if name is not None and not chosen:
        known = ", ".join(dict.fromkeys(map(name_of, found))) or "none"
        raise InputError(f"The model runs no convolution named {name!r}. Its convolutions are: {known}.")
    if name is not None and (most := min(most_parts(node, by) for node in chosen)) < parts:
        raise InputError(f"{name} has {most} {by.replace('_', ' ')}, too few for {parts} parts.")

    taken = {*map(name_of, found), *dict(module.named_modules()), *module.state_dict()}
    names = {
        node: _part_names(name_of(node), count, taken)
        for node in chosen
        if least.reached(node) and (count := min(parts, most_parts(node, by))) > 1
    }
    if by == "rows":
        return publish(captured, split_rows(module, names))
    splitter = ChannelSplitter(module.graph)
    for node, own in names.items():
        splitter.split(node, own, by)
    return publish(captured, finish(module))


def replace_op(model: nn.Module, input_shape: Raw, op: Raw, replacement: Raw) -> fx.GraphModule:
    """A copy of `model` that calls `replacement` wherever it used `op`, however that was written.

    `op` is such as `torch.add`, "+", "add", `operator.add` or `torch.ops.aten.add`. `replacement` is a
    function, a module or a module's class, and gets the operator's arguments. Each site has its own module.
    """
    replace.operator_name(op)  # fail before the slow part
    captured = capture(model, input_shape)
    # Published first, as that compares the graph with the model, from which it is about to differ.
    module = publish(captured, captured.graph)
    replace.replace(module, op, replacement)
    module.recompile()
    return module


class _Thresholds:
    def __init__(self, channels: Raw, flops: Raw, activation_bytes: Raw, weight_bytes: Raw) -> None:
        for what, given in (("min_channels", channels), ("min_flops", flops)):
            if isinstance(given, bool) or not isinstance(given, (int, float)) or not given >= 0:
                raise InputError(f"{what}= must be a number of at least 0, not {given!r}.")
        self.least = (
            channels,
            flops,
            read_bytes("min_activation_bytes=", activation_bytes, least=0),
            read_bytes("min_weight_bytes=", weight_bytes, least=0),
        )

    def reached(self, node: fx.Node) -> bool:
        return all(size >= least for size, least in zip(_measures(node), self.least))


def _measures(node: fx.Node) -> tuple[int, int, int, int]:
    x, *weights = node.args[:3]
    activations = sizes_in_bytes.tensor_bytes(x) + sizes_in_bytes.tensor_bytes(node)
    return (
        _shape(node)[1],
        traits.flops(node),
        activations,
        sum(map(sizes_in_bytes.tensor_bytes, filter(None, weights))),
    )


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(map(sizes_in_bytes.most, val(node).shape))


def _record(node: fx.Node) -> Conv:
    given = arguments(node)
    x, padding = given["input"], val(given["padding"])
    if called(x) == "pad" and origin(x).module == origin(node).module and not any(padding):
        x, padding = x.args[0], [*val(x.args[1]), *[0] * 6][: 2 * len(padding)][-2::-2]  # its padding_mode
    channels, flops, activation_bytes, weight_bytes = _measures(node)
    return Conv(
        name=name_of(node),
        in_channels=_shape(x)[1],
        out_channels=channels,
        kernel_size=_shape(given["weight"])[2:],
        stride=tuple(map(largest, val(given["stride"]))),
        padding=tuple(map(largest, padding)),
        dilation=tuple(map(largest, val(given["dilation"]))),
        groups=given["groups"],
        transposed=given["transposed"],
        weight=_value(given["weight"]),
        bias=_value(given["bias"]),
        input_shape=_shape(x),
        output_shape=_shape(node),
        flops=flops,
        activation_bytes=activation_bytes,
        weight_bytes=weight_bytes,
    )


def _value(node: fx.Node | None) -> torch.Tensor | None:
    """A weight, also one that is computed from others, as under weight normalization."""
    if node is None or node.op == "placeholder":
        return None
    if is_constant(node):
        return attribute(node).detach().clone()
    known = {source: _value(source) for source in node.all_input_nodes}
    if any(value is None for value in known.values()):
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
    return node.target(*args, **kwargs)


def _part_names(name: str, count: int, taken: set[str]) -> list[str]:
    while not taken.isdisjoint(names := [f"{name}_{i + 1}" for i in range(count)]):
        name += "_"  # VGG-style models already have a conv2_1
    return names
