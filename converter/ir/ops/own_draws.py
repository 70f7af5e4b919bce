"""Random numbers for the runs that conversion makes, which leave PyTorch's global generator alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from ..compat import private
from ..graph import bind_schema
from ..traits import may_draw

_NEVER_UNSAID = ("aten", "prim", "prims", "profiler")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class OwnDraws(private.TorchDispatchMode):
    """Gives each random operator in this thread a generator of its own.

    Saving the global generator and putting it back would also take back what other threads drew meanwhile.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._generators: dict[torch.device, torch.Generator] = {}

    def reseed(self) -> None:
        self._generators.clear()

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
        # Other libraries' operators need not say that they are random.
        if not isinstance(op, private.OpOverload) or not (may_draw(op) or op.namespace not in _NEVER_UNSAID):
            return op(*args, **kwargs)
        return self.draw(op, args, kwargs)

    def draw(
        self, op: private.OpOverload, args: Sequence[torch.Tensor], kwargs: Mapping[str, object]
    ) -> object:
        given = bind_schema(op, args, kwargs)
        tensors = [leaf for leaf in private.tree_leaves(given) if isinstance(leaf, torch.Tensor)]
        device = torch.device(given.get("device") or (tensors[0].device if tensors else "cpu"))
        if "generator" in given:
            if device not in self._generators:
                self._generators[device] = torch.Generator(device).manual_seed(0)
            return op(**given | {"generator": given["generator"] or self._generators[device]})
        key = torch.DispatchKey.CUDA if device.type == "cuda" else torch.DispatchKey.CPU
        if not private.has_kernel_for_key(op.name(), key.name) or any(type(t) not in _PLAIN for t in tensors):
            return op(*args, **kwargs)
        within = OwnDraws()  # The kernel draws through other operators, which do take a generator.
        within._generators = self._generators
        with within:
            return op.redispatch(torch.DispatchKeySet(key), *args, **kwargs)

    def _around(self, body: Callable[..., object]) -> Callable[..., object]:
        def run(*operands: torch.Tensor) -> object:
            with type(self)():
                return body(*operands)

        return run
