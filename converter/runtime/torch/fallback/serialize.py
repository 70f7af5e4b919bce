"""An FX graph as a `TorchPiece`."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import safetensors.torch
import torch
from torch import fx

from ....core.aliases import Json
from ....core.errors import Unsupported
from ....core.program import TorchPiece
from ....core.text import dtype_name
from ....ir.compat import private
from ....ir.graph import attribute, op_name, origin
from ....ir.ops.call_module import CALL_MODULE, described, kept_call
from ....ir.ops.foreign import Foreign
from .allowlist import FUNCTIONS, NAMED, Operand


def encode(module: fx.GraphModule, inputs: Sequence[str], outputs: Sequence[str]) -> TorchPiece:
    """A graph with these names for its placeholders and results, as plain data."""
    constants: dict[str, torch.Tensor] = {}
    graph = _encode_graph(module.graph, constants)
    if calls := module.graph.find_nodes(op="call_function", target=CALL_MODULE):
        graph["modules"] = [kept_call(node.args[2]) for node in calls]  # no data, and never saved
        graph["functions"] = [
            described(call) for call in graph["modules"] if isinstance(call.module, Foreign)
        ]
    return TorchPiece(tuple(inputs), tuple(outputs), graph, safetensors.torch.save(constants))


def _encode_graph(graph: fx.Graph, constants: dict[str, torch.Tensor]) -> dict[str, Json]:
    inputs = graph.find_nodes(op="placeholder")
    calls = [node for node in graph.nodes if node.op == "call_function"]
    data: dict[fx.Node, Json] = {node: {"value": index} for index, node in enumerate([*inputs, *calls])}

    def plain(value: Operand) -> Json:
        if isinstance(value, fx.Node):
            if value not in data:
                data[value] = plain(attribute(value))
            return data[value]
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            name = str(len(constants))
            dense = value.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
            constants[name] = torch.view_as_real(dense) if dense.is_complex() else dense
            return {"complex_constant" if dense.is_complex() else "constant": name}
        if isinstance(value, fx.GraphModule):
            return {"graph": _encode_graph(value.graph, constants)}
        if isinstance(value, (list, tuple)):
            return [plain(item) for item in value]
        if isinstance(value, dict):
            return {"dict": {key: plain(item) for key, item in value.items()}}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, complex):
            return {"complex": repr(value)}
        if isinstance(value, torch.device):
            return {"device": None}
        if isinstance(value, NAMED):
            return {"torch": dtype_name(value)}
        if isinstance(value, private.OpOverload):
            return {"op": [str(value), _home(value)]}
        if callable(value) and getattr(value, "__name__", "") in FUNCTIONS:
            return {"function": value.__name__}
        raise Unsupported(f"a {type(value).__name__} cannot be saved")

    records = []
    for node in calls:
        kwargs = dict(node.kwargs)
        specs = private.schema(node.target).arguments if isinstance(node.target, private.OpOverload) else ()
        if any(spec.name == "device" and spec.kwarg_only for spec in specs):
            kwargs["device"] = torch.device("cpu")  # or a factory would use torch's default device
        try:
            call = [plain(node.target), plain(node.args), plain(kwargs)]
        except Unsupported as error:
            raise Unsupported(
                f"{op_name(node)} can neither be converted nor stay in PyTorch, as {error}. "
                f"Wrap it in a torch.library operator. It is called {origin(node)}"
            ) from None
        records.append({"call": call, "source": f"{op_name(node)} {origin(node)}"})
    return {"inputs": len(inputs), "calls": records, "outputs": plain(graph.output_node().args[0])}


def _home(op: private.OpOverload) -> str:
    """The module whose import registers an operator, where that is known."""
    defined = private.custom_ops.get(private.schema(op).name)
    if defined is not None:
        return private.module_of_custom_op(defined)
    return op.namespace if op.namespace in sys.modules else ""
