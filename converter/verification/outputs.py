"""Checks a converted model against a reference, on the GPU where it can run there, else in the simulator."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch

from ..capture import Inputs
from ..core import progress
from ..core.errors import InputError, VerificationError, warn
from ..core.program import Method
from ..core.report import Verification
from ..runtime.common.input_checks import bind_axes, check_shapes
from ..runtime.torch.loaded_program import LoadedProgram
from . import sets
from .judge import FEW, SEEDS, Verdict, judge, judge_logits
from .quantized import Quantized
from .randomness import same_draws
from .reference import Reference, Tensors
from .rounding import FORMATS, Format, Rounding
from .samples import Unsuited, first_accepted, varied

_FORMAT_OF = {"float16": "fp16", "bfloat16": "bf16"}
_MORE_DRAWS = 15
_RECORDED_SHAPES = 3
_CALLS_IN_A_ROW = 4


class Graph(Protocol):
    """What can be asked only during a conversion, while the graph is still there."""

    def values_at_fault(self, tensors: Tensors) -> bool:
        """Whether the model refuses these inputs for their values, and not for their sizes."""

    def check_layers(self, tensors: Tensors) -> bool:
        """Raise if a layer is wrong on its own inputs. False if the layers cannot be compared."""


def verify(
    loaded: LoadedProgram,
    reference: Reference,
    inputs: Inputs,
    precision: str,
    graph: Graph | None = None,
    fp32_accumulation: bool = False,
    shapes: int | None = None,
) -> Verification:
    """Compare at the smallest, usual and largest shapes and at an odd one, or at the first few."""
    verdicts: list[tuple[str, Verdict]] = []
    left_out: dict[str, Unsuited] = {}
    by_layers, count = [], 0
    format = format_of(loaded, precision, fp32_accumulation)
    run = functools.partial(compare, loaded, reference, inputs=inputs, format=format)
    with progress.step("Verifying"):
        for seed, sizes in enumerate(itertools.islice(sizes_to_try(loaded, inputs), shapes)):
            given = ", ".join(f"{name}: {shape}" for name, shape in inputs.shapes(sizes).items())
            try:
                tensors, found = first_accepted(run, inputs, sizes, seed)
            except Unsuited as error:
                if graph is None or not graph.values_at_fault(error.tensors):
                    raise InputError(*error.args) from None
                left_out[given] = error
                continue
            if seed == 0 and loaded.method.next_state:
                tensors, found = _in_a_row(run, reference, loaded.method, inputs, tensors, found)
            if problems := [f"  {name!r} {v.problem}" for name, v in found.items() if v.problem]:
                raise VerificationError(
                    f"The converted model does not match {reference.label} in {precision} ({given}):\n"
                    + "\n".join(problems[:5]).replace("PyTorch", reference.label.partition(" on ")[0]),
                    tensors=tensors,
                )
            if any(verdict.unchecked for verdict in found.values()):
                by_layers.append(graph is not None and graph.check_layers(tensors))
            verdicts += found.items()
            count += 1
    if not count:
        raise InputError(*next(iter(left_out.values())).args)
    for name in (binding.name for binding in loaded.method.outputs if "?" in binding.shape):
        if all(verdict.empty for output, verdict in verdicts if output == name):
            verdicts.append(
                (name, Verdict(0, 0, weakness="is empty in PyTorch too, so the check says little"))
            )
    notes = [*dict.fromkeys(f"{name!r} {verdict.note}" for name, verdict in verdicts if verdict.note)]
    if weak := list(dict.fromkeys(f"{name!r} {v.weakness}" for name, v in verdicts if v.weakness)):
        advice = "Check the weights, or give a real input as the example."
        warn(f"The output {'; '.join(weak[:3])}. {advice}")
    if (largest := inputs.runnable("max")) != inputs.sizes("max"):
        at = ", ".join(f"{axis}={size}" for axis, size in largest.items())
        notes.append(
            f"run up to {at}, as more would not fit in memory; larger sizes follow from the structure"
        )
    if left_out:
        notes += [f"not checked at {given}" for given in left_out]
        warn(
            f"The conversion is not checked at {'; '.join(left_out)}. No integers could be made from the "
            "example that suit those sizes. Call verify with real inputs of them."
        )
    passed = [verdict for _, verdict in verdicts if verdict.error <= verdict.limit]
    worst = max(passed, key=lambda verdict: (verdict.unchecked, verdict.error), default=Verdict(0, 0))
    return Verification(
        "engine" if loaded.on_gpu() else "simulator",
        reference.label,
        worst.error,
        worst.limit,
        count,
        tuple(notes),
        unchecked=tuple(dict.fromkeys(name for name, verdict in verdicts if verdict.unchecked)),
        by_layers=bool(by_layers) and all(by_layers),
    )


def _in_a_row(
    run: Callable[[Tensors], dict[str, Verdict]],
    reference: Reference,
    method: Method,
    inputs: Inputs,
    tensors: Tensors,
    found: dict[str, Verdict],
) -> tuple[Tensors, dict[str, Verdict]]:
    """Further calls, each on the state that the one before leaves: the first that fails, or else the last."""
    for seed in range(1, _CALLS_IN_A_ROW):
        if any(verdict.problem for verdict in found.values()):
            break
        left = reference(tensors)
        state = {name: left[method.writes[name]].to(tensors[name].dtype) for name in method.next_state}
        found = run(tensors := varied(tensors, inputs, seed) | state)
    return tensors, found


@dataclasses.dataclass(frozen=True)
class _Outputs:
    """The outputs for one set of inputs."""

    got: Tensors
    want: Tensors
    rounded: Callable[[int | None], Tensors]


def compare(
    loaded: LoadedProgram, reference: Reference, tensors: Tensors, inputs: Inputs, format: Format
) -> dict[str, Verdict]:
    """A verdict on each output, for one call."""
    drawn = functools.partial(same_draws, loaded.program)
    if isinstance(reference, Quantized):
        with drawn():
            return reference.verdicts(loaded.compute, tensors, format)

    def call(tensors: Tensors, kept: Callable[[Tensors], Tensors] = dict) -> _Outputs:
        def rounded(seed: int | None) -> Tensors:
            with drawn():
                return kept(_real(reference(tensors, Rounding(format, seed))))

        with drawn():
            want = kept(_real(reference(tensors)))
        with drawn():
            return _Outputs(
                kept(_real(loaded.compute(tensors))), want, functools.lru_cache(len(SEEDS))(rounded)
            )

    calls = [call(tensors)]
    verdicts, as_sets = _verdicts(calls[0], loaded.method, format)
    # A limit that is drawn from a few elements is noise, in either direction.
    doubted = [
        name
        for name, want in calls[0].want.items()
        if name not in as_sets and (verdicts[name].problem or verdicts[name].unchecked)
        if want.is_floating_point() and 0 < want.numel() < FEW and verdicts[name].error < torch.inf
    ]
    fewest = min((calls[0].want[name].numel() for name in doubted), default=torch.inf)
    for seed in range(int(min(_MORE_DRAWS, FEW / fewest))):
        with contextlib.suppress(InputError):
            calls.append(call(varied(tensors, inputs, 100 + seed), lambda got: {n: got[n] for n in doubted}))
    for name in doubted:
        pooled = _judge([c for c in calls if c.got[name].shape == c.want[name].shape], name, format)
        verdicts[name] = verdicts[name] if pooled.problem and verdicts[name].problem else pooled
    return verdicts


def _real(tensors: Tensors) -> Tensors:
    """With the two parts of a complex tensor along a last axis."""
    return {n: torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for n, x in tensors.items()}


def _verdicts(call: _Outputs, method: Method, format: Format) -> tuple[dict[str, Verdict], set[str]]:
    """On each output, and which of them were compared as sets of rows."""
    paired: dict[str, Verdict] = {}
    for group in sets.of_varying_length(method, call.want):
        paired |= sets.judge_rows(group, call.got, call.want, call.rounded, format)
    plain = {name: _judge([call], name, format) for name in call.want if name not in paired}
    for group in sets.ranked(method, call.want, plain):
        if not group.axes.keys() & paired:
            paired |= sets.judge_rows(group, call.got, call.want, call.rounded, format, guessed=True)
    return {name: (plain | paired)[name] for name in call.want}, set(paired)


def _judge(calls: Sequence[_Outputs], name: str, format: Format) -> Verdict:
    """One output of these calls, as if it were one tensor."""

    def joined(part: Callable[[_Outputs], Tensors]) -> torch.Tensor:
        each = [part(call)[name] for call in calls]
        if len({tensor.shape for tensor in each}) > 1:
            return torch.cat([tensor.flatten() for tensor in each])
        return torch.stack(each) if calls[1:] else each[0]

    got, want = joined(lambda call: call.got), joined(lambda call: call.want)
    how = judge_logits if name.endswith("logits") and want.is_floating_point() else judge
    return how(got, want, lambda seed: joined(lambda call: call.rounded(seed)), format)


def format_of(loaded: LoadedProgram, precision: str, fp32_accumulation: bool = False) -> Format:
    """The coarsest of the precision that was asked for and of the model's own."""
    method = loaded.method
    own = [_FORMAT_OF.get(binding.dtype, "fp32") for binding in (*method.outputs, *method.inputs)]
    format = min((FORMATS[name] for name in (precision, *own)), key=lambda format: format.bits)
    return format.in_kernels() if loaded.on_gpu() and not fp32_accumulation else format


