"""The `.engine` file that Ultralytics loads: the length of a JSON header, that header, and one plan."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from ...core.errors import InputError, warn
from ...core.ports import Role
from ...core.program import Program
from ..serialization import atomic_io


def is_named(path: Path) -> bool:
    return path.suffix.lower() == ".engine" and not path.is_dir()


def stripped(program: Program) -> Program:
    """With a network that has no output for failed checks, which the loader would take for predictions.

    Such a check still turns the results into NaN. If there was one, the engine must be built again.
    """
    method = program.main
    if program.metadata.ultralytics is None:
        raise InputError("An .engine file is for a checkpoint of Ultralytics. Give this model a folder.")
    ours = (method.guards, method.checks, method.padding, method.swappable, method.on_host, method.takes_seed)
    if (
        len(method.steps) != 1
        or not method.engines
        or any(ours)
        or method.engines[0].weight_budget is not None
    ):
        raise InputError(
            "Ultralytics' loader runs one bare engine, and this model needs our runtime. Convert it for one "
            "image size and without fallback, swappable or streamed weights, or give it a folder."
        )
    (engine,) = method.engines
    assert engine.network is not None
    wires = [wire for wire in engine.network.outputs if wire.name not in method.assumptions]
    engine = dataclasses.replace(
        engine,
        outputs=tuple(binding for binding in engine.outputs if binding.name not in method.assumptions),
        network=dataclasses.replace(engine.network, outputs=wires),
    )
    ports = tuple(port for port in method.ports if port.role is not Role.ASSUMPTION)
    return dataclasses.replace(
        program, methods={"forward": dataclasses.replace(method, ports=ports, steps=(engine,))}
    )


def write(program: Program, path: Path) -> None:
    (engine,), header = program.engines, json.dumps(program.metadata.ultralytics).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic_io.replace(path, len(header).to_bytes(4, "little") + header + engine.plan)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    if engine.backend == "rtx":
        warn(
            "Ultralytics loads engines of standard TensorRT, and this one is TensorRT-RTX's. Convert with "
            f"--portable -o DIR, and on the target run: to-trt build DIR -o {path.name}"
        )
