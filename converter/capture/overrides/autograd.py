"""`torch.autograd.grad` inside `forward`.

Autograd works below the operators that the tracer records, so its backward pass cannot be traced with them.
The call is recorded as one node, and the operators between its inputs and outputs are differentiated later.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import Argument

from ...core.errors import CaptureError
from ...ir import meta
from ...ir.graph import Operator, called, fake_mode, origin, val
from ...ir.transforms.subgraph import splice, trace_function

aten = torch.ops.aten

_library = torch.library.Library("trt_converter_capture", "FRAGMENT")
_library.define(
    "grad(Tensor[] outputs, Tensor[] inputs, Tensor[] seeds, bool create_graph, bool zeros) -> Tensor[]"
)
GRAD = torch.ops.trt_converter_capture.grad.default
torch.library.register_fake(
    GRAD, lambda _, inputs, *rest: [torch.empty_like(x) for x in inputs], lib=_library
)
_library.impl("grad", torch.library.fallthrough_kernel, "Autograd")


def requires_grad(x: torch.Tensor, requires_grad: bool = True) -> Any:
    """A model that asks for gradients may count on their being on, as they are unless its caller says no."""
    if requires_grad and not isinstance(x, torch.nn.Parameter):
        torch.set_grad_enabled(True)
    return NotImplemented


def grad(
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    grad_outputs: Any = None,
    create_graph: bool = False,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    **rest: Any,
) -> tuple[torch.Tensor, ...]:
    if is_grads_batched:
        raise NotImplementedError("is_grads_batched does not convert. Take one gradient at a time.")
    pending, seen = [y.grad_fn for y in outputs], set()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            if isinstance(step, torch.autograd.function.BackwardCFunction):
                raise NotImplementedError(
                    f"The gradient passes through {step.name()}, which is not PyTorch's own."
                )
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    given = grad_outputs if isinstance(grad_outputs, Sequence) else [grad_outputs] * len(outputs)
    seeds = [torch.ones_like(y) if seed is None else seed for y, seed in zip(outputs, given)]
    return tuple(GRAD(outputs, inputs, seeds, create_graph, materialize_grads))


def expand_gradients(graph: fx.Graph) -> None:
    """Replace each `GRAD` node of a functional graph by the operators of its backward pass."""
    for call in graph.find_nodes(op="call_function", target=GRAD):
        operands, gradients = _differentiated(call)
        part = trace_function(gradients, val(operands), fake_mode(graph), whole_ops=False)
        for node in part.nodes:
            meta.reset(node, origin(call), val(node))
            meta.RECORDED.set(node, call.args[3])
        with graph.inserting_before(call):
            results = splice(graph, part, operands)
        for user in list(call.users):
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(call)


def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *rest: Argument,
    **named: Argument,
) -> torch.Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(q.dtype)
    return aten._scaled_dot_product_attention_math.default(q, k, v, attn_mask, *rest, **named)[0]


#: In place of operators that have no derivative, or only a fused one.
_DIFFERENTIABLE: dict[Operator, Callable[..., torch.Tensor]] = {
    aten.copy.default: lambda x, source, non_blocking=False: source.to(x.dtype).expand(x.shape),
    aten.scaled_dot_product_attention.default: _attention,
}


def _differentiated(call: fx.Node) -> tuple[list[fx.Node], Callable[..., list[torch.Tensor]]]:
    """For a `GRAD` node: some nodes, and a function of their values that gives its results."""
    outputs, inputs, seeds, _, zeros = call.args
    wanted, steps = set[fx.Node](), list[fx.Node]()
    for node in reversed(call.graph.nodes):
        if node in outputs or wanted.intersection(node.users):
            wanted.add(node)
    dependent = set(inputs)
    for node in call.graph.nodes:
        follows = node in wanted and meta.RECORDED.get(node) and called(node) != "detach"
        if follows and dependent.intersection(node.all_input_nodes):
            dependent.add(node)
            steps.append(node)
    read = [*inputs, *outputs, *seeds, *(source for node in steps for source in node.all_input_nodes)]
    operands = [node for node in dict.fromkeys(read) if node not in steps or node in seeds]

    def gradients(*given: Argument) -> list[torch.Tensor]:
        values = dict(zip(operands, given))
        directions = [values[seed] for seed in seeds]
        with torch.enable_grad():
            values |= {x: values[x].detach().requires_grad_() for x in inputs if x in values}
            for node in steps:
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = _DIFFERENTIABLE.get(node.target, node.target)(*args, **kwargs)
                if node in inputs and not values[node].requires_grad:
                    values[node] = values[node].detach().requires_grad_()
            live = [(values[y], seed) for y, seed in zip(outputs, directions) if values[y].requires_grad]
            found = (
                torch.autograd.grad(
                    [y for y, _ in live],
                    [values[x] for x in inputs],
                    [seed for _, seed in live],
                    allow_unused=True,
                )
                if live
                else [None] * len(inputs)
            )
        if not zeros and any(slope is None for slope in found):
            raise CaptureError(
                f"A gradient is asked for by a tensor that the outputs do not depend on, {origin(call)}\n"
                "Leave that tensor out, or pass materialize_grads=True."
            )
        return [torch.zeros_like(values[x]) if slope is None else slope for x, slope in zip(inputs, found)]

    return operands, gradients
