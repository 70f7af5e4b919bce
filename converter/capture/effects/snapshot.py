"""The Python objects that a model can reach, so that what a call does to them is seen and undone.

From the model's attributes the walk takes everything. From code it takes closures and defaults, and those
members of modules and classes that some reached function names. It stays out of PyTorch and Python's library.
"""

from __future__ import annotations

import array
import collections
import contextlib
import dis
import functools
import gc
import numbers
import random
import sys
import types
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import sympy
import torch
from torch import nn

from ...core.aliases import Raw
from ...core.text import unique
from ...ir.analysis.alias import storage
from ...ir.compat import private
from ...ir.graph import SYMBOLIC
from ...ir.symbolic.arithmetic import operation_of
from . import containers
from .abstract_value import AbstractValue
from .containers import ABSENT, ContainerAdapter

#: Their objects, such as loggers and locks, hold nothing of the model's.
_OPAQUE = {*sys.stdlib_module_names, "torch", "numpy", "sympy", __name__.partition(".")[0]}
#: Nor do those of the tools that a model may run under, and from which the whole process can be reached.
_OPAQUE |= {"IPython", "ipykernel", "pytest", "_pytest", "pluggy", "tqdm", "matplotlib", "huggingface_hub"}
#: Except for these modules' objects, which are there to hold things.
_HOLDING = {"types", "collections", "argparse", "queue", "_thread", "weakref"}
_ATOMS = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
MEMBERS = ("_modules", "_parameters", "_buffers")
_BOOKKEEPING = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"training"}
_SEQUENCES = (list, collections.deque, bytearray, array.array)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
LRU_CACHE = type(functools.cache(int))
#: Python calls these without their being named.
_IMPLICIT = {"__call__", "__getattr__", "__setattr__", "__getitem__", "__setitem__", "__iter__", "__next__"}
_IMPLICIT |= {"__enter__", "__exit__", "__get__"}
_MAX_ARRAY_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class Entry:
    """One attribute, item or variable, with the value that it had when the walk found it."""

    holder: ContainerAdapter
    key: Hashable
    before: object

    @property
    def name(self) -> str:
        return self.holder.name_of(self.key)

    def get(self) -> object:
        return self.holder.read().get(self.key, ABSENT)

    def set(self, value: object) -> None:
        self.holder.put(self.key, value)


@dataclass(frozen=True, eq=False)
class Change(Entry):
    after: object


