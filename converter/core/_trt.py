"""The one place that imports TensorRT."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
from collections.abc import Callable
from dataclasses import dataclass

from .aliases import TrtObject
from .capabilities import OLDEST, Capabilities, read_version
from .errors import DeviceError, InputError

_MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
_PACKAGES = {"tensorrt": "tensorrt", "rtx": "tensorrt-rtx"}

#: Our dtype names (torch's) and TensorRT's.
DTYPES = {
    "float32": "FLOAT",
    "float16": "HALF",
    "bfloat16": "BF16",
    "float8_e4m3fn": "FP8",
    "int64": "INT64",
    "int32": "INT32",
    "int8": "INT8",
    "int4": "INT4",
    "uint8": "UINT8",
    "bool": "BOOL",
}


@dataclass(frozen=True)
class Backend:
    """An installed TensorRT: `name` is "rtx" or "tensorrt", and `trt` is its module."""

    name: str
    trt: TrtObject
    #: The oldest version that must be able to build the network too, if it is to be portable.
    portable: str | None = None

    @property
    def capabilities(self) -> Capabilities:
        return (
            Capabilities.since(self.portable) if self.portable else Capabilities.of(self.name, self.version)
        )

    @property
    def lowers_for(self) -> str:
        """For errors: which TensorRT `capabilities` are those of."""
        if self.portable:
            return f"a portable model, which any TensorRT from {self.portable} must build,"
        return f"{package(self.name)} {self.version}"

    @property
    def version(self) -> str:
        return str(self.trt.__version__)

    @property
    def compiles_at_run_time(self) -> bool:
        """TensorRT-RTX does, so it has a cache of compiled kernels, and captures CUDA graphs itself."""
        return hasattr(self.trt, "IRuntimeCache")

    def dtype(self, name: str) -> TrtObject:
        return getattr(self.trt.DataType, DTYPES[name])

    def has_layer(self, name: str) -> bool:
        """Whether `add_<name>` may be used. Layers have been added throughout TensorRT 10 and 11."""
        return self.capabilities.has(name)

    def start(self, kind: str, logger: TrtObject, recorder: TrtObject) -> TrtObject:
        """A new `Builder` or `Runtime`, as `kind` says. What it makes inherits the error recorder."""
        try:
            made = getattr(self.trt, kind)(logger)
        except TypeError:  # how the bindings pass on a null pointer
            raise DeviceError(
                f"{package(self.name)} {self.version} could not start on this GPU. Check with `nvidia-smi` "
                "that the GPU has free memory, and that this release supports the GPU and its driver."
            ) from None
        made.error_recorder = recorder
        return made

    def register_plugins(self, logger: TrtObject) -> None:
        """NVIDIA's own, which its ONNX parser uses for RoiAlign and others. TensorRT-RTX has none."""
        if not self.compiles_at_run_time:
            self.trt.init_libnvinfer_plugins(logger, "")


def package(name: str) -> str:
    """What pip calls a backend."""
    return _PACKAGES[name]


def installed(name: str) -> bool:
    return importlib.util.find_spec(_MODULES[name]) is not None


@functools.cache
def backend(name: str) -> Backend:
    """Import one flavour of TensorRT."""
    if name not in _MODULES:
        raise InputError(f"Unknown backend {name!r}. Use 'auto', 'tensorrt' or 'rtx'.")
    try:
        trt = importlib.import_module(_MODULES[name])
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"The {name!r} backend cannot be imported ({error}). Install it: pip install {_PACKAGES[name]} "
            "(`to-trt doctor` gives the line for this machine)."
        ) from None
    if name == "tensorrt" and read_version(trt.__version__) < OLDEST:
        raise DeviceError(
            f"TensorRT {trt.__version__} is too old: 10.3 or later is needed. "
            "Upgrade it: pip install --upgrade tensorrt"
        )
    return Backend(name, trt)


def tidy(error: str) -> str:
    """An error of TensorRT's without the places in its own source."""
    return re.sub(r"\s*\bIn \w+ at \S+:\d+\s*|^.*?Error Code \d+: ", "", error).strip()[:500]


def error_recorder(trt: TrtObject, report: Callable[[str], None]) -> TrtObject:
    """An `IErrorRecorder` that passes each error on. TensorRT does not own it, so the caller must keep it."""

    class Recorder(trt.IErrorRecorder):
        def report_error(self, code: TrtObject, description: str) -> bool:
            report(description)
            return False  # not fatal

        def get_num_errors(self) -> int:  # The bindings call this name, though they document `num_errors`.
            return 0

        def has_overflowed(self) -> bool:
            return False

        def clear(self) -> None:
            pass

    return Recorder()
