"""Compares detections, and other rows that a threshold or a ranking picks, as sets.

Rounding swaps rows of near-equal score and lets others in or out, so row i need not be PyTorch's row i. Each
row is paired with its nearest instead. Rows may then differ, lack a partner or move only about as much as
they do when PyTorch itself is rounded.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..core.program import Method
from ..core.text import plural
from ..passes.precision.distance import errors, result_distance, scales
from .judge import FEW, MULTIPLE, SEEDS, UNCOMPARED, Verdict
from .reference import Tensors
from .rounding import Format

#: Outputs with up to this many numbers in a row, such as boxes, scores and labels, identify it.
_KEY_WIDTH = 8
#: Up to this many, each column has its own scale. Wider rows, such as masks, are measured whole.
_COLUMNS = 64
#: How many pairs of rows are tried. In a long result, only those in nearby places are.
_PAIRS = 2**22
#: Rows that differ by more than this, or by this many times the median, are not one row rounded twice.
_UNRELATED, _MEDIANS = 0.05, 8
#: A comparison that would pass results this many times too large proves nothing.
_DECOY = 1.25
#: From this limit up, swapped rows may be what has widened it.
_SUSPECT = 0.05

Rounded = Callable[[int | None], Tensors]


@dataclass(frozen=True)
class Group:
    """Outputs whose rows go together, each with the axis of its rows."""

    axes: Mapping[str, int]
    #: Whether the first axis is a batch, of which each sample has its own rows.
    batched: bool = False

    def rows(self, tensors: Tensors) -> Tensors:
        def flat(tensor: torch.Tensor, axis: int) -> torch.Tensor:
            rows = tensor.flatten(0, 1) if self.batched else tensor.movedim(axis, 0)
            return rows.reshape(len(rows), math.prod(rows.shape[1:]))

        found = {name: flat(tensors[name], axis) for name, axis in self.axes.items()}
        if self.batched:
            batch, count = tensors[next(iter(self.axes))].shape[:2]
            found[""] = torch.arange(batch).repeat_interleave(count)[:, None]
        return found

    def fits(self, got: Tensors, want: Tensors) -> bool:
        """Whether the two differ in nothing but their values and how many rows they have."""

        def rest(tensors: Tensors, name: str) -> tuple[object, ...]:
            shape, axis = tensors[name].shape, self.axes[name]
            return shape[:axis], shape[axis + 1 :], len(shape), tensors[name].is_floating_point()

        return all(rest(got, name) == rest(want, name) for name in self.axes) and all(
            len({tensors[name].shape[axis] for name, axis in self.axes.items()}) == 1
            for tensors in (got, want)
        )


def of_varying_length(method: Method, want: Tensors) -> list[Group]:
    """Those that share a count. Without one, as from PyTorch pieces, those of one length in one container."""
    groups: dict[object, dict[str, int]] = {}
    for binding in method.outputs:
        name, unknown = binding.name, [axis for axis, size in enumerate(binding.shape) if size == "?"]
        if name in want and len(unknown) == 1 and want[name].ndim == len(binding.shape):
            length = binding.lengths[0] if binding.lengths else None
            key = length.count if length else (*re.findall(r"^.*_\d+_", name), want[name].shape[unknown[0]])
            groups.setdefault(key, {})[name] = unknown[0]
    return [Group(axes) for axes in groups.values()]


def ranked(method: Method, want: Tensors, verdicts: Mapping[str, Verdict]) -> Iterator[Group]:
    """Guesses at the rows of outputs that have a fixed length, as a detector's best or padded ones do."""
    networks = [engine.network for engine in method.engines]
    if len(networks) == len(method.steps) and not any(
        network is None or any(layer.kind in ("TOPK", "NMS") for layer in network.layers)
        for network in networks
    ):
        return
    doubted = [name for name, v in verdicts.items() if v.problem or v.ties or v.limit >= _SUSPECT]
    for axis in (1, 0):
        for front in dict.fromkeys(
            want[name].shape[: axis + 1] for name in doubted if want[name].ndim > axis
        ):
            names = [name for name in verdicts if want[name].shape[: axis + 1] == front]
            if front[axis] > 1 and front.numel() ** 2 <= 16 * _PAIRS and all(want[n].numel() for n in names):
                yield Group(dict.fromkeys(names, axis), batched=axis == 1)


@dataclass(frozen=True)
class _Pairing:
    """Rows of a result, each with the row of PyTorch's that is nearest."""

    own: torch.Tensor
    theirs: torch.Tensor
    #: The error of each pair in each output.
    errors: Tensors
    #: How many rows the two results have.
    counts: tuple[int, int]

    def close(self, names: Sequence[str], limits: Mapping[str, float], slack: float = 1) -> torch.Tensor:
        within = [self.errors[name] <= limits[name] * slack for name in names]
        return torch.stack([torch.ones(len(self.own), dtype=torch.bool), *within]).all(0)

    def strangers(self, close: torch.Tensor) -> int:
        return sum(self.counts) - 2 * int(close.sum())

    def moved(self, close: torch.Tensor) -> int:
        """By how many places the furthest of these rows has moved among them."""
        places = self.theirs[close].argsort().argsort()
        return int((places - torch.arange(len(places))).abs().max()) if len(places) else 0


