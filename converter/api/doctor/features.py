"""The runtimes and the larger features, and two networks timed beside PyTorch."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn, randn

from ... import runtime
from ...core.errors import DeviceError, VerificationError
from ...core.spec import Input
from ...ir.ops.kv_cache import UPDATE_CACHE
from ...runtime.torch import cuda_torch
from ...runtime.torch.module import TRTModule
from ..benchmarking import benchmark
from ..functions import load, to_trt
from .checks import FP16, Skip, agree, check, compare, on_gpu
from .installation import require_pycuda

#: The size of the timings.
BATCH, WARMUP, RUNS = 8, 10, 50
_THREADS = 8

Run = Callable[[Tensor], list[Tensor]]


def _convolutions(channels: int, depth: int) -> nn.Module:
    convolutions = (nn.Conv2d(channels if index else 3, channels, 3, padding=1) for index in range(depth))
    return nn.Sequential(*(layer for conv in convolutions for layer in (conv, nn.ReLU()))).eval()


@contextlib.contextmanager
def _with_torch(folder: str, graphs: bool) -> Iterator[Run]:
    def run(x: Tensor) -> list[Tensor]:
        with cuda_torch.cuda.stream(cuda_torch.cuda.Stream()):
            return on_gpu(m, x)

    with contextlib.closing(load(folder, cuda_graphs=graphs)) as m:
        yield run


@contextlib.contextmanager
def _without_torch(folder: str, graphs: bool) -> Iterator[Run]:
    require_pycuda()
    with runtime.load(folder, cuda_graphs=graphs) as runner:
        name = runner.inputs[0].name
        yield lambda x: [torch.from_numpy(array) for array in runner.run({name: x.numpy()}).values()]


_served: list[tuple[nn.Module, TRTModule]] = []


def _serve(opened: Callable[[str, bool], contextlib.AbstractContextManager[Run]], how: str) -> None:
    """Save and load one model, and call it with changing shapes. Repeated ones let a graph be replayed."""
    if not _served:
        model = _convolutions(8, 2)
        _served.append((model, to_trt(model, Input(min=(1, 3, 8, 8), max=(4, 3, 8, 8)), verify=False)))
    ((model, m),) = _served
    threads = _THREADS if how == "threads" else 1
    calls = [randn(1 + index // 4 % 4, 3, 8, 8) for index in range(12 * threads)]
    with tempfile.TemporaryDirectory() as folder:
        m.save(folder)
        with opened(folder, how == "CUDA graphs") as run, ThreadPoolExecutor(threads) as pool:
            results = list(pool.map(run, calls))
    for x, got in zip(calls, results):
        compare(got, [m.simulate(x)], [model(x)])


def _runtimes(how: str) -> None:
    check(f"{how}, with torch")(lambda: _serve(_with_torch, how))
    check(f"{how}, with pycuda")(lambda: _serve(_without_torch, how))


for _how in ("a saved model", "threads", "CUDA graphs"):
    _runtimes(_how)


@check("a tiled engine")
def _tiled() -> str:
    model, x = nn.Sequential(_convolutions(32, 2), nn.Conv2d(32, 3, 1)).eval(), randn(1, 3, 512, 512)
    report = agree(model, x, memory_budget="40MiB").report
    if not report.splits:
        raise Skip("This TensorRT fits the network in its budget whole.")
    return f"{report.activation_bytes:,} bytes of activations"


@check("an int8 engine")
def _int8() -> None:
    x = randn(2, 3, 16, 16)
    agree(_convolutions(16, 3), x, precision="int8", calibration=[x], verify=True, limit=0.25)


@check("streamed weights")
def _streamed() -> None:
    agree(
        nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 8)), randn(2, 256), weight_budget="64KiB"
    )


@check("tiles from host memory")
def _on_host() -> None:
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.GroupNorm(4, 16), nn.Conv2d(16, 16, 3)).eval()
    x = randn(1, 16, 300, 320)
    with contextlib.closing(to_trt(model, x, gpu_budget="11MiB", verify=False)) as m:
        compare([m(x)], [m.simulate(x)], [model(x)])


@check("engines beside PyTorch pieces")
def _pieces() -> None:
    model = nn.Sequential(nn.Linear(32, 32), nn.Softplus(), nn.Linear(32, 8))
    if not agree(model, randn(2, 32), fallback=[nn.Softplus]).report.fallbacks:
        raise VerificationError("Nothing was left in PyTorch.")


@check("swapped weights")
def _swapped() -> None:
    model, x = _convolutions(8, 2), randn(2, 3, 8, 8)
    with contextlib.closing(to_trt(model, x, swappable=["2"], verify=False).configure(cuda_graphs=True)) as m:
        for _ in range(3):
            compare(on_gpu(m, x), [m.simulate(x)], [model(x)])
        model[2].reset_parameters()
        m.load_weights(model.state_dict())
        compare(on_gpu(m, x), [m.simulate(x)], [model(x)])


class _Accumulator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(64))

    def forward(self, x: Tensor) -> Tensor:
        return self.total.add_(x) * 2


@check("state between calls")
def _state() -> None:
    model = _Accumulator().eval()
    with contextlib.closing(to_trt(model, (64,), verify=False)) as m:
        simulated = m.fork()
        for x in randn(4, 64):
            compare(on_gpu(m, x), [simulated.simulate(x)], [model(x)])


class _Cached(nn.Module):
    def forward(self, cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
        return cache.copy_(UPDATE_CACHE(cache, new, start)).sum(2)


@check("a KV cache, written in place")
def _kv_cache() -> None:
    model, cache = _Cached().eval(), torch.zeros(2, 2, 8, 16)
    with contextlib.closing(to_trt(model, [cache, (2, 2, 2, 16), torch.tensor(0)], verify=False)) as m:
        on_device, simulated = cuda_torch.to_device(cache.clone()), cache.clone()
        for start in map(torch.tensor, (0, 2, 5)):
            new = randn(2, 2, 2, 16)
            got = m(on_device, cuda_torch.to_device(new), cuda_torch.to_device(start)).cpu()
            compare([got], [m.simulate(simulated, new, start)], [model(cache, new, start)])


class _Attending(nn.Module):
    def forward(self, keys: Tensor, values: Tensor, new: Tensor, start: Tensor) -> Tensor:
        k, v = (cache.copy_(UPDATE_CACHE(cache, x, start)) for cache, x in ((keys, new), (values, -new)))
        visible = torch.arange(k.shape[2], device=k.device) < start + new.shape[2]
        return nn.functional.scaled_dot_product_attention(new, k, v, visible[None])


@check("attention over a KV cache that it has just written")
def _cached_attention() -> None:
    model, caches = _Attending().eval(), [torch.zeros(2, 2, 64, 64, dtype=torch.float16) for _ in range(2)]
    steps = [(randn(2, 2, 2, 64).half(), torch.tensor(start)) for start in (0, 2, 4)]
    with contextlib.closing(to_trt(model, [*caches, *steps[0]], precision="fp16", verify=False)) as m:
        on_device, simulated = (
            [move(c.clone()) for c in caches] for move in (cuda_torch.to_device, Tensor.cpu)
        )
        for step in steps:
            got = m(*on_device, *map(cuda_torch.to_device, step)).cpu()
            compare([got], [m.simulate(*simulated, *step)], [model(*caches, *step)], FP16)


def _timed(model: nn.Module, shape: tuple[int, ...]) -> str:
    result = benchmark(model.eval(), (BATCH, *shape), precision="fp16", warmup=WARMUP, runs=RUNS)
    if not (result.engine and result.pytorch):
        raise DeviceError(result.note)
    return f"{result.engine.median_ms:.3f} ms in fp16, and PyTorch {result.pytorch.median_ms:.3f} ms"


@check("timing a convolutional network")
def _convolutional() -> str:
    return _timed(_convolutions(64, 6), (3, 96, 96))


@check("timing a transformer")
def _transformer() -> str:
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(2))
    return _timed(nn.Sequential(*layers), (128, 256))
