"""Convert PyTorch models to TensorRT engines that are checked against PyTorch.

Names are imported on first use, so importing the package imports no torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors and type checkers, which do not follow __getattr__
    from .api import check as check
    from .api import compare as compare
    from .api import load as load
    from .api import to_trt as to_trt
    from .api import verify as verify
    from .benchmarking import benchmark as benchmark
    from .building.budget import BudgetError as BudgetError
    from .errors import ConversionError as ConversionError
    from .errors import ConversionWarning as ConversionWarning
    from .errors import DeviceError as DeviceError
    from .errors import FormatError as FormatError
    from .errors import InputError as InputError
    from .errors import Unsupported as Unsupported
    from .errors import VerificationError as VerificationError
    from .extensions import padded_form as padded_form
    from .extensions import trace_as as trace_as
    from .graph import tensor_of as tensor_of
    from .kernels import kernel_plugin as kernel_plugin
    from .lowering import Tensor as Tensor
    from .lowering import rule as rule
    from .module import TRTModule as TRTModule
    from .saved.cache import Cache as Cache
    from .spec import Input as Input
    from .support import UnsupportedError as UnsupportedError
    from .tools import find_convs as find_convs
    from .tools import replace_op as replace_op
    from .tools import split_conv as split_conv
    from .tools.tracing import Tracer as Tracer
    from .tools.tracing import trace as trace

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
    "InputError": "errors",
    "DeviceError": "errors",
    "FormatError": "errors",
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
