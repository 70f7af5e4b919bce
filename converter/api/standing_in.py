"""Makes the converted module, with the model's class, attributes and layers."""

from __future__ import annotations

import dataclasses

import torch
from torch import nn

from ..capture import Adapter, Capture, private_copy
from ..core.aliases import Raw
from ..core.program import Program
from ..ir.analysis.alias import storage
from ..ir.compat import private
from ..ir.graph import attribute, is_constant
from ..passes.swappable import named_weights
from ..runtime.torch import attributes, lora, outline
from ..runtime.torch.guarded import BuiltIn, Swappable
from ..runtime.torch.opening import stand_in


def held_weights(captured: Capture) -> tuple[str, ...]:
    """Those that the graph reads, and all in a layer whose cache it reads or that stays in PyTorch."""
    stored = {storage(attribute(node)) for node in captured.traced.graph.nodes if is_constant(node)}
    whole = [f"{call.path}.".lstrip(".") for call in captured.kept]
    for path, module in captured.model.named_modules():
        tensors = [x for x in private.tree_leaves(_own(module)) if isinstance(x, torch.Tensor)]
        whole += [f"{path}.".lstrip(".")] * any(storage(tensor) in stored for tensor in tensors)
    return tuple(
        name
        for name, weight in named_weights(captured.model).items()
        if storage(weight) in stored or name in captured.weights_read or name.startswith(tuple(whole))
    )


def _own(module: nn.Module) -> list[Raw]:
    return [value for name, value in vars(module).items() if name not in outline.TABLES]


def in_place_of(model: Raw, program: Program) -> Raw:
    """What `to_trt` returns."""
    if not isinstance(model, nn.Module):
        return stand_in(program)
    owner, changing = model.owner if isinstance(model, Adapter) else model, program.metadata.changing
    own = attributes.of_class(owner) | attributes.describe(owner, changing)[0]
    program = program.with_metadata(attributes=own, bound_method=owner is not model)
    if owner is not model or isinstance(model, torch.jit.ScriptModule):
        return stand_in(program)
    swappable = {name for method in program.methods.values() for name in method.swappable}
    held = {*named_weights(model)} if program.metadata.generation else {*program.metadata.held, *swappable}
    tree, others = outline.describe(model, held, changing)
    program = dataclasses.replace(
        program, constants=dataclasses.replace(program.constants, other_weights=others)
    )
    made = stand_in(program.with_metadata(outline=tree, adapters=lora.as_converted(model)))
    _copy_what_is_no_data(made, model)
    return made


def _copy_what_is_no_data(made: nn.Module, model: nn.Module) -> None:
    """An unused child that has a hook or a lambda cannot be saved whole, but a copy serves until then."""
    if isinstance(model, torch.jit.ScriptModule):  # whose children cannot be taken out
        return
    for name, child in list(made.named_children()):
        weights = list(named_weights(child).values())
        if any(isinstance(weight, (BuiltIn, Swappable)) for weight in weights):
            _copy_what_is_no_data(child, model.get_submodule(name))
        elif weights and any(map(outline.is_partial, child.modules())):
            copy = private_copy(
                model.get_submodule(name), separate=True, own_containers=True, device=weights[0].device
            )
            made.add_module(name, copy)
