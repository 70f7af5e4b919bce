"""What passes note on a node. Only this module touches the keys of `node.meta`."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import sympy
import torch
from torch import fx
from torch.fx.node import Argument

_T = TypeVar("_T")


@dataclass(frozen=True)
class Origin:
    """Where in the user's model an operator was called."""

    module: str = ""
    file: str = ""
    line: int = 0

    @property
    def place(self) -> str:
        """Empty for a line inside one of PyTorch's layers, which is not the user's to change."""
        cited = self.file and not self.file.startswith(os.path.dirname(torch.__file__) + os.sep)
        return f"{os.path.basename(self.file)}:{self.line}" if cited else ""

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        parts = (self.module and f"in {self.module}", self.place and f"at {self.place}")
        code = f": {self.code}" if self.place and self.code else ""
        return " ".join(filter(None, parts)) + code or "in the model"


@dataclass(frozen=True)
class Key(Generic[_T]):
    name: str

    def get(self, node: fx.Node) -> _T | None:
        return node.meta.get(self.name)

    def of(self, node: fx.Node) -> _T:
        """As `get`, for a node that is known to have it."""
        return node.meta[self.name]

    def on(self, node: fx.Node) -> bool:
        return self.name in node.meta

    def set(self, node: fx.Node, value: _T) -> None:
        node.meta[self.name] = value

    def pop(self, node: fx.Node) -> _T | None:
        return node.meta.pop(self.name, None)


#: A fake tensor, a symbolic number, or a list of them.
VAL = Key["Argument"]("val")
ORIGIN = Key[Origin]("origin")
#: While tracing: a cast to the dtype that the model read from a tensor.
CAST_BACK = Key[bool]("cast_back")
#: While tracing: the model's Python has seen this node's dtype; it casts to a dtype that the model has named.
DTYPE_ASKED, NAMED_CAST = Key[bool]("dtype_asked"), Key[bool]("named_cast")
#: On a side of a branch: where it is taken. Elsewhere the node's result is not used, and it may not fail.
TAKEN = Key[sympy.Basic]("taken")
#: While tracing: whether `contiguous` or `reshape` gives a view, where a write makes that matter.
VIEW = Key[bool]("view")
#: The model computes this node in fp32 itself: between two casts, or with autocast turned off.
WIDENED = Key[bool]("widened")
#: Until gradients are expanded: autograd was on when the node was traced.
RECORDED = Key[bool]("recorded")
#: The share of a product's results that is thrown away.
SPARE = Key[float]("spare")
#: The float dtype that the node's layers compute in, where precision has chosen one.
COMPUTE = Key[torch.dtype]("compute")
#: Why the node is not in the precision that was asked for.
KEPT = Key[str]("kept")
#: On a convolution that is not quantized: the format for which TensorRT has no kernel of its shape.
NO_KERNEL = Key[str]("no_kernel")
#: On Q/DQ that conversion added: a weight's values before, and None for an activation.
EXACT = Key["torch.Tensor | None"]("exact")
#: On attention: its mask leaves each query at least one key.
HIDES_NO_ROW = Key[bool]("hides_no_row")
#: Why a pass has found that no engine can compute the node, such as a ragged result that cannot be padded.
REFUSED = Key[str]("refused")
#: The operator that the model called, on the nodes that splitting has taken it apart into.
PART_OF = Key[str]("part_of")
#: The names for the strips of a convolution that is being split by rows.
STRIPS = Key[Iterator[str]]("strips")


def inherit(node: fx.Node, like: fx.Node, value: Argument) -> None:
    """Give `node` this fake value, and all else that is noted on `like`."""
    node.meta = {**like.meta, VAL.name: value}


def reset(node: fx.Node, place: Origin, value: Argument = None) -> None:
    """Drop all that is noted on `node` for an origin, and a fake value if it has one."""
    node.meta = {ORIGIN.name: place} if value is None else {ORIGIN.name: place, VAL.name: value}
