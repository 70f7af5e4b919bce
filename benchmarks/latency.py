"""Latency and throughput on a GPU, beside PyTorch, torch.compile, the ONNX route and Torch-TensorRT."""

from __future__ import annotations

import dataclasses
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from converter import to_trt
from converter.api.benchmarking import measure
from converter.core.text import table
from converter.runtime.torch import cuda_torch
from converter.verification.reference import float32_math
from tests.cases.zoo import LARGE, ZOO

from .conversion import Row, in_fresh_process
from .routes import ONNX, OURS, Inputs, through_onnx

BATCHES, PRECISIONS = (1, 8, 32), ("fp32", "fp16", "int8")
#: Fractions of the activation memory that a network needs whole.
BUDGETS = (None, 0.5, 0.25)
WARMUP, RUNS = 20, 200


def _onnx(model: nn.Module, inputs: Inputs) -> Callable[..., Any]:
    engine = cuda_torch.TorchEngine(through_onnx(model, inputs))
    names = [binding.name for binding in engine.engine.inputs]
    return lambda *tensors: engine(dict(zip(names, tensors)), tensors[0].device)


def _torch_tensorrt(model: nn.Module, inputs: Inputs) -> Callable[..., Any]:
    import torch_tensorrt

    return torch_tensorrt.compile(model, ir="dynamo", inputs=list(inputs), disable_tf32=True)


#: Each takes a model and inputs that are on the GPU and in the precision's dtype.
PEERS: dict[str, Callable[[nn.Module, Inputs], Callable[..., Any]]] = {
    "PyTorch": lambda model, inputs: model,
    "torch.compile": lambda model, inputs: torch.compile(model),
    ONNX: _onnx,
    **({"Torch-TensorRT": _torch_tensorrt} if importlib.util.find_spec("torch_tensorrt") else {}),
}


def _time(call: Callable[..., Any], inputs: Inputs) -> Row:
    with float32_math("ieee"):
        timing = dataclasses.asdict(measure(lambda: call(*inputs), len(inputs[0]), 0, WARMUP, RUNS))
    del timing["peak_bytes"]  # PyTorch's counters see only some of the routes' memory
    return timing


def one(model: str, route: str, precision: str, batch: int) -> Row:
    case = ZOO[model]()
    inputs = tuple(cuda_torch.to_device(x[torch.arange(batch) % len(x)]) for x in case.inputs)
    # Every route takes and returns the same dtype.
    dtype = torch.float32 if precision == "fp32" else torch.float16
    cast = tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
    if route == OURS:
        calibration = [list(inputs)] if precision == "int8" else None
        options = {"precision": precision, "calibration": calibration, "io_dtype": dtype}
        return _time(to_trt(case.model, list(inputs), **options), cast)
    return _time(PEERS[route](case.model.to(inputs[0].device, dtype), cast), cast)


def within_budget(name: str, fraction: float | None) -> Row:
    make, shape = LARGE[name]
    model = make().eval()
    converted = to_trt(model, shape, precision="fp16", verify=False)
    if fraction:
        budget = int(converted.report.activation_bytes * fraction)
        converted = to_trt(model, shape, precision="fp16", verify=False, memory_budget=budget)
    timing = _time(converted, (cuda_torch.to_device(torch.randn(shape)),))
    return {**timing, "activation_bytes": converted.report.activation_bytes}


def run(models: Sequence[str]) -> Iterator[Row]:
    for model, precision, batch in itertools.product(models, PRECISIONS, BATCHES):
        # The peers need a separate tool for int8, which would be measured in their place.
        for route in (OURS,) if precision == "int8" else (OURS, *PEERS):
            case = {"model": model, "route": route, "precision": precision, "batch": batch}
            yield {**case, **in_fresh_process(one, *case.values())}
    for name, fraction in itertools.product(LARGE, BUDGETS):
        route = f"{OURS}, {fraction:.0%} of the memory" if fraction else OURS
        case = {"model": f"{name} (large)", "route": route, "precision": "fp16", "batch": 1}
        yield {**case, **in_fresh_process(within_budget, name, fraction)}


def as_markdown(rows: list[Row], machine: Row) -> str:
    """The race as a table for the README: our median, and each peer's as a multiple of it."""
    times = {(r["model"], r["precision"], r["batch"], r["route"]): r.get("median_ms") for r in rows}
    peers = [route for route in dict.fromkeys(row["route"] for row in rows) if not route.startswith(OURS)]
    lines = [["model", "precision", "batch", OURS, *peers], ["---"] * (4 + len(peers))]
    for case in dict.fromkeys(key[:3] for key in times if key[3] in peers):
        ours, *theirs = (times.get((*case, route)) for route in (OURS, *peers))
        cells = [f"{t / ours:.2f}×" if t and ours else f"{t:.3f} ms" if t else "fails" for t in theirs]
        lines.append([*map(str, case), f"{ours:.3f} ms" if ours else "fails", *cells])
    method = (
        f"Median of {RUNS} calls, timed with CUDA events; above 1× we are faster. "
        f"{', '.join(f'{name} {value}' for name, value in machine.items())}."
    )
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", method, ""])


def as_table(rows: list[Row]) -> list[str]:
    def cells(row: Row) -> list[str]:
        if "error" in row:
            return ["fails", "", ""]
        return [f"{row['median_ms']:.3f}", f"{row['p99_ms']:.3f}", f"{row['throughput']:,.0f}"]

    keys = ["model", "precision", "batch", "route"]
    head = [*keys, "median ms", "p99 ms", "per second"]
    return table([head, *([*(row[key] for key in keys), *cells(row)] for row in rows)])
