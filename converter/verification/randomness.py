"""Gives the reference, the simulator and a program's PyTorch pieces the same random numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch

from .. import simulator
from ..core.program import Program, TorchPiece
from ..ir.compat import private
from ..ir.graph import bind_schema, written_arguments
from ..ir.ops import generator
from ..ir.ops.own_draws import OwnDraws
from ..ir.ops.random import DEFINITIONS
from ..ir.traits import may_draw
from ..runtime.torch import fallback
from ..runtime.torch.loaded_program import LoadedProgram


@contextlib.contextmanager
def same_draws(program: Program) -> Iterator[None]:
    """Around one run of either. The caller's generators are left as they were."""
    ops = [
        op for step in program.main.steps if isinstance(step, TorchPiece) for op in fallback.operators(step)
    ]
    if program.main.takes_seed or has_random_fills(program) or any(map(may_draw, ops)):
        with shared_draws():
            yield
    else:
        with OwnDraws() if ops else contextlib.nullcontext():
            yield


@contextlib.contextmanager
def shared_draws() -> Iterator[None]:
    fills, seeds = simulator.DRAW.set(_by_position), generator.SHARING.set(True)
    try:
        with _Reseeding():
            yield
    finally:
        simulator.DRAW.reset(fills)
        generator.SHARING.reset(seeds)


def has_random_fills(program: Program) -> bool:
    """Whether an engine has TensorRT's own, as from a user's rule or an earlier release."""
    layers = (layer for engine in program.engines if engine.network for layer in engine.network.layers)
    found = any(layer.kind == "FILL" and layer["operation"] != "LINSPACE" for layer in layers)
    return (found and not program.main.takes_seed) or bool((program.metadata.report or {}).get("draws"))


class Comparable(LoadedProgram):
    """On a GPU, the draws of TensorRT's fills cannot be chosen. So a program with those is simulated."""

    def on_gpu(self) -> bool:
        return not has_random_fills(self.program) and super().on_gpu()


def _by_position(shape: Sequence[int], normal: bool = False) -> torch.Tensor:
    """What every stream of an engine draws from the shared seed."""
    return generator.draw(torch.tensor(generator.SHARED_SEED), torch.tensor(0), shape, normal)


class _Reseeding(OwnDraws):
    """Conversion drops unused draws, reorders the rest and changes layouts, so each draw starts afresh."""

    def draw(
        self, op: private.OpOverload, args: Sequence[torch.Tensor], kwargs: Mapping[str, object]
    ) -> object:
        self.reseed()
        if not may_draw(op):
            return super().draw(op, args, kwargs)
        if op in DEFINITIONS and kwargs.get("generator") is None:
            result = _defined(op, args, kwargs)
        else:
            result = super().draw(
                op, private.tree_map_only(torch.Tensor, torch.Tensor.contiguous, args), kwargs
            )
        return args[0].copy_(result) if written_arguments(op) == ("self",) else result


def _defined(
    op: private.OpOverload, args: Sequence[torch.Tensor], kwargs: Mapping[str, object]
) -> torch.Tensor:
    given = bind_schema(op, args, kwargs)
    positional = [given[spec.name] for spec in private.schema(op).arguments if not spec.kwarg_only]
    device = given.get("device") or next((x.device for x in args if isinstance(x, torch.Tensor)), "cpu")
    typed = {"dtype": kwargs["dtype"]} if "dtype" in kwargs else {}
    return DEFINITIONS[op](
        lambda shape, normal=False: _by_position(shape, normal).to(device), *positional, **typed
    )
