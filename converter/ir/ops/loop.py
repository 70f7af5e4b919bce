"""The operator by which the body of a `while_loop` adds a row to a stack."""

from __future__ import annotations

import torch

_library = torch.library.Library("trt_converter", "FRAGMENT")
# `trip` is the loop's counter, from 0. The body reads `stack` nowhere else, and gives the result as its
# next value.
_library.define("append(Tensor stack, Tensor trip, Tensor row) -> Tensor")
APPEND = torch.ops.trt_converter.append.default
_library.impl(
    "append", lambda stack, trip, row: stack.index_copy(0, trip[None], row[None]), "CompositeExplicitAutograd"
)
torch.library.register_fake(APPEND, lambda stack, *_: torch.empty_like(stack), lib=_library)
