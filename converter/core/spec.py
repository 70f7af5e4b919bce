"""An argument of the model, as the user describes it."""

from __future__ import annotations

import numbers
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .aliases import Raw
from .errors import InputError

MAX_RANK = 8
_MAX_SIZE = 2**31 - 1


class _Unset:
    def __new__(cls) -> _Unset:
        return globals().get("UNSET") or super().__new__(cls)  # copies and pickles give the same one

    def __repr__(self) -> str:
        return "unset"


UNSET: Raw = _Unset()


class Input:
    """One argument of the model.

    Give `shape`, or `min`, `opt` and `max` for axes whose size varies between calls (`opt`, the size the
    engine is tuned for, defaults to the example's shape, else to `max`). `example` is a real tensor to
    check the conversion with, which token ids and masks need. `axes={0: "batch"}` names dynamic axes;
    axes of one name are equal across inputs. `multiple_of={2: 32}` lets an axis take only multiples.
    `value` is an argument that is not a tensor. With `varies=True` it is a number that each call may
    change; an integer that the model uses as a size needs its `min` and `max` too.
    """

    #: For an `Input` that an earlier release has pickled.
    multiple_of: Mapping[int, int] = types.MappingProxyType({})
    varies = False

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min: Sequence[int] | int | None = None,
        opt: Sequence[int] | None = None,
        max: Sequence[int] | int | None = None,
        dtype: Raw = None,
        name: str | None = None,
        example: Raw = None,
        axes: Mapping[int, str] | None = None,
        multiple_of: Mapping[int, int] | None = None,
        value: Raw = UNSET,
        varies: bool = False,
    ) -> None:
        self.dtype, self.name, self.example, self.value = dtype, name, example, value
        self.min: tuple[int, ...] = ()
        self.opt: tuple[int, ...] = ()
        self.max: tuple[int, ...] = ()
        self.axes: dict[int, str] = {}
        self.multiple_of = {}
        if varies:
            self._set_varying(min, max)
            min = max = None
        if value is not UNSET:
            if any(given is not None for given in (shape, min, opt, max, dtype, example, axes, multiple_of)):
                raise InputError("Input(value=...) is not a tensor: it takes no shape, dtype or example.")
            return
        if name is not None and not (isinstance(name, str) and name.isprintable() and name):
            raise InputError(f"An input's name must be printable text, not {name!r}.")
        if example is not None and not hasattr(example, "is_cuda"):
            raise InputError(f"Input(example=...) must be a torch.Tensor, not {type(example).__name__}.")
        self._set_shapes(shape, min, opt, max)
        self._set_axes(axes or {})
        self._set_multiples(multiple_of or {})

    def _set_varying(self, low: Raw, high: Raw) -> None:
        if not is_size(self.value) and not isinstance(self.value, float):
            raise InputError(
                f"varies=True is for a number, as in Input(value=0.7, varies=True), not {self.value!r}."
            )
        self.varies = True
        if low is not None or high is not None:
            if not all(map(is_size, (low, self.value, high))) or not 0 <= low <= int(self.value) <= high:
                raise InputError("A size that varies takes whole numbers, with 0 <= min <= value <= max.")
            self.min, self.opt, self.max = (int(low),), (int(self.value),), (int(high),)

    def _set_shapes(self, shape: Raw, low: Raw, opt: Raw, high: Raw) -> None:
        own = None if self.example is None else tuple(self.example.shape)
        if low is None and opt is None and high is None:
            if shape is None and own is None:
                raise InputError("Input needs shape=, or min= and max=, or example=, or value=.")
            # A real tensor may be empty. A typed size of 0 is a mistake.
            self.min = self.opt = self.max = _shape(own, least=0) if shape is None else _shape(shape)
        elif shape is not None or low is None or high is None:
            raise InputError("Give Input either shape=, or both min= and max= (and opt= if you like).")
        else:
            self.min, self.max = _shape(low, least=0), _shape(high)
            self.opt = _shape(opt if opt is not None else own or high, least=0)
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

    def _set_multiples(self, multiples: Mapping[int, int]) -> None:
        rank = len(self.opt)
        if not isinstance(multiples, Mapping):
            raise InputError(f"multiple_of= maps an axis to a number, such as {{2: 32}}, not {multiples!r}.")
        for axis, step in multiples.items():
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise InputError(f"multiple_of= names axis {axis!r}, but the input has {rank} axes.")
            if not is_size(step) or step < 1:
                raise InputError(f"multiple_of= takes whole numbers from 1 up, not {step!r}.")
            for end in "min", "opt", "max":
                if (size := getattr(self, end)[axis]) % step:
                    raise InputError(f"Axis {axis} takes multiples of {step}, but its {end} is {size}.")
            self.multiple_of = {**self.multiple_of, axis % rank: int(step)}

    def __repr__(self) -> str:
        if self.value is not UNSET:
            return f"Input(value={self.value!r}{', varies=True' * self.varies})"
        if self.min == self.max:
            return f"Input(shape={self.opt})"
        return f"Input(min={self.min}, opt={self.opt}, max={self.max})"


@dataclass(frozen=True)
class Generation:
    """In place of `input_shape`: convert a model of Transformers for `generate`, with a KV cache.

    `max_batch` counts each beam as a sequence, and `max_tokens` counts the prompt. `source` is the input of
    an encoder, as a shape or an `Input` with a batch of 1. Text has up to `max_tokens` by default.
    `examples` are what a tokenizer or processor gives for real prompts. The conversion is checked on what the
    model generates from them, or by default from its first token alone.
    """

    max_batch: int = 1
    max_tokens: int = 1024
    source: Raw = None
    examples: Sequence[Mapping[str, Raw]] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.examples, (list, tuple)) or not all(
            isinstance(e, Mapping) for e in self.examples
        ):
            raise InputError("examples= is a list of the model's arguments, such as [tokenizer('Hello')].")
        for name, least in ("max_batch", 1), ("max_tokens", 2):
            if not is_size(value := getattr(self, name)) or not least <= value <= _MAX_SIZE:
                raise InputError(f"{name} must be a whole number from {least} up, not {value!r}.")
            object.__setattr__(self, name, int(value))


def is_size(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _shape(given: Raw, least: int = 1) -> tuple[int, ...]:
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
