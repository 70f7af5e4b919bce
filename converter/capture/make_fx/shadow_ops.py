"""Operators that are traced in place of others with the same schema, to give their shapes another way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...ir.compat import private

_NAMESPACE = "trt_converter_capture"
_LIBRARY = torch.library.Library(_NAMESPACE, "DEF")
#: The original of each stand-in, which takes its place again after the trace.
ORIGINALS: dict[Any, Any] = {}


def stand_in(op: Any, shapes: Callable[..., Any]) -> Any:
    name = op.overloadpacket.__name__
    # Without the tag, the tracer keeps a copy of each call's arguments.
    _LIBRARY.define(f"{name}({str(private.schema(op)).partition('(')[2]}", tags=(torch.Tag.flexible_layout,))
    torch.library.register_fake(f"{_NAMESPACE}::{name}", shapes, lib=_LIBRARY)
    made = getattr(getattr(torch.ops, _NAMESPACE), name).default
    ORIGINALS[made] = op
    return made
