"""How conversion scales with depth and with weights, and what a call costs in Python.

python -m benchmarks.scale
"""

from __future__ import annotations

import time
import timeit
from typing import Any
from unittest import mock

import torch
from torch import nn

from converter import to_trt
from converter.building.builder import Builder
from converter.core.text import memory
from tests import fake_device

from .conversion import Row, in_fresh_process, timed


def depth(layers: int) -> Row:
    """The time outside TensorRT's own build, for a chain of convolutions, norms and activations."""
    kinds = (lambda: nn.Conv2d(8, 8, 3, padding=1), lambda: nn.BatchNorm2d(8), nn.ReLU, nn.Tanh)
    model = nn.Sequential(*(kinds[i % len(kinds)]() for i in range(layers))).eval()
    to_trt(model[:4], (1, 8, 8, 8), verify=False)  # what happens once in a process is no part of the growth
    build, in_builder = Builder.build, []

    def timed_build(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        engine = build(*args, **kwargs)
        in_builder.append(time.perf_counter() - started)
        return engine

    with mock.patch.object(Builder, "build", timed_build):
        total = to_trt(model, (1, 8, 8, 8), verify=False).report.seconds
    return {"layers": layers, "own_seconds": total - sum(in_builder), "builder_seconds": sum(in_builder)}


class _Spiking(nn.Module):
    def forward(self, currents: torch.Tensor) -> torch.Tensor:
        potential, spikes = torch.zeros_like(currents[0]), []
        for current in currents:
            potential = potential + (current - potential) / 2
            spikes.append((potential >= 0.3).float())
            potential = potential * (1 - spikes[-1])
        return torch.stack(spikes).mean(0)


def recurrence(steps: int) -> Row:
    """A pointwise recurrence, unrolled, then stacked and averaged. The builder would fuse all of it."""
    to_trt(_Spiking().eval(), (2, 2, 8), verify=False)
    started = time.process_time()
    to_trt(_Spiking().eval(), (steps, 2, 8), verify=False)
    return {"steps": steps, "cpu_ms_per_step": (time.process_time() - started) / steps * 1e3}


def heavy() -> Row:
    """2.5 GB of weights, verified."""
    model = nn.Sequential(*(layer for _ in range(10) for layer in (nn.Linear(7936, 7936), nn.ReLU()))).eval()
    return timed(lambda: to_trt(model, (1, 7936)).engines[0])


def overhead() -> Row:
    """A call on a device that does nothing, beside a call of the smallest PyTorch layer."""
    linear, x = nn.Linear(8, 8).eval(), torch.randn(1, 8)
    with fake_device.installed() as fake:
        converted = to_trt(linear, x)
        converted(x)
        with fake.do_nothing():
            best = [
                min(timeit.repeat(lambda f=f: f(x), number=2000, repeat=15)) / 2000
                for f in (converted, linear)
            ]
    return {"call_us": best[0] * 1e6, "linear_us": best[1] * 1e6, "ratio": best[0] / best[1]}


def main() -> None:
    runs = [*((depth, [n]) for n in (100, 300, 1000)), *((recurrence, [n]) for n in (16, 64, 256))]
    for function, args in (*runs, (heavy, []), (overhead, [])):
        row = in_fresh_process(function, *args)
        shown = {k: memory(v) if "bytes" in k else round(v, 2) if k != "error" else v for k, v in row.items()}
        print(function.__name__, shown, flush=True)


if __name__ == "__main__":
    main()
