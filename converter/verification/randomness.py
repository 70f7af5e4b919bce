"""Gives the reference, the simulator and a program's PyTorch pieces the same random numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from .. import simulator
from ..core.program import Program, TorchPiece
from ..ir.compat import private
from ..ir.graph import bind_schema, written_arguments
from ..ir.ops import generator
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
        with _seeded() if ops else contextlib.nullcontext():
            yield


@contextlib.contextmanager
def shared_draws() -> Iterator[None]:
    fills, seeds = simulator.DRAW.set(_by_position), generator.SHARING.set(True)
    try:
        with _seeded(), _Reseeding():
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


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """For other libraries' operators, which need not say that they are random."""
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        _seed()
        yield


def _by_position(shape: Sequence[int], normal: bool = False) -> torch.Tensor:
    """What every stream of an engine draws from the shared seed."""
    return generator.draw(torch.tensor(generator.SHARED_SEED), torch.tensor(0), shape, normal)


def _seed() -> None:
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(0)


class _Reseeding(private.TorchDispatchMode):
    """Conversion drops unused draws, reorders the rest and changes layouts, so each draw starts afresh."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self,
        op: private.OpOverload,
        types: Sequence[type],
        args: Sequence[torch.Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if isinstance(op, private.HigherOrderOperator):  # which runs its bodies outside of this mode
            return op(*(self._around(arg) if callable(arg) else arg for arg in args), **kwargs)
        if not isinstance(op, private.OpOverload) or not (may_draw(op) or op.namespace != "aten"):
            return op(*args, **kwargs)
        _seed()
        if not may_draw(op):
            return op(*args, **kwargs)
        if op in DEFINITIONS and kwargs.get("generator") is None:
            result = _defined(op, args, kwargs)
        else:
            result = op(*private.tree_map_only(torch.Tensor, torch.Tensor.contiguous, args), **kwargs)
        return args[0].copy_(result) if written_arguments(op) == ("self",) else result

    def _around(self, body: Callable[..., object]) -> Callable[..., object]:
        def run(*operands: torch.Tensor) -> object:
            with _Reseeding():
                return body(*operands)

        return run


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
