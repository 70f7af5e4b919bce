"""The arguments that a `forward` which only delegates may hand on through its `**kwargs`.

These are guesses from the names in its code. A trace then shows which of them change nothing.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator

from torch import nn

from ...core.aliases import Raw
from ...ir.calling.convention import LITERALS

#: A `forward` with more parameters of its own than this does the work itself.
_FEW = 3
_DEPTH = 2


def handed_on(module: nn.Module, method: str = "forward", depth: int = _DEPTH) -> Iterator[dict[str, Raw]]:
    """For each method or child that `method` names, its parameters whose defaults are literals."""
    function = inspect.unwrap(getattr(module, method))
    code = getattr(function, "__code__", None)
    if not depth or code is None or not code.co_flags & inspect.CO_VARKEYWORDS or code.co_argcount > _FEW + 1:
        return
    children = dict(module.named_children())
    for name in code.co_names:
        owner, called = (children[name], "forward") if name in children else (module, name)
        if inspect.isfunction(own := inspect.getattr_static(type(owner), called, None)):
            parameters = inspect.signature(own).parameters.values()
            yield {p.name: p.default for p in parameters if isinstance(p.default, LITERALS)}
            yield from handed_on(owner, called, depth - 1)
