"""Decides whether one output is right, by how far PyTorch itself strays at that precision."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..passes.precision.distance import errors, scales
from .rounding import ROUGH, Format

#: An engine may be this many times as far from the exact result as PyTorch at the same precision.
MULTIPLE = 4
#: Errors over fewer elements than this vary too much from run to run to give a limit.
FEW = 256
#: From this limit up, an element of typical size would pass as zero.
_TOO_WIDE = 0.5
#: PyTorch is rounded plainly, and then shaken with each of the others.
SEEDS = (None, *range(ROUGH))
#: A channel with so many elements has a limit of its own.
_CHANNEL = 16
#: A shake is a few times as rough as rounding, so an element may be only this many times as far off.
_SHAKEN = 1.5
#: Shaking ends after so many runs, or after so many in a row that leave more than this share unexplained.
_MOST_SHAKES, _PATIENCE, _HARDLY = 96, 24, 0.95

#: The output as PyTorch computes it with rounding: plainly for None, else shaken with that seed.
Rounded = Callable[[int | None], torch.Tensor]


@dataclass(frozen=True)
class Verdict:
    #: As `errors` measures it, and how large it may be.
    error: float
    limit: float
    problem: str = ""
    #: Why a pass proves little, which the user is warned of.
    weakness: str = ""
    #: How many elements or rows were excused as near-ties.
    ties: int = 0
    empty: bool = False

    @property
    def unchecked(self) -> bool:
        """Whether it passed only because next to nothing could fail."""
        return not self.problem and self.limit >= _TOO_WIDE

    @property
    def note(self) -> str:
        return f"differs in {self.ties} near-ties that rounding decides" if self.ties else self.weakness


UNCOMPARED = Verdict(0, 1, weakness="is not compared, as rounding decides too much of it")


def judge(got: torch.Tensor, want: torch.Tensor, rounded: Rounded, format: Format) -> Verdict:
    if got.shape != want.shape:
        # Where a threshold decides how many elements there are, PyTorch's own rounding changes that too.
        if any(_moves_as_far(rounded(seed), got, want) for seed in SEEDS):
            return UNCOMPARED
        return Verdict(torch.inf, 0, f"has shape {tuple(got.shape)}, and PyTorch's has {tuple(want.shape)}")
    if got.is_floating_point() != want.is_floating_point():
        return Verdict(torch.inf, 0, f"has dtype {got.dtype}, and PyTorch's has {want.dtype}")
    if want.numel() == 0:
        return Verdict(0, 0, empty=True)

    if not want.is_floating_point():
        return _excused(got, want, None, torch.zeros(()), rounded, format)
    scale = scales(want, fewest=1)
    if (error := float(errors(got, want, scale).max())) <= format.floor:
        return Verdict(error, format.floor, weakness=weakness(want, format.floor, format))
    limits = element_limits(strays(rounded(None), want, scale)).clamp(min=format.floor)
    return _excused(got, want, scale, limits, rounded, format)


def judge_logits(got: torch.Tensor, want: torch.Tensor, rounded: Rounded, format: Format) -> Verdict:
    """As `judge`, and by the probabilities too.

    A trained model's logits are large, so an error that is small beside them can change its choice. And its
    least likely tokens may stray far in half precision without changing anything.
    """
    verdict = judge(got, want, rounded, format)
    if verdict.problem or verdict.limit <= format.floor or not want.ndim or got.shape != want.shape:
        return verdict

    def moved(logits: torch.Tensor) -> float:
        """The share of the probability that has gone to other classes, in the mean over all rows."""
        apart = (
            logits.float().softmax(-1) - want.float().softmax(-1) if logits.shape == want.shape else want * 0
        )
        return float(apart.nan_to_num().abs().sum(-1).mean()) / 2

    error, limit = moved(got), max(format.floor, MULTIPLE * moved(rounded(None)))
    for seed in range(ROUGH, 2 * ROUGH):
        limit = max(limit, _SHAKEN * moved(rounded(seed))) if error > limit else limit
    if error > limit:
        return Verdict(
            error, limit, f"gives other probabilities: {error:.2g} of them has moved (limit {limit:.2g})"
        )
    return Verdict(error, limit) if verdict.unchecked and limit < _TOO_WIDE / 2 else verdict


def strays(other: torch.Tensor, want: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    found = errors(other, want, scale) if other.shape == want.shape else torch.zeros(want.shape)
    return found.nan_to_num_(posinf=0)


def element_limits(own: torch.Tensor) -> torch.Tensor:
    """For each element, a multiple of PyTorch's own largest error: in the whole, or in its channel.

    A threshold that PyTorch's rounding flips gives one huge error, which must excuse no others. So errors
    count only up to a multiple of what nine in ten stay within.
    """
    inexact = own[own > 0]
    bulk = (
        inexact.kthvalue(len(inexact) - len(inexact) // 10).values if len(inexact) * 10 > own.numel() else 0
    )
    own = own.clamp(max=MULTIPLE * bulk)
    limits = MULTIPLE * own.max()
    for axis, size in enumerate(own.shape):
        if size > 1 and own.numel() >= size * _CHANNEL:
            others = [each for each in range(own.ndim) if each != axis]
            limits = limits.minimum(2 * MULTIPLE * own.amax(others, keepdim=True))
    return limits


def _excused(
    got: torch.Tensor,
    want: torch.Tensor,
    scale: torch.Tensor | None,
    limits: torch.Tensor,
    rounded: Rounded,
    format: Format,
) -> Verdict:
    """An element beyond its limit passes if shaking PyTorch moves that very element about as far.

    That is so for a near-tie, which each shake flips or not by chance. So PyTorch is shaken again for as long
    as that explains further elements.
    """
    found = errors(got, want, scale)
    beyond, limit = found > limits, float(limits.max())
    left, idle = beyond.clone(), 0
    for seed in range(ROUGH, _MOST_SHAKES if found.isfinite().all() else 0):
        if not (before := int(left.sum())) or idle >= (_PATIENCE if before < FEW else _PATIENCE // 8):
            break
        left &= found > _SHAKEN * strays(rounded(seed), want, scale)
        idle = idle + 1 if int(left.sum()) > _HARDLY * before else 0
    if left.any():
        worst = found.masked_fill(~left, 0)
        at_worst = float(limits.expand(found.shape).flatten()[worst.argmax()])
        return Verdict(float(worst.max()), at_worst, _describe(got, want, worst, int(left.sum()), at_worst))
    coarse = errors(got, want, scales(want, _CHANNEL)) if scale is not None and beyond.any() else found
    ties = int((coarse[beyond] > MULTIPLE * limit).sum())
    if ties * 2 > max(want.numel(), 4):
        return UNCOMPARED
    error = float(found.masked_fill(beyond, 0).max())
    return Verdict(error, limit, weakness=weakness(want, limit, format), ties=ties)


def _moves_as_far(other: torch.Tensor, got: torch.Tensor, want: torch.Tensor) -> bool:
    """Whether each axis of `got` is off by no more than a multiple of what that axis of `other` is."""
    sizes = zip(got.shape, other.shape, want.shape)
    return got.ndim == other.ndim == want.ndim and all(
        abs(g - w) <= MULTIPLE * abs(o - w) for g, o, w in sizes
    )


def weakness(want: torch.Tensor, limit: float, format: Format) -> str:
    if not (want.dtype is torch.float32 and 0 < abs(float(want.sum())) < torch.inf):  # which rules these out
        if want.is_floating_point() and not want.isfinite().any():
            return "is all NaN or infinite in PyTorch too, so the check says little"
        if not want.nan_to_num(0, 0, 0).any():
            return "is all zero in PyTorch too, so the check says little"
        if want.is_floating_point() and want.isnan().any():
            return "holds NaN in PyTorch too"
    if limit >= _TOO_WIDE:
        return f"is so far off in PyTorch's own {format.name} that comparing it proves nothing"
    return ""


def _describe(got: torch.Tensor, want: torch.Tensor, found: torch.Tensor, count: int, limit: float) -> str:
    at = tuple(int(i) for i in torch.unravel_index(found.argmax(), found.shape)) if found.ndim else ()
    worst = f"at {list(at)} it is {got[at].item():.7g}, and PyTorch gives {want[at].item():.7g}"
    size = f" (error {found.max():.2g}, limit {limit:.2g})" if want.is_floating_point() else ""
    return f"differs in {count:,} of {want.numel():,} elements{size}: {worst}"
