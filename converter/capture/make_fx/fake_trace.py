"""Runs a module once on fake tensors, and gives the ATen calls that it made as a graph with named weights.

The model runs as it does under `torch.export`, with the same tracer and modes. What export does before and
after that takes longer than the run itself, and serves only an `ExportedProgram`.
"""

from __future__ import annotations

import contextlib
import functools
import keyword
import re
from collections.abc import Container, Iterator, Mapping

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx, track_tensor_tree
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts

from ...core.errors import CaptureError
from ...core.text import unique
from ...ir import meta
from ...ir.compat import patches, private
from ...ir.graph import attribute, empty_fake, new_module
from ...ir.transforms.checkpoint import switches_mode
from ..inputs.spec import Inputs

#: The model is traced as this attribute of a wrapper.
_PREFIX = "model."


def innermost_module(stack: Mapping[str, tuple[str, object]]) -> str:
    """The path within the model of the last module on one of the tracer's stacks."""
    return f"{[*stack.values()][-1][0]}".partition(_PREFIX)[2] if stack else ""


def fake_trace(wrapper: nn.Module, inputs: Inputs, in_place: Container[int] = ()) -> fx.GraphModule:
    """`wrapper` takes the tensors of `inputs`, and returns a tuple of tensors.

    The weights whose ids are `in_place` stay the objects that they are, and are traced as constants.
    """
    with private.unset_fake_temporarily(), torch.inference_mode(False), torch.no_grad():
        env = ShapeEnv(tracked_fakes=[], trace_asserts=True)
        with private.functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            mode = private.FakeTensorMode(shape_env=env, allow_non_fake_inputs=True, export=True)
        weights, examples = _Weights(wrapper, mode, in_place), _examples(inputs, mode)

        def run(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            weights.track()
            return wrapper(*tensors)

        private.name_modules_from(run, wrapper)
        with weights.faked(), _as_in_export(mode):
            traced = make_fx(
                run, record_module_stack=True, pre_dispatch=True, _disable_torch_fn_metadata_mode=True
            )(*examples)
            if env.var_to_range:  # it also has each dynamic size worked out once, from the inputs' sizes
                insert_deferred_runtime_asserts(traced, env, "the model", export=True)
        for node in reversed(traced.graph.nodes):
            if switches_mode(node.target) or getattr(node.target, "namespace", "") == "profiler":
                traced.graph.erase_node(node)
        return weights.module_for(traced)


def _examples(inputs: Inputs, mode: private.FakeTensorMode) -> list[torch.Tensor]:
    # A dynamic axis is traced at a size of 2 or more: PyTorch takes 1 as fixed.
    shapes = inputs.shapes(
        {name: min(max(size, 2), inputs.axes[name].max) for name, size in inputs.sizes("opt").items()}
    )
    examples = []
    for index, (name, spec) in enumerate(inputs.tensors.items()):
        if spec.axes:
            kinds = [
                DimDynamic.DYNAMIC if a in spec.axes else DimDynamic.STATIC for a in range(len(shapes[name]))
            ]
            example = mode.from_tensor(
                torch.empty(shapes[name], dtype=spec.dtype),
                source=private.GetItemSource(private.LocalSource("tensors"), index),
                symbolic_context=StatelessSymbolicContext(dynamic_sizes=kinds),
            )
        else:
            example = empty_fake(mode, shapes[name], spec.dtype)
        examples.append(example)
    return examples


@contextlib.contextmanager
def _as_in_export(mode: private.FakeTensorMode) -> Iterator[None]:
    """Models ask whether they are being exported, and `torch.cond` hands its branches to Dynamo."""
    with (
        mode,
        private.NonStrictHandler(),
        private.tracing(private.TracingContext(mode)),
        private.dynamo_config.patch(
            vars(private.export_dynamo_config) | {"do_not_emit_runtime_asserts": False}
        ),
        private.override_builtins(),
        private.ignore_backend_decomps(),
        patches.exporting(),
    ):
        yield


class _Weights:
    """The tensors in a module's attributes. Parameters and buffers are placeholders while it is traced."""

    def __init__(self, root: nn.Module, mode: private.FakeTensorMode, in_place: Container[int]) -> None:
        self.mode, self._lent = mode, in_place
        modules = [(f"{path}.".removeprefix(_PREFIX), module) for path, module in root.named_modules()]
        self.slots = [
            (prefix, tables(module), key, tensor)
            for tables in (private.own_parameters, private.own_buffers)
            for prefix, module in modules
            for key, tensor in tables(module).items()
            if tensor is not None
        ]
        #: Tied weights go by the first of their names, as in `named_parameters`.
        self.names: dict[int, str] = {}
        self.fakes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for prefix, _, key, tensor in self.slots:
            if id(tensor) in in_place:
                self.names.setdefault(id(tensor), prefix + key)
            elif id(tensor) not in self.names:
                self._add(prefix + key, tensor, mode.from_tensor(tensor, static_shapes=True))
        self.slots = [slot for slot in self.slots if id(slot[-1]) not in in_place]
        for prefix, module in modules:
            for key, value in vars(module).items():
                if isinstance(value, torch.Tensor):
                    self.names.setdefault(id(value), prefix + key)
        self.nodes: dict[fx.Node, torch.Tensor] = {}

    def _add(self, name: str, tensor: torch.Tensor, fake: torch.Tensor) -> None:
        self.names[id(tensor)], self.fakes[id(tensor)] = name, (tensor, fake)
        for key, held in vars(tensor).items():
            inner = vars(fake).setdefault(key, held)
            if isinstance(inner, private.FakeTensor):  # a part of a tensor subclass
                self._add(f"{name}_{key}", held, inner)

    @contextlib.contextmanager
    def faked(self) -> Iterator[None]:
        try:
            for _, table, key, tensor in self.slots:
                table[key] = self.fakes[id(tensor)][1]
            yield
        finally:
            for _, table, key, tensor in self.slots:
                table[key] = tensor

    def track(self) -> None:
        tracer = get_proxy_mode().tracer
        for key, (tensor, fake) in self.fakes.items():
            node = tracer.graph.create_node("placeholder", self.names[key])
            track_tensor_tree(fake, fx.Proxy(node, tracer), constant=None, tracer=tracer)
            self.nodes[node] = tensor

    def module_for(self, traced: fx.GraphModule) -> fx.GraphModule:
        """The graph with one `get_attr` at its start for each tensor that it reads."""
        graph, attributes = traced.graph, dict[str, torch.Tensor | fx.GraphModule]()
        first = {id(tensor): node for node, tensor in self.nodes.items()}
        start = next(node for node in graph.nodes if node.op != "placeholder")
        constants = []
        for node in graph.find_nodes(op="get_attr"):
            if isinstance(found := attribute(node), fx.GraphModule):
                attributes[node.target] = found
            else:
                constants.append((node, found))
        for node, tensor in constants:
            if node.users and id(tensor) not in first:
                first[id(tensor)] = self._constant(graph, start, tensor)
            if node.users:
                node.replace_all_uses_with(first[id(tensor)])
        for node, _ in constants:
            graph.erase_node(node)
        reserved = set(dir(traced))  # such as "graph"
        for node, tensor in self.nodes.items():
            if node.users:
                node.op, node.target = "get_attr", unique(_attribute_name(node.target, reserved), attributes)
                attributes[node.target] = tensor
            else:
                graph.erase_node(node)
        return new_module(attributes, graph)

    def _constant(self, graph: fx.Graph, before: fx.Node, tensor: object) -> fx.Node:
        """For a plain attribute, a global, or a literal such as `torch.tensor([1, 2])`."""
        if not isinstance(tensor, torch.Tensor):
            raise CaptureError(
                f"The model uses a {type(tensor).__name__}, an object that is neither a tensor nor a module."
            )
        if isinstance(tensor, private.FakeTensor):
            raise RuntimeError("A tensor was computed where the tracer does not see it")
        with graph.inserting_before(before):
            name = self.names.get(id(tensor), f"lifted_tensor_{len(self.nodes) - len(self.fakes)}")
            node, lent = graph.create_node("placeholder", name), id(tensor) in self._lent
        # A tensor that the user's model has lent gets its own data back after the trace.
        self.nodes[node] = tensor = tensor.data if isinstance(tensor, nn.Parameter) or lent else tensor
        meta.VAL.set(node, fake := self.mode.from_tensor(tensor, static_shapes=True))
        fake.constant = tensor
        return node


def _attribute_name(name: str, reserved: set[str]) -> str:
    """`name`, changed where FX could not hold it. FX pastes names into Python source as they are."""
    name = re.sub(r'["\\\x00-\x1f]', "_", name)
    name = ".".join(f"{part}_" if keyword.iskeyword(part) else part for part in name.split("."))
    # A module gains private names, such as "_code", when its source is made.
    while (first := name.partition(".")[0]) in reserved or (
        first.startswith("_") and first in _with_source()
    ):
        name = f"_{name}"
    return name


@functools.cache
def _with_source() -> frozenset[str]:
    return frozenset(dir(fx.GraphModule(nn.Module(), fx.Graph())))
