"""The work that each route's engine gives the GPU: launches, and the bytes that they read and write.

python -m benchmarks.kernels [MODEL ...] [--dynamic] [--batch N] [--lists] [--output FILE]

Every route takes and gives fp16. A model's name with "-int8" after it quantizes it.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import statistics
from pathlib import Path

import torch

from converter import Input, to_trt
from converter.core.text import memory, table

from .conversion import Row, in_fresh_process, ratios
from .models import MODELS
from .routes import ONNX, OURS, TORCH_TENSORRT, through_onnx, through_torch_tensorrt

NAMES = [*MODELS, "resnet50-int8", "bert-int8"]
MAX_BATCH, MAX_TOKENS = 8, 512
_FIGURES = {
    "launches": "launches",
    "bytes": "bytes read and written",
    "activation_bytes": "activation memory",
    "weight_bytes": "weight memory",
}


def _range(x: torch.Tensor) -> Input:
    """Every input has a dynamic batch, and tokens and their masks a dynamic length too."""
    if x.is_floating_point() or x.ndim != 2:
        least, most, axes = (1, *x.shape[1:]), (MAX_BATCH, *x.shape[1:]), {0: "batch"}
    else:
        least, most, axes = (1, 2), (MAX_BATCH, MAX_TOKENS), {0: "batch", 1: "length"}
    return Input(min=least, opt=x.shape, max=most, example=x, axes=axes)


def one(name: str, route: str, dynamic: bool = False, batch: int = 1, target: str = "sm86") -> Row:
    case, int8 = MODELS[name.removesuffix("-int8")](), name.endswith("-int8")
    inputs = tuple(torch.cat([x] * batch) for x in case.inputs)
    ranges = [_range(x) for x in inputs] if dynamic else []
    halves = tuple(x.half() if x.is_floating_point() else x for x in inputs)
    if route == OURS:
        options = {"precision": "int8", "calibration": [list(inputs)]} if int8 else {"precision": "fp16"}
        shapes = ranges or list(inputs)
        (engine,) = to_trt(
            case.model, shapes, io_dtype="fp16", target=target, verify=False, **options
        ).engines
    elif route == ONNX:
        engine = through_onnx(case.model.half(), halves, ranges=ranges, int8=int8, target=(target,))
    else:
        engine = through_torch_tensorrt(case.model.half(), halves, ranges, (target,))
    return {
        "launches": len(engine.kernels),
        "bytes": sum(kernel.bytes for kernel in engine.kernels),
        "activation_bytes": engine.activation_bytes,
        "weight_bytes": engine.weight_bytes,
        "kernels": [[k.name, memory(k.bytes), ", ".join(k.results)] for k in engine.kernels],
    }


def summary(rows: list[Row]) -> list[str]:
    lines = []
    for peer in (ONNX, TORCH_TENSORRT):
        for figure, label in _FIGURES.items():
            if found := ratios(rows, figure, OURS, peer):
                worst, mean = max(found, key=found.__getitem__), statistics.geometric_mean(found.values())
                lines.append(
                    f"{label}: {mean:.3f} of {peer}'s (geometric mean of {len(found)} models), "
                    f"and at most {found[worst]:.3f} ({worst})"
                )
    return lines


def as_table(rows: list[Row]) -> list[str]:
    routes = list(dict.fromkeys(row["route"] for row in rows))
    cells = {
        (row["model"], row["route"]): "fails"
        if "error" in row
        else f"{row['launches']}, {row['bytes'] / 2**20:.1f}"
        for row in rows
    }
    models = dict.fromkeys(row["model"] for row in rows)
    return table(
        [["launches, MiB", *routes], *([m, *(cells.get((m, r), "") for r in routes)] for m in models)]
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {', '.join(NAMES)}")
    parser.add_argument(
        "--dynamic", action="store_true", help=f"batches to {MAX_BATCH}, texts to {MAX_TOKENS}"
    )
    parser.add_argument("--batch", type=int, default=1, metavar="N", help="times the usual batch")
    parser.add_argument("--target", default="sm86", metavar="SM", help="default: sm86")
    parser.add_argument("--lists", action="store_true", help="print each engine's kernels")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write all of it as JSON")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.models if name.removesuffix("-int8") not in MODELS]:
        parser.error(f"no model is called {unknown[0]}")
    rows = []
    for name in args.models or NAMES:
        # Torch-TensorRT quantizes only through another tool.
        peers = [TORCH_TENSORRT] * (bool(importlib.util.find_spec("torch_tensorrt")) and name in MODELS)
        for route in (OURS, ONNX, *peers):
            row = in_fresh_process(one, name, route, args.dynamic, args.batch, args.target)
            rows.append({"model": name, "route": route, **row})
            print(f"{name}, {route}: {row.get('error') or row['launches']}", flush=True)
            if args.lists:
                print(*(f"  {line}" for line in table(row.get("kernels", []))), sep="\n")
    print("", *as_table(rows), "", *summary(rows), sep="\n")
    if args.output:
        args.output.write_text(json.dumps(rows, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
