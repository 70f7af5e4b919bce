"""From a module to a graph of plain ATen operators and real weights, in one trace on the CPU."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import keyword
import logging
import operator
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim
from torch.export.graph_signature import InputKind
from torch.fx._lazy_graph_module import _use_lazy_graph_module

from ..errors import CaptureError, ConversionError
from ..extensions import substituted
from ..graph import SYMBOLIC, any_size, attribute, new_module, origin, val, without_autocast
from ..inputs import Inputs, structure
from ..inputs.reading import read_inputs
from ..passes.canonical import canonicalize
from ..passes.functionalize import functionalize
from ..passes.subgraphs import splice
from ..program import Length
from ..text import unique
from .constants import Constants, weights
from .copying import private_copy
from .examples import give_examples
from .failures import DataDependent, explain
from .guards import Guards
from .shadows import files_to_shadow, shadowed
from .stand_ins import ORIGINALS
from .state import check_stateless, noting_draws, restoring, untouched
from .substitutes import without_checks
from .watch import Retrace, Watch
from .widened import widened

_PREFIX = "model."
#: Tracing changes settings of the whole process.
_TRACING = threading.RLock()


@dataclass
class Capture:
    #: Takes the input tensors in the order of `inputs.tensors`, and returns those named in `outputs`.
    graph: fx.GraphModule
    #: The user's model in eval mode on the CPU, as the reference.
    model: nn.Module
    inputs: Inputs
    outputs: list[str]
    #: Inputs that the model writes in place: input name -> the output that holds its new contents.
    writes: dict[str, str]
    guards: Guards
    #: The outputs that `padding.pad` has padded. Their counts are among `outputs`.
    lengths: dict[str, Length] = dataclasses.field(default_factory=dict)


@without_autocast()
def capture(model: nn.Module, input_shape: Any) -> Capture:
    """Trace `model`, which is left as it is."""
    inputs = read_inputs(getattr(model, "_orig_mod", model), input_shape)
    original, model = model, private_copy(model, announce=True)
    with untouched(original):
        flat, exported = _trace(model, inputs)
    flat.found.guards.retrace = functools.partial(_guards_at, model, inputs.fixing({}))
    flat.found.guards.check_still_dynamic()
    module, written = _normalize(_unlift(exported))
    give_examples(module.graph, inputs)
    if flat.found.changed:
        check_stateless(model, inputs, flat.found.changed)
    outputs, names = flat.found.outputs, list(inputs.tensors)
    writes = {names[i]: unique(f"{names[i]}_written", {*names, *outputs}) for i in written}
    if not outputs:
        raise CaptureError("The model returns no tensor, so there is nothing to convert.")
    return Capture(module, model, inputs, [*outputs, *writes.values()], writes, flat.found.guards)


@dataclass(frozen=True)
class _Aids:
    """What a trace is given because one without it fell short."""

    #: Builtins are shadowed in these.
    files: frozenset[str] = frozenset()
    #: PyTorch is told that every dynamic axis reaches this.
    reach: int = 0
    #: Whether Python may read values that follow from the weights alone.
    constants: bool = False


def _trace(model: nn.Module, inputs: Inputs) -> tuple[_Flat, Any]:
    aids = _Aids()
    try:
        flat, exported = _export(model, inputs, aids)
    except DataDependent:
        aids = _Aids(constants=True)
        flat, exported = _export(model, inputs, aids)
    # If a trace with shadows fails, the one before it stands, and is reported as having fixed the size.
    with contextlib.suppress(CaptureError):
        while more := files_to_shadow(flat.found.guards.equalities()) - aids.files:
            wider = dataclasses.replace(aids, files=aids.files | more)
            (flat, exported), aids = _export(model, inputs, wider), wider
    if any(inputs.axes[axis].max == 2 for axis in flat.found.guards.fixed()):
        # Some operators ask whether a size is 1, and their "no" leaves only one size of the range 1..2.
        return _export(model, inputs, dataclasses.replace(aids, reach=3))
    return flat, exported


def _guards_at(model: nn.Module, inputs: Inputs, sizes: Mapping[str, int]) -> Guards | None:
    try:
        return _trace(model, inputs.fixing(sizes))[0].found.guards
    except ConversionError:
        return None


def _export(model: nn.Module, inputs: Inputs, aids: _Aids) -> tuple[_Flat, Any]:
    flat = _Flat(private_copy(model), inputs, aids)
    # A dynamic axis is traced at a size of 2 or more: PyTorch takes 1 as fixed.
    shapes = inputs.shapes({name: max(size, 2) for name, size in inputs.sizes("opt").items()})
    with torch.inference_mode(False):  # or the model could not write to them
        examples = tuple(torch.empty(shapes[name], dtype=spec.dtype) for name, spec in inputs.tensors.items())
    dynamic = tuple(dict.fromkeys(spec.axes, Dim.AUTO) for spec in inputs.tensors.values())
    try:
        with (
            _TRACING,
            shadowed(aids.files),
            substituted(),
            _quietly(),
            _lean(),
            without_checks(),
            any_size(),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            exported = torch.export.export(
                flat, examples, dynamic_shapes=(dynamic,) if inputs.axes else None, strict=False
            )
    except ConversionError:
        raise
    except Exception as error:
        raise explain(error, flat.model, inputs) from None
    return flat, exported


@dataclass
class _Findings:
    inputs: Inputs
    guards: Guards
    #: The real weights, if Python may read them.
    weights: dict[str, torch.Tensor] | None
    outputs: list[str] = dataclasses.field(default_factory=list)
    changed: list[str] = dataclasses.field(default_factory=list)


class _Flat(nn.Module):
    """The model with tensors in and tensors out, so that export needs to know none of the user's classes."""

    def __init__(self, model: nn.Module, inputs: Inputs, aids: _Aids) -> None:
        super().__init__()
        self.model, self.reach = model, aids.reach
        self.found = _Findings(inputs, Guards(inputs.axes), weights(model) if aids.constants else None)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs, real = self.found.inputs, self.found.weights
        watch = Watch(self.found.guards, None if real is None else Constants(self.model, real))
        self._declare_axes(tensors)
        model: Any = self.model
        if isinstance(model, fx.GraphModule) and any("origin" in node.meta for node in model.graph.nodes):
            model = Retrace(model, watch).call
        with restoring(self.model, self.found.changed), noting_draws(self.found.changed), watch:
            result = inputs.calling.call(model, dict(zip(inputs.tensors, tensors)))
        outputs: dict[str, torch.Tensor] = {}

        def name_leaf(value: Any, path: structure.Path) -> str | None:
            if isinstance(value, SYMBOLIC):
                dtype = {torch.SymInt: torch.int64, torch.SymBool: torch.bool}.get(type(value), torch.float32)
                value = torch.scalar_tensor(value, dtype=dtype)
            if not isinstance(value, torch.Tensor):
                return None
            parts = path if path and isinstance(path[0], str) else ("output", *path)
            name = unique("_".join(map(str, parts)), {*outputs, *inputs.tensors, *inputs.axes})
            outputs[name] = value
            return name

        inputs.calling.result = structure.describe(result, name_leaf)
        self.found.outputs = list(outputs)
        return tuple(outputs.values())

    def _declare_axes(self, tensors: tuple[torch.Tensor, ...]) -> None:
        first: dict[str, torch.SymInt] = {}
        for tensor, spec in zip(tensors, self.found.inputs.tensors.values()):
            for axis, name in spec.axes.items():
                size, extent = tensor.shape[axis], self.found.inputs.axes[name]
                self.found.guards.bind(name, size)
                torch._check(size >= extent.min)
                torch._check(size <= max(extent.max, self.reach))
                torch._check(size == first.setdefault(name, size))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs a traceback and prints the partial graph before it raises an error that we explain."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def _lean() -> Iterator[None]:
    """Spare export what we do not use: a stack trace for each node, and Python source for its graphs."""
    before = getattr(fx.config, "do_not_emit_stack_traces", False)  # torch 2.11 has no such setting
    fx.config.do_not_emit_stack_traces = True
    try:
        with _use_lazy_graph_module(True):
            yield
    finally:
        fx.config.do_not_emit_stack_traces = before


