"""What a conversion did and found. It is saved with the model, and needs no torch."""

from __future__ import annotations

import dataclasses
import functools
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass

from .aliases import Json
from .errors import FormatError
from .growing import Growing
from .kernels import Kernel, totals
from .ports import SEED
from .text import memory, plural, table

#: A report is printed in at most so many lines, of so many characters.
_SCREEN, _LONGEST_LINE = 32, 200
_NO_TENSOR_CORES = "in fp32, which leaves the tensor cores idle; precision='fp16' or tf32=True uses them"


@dataclass(frozen=True)
class Verification:
    #: "engine" or "simulator".
    ran_on: str
    reference: str
    #: The largest error, relative to an element's size plus the output's typical size, and its limit.
    error: float
    limit: float
    shapes: int
    #: Where the check is weak, or near-ties fell the other way.
    notes: tuple[str, ...] = ()
    #: How far the outputs are from the original model's, if it is quantized or has a limit.
    distance: float | None = None
    max_error: float | None = None
    #: The outputs whose limit is so wide that nothing could fail, and whether each layer matched instead.
    unchecked: tuple[str, ...] = ()
    by_layers: bool = False
    #: Where `distance` is the mean over data held out from calibration, the largest of one batch.
    worst_distance: float | None = None
    #: Whether the distances are by the user's `metric=`.
    own_metric: bool = False

    def __str__(self) -> str:
        subject = "the engine on the GPU" if self.ran_on == "engine" else "the network in the CPU simulator"
        limit = "" if self.max_error is None else f", limit {self.max_error:.2g}"
        far = (
            [] if self.distance is None else [f"distance from the original model {self.distance:.2g}{limit}"]
        )
        if self.worst_distance is not None:
            far.append(
                f"that is the mean on data held out from calibration; the worst is {self.worst_distance:.2g}"
            )
        verdict = [f"{subject} matches {self.reference}"]
        if self.unchecked:
            verdict = [f"unchecked: {', '.join(self.unchecked)}, from {subject}, as the limit is too wide"]
            verdict += ["in the simulator, each layer matches PyTorch on its own inputs"] * self.by_layers
        return "\n".join(
            [
                *verdict,
                f"error {self.error:.1e}, limit {self.limit:.1e}, at {plural(self.shapes, 'shape')}",
                *far,
                *(f"note: {note}" for note in self.notes),
            ]
        )


@dataclass(frozen=True)
class UnsupportedOp:
    """An operator at one line of the model."""

    op: str
    #: The first module that it fails in, and how many calls fail in all.
    module: str
    count: int
    file: str
    line: int
    code: str
    reason: str


def listing(ops: tuple[UnsupportedOp, ...]) -> list[str]:
    """Two lines for each: where it is, and the reason."""
    rows = [
        (
            op.op + (f" (×{op.count})" if op.count > 1 else ""),
            op.module or "(top)",
            op.file.rpartition("/")[2] + (f":{op.line}" if op.line else ""),
            op.code,
        )
        for op in ops
    ]
    return [text for line, op in zip(table(rows), ops) for text in (f"  {line}", f"      {op.reason}")]


@dataclass(frozen=True)
class Fallback:
    """A piece that runs in PyTorch."""

    #: Its place among the engines and PyTorch pieces, from 0.
    step: int
    ops: tuple[UnsupportedOp, ...]

    def __str__(self) -> str:
        return "\n".join([f"step {self.step}", *listing(self.ops)])


@dataclass(frozen=True)
class Split:
    """The layers from `first` to `last`, computed one tile after another."""

    first: str
    last: str
    #: The axes that are cut, such as ("height", "width"), and into how many parts each.
    along: tuple[str, ...]
    parts: tuple[int, ...]

    def __str__(self) -> str:
        layers = self.first if self.first == self.last else f"{self.first} to {self.last}"
        return f"{layers}: {' × '.join(map(str, self.parts))} tiles by {' and '.join(self.along)}"


@dataclass(frozen=True)
class Step:
    """The planner's estimate of the bytes in memory while a layer runs, without splitting and with it."""

    layer: str
    before: int
    after: int


@dataclass(frozen=True)
class Memory:
    """In bytes, at the largest shapes."""

    budget: int
    #: The builder's figures without splitting and with it, plus `between`.
    before: int
    after: int
    #: Tensors that pass between engines and PyTorch pieces.
    between: int
    #: The budget leaves these out, like the weights.
    inputs: int
    outputs: int
    steps: tuple[Step, ...] = dataclasses.field(repr=False)


@dataclass(frozen=True)
class GpuMemory:
    """What a model under a `gpu_budget` puts on the GPU: in bytes, at the largest shapes."""

    budget: int
    weights: int
    activations: int
    #: Inputs, outputs and state, or the buffers for their tiles.
    tensors: int
    #: Where the tensors live on the host: the most memory that a call takes there, and what it copies.
    host: int = 0
    copied: int = 0


