"""Finds the inputs that a caller may also give in a narrower dtype, as one scheduler does its timesteps.

The runtime then casts them. That is right only where the model would do the same: where its Python never asks
for the input's dtype, and each use begins with an explicit cast, or is one that every dtype answers alike.
A `uint8` image or a `bool` mask, to which a model may give another meaning, is thus never cast in silence.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import fx

from ...core.aliases import Raw
from ...ir import meta
from ...ir.graph import SYMBOLIC, called, val
from ...ir.traits import only_copies

_T = torch.Tensor
_CASTS = (_T.float, _T.half, _T.bfloat16, _T.double, _T.long, _T.type_as)
_QUESTIONS = (_T.dtype.__get__, _T.is_floating_point, torch.is_floating_point)
_ALIKE = ("eq", "ne", "lt", "le", "gt", "ge", "_assert_tensor_metadata")


def note_use(
    func: object, args: Sequence[Raw], kwargs: Mapping[str, Raw], result: Raw, node_of: Callable[[Raw], Raw]
) -> None:
    """For a call in the model's own code. It is noted on the nodes, as merging arms copies those."""
    named = [each for each in (*args[1:], *kwargs.values()) if isinstance(each, (torch.dtype, _T))]
    if func in _QUESTIONS or (func is _T.type and not named):
        key, node = meta.DTYPE_ASKED, node_of(args[0])
    elif func in _CASTS or (func in (_T.to, _T.type) and named):
        key, node = meta.NAMED_CAST, node_of(result)
    else:
        return
    if node is not None:
        key.set(node, True)


def promotes(node: fx.Node) -> bool:
    return not meta.DTYPE_ASKED.on(node) and all(_is_harmless(node, user) for user in node.users)


def _is_harmless(node: fx.Node, user: fx.Node) -> bool:
    own = val(node).dtype
    if isinstance(val(user), (*SYMBOLIC, int)) and called(user).startswith("sym_"):
        return True
    if meta.NAMED_CAST.on(user) and user.args[0] is node and called(user) in ("to", "_to_copy", "type_as"):
        return not own.is_floating_point or torch.promote_types(own, val(user).dtype) is own
    if called(user) in _ALIKE or (called(user) == "embedding" and user.args[1] is node):
        return True
    return (
        only_copies(user) and user.args[0] is node and isinstance(val(user), torch.Tensor) and promotes(user)
    )
