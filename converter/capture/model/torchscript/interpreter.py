"""Runs a TorchScript graph with Python's own branches and loops, so that a trace sees plain calls."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import re
import types
from collections.abc import Callable, Container, Sequence

import torch
from torch import nn

from ....core.aliases import Raw
from ....ir.compat import private
from ...loops.rewriting import Site
from ...loops.rolling import Tools
from ...loops.sequences import Trips
from ...make_fx.source_location import user_line
from . import operators
from .operators import Number

#: Whether the caller is itself TorchScript that is being interpreted.
RUNNING = contextvars.ContextVar("running", default=False)
#: A frame in the text of a scripted node's source, or of a traced one's.
_FRAME = re.compile(r'^ *File "(.+)", line (\d+)|^(\S.*\.py)\((\d+)\): ', re.MULTILINE)
_PYTHON_TYPES = {
    "TensorType": torch.Tensor,
    "IntType": (int, torch.SymInt),
    "FloatType": (float, torch.SymFloat),
    "BoolType": (bool, torch.SymBool),
    "StringType": str,
    "NoneType": type(None),
    "ListType": list,
    "AnyListType": list,
    "TupleType": tuple,
    "AnyTupleType": tuple,
    "DictType": dict,
}


def with_functions_inlined(graph: torch.Graph, module_classes: Container[str]) -> torch.Graph:
    """A copy that still calls modules, so that a trace knows in which of them each operator is."""
    graph = graph.copy()
    for call in graph.findAllNodes("prim::CallMethod"):
        if call.inputsAt(0).type().annotation_str.rpartition(".")[2] in module_classes:
            kept = graph.create("trt_converter::CallModule", list(call.inputs()), call.outputsSize())
            kept.copyAttributes(call).copyMetadata(call).insertBefore(call)
            for new, old in zip(kept.outputs(), call.outputs()):
                new.setType(old.type())
            call.replaceAllUsesWith(kept)
            call.destroy()
    private.inline_script(graph)
    return graph


def interpret(graph: torch.Graph, arguments: Sequence[Raw]) -> Raw:
    token = RUNNING.set(True)
    try:
        results = _Run().block(graph, arguments)
    finally:
        RUNNING.reset(token)
    result = results[0] if len(results) == 1 else tuple(results)
    return result if RUNNING.get() else private.tree_map(operators.plain, result)


class _Run:
    def __init__(self) -> None:
        self._values: dict[int, Raw] = {}

    def block(self, block: torch.Graph | torch.Block, arguments: Sequence[Raw]) -> list[Raw]:
        self._values.update(zip((value.unique() for value in block.inputs()), arguments))
        for node in block.nodes():
            given = [self._values[value.unique()] for value in node.inputs()]
            self._values.update(zip((value.unique() for value in node.outputs()), self._node(node, given)))
        return [self._values[value.unique()] for value in block.outputs()]

    def _node(self, node: torch.Node, given: list[Raw]) -> Sequence[Raw]:
        """The values of its outputs."""
        match node.kind():
            case "prim::Constant":
                return [_constant(node)]
            case "prim::GetAttr":
                return [getattr(given[0], node.s("name"))]
            case "prim::SetAttr":
                setattr(given[0], node.s("name"), operators.plain(given[1]))
                return []
            case "prim::If":
                then, otherwise = node.blocks()
                return self.block(then if _at(node)(bool, given, {}) else otherwise, [])
            case "prim::Loop":
                return self._loop(node, *given)
            case "prim::ListUnpack" | "prim::TupleUnpack":
                if len(given[0]) != node.outputsSize():
                    raise ValueError(f"{len(given[0])} values cannot be unpacked into {node.outputsSize()}")
                return given[0]
            case "prim::TupleConstruct":
                kind = node.output().type()
                return [_tuple_type(kind.annotation_str, kind.str())(given)]
            case "prim::CreateObject":
                return [types.SimpleNamespace()]
            case "prim::isinstance":
                return [any(_is_instance(given[0], each) for each in node.tys("types"))]
            case "prim::CallMethod" | "trt_converter::CallModule":
                return _spread(node, _call(given[0], node.s("name"), given[1:]))
            case "prim::PythonOp" if not any(isinstance(value, nn.Module) for value in given):
                tensors, scalars = map(operators.plain, given), iter(node.scalar_args())
                return _spread(
                    node, node.pyobj()(*(next(tensors if c == "d" else scalars) for c in node.cconv()))
                )
        return _spread(node, _at(node)(*operators.resolve(node, given)))

    def _loop(self, node: torch.Node, trips: Raw, going: Raw, *carried: Raw) -> Sequence[Raw]:
        """Rolled as Python's are. Its variables are what it carries, and what it reads from outside."""
        (block,), place = node.blocks(), _at(node).__code__
        site = Site(place.co_filename, place.co_firstlineno, -2 - node.inputsAt(0).unique())
        endless = type(trips) is int and trips >= 2**63 - 1
        items, own = (
            None if endless else Trips(torch.sym_max(trips, 0), lambda trip: trip),
            [f"carried_{i}" for i in range(len(carried))],
        )
        if not _at(node)(bool, [going], {}):
            return carried
        exits = endless or block.returnNode().inputsAt(0).node().kind() != "prim::Constant"
        if not Tools.rolls_script(site, items):
            with Tools.running_script(site) if exits else contextlib.nullcontext():
                for trip in _at(node)(range, [trips], {}):
                    going, *carried = self.block(block, [trip, *carried])  # type: ignore[assignment]
                    if not _at(node)(bool, [going], {}):
                        break
            return carried
        read = {f"read_{key}": key for key in sorted(_read_from_outside(block))}

        def body(trip: Raw, *values: Raw) -> tuple[int, dict[str, Raw]]:
            run, outer = _Run(), dict(zip(read, values[len(own) :]))
            run._values = {read[name]: value for name, value in outer.items()}
            going, *after = run.block(block, [0 if trip is None else trip, *values[: len(own)]])
            return int(not _at(node)(bool, [going], {})), dict(zip(own, after)) | outer

        names, values = (
            [*own, *read],
            dict(zip(own, carried)) | {n: self._values[key] for n, key in read.items()},
        )
        values = Tools.roll(site, items, body, values, (names, (), (), names, exits))[1]
        self._values.update({key: values[name] for name, key in read.items()})
        return [values[name] for name in own]