@dataclass(frozen=True)
class Kept:
    """An operator that is not computed in the precision that was asked for."""

    module: str
    operator: str
    place: str
    precision: str
    reason: str


def _as_argument(pins: dict[str, str]) -> str:
    """In short lines that can be pasted into a call."""
    entries = [f"{name!r}: {precision!r}" for name, precision in pins.items()]
    lines = [", ".join(entries[start : start + 2]) for start in range(0, len(entries), 2)]
    return "module_precision={" + ",\n  ".join(lines) + "}" if pins else ""


def _kept_by_reason(kept: tuple[Kept, ...]) -> str:
    groups: dict[tuple[str, str], list[Kept]] = {}
    for each in kept:
        reason = "values near or beyond 65,504" if each.reason.startswith("values reach") else each.reason
        groups.setdefault((each.precision, reason), []).append(each)
    rows = []
    for (precision, reason), group in groups.items():
        modules = list(dict.fromkeys(each.module or "(top)" for each in group))
        more = f" and {len(modules) - 2} more" if modules[2:] else ""
        rows.append(
            (f"in {precision}", reason, f"{plural(len(group), 'op')} in {', '.join(modules[:2])}{more}")
        )
    return "\n".join(table(rows))


def _numbered(tensors: tuple[str, ...]) -> str:
    """One line for the tensors that differ only in the numbers in their names, as a cache's layers do."""
    groups: dict[tuple[str, str], list[str]] = {}
    for line in tensors:
        name, _, rest = line.rpartition(": ")
        groups.setdefault((re.sub(r"\d+", "", name), rest), []).append(name)
    return "\n".join(
        f"{name}: {rest}"
        for (_, rest), names in groups.items()
        for name in ([f"{names[0]} to {names[-1]} (×{len(names)})"] if names[3:] else names)
    )


def _first(lines: list[str], most: int) -> list[str]:
    left = len(lines) - most + 1
    return (
        lines if left < 2 else [*lines[: most - 1], f"and {left:,} more lines; to_dict() and --json have all"]
    )


