"""Conversion time, host memory and engine memory for each route, each in a process of its own."""

from __future__ import annotations

import concurrent.futures
import ctypes
import gc
import itertools
import math
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from converter.core.text import table
from tests.cases.zoo import ZOO

from .routes import LEGACY, ONNX, OURS, ROUTES, VERIFIED

Row = dict[str, Any]

#: Short times are noisy, so the routes take turns until each has had this many runs, or this long.
_MOST_RUNS, _ENOUGH_SECONDS = 25, 8
#: Loaded before the clock starts, for every route alike: a user pays for imports once, not per model.
_PRELOADED = [
    *(
        "benchmarks.conversion",
        "converter.api.functions",
        "tensorrt_rtx",
        "tensorrt",
        "torch.export._trace",
        "torch.onnx",
    ),
    *("onnx", "onnxscript", "torch.onnx._internal.exporter._compat", "torchvision", "timm"),
    "transformers.modeling_utils",
    "trt_plugins.vision",
]


def in_fresh_process(function: Callable[..., Row], *args: Any) -> Row:
    """A process that has converted nothing before. Whatever goes wrong there is given as "error"."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with concurrent.futures.ProcessPoolExecutor(1, context, initializer=_silence) as pool:
        try:
            return pool.submit(function, *args).result()
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}".partition("\n")[0][:200]}


def _silence() -> None:
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def timed(convert: Callable[[], Any]) -> Row:
    """How long `convert` takes to give an engine, and how far resident memory rises meanwhile."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started, used = _status("VmRSS"), time.perf_counter(), time.process_time()
    engine = convert()
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - used,
        "host_bytes": _status("VmHWM") - before,
        "activation_bytes": engine.activation_bytes,
        "weight_bytes": engine.weight_bytes,
    }


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _one(model: str, route: str) -> Row:
    case = ZOO[model]()
    return timed(lambda: ROUTES[route](case.model, case.inputs))


def run(models: Sequence[str]) -> Iterator[Row]:
    for model in models:
        runs: dict[str, list[Row]] = {route: [] for route in ROUTES}
        for _, (route, rows) in itertools.product(range(_MOST_RUNS), runs.items()):
            if sum(row.get("seconds", math.inf) for row in rows) < _ENOUGH_SECONDS:
                rows.append(in_fresh_process(_one, model, route))
        for route, rows in runs.items():
            yield {"model": model, "route": route, "runs": len(rows), **_medians(rows)}


def _medians(rows: list[Row]) -> Row:
    if "error" in rows[-1]:
        return rows[-1]
    return {figure: statistics.median(row[figure] for row in rows) for figure in rows[0]}


def ratios(rows: list[Row], figure: str, route: str, over: str) -> dict[str, float]:
    """For each model that both routes convert, the one's figure over the other's."""
    found = {(row["model"], row["route"]): row[figure] for row in rows if "error" not in row}
    return {
        model: max(value, 1) / max(found[model, over], 1) if "bytes" in figure else value / found[model, over]
        for (model, own), value in found.items()
        if own == route and (model, over) in found
    }


def summary(rows: list[Row]) -> list[str]:
    lines = []
    for ours, theirs in ((OURS, ONNX), (VERIFIED, ONNX), (OURS, LEGACY)):
        for figure, clock in (("seconds", "wall"), ("cpu_seconds", "CPU")):
            if found := ratios(rows, figure, theirs, ours):
                worst, mean = min(found, key=found.__getitem__), statistics.geometric_mean(found.values())
                lines.append(
                    f"{ours}: {mean:.2f}× as fast as {theirs} in {clock} time (geometric mean of "
                    f"{len(found)} models), and at least {found[worst]:.2f}× ({worst})"
                )
    for figure in ("activation_bytes", "weight_bytes", "host_bytes"):
        if found := ratios(rows, figure, OURS, ONNX):
            worst, mean = max(found, key=found.__getitem__), statistics.geometric_mean(found.values())
            name = figure.replace("_bytes", " memory")
            lines.append(f"{name}: {mean:.3f} of {ONNX}'s, and at most {found[worst]:.3f} ({worst})")
    return lines


def as_table(rows: list[Row]) -> list[str]:
    def cells(row: Row) -> list[str]:
        if "error" in row:
            return ["fails", "", "", "", ""]
        sizes = (f"{row[f'{kind}_bytes'] / 2**20:.1f}" for kind in ("host", "activation", "weight"))
        return [f"{row['seconds']:.2f}", f"{row['cpu_seconds']:.2f}", *sizes]

    head = ["model", "route", "seconds", "CPU seconds", "host MiB", "activation MiB", "weight MiB"]
    return table([head, *([row["model"], row["route"], *cells(row)] for row in rows)])
