"""Keeps chosen weights out of the engine, so that they can change with no build.

The pass puts an operator between each and its readers, which no other pass looks through, so none folds or
quantizes it. `as_inputs` then makes those operators inputs of the graph that is built.
"""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import fx, nn

from ..capture import Capture
from ..core._trt import DTYPES
from ..core.errors import InputError, warn
from ..core.options import Options
from ..core.ports import Port, Role
from ..core.text import dtype_name, unique
from ..ir import meta
from ..ir.graph import HALF_DTYPES, attribute, copy_module, emit, fake_mode, faking, finish, is_constant, val

Tensors = dict[str, torch.Tensor]

_library = torch.library.Library("trt_converter", "FRAGMENT")
_library.define("swappable(Tensor weight, str name) -> Tensor")
_library.impl("swappable", lambda weight, name: weight.clone(), "CompositeImplicitAutograd")
SWAPPABLE = torch.ops.trt_converter.swappable.default


def named_weights(model: nn.Module) -> Tensors:
    """The parameters and buffers, tied ones under each of their names."""
    return dict(
        [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    )


def mark_swappable(captured: Capture, options: Options) -> Capture:
    if not options.swappable:
        return captured
    weights, module = named_weights(captured.model), copy_module(captured.graph)
    chosen = {pattern: _matching(pattern, weights) for pattern in options.swappable}
    names = {_place(weights[name]): name for found in chosen.values() for name in found}
    if read := [name for name in captured.weights_read if _place(weights[name]) in names]:
        raise InputError(
            f"{min(read)!r} cannot be swappable: the model's Python code reads its value, which is then "
            "built into the engine. Leave it out of swappable=."
        )
    used = set()
    for node in filter(is_constant, list(module.graph.nodes)):
        tensor = attribute(node)
        if (name := names.get(_place(tensor))) is None:
            _require_apart(node, weights, list(names.values()))
        elif dtype_name(tensor.dtype) not in DTYPES:
            raise InputError(f"{name!r} cannot be swappable, as TensorRT has no {dtype_name(tensor.dtype)}.")
        else:
            readers = sorted(node.users)
            with module.graph.inserting_before(readers[0]):
                mark = emit(module.graph, readers[0], SWAPPABLE, node, name)
            meta.reset(mark, meta.ORIGIN.of(readers[0]), val(mark))
            for reader in readers:
                reader.replace_input_with(node, mark)
            used.add(_place(tensor))
    for pattern, found in chosen.items():
        unused = [name for name in found if _place(weights[name]) not in used]
        if len(unused) == len(found):
            raise InputError(f"swappable= names {pattern!r}, but {_UNUSED.format(repr(unused[0]))}")
        if unused := [name for name in unused if isinstance(weights[name], nn.Parameter)]:
            warn(_UNUSED.format(", ".join(map(repr, unused[:3]))).replace("the model", "The model", 1))
    return dataclasses.replace(captured, graph=finish(module))


_UNUSED = (
    "the model does not read {} as a weight, so a new value would change nothing. An adapter must be active, "
    "and not merged into its layer."
)


def _matching(pattern: str, weights: Tensors) -> list[str]:
    """A pattern covers the weights that it matches, and all within the modules that it matches."""

    def paths(name: str) -> list[str]:
        return [name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)]

    found = [
        name
        for name, tensor in weights.items()
        if tensor.numel()
        and any(pattern == path or fnmatch.fnmatchcase(path, pattern) for path in paths(name))
    ]
    if not found:
        close = difflib.get_close_matches(pattern, {path for name in weights for path in paths(name)})
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else "See model.state_dict().keys()."
        raise InputError(f"swappable= names {pattern!r}, which matches no weight of the model. {hint}")
    return found


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    """The graph's tensors share their memory with the model's, but not their names or identity."""
    if tensor.layout != torch.strided:
        return (id(tensor),)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _require_apart(node: fx.Node, weights: Tensors, names: Sequence[str]) -> None:
    def span(tensor: torch.Tensor) -> range:
        if tensor.layout != torch.strided or not tensor.numel():
            return range(0)
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)

    own = span(attribute(node))
    for name in names:
        if max(own.start, (other := span(weights[name])).start) < min(own.stop, other.stop):
            raise InputError(
                f"{name!r} cannot be swappable: the model also reads it through the stored view "
                f"{node.target!r}. Take that view in forward."
            )


@dataclasses.dataclass(frozen=True)
class Outside:
    """The weights that the engines take as inputs."""

    #: By the name of the input, in the dtype that it has.
    tensors: Tensors
    #: For each of their names in the model, that of the input.
    inputs: Mapping[str, str]

    def ports(self) -> Iterator[Port]:
        for name, tensor in self.tensors.items():
            aliases = tuple(alias for alias, port in self.inputs.items() if port == name)
            yield Port(name, dtype_name(tensor.dtype), tuple(tensor.shape), Role.WEIGHT, aliases=aliases)


def as_inputs(captured: Capture) -> tuple[Capture, Outside]:
    """The capture to build, whose last inputs are the swappable weights."""
    if not captured.graph.graph.find_nodes(op="call_function", target=SWAPPABLE):
        return captured, Outside({}, {})
    module, signature = copy_module(captured.graph), captured.signature
    graph, weights = module.graph, named_weights(captured.model)
    groups: dict[str, list[fx.Node]] = {}
    for mark in graph.find_nodes(op="call_function", target=SWAPPABLE):
        groups.setdefault(mark.args[1], []).append(mark)
    tensors: Tensors = {}
    places, last = {}, [next(iter(graph.nodes)), *graph.find_nodes(op="placeholder")][-1]
    taken = {*signature.input_names, *signature.output_names, *captured.guards.axes}
    for name, marks in groups.items():
        # Stored as its readers compute, it needs no cast on every call.
        own, wanted = weights[name].dtype, {meta.COMPUTE.get(user) for mark in marks for user in mark.users}
        dtype = (
            wanted.pop() if own is torch.float32 and len(wanted) == 1 and wanted <= {*HALF_DTYPES} else own
        )
        with graph.inserting_after(last):
            last = given = graph.placeholder(f"swappable_{len(tensors)}")
        with faking(fake_mode(graph)):
            meta.VAL.set(given, torch.empty(weights[name].shape, dtype=dtype))
        for mark in marks:
            if dtype is own:
                mark.replace_all_uses_with(given)
            else:
                mark.target, mark.args, mark.kwargs = (
                    torch.ops.aten._to_copy.default,
                    (given,),
                    {"dtype": own},
                )
                meta.COMPUTE.set(mark, dtype)
        places[_place(weights[name])] = port = unique(name, taken)
        tensors[port] = weights[name].detach().to(dtype, copy=True).contiguous()
    ports = (*signature.inputs, *(Port(name, role=Role.WEIGHT) for name in tensors))
    inputs = {name: places[_place(tensor)] for name, tensor in weights.items() if _place(tensor) in places}
    signature = dataclasses.replace(signature, inputs=ports)
    return dataclasses.replace(captured, graph=finish(module), signature=signature), Outside(tensors, inputs)
