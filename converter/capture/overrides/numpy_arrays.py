"""NumPy within `forward`, computed on traced tensors by PyTorch's own implementation of it.

`tensor.numpy()` gives an `TracedArray`, to which NumPy hands every function that is called on one.
Functions that make an array from sizes, such as `np.arange(n)`, have no array to ask. So `np` itself is
replaced in the model's files.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import torch

from ...core.aliases import Raw
from ...ir.compat import private
from ...ir.graph import SYMBOLIC
from ...ir.symbolic.shape_env import ShapeOracle

#: Whether `numpy_globals` are set. Only one trace runs at a time.
_IS_ON = False


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(str(self.tensor.dtype).removeprefix("torch."))

    def __getattr__(self, name: str) -> Raw:
        if name.startswith("__") or name == "tensor":
            raise AttributeError(name)
        if not hasattr(private.torch_numpy.ndarray, name) and hasattr(np.ndarray, name):
            raise NotImplementedError(f"PyTorch's NumPy has no ndarray.{name}")
        found = getattr(_theirs(self), name)
        return functools.partial(_call, found) if callable(found) else _ours(found)

    def __array__(self, *args: Raw, **kwargs: Raw) -> Raw:
        raise RuntimeError("Compiled code asks for the values of a NumPy array, which a trace does not have.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Raw, **kwargs: Raw) -> Raw:
        if method != "__call__":
            raise NotImplementedError(f"PyTorch's NumPy has no {ufunc.__name__}.{method}")
        (out,) = kwargs.pop("out", (None,))
        if out is None and (tensors := [arg for arg in args if isinstance(arg, torch.Tensor)]):
            return self._with_tensor(_counterpart(ufunc), args, tensors[0])
        result = _call(_counterpart(ufunc), *args, **kwargs)
        if type(out) is not TracedArray:
            return result if out is None else self.__array__()
        out.tensor.copy_(result.tensor)
        return out

    def _with_tensor(self, function: Raw, args: Sequence[Raw], other: torch.Tensor) -> torch.Tensor:
        """As in `x / np.sqrt(n)`, the result is a tensor. NumPy's number counts as one of Python's."""
        if self.tensor.ndim:
            return _call(function, *args).tensor
        dtype = torch.result_type(other, 1.0 if self.tensor.is_floating_point() else 1)
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        result = _call(function, *(self.tensor.to(wide) if a is self else a.to(wide) for a in args)).tensor
        return (
            result.to(dtype if dtype.is_floating_point else torch.float32)
            if result.is_floating_point()
            else result
        )

    def __array_function__(
        self, func: Raw, kinds: Raw, args: Sequence[Raw], kwargs: Mapping[str, Raw]
    ) -> Raw:
        return _call(_counterpart(func), *args, **kwargs)

    def __getitem__(self, index: Raw) -> Raw:
        return _call(operator.getitem, self, index)

    def __setitem__(self, index: Raw, value: Raw) -> None:
        _call(operator.setitem, self, index, value)

    def __iter__(self) -> Iterator[TracedArray]:
        return map(TracedArray, self.tensor)

    def __len__(self) -> int:
        return len(self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __index__(self) -> int:
        return operator.index(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)


def _theirs(value: Raw) -> Raw:
    if type(value) is TracedArray:
        return private.torch_numpy.ndarray(value.tensor)
    if type(value) in (list, tuple):
        return type(value)(map(_theirs, value))
    if isinstance(value, (np.ndarray, np.generic)):
        return private.torch_numpy.ndarray(torch.tensor(np.ascontiguousarray(value).reshape(value.shape)))
    is_dtype = isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic))
    return np.dtype(value).name if is_dtype else value


def _ours(value: Raw) -> Raw:
    if type(value) in (list, tuple):
        return type(value)(map(_ours, value))
    return TracedArray(value.tensor) if isinstance(value, private.torch_numpy.ndarray) else value


def _call(function: Callable[..., Raw], /, *args: Raw, **kwargs: Raw) -> Raw:
    return _ours(function(*_theirs(args), **{name: _theirs(value) for name, value in kwargs.items()}))


def _counterpart(function: Raw) -> Raw:
    place, name = getattr(function, "__module__", "numpy"), function.__name__
    home = (
        getattr(private.torch_numpy, place.rpartition(".")[2], None)
        if place in ("numpy.linalg", "numpy.fft")
        else private.torch_numpy
    )
    if not place.startswith("numpy") or not hasattr(home, name):
        raise NotImplementedError(f"PyTorch's NumPy has no {name}")
    return getattr(home, name)


def _is_traced(value: Raw) -> bool:
    if type(value) in (list, tuple, torch.Size):
        return any(map(_is_traced, value))
    return type(value) in (TracedArray, private.FakeTensor, *SYMBOLIC)


def _if_fixed(value: Raw) -> Raw:
    """A number that is the same at all sizes, as a ratio of two may be, gives a plain NumPy number."""
    if type(value) not in (torch.SymInt, torch.SymFloat):
        return value
    only = ShapeOracle.of(value.node.shape_env).region_where(()).table(value.node.expr).only_value()
    return value if only is None else only


class _Function:
    """One of NumPy's, which is PyTorch's for a call with a traced argument."""

    def __init__(self, function: Raw) -> None:
        self.numpy_function = function

    def __getattr__(self, name: str) -> Raw:
        return getattr(self.numpy_function, name)

    def __call__(self, /, *args: Raw, **kwargs: Raw) -> Raw:
        args = tuple(map(_if_fixed, args))
        if hasattr(self.numpy_function, "stays_in_python") or not _is_traced((*args, *kwargs.values())):
            return self.numpy_function(*args, **kwargs)
        if self.numpy_function is np.arange and all(type(arg) in (int, torch.SymInt) for arg in args):
            return TracedArray(torch.arange(*args)).astype(kwargs.get("dtype") or np.int64)
        return _call(_counterpart(self.numpy_function), *args, **kwargs)


def _numpy() -> types.ModuleType:
    """A real module, so that the search for state still finds `np.random`'s."""
    made = types.ModuleType(np.__name__)
    vars(made).update(vars(np), random=np.random)
    functions = (name for name, x in vars(np).items() if callable(x) and not isinstance(x, type))
    vars(made).update({name: _Function(getattr(np, name)) for name in functions if not name.startswith("_")})
    return made


def _from_numpy(plain: Callable[..., torch.Tensor], array: Raw) -> torch.Tensor:
    return array.tensor if type(array) is TracedArray else plain(array)


def numpy_globals(
    functions: Collection[types.FunctionType],
) -> Iterator[tuple[dict[str, object], str, object]]:
    """The globals to set for `patches.tracing`. For real arrays, as in other threads, they change nothing."""
    yield vars(torch), "from_numpy", functools.partial(_from_numpy, torch.from_numpy)
    yield globals(), "_IS_ON", True
    numpy = _numpy()
    for names in {id(function.__globals__): function.__globals__ for function in functions}.values():
        yield from [(names, name, numpy) for name, value in names.items() if value is np]


def call(func: Raw, args: Sequence[Raw], kwargs: Mapping[str, Raw]) -> Raw:
    """The calls of PyTorch that give or take an array. `NotImplemented` for the others."""
    if _IS_ON and func is torch.Tensor.numpy and type(args[0]) is private.FakeTensor:
        return TracedArray(args[0])
    if func in (torch.tensor, torch.as_tensor, torch.asarray) and args and type(args[0]) is TracedArray:
        return args[0].tensor.to(kwargs.get("dtype", (*args, None)[1]), copy=func is torch.tensor)
    return NotImplemented
