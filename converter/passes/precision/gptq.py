"""Calibrated rounding of weights to int4, by GPTQ (Frantar et al., 2022).

A layer's inputs are correlated, so the error of rounding one weight can be made up for by moving those that
have not been rounded yet. How far follows from the Hessian of the layer's error, which is `x.T @ x` over the
calibration data. All samples go through the graph in step, so only one layer's Hessian is in memory at a
time, and each layer is rounded for the inputs that the rounded layers before it give. Those have drifted from
the original model's, so the weight is first moved to make up for that.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import torch
from torch import fx

from ...core import progress
from ...ir.graph import attribute
from ...ir.ops.own_draws import OwnDraws
from ...ir.traits import factors, is_random
from ..evaluate import Run, in_fp32
from .channels import outputs_first

#: This share of the Hessian's mean diagonal is added to it, so that rounding does not fit the samples alone.
_DAMPING = 0.1
#: The share of the drift that is made up for. All of it would fit the samples too closely.
_DRIFT = 0.5
#: No row counts for more than so many typical ones. A language model's first token is a thousand times as
#: large.
_LARGEST_ROW = 3
#: So many columns are rounded before their errors are passed on to all the rest, in one matrix product.
_COLUMNS = 128
#: The steps that are tried for each block, as shares of the one that would clip nothing.
_SHRINKING = (1.0, 0.93, 0.86, 0.79, 0.72)
_LEAST, _MOST = -8, 7


def round_weight(
    weight: torch.Tensor,
    hessian: torch.Tensor,
    drift: torch.Tensor,
    block: int,
    representable: Callable[[torch.Tensor], torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and the scales of a weight whose rows are its outputs."""
    importance = hessian.diagonal() + _DAMPING * hessian.diagonal().mean() + 1e-20
    order = importance.argsort(descending=True, stable=True)  # The last have none to make up for them.
    inverse = _inverse(hessian[order][:, order].double(), importance[order])
    weight = weight.index_add(1, order, (weight @ drift)[:, order] @ inverse.float(), alpha=_DRIFT)
    scales = _scales(weight.unflatten(1, (-1, block)), importance.view(-1, block), representable)
    passing = torch.linalg.cholesky(inverse, upper=True).float()
    passing /= passing.diagonal()[:, None].clone()
    rest, steps, places = weight.T[order], scales.T.contiguous(), order.tolist()
    codes = torch.empty(rest.shape, dtype=torch.int8)
    for start in range(0, len(rest), _COLUMNS):
        part, end = rest[start : start + _COLUMNS], min(start + _COLUMNS, len(rest))
        for index, column in enumerate(part):
            step = steps[(place := places[start + index]) // block]
            codes[place] = code = (column / step).round_().clamp_(_LEAST, _MOST)
            column.addcmul_(code, step, value=-1)  # It is the column's error from here on.
            part[index + 1 :].addr_(passing[start + index, start + index + 1 : end], column, alpha=-1)
        rest[end:].addmm_(passing[start:end, end:].T, part, alpha=-1)
    return codes.T.contiguous(), scales


def _inverse(matrix: torch.Tensor, diagonal: torch.Tensor) -> torch.Tensor:
    matrix.diagonal().copy_(diagonal)
    return torch.cholesky_inverse(torch.linalg.cholesky(matrix))


def _scales(
    blocks: torch.Tensor, importance: torch.Tensor, representable: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """For each block, the step with the least error. A smaller one clips a few weights, but is finer."""
    whole = torch.maximum(blocks.amax(2) / _MOST, blocks.amin(2) / _LEAST)
    tried = torch.stack([representable(whole * share) for share in _SHRINKING])
    errors = [
        (
            (blocks / step).round_().clamp_(_LEAST, _MOST).mul_(step).sub_(blocks).square_().mul_(importance)
        ).sum(2)
        for step in tried[..., None]
    ]
    return tried.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


def in_step(
    module: fx.GraphModule,
    samples: Sequence[Sequence[torch.Tensor]],
    layers: Collection[fx.Node],
    quantize: Callable[[fx.Node, torch.Tensor, torch.Tensor], torch.Tensor],
) -> None:
    """Call `quantize` with each layer, its Hessian and its drift, in order. It gives the rounded weight.

    The drift is `(original_x - x).T @ x`.
    """
    runs, originals = ([Run(module, sample, keeps_outputs=False) for sample in samples] for _ in range(2))
    with OwnDraws():
        for node, *_ in progress.bar("Rounding weights", zip(*runs, *originals), total=None):
            if is_random(node):  # or the difference of two draws would count as drift
                for run, original in zip(runs, originals):
                    original.values[node] = run.values[node]
            elif node in layers:
                x, weight = factors(node)
                width = attribute(weight).shape[outputs_first(node)]
                rows, exact = (
                    torch.cat([run.read(x).reshape(-1, width) for run in each]).nan_to_num(0, 0, 0)
                    for each in (runs, originals)
                )
                sizes = rows.norm(dim=1, keepdim=True)
                shares = (_LARGEST_ROW * sizes.median() / sizes).nan_to_num(1).clamp(1e-3, 1)
                rows *= shares
                rounded = quantize(node, rows.T @ rows, exact.mul_(shares).sub_(rows).T @ rows)
                for run in runs:
                    run.values[node] = in_fp32(node, lambda n: rounded if n is weight else run.read(n))  # noqa: B023
