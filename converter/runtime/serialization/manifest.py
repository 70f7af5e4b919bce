"""`model.json`: the file that holds a program as JSON, and lists the files with its bytes."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace

from ... import network
from ...core.aliases import Json
from ...core.errors import FormatError
from ...core.program import Constants, Engine, Metadata, Method, Program, Step
from . import codec, migration
from .json_field import Field
from .validation import check_program

NAME = "model.json"
FORMAT = "trt-converter"
#: The one that is written. `migration.py` reads those before it.
VERSION = 3

#: Every name this format gives a file. A manifest can make us read or delete nothing else.
FILE_NAME = re.compile(r"model(\.\d{1,6})?\.(plan|network|safetensors|bin)")


def encode(program: Program, simulation: Sequence[bytes] | None) -> dict[str, bytes]:
    """The files of a saved program, by name. `simulation` has the network of each engine."""
    files: dict[str, bytes] = {}

    def add(suffix: str, data: bytes) -> str:
        count = sum(name.endswith(suffix) for name in files)
        name = f"model.{count}.{suffix}" if count else f"model.{suffix}"
        files[name] = data
        return name

    methods = codec.write(program.methods, add)
    engines = [step for method in methods.values() for step in method["steps"] if step["kind"] == "engine"]
    for step, data in zip(engines, simulation, strict=True) if simulation is not None else ():
        step["network"] = add("network", data)
    rest = codec.write(program.constants, add) | codec.write(program.metadata, add)
    document = {
        "format": FORMAT,
        "format_version": VERSION,
        "files": {name: {"bytes": len(data), "sha256": _digest(data)} for name, data in files.items()},
        **_summary(program.main),
        "methods": methods,
        **rest,
    }
    return {**files, NAME: (json.dumps(document, indent=1) + "\n").encode()}


def _summary(method: Method) -> dict[str, Json]:
    """The keys that programs in other languages read (docs/files.md). We read `methods` alone."""
    padded = {port.name: list(map(asdict, port.lengths)) for port in method.outputs if port.lengths}
    return {
        "inputs": [asdict(port.binding) for port in method.inputs],
        "outputs": [asdict(port.binding) for port in method.outputs],
        "axes": {name: asdict(span) for name, span in method.axes.items()},
        "guards": [asdict(guard) for guard in method.guards],
        "writes": method.writes,
        "lengths": {name: lengths[0] for name, lengths in padded.items()},
        "further_lengths": {name: lengths[1:] for name, lengths in padded.items() if lengths[1:]},
        "checks": method.checks,
        "assumptions": method.assumptions,
    }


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
        self.origin, self._root, self._read = origin, Field(document, "", origin), read
        version = self._root["format_version"]
        if version.count() > VERSION:
            raise FormatError(
                f"{origin} has format version {version.value}, newer than this release reads ({VERSION}). "
                "Upgrade: pip install --upgrade trt-converter"
            )
        if version.value == 0:
            raise version.damaged("is 0, and versions start at 1")

    @classmethod
    def of(cls, files: Mapping[str, bytes], origin: str) -> Manifest:
        """For files in memory, as `encode` gives them."""
        return cls(files.get(NAME, b""), origin, lambda name: files.get(name, b""))

    def file_names(self) -> set[str]:
        return {name for name in self._root["files"].of(dict) if FILE_NAME.fullmatch(name)}

    def program(self) -> Program:
        root = self._root
        if root["format_version"].value < VERSION:
            parts = {name: part._flat() for name, part in self._parts().items()}
            program = migration.from_flat(self._flat(), parts, root)
        else:
            methods = codec.read(root["methods"], dict[str, Method], self._file)
            constants, metadata = (codec.read(root, kind, self._file) for kind in (Constants, Metadata))
            program = Program(methods, constants, metadata)
        check_program(Field(program, "", root.origin))
        return program

    def with_networks(self) -> Program:
        """The program, whose engines have their networks if those were saved."""
        program, networks = self.program(), iter(self.simulation() or ())

        def with_network(step: Step) -> Step:
            if isinstance(step, Engine) and (data := next(networks, None)):
                return replace(step, network=network.loads(data))
            return step

        return program.with_steps(with_network)

    def simulation(self) -> list[bytes] | None:
        """The network of each of the program's engines, for the simulator. None if they were not saved."""
        root = self._root
        if root["format_version"].value < VERSION:
            methods = [(each, each._root) for each in (self, *self._parts().values())]
        else:
            methods = [(self, root["methods"][name]) for name in root["methods"].of(dict)]
        steps = [(owner, step) for owner, method in methods for step in method["steps"].items()]
        engines = [(owner, step) for owner, step in steps if step["kind"].value == "engine"]
        if any(step.value.get("network") is None for _, step in engines):
            return None
        return [owner._file(step["network"]) for owner, step in engines]

    def _flat(self) -> migration.OldProgram:
        return codec.read(self._root, migration.OldProgram, self._file)

    def _parts(self) -> dict[str, Manifest]:
        """Format 2 held the encoder of a model for generation as saved models within the decoder's."""
        if "parts" not in self._root.value:
            return {}
        parts = codec.read(self._root["parts"], dict[str, dict[str, bytes]], self._file)
        return {
            name: Manifest.of(files, f"the {name} in {self._root.origin}") for name, files in parts.items()
        }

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
