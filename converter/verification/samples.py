"""The values that a conversion is checked on, at sizes where the user gave no example."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import fx

from ..capture import Inputs
from ..core.errors import InputError
from ..ir.graph import floats, is_constant, val
from ..passes.evaluate import Run, in_fp32
from .reference import Tensors

_T = TypeVar("_T")
#: How far a further draw moves the values of an example.
_JITTER = 0.05


class Unsuited(InputError):
    """The model refuses all the values that were made up for one shape."""

    def __init__(self, refusal: InputError, tensors: Tensors) -> None:
        super().__init__(*refusal.args)
        self.tensors = tensors


def first_accepted(
    run: Callable[[Tensors], _T], inputs: Inputs, sizes: Mapping[str, int], seed: int = 0
) -> tuple[Tensors, _T]:
    """Inputs of these sizes on which `run` raises no `InputError`, and its result.

    Integers may be indices, lengths or placeholders that refer to an axis which now has another size.
    """
    plain = inputs.examples(sizes, seed)
    try:
        return plain, run(plain)
    except InputError as error:
        refusal = error
    given = {name: spec.example for name, spec in inputs.tensors.items() if spec.example is not None}
    if not sizes or all(name in given and given[name].shape == t.shape for name, t in plain.items()):
        raise refusal
    tried = [plain]
    for mend in _mends(sizes):
        tensors = {n: t if t.is_floating_point() or not t.numel() else mend(t) for n, t in plain.items()}
        if not any(
            all(t.is_floating_point() or t.equal(old[n]) for n, t in tensors.items()) for old in tried
        ):
            tried.append(tensors)
            with contextlib.suppress(InputError):
                return tensors, run(tensors)
    raise Unsuited(refusal, plain) if len(tried) > 1 else refusal


def _mends(sizes: Mapping[str, int]) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Changes to integers, from those that keep the most of them."""

    def below(size: int, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.long().fmod(size).to(tensor.dtype)

    def up_to(size: int, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.long().clamp(max=size).to(tensor.dtype)

    for size in sorted(set(sizes.values()) - {0}, reverse=True):
        yield functools.partial(below, size)
        yield functools.partial(up_to, size)
    yield lambda tensor: _each_once(tensor, tensor.max())
    yield lambda tensor: _each_once(tensor, tensor.min())
    yield torch.zeros_like


def _each_once(tensor: torch.Tensor, filler: torch.Tensor) -> torch.Tensor:
    """With `filler` in place of every value that occurred before."""
    ordered, places = tensor.flatten().sort(stable=True)
    return tensor.flatten().index_fill(0, places[1:][ordered[1:] == ordered[:-1]], filler).view_as(tensor)


def values_at_fault(module: fx.GraphModule, tensors: Tensors) -> bool:
    """Whether the model fails for the integers in these inputs, and not for their sizes."""
    last: list[fx.Node] = []

    def compute(node: fx.Node, read: Callable[[fx.Node], object]) -> object:
        last[:] = [node]
        return in_fp32(node, read)

    try:
        Run(module, tensors.values(), compute).outputs()
    except InputError:
        from_inputs = set(module.graph.find_nodes(op="placeholder"))
        for node in module.graph.nodes:
            if isinstance(val(node), (torch.Tensor, list, tuple)) and from_inputs & {*node.all_input_nodes}:
                from_inputs.add(node)
        operands = last[0].all_input_nodes
        # A table of the model's own that has become too short, as for positions, is a matter of size.
        return not any(map(is_constant, operands)) and any(
            node in from_inputs and not floats(val(node)) for node in operands
        )
    return True  # the graph has every condition on sizes, so the model asserts something about values


def varied(tensors: Tensors, inputs: Inputs, seed: int) -> Tensors:
    """Another draw of the same shapes. An example's floats move a little, and keep their sign and range."""
    generator = torch.Generator().manual_seed(seed)
    only_integers = not any(tensor.is_floating_point() for tensor in tensors.values())

    def vary(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor.roll(seed, -1) if only_integers and tensor.ndim else tensor
        noise = torch.randn(tensor.shape, generator=generator)
        if inputs.tensors[name].example is None or not tensor.numel():
            return noise.to(tensor.dtype)
        if tensor.equal(tensor.round()):  # a mask, or counts
            return tensor
        return (tensor * (1 + _JITTER * noise)).to(tensor.dtype).clamp(tensor.min(), tensor.max())

    return {name: vary(name, tensor) for name, tensor in tensors.items()}
