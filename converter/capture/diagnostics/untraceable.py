"""Finds the functions that could stay in Python, where a trace has failed."""

from __future__ import annotations

import ast
import contextlib
import inspect
import itertools
import types

import numpy as np
from torch import nn

from ...ir.ops.foreign import Function, name_of
from ..loops.rewriting import syntax_tree
from ..make_fx.source_location import is_the_users


def functions_under_way(error: BaseException) -> list[Function]:
    """Within the innermost module: the first of another library, then the rest from the smallest up."""
    calls, trace = list[tuple[bool, Function]](), error.__traceback__
    while trace:
        frame = trace.tb_frame
        if isinstance(frame.f_locals.get("self"), nn.Module) and frame.f_code.co_name == "forward":
            calls.clear()
        if is_the_users(frame.f_code.co_filename) and (function := _called_at(trace)):
            package, own = (
                name.partition(".")[0] for name in (name_of(function), frame.f_globals.get("__name__", ""))
            )
            calls += (
                []
                if package in ("torch", "builtins") or function in (np.array, np.asarray)
                else [(package != own, function)]
            )
        trace = trace.tb_next
    foreign = [function for is_foreign, function in calls if is_foreign][:1]
    return [*foreign, *(function for _, function in reversed(calls) if function not in foreign)]


def _called_at(trace: types.TracebackType) -> Function | None:
    """If the call is by a plain name, as `solve(x)` and `scipy.linalg.solve(x)` are."""
    frame = trace.tb_frame
    with contextlib.suppress(StopIteration, AttributeError, KeyError):
        # Python 3.10 has no positions, so there only modules can stay.
        place = next(itertools.islice(frame.f_code.co_positions(), trace.tb_lasti // 2, None))
        calls = (n for n in ast.walk(syntax_tree(frame.f_code.co_filename)) if isinstance(n, ast.Call))
        first, *rest = ast.unparse(
            next(n for n in calls if (n.end_lineno, n.end_col_offset) == place[1::2]).func
        ).split(".")
        found = (frame.f_globals | frame.f_locals)[first]
        for name in rest:
            found = getattr(found, name)
        found = getattr(found, "numpy_function", found)
        is_plain = not inspect.ismethod(found) and not isinstance(found, (type, nn.Module))
        return found if is_plain and callable(found) and hasattr(found, "__name__") else None
    return None