class Heap:
    """A snapshot of what `root` holds. With `outside`, also of what its code can reach."""

    def __init__(self, root: object, outside: bool = True) -> None:
        self.holders: list[ContainerAdapter] = []
        #: They cannot be wound back, so a trace must not advance them.
        self.iterators: list[object] = []
        #: Whether anything in it exists only within a trace.
        self.traced = False
        #: The fake tensors and symbolic numbers among those.
        self.fakes: list[object] = []
        #: The functions that were reached, but for those of PyTorch and of Python's library.
        self.functions: list[types.FunctionType] = []
        self._seen: dict[int, object] = {}
        self._tables: set[int] = set()
        self._labels: set[str] = set()
        self._names = {"forward", *_IMPLICIT}
        self._unnamed: dict[str, list[tuple[str, object]]] = {}
        self._owned = True
        self._queue = collections.deque[tuple[str, object]]([("", root)])
        self._code: list[tuple[str, object]] = []
        self._drain()
        if outside:
            self._owned = False
            for name, value in self._code:
                self._visit_code(name, value)
            self._drain()
        self._before = [holder.read() for holder in self.holders]

    def entries(self) -> Iterator[Entry]:
        for holder, before in zip(self.holders, self._before):
            for key, value in before.items():
                yield Entry(holder, key, value)

    def find(self, name: str) -> Entry | None:
        """The entry of this name, which the same attribute has in every copy of a model."""
        for holder, before in zip(self.holders, self._before):
            for key in before if name.startswith(holder.name) else ():
                if holder.name_of(key) == name:
                    return Entry(holder, key, before[key])
        return None

    def references(self, targets: list[object]) -> list[Entry]:
        """The entries that hold one of these objects, or a method of one."""
        wanted = set(map(id, targets))
        methods = (types.MethodType, types.BuiltinMethodType)
        return [
            Entry(holder, key, value)
            for holder, before in zip(self.holders, self._before if wanted else ())
            for key, value in before.items()
            if id(value.__self__ if isinstance(value, methods) else value) in wanted
        ]

    def mentioned(self, ids: Collection[int]) -> set[int]:
        """Which of the objects with these ids are held, or have their id held, but by a module's tables."""
        tables = [id(holder.target) in self._tables for holder in self.holders]
        parts: list[Raw] = [value for value in self._seen.values() if type(value) in (tuple, frozenset)]
        for before, is_table in zip(self._before, tables):
            parts += () if is_table else (*before, *before.values())
        found = set()
        for part in parts:
            if type(part) in (tuple, frozenset):
                parts += part
            elif issubclass(type(part), weakref.ref):
                parts.append(part())
            found.add(part if type(part) is int else id(part))
        owners = (value.__self__ for value in self._seen.values() if type(value) is types.MethodType)
        return {key for key in (*found, *map(id, owners)) if key in ids}

    def changes(self) -> list[Change]:
        found = []
        for holder, before in zip(self.holders, self._before):
            if containers.unchanged(before, now := holder.read()):
                continue
            for key in {**before, **now}:
                old, new = before.get(key, ABSENT), now.get(key, ABSENT)
                if old is not new and not (holder.owned and key in _BOOKKEEPING) and not same(old, new):
                    found.append(Change(holder, key, old, new))
        return found

    def restore(self) -> None:
        for holder, before in zip(self.holders, self._before):
            holder.restore(before)

    def _drain(self) -> None:
        while self._queue:
            name, value = self._queue.popleft()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(name, value)

    def _hold(self, kind: type[ContainerAdapter], name: str, target: object, follow: bool = True) -> None:
        if name in self._labels and kind not in (containers.Members, containers.Memo):
            name = unique(name, self._labels)
        self._labels.add(name)
        self.holders.append(holder := kind(name, target, self._owned))
        if follow:
            entries = holder.read().items()
            self._queue.extend((holder.name_of(k), v) for k, v in entries if type(v) not in _ATOMS)

    def _visit(self, name: str, value: object) -> None:
        kind = type(value)  # proxies answer `isinstance` by running code
        if issubclass(kind, (torch.Tensor, AbstractValue, *SYMBOLIC)):
            if issubclass(kind, (private.FakeTensor, AbstractValue, *SYMBOLIC)):
                self.traced = True
                self.fakes.append(value)
        elif issubclass(kind, (types.FunctionType, types.ModuleType, type, LRU_CACHE)):
            self._code.append((name, value)) if self._owned else self._visit_code(name, value)
        elif issubclass(kind, nn.Module):
            self._visit_module(name, value)
        else:
            self._visit_contents(name, value, kind)
            if not _opaque(kind) or kind.__module__ in _HOLDING:
                if type(attributes := _attributes(value)) is dict:
                    self._seen[id(attributes)] = attributes
                    self._hold(containers.Members, name, attributes)
                if hasattr(kind, "__slots__"):
                    self._hold(containers.SlotMembers, name, value)
                self._queue.append((name, kind))

    def _visit_module(self, name: str, module: nn.Module) -> None:
        attributes = vars(module)
        self._hold(containers.Members, name, attributes, follow=False)
        prefix = f"{name}." if name else ""
        for key, item in attributes.items():
            if key in MEMBERS and isinstance(item, dict):
                if id(item) not in self._seen:  # modules may share them
                    self._seen[id(item)] = item
                    self._tables.add(id(item))
                    self._hold(containers.Members, name, item)
            elif (key not in _BOOKKEEPING or key in _HOOKS) and type(item) not in _ATOMS:
                self._queue.append((prefix + key, item))
        self._queue.append((name, type(module)))

    def _visit_contents(self, name: str, value: Raw, kind: type) -> None:
        if issubclass(kind, dict):
            self._hold(containers.Items, name, value)
        elif issubclass(kind, _SEQUENCES):
            self._hold(containers.Sequence, name, value)
        elif issubclass(kind, set):
            self._hold(containers.Set, name, value)
        elif issubclass(kind, (tuple, frozenset)):
            self._queue.extend((f"{name}[{i}]", item) for i, item in enumerate(value))
        elif issubclass(kind, np.ndarray):
            if value.flags.writeable and not value.dtype.hasobject and value.nbytes <= _MAX_ARRAY_BYTES:
                self._hold(containers.Array, name, value)
        elif issubclass(kind, _GENERATORS):
            self._hold(containers.Generator, name, value)
        elif issubclass(kind, (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod)):
            self._queue.extend((name, getattr(value, part, None)) for part in ("__self__", "__func__"))
        elif issubclass(kind, functools.partial):
            self._queue.extend((name, part) for part in (value.func, value.args, value.keywords))
        elif issubclass(kind, (property, functools.cached_property)):
            self._queue.extend((name, getattr(value, part, None)) for part in ("fget", "fset", "func"))
        elif hasattr(kind, "__next__") and kind.__module__ in ("builtins", "itertools"):
            self.iterators.append(value)

    def _visit_code(self, name: str, value: Raw) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(name, value)
        elif isinstance(value, LRU_CACHE):
            self._hold(containers.Memo, name, value, follow=False)
            self._queue.extend((name, item) for item in (value.__wrapped__, *memoized(value)))
        elif isinstance(value, types.ModuleType):
            label = vars(value).get("__name__", "")
            if label.partition(".")[0] not in _OPAQUE or label in ("random", "numpy", "numpy.random"):
                self._namespace(label, vars(value), value)
        elif not _opaque(value):
            self._namespace(value.__qualname__, vars(value), value)
            self._queue.extend((name, base) for base in value.__bases__)

    def _visit_function(self, name: str, function: types.FunctionType) -> None:
        scope = function.__globals__
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        if f"{scope.get('__name__')}".partition(".")[0] in _OPAQUE:  # a decorator's wrapper, at most
            inner = (containers.Cell(variable, cell, False).read().get(None) for variable, cell in cells)
            self._queue.extend((name, item) for item in inner if callable(item))
            return
        self.functions.append(function)
        for variable, cell in cells:
            if id(cell) not in self._seen:
                self._seen[id(cell)] = cell
                self._hold(containers.Cell, variable, cell)
        self._hold(containers.Members, function.__name__, vars(function))
        defaults = (function.__defaults__, *(function.__kwdefaults__ or {}).values())
        self._queue.extend((f"a default argument of {function.__name__}", item) for item in defaults)
        if id(scope) not in self._seen:
            self._seen[id(scope)] = scope
            self.holders.append(containers.Globals("", scope, False, self._names))
        self._queue.extend((module, sys.modules.get(module)) for module in _imports(function.__code__))
        for word in _words(function.__code__):
            self._queue.append((word, scope.get(word)))
            if word not in self._names:
                self._names.add(word)
                self._queue.extend(self._unnamed.pop(word, ()))

    def _namespace(self, name: str, members: Mapping[str, object], owner: object) -> None:
        if isinstance(owner, type):
            self.holders.append(containers.Class(name, owner, False, self._names))
        elif id(members) not in self._seen:
            self._seen[id(members)] = members
            self.holders.append(containers.Globals(name, members, False, self._names))
        for key, item in list(members.items()):
            if type(item) not in _ATOMS:
                waiting = self._queue if key in self._names else self._unnamed.setdefault(key, [])
                waiting.append((f"{name}.{key}", item))


