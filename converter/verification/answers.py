"""Records calls with PyTorch's answers, by which a portable model is checked where there is no PyTorch.

Verification shakes PyTorch again whenever an element is in doubt. The target cannot, so that is done here
beforehand, a fixed number of times, and with the rounding of real kernels.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch

from ..capture import Capture
from ..core import progress
from ..core.options import Options
from ..core.ports import SEED
from ..ir.ops.generator import SHARED_SEED
from ..passes.precision.distance import scales
from ..passes.precision.summary import float_format
from ..runtime.portable.answers import Answer, Call, SavedCalls, thinned
from ..runtime.torch.loaded_program import LoadedProgram
from ..runtime.torch.on_arrays import as_array
from . import sets
from .conversion import reference_for
from .judge import FEW, MULTIPLE, SEEDS, element_limits, strays
from .outputs import format_of, sizes_to_try
from .quantized import Quantized
from .randomness import has_random_fills, same_draws
from .reference import Reference, Tensors
from .rounding import Format, Rounding
from .samples import Unsuited, first_accepted

#: Calls are kept from the smallest up, while they fit in so many bytes. The first always is.
_BYTES = 2**25


def record_answers(
    loaded: LoadedProgram, original: Reference, captured: Capture, options: Options
) -> SavedCalls:
    """At the sizes that were verified. There are none if TensorRT draws numbers that no seed reaches."""
    inputs, method, calls = captured.inputs, loaded.method, list[Call]()
    if has_random_fills(loaded.program):
        return SavedCalls(calls)
    reference = reference_for(captured, method, original)
    format = format_of(loaded, float_format(captured.graph, options.tf32), fp32_accumulation=True)
    format = format if options.fp32_accumulation else format.in_kernels()

    def run(tensors: Tensors, seed: int | None) -> Tensors:
        with same_draws(loaded.program):
            if isinstance(reference, Quantized):
                return reference.tipped(tensors, format, 0 if seed is None else seed + 1)
            return reference(tensors, Rounding(format, seed))

    def call(tensors: Tensors) -> Call:
        with same_draws(loaded.program):
            want = reference(tensors)
        with same_draws(loaded.program):
            got = loaded.compute(tensors)
        runs = [run(tensors, seed) for seed in SEEDS]
        rows = {name: n for group in sets.of_varying_length(method, want) for name, n in group.axes.items()}
        answers = {
            name: _answer(want[name], got[name], [each[name] for each in runs], format, rows.get(name))
            for name in want
        }
        given = {name: as_array(tensor) for name, tensor in tensors.items()}
        return Call(given | ({SEED.name: np.array([SHARED_SEED])} if method.takes_seed else {}), answers)

    def elements(sizes: dict[str, int]) -> int:
        return sum(map(math.prod, inputs.shapes(sizes).values()))

    with progress.step("Recording answers"):
        for seed, sizes in sorted(enumerate(sizes_to_try(loaded, inputs)), key=lambda p: elements(p[1])):
            if calls and sum(each.nbytes for each in calls) + 4 * elements(sizes) > _BYTES:
                break
            with contextlib.suppress(Unsuited):
                calls.append(first_accepted(call, inputs, sizes, seed)[1])
    return SavedCalls(calls, next(iter(loaded.program.constants.weights.values()), b""))


def _answer(
    want: torch.Tensor, got: torch.Tensor, runs: Sequence[torch.Tensor], format: Format, rows: int | None
) -> Answer:
    """`got` has passed verification. The first of `runs` is rounded plainly, and the others are shaken."""
    usual = torch.zeros(want.shape)
    if want.is_floating_point() and want.numel():
        scale = scales(want, fewest=1)
        # One run of a few elements says little about their rounding, so the shaken ones count too.
        rounded = runs if want.numel() < FEW else runs[:1]
        limits = torch.stack(
            [element_limits(strays(each, want, scale)).expand(want.shape) for each in rounded]
        )
        limits[1:] /= MULTIPLE
        usual = limits.amax(0).clamp(min=format.floor) * (want.float().abs().nan_to_num(0, 0, 0) + scale)

    def within(tolerance: torch.Tensor) -> Answer:
        arrays = (
            as_array(each) if rows is not None else thinned(as_array(each)) for each in (want, tolerance)
        )
        return Answer(tuple(want.shape), next(arrays), next(arrays), rows=rows)

    # What a shake moves by far more than the usual is a near-tie. A GPU may tip others, but no more of them.
    ties = [within(MULTIPLE * usual).misses(as_array(each)) for each in runs]
    tolerance = usual
    for each in (got, *runs) if rows is None else ():
        if each.shape == want.shape:
            moved = (each.double() - want.double()).abs().nan_to_num(0, 0, 0).float()
            tolerance = tolerance.maximum(moved.masked_fill(moved <= usual, 0) * 1.5)
    answer = within(tolerance)
    spare = max(2 * max(filter(math.isfinite, ties), default=0), answer.misses(as_array(got)))
    return dataclasses.replace(answer, spare=int(min(spare, want.numel() + got.numel())))