def _unlift(exported: torch.export.ExportedProgram) -> fx.GraphModule:
    """Export passes weights in as arguments. Make each a `get_attr` under its name in the model."""
    graph, source = exported.graph, exported.graph_module
    attributes = {node.target: attribute(node) for node in graph.find_nodes(op="get_attr")}
    tensors = {**exported.state_dict, **exported.constants}
    first: dict[int, fx.Node] = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs):
        if spec.kind == InputKind.USER_INPUT:
            continue
        if not isinstance(tensor := tensors.get(spec.target), torch.Tensor):
            raise CaptureError(
                f"The model uses {spec.target!r}, an object that is neither a tensor nor a module."
            )
        # Tied weights go by the first of their names, as in `named_parameters`.
        if (twin := first.setdefault(id(tensor), node)) is not node:
            node.replace_all_uses_with(twin)
        name = unique(_attribute_name(spec.target.removeprefix(_PREFIX), source), attributes)
        node.meta["constant"], attributes[name] = name, tensor
    made = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if "constant" not in node.meta:
            copies[node] = made.node_copy(node, copies.__getitem__)
        elif node.users:
            copies[node] = made.get_attr(node.meta["constant"])
            copies[node].meta["val"] = node.meta["val"]
    return new_module(attributes, made)


def _attribute_name(name: str, module: fx.GraphModule) -> str:
    """`name`, changed where FX could not hold it. FX pastes names into Python source as they are."""
    name = re.sub(r'["\\\x00-\x1f]', "_", name)
    name = ".".join(f"{part}_" if keyword.iskeyword(part) else part for part in name.split("."))
    while hasattr(module, name.partition(".")[0]):  # such as "graph" and "_graph"
        name = f"_{name}"
    return name


