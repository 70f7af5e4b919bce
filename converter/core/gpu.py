"""Which GPU this machine has, and whether an engine can run on it. Asks the CUDA driver directly."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from . import _trt, install
from .aliases import CudaObject, Raw
from .errors import DeviceError, InputError

# CUdevice_attribute
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76

#: Given no targets, TensorRT-RTX builds for its GPUs from this compute capability on.
DEFAULT_SM = 80
#: The target of a hardware-compatible engine of standard TensorRT.
AMPERE_PLUS = "sm80+"
REBUILD = "A model that was converted with portable=True is built here, with no torch, by: to-trt build DIR"


@dataclass(frozen=True)
class Gpu:
    name: str
    #: The compute capability, such as "sm86".
    sm: str
    #: The newest CUDA version that the driver supports, such as (13, 0).
    cuda: tuple[int, int]

    @property
    def installing(self) -> str:
        """How to get a TensorRT that builds and runs engines on it."""
        return install.tensorrt(self.name, capability(self.sm), self.cuda[0])


@functools.cache
def _driver() -> CudaObject:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def call(function: str, *arguments: object) -> None:
    """Call the CUDA driver. Wrap handles in `c_void_p`: ctypes passes a bare integer as 32 bits."""
    driver = _driver()
    if driver is None:
        raise DeviceError("No NVIDIA driver was found.")
    if status := getattr(driver, function)(*arguments):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.pointer(name))
        raise DeviceError(f"{function} failed: {name.value.decode() if name.value else status}.")


def _integer(function: str, *arguments: object) -> int:
    result = ctypes.c_int()
    call(function, ctypes.pointer(result), *arguments)
    return result.value


def this_threads_device() -> int:
    """The one that TensorRT works on, which `torch.cuda.set_device` changes."""
    try:
        return _integer("cuCtxGetDevice")
    except DeviceError:  # The thread has not used a GPU yet.
        return _integer("cuDeviceGet", 0)


def current(device: int | None = None) -> Gpu | None:
    """This thread's GPU, or the one with a CUDA index, or None. This takes no memory on it."""
    try:
        call("cuInit", 0)
        handle = this_threads_device() if device is None else _integer("cuDeviceGet", device)
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), handle)
        major = _integer("cuDeviceGetAttribute", _CAPABILITY_MAJOR, handle)
        minor = _integer("cuDeviceGetAttribute", _CAPABILITY_MINOR, handle)
        version = _integer("cuDriverGetVersion")
    except DeviceError:
        return None
    return Gpu(
        name.value.decode(errors="replace"), f"sm{major}{minor}", (version // 1000, version % 1000 // 10)
    )


def why_not(backend_name: str, targets: Sequence[str], gpu: Gpu | None) -> str | None:
    """Why a backend's engine for `targets` cannot run on `gpu`, with the cure. None if it can."""
    if gpu is None:
        return why_none()
    package = _trt.package(backend_name)
    this = f"This GPU ({gpu.name}, {gpu.sm})"
    if (needed := _cuda_major(backend_name)) and gpu.cuda[0] < needed:
        return (
            f"The NVIDIA driver is too old: it supports CUDA {gpu.cuda[0]}.{gpu.cuda[1]}, and the installed "
            f"{package} needs CUDA {needed}. {gpu.installing}"
        )
    if backend_name == "rtx":
        supported = rtx_targets()
        if gpu.sm not in supported:
            return (
                f"{this} is not one that TensorRT-RTX supports ({', '.join(supported)}), so its engines are "
                f"built on it, by standard TensorRT. {gpu.installing}\n{REBUILD}"
            )
        targets = targets or rtx_targets(DEFAULT_SM)
    if AMPERE_PLUS in targets and DEFAULT_SM <= capability(gpu.sm) not in install.JETSONS:
        return None
    if targets and gpu.sm not in targets:
        return (
            f"{this} cannot run an engine built for {', '.join(targets)}. "
            f"Convert the model again on this machine, or with target={gpu.sm!r}. {REBUILD}"
        )
    return None


def why_none() -> str:
    """Why `current` found no GPU, with the cure."""
    if _driver() is None:
        return (
            "There is no usable GPU: no NVIDIA driver was found. "
            "Install the driver, or in Docker pass `--gpus all`."
        )
    try:
        call("cuInit", 0)
        found = f"The driver sees {_integer('cuDeviceGetCount')}, and the one asked for is not among them."
    except DeviceError as error:
        found = str(error)
    return f"There is no usable GPU. {found} Check the device index, `nvidia-smi` and CUDA_VISIBLE_DEVICES."


def read_targets(given: Raw) -> tuple[str, ...]:
    """("sm86", "sm89") for "sm_86, 8.9"."""
    if given is None:
        return ()
    if isinstance(given, str):
        given = given.split(",")
    targets = []
    for target in given if isinstance(given, Iterable) else [given]:
        match = re.fullmatch(r"(?:sm[_ ]?)?(\d{1,2})\.?(\d)", str(target).strip().lower())
        if not match:
            raise InputError(f"Unknown target {target!r}. Name the GPU's compute capability, such as 'sm86'.")
        targets.append(f"sm{match[1]}{match[2]}")
    return tuple(dict.fromkeys(targets))


def capability(sm: str) -> int:
    """86 for "sm86"."""
    return int(sm.removeprefix("sm"))


def rtx_targets(first: int = 0) -> list[str]:
    """The GPUs that TensorRT-RTX builds for, from a compute capability on."""
    names = _trt.backend("rtx").trt.ComputeCapability.__members__
    numbers = sorted(int(name[2:]) for name in names if re.fullmatch(r"SM\d+", name))
    return [f"sm{number}" for number in numbers if number >= first]


def describe_targets(targets: Sequence[str]) -> str:
    return ", ".join(targets) or f"SM {DEFAULT_SM} and later"


def describe_builder(backend_name: str, version: str, targets: Sequence[str]) -> str:
    """Such as "tensorrt 10.16.1.11 for sm90"."""
    return f"{_trt.package(backend_name)} {version} for {describe_targets(targets)}"


@functools.cache
def _cuda_major(backend_name: str) -> int | None:
    """The CUDA version a backend's wheel was built for. None for a system package, which matches its host."""
    for major in range(11, 16):
        try:
            importlib.metadata.version(f"{_trt.package(backend_name)}-cu{major}-libs")
        except importlib.metadata.PackageNotFoundError:
            continue
        return major
    return None