def sizes_to_try(loaded: LoadedProgram, inputs: Inputs) -> Iterator[dict[str, int]]:
    def allowed(sizes: dict[str, int]) -> bool:
        try:
            bind_axes(loaded.method, inputs.shapes(sizes))
        except InputError:
            return False
        return True

    ends = [inputs.runnable(end) for end in ("opt", "min", "max")]
    unguarded = dataclasses.replace(loaded.method, guards=())
    for sizes in map(inputs.sizes, ("min", "max")):
        check_shapes(unguarded if any(map(allowed, ends)) else loaded.method, inputs.shapes(sizes))
    # Odd sizes find what round ones hide. They are kept small, as the largest shape is tried anyway.
    steps = (
        {
            n: min(r.min + (step if r.step == 1 else min(step, 3) * r.step), ends[2][n])
            for n, r in inputs.axes.items()
        }
        for step in range(1, 65)
    )
    inside = [sizes for sizes in steps if sizes not in ends and allowed(sizes)]
    odd = max(
        inside, key=lambda sizes: sum(n // inputs.axes[a].step % 2 for a, n in sizes.items()), default=None
    )
    for i, sizes in enumerate(ends):
        if sizes not in ends[:i] and allowed(sizes):
            yield sizes
    if odd:
        yield odd
    for axes, end in itertools.product(inputs.profiles, ("min", "max")):
        if (sizes := inputs.capped({name: getattr(r, end) for name, r in axes.items()})) not in (*ends, odd):
            ends.append(sizes)
            yield from filter(allowed, [sizes])
    real = {
        tuple(sizes.items()) for sizes in map(inputs.sizes_in, inputs.recorded) if sizes not in (*ends, odd)
    }
    yield from map(dict, sorted(real)[:: max(len(real) // _RECORDED_SHAPES, 1)][:_RECORDED_SHAPES])