def _read_from_outside(block: torch.Block) -> set[int]:
    read, own = {value.unique() for value in block.outputs()}, {value.unique() for value in block.inputs()}
    for node in block.nodes():
        read.update((value.unique() for value in node.inputs()), *map(_read_from_outside, node.blocks()))
        own.update(value.unique() for value in node.outputs())
    return read - own


def _call(module: nn.Module, method: str, args: Sequence[Raw]) -> Raw:
    """Overloads, and a traced module's later calls, are methods of other names. A trace follows `forward`."""
    if method == "forward" or not method.startswith("forward"):
        return module(*args) if method == "forward" else getattr(module, method)(*args)
    vars(module)["forward"] = getattr(module, method)
    try:
        return module(*args)
    finally:
        del vars(module)["forward"]


def _spread(node: torch.Node, result: Raw) -> Sequence[Raw]:
    if node.outputsSize() != 1:
        return result or ()
    return [
        list(result) if node.output().type().kind() == "ListType" and isinstance(result, tuple) else result
    ]


def _constant(node: torch.Node) -> Raw:
    if node.output().type().kind() == "FunctionType":  # left behind by inlining
        return None
    with private.disable_current_modes(), private.DisableTorchFunction():
        value = node.output().toIValue()
        if (
            isinstance(value, torch.Tensor)
            and value.ndim == 0
            and value.dtype in (torch.int64, torch.float64)
        ):
            return Number(value.item())  # as a trace stores a Python number
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return private.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), value)


@functools.cache
def _tuple_type(name: str, described: str) -> Callable[..., tuple[Raw, ...]]:
    if (fields := described.removeprefix("NamedTuple(")) == described:
        return tuple
    while "(" in fields:  # only the outermost names count
        fields = re.sub(r"\([^()]*\)", "", fields)
    names = re.findall(r"(\w+) : ", fields)
    return collections.namedtuple(name.rpartition(".")[2], names)._make  # type: ignore[attr-defined]


def _is_instance(value: Raw, kind: torch.Type) -> bool:
    if kind.kind() == "OptionalType":
        return value is None or _is_instance(value, kind.getElementType())
    if kind.kind() == "UnionType":
        return any(_is_instance(value, each) for each in kind.containedTypes())
    if not isinstance(value, _PYTHON_TYPES.get(kind.kind(), types.SimpleNamespace)):
        return False
    return kind.kind() != "ListType" or all(_is_instance(item, kind.getElementType()) for item in value)


def _at(node: torch.Node) -> Callable[..., Raw]:
    """Calls a function from the node's line of the model's source, which errors then cite."""
    frames = _FRAME.findall(node.sourceRange().partition("Serialized ")[0])
    place = user_line((a or b, int(m or n)) for a, m, b, n in frames)
    return _caller(place.file, place.line)


@functools.lru_cache(4096)
def _caller(file: str, line: int) -> Callable[..., Raw]:
    call = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731 (it must be one line)
    if file:
        call.__code__ = call.__code__.replace(co_filename=file, co_firstlineno=line)
    return call
