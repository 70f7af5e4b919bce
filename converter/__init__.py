"""Convert PyTorch models to TensorRT engines that are checked against PyTorch.

Names are imported on first use, so importing the package imports no torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .core import pickles

if TYPE_CHECKING:  # for editors and type checkers, which do not follow __getattr__
    from .api.benchmarking import benchmark as benchmark
    from .api.functions import check as check
    from .api.functions import compare as compare
    from .api.functions import load as load
    from .api.functions import to_trt as to_trt
    from .api.functions import verify as verify
    from .api.tools.editing import find_convs as find_convs
    from .api.tools.editing import replace_op as replace_op
    from .api.tools.editing import split_conv as split_conv
    from .api.tools.tracing import Tracer as Tracer
    from .api.tools.tracing import trace as trace
    from .backend.lowering import Tensor as Tensor
    from .backend.lowering import rule as rule
    from .backend.plugins.registry import kernel_plugin as kernel_plugin
    from .backend.support import UnsupportedError as UnsupportedError
    from .capture import record as record
    from .core.errors import BudgetError as BudgetError
    from .core.errors import ConversionError as ConversionError
    from .core.errors import ConversionWarning as ConversionWarning
    from .core.errors import DeviceError as DeviceError
    from .core.errors import FormatError as FormatError
    from .core.errors import InputError as InputError
    from .core.errors import Unsupported as Unsupported
    from .core.errors import VerificationError as VerificationError
    from .core.spec import Generation as Generation
    from .core.spec import Input as Input
    from .ir.extensions import padded_form as padded_form
    from .ir.extensions import trace_as as trace_as
    from .ir.graph import tensor_of as tensor_of
    from .passes.precision.images import images as images
    from .runtime.serialization.engine_cache import Cache as Cache
    from .runtime.torch.module import TRTModule as TRTModule

_HOMES = {
    "benchmark": "api.benchmarking",
    "check": "api.functions",
    "compare": "api.functions",
    "load": "api.functions",
    "to_trt": "api.functions",
    "verify": "api.functions",
    "find_convs": "api.tools.editing",
    "replace_op": "api.tools.editing",
    "split_conv": "api.tools.editing",
    "Tracer": "api.tools.tracing",
    "trace": "api.tools.tracing",
    "BudgetError": "core.errors",
    "Tensor": "backend.lowering",
    "rule": "backend.lowering",
    "kernel_plugin": "backend.plugins.registry",
    "UnsupportedError": "backend.support",
    "record": "capture",
    "ConversionError": "core.errors",
    "ConversionWarning": "core.errors",
    "DeviceError": "core.errors",
    "FormatError": "core.errors",
    "InputError": "core.errors",
    "Unsupported": "core.errors",
    "VerificationError": "core.errors",
    "Generation": "core.spec",
    "Input": "core.spec",
    "padded_form": "ir.extensions",
    "trace_as": "ir.extensions",
    "tensor_of": "ir.graph",
    "images": "passes.precision.images",
    "Cache": "runtime.serialization.engine_cache",
    "TRTModule": "runtime.torch.module",
}

__all__ = sorted(_HOMES)
pickles.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
