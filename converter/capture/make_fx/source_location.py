"""Finds the user's line in a stack, and reads what its statement does."""

from __future__ import annotations

import ast
import contextlib
import contextvars
import dis
import functools
import linecache
import os
import re
import traceback
import types
from collections.abc import Iterable, Iterator

import sympy
import torch

from ...core.errors import PACKAGE
from ...ir.meta import Origin

_TORCH = os.path.dirname(torch.__file__) + os.sep
_NOT_THE_USERS = (_TORCH, PACKAGE, os.path.dirname(sympy.__file__) + os.sep, "<eval_with_key>", "<frozen ")
_LAYERS = os.path.join(_TORCH, "nn", "modules")
#: Where operators are wrapped or substituted. The line of interest is the one that called them.
_WRAPPERS = re.compile(r"[\\/](torchvision[\\/]ops|(trt_)?plugins[\\/]vision)[\\/]|contextlib")
#: Functions whose text is only for people to read.
_SHOWING = re.compile(
    r"print|^log(ger|ging)?$|^_?log_|warn|^(debug|info|error|critical|exception|write)(_once)?$|assert|check"
    r"|^(record_function|range_push)$|Error$|Exception$"
)
_OUTERMOST: contextvars.ContextVar[types.FrameType | None] = contextvars.ContextVar("outermost", default=None)


def is_the_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS)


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


def only_shows_text(place: Origin) -> bool:
    """Whether the text that a line makes can only end up in a message."""
    if (found := _statement(place)) is None:
        return False
    statement, function = found
    if not isinstance(statement, (ast.Assign, ast.AugAssign)):
        return _shows(statement, place.line)
    target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
    if not isinstance(target, ast.Name):
        return False
    reads = [n for n in ast.walk(function) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
    uses = [(_innermost(function, n.lineno), n.lineno) for n in reads if n.id == target.id]
    return all(use is not None and _shows(use, line) for use, line in uses)


def only_makes_contiguous(place: Origin) -> bool:
    """Whether a line that asks for a tensor's layout only asserts it, or copies the tensor if need be."""
    statement = (_statement(place) or [None])[0]
    if statement is not None and _shows(statement, place.line):
        return True
    tests = (
        ast.walk(statement) if statement is not None and not isinstance(statement, ast.If) else [statement]
    )
    for test in tests:
        if isinstance(test, ast.IfExp):
            return _without_copies(test.body) == _without_copies(test.orelse)
        if isinstance(test, ast.If) and not test.orelse:
            return all(
                isinstance(step, ast.Raise)
                or (
                    isinstance(step, ast.Assign)
                    and ast.unparse(step.targets[0]) == _without_copies(step.value)
                )
                for step in test.body
            )
    return False


def _without_copies(value: ast.expr) -> str:
    return re.sub(r"\.contiguous\([^()]*\)$", "", ast.unparse(value))


def _shows(statement: ast.stmt, line: int) -> bool:
    if isinstance(statement, (ast.Raise, ast.Assert)):
        return True
    value = statement.items[0].context_expr if isinstance(statement, ast.With) else statement
    call = value.value if isinstance(value, ast.Expr) else value
    name = getattr(call.func, "attr", getattr(call.func, "id", "")) if isinstance(call, ast.Call) else ""
    return bool(_SHOWING.search(name))


def _statement(place: Origin) -> tuple[ast.stmt, ast.AST] | None:
    """The statement at a line, and the function that it is in."""
    if (tree := _parsed("".join(linecache.getlines(place.file)))) is None:
        return None
    functions = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and _covers(n, place.line)]
    statement = _innermost(scope := functions[-1] if functions else tree, place.line)
    lambdas = [n for n in ast.walk(statement) if isinstance(n, ast.Lambda)] if statement else []
    if inner := [n for n in lambdas if _covers(n.body, place.line)]:
        return ast.Expr(inner[-1].body), scope
    return None if statement is None else (statement, scope)


def _innermost(scope: ast.AST, line: int) -> ast.stmt | None:
    """Of several on one line, as in `if a: b`, the outer."""
    found = [node for node in ast.walk(scope) if isinstance(node, ast.stmt) and _covers(node, line)]
    return max(found, key=lambda node: node.lineno, default=None)


def _covers(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> ast.AST | None:
    try:
        return ast.parse(source)
    except SyntaxError:
        return None
