"""`torch.vmap`, `jacrev` and the other transforms of `torch.func`.

The tracer records operators as the model calls them, which within a transform is on single samples, or
before they are differentiated. So for the length of a transform it is moved below PyTorch's dispatcher.
There it sees the plain operators that the transform makes of them: `vmap(torch.dot)` arrives as a batched
product.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from torch.fx.experimental.proxy_tensor import PreDispatchTorchFunctionMode, ProxyTorchDispatchMode
from torch.overrides import TorchFunctionMode

from ...core.aliases import Raw
from ...ir.compat import private


def traced_below(watcher: TorchFunctionMode, begin: Callable[..., Raw], /, *args: Raw, **kwargs: Raw) -> Raw:
    """The `watcher` takes the whole transform for one call of PyTorch."""
    if watcher not in private.function_modes():  # it is within another
        return begin(*args, **kwargs)
    with _without(watcher):
        return watcher.__torch_function__(_transform, (), (functools.partial(begin, *args, **kwargs),))


def _transform(run: Callable[[], Raw]) -> Raw:
    above = private.pop_pre_dispatch_mode()
    try:
        with (
            ProxyTorchDispatchMode(above.tracer, above.tracing_mode, _allow_fake_constant=True),
            private.enable_python_dispatcher(),
        ):
            return run()
    finally:
        private.push_pre_dispatch_mode(above)


@contextlib.contextmanager
def _without(watcher: TorchFunctionMode) -> Iterator[None]:
    """The tracer's function modes would record the transform's own bookkeeping. The model's modes stay."""
    tracers = (PreDispatchTorchFunctionMode, private.NonStrictHandler)
    modes = private.function_modes()
    _set_modes([mode for mode in modes if mode is not watcher and not isinstance(mode, tracers)])
    try:
        yield
    finally:
        _set_modes(modes)


def _set_modes(modes: list[TorchFunctionMode]) -> None:
    for _ in private.function_modes():
        private.pop_function_mode()
    for mode in modes:
        private.push_function_mode(mode)
