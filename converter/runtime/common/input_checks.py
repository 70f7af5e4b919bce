"""The checks on a call's shapes, shared by both runtimes and the simulator."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping

from ...core.errors import InputError
from ...core.ports import Binding
from ...core.program import Method
from ...core.sizes import evaluate

_REMEMBERED = 1024

# The shapes that passed, by the identity of their method: it holds dicts, so it cannot be hashed.
_passed: dict[int, dict[tuple[object, ...], dict[str, int]]] = {}


def bind_axes(method: Method, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """The size of each dynamic axis in a call with these input shapes, which must suit the method."""
    passed = _passed.get(id(method))
    if passed is None:
        passed = _passed[id(method)] = {}
        weakref.finalize(method, _passed.pop, id(method), None)
    key = tuple(shapes.items())
    axes = passed.get(key)
    if axes is None:
        axes = check_shapes(method, shapes)
        if len(passed) >= _REMEMBERED:
            passed.clear()
        passed[key] = axes
    return axes.copy()


def check_names(inputs: Collection[Binding], given: Collection[str]) -> None:
    names = [binding.name for binding in inputs]
    problems = [f"there is no input {name!r}" for name in given if name not in names]
    problems += [f"{name!r} is missing" for name in names if name not in given]
    if problems:
        raise InputError(f"The model's inputs are {names}, but {' and '.join(problems)}.")


def describe(method: Method, binding: Binding) -> str:
    """A shape as people read it: `(batch=1..8, 3, 224, 224)`."""
    spans = {name: f"{name}={span.min}..{span.max}" for name, span in method.axes.items()}
    sizes = [spans.get(str(size), str(size)) for size in binding.shape]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def check_shapes(method: Method, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """`bind_axes` without its memory, so that the sizes may be symbolic."""
    check_names(method.inputs, shapes)
    axes: dict[str, int] = {}
    first_seen: dict[str, str] = {}
    for binding in method.inputs:
        shape = tuple(shapes[binding.name])
        wrong = f"Input {binding.name!r} has shape {shape}, but the engine takes {describe(method, binding)}"
        if len(shape) != len(binding.shape):
            raise InputError(f"{wrong}: {len(binding.shape)} dimensions, not {len(shape)}.")
        for index, (size, expected) in enumerate(zip(shape, binding.shape)):
            if isinstance(expected, int):
                if size != expected:
                    raise InputError(
                        f"{wrong}: axis {index} is fixed at {expected}. "
                        "To let it vary, convert with Input(min=..., opt=..., max=...)."
                    )
                continue
            span = method.axes[expected]
            if not span.min <= size <= span.max:
                raise InputError(
                    f"{wrong}: axis {index} must be from {span.min} to {span.max}. "
                    "Convert with a wider range to allow more."
                )
            if span.step > 1 and size % span.step:
                raise InputError(f"{wrong}: axis {index} must be a multiple of {span.step}.")
            here = f"axis {index} of {binding.name!r}"
            first_seen.setdefault(expected, here)
            if axes.setdefault(expected, size) != size:
                raise InputError(
                    f"The size of {expected!r} must be the same everywhere, but "
                    f"{first_seen[expected]} is {axes[expected]} and {here} is {size}."
                )
    for guard in method.guards:
        try:
            holds = evaluate(guard.condition, axes)
        except (ArithmeticError, ValueError):
            holds = False
        if not holds:
            given = ", ".join(f"{name}={size}" for name, size in axes.items())
            raise InputError(
                f"The engine is right only where {guard.condition}, and this call has {given}. "
                f"The condition arose {guard.source}\n"
                "Use sizes that meet it, or convert the model again for these sizes."
            )
    return axes
