"""What to install on each kind of machine. A GPU is given by its name and compute capability, such as 86."""

from __future__ import annotations

import platform
import re

RTX = "pip install tensorrt-rtx"
STANDARD = "pip install tensorrt-cu13"
#: torch from PyPI needs CUDA 13. Its last builds for CUDA 12 are on PyTorch's own index.
CUDA_12 = 'pip install -e ".[cu12]" --extra-index-url https://download.pytorch.org/whl/cu126'
JETSON = "./install-jetson.sh"

JETSONS = (87, 101, 110)
#: TensorRT-RTX also has 75, but multiplies no fp32 matrices there.
_SERVED_BY_RTX = (80, 86, 89, 120, 121)
_TURING, _BLACKWELL = 75, 100


def is_data_centre(name: str) -> bool:
    """Such a card is better served by standard TensorRT, which picks its kernels by timing them."""
    return not re.search("GeForce|RTX", name) or "Server" in name


def tensorrt(name: str, capability: int, cuda: int) -> str:
    """How to get a TensorRT for a GPU whose driver supports this major version of CUDA."""
    if capability < _TURING:
        return f"TensorRT needs a GPU from sm{_TURING} on."
    if capability in JETSONS:
        return f"A Jetson needs JetPack's TensorRT and its own build of torch. In the clone, run: {JETSON}"
    has_rtx = capability in _SERVED_BY_RTX and platform.machine() in ("x86_64", "AMD64")
    command = RTX if has_rtx and not is_data_centre(name) else STANDARD
    if cuda >= 13:
        return f"Run: {command}"
    update = f"Update the driver to 580 or later (then: {command})."
    if cuda < 12 or capability >= _BLACKWELL:  # torch's build for CUDA 12 has no kernels for Blackwell
        return update
    return f"{update} Or keep it, and in the clone and a new environment run: {CUDA_12}"


def torch(name: str, capability: int, cuda: int) -> str:
    """How to get a torch that can use that GPU."""
    if cuda < 13 or capability < _TURING or capability in JETSONS:
        return tensorrt(name, capability, cuda)
    return "Run: pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu130"
