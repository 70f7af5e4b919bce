"""A model as a graph, with all that later stages need to know about it. Each pass gives a new one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx, nn

from ..ir.guards import Guards
from ..ir.ops.call_module import KeptCall
from ..ir.signature import Signature
from .inputs.spec import Inputs


@dataclass(frozen=True)
class Capture:
    graph: fx.GraphModule
    signature: Signature
    #: The graph before any pass. It shares its tensors with the user's model.
    traced: fx.GraphModule
    #: The user's model in eval mode on the CPU, as the reference.
    model: nn.Module
    inputs: Inputs
    guards: Guards
    #: The weights whose values Python read during the trace.
    weights_read: frozenset[str] = frozenset()
    #: The attributes that its calls write to.
    changing: frozenset[str] = frozenset()
    #: What tuning arrived at, as `module_precision` takes it.
    pins: Mapping[str, str] = field(default_factory=dict)
    #: Calibration data that no scale was chosen on. The distance from the model is measured on it.
    held_out: Sequence[Sequence[torch.Tensor]] = ()
    #: The calls of modules that were not traced. The graph has only their keys.
    kept: tuple[KeptCall, ...] = ()
