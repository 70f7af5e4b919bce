"""What the user asks for: the inputs' shapes and the conversion's options."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from .errors import InputError
from .saved.cache import Cache
from .text import dtype_name
from .units import read_bytes

FLOATS = ("fp32", "fp16", "bf16")
QUANTIZED = ("int8", "fp8")
PRECISIONS = ("auto", *FLOATS, *QUANTIZED)
BACKENDS = ("auto", "tensorrt", "rtx")
MAX_RANK = 8
_MAX_SIZE = 2**31 - 1


class _Unset:
    def __repr__(self) -> str:
        return "unset"


UNSET: Any = _Unset()


class Input:
    """One argument of the model.

    Give `shape`, or `min`, `opt` and `max` for axes whose size varies between calls (`opt`, the size the
    engine is tuned for, defaults to the example's shape, else to `max`). `example` is a real tensor to
    check the conversion with, which token ids and masks need. `axes={0: "batch"}` names dynamic axes;
    axes of one name are equal across inputs. `value` is an argument that is not a tensor.
    """

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min: Sequence[int] | None = None,
        opt: Sequence[int] | None = None,
        max: Sequence[int] | None = None,
        dtype: Any = None,
        name: str | None = None,
        example: Any = None,
        axes: Mapping[int, str] | None = None,
        value: Any = UNSET,
    ) -> None:
        self.dtype, self.name, self.example, self.value = dtype, name, example, value
        self.min: tuple[int, ...] = ()
        self.opt: tuple[int, ...] = ()
        self.max: tuple[int, ...] = ()
        self.axes: dict[int, str] = {}
        if value is not UNSET:
            if any(given is not None for given in (shape, min, opt, max, dtype, example, axes)):
                raise InputError("Input(value=...) is not a tensor: it takes no shape, dtype or example.")
            return
        if name is not None and not (isinstance(name, str) and name.isprintable() and name):
            raise InputError(f"An input's name must be printable text, not {name!r}.")
        if example is not None and not hasattr(example, "is_cuda"):
            raise InputError(f"Input(example=...) must be a torch.Tensor, not {type(example).__name__}.")
        self._set_shapes(shape, min, opt, max)
        self._set_axes(axes or {})

    def _set_shapes(self, shape: Any, low: Any, opt: Any, high: Any) -> None:
        own = None if self.example is None else tuple(self.example.shape)
        if low is None and opt is None and high is None:
            if shape is None and own is None:
                raise InputError("Input needs shape=, or min= and max=, or example=, or value=.")
            # A real tensor may be empty. A typed size of 0 is a mistake.
            self.min = self.opt = self.max = _shape(own, least=0) if shape is None else _shape(shape)
        elif shape is not None or low is None or high is None:
            raise InputError("Give Input either shape=, or both min= and max= (and opt= if you like).")
        else:
            self.min, self.max = _shape(low), _shape(high)
            self.opt = _shape(opt if opt is not None else own or high)
        shapes = f"min={self.min}, opt={self.opt}, max={self.max}"
        if not len(self.min) == len(self.opt) == len(self.max):
            raise InputError(f"An input's shapes must have one rank, but {shapes}.")
        if not all(a <= b <= c for a, b, c in zip(self.min, self.opt, self.max)):
            raise InputError(f"Every axis needs min <= opt <= max, but {shapes}.")
        if own is not None and (
            len(own) != len(self.min) or not all(a <= b <= c for a, b, c in zip(self.min, own, self.max))
        ):
            raise InputError(f"The example has shape {own}, which is outside the input's {shapes}.")

    def _set_axes(self, axes: Mapping[int, str]) -> None:
        rank = len(self.opt)
        if not isinstance(axes, Mapping):
            raise InputError(f"axes= maps an axis to its name, such as {{0: 'batch'}}, not {axes!r}.")
        for axis, name in axes.items():
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise InputError(f"axes= names axis {axis!r}, but the input has {rank} axes.")
            if not isinstance(name, str) or not name:
                raise InputError(f"The name of axis {axis} must be text, such as 'batch', not {name!r}.")
            self.axes[axis % rank] = name

    def __repr__(self) -> str:
        if self.value is not UNSET:
            return f"Input(value={self.value!r})"
        if self.min == self.max:
            return f"Input(shape={self.opt})"
        return f"Input(min={self.min}, opt={self.opt}, max={self.max})"


def is_size(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _shape(given: Any, least: int = 1) -> tuple[int, ...]:
    if isinstance(given, str) or not isinstance(given, Sequence) or not all(map(is_size, given)):
        raise InputError(f"A shape is a sequence of whole numbers, such as (1, 3, 224, 224), not {given!r}.")
    shape = tuple(int(size) for size in given)
    if any(size < least for size in shape):
        raise InputError(
            f"The shape {shape} has a size that is zero or negative. Every size must be at least 1; "
            "for an axis that varies, use Input(min=..., opt=..., max=...)."
        )
    if any(size > _MAX_SIZE for size in shape):
        raise InputError(f"The shape {shape} is too large: TensorRT's sizes end at {_MAX_SIZE}.")
    if len(shape) > MAX_RANK:
        raise InputError(f"The shape {shape} has {len(shape)} axes, and TensorRT allows {MAX_RANK}.")
    return shape


@dataclass
class Options:
    """The keyword arguments of `to_trt`, checked and in one spelling."""

    precision: str = "auto"
    #: An iterable of inputs, or a path.
    calibration: Any = None
    weight_only: str | None = None
    module_precision: Mapping[str, str] | None = None
    #: Becomes one of `FLOATS`, or stays None.
    io_dtype: Any = None
    max_error: float | None = None
    tf32: bool = False
    #: Becomes a tuple such as ("sm86", "sm89"); empty for the default.
    target: Any = None
    backend: str = "auto"
    verify: bool = True
    #: Becomes a `Cache`, or stays None.
    cache: Any = None
    #: Becomes a tuple of what is named to stay in PyTorch, or None where nothing may.
    fallback: Any = None
    #: Both become bytes, or stay None.
    memory_budget: Any = None
    weight_budget: Any = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        names = [field.name for field in fields(cls)]
        if unknown := given.keys() - names:
            raise InputError(f"Unknown option {min(unknown)!r}. The options are: {', '.join(names)}.")
        return cls(**given)

    def __post_init__(self) -> None:
        self._check_precision()
        self.backend = _one_of("backend", self.backend, BACKENDS)
        self.target = _targets(self.target)
        if self.memory_budget is not None:
            self.memory_budget = read_bytes("The memory budget", self.memory_budget)
        if self.weight_budget is not None:
            self.weight_budget = read_bytes("The budget for weights", self.weight_budget, least=0)
        self.fallback = _fallback(self.fallback)
        if self.cache is not None and not isinstance(self.cache, Cache):
            self.cache = Cache(self.cache)
        for flag in ("tf32", "verify"):
            if not isinstance(getattr(self, flag), bool):
                raise InputError(f"{flag}= must be True or False, not {getattr(self, flag)!r}.")

    def _check_precision(self) -> None:
        self.precision = _one_of("precision", self.precision, PRECISIONS)
        if not isinstance(self.calibration, (Iterable, os.PathLike, type(None))) and not hasattr(
            self.calibration, "__getitem__"
        ):
            raise InputError(
                "calibration= takes an iterable of inputs, such as a list or a DataLoader, or the path of a "
                f"folder of .npy files or of an .npz, not a {type(self.calibration).__name__}."
            )
        if self.weight_only is not None:
            self.weight_only = _one_of("weight_only", self.weight_only, ("int8", "int4"))
            if self.precision in QUANTIZED:
                raise InputError(
                    f"precision={self.precision!r} quantizes weights and activations, so it does not go with "
                    "weight_only=. For the weights alone, use precision='fp16'."
                )
        if (pins := self.module_precision) is not None:
            if not isinstance(pins, Mapping) or not all(isinstance(name, str) for name in pins):
                raise InputError(f"module_precision= is a dict such as {{'head': 'fp32'}}, not {pins!r}.")
            self.module_precision = {name: _float(f"precision for {name!r}:", pins[name]) for name in pins}
        if self.io_dtype is not None:
            self.io_dtype = _float("io_dtype", self.io_dtype)
        if (limit := self.max_error) is not None:
            if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not float(limit) > 0:
                raise InputError(f"max_error= must be a positive number, such as 0.05, not {limit!r}.")
            if self.verify is False:
                raise InputError("max_error= needs verification, so it does not go with verify=False.")
            self.max_error = float(limit)


def _float(what: str, given: Any) -> str:
    """One of `FLOATS`, which may also be spelled as a dtype."""
    spelled = dtype_name(given)
    return _one_of(what, dict(zip(("float32", "float16", "bfloat16"), FLOATS)).get(spelled, given), FLOATS)


def _one_of(what: str, given: Any, choices: Sequence[str]) -> str:
    if not isinstance(given, str) or given.lower() not in choices:
        raise InputError(f"Unknown {what} {given!r}. Use one of: {', '.join(map(repr, choices))}.")
    return given.lower()


def _fallback(given: Any) -> tuple[Any, ...] | None:
    if given is None or isinstance(given, bool):
        return () if given else None
    entries = tuple(given) if isinstance(given, (list, tuple, set, frozenset)) else (given,)
    for entry in entries:
        if not (isinstance(entry, str) or callable(entry)):
            raise InputError(
                f"fallback= takes True, or a list of module paths, classes and operators, not {entry!r}."
            )
    return entries


def _targets(given: Any) -> tuple[str, ...]:
    if given is None:
        return ()
    if isinstance(given, str):
        given = given.split(",")
    targets = []
    for target in given if isinstance(given, Iterable) else [given]:
        match = re.fullmatch(r"(?:sm[_ ]?)?(\d{1,2})\.?(\d)", str(target).strip().lower())
        if not match:
            raise InputError(f"Unknown target {target!r}. Name the GPU's compute capability, such as 'sm86'.")
        targets.append(f"sm{match[1]}{match[2]}")
    return tuple(dict.fromkeys(targets))
