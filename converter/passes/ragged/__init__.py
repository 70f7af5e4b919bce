"""Tensors whose length depends on data, kept inside one engine.

After `x[mask]`, `nonzero` or NMS, the length of an axis follows from values. Such an axis is *ragged*, and
the operator that starts it is its *source*. An engine's shapes must follow from its inputs' shapes alone, so
a ragged tensor is *padded*: held at its *capacity*, the most that it could need, with the real elements
first. Its *length* is a scalar tensor that travels beside it. The padding may hold anything, so each operator
that mixes elements along the axis has a *padded form* that keeps the padding out of its result:

    kept = x[x > 0]          kept, n = x[positives_first], count(x > 0)
    return kept.mean()   ->  return where(arange(len(x)) < n, kept, 0).sum() / n

A padded output is returned with its length, and the runtime cuts it. The nodes that share a length are a
*group*, which is rewritten entirely or not at all.

- `finding.py` finds the sources and their groups, and `groups.py` is the pass.
- `lengths.py` works out each length and its capacity.
- `rewrite.py` replaces one node at a time, by the padded forms in `ops/`.
- `padded.py`, `call.py` and `recorder.py` let those forms be written as plain torch code.
"""

from .groups import pad_ragged

__all__ = ["pad_ragged"]
