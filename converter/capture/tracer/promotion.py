"""Finds the inputs that a caller may also give in a narrower dtype, as one scheduler does its timesteps.

The runtime then casts them. That is right only where the model would do the same: where its Python never asks
for the input's dtype, and each use begins with an explicit cast, or is one that every dtype answers alike.
A `uint8` image or a `bool` mask, to which a model may give another meaning, is thus never cast in silence.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from ...core.aliases import Raw
from ...ir.graph import SYMBOLIC, called, val
from ...ir.traits import only_copies

_T = torch.Tensor
_CASTS = (_T.float, _T.half, _T.bfloat16, _T.double, _T.long, _T.type_as)
_QUESTIONS = (_T.dtype.__get__, _T.is_floating_point, torch.is_floating_point)
_ALIKE = ("eq", "ne", "lt", "le", "gt", "ge", "_assert_tensor_metadata")


@dataclass
class DtypeUses:
    #: The nodes whose dtype the model's Python has seen, and those that cast to a dtype which it named.
    asked: set[fx.Node | None] = field(default_factory=set)
    casts: set[fx.Node | None] = field(default_factory=set)

    def note(
        self,
        func: object,
        args: Sequence[Raw],
        kwargs: Mapping[str, Raw],
        result: Raw,
        node_of: Callable[[Raw], Raw],
    ) -> None:
        """For a call in the model's own code."""
        named = [each for each in (*args[1:], *kwargs.values()) if isinstance(each, (torch.dtype, _T))]
        if func in _QUESTIONS or (func is _T.type and not named):
            self.asked.add(node_of(args[0]))
        elif func in _CASTS or (func in (_T.to, _T.type) and named):
            self.casts.add(node_of(result))

    def promotes(self, node: fx.Node) -> bool:
        return node not in self.asked and all(self._is_harmless(node, user) for user in node.users)

    def _is_harmless(self, node: fx.Node, user: fx.Node) -> bool:
        own = val(node).dtype
        if isinstance(val(user), (*SYMBOLIC, int)) and called(user).startswith("sym_"):
            return True
        if user in self.casts and user.args[0] is node and called(user) in ("to", "_to_copy", "type_as"):
            return not own.is_floating_point or torch.promote_types(own, val(user).dtype) is own
        if called(user) in _ALIKE or (called(user) == "embedding" and user.args[1] is node):
            return True
        if only_copies(user) and user.args[0] is node and isinstance(val(user), torch.Tensor):
            return self.promotes(user)
        return False
