"""What users' pickles name: one function that never moves, and the modules that earlier releases named."""

from __future__ import annotations

import functools
import importlib.abc
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from .aliases import Raw
from .errors import FormatError

#: For each kind of thing in a pickle, what makes it from its data. Kinds and their keywords never change.
_MAKERS = {
    "program": "converter.runtime.torch.opening:unpickled_program",
    "module": "converter.runtime.torch.opening:new_module",
    "forward": "converter.runtime.torch.forward:Forward",
    "state": "converter.runtime.torch.forward:restored_stream",
    "method": "converter.runtime.torch.module:TRTMethod",
    "kept call": "converter.ir.ops.call_module:restored",
}


def reduce(kind: str, **data: Raw) -> tuple[Callable[..., Raw], tuple[str, dict[str, Raw]]]:
    """For `__reduce__`, so that a pickle names nothing of ours but `restore`."""
    return restore, (kind, data)


def restore(kind: str, data: Mapping[str, Raw]) -> Raw:
    """Pickles name this function and its module, so neither may ever move."""
    if kind not in _MAKERS:
        raise FormatError("This pickle is from a newer release. Upgrade: pip install --upgrade trt-converter")
    return pkgutil.resolve_name(_MAKERS[kind])(**data)


_OLD_RUNTIME = "converter.runtime.torch.old_pickles"
#: Each module that pickles of an earlier release name, and the one that has those names now.
_MOVED = {
    # Format 1
    "converter.benchmarking": "converter.api.benchmarking",
    "converter.building.budget": "converter.backend.budget",
    "converter.errors": "converter.core.errors",
    "converter.graph": "converter.ir.graph",
    "converter.inputs.calling": _OLD_RUNTIME,
    "converter.module": _OLD_RUNTIME,
    "converter.module.execution": _OLD_RUNTIME,
    "converter.module.torch_piece.running": _OLD_RUNTIME,
    "converter.program": "converter.core.program",
    "converter.report": "converter.core.report",
    "converter.saved.cache": "converter.runtime.serialization.engine_cache",
    "converter.sizes": "converter.core.sizes",
    "converter.spec": "converter.core.spec",
    "converter.support": "converter.backend.support",
    "converter.tools": "converter.api.tools.editing",
    "converter.tools.tracing": "converter.api.tools.tracing",
    # Format 2
    "converter.capture.failures": "converter.capture.diagnostics.explain",
    "converter.ir.kept": "converter.ir.ops.call_module",
    "converter.passes.replace": "converter.api.tools.replace",
    "converter.runtime.cuda_torch": _OLD_RUNTIME,
    "converter.runtime.host.with_torch": _OLD_RUNTIME,
    "converter.runtime.module.calls": _OLD_RUNTIME,
    "converter.runtime.module.execution": _OLD_RUNTIME,
    "converter.runtime.module.language_model": _OLD_RUNTIME,
    "converter.runtime.module.torch_piece.running": _OLD_RUNTIME,
    "converter.runtime.module.trt_module": _OLD_RUNTIME,
    "converter.runtime.module.weights": _OLD_RUNTIME,
    "converter.runtime.saved.cache": "converter.runtime.serialization.engine_cache",
    "converter.runtime.state": _OLD_RUNTIME,
    "converter.simulator.network": "converter.network",
}
#: What an old module had that is elsewhere now, or has another name.
_RENAMED = {"converter.ir.kept:_restored": "converter.ir.ops.call_module:restored"}


class _OldModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives an old module as an empty one that looks each name up in the new, and imports that only then."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _MOVED or (name in _packages_above() and not _exists(name, path)):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        def forward(name: str) -> object:
            if name.startswith("__") or module.__name__ not in _MOVED:  # tools ask all of `sys.modules`
                raise AttributeError(name)
            old = f"{module.__name__}:{name}"
            return pkgutil.resolve_name(_RENAMED.get(old, f"{_MOVED[module.__name__]}:{name}"))

        vars(module)["__getattr__"] = forward


@functools.cache
def _packages_above() -> frozenset[str]:
    return frozenset(name.rsplit(".", depth)[0] for name in _MOVED for depth in range(1, name.count(".")))


def _exists(name: str, path: Sequence[str] | None) -> bool:
    spec = PathFinder.find_spec(name, path)
    return spec is not None and spec.origin is not None


def install() -> None:
    # First, so that a folder of stale bytecode at an old path is not taken for the module.
    sys.meta_path.insert(0, _OldModules())
