"""Keeps only the results that `outputs=` names."""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
from collections.abc import Sequence

from ..core.errors import InputError
from ..core.ports import Role
from ..ir.calling.structure import Tree, leaves
from ..ir.graph import copy_module, finish
from .result import Capture


def keep_outputs(captured: Capture, wanted: Sequence[str]) -> Capture:
    """The others are None in the result, or are left out where it is a dict."""
    calling = captured.inputs.calling
    # What the model assigns into its arguments comes second, and stays.
    returned, *assigned = (
        [item for _, item in calling.result["items"]] if calling.assigns else [calling.result]
    )
    names = list(dict.fromkeys(leaves(returned)))
    chosen = {name for entry in wanted for name in _matching(entry, names)}
    tree = _only(returned, chosen)
    if assigned:
        tree = calling.result | {"items": [[0, tree], [1, assigned[0]]]}
    module, kept = copy_module(captured.graph), set(leaves(tree))
    output = module.graph.output_node()
    ends = dict(zip(captured.signature.outputs, output.args[0]))
    ends = {port: node for port, node in ends.items() if port.role is not Role.RESULT or port.name in kept}
    output.args = (tuple(ends.values()),)
    return dataclasses.replace(
        captured,
        graph=(module := finish(module)),
        traced=module,
        signature=dataclasses.replace(captured.signature, outputs=tuple(ends)),
        inputs=dataclasses.replace(captured.inputs, calling=dataclasses.replace(calling, result=tree)),
    )


def _matching(entry: str, names: list[str]) -> list[str]:
    """An output's own name, else a pattern, else the name of a container that holds outputs."""
    if entry in names:
        return [entry]
    if found := fnmatch.filter(names, entry) or [name for name in names if name.startswith(f"{entry}_")]:
        return found
    close = difflib.get_close_matches(entry, names, n=1)
    raise InputError(
        f"outputs= names {entry!r}, which the model does not return. "
        + (f"Did you mean {close[0]!r}? " if close else "")
        + f"Its outputs are: {', '.join(names[:20])}{', ...' if names[20:] else '.'}"
    )


def _only(tree: Tree, chosen: set[str]) -> Tree:
    if (held := set(leaves(tree))) and held.isdisjoint(chosen):
        return {"kind": "value", "value": None, "dropped": True}
    if "items" not in tree:
        return tree
    items = [[key, _only(item, chosen)] for key, item in tree["items"]]
    if tree["kind"] != "dict":
        return tree | {"items": items}
    unread = [key for key, item in items if "dropped" in item]
    return tree | {"items": [pair for pair in items if pair[0] not in unread], "unread": unread}
