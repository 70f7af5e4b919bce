"""Greedy non-maximum suppression with a fixed number of results and a count.

Each trip of a loop takes the best `_BLOCK` boxes that are left, works out which of them greedy NMS keeps, and
drops all the boxes that those overlap. Memory is linear in the number of boxes, and they are never sorted as
a whole: TensorRT's TopK ends at 3,840.

Within a block, a box is kept unless a better box that is kept overlaps it. That rule is applied `_ROUNDS`
times to all its boxes at once, starting from "all are kept". Say A overlaps B, and B overlaps C: the first
round drops B and C, the second brings C back, and the third changes nothing. As a box depends only on better
ones, the answer is final down to the best box that the last round changed. Any below it wait for the next
trip.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torchvision

from converter import Tensor, padded_form, rule, trace_as

from .loop import repeat, stored

#: Up to this many boxes, torchvision on the CPU separates classes by moving their boxes apart. That rounds
#: them, and lets boxes with negative coordinates meet other classes, so an exact result has to do the same.
_MOVED_APART = 1000
_BLOCK, _ROUNDS = 256, 6
#: TensorRT-RTX never finishes building the loop for a block of 3 or 4 boxes.
_LEAST_BLOCK = 16


@torch.library.custom_op("trt_plugins::padded_nms", mutates_args=())
def padded_nms(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    iou_threshold: float,
    max_output: int,
    classes: torch.Tensor | None = None,
    valid: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The first `max_output` indices that `nms` keeps, padded with zeros, and how many of them are real.

    With `classes` it is `batched_nms`. Boxes for which the mask `valid` is false take no part.
    """
    rows = torch.arange(len(boxes), device=boxes.device) if valid is None else valid.nonzero()[:, 0]
    if classes is None:
        keep = torchvision.ops.nms(boxes[rows], scores[rows], iou_threshold)
    else:
        keep = torchvision.ops.batched_nms(boxes[rows], scores[rows], classes[rows], iou_threshold)
    keep = rows[keep[:max_output]]
    return torch.nn.functional.pad(keep, (0, max_output - len(keep))), keep.new_tensor(len(keep))


@padded_nms.register_fake
def _(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    iou_threshold: float,
    max_output: int,
    classes: torch.Tensor | None = None,
    valid: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    _check_shapes(boxes, scores, classes, valid)
    return boxes.new_empty(max_output, dtype=torch.int64), boxes.new_empty((), dtype=torch.int64)


def _check_shapes(boxes: torch.Tensor, *columns: torch.Tensor | None) -> None:
    torch._check(boxes.ndim == 2 and boxes.shape[1] == 4, lambda: f"boxes must be (N, 4), not {boxes.shape}")
    for column in columns:
        if column is not None:
            torch._check(
                column.ndim == 1 and column.shape[0] == boxes.shape[0], lambda: "need one value per box"
            )


@rule(padded_nms, fp32=["boxes", "scores", "classes"])
def _padded_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    size: int,
    classes: Tensor | None,
    valid: Tensor | None,
) -> tuple[Tensor, Tensor]:
    net, total = boxes.net, boxes.shape[0]
    keep, count = net.constant(0, torch.int32).expand(size), net.constant(0, torch.int32)
    if any(isinstance(length, int) and length == 0 for length in (total, size)):
        return keep.to(torch.int64), count.to(torch.int64)
    boxes, scores = boxes.to(torch.float32), scores.to(torch.float32)
    left = net.constant(True).expand(total) if valid is None else valid
    if classes is not None:
        moved = left.sum() <= _MOVED_APART
        gap = torch.where(left.unsqueeze(1), boxes, -torch.inf).amax() + 1
        boxes = torch.where(moved, boxes + (classes.to(torch.float32) * gap).unsqueeze(1), boxes)
        classes = torch.where(moved, 0, classes)
    block = min(max(total, _LEAST_BLOCK), _BLOCK) if isinstance(total, int) else _BLOCK
    if padding := max(block - total, 0) if isinstance(total, int) else block:  # TopK needs a whole block
        total = total + padding
        boxes, scores, left = (_padded(x, padding) for x in (boxes, scores, left))
        classes = None if classes is None else _padded(classes, padding)
    index, slot = (net.constant(torch.arange(length, dtype=torch.int32)) for length in (total, size))
    x1, y1, x2, y2 = boxes.unbind(1)
    columns = [x1, y1, x2, y2, (x2 - x1) * (y2 - y1), *([] if classes is None else [classes])]
    # As in torch.sort, NaN comes first, and the lower index wins a tie.
    precedence = torch.where(scores.isnan(), 2 * total - index, total - index)
    scores, threshold = torch.where(scores.isnan(), torch.inf, scores), _float32_at_most(iou_threshold)
    scores, precedence, *columns = map(stored, (scores, precedence, *columns))

    def step(left: Tensor, keep: Tensor, count: Tensor) -> tuple[Tensor, ...]:
        chosen = _best(scores, precedence, left, block)
        own = [_take(column, chosen) for column in columns]
        real, score, first = (_take(x, chosen) for x in (left, scores, precedence))
        # At [i, j]: whether box i goes before box j.
        ahead = (score[:, None] > score) | ((score[:, None] == score) & (first[:, None] > first))
        kept, settled = _settle(real, ahead & real[:, None], _overlap(own, own, threshold))
        dropped = _any(kept[:, None] & _overlap(own, columns, threshold))
        left = left & ~dropped & ~_any(settled[:, None] & (chosen[:, None] == index))
        place = count + _count(ahead & kept[:, None])
        keep = keep + _reduce(
            "SUM", torch.where(kept[:, None] & (place[:, None] == slot), chosen[:, None], 0)
        )
        count = count + _count(kept)
        return left.any() & (count < size), left, keep, count

    _, keep, count = repeat(step, left.any() & (count < size), left, keep, count)
    return keep.to(torch.int64), torch.where(count < size, count, size).to(torch.int64)


