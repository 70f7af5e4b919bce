"""Convert PyTorch models to TensorRT engines that are checked against PyTorch.

Names are imported on first use, so importing the package imports no torch.
"""

from __future__ import annotations

import importlib
from typing import Any

_HOMES = {
    "to_trt": "api",
    "load": "api",
    "check": "api",
    "verify": "api",
    "compare": "api",
    "benchmark": "benchmarking",
    "Input": "spec",
    "Cache": "saved.cache",
    "TRTModule": "module",
    "trace": "tools.tracing",
    "Tracer": "tools.tracing",
    "find_convs": "tools",
    "split_conv": "tools",
    "replace_op": "tools",
    "tensor_of": "graph",
    "rule": "lowering",
    "Tensor": "lowering",
    "padded_form": "extensions",
    "trace_as": "extensions",
    "kernel_plugin": "kernels",
    "Unsupported": "errors",
    "UnsupportedError": "support",
    "BudgetError": "building.budget",
    "VerificationError": "errors",
    "ConversionError": "errors",
    "ConversionWarning": "errors",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