@contextlib.contextmanager
def restoring(model: nn.Module) -> Iterator[Heap]:
    """Undo what the block does to the model's attributes, and to the objects in them."""
    heap = Heap(model, outside=False)
    tables = (
        table(each) for each in model.modules() for table in (private.own_parameters, private.own_buffers)
    )
    weights = [(tensor, tensor.data) for table in tables for tensor in table.values() if tensor is not None]
    try:
        yield heap
    finally:
        heap.restore()
        for tensor, data in weights:
            if storage(tensor) != storage(data):
                tensor.data = data


def same(a: Raw, b: Raw) -> bool:
    """Whether `b` is as good as `a`: no call of the model could tell them apart."""
    if a is b:
        return True
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return storage(a) is not None and storage(a) == storage(b) and _view(a) == _view(b)
    if type(a) is float and isinstance(b, torch.SymFloat):
        return _cancels_to(a, b.node.expr)
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(other := tuple(b)) and all(map(same, a, other))
    return (type(a) in _ATOMS or isinstance(a, (numbers.Number, *SYMBOLIC))) and (
        a == b if isinstance(a, (str, bytes)) else repr(a) == repr(b)
    )


def _cancels_to(number: float, expression: sympy.Expr) -> bool:
    """Whether it is `number` but for rounding, as a LoRA's scaling is after `*= scale` and `/= scale`."""
    plain = expression.replace(lambda e: operation_of(e).name == "div", lambda e: e.args[0] / e.args[1])
    return bool(plain.is_number and abs(plain - number) <= 1e-12 * abs(number))


def memoized(cache: Raw) -> list[object]:
    """What an `lru_cache` holds. Python shows that only to the garbage collector."""
    found: list[object] = []
    for part in gc.get_referents(cache):
        if type(part) is dict and part is not vars(cache) and cache.cache_info().maxsize is None:
            found += [*part, *part.values()]
        elif type(part) is not dict or not all("lru_list" in type(v).__name__ for v in part.values()):
            found += [] if part is vars(cache) or isinstance(part, type) or callable(part) else [part]
    return found


def _view(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {tensor.shape} {tensor.stride()} {tensor.storage_offset()}"


def _opaque(kind: type) -> bool:
    return f"{kind.__module__}".partition(".")[0] in _OPAQUE


def _attributes(value: object) -> object:
    try:
        return type(value).__getattribute__(value, "__dict__")
    except (AttributeError, TypeError, ReferenceError):
        return None


@functools.lru_cache(maxsize=8192)
def _imports(code: types.CodeType) -> list[str]:
    """The modules that `code` imports as it runs."""
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return []
    return [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]


@functools.lru_cache(maxsize=8192)
def _words(code: types.CodeType) -> frozenset[str]:
    """The names that `code` may look up. Constructors are left out: they ran before the call."""
    words = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            words |= _words(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            words.add(constant)
    return frozenset(words - {"__init__"})