class _Wanted:
    """PyTorch's rows."""

    def __init__(self, group: Group, want: Tensors) -> None:
        self._group, self.rows = group, group.rows(want)
        self.count = len(next(iter(self.rows.values())))
        narrow = [name for name in group.axes if 0 < self.rows[name].shape[1] <= _KEY_WIDTH]
        keys = narrow if any(self.rows[name].is_floating_point() for name in narrow) else list(group.axes)
        self.keys = keys + [""] * group.batched
        self.others = [name for name in group.axes if name not in self.keys]

    def pair(self, tensors: Tensors) -> _Pairing:
        rows = self._group.rows(tensors)
        count = len(next(iter(rows.values())))
        own, theirs = self._nearest(rows, count) if count and self.count else (torch.arange(0),) * 2
        found = {
            name: _row_errors(rows[name][own], self.rows[name][theirs], self.rows[name]) for name in rows
        }
        return _Pairing(own, theirs, found, (count, self.count))

    def _nearest(self, rows: Tensors, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Rows that are each other's nearest are paired, again and again. Ties go by their places."""
        width = min(self.count, max(_PAIRS // count, 16))
        place = torch.arange(count)[:, None]
        tried = (place - width // 2).clamp(0, self.count - width) + torch.arange(width)
        cost = torch.zeros(count, width)
        for name in self.keys:
            step = self.rows[name].shape[1] // _COLUMNS + 1
            for column, wanted in zip(rows[name].T[::step], self.rows[name].T[::step]):
                cost = cost.maximum(_column_errors(column[:, None], wanted[tried], wanted))
        # No two costs are equal, so that the least of a row and of a column is one pair.
        cost = cost.clamp(max=2).double() + ((tried - place).abs() + (tried > place) / 2) * 1e-14
        partner = torch.full((count,), -1)
        while len(free := (partner < 0).nonzero()[:, 0]):
            least, at = cost[free].min(1)
            chosen = tried[free, at]
            best = cost.new_full((self.count,), torch.inf)
            best.scatter_reduce_(0, tried[free].flatten(), cost[free].flatten(), "amin")
            mutual = (least == best[chosen]) & (least < 1)
            if not mutual.any():
                break
            partner[free[mutual]] = chosen[mutual]
            cost[free] = cost[free].masked_fill(torch.isin(tried[free], chosen[mutual]), torch.inf)
        own = (partner >= 0).nonzero()[:, 0]
        return own, partner[own]


def _column_errors(got: torch.Tensor, want: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
    """As `errors`, with the typical size of this column alone: a score is much smaller than a coordinate."""
    if not want.is_floating_point():
        return (got != want).float()
    got, want, sizes = got.float(), want.float(), column.float().abs().nan_to_num(0, 0, 0)
    typical = float(sizes.sum() / sizes.count_nonzero().clamp(min=1)) or 1.0
    found = ((got - want).abs() / (want.abs() + typical)).nan_to_num(torch.inf, torch.inf)
    return found.masked_fill((got == want) | (got.isnan() & want.isnan()), 0)


def _row_errors(got: torch.Tensor, want: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    if not want.numel():
        return torch.zeros(len(want))
    if want.shape[1] <= _COLUMNS:
        return torch.stack([_column_errors(*columns) for columns in zip(got.T, want.T, whole.T)]).amax(0)
    # The root mean square over what is not zero, as a mask is mostly background.
    rows = (errors(a, b).norm() / max(int(b.count_nonzero()), 1) ** 0.5 for a, b in zip(got, want))
    return torch.stack(list(rows))


def _usual(found: torch.Tensor, unrelated: float) -> float:
    """The largest error among pairs that are one row rounded twice."""
    found = found[(found > 0) & (found < unrelated)]
    return float(found[found <= _MEDIANS * found.median()].max()) if len(found) else 0.0


@dataclass
class _Allowance:
    """What rounding was seen to do to PyTorch's own rows."""

    limits: dict[str, float]
    strangers: int = 0
    moved: int = 0
    #: For each output that is no key, how many paired rows may be beyond its limit.
    beyond: dict[str, int] = dataclasses.field(default_factory=dict)

    def widen(self, wanted: _Wanted, run: _Pairing, shaken: bool) -> None:
        related = run.close(wanted.keys, dict.fromkeys(wanted.keys, _UNRELATED))
        for name, found in run.errors.items():
            usual = _usual(found[related], _UNRELATED if name in wanted.keys else 1)
            if wanted.rows[name].is_floating_point() or name in wanted.others:
                # A shaken run strays several times as far, and is needed only where one run is too few.
                factor = float(wanted.rows[name].numel() < FEW) if shaken else MULTIPLE
                self.limits[name] = max(self.limits[name], factor * usual)
        slack = MULTIPLE if shaken else 1
        close = run.close(wanted.keys, self.limits, slack)
        self.strangers = max(self.strangers, 2 * run.strangers(close))
        self.moved = max(self.moved, MULTIPLE * run.moved(close))
        for name in wanted.others:
            beyond = int((close & ~run.close([name], self.limits, slack)).sum())
            self.beyond[name] = max(self.beyond.get(name, 0), 2 * beyond)

    def verdicts(self, wanted: _Wanted, found: _Pairing) -> dict[str, Verdict]:
        close = found.close(wanted.keys, self.limits)
        strangers, moved, verdicts = found.strangers(close), found.moved(close), {}
        for name in filter(None, found.errors):
            within = close & found.close([name], self.limits)
            beyond, problem = int((close & ~within).sum()), ""
            if name in wanted.keys and strangers > self.strangers:
                problem = (
                    f"has {plural(found.counts[0], 'row')} and PyTorch has {found.counts[1]}, with only "
                    f"{int(close.sum())} in common (limit {self.limits[name]:.2g}; rounding explains "
                    f"{self.strangers} without a partner)"
                )
            elif name in wanted.keys and moved > self.moved:
                problem = f"has PyTorch's rows in another order, up to {plural(moved, 'place')} away"
            elif beyond > self.beyond.get(name, 0):
                problem = f"differs in {plural(beyond, 'row')} (limit {self.limits[name]:.2g})"
            error = float(found.errors[name][within].max()) if within.any() else 0.0
            ties = strangers + beyond
            verdicts[name] = Verdict(torch.inf if problem else error, self.limits[name], problem, ties=ties)
        return verdicts


def judge_rows(
    group: Group, got: Tensors, want: Tensors, rounded: Rounded, format: Format, guessed: bool = False
) -> dict[str, Verdict]:
    """A verdict on each output of the group. Nothing if they need no pairing, or cannot be paired.

    A `guessed` group is judged only if rounding reorders its rows, and pairing them is a real check.
    """
    if not group.fits(got, want) or all(_plainly_right(got[n], want[n], format) for n in group.axes):
        return {}
    wanted = _Wanted(group, want)
    found = wanted.pair(got)
    allowance = _Allowance({name: format.floor * t.is_floating_point() for name, t in wanted.rows.items()})
    for seed in SEEDS:
        if group.fits(run := rounded(seed), want):
            allowance.widen(wanted, wanted.pair(run), shaken=seed is not None)
        verdicts = allowance.verdicts(wanted, found)
        if not any(verdict.problem for verdict in verdicts.values()):
            break
    weak = _insensitive(wanted, allowance, want, verdicts)
    if guessed and (weak or not (allowance.moved or allowance.strangers)):
        return {}
    if any(verdict.problem for verdict in verdicts.values()):
        return verdicts
    return verdicts | dict.fromkeys(weak, UNCOMPARED)


def distance(method: Method, got: Tensors, want: Tensors) -> float:
    """The largest of an output. Where rows are paired, each that lacks a partner counts as an error of 1."""
    found = {name: result_distance(got[name], tensor) for name, tensor in want.items()}
    for group in of_varying_length(method, want):
        if group.fits(got, want) and any(found[name] for name in group.axes):
            pairs = _Wanted(group, want).pair(got)
            rows = max(pairs.counts)
            for name in group.axes:
                squares = float(pairs.errors[name].square().sum()) + rows - len(pairs.own)
                found[name] = min(found[name], math.sqrt(squares / rows))
    return max(found.values())


def _plainly_right(got: torch.Tensor, want: torch.Tensor, format: Format) -> bool:
    if got.shape != want.shape or not want.numel():
        return got.shape == want.shape
    return bool(errors(got, want, scales(want, fewest=1)).max() <= format.floor)


def _insensitive(
    wanted: _Wanted, allowance: _Allowance, want: Tensors, found: Mapping[str, Verdict]
) -> list[str]:
    """The outputs that would pass although wrong, as when rounding replaces most rows, or they lie dense."""
    decoy = {n: t * _DECOY if t.is_floating_point() else t for n, t in want.items() if n in wanted.keys}
    if any(tensor.is_floating_point() and tensor.any() for tensor in decoy.values()):
        blind = not any(v.problem for v in allowance.verdicts(wanted, wanted.pair(want | decoy)).values())
    else:
        blind = allowance.strangers >= wanted.count
    if blind:
        return list(filter(None, wanted.rows))
    # That all rows might be beyond the limit takes nothing from a result in which none is.
    excused = [n for n in wanted.others if found[n].ties and allowance.beyond.get(n, 0) >= wanted.count]
    return [n for n in wanted.others if allowance.limits[n] >= (_DECOY - 1) / 2 or n in excused]
