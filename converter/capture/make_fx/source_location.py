"""Finds the user's line in a stack."""

from __future__ import annotations

import contextlib
import contextvars
import dis
import os
import re
import sysconfig
import traceback
import types
from collections.abc import Iterable, Iterator

import sympy
import torch

from ...core.errors import PACKAGE
from ...ir.meta import Origin

_TORCH = os.path.dirname(torch.__file__) + os.sep
_NOT_THE_USERS = (_TORCH, PACKAGE, os.path.dirname(sympy.__file__) + os.sep, "<eval_with_key>", "<frozen ")
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_LAYERS = os.path.join(_TORCH, "nn", "modules")
#: Where operators are wrapped or substituted. The line of interest is the one that called them.
_WRAPPERS = re.compile(r"[\\/](torchvision[\\/]ops|(trt_)?plugins[\\/]vision)[\\/]|contextlib")
_OUTERMOST: contextvars.ContextVar[types.FrameType | None] = contextvars.ContextVar("outermost", default=None)


def is_the_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS)


def asked_by_model(frame: types.FrameType | None) -> bool:
    """Whether `frame` is the user's code, or a function of Python's library that it has called."""
    while frame and (file := frame.f_code.co_filename).startswith(_PYTHON) and "-packages" not in file:
        frame = frame.f_back
    return frame is not None and is_the_users(frame.f_code.co_filename)


def user_line(frames: Iterable[tuple[str, int]]) -> Origin:
    """The first of these (file, line) pairs, innermost first, that is the user's own; else a layer's."""
    layer = Origin()
    for file, line in frames:
        if is_the_users(file) and not _WRAPPERS.search(file):
            return Origin("", file, line)
        if not layer.file and file.startswith(_LAYERS) and not file.endswith("module.py"):
            layer = Origin("", file, line)
    return layer


@contextlib.contextmanager
def tracing_from(frame: types.FrameType) -> Iterator[None]:
    """Mark the frame that calls the model. Its callers are no part of the trace."""
    token = _OUTERMOST.set(frame)
    try:
        yield
    finally:
        _OUTERMOST.reset(token)


def frames_in_trace(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    """`frame` and its callers, innermost first, as far as they belong to the running trace."""
    outermost = _OUTERMOST.get()
    while frame is not None and frame is not outermost:
        yield frame
        frame = frame.f_back


def line_of(frame: types.FrameType | None) -> Origin:
    """The user's line that `frame` was called from, within the running trace."""
    return user_line((each.f_code.co_filename, each.f_lineno) for each in frames_in_trace(frame))


def is_deliberate(error: BaseException) -> bool:
    """Whether the model itself raised an error, with `raise`, `assert` or one of PyTorch's checks."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or isinstance(error, UnboundLocalError):  # two tests of one thing were taken to differ
        return last is not None
    if not is_the_users(frames[-1].f_code.co_filename):
        called = next(f for f in frames[::-1] if is_the_users(f.f_code.co_filename) or f is frames[0])
        inner = frames[frames.index(called) + 1]
        return inner.f_code.co_name.startswith(("_check", "_assert"))
    return dis.opname[frames[-1].f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
