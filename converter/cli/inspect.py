"""`to-trt inspect`: what a saved model takes, gives and needs. It needs no GPU, TensorRT or torch."""

from __future__ import annotations

import argparse
import dataclasses
import json

from ..core import _trt, gpu
from ..core.aliases import Json
from ..core.ports import Binding, Role
from ..core.program import Method, Program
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
    facts = _facts(program)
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
        "lengths": [{"output": name, **dataclasses.asdict(length)} for name, length in method.padding],
        "checks": method.checks,
        "swappable": [port.name for port in method.with_role(Role.WEIGHT)],
        "generates": program.metadata.generation is not None,
        "independent_axes": method.independent,
        "precision": report.get("precision") if isinstance(report, dict) else None,
        "engines": len(engines),
        "pytorch_pieces": sum(len(m.steps) for m in program.methods.values()) - len(engines),
        "layers": sum(engine.layers for engine in engines),
        "plan_bytes": sum(len(engine.plan) for engine in engines),
        "weight_bytes": sum(engine.weight_bytes for engine in engines),
        "streams_weights": any(engine.weight_budget is not None for engine in engines),
        "activation_bytes": sum(engine.activation_bytes for engine in engines),
        "requires": sorted({f"{_trt.package(engine.backend)}=={engine.version}" for engine in engines}),
        "targets": sorted({target for engine in engines for target in engine.targets}),
    }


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
        "Lengths": ["{output} is cut to {count} along axis {axis}".format(**n) for n in facts["lengths"]],
        "Checks": [f"{name} must be all true" for name in method.checks],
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
    }
    lines = [
        f"{'' if i else label:13}{line}" for label, texts in rows.items() for i, line in enumerate(texts)
    ]
    return "\n".join(lines)
