"""Reads `--input`: a shape as people type it, an example, a photograph or a literal value."""

from __future__ import annotations

import ast
import inspect
import os
import re
import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..core.aliases import Raw
from ..core.errors import InputError
from ..core.images import SUFFIXES
from ..core.spec import UNSET, Input

if TYPE_CHECKING:
    import torch

#: trtexec quotes a name that holds a colon. A file's name, or a drive's, is no input's.
_NAME = r"""(?:'(?P<quoted>[^']+)'|(?P<name>[A-Za-z_][\w.]*)(?<!\.npy))\s*(?:=|:(?!(?<=^.:)[\\/]))\s*"""
_WHOLE = re.compile(rf"(?:{_NAME})?(?P<body>.*?)(?:\s*:\s*(?P<dtype>[a-z][\w.]*))?", re.IGNORECASE)
_NEXT = re.compile(r"\s*,\s*(?=(?:'[^']+'|[A-Za-z_][\w.]*)\s*[:=])")
_LITERAL = re.compile(
    r"(?P<name>[A-Za-z_]\w*)\s*=\s*"
    r"""(?P<value>[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|[A-Za-z_][\w-]*|'[^']*'|"[^"]*")"""
)
_SIZE = re.compile(r"(?P<sizes>-?\d+(?:\.\.\d+){0,2})(?:@(?P<label>\w+))?")
_SEPARATOR = re.compile(r"\s*[,×*]\s*|\s*[xX]\s*(?=-?\d)|\s+")


@dataclass(frozen=True)
class Typed:
    """One `--input`, as far as it can be read without the model."""

    #: None for a photograph that was given no shape.
    spec: Input | None
    name: str | None = None
    photograph: Path | None = None
    dtype: str | None = None
    #: `iters=3` is a number, unless the parameter takes a tensor. It is then a shape.
    number: int | None = None


def parse_inputs(text: str) -> list[Typed]:
    """One input, or several named ones with commas between them, as trtexec takes them."""
    return [_typed(part) for part in _NEXT.split(text)]


def _typed(text: str) -> Typed:
    if found := _LITERAL.fullmatch(text.strip()):
        name, value = found["name"], literal(found["value"])
        return (
            Typed(None, name, number=value)
            if type(value) is int
            else Typed(Input(value=value, name=name), name)
        )
    match = _WHOLE.fullmatch(text.strip())
    if match is None or not match["body"].lower().endswith(SUFFIXES):
        return Typed(spec := parse_input(text), spec.name)
    name, dtype = match["name"] or match["quoted"], match["dtype"]
    shape, file = _shape_and_file(match["body"])
    return Typed(_ranged(shape, text) if shape else None, name, Path(file).expanduser(), dtype)


def literal(text: str) -> Raw:
    """A Python literal, or else the text itself."""
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false", "none") else text)
    except (ValueError, SyntaxError, TypeError):
        return os.path.expanduser(text)


def _shape_and_file(body: str) -> tuple[str, str]:
    shape, _, file = body.partition("=")
    return (shape.strip(), file.strip()) if file and re.fullmatch(r"[\d(\[][^/\\]*", shape) else ("", body)


def parse_input(text: str) -> Input:
    match = _WHOLE.fullmatch(text.strip())
    if match is None or not match["body"]:
        raise _unreadable(text)
    body = match["body"]
    named: Raw = {"name": match["name"] or match["quoted"], "dtype": match["dtype"]}
    if not body.lower().endswith(".npy"):
        return _ranged(body, text, **named)
    import torch

    shape, file = _shape_and_file(body)
    example = torch.from_numpy(read_array(file))
    return _ranged(shape, text, example=example, **named) if shape else Input(example=example, **named)


def _ranged(body: str, text: str, **given: Raw) -> Input:
    body = re.sub(r"^(?:torch\.Size)?[(\[]+\s*(.*?)[\s,]*[)\]]+$", r"\1", body)
    spans, axes = [], {}
    for axis, part in enumerate(_SEPARATOR.split(body) if body else ()):
        if (size := _SIZE.fullmatch(part)) is None:
            raise _unreadable(text)
        ends = [int(end) for end in size["sizes"].split("..")]
        spans.append((ends[0], ends[len(ends) // 2], ends[-1]))
        if size["label"]:
            axes[axis] = size["label"]
    if any(low < 1 for low, _, _ in spans):
        raise InputError(
            f"--input {text} has a size that is zero or negative. Every size must be at least 1; "
            "for an axis that varies, give its range, as in 1..8x3x224x224."
        )
    low, opt, high = ([span[end] for span in spans] for end in range(3))
    return Input(min=low, opt=opt, max=high, axes=axes, **given)


def _unreadable(text: str) -> InputError:
    return InputError(
        f"Cannot read --input {text!r}. Write a shape such as 1x3x224x224, 1..8x3x224x224 for a dynamic "
        "batch, or ids=1x128:int64 with a name and a dtype. An example follows a shape after "
        "'=', as in 1..8x3x224x224=cat.jpg, and iters=3 is an argument that is no tensor."
    )


def read_array(path: str) -> np.ndarray:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        if array.dtype.kind not in "biufc":
            raise TypeError
        return array.astype(array.dtype.newbyteorder("="), order="C")
    except OSError as error:
        cause = error.strerror
    except (ValueError, TypeError, EOFError, SyntaxError, tokenize.TokenError):
        cause = "it is cut short, or is no array of numbers"
    raise InputError(f"Cannot read the example {path}: {cause}. Write it with numpy.save.")


def arrange(model: torch.nn.Module, typed: list[Input], token_ids: bool) -> Raw:
    """The `input_shape`. An input goes to the parameter that it is named after, else to the next one."""
    declared = inspect.signature(model.forward).parameters.values()
    parameters = [p.name for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    free = [name for name in parameters if name not in {spec.name for spec in typed}]
    places = [spec.name if spec.name in parameters or not free else free.pop(0) for spec in typed]
    for place, spec in zip(places, typed):
        holds_ids = token_ids and f"{place}".endswith(("_ids", "mask"))
        if holds_ids and spec.dtype is None and spec.example is None and spec.value is UNSET:
            spec.dtype = "int64"
    kinds = {p.kind for p in declared}
    any_keyword = inspect.Parameter.VAR_KEYWORD in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds
    if not any(
        spec.name and place == spec.name and (place in parameters or any_keyword)
        for place, spec in zip(places, typed)
    ):
        return typed
    if len(set(places)) < len(places):
        raise InputError(f"An input is given twice. The model's inputs are: {', '.join(parameters)}.")
    return dict(zip(places, typed))
