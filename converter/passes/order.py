"""The passes between capture and lowering, in the order that they run."""

from __future__ import annotations

from collections.abc import Callable

from ..capture import Capture
from ..core.options import Options
from .attention import arrange_projections, share_grouped_heads, unfold_masks
from .checks import check_half_range, check_operands, join_assumptions, join_checks
from .complex import complex_as_real
from .experts import recognise_experts
from .float64 import narrow_float64
from .fold import fold_constants
from .gelu import recognise_gelu
from .linears import join_gates
from .norms import delay_norms
from .precision import adopt_quantization, apply_precision
from .ragged import pad_ragged
from .sparse import sparse_as_dense
from .swappable import mark_swappable

#: A pass leaves the capture that it is given as it is. `ir/graph.py` says what holds for its result.
Pass = Callable[[Capture, Options], Capture]

PASSES: tuple[Pass, ...] = (
    mark_swappable,  # first, so that no pass takes these weights for constants
    sparse_as_dense,  # before the checks, which then see its indices
    check_operands,  # on the model's own indices, before any pass adds some or pads them
    complex_as_real,  # so that the others need know only real tensors
    pad_ragged,  # lengths that depend on data become fixed ones, with counts
    recognise_experts,  # before folding, which lays out their weights
    fold_constants,  # what does not depend on the inputs is computed now
    narrow_float64,  # after folding, which computes constants in float64
    join_checks,  # after folding, which settles those on constants
    share_grouped_heads,  # keys and values are not repeated for each head
    unfold_masks,  # after folding, which shows the masks that are constants
    delay_norms,  # before the precisions, which then see what the moved steps hold
    recognise_gelu,  # before the precisions, which would widen its cube
    adopt_quantization,  # the model's own fake-quantization becomes Q/DQ
    apply_precision,  # late, as it measures the graph
    arrange_projections,  # after the precisions, which may differ for queries, keys and values
    join_gates,  # after the precisions, for the same reason
    check_half_range,  # after the precisions, which decide where fp16 begins
    join_assumptions,  # last, as it makes each result depend on all the checks
)


def run_passes(captured: Capture, options: Options) -> Capture:
    for rewrite in PASSES:
        captured = rewrite(captured, options)
    return captured
