"""Builds a portable model's engines from its saved networks, with this machine's TensorRT."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from ...building.builder import Builder
from ...core import _trt, gpu
from ...core.aliases import Raw
from ...core.capabilities import read_version
from ...core.errors import DeviceError, FormatError, InputError
from ...core.options import BACKENDS
from ...core.profile import Profile, Shapes
from ...core.program import Engine, Program, Step
from ...core.report import Report
from ...core.units import read_bytes
from ..serialization import store
from ..serialization.atomic_io import PathLike
from . import budgets, engine_file
from .anywhere import require_torch_for_pieces, why_not_here
from .replay import Replayed, replay

#: The dtypes that only some GPUs have, by the names that options give them.
_FORMATS = {"bfloat16": "bf16", "int4": "int4", "float8_e4m3fn": "fp8", "float4": "fp4"}


@dataclasses.dataclass(frozen=True)
class Rebuilt:
    path: Path
    report: Report
    #: None if the engines were not run, and then `note` says why.
    checked: Replayed | None
    note: str = ""

    def __str__(self) -> str:
        return f"{self.report}\nWrote {self.path}. {self.checked or self.note}"


def build(
    folder: PathLike,
    out: PathLike | None = None,
    *,
    target: Raw = None,
    backend: str = "auto",
    memory_budget: int | str | None = None,
    gpu_budget: int | str | None = None,
) -> Rebuilt:
    """Build a model that was converted with `portable=`, check it, and save it to `out` or in its place.

    It is built for this GPU, or with TensorRT-RTX for `target`. Nothing is written if a budget is not met or
    an answer is wrong. The budgets are the conversion's, unless they are given. An `out` that ends in
    ".engine" gets a file for Ultralytics' loader, and any other a folder that is portable again.
    """
    if backend not in BACKENDS:
        raise InputError(f"Unknown backend {backend!r}. Use one of {', '.join(BACKENDS)}.")
    targets, path = gpu.read_targets(target), Path(folder if out is None else out).expanduser()
    if out is not None and path.is_file() and not engine_file.is_named(path):
        raise InputError(f"Cannot save to {path}: it is a file. Give a folder.")
    with store.opened(folder) as saved:
        program = saved.with_networks()
    if not program.metadata.portable:
        raise InputError(
            f"{folder} is not portable: it holds engines for one TensorRT, and nothing to build from. "
            "Convert the model again with portable=True (--portable)."
        )
    if not targets and gpu.current() is None:
        raise DeviceError(f"{gpu.why_none()}\nTo build with no GPU, name one with --target, such as sm86.")
    if gpu.current() is not None:
        require_torch_for_pieces(program)
    given = {"memory_budget": memory_budget, "gpu_budget": gpu_budget}
    program = budgets.with_budgets(
        program, *(None if x is None else read_bytes(n, x) for n, x in given.items())
    )
    if engine_file.is_named(path):
        program = engine_file.stripped(program)
    program, checked, note = rebuilt(program, backend=backend, target=targets)
    if engine_file.is_named(path):
        engine_file.write(program, path)
    else:
        path = path.parent if path.is_file() else path
        store.save_converted(program, path)
    return Rebuilt(path, Report.from_dict(program.metadata.report), checked, note)


def rebuilt(program: Program, **options: Raw) -> tuple[Program, Replayed | None, str]:
    """With new engines, which meet the budgets and give the answers, or a note on why they did not run."""
    oldest = program.metadata.portable or "0"
    built = program.with_steps(lambda step: _rebuilt(step, oldest, **options))
    report = dataclasses.replace(Report.from_dict(program.metadata.report), **built.builder_figures())
    report = budgets.prove(program, built, report)
    checked, note = _checked(built)
    report = dataclasses.replace(report, checked_on=checked.gpu if checked else None)
    return built.with_metadata(report=report.to_dict()), checked, note


def _rebuilt(step: Step, oldest: str, **options: Raw) -> Step:
    if not isinstance(step, Engine):
        return step
    if (network := step.network) is None or (recipe := step.recipe) is None:
        raise FormatError("This portable model lacks a network or its recipe. Save the model again.")
    dtypes = {wire.dtype for layer in network.layers for wire in layer.outputs}
    formats = tuple(name for dtype, name in _FORMATS.items() if dtype in dtypes)
    builder = Builder.following(recipe, own_formats=formats, **options)
    if builder.backend.name == "tensorrt" and read_version(builder.backend.version) < read_version(oldest):
        raise DeviceError(
            f"This model needs TensorRT {oldest} or later, and {_trt.package('tensorrt')} "
            f"{builder.backend.version} is installed. Convert it with portable=True, which 10.3 can build."
        )
    builder.load(network)
    profiles = [Profile({name: Shapes(*ends) for name, ends in each.items()}) for each in recipe.profiles]
    made = builder.build(step.inputs, step.outputs, *profiles, data=network)
    made = builder.with_kernels(made, profiles[0] if profiles else Profile())
    kept = ("network", "weight_budget", "in_place", "capped", "sweep", "profiles")
    return dataclasses.replace(made, **{name: getattr(step, name) for name in kept})


def _checked(program: Program) -> tuple[Replayed | None, str]:
    if not program.constants.answers:
        return None, "Its engines were not run, as it holds no answers to compare with."
    if reason := why_not_here(program):
        first = reason.partition(". ")[0].rstrip(".")
        return None, f"Its engines were not run. {first}. On the target, check them with: to-trt verify DIR"
    return replay(program), ""
