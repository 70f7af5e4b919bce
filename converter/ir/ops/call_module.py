"""An operator that calls a module as it is, for one that `fallback=` names and that cannot be traced."""

from __future__ import annotations

import copy
import json
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from ...core import pickles
from ...core.aliases import Json, Raw
from ...core.errors import InputError
from ...core.text import dtype_name
from ..calling import structure
from ..calling.structure import Tree
from ..compat import private
from ..graph import Size
from .foreign import Foreign, Function, named

_LIBRARY = torch.library.Library("trt_converter", "FRAGMENT")
_LIBRARY.define("call_module(Tensor[] tensors, SymInt[] sizes, str key) -> Tensor[]")
CALL_MODULE = torch.ops.trt_converter.call_module.default

#: An axis of a result: a number, an operand and an axis of that, or None where data decides.
Axis = int | tuple[int, int] | None
_CALLS: weakref.WeakValueDictionary[str, KeptCall] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class KeptCall:
    """One way in which a module is called. The graph has its `key`, and whatever holds the graph holds it."""

    path: str
    module: nn.Module
    #: Their leaves are numbered. Among the arguments, the sizes follow the tensors.
    arguments: Tree
    result: Tree
    results: list[tuple[torch.dtype, list[Axis]]]
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        self._on = {torch.device("cpu"): self.module}
        _CALLS[self.key] = self

    def __reduce__(self) -> tuple[object, ...]:
        trees = json.dumps([self.arguments, self.result])
        return pickles.reduce(
            "kept call", path=self.path, module=self.module, trees=trees, results=self.results, key=self.key
        )

    def __call__(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
        device = tensors[0].device
        if device not in self._on:
            self._on[device] = copy.deepcopy(self.module).to(device)
        with torch.inference_mode(False):  # where writes are counted
            copies = [tensor.clone() for tensor in tensors]
        args, kwargs = structure.build(self.arguments, dict(zip(map(str, range(1 << 30)), (*copies, *sizes))))
        found: dict[str, Raw] = {}
        result = self._on[device].forward(*args, **kwargs)
        # Under a dispatch mode, as in verification, no write is counted. On the CPU it is cheap to look.
        suspects = [(c, tensor) for c, tensor in zip(copies, tensors) if private.version(c) or not c.is_cuda]
        if not all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in suspects):
            raise self._unlike("writes to its arguments, which the rest of the model would not see")
        try:
            structure.match(self.result, result, found, ("its result",))
        except InputError as error:
            raise self._unlike(f"returns something else than on the examples. {error}") from None
        for tensor, (dtype, axes) in zip(found.values(), self.results):
            shape = [_size(axis, tensors) for axis in axes]
            fits = isinstance(tensor, torch.Tensor) and (tensor.dtype, tensor.ndim) == (dtype, len(shape))
            if not fits or any(wanted not in (None, size) for wanted, size in zip(shape, tensor.shape)):
                now = (
                    f"{tensor.dtype} {tuple(tensor.shape)}"
                    if isinstance(tensor, torch.Tensor)
                    else repr(tensor)
                )
                raise self._unlike(f"returns {now}, where the examples led to {dtype} {tuple(shape)}")
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in found.values()]

    def _unlike(self, what: str) -> InputError:
        return InputError(f"The module {self.path!r}, which stays in PyTorch, {what}.")


def restored(path: str, module: nn.Module, trees: str, results: Raw, key: str) -> KeptCall:
    arguments, result = json.loads(trees)
    return _CALLS.get(key) or KeptCall(path, module, arguments, result, results, key)


def described(call: KeptCall) -> Json:
    """The call of a function, as a saved model holds it."""
    results = [[dtype_name(dtype), axes] for dtype, axes in call.results]
    return {
        "name": call.path,
        "key": call.key,
        "arguments": call.arguments,
        "result": call.result,
        "results": results,
    }


def from_description(data: Json, allowed: Sequence[Function]) -> KeptCall:
    module = Foreign(named(data["name"], allowed))
    results = [
        (getattr(torch, dtype), [tuple(axis) if isinstance(axis, list) else axis for axis in axes])
        for dtype, axes in data["results"]
    ]
    return restored(
        data["name"], module, json.dumps([data["arguments"], data["result"]]), results, data["key"]
    )


def kept_call(key: str) -> KeptCall:
    return _CALLS[key]


def _size(axis: Axis, tensors: Sequence[torch.Tensor]) -> Size | None:
    return tensors[axis[0]].shape[axis[1]] if isinstance(axis, tuple) else axis


def _shapes(tensors: Sequence[torch.Tensor], sizes: Sequence[Size], key: str) -> list[torch.Tensor]:
    def size(axis: Axis) -> Size:
        return torch.library.get_ctx().new_dynamic_size() if axis is None else _size(axis, tensors)

    return [tensors[0].new_empty(list(map(size, axes)), dtype=dtype) for dtype, axes in _CALLS[key].results]


_LIBRARY.impl(
    "call_module", lambda tensors, sizes, key: _CALLS[key](tensors, sizes), "CompositeExplicitAutograd"
)
torch.library.register_fake(CALL_MODULE, _shapes, lib=_LIBRARY)
