"""`model.json`: a program as JSON, and the checks that a file read from disk must pass."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict

import safetensors

from ...core import sizes
from ...core._trt import DTYPES
from ...core.aliases import Json
from ...core.errors import FormatError
from ...core.program import SEED, Binding, Engine, Length, Program, TorchPiece
from ...core.sizes import Guard, Range
from . import additions
from .fields import Field
from .sweeps import check_sweep

NAME = "model.json"
FORMAT = "trt-converter"
#: The newest format. A program is written in the oldest that holds it: 2 has the `additions`, and 3 the seed.
VERSION = 3

#: Every name this format gives a file. A manifest can make us read or delete nothing else.
FILE_NAME = re.compile(r"model(\.\d{1,6})?\.(plan|network|safetensors|bin)")

# A value that only passes between PyTorch pieces and the caller may have a dtype that TensorRT lacks.
_DTYPES = {*DTYPES, "float64", "int16", "complex64", "complex128"}


def encode(program: Program, simulation: Sequence[bytes] | None) -> dict[str, bytes]:
    """The files of a saved program, by name."""
    if simulation is not None and len(simulation) != len(program.engines):
        raise ValueError(f"{len(simulation)} networks were given for {len(program.engines)} engines")
    files: dict[str, bytes] = {}

    def add(suffix: str, data: bytes) -> str:
        count = sum(name.endswith(suffix) for name in files)
        name = f"model.{count}.{suffix}" if count else f"model.{suffix}"
        files[name] = data
        return name

    def added(owner: Program | Engine | TorchPiece) -> dict[str, Json]:
        return additions.write(owner, lambda data: add("bin", data))

    networks = iter(simulation or ())
    steps = []
    for step in program.steps:
        if isinstance(step, Engine):
            record = {
                "kind": "engine",
                "plan": add("plan", step.plan),
                "network": None if simulation is None else add("network", next(networks)),
                "inputs": [asdict(binding) for binding in step.inputs],
                "outputs": [asdict(binding) for binding in step.outputs],
                "backend": step.backend,
                "version": step.version,
                "targets": step.targets,
                "activation_bytes": step.activation_bytes,
                "weight_bytes": step.weight_bytes,
                "layers": step.layers,
                "weight_budget": step.weight_budget,
                "plugins": step.plugins,
            }
        else:
            record = {
                "kind": "torch",
                "weights": add("safetensors", step.weights),
                "inputs": step.inputs,
                "outputs": step.outputs,
                "graph": step.graph,
            }
        steps.append(record | added(step))
    more = added(program)
    document = {
        "format": FORMAT,
        "format_version": VERSION if program.takes_seed else 2 if additions.used(program) else 1,
        "files": {name: {"bytes": len(data), "sha256": _digest(data)} for name, data in files.items()},
        "inputs": [asdict(binding) for binding in program.inputs],
        "outputs": [asdict(binding) for binding in program.outputs],
        "axes": {name: asdict(span) for name, span in program.axes.items()},
        "guards": [asdict(guard) for guard in program.guards],
        "writes": program.writes,
        "independent": program.independent,
        "lengths": {name: asdict(length) for name, length in program.lengths.items()},
        **more,
        "steps": steps,
        "calling": program.calling,
        "report": program.report,
    }
    return {**files, NAME: (json.dumps(document, indent=1) + "\n").encode()}


def _weights_fit(program: Program) -> bool:
    """An engine would read out of bounds in a weight that is smaller than it expects."""
    try:
        sizes = {name: len(tensor["data"]) for name, tensor in safetensors.deserialize(program.weights)}
    except safetensors.SafetensorError:
        return False
    read = [binding for engine in program.engines for binding in engine.inputs if binding.name in sizes]
    return sizes.keys() == {*program.swappable.values()} and all(b.nbytes == sizes[b.name] for b in read)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Manifest:
    """A parsed `model.json`. `read` gives the bytes of a file beside it; `origin` is its path, for errors."""

    def __init__(self, text: bytes, origin: str, read: Callable[[str], bytes]) -> None:
        try:
            # From bytes, `json` also takes the BOM and the UTF-16 that Windows tools write.
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise FormatError(
                f"{origin} is truncated or is not JSON ({error}). Restore it, or save the model again."
            ) from None
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise FormatError(
                f"{origin} was not written by trt-converter. "
                "Give the folder that `save` or `to-trt convert` wrote."
            )
        self._root, self._read = Field(document, "", origin), read
        version = self._root["format_version"]
        if version.count() > VERSION:
            raise FormatError(
                f"{origin} has format version {version.value}, newer than this release reads ({VERSION}). "
                "Upgrade: pip install --upgrade trt-converter"
            )
        if version.value == 0:
            raise version.damaged("is 0, and versions start at 1")

    def file_names(self) -> set[str]:
        return {name for name in self._root["files"].of(dict) if FILE_NAME.fullmatch(name)}

    def program(self) -> Program:
        root = self._root
        axes = {name: _range(root["axes"][name]) for name in root["axes"].of(dict)}
        inputs = root["inputs"].each(lambda field: _binding(field, axes))
        used = {size for binding in inputs for size in binding.shape if isinstance(size, str)}
        outputs = root["outputs"].each(_binding)
        for key, bindings in ("inputs", inputs), ("outputs", outputs):
            if len({binding.name for binding in bindings}) < len(bindings):
                raise root[key].damaged("has two of one name")
        more = additions.read(Program, root, self._file)
        known = {binding.name for binding in inputs} | used | {SEED.name, *more.get("swappable", {}).values()}
        steps = root["steps"].each(lambda field: self._step(field, known))
        root["outputs"].each(lambda field: field["name"].among(known, "written by any step"))
        writes = root["writes"]
        for name in writes.of(dict):
            writes[name].among([binding.name for binding in outputs], "an output")
            if all(name != binding.name for binding in inputs):
                raise writes[name].damaged("is not an input")
        guards = root["guards"].each(lambda field: _guard(field, used))
        independent = root["independent"].each(lambda field: field.among(axes, "a dynamic axis"))
        calling, report = root["calling"].value, root["report"].value
        padded = root["lengths"].of(dict) if "lengths" in root.value else ()
        lengths = {name: _length(root["lengths"][name], name, outputs, known) for name in padded}
        program = Program(
            inputs, outputs, steps, axes, guards, writes.value, calling, report, independent, lengths, **more
        )
        if program.on_host and not all(getattr(step, "sweep", None) for step in steps):
            raise root["steps"].damaged("should all have a sweep, or none of them")
        for name in program.checks.keys() - known:
            raise root["checks"][name].damaged("is not written by any step")
        sizes = {binding.name: binding.nbytes for binding in inputs if binding.name in program.writes}
        for name, data in program.initial.items():
            if sizes.get(name) != len(data):
                raise root["initial"][name].damaged("does not fit an input that the model writes")
        for name in program.further_lengths:
            root["further_lengths"][name].each(
                functools.partial(_length, name=name, outputs=outputs, known=known)
            )
        if program.swappable and not _weights_fit(program):
            raise root["swappable"].damaged("does not fit the saved weights")
        return program

    def simulation(self) -> list[bytes] | None:
        """Each engine's network for the simulator, or None if they were not saved."""
        steps = self._root["steps"].each(lambda field: field)
        names = [step["network"] for step in steps if step["kind"].value == "engine"]
        return None if any(name.value is None for name in names) else [self._file(name) for name in names]

    def _step(self, field: Field, known: set[str]) -> Engine | TorchPiece:
        """Read one step, and add what it writes to the `known` names."""

        def source(name: Field) -> str:
            return name.among(known, "an input or the output of an earlier step")

        if field["kind"].among(("engine", "torch"), "a kind of step") == "torch":
            inputs, outputs = field["inputs"].each(source), field["outputs"].each(Field.text)
            known.update(outputs)
            more = additions.read(TorchPiece, field, self._file)
            return TorchPiece(inputs, outputs, field["graph"].value, self._file(field["weights"]), **more)
        if "sweep" not in field.value:
            field["inputs"].each(lambda binding: source(binding["name"]))
        budget = field["weight_budget"]
        engine = Engine(
            plan=self._file(field["plan"]),
            inputs=field["inputs"].each(_binding),
            outputs=field["outputs"].each(_binding),
            backend=field["backend"].among(("rtx", "tensorrt"), "a backend"),
            version=field["version"].text(),
            targets=field["targets"].each(Field.text),
            activation_bytes=field["activation_bytes"].count(),
            weight_bytes=field["weight_bytes"].count(),
            layers=field["layers"].count(),
            weight_budget=None if budget.value is None else budget.count(),
            plugins=field["plugins"].each(_plugin) if "plugins" in field.value else (),
            **additions.read(Engine, field, self._file),
        )
        if engine.sweep:
            check_sweep(engine, field["sweep"], known)
        else:
            known.update(binding.name for binding in engine.outputs)
        return engine

    def _file(self, field: Field) -> bytes:
        name = field.text()
        if not FILE_NAME.fullmatch(name):
            raise field.damaged(f"is {name!r}, which is not a file of the model in this folder")
        record = self._root["files"][name]
        size, digest = record["bytes"].count(), record["sha256"].text()
        data = self._read(name)
        if len(data) == size and _digest(data) == digest:
            return data
        if data.startswith(b"version https://git-lfs"):
            raise FormatError(f"{name}, beside {field.origin}, is a Git LFS pointer. Run: git lfs pull")
        problem = "is damaged or from another model (its checksum differs)"
        if len(data) < size:
            problem = f"is truncated or from another model ({len(data)} of {size} bytes)"
        raise FormatError(
            f"{name}, beside {field.origin}, {problem}. Copy it again, or save the model again."
        )


