"""A `TorchPiece` as a function."""

from __future__ import annotations

import importlib.util
import operator
from collections.abc import Callable, Mapping
from functools import partial

import safetensors.torch
import torch

from ....core.aliases import Json
from ....core.errors import ConversionError, FormatError, InputError
from ....core.program import TorchPiece
from ....ir.compat import private
from ....ir.extensions import load_plugins
from ....ir.graph import on_copies
from .allowlist import FUNCTIONS, NAMED, Function, Operand

aten = torch.ops.aten
_Reader = Callable[[list[Operand]], Operand]

#: Capture drops `contiguous()`, which these need, as other libraries' operators may.
_READ_MEMORY = (aten.view_as_complex.default, aten.view.dtype, aten.view.default)


class PieceInterpreter:
    """A piece as a function of the program's values. Any number of threads may call it."""

    def __init__(self, piece: TorchPiece) -> None:
        self.piece = piece
        self._on: dict[torch.device, Function] = {}
        self._load(torch.device("cpu"))  # so that a missing operator is found now

    def __call__(self, values: Mapping[str, Operand], device: torch.device) -> dict[str, Operand]:
        run = self._on.get(device) or self._on.setdefault(device, self._load(device))
        # Under the caller's autocast, results would not have the dtypes that the next engine reads.
        with torch.no_grad(), private.DisableAutocast():
            return dict(zip(self.piece.outputs, run(*[values[name] for name in self.piece.inputs])))

    def close(self) -> None:
        self._on.clear()

    def _load(self, device: torch.device) -> Function:
        try:
            with torch.inference_mode(False):
                constants = {k: t.to(device) for k, t in safetensors.torch.load(self.piece.weights).items()}
            graph = self.piece.graph
            if (graph["inputs"], len(graph["outputs"])) != (len(self.piece.inputs), len(self.piece.outputs)):
                raise ValueError("its inputs or outputs do not match its graph")
            return _Graph(graph, constants, device)
        except (LookupError, TypeError, ValueError, AttributeError, safetensors.SafetensorError) as error:
            raise FormatError(
                f"A PyTorch piece of the saved model is damaged ({error!r}). Save the model again."
            ) from None


class _Graph:
    def __init__(self, data: Json, constants: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self._constants, self._device = constants, device
        self._known = data["inputs"]
        #: For each value, the value whose call reads it last.
        self._last_read: dict[int, int] = {}
        self._calls: list[tuple[Function, _Reader, _Reader, str, list[int]]] = []
        for record in data["calls"]:
            function, args, kwargs = record["call"]
            (kind,) = function.keys() & {"op", "function"}
            target = _placed(self._literal(kind, function[kind]), device)
            self._calls.append((target, self._reader(args), self._reader(kwargs), record["source"], []))
            self._known += 1
        self._outputs = self._reader(data["outputs"])
        for index, reader in self._last_read.items():
            if reader < self._known:
                self._calls[reader - data["inputs"]][4].append(index)

    def __call__(self, *inputs: Operand) -> Operand:
        values = list(inputs)
        for function, args, kwargs, source, dead in self._calls:
            try:
                values.append(function(*args(values), **kwargs(values)))
            except (ConversionError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise InputError(
                    f"PyTorch fails on these inputs with {source}\n{type(error).__name__}: {str(error)[:600]}"
                ) from error
            for index in dead:
                values[index] = None
        return self._outputs(values)

    def _reader(self, data: Json) -> _Reader:
        """A function from the values so far to an argument."""
        if isinstance(data, list):
            items = [self._reader(item) for item in data]
            return lambda values: [item(values) for item in items]
        if not isinstance(data, dict):
            return lambda values: data
        ((kind, content),) = data.items()
        if kind == "value":
            self._last_read[range(self._known).index(content)] = self._known
            return operator.itemgetter(content)
        if kind == "dict":
            entries = [(key, self._reader(item)) for key, item in content.items()]
            return lambda values: {key: item(values) for key, item in entries}
        literal = self._literal(kind, content)
        return lambda values: literal

    def _literal(self, kind: str, content: Json) -> Operand:
        if kind == "torch" and isinstance(vars(torch)[content], NAMED):
            return vars(torch)[content]
        readers: dict[str, Callable[[Json], Operand]] = {
            "constant": self._constants.__getitem__,
            "complex_constant": lambda name: torch.view_as_complex(self._constants[name]),
            "graph": lambda data: _Graph(data, self._constants, self._device),
            "float": float,
            "complex": complex,
            "device": lambda _: self._device,
            "op": lambda names: _find(*names),
            "function": FUNCTIONS.__getitem__,
        }
        return readers[kind](content)


def _find(name: str, home: str) -> private.OpOverload:
    namespace, packet, overload = name.split(".")
    if namespace == "torchvision" and importlib.util.find_spec(namespace):
        importlib.import_module(namespace)
    if namespace == "trt_plugins":
        load_plugins()
    op = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)
    if op is None:
        cure = f"Run `import {home}`" if home not in ("", "__main__") else "Import the code that defines it"
        if namespace in ("aten", "prims"):
            cure = "Install the release of torch that it was converted with"
        raise InputError(
            f"The model runs {namespace}.{packet} in PyTorch, and that operator is not registered in this "
            f"process. {cure} before loading the model."
        )
    # `torch.ops` also holds TorchScript's built-ins, some of which open files.
    if not private.has_kernel(op.name()) or name.startswith("aten.from_file."):
        raise ValueError(f"{name} is not an operator on tensors")
    return op


def _placed(function: Function, device: torch.device) -> Function:
    """`function`, given its tensors as the model gave them before capture dropped their layout and device."""
    if function is on_copies:
        return lambda op, *args, **kwargs: _call_placed(op, device, partial(on_copies, op), *args, **kwargs)
    plain = getattr(function, "namespace", "aten") in ("aten", "prims") and function not in _READ_MEMORY
    return function if plain else partial(_call_placed, function, device, function)


def _call_placed(
    op: private.OpOverload, device: torch.device, function: Function, /, *args: Operand, **kwargs: Operand
) -> Operand:
    has_kernel = private.has_kernel_for_key
    place = torch.device("cpu") if device.type == "cuda" and not has_kernel(op.name(), "CUDA") else device
    args, kwargs = private.tree_map_only(torch.Tensor, lambda t: t.to(place).contiguous(), (args, kwargs))
    return private.tree_map_only(torch.Tensor, lambda t: t.to(device), function(*args, **kwargs))


def operators(piece: TorchPiece) -> list[private.OpOverload]:
    """The operators that a piece calls, in its branches too."""
    found = private.tree_leaves(
        piece.graph, is_leaf=lambda data: isinstance(data, dict) and [*data] == ["op"]
    )
    return [_find(*data["op"]) for data in found if isinstance(data, dict) and isinstance(data["op"], list)]
