"""The table of checks, and the comparison that most of them make.

A check takes nothing. It raises if it fails, and may return a remark.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...core.aliases import Raw
from ...core.errors import VerificationError
from ...passes.precision.distance import errors
from ...runtime.torch import cuda_torch
from ...runtime.torch.module import TRTModule
from ..functions import to_trt

Check = Callable[[], str | None]
#: By the name of the module that defines them, and then by title.
CHECKS: dict[str, dict[str, Check]] = collections.defaultdict(dict)

#: As `errors` measures it. A GPU approximates some fp32 functions, and a wrong kernel is off by far more.
FP32, FP16 = 1e-3, 3e-2


class Skip(Exception):
    """The check does not apply to this machine."""


def check(title: str) -> Callable[[Check], Check]:
    def register(function: Check) -> Check:
        CHECKS[function.__module__.rpartition(".")[2]][title] = function
        return function

    return register


def run(function: Check) -> str:
    torch.default_generator.manual_seed(0)
    with torch.no_grad():
        return function() or ""


def gpu_is_lost() -> bool:
    """After a fault inside a kernel, CUDA fails every call until the process ends."""
    try:
        if cuda_torch.cuda.is_available():
            cuda_torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


class FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Raw]) -> None:
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *inputs: Tensor) -> Raw:
        return self.function(*inputs)


def agree(
    function: Callable[..., Raw], *inputs: Tensor, shapes: Raw = None, limit: float = FP32, **options: Raw
) -> TRTModule:
    """Convert a function, and hold its engine to the simulator and to PyTorch on the CPU."""
    model = FunctionModule(function)
    m = to_trt(model, shapes or list(inputs), **{"verify": False, **options})
    with contextlib.closing(m):
        compare(on_gpu(m, *inputs), _listed(m.simulate(*inputs)), _listed(model(*inputs)), limit)
    return m


def on_gpu(m: Callable[..., Raw], *inputs: Tensor) -> list[Tensor]:
    return [result.cpu() for result in _listed(m(*map(cuda_torch.to_device, inputs)))]


def _listed(results: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def compare(
    engine: Sequence[Tensor], simulator: Sequence[Tensor], pytorch: Sequence[Tensor], limit: float = FP32
) -> None:
    for index, (got, *wanted) in enumerate(zip(engine, simulator, pytorch, strict=True)):
        ours, theirs = (error(got, want) for want in wanted)
        if max(ours, theirs) > limit:
            who = "TensorRT's kernels differ" if ours > limit else "the network differs"
            raise VerificationError(
                f"Result {index} is off by {ours:.2g} from the simulator's and by {theirs:.2g} from "
                f"PyTorch's (limit {limit:.2g}), so {who}."
            )


def error(got: Tensor, want: Tensor) -> float:
    return float(errors(got, want).max()) if got.shape == want.shape else torch.inf