def _padded(x: Tensor, rows: int) -> Tensor:
    return torch.cat([x, x.new_zeros(rows, *x.shape[1:])])


def _best(scores: Tensor, precedence: Tensor, left: Tensor, block: int) -> Tensor:
    """The indices of the best boxes that are left, in any order. If there are too few, others fill the block.

    TopK breaks ties as it likes. So it first finds the score that makes the cut, and then picks by integers.
    """
    cut = _reduce("MIN", _top(torch.where(left, scores, -torch.inf), block, output=0))
    rank = torch.where(scores > cut, 2 * scores.shape[0] + 1, torch.where(scores == cut, precedence, 0))
    return _top(torch.where(left, rank, 0), block, output=1)


def _settle(real: Tensor, ahead: Tensor, overlaps: Tensor) -> tuple[Tensor, Tensor]:
    """The boxes of a block that are surely kept, and all whose fate is sure."""
    suppresses, kept = ahead & overlaps, real
    for _ in range(_ROUNDS):
        before, kept = kept, real & ~_any(suppresses & kept[:, None])
    settled = real & ~_any(ahead & (kept != before)[:, None])
    return kept & settled, settled


def _overlap(rows: Sequence[Tensor], columns: Sequence[Tensor], threshold: float) -> Tensor:
    """For each pair, whether one would suppress the other. Both have corners, areas and perhaps classes."""
    a, b = [x[:, None] for x in rows], [x[None] for x in columns]
    zero = a[0].net.constant(0.0).reshape(1, 1)
    width, height = (
        _pair("MAX", _pair("MIN", a[axis + 2], b[axis + 2]) - _pair("MAX", a[axis], b[axis]), zero)
        for axis in (0, 1)
    )
    shared = width * height
    above = shared / (a[4] + b[4] - shared) > threshold
    return above & (a[5] == b[5]) if a[5:] else above


def _top(x: Tensor, k: int, output: int) -> Tensor:
    """The k largest values (output 0), or their indices (1)."""
    layer = x.net.layer("topk", x[None], x.net.trt.TopKOperation.MAX, k, 0b10)
    return x.net.output(layer, (1, k), output).reshape(k)


def _take(x: Tensor, indices: Tensor) -> Tensor:
    return x.net.output(x.net.layer("gather", x, indices, 0), indices.shape)


def _any(x: Tensor) -> Tensor:
    return _reduce("MAX", x.to(torch.int32)) > 0


def _count(x: Tensor) -> Tensor:
    return _reduce("SUM", x.to(torch.int32))


def _reduce(kind: str, x: Tensor) -> Tensor:
    """Along the first axis. Like `_pair`, TensorRT's own layer: torch's would add more to pass NaN along."""
    layer = x.net.layer("reduce", x, getattr(x.net.trt.ReduceOperation, kind), 1, False)
    return x.net.output(layer, x.shape[1:])


def _pair(kind: str, x: Tensor, y: Tensor) -> Tensor:
    layer = x.net.layer("elementwise", x, y, getattr(x.net.trt.ElementWiseOperation, kind))
    shape = [n if isinstance(m, int) and m == 1 else m for m, n in zip(x.shape, y.shape)]
    return x.net.output(layer, shape)


def _float32_at_most(value: float) -> float:
    """torchvision compares a float32 overlap with a float64 threshold, which must therefore not round up."""
    nearest = np.float32(value)
    return float(nearest if float(nearest) <= value else np.nextafter(nearest, np.float32(-np.inf)))


@torch.library.custom_op("trt_plugins::batched_nms", mutates_args=())
def _batched_nms(
    boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float
) -> torch.Tensor:
    return torchvision.ops.batched_nms(boxes, scores, idxs, iou_threshold)


@_batched_nms.register_fake
def _(boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    _check_shapes(boxes, scores, idxs)
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


# torchvision's function branches on the number of boxes and loops over the classes, so it cannot be traced.
trace_as(torchvision.ops.batched_nms)(_batched_nms)

_ADVICE = "trt_plugins.vision.padded_nms gives a fixed number of indices and a count"


@padded_form(_batched_nms, advice=_ADVICE)
def _pad_batched_nms(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    classes: torch.Tensor | None,
    iou_threshold: float,
    *,
    count: torch.Tensor | None,
    limit: int | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    total = boxes.shape[0]
    valid = None if count is None else torch.arange(total) < count
    size = total if limit is None else torch.sym_min(total, limit)
    return padded_nms(boxes, scores, iou_threshold, size, classes, valid)


@padded_form(torch.ops.torchvision.nms, advice=_ADVICE)
def _pad_nms(
    boxes: torch.Tensor,
    scores: torch.Tensor,
    iou_threshold: float,
    *,
    count: torch.Tensor | None,
    limit: int | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    return _pad_batched_nms(boxes, scores, None, iou_threshold, count=count, limit=limit)
