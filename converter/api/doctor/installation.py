"""Whether what is installed can build engines, and run them on this GPU."""

from __future__ import annotations

import importlib

import torch
from torch import nn

from ...building.builder import choose_backend
from ...core import _trt, gpu, install
from ...core.errors import DeviceError
from ...core.options import Options
from ...runtime.torch import cuda_torch
from ..functions import to_trt
from .checks import Skip, check


def why_no_self_test() -> str | None:
    here = gpu.current()
    if here is None:
        return gpu.why_none()
    try:
        backend = choose_backend(Options())
    except DeviceError as error:
        return str(error)
    if backend.name == "rtx" and here.sm == "sm75":
        return f"On this GPU, TensorRT-RTX builds no fp32 matrix product. {here.installing}"
    return None if cuda_torch.cuda.is_available() else cuda_torch.why_no_cuda()


@check("torch")
def _torch() -> str:
    if gpu.current() is not None:
        if not cuda_torch.cuda.is_available():
            raise DeviceError(cuda_torch.why_no_cuda())
        ones = cuda_torch.to_device(torch.ones(8, 8))
        (ones @ ones).cpu()  # A build with no kernels for this GPU still calls itself available.
    return f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built for the CPU"


def _build(backend: str, target: str | None) -> str:
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4)).eval()
    m = to_trt(model, (1, 3, 8, 8), backend=backend, target=target)
    assert m.report.verification is not None
    (engine,) = m.engines
    built = gpu.describe_builder(engine.backend, engine.version, engine.targets)
    return f"{built} built an engine, and the {m.report.verification.ran_on} matches PyTorch"


@check("TensorRT-RTX")
def _rtx() -> str:
    here = gpu.current()
    if not _trt.installed("rtx"):
        problem = DeviceError if here is None else Skip
        raise problem(f"It builds with no GPU, and for other GPUs. Run: {install.RTX}")
    # Whatever this GPU is, it must not stop a build for another.
    return _build("rtx", None if here is None else "sm89" if here.sm == "sm86" else "sm86")


@check("standard TensorRT")
def _standard() -> str:
    here = gpu.current()
    if here is None:
        raise Skip("It builds only on a GPU.")
    if not _trt.installed("tensorrt"):
        raise Skip(f"It has plugins, and serves data-centre GPUs. Run: {install.STANDARD}")
    return _build("tensorrt", None)


@check("pycuda")
def _pycuda() -> None:
    require_pycuda()


def require_pycuda() -> None:
    try:
        importlib.import_module("pycuda.driver")
    except ImportError:
        raise Skip("Only running without torch needs it. Run: pip install pycuda") from None


@check("this GPU")
def _this_gpu() -> str:
    if gpu.current() is None:
        raise Skip("There is none, so the simulator checks conversions, and there is no self-test.")
    if reason := why_no_self_test():
        raise DeviceError(reason)
    here, backend = gpu.current(), choose_backend(Options())
    served = f"it is served by {_trt.package(backend.name)}"
    if here and backend.name == "rtx" and install.is_data_centre(here.name):
        return (
            f"{served}, which times no kernels. Standard TensorRT suits this card better. {here.installing}"
        )
    return served
