"""Puts one operator in place of each module or function that is to stay in Python without being traced.

Its results' shapes are learned from real calls. That proves nothing, so it checks them on every call.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ...core.aliases import Raw
from ...core.errors import CaptureError, InputError
from ...ir.calling import structure
from ...ir.calling.structure import Tree
from ...ir.compat import private
from ...ir.ops.call_module import CALL_MODULE, Axis, KeptCall
from ...ir.ops.foreign import Foreign, Function, as_arrays, as_tensors, name_of
from ...ir.ops.own_draws import OwnDraws
from ..diagnostics.explain import run_eagerly
from ..effects.snapshot import Heap
from ..inputs.spec import Inputs
from ..model.clone import private_copy
from ..overrides.numpy_arrays import TracedArray

_Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class _Seen:
    """One real call."""

    given: _Shapes
    result: Tree
    dtypes: list[torch.dtype]
    returned: _Shapes


class StandIn:
    """Takes the place of a module's `forward`. All copies of the model share it."""

    def __init__(self, path: str, module: nn.Module) -> None:
        self.path, self.module = path, module
        self.calls: dict[str, KeptCall] = {}
        self._seen: dict[str, list[_Seen]] = collections.defaultdict(list)
        self.learning = True

    def __call__(self, *args: Raw, **kwargs: Raw) -> Raw:
        tree, tensors, sizes = _flat((args, kwargs), with_sizes=True)
        form = json.dumps([tree, [(str(tensor.dtype), tensor.ndim) for tensor in tensors]])
        if self.learning:
            given = [tuple(tensor.shape) for tensor in tensors]
            result = self.module.forward(*args, **kwargs)
            layout, returned, _ = _flat(result, with_sizes=False)
            dtypes, shapes = [t.dtype for t in returned], [tuple(t.shape) for t in returned]
            self._seen[form].append(_Seen(given, layout, dtypes, shapes))
            return result
        if form not in self.calls:
            self.calls[form] = self._learned(tree, tensors, self._seen[form])
        call = self.calls[form]
        return structure.build(
            call.result, {str(i): t for i, t in enumerate(CALL_MODULE(tensors, sizes, call.key))}
        )

    def _learned(self, arguments: Tree, tensors: list[torch.Tensor], seen: list[_Seen]) -> KeptCall:
        forms = {json.dumps([s.result, list(map(str, s.dtypes)), list(map(len, s.returned))]) for s in seen}
        if len(forms) != 1 or not tensors or not seen[0].returned:
            what = "does not return the same kinds of things on each" if forms else "is not called so on any"
            raise CaptureError(
                f"The module {self.path!r} cannot stay in PyTorch: it "
                + (f"{what} example." if len(forms) != 1 else "takes or returns no tensor.")
                + " Name a module that holds it instead."
            )
        results = [
            (dtype, [_axis(seen, index, axis, tensors) for axis in range(len(shape))])
            for index, (dtype, shape) in enumerate(zip(seen[0].dtypes, seen[0].returned))
        ]
        return KeptCall(self.path, self.module, arguments, seen[0].result, results)


def _axis(seen: list[_Seen], index: int, axis: int, tensors: list[torch.Tensor]) -> Axis:
    """A result's first axis counts rows, so it follows an operand's or else the data."""
    sizes = [call.returned[index][axis] for call in seen]
    alike = [
        (operand, own)
        for operand, tensor in enumerate(tensors)
        for own in sorted(range(tensor.ndim), key=lambda own: own != axis)
        if [call.given[operand][own] for call in seen] == sizes and (axis or not own or len(set(sizes)) > 1)
    ]
    dynamic = [(operand, own) for operand, own in alike if not isinstance(tensors[operand].shape[own], int)]
    if axis and len(set(sizes)) == 1 and not any(own == axis for _, own in dynamic):
        return sizes[0]
    return next(iter(dynamic + alike), None)


def _flat(value: Raw, with_sizes: bool) -> tuple[Tree, list[torch.Tensor], list[Raw]]:
    """A tree whose leaves are numbered, its tensors, and then its integers if those may be sizes."""
    tensors: list[torch.Tensor] = []
    sizes: list[Raw] = []

    def collect(item: Raw, path: structure.Path) -> str | None:
        found = (
            tensors
            if isinstance(item, torch.Tensor)
            else sizes
            if type(item) in (int, torch.SymInt)
            else None
        )
        if found is None or (found is sizes and not with_sizes):
            return None
        found.append(item)
        return str(len(found) - 1 + (count if found is sizes else 0))

    count = 0
    structure.describe(value, collect)
    count, tensors[:], sizes[:] = len(tensors), [], []
    return structure.describe(value, collect), tensors, sizes


@contextlib.contextmanager
def _called_through(stand_in: StandIn, function: Function, model: nn.Module) -> Iterator[None]:
    """Wherever a module or one of the model's closures holds `function`. Other threads still reach it."""
    thread = threading.get_ident()

    @functools.wraps(function)
    def call(*args: Raw, **kwargs: Raw) -> Raw:
        traced = any(
            type(leaf) in (TracedArray, private.FakeTensor) for leaf in private.tree_leaves((args, kwargs))
        )
        kinds, given = as_tensors(
            (args, kwargs), lambda x: x.tensor if type(x) is TracedArray else torch.tensor(x.copy())
        )
        if not (traced or (stand_in.learning and kinds and threading.get_ident() == thread)):
            return function(*args, **kwargs)
        kinds, result = stand_in(kinds, given)
        return as_arrays(kinds, result, TracedArray if traced else torch.Tensor.numpy)

    vars(call)["stays_in_python"] = True
    scopes = [
        vars(module)
        for module in (*sys.modules.values(), *model.modules())
        if isinstance(module, (types.ModuleType, nn.Module))
    ]
    places = [
        (names.__setitem__, name) for names in scopes for name, value in [*names.items()] if value is function
    ]
    for cell in (cell for each in Heap(model).functions for cell in each.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is empty
            places += [(cell.__setattr__, "cell_contents")] * (cell.cell_contents is function)
    with contextlib.ExitStack() as stack:
        for assign, name in places:
            stack.callback(assign, name, function)
            assign(name, call)
        yield


@contextlib.contextmanager
def with_stand_ins(
    model: nn.Module, inputs: Inputs, parts: Sequence[str | Function]
) -> Iterator[tuple[nn.Module, list[StandIn]]]:
    """A copy of `model` in which these functions, and the modules at these paths, are not traced."""
    traced, kept, made = private_copy(model), private_copy(model, own_containers=True), []
    paths = [part for part in parts if isinstance(part, str)]
    with contextlib.ExitStack() as stack:
        for part in parts:
            if not isinstance(part, str):
                made.append(StandIn(name_of(part), Foreign(part)))
                stack.enter_context(_called_through(made[-1], part, traced))
            elif not any(part.startswith(f"{other}.") or (not other and part) for other in paths):
                made.append(StandIn(part, kept.get_submodule(part)))
                traced.get_submodule(part).forward = made[-1]
        _learn(traced, inputs, made)
        yield traced, made


def _learn(traced: nn.Module, inputs: Inputs, made: list[StandIn]) -> None:
    with OwnDraws():
        run_eagerly(traced, inputs, inputs.examples(inputs.sizes("opt")))
        for seed, end in enumerate(("opt", "min", "max"), 1):
            with contextlib.suppress(InputError):
                run_eagerly(traced, inputs, inputs.examples(inputs.sizes(end), seed))
    for stand_in in made:
        stand_in.learning = False
