"""`to-trt inspect`: what a saved model takes, gives and needs. It needs no GPU, TensorRT or torch."""

from __future__ import annotations

import argparse
import dataclasses
import json
import shlex
from pathlib import Path

from ..core import _trt, gpu
from ..core.aliases import Json
from ..core.ports import Binding, Role
from ..core.program import Method, Program
from ..core.sizes import evaluate
from ..core.text import memory
from ..runtime.serialization import store
from .options import Commands


def register(subparsers: Commands) -> None:
    summary = "show a saved model's inputs, outputs, memory, and the TensorRT and GPUs it needs"
    parser = subparsers.add_parser("inspect", help=summary, description=f"Check the files, and {summary}.")
    parser.add_argument("folder", metavar="DIR", help="a folder written by `to-trt convert` or `save`")
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    with store.opened(args.folder) as saved:
        program = saved.program()
        saved.simulation()  # only to check its files
    facts = _facts(program) | {"trtexec": _trtexec(program, Path(args.folder))}
    print(json.dumps(facts, indent=2) if args.json else _text(program.main, facts))
    return 0


def _facts(program: Program) -> dict[str, Json]:
    method, engines, report = program.main, program.engines, program.metadata.report
    return {
        "inputs": [dataclasses.asdict(port.binding) for port in method.inputs],
        "outputs": [dataclasses.asdict(port.binding) for port in method.outputs],
        "axes": {name: dataclasses.asdict(span) for name, span in method.axes.items()},
        "conditions": [dataclasses.asdict(guard) for guard in method.guards],
        "writes": method.writes,
        "state": list(method.next_state),
        "lengths": [
            {"output": name, **dataclasses.asdict(length), **_buffer(method, name)}
            for name, length in method.padding
        ],
        "checks": method.checks,
        "assumptions": method.assumptions,
        "portable": program.metadata.portable,
        "swappable": [port.name for port in method.with_role(Role.WEIGHT)],
        "generates": program.metadata.generation is not None,
        "independent_axes": method.independent,
        "precision": report.get("precision") if isinstance(report, dict) else None,
        "engines": len(engines),
        "pytorch_pieces": program.pieces,
        "layers": sum(engine.layers for engine in engines),
        "plan_bytes": sum(len(engine.plan) for engine in engines),
        "weight_bytes": sum(engine.weight_bytes for engine in engines),
        "streams_weights": any(engine.weight_budget is not None for engine in engines),
        "activation_bytes": sum(engine.activation_bytes for engine in engines),
        "requires": sorted({f"{_trt.package(engine.backend)}=={engine.version}" for engine in engines}),
        "targets": sorted({target for engine in engines for target in engine.targets}),
    }


def _buffer(method: Method, output: str) -> dict[str, Json]:
    """What a program that runs the bare plan must allocate for a padded output, at the largest sizes."""
    for binding in (each for engine in method.engines for each in engine.outputs if each.name == output):
        if shape := _shape(method, binding, "max"):
            return {"buffer": shape, "buffer_bytes": dataclasses.replace(binding, shape=shape).nbytes}
    return {}


def _shape(method: Method, binding: Binding, end: str) -> tuple[int, ...] | None:
    """None if it depends on the data."""
    if "?" in binding.shape:
        return None
    sizes = {name: getattr(span, end) for name, span in method.axes.items()}
    return tuple(evaluate(size, sizes) for size in binding.shape)


def _trtexec(program: Program, folder: Path) -> list[str]:
    """For each engine, the line with which TensorRT's own tool loads it."""
    lines, folder = list[str](), folder.parent if folder.is_file() else folder
    for method in program.methods.values():
        for engine in method.engines:
            plan = folder / (f"model.{len(lines)}.plan" if lines else "model.plan")
            tuned = engine.recipe.profiles[0] if engine.recipe and engine.recipe.profiles else {}
            shapes = {
                b.name: tuned[b.name][1] if b.name in tuned else _shape(method, b, "opt") or ()
                for b in engine.inputs
                if b.nbytes is None
            }
            quoted = {f"'{n}'" if ":" in n else n: "x".join(map(str, shape)) for n, shape in shapes.items()}
            words = ["tensorrt_rtx" if engine.backend == "rtx" else "trtexec", f"--loadEngine={plan}"]
            words += ["--shapes=" + ",".join(map(":".join, quoted.items()))] * bool(shapes)
            words += [f"--weightStreamingBudget={engine.weight_budget}"] * (engine.weight_budget is not None)
            lines.append(shlex.join(words))
    return lines


def _text(method: Method, facts: dict[str, Json]) -> str:
    width = max((len(binding.name) for binding in method.inputs + method.outputs), default=0)

    def tensors(bindings: tuple[Binding, ...]) -> list[str]:
        return [f"{b.name:{width}}  {b.dtype:8}  ({', '.join(map(str, b.shape))})" for b in bindings]

    steps = f"{facts['engines']}, with {facts['layers']} layers in {memory(facts['plan_bytes'])}"
    rows = {
        "Inputs": tensors(method.inputs),
        "Outputs": tensors(method.outputs),
        "Axes": [
            f"{name}: {span.min} to {span.max}, tuned for {span.opt}"
            + "; its rows are independent" * (name in method.independent)
            for name, span in method.axes.items()
        ],
        "Conditions": [f"{guard.condition}  ({guard.source})" for guard in method.guards],
        "In place": [f"{name} becomes {output}" for name, output in method.writes.items()],
        "State": [f"{name} is kept between calls" for name in facts["state"]],
        "Lengths": [
            "{output} is cut to {count} along axis {axis}".format(**n)
            + (f"; its buffer is {tuple(n['buffer'])}, {memory(n['buffer_bytes'])}" if "buffer" in n else "")
            for n in facts["lengths"]
        ],
        "Checks": [f"{name} must be all true" for name in method.checks]
        + [f"{name} must be all 0" for name in method.assumptions],
        "Swappable": [f"{name} is an input of the engine" for name in facts["swappable"]],
        "Generation": ["this is one step of a decoder: load it, and call generate"] * facts["generates"],
        "Precision": [str(facts["precision"] or "not recorded")],
        "Engines": [steps],
        "In PyTorch": [f"{facts['pytorch_pieces']} of the steps, so it needs torch"]
        * bool(facts["pytorch_pieces"]),
        "Weights": [memory(facts["weight_bytes"]) + ", streamed from the host" * facts["streams_weights"]],
        "Activations": [f"{memory(facts['activation_bytes'])} for each call that runs at the same time"],
        "TensorRT": facts["requires"],
        "GPUs": [gpu.describe_targets(facts["targets"])],
        "Portable": [f"to-trt build takes it to TensorRT {facts['portable']} or later"]
        * bool(facts["portable"]),
        "Try it": facts["trtexec"],
    }
    lines = [
        f"{'' if i else label:13}{line}" for label, texts in rows.items() for i, line in enumerate(texts)
    ]
    return "\n".join(lines)