@dataclass(frozen=True)
class Report(Growing):
    model: str
    precision: str
    #: Such as "tensorrt-rtx 1.7.1 for sm86".
    builder: str
    #: Such as "x: float32 (batch=1..8, 3, 224, 224)".
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: int
    #: As the builder reports them. With several engines, the sums.
    activation_bytes: int
    weight_bytes: int
    seconds: float
    #: Conditions on sizes that every call must meet.
    guards: tuple[str, ...] = ()
    #: None if it was turned off.
    verification: Verification | None = None
    kept: tuple[Kept, ...] = ()
    #: Such as "54 weights in int8".
    quantized: tuple[str, ...] = ()
    #: By precision, its share of the work in convolutions, matrix products and attention.
    matrix_flops: dict[str, float] = dataclasses.field(default_factory=dict)
    #: The coarsest float format that it computes in.
    float_format: str = ""
    fp32_accumulation: bool = False
    #: With `tune=True`, the `module_precision` that gives this conversion again.
    pins: dict[str, str] = dataclasses.field(default_factory=dict)
    fallbacks: tuple[Fallback, ...] = ()
    splits: tuple[Split, ...] = ()
    #: The arithmetic that tiles repeat, or experts do for unchosen tokens, as a fraction of the model's.
    extra_flops: float = 0.0
    #: None without a memory budget.
    memory: Memory | None = None
    #: The most weights that stay on the GPU, if the rest are streamed.
    weight_budget: int | None = None
    #: The weights outside the engines.
    swappable_bytes: int = 0
    #: Whether an engine has TensorRT's own random fills, which no seed reaches.
    draws: bool = False
    #: None without a budget for the GPU.
    gpu: GpuMemory | None = None
    #: One for each launch, in order. A model that an earlier release saved has none.
    kernels: tuple[Kernel, ...] = dataclasses.field(default=(), repr=False)
    #: Whether an engine draws random numbers from a seed that it takes.
    seeded: bool = False
    #: How many of the model's fake quantizers would still have changed their scales in PyTorch.
    frozen_observers: int = 0
    #: For a portable model: the oldest TensorRT that builds it, how many calls are saved with it, and the GPU
    #: on which `build` has run those.
    portable: str | None = None
    saved_calls: int = 0
    checked_on: str | None = None
    #: How many structures of call it takes. Each has engines, and so weights, of its own.
    call_kinds: int = 1

    @property
    def title(self) -> str:
        return f"{self.model} in {self.precision}, built by {self.builder}"

    @property
    def gpu_bytes(self) -> int | None:
        """All that the model puts on the GPU, if it has a `gpu_budget`."""
        return None if self.gpu is None else self.gpu.weights + self.gpu.activations + self.gpu.tensors

    def to_dict(self) -> dict[str, Json]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, data: Json) -> Report:
        try:
            return _restore(cls, data)
        except (TypeError, AttributeError) as error:
            raise FormatError(f"The saved report is damaged ({error}). Convert the model again.") from None

    def rows(self) -> list[tuple[str, object]]:
        shares = ", ".join(f"{share:.1%} in {name}" for name, share in self.matrix_flops.items())
        return [
            ("inputs", _numbered(self.inputs)),
            ("outputs", _numbered(self.outputs)),
            ("only where", "\n".join(self.guards)),
            ("in PyTorch", "\n".join(map(str, self.fallbacks))),
            ("random", "drawn by TensorRT's fills, which may repeat on every call" * self.draws),
            ("random", f"follows torch.manual_seed; the bare plan takes {SEED.name!r}" * self.seeded),
            ("quantized", ", ".join(self.quantized)),
            (
                "",
                f"{plural(self.frozen_observers, 'observer')} frozen at the present scales"
                * bool(self.frozen_observers),
            ),
            ("tuned", _as_argument(self.pins)),
            ("kept", _kept_by_reason(self.kept)),
            (
                "matrix work",
                _NO_TENSOR_CORES if list(self.matrix_flops) == ["fp32"] == [self.precision] else shares,
            ),
            ("layers", f"{self.layers:,}"),
            ("kernels", totals(self.kernels) if self.kernels else ""),
            ("weights", memory(self.weight_bytes)),
            ("", f"each of the {self.call_kinds} kinds of call holds its own copy" * (self.call_kinds > 1)),
            ("", "" if self.weight_budget is None else f"streamed beyond {memory(self.weight_budget)}"),
            ("swappable", memory(self.swappable_bytes) if self.swappable_bytes else ""),
            ("activations", memory(self.activation_bytes)),
            *self._budget_rows(),
            ("extra FLOPs", f"{self.extra_flops:.1%}" if self.memory or self.extra_flops else ""),
            ("verified", self.verification or "no (verify=False)"),
            ("portable", self._portability()),
            ("took", f"{self.seconds:.1f} s"),
        ]

    def _portability(self) -> str:
        if not self.portable:
            return ""
        calls = f"its folder holds the inputs and PyTorch's answers of {plural(self.saved_calls, 'call')}"
        lines = [
            f"`to-trt build` builds it with TensorRT {self.portable} or later, or with TensorRT-RTX",
            calls if self.saved_calls else "it has no saved answers, so a build cannot be checked",
        ]
        return "\n".join(lines + [f"the engines gave those on {self.checked_on}"] * bool(self.checked_on))

    def _budget_rows(self) -> list[tuple[str, object]]:
        split = "split", "\n".join(map(str, self.splits)) or "nothing"
        if gpu := self.gpu:
            sizes = {
                "weights": gpu.weights,
                "activations": gpu.activations,
                "tiles" if gpu.host else "inputs and outputs": gpu.tensors,
            }
            parts = ", ".join(f"{name} {memory(size)}" for name, size in sizes.items())
            host = f"{memory(gpu.host)}, and each call copies {memory(gpu.copied)}; it takes CPU tensors"
            return [
                ("on the GPU", f"{memory(sum(sizes.values()))} of {memory(gpu.budget)}: {parts}"),
                ("not counted", "CUDA's own context and kernels, which take a few hundred MiB"),
                ("on the host", host if gpu.host else ""),
                split,
            ]
        if (used := self.memory) is None:
            return []
        between = f", {memory(used.between)} of it between pieces" * bool(used.between)
        outside = {"inputs": used.inputs, "outputs": used.outputs, "weights": self.weight_bytes}
        return [
            (
                "budget",
                f"{memory(used.budget)}: {memory(used.before)} before, {memory(used.after)} now{between}",
            ),
            ("not counted", ", ".join(f"{name} {memory(size)}" for name, size in outside.items())),
            split,
        ]

    def __str__(self) -> str:
        blocks = [(label, str(text).splitlines()) for label, text in self.rows()]
        most = _SCREEN
        while most > 2 and sum(min(len(lines), most) for _, lines in blocks) >= _SCREEN:
            most -= 1
        rows = [
            ("" if i else label, line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 3]}...")
            for label, lines in blocks
            for i, line in enumerate(_first(lines, most))
        ]
        return "\n  ".join([self.title, *table(rows)])


_annotations: Callable[..., dict[str, object]] = functools.cache(typing.get_type_hints)


def _restore(kind: object, data: Json) -> Json:
    """Undo `dataclasses.asdict` and JSON, following the type annotations."""
    inner = [argument for argument in typing.get_args(kind) if argument is not type(None)]
    if data is None:
        return None
    if dataclasses.is_dataclass(kind):
        fields = _annotations(kind)
        return kind(**{name: _restore(fields[name], data[name]) for name in data.keys() & fields})  # type: ignore[operator]
    if typing.get_origin(kind) is tuple:
        return tuple(_restore(inner[0], item) for item in data)
    return _restore(inner[0], data) if len(inner) == 1 else data