def _normalize(module: fx.GraphModule, within: fx.Node | None = None) -> tuple[fx.GraphModule, list[int]]:
    _inline_modes(module.graph)
    wide = widened(module.graph)
    for node in module.graph.nodes:
        place = origin(node) if "origin" in node.meta or within is None else origin(within)
        if not place.module and (stack := node.meta.get("nn_module_stack")) and within is None:
            place = dataclasses.replace(place, module=f"{[*stack.values()][-1][0]}".partition(_PREFIX)[2])
        node.meta = {"origin": place, **({"val": node.meta["val"]} if "val" in node.meta else {})}
        if node in wide:
            node.meta["widened"] = True
        if node.target in ORIGINALS:
            node.target = ORIGINALS[node.target]
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(branch := attribute(node), fx.GraphModule) and node.users:
            setattr(module, node.target, _normalize(branch, next(iter(node.users)))[0])
            node.meta.pop("val", None)
    graph, written = functionalize(module.graph)
    canonicalize(graph)
    return new_module(module, graph), written


def _inline_modes(graph: fx.Graph) -> None:
    """Export wraps `no_grad` and `autocast` blocks in graphs of their own."""
    for node in list(graph.nodes):
        kind = getattr(node.target, "__name__", "")
        if kind not in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            continue
        at = next(i for i, arg in enumerate(node.args) if isinstance(arg, fx.Node))
        block = attribute(node.args[at]).graph
        if kind == "wrap_with_autocast" and node.args[0] == "cpu" and node.args[2]:
            place = next((origin(inner) for inner in block.nodes if inner.op == "call_function"), "")
            raise CaptureError(f"The model turns on autocast {place}\nRemove it, and choose with precision=.")
        _inline_modes(block)
        with graph.inserting_before(node):
            results = splice(graph, block, node.args[at + 1 :])
        for user in list(node.users):
            is_item = user.target is operator.getitem and not isinstance(val(node), torch.Tensor)
            (user if is_item else node).replace_all_uses_with(results[user.args[1]] if is_item else results)
            if is_item:
                graph.erase_node(user)
        graph.erase_node(node)