def _binding(field: Field, axes: dict[str, Range] | None = None) -> Binding:
    """With `axes`, a dynamic size must be one of them."""

    def size(item: Field) -> sizes.Size:
        if not isinstance(item.value, str):
            return item.count()
        return item.value if axes is None else item.among(axes, "a dynamic axis")

    return Binding(field["name"].text(), field["dtype"].among(_DTYPES, "a dtype"), field["shape"].each(size))


def _length(field: Field, name: str, outputs: Sequence[Binding], known: set[str]) -> Length:
    length = Length(field["count"].among(known, "written by any step"), field["axis"].count())
    if not any(binding.name == name and length.axis < len(binding.shape) for binding in outputs):
        raise field.damaged("is not an axis of an output")
    return length


def _plugin(field: Field) -> str:
    try:
        if {"op", "arguments", "inputs", "outputs"} == json.loads(field.text()).keys():
            return field.value
    except (ValueError, AttributeError):
        pass
    raise field.damaged("does not describe a plugin")


def _range(field: Field) -> Range:
    span = Range(field["min"].count(), field["opt"].count(), field["max"].count())
    if not span.min <= span.opt <= span.max:
        raise field.damaged("should have min <= opt <= max")
    return span


def _guard(field: Field, axes: set[str]) -> Guard:
    condition = field["condition"]
    guard = Guard(condition.text(), field["source"].text())
    try:
        sizes.evaluate(guard.condition, dict.fromkeys(axes, 2))
    except (FormatError, KeyError, TypeError):
        raise condition.damaged(f"is {guard.condition!r}, which is not a condition on the axes") from None
    except (ArithmeticError, ValueError):
        pass  # It is well formed, and merely undefined at the sizes tried here.
    return guard
