"""The converted model as an `nn.Module`."""

from __future__ import annotations

import copy
import functools
import inspect
import os
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ...core import pickles
from ...core.aliases import Raw
from ...core.program import Engine
from ...core.report import Report
from ..serialization import store
from . import attributes, cuda_torch
from .forward import Forward, Stream
from .loaded_program import LoadedProgram

#: The attributes that a pickle holds in another way, or that are made again.
_DERIVED = ("_loaded", "_host", "forward", "_compiled_call_impl")


class TRTModule(nn.Module):
    """Runs a converted model on the current CUDA stream. Made by `to_trt` and `load`."""

    _simulated = False
    #: Where it was moved to.
    _gpu: torch.device | None = None

    def __init__(self, loaded: LoadedProgram) -> None:
        super().__init__()
        self._loaded = loaded
        self.report = Report.from_dict(loaded.program.metadata.report)
        self._state = Stream()
        #: The model's attributes that have been asked for, and the outline of its layers.
        self._attributes: dict[str, Raw] = {}
        self._connect()
        self.eval()

    def _connect(self) -> None:
        self.forward: Callable[..., Raw] = Forward(self._loaded, self._state, self._simulated)

    def __reduce__(self) -> tuple[object, ...]:
        others = {name: value for name, value in vars(self).items() if name not in _DERIVED}
        if self.report == Report.from_dict(self._loaded.program.metadata.report):
            del others["report"]
        subclass = None if type(self).__module__.startswith(f"{__package__}.") else type(self)
        return *pickles.reduce("module", loaded=self._loaded, subclass=subclass), others

    def __setstate__(self, state: dict[str, Raw]) -> None:
        super().__setstate__(state)
        self._connect()

    def __copy__(self) -> TRTModule:
        other = object.__new__(type(self))
        other.__setstate__(dict(vars(self)))
        return other

    def __getattr__(self, name: str) -> Raw:
        """The plain attributes of the model that it stands in for."""
        if not name.startswith("_") and name not in dict(self.named_children()):
            if name not in self._attributes and (tree := self._loaded.program.metadata.attributes.get(name)):
                self._attributes[name] = attributes.build(tree)
            if name in self._attributes:
                return self._attributes[name]
        return super().__getattr__(name)

    @property
    def device(self) -> torch.device:
        """Where its inputs must be. With no GPU that is the CPU, for `simulated`."""
        if self._simulated or self._loaded.method.on_host or not cuda_torch.cuda.is_available():
            return torch.device("cpu")
        return self._gpu or cuda_torch.device_of({})

    @property
    def dtype(self) -> torch.dtype:
        """That of its float inputs and outputs. `to` cannot change it."""
        ends = (*self._loaded.method.arguments, *self._loaded.method.results)
        dtypes = (getattr(torch, end.dtype) for end in ends)
        return next((dtype for dtype in dtypes if dtype.is_floating_point), torch.float32)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> TRTModule:
        """Behind `to` and `cuda`. An engine is loaded on whichever GPU has its inputs."""
        if torch.cuda.is_available() and (device := fn(torch.empty(0)).device).type == "cuda":
            self._gpu = device
        return super()._apply(fn, recurse)

    def simulated(self) -> TRTModule:
        """A fork whose calls run in the simulator, so that a whole pipeline can be tried with no GPU."""
        other = self.fork()
        other._simulated = True
        other._connect()
        return other

    def reset(self) -> None:
        """Go back to the state that the model had when it was converted."""
        self._state.reset()

    def fork(self) -> TRTModule:
        """The same engines with a copy of the state, for another stream."""
        other = copy.copy(self)
        other.__dict__.update({k: copy.copy(v) for k, v in vars(self).items() if isinstance(v, (dict, set))})
        other._state = self._state.fork()
        other._connect()
        return other

    def load_weights(self, state_dict: Mapping[str, Tensor]) -> None:
        """Give new values to some or all of the `swappable=` weights, here and in forks. Nothing is built.

        Other entries of the model's state dict may be among them, as long as they have not changed.
        """
        self._loaded.load_weights(state_dict)

    @property
    def engines(self) -> tuple[Engine, ...]:
        """Each has its serialized `plan`, and its `inputs` and `outputs`."""
        return self._loaded.program.numbered_engines

    def simulate(self, /, *args: Raw, **kwargs: Raw) -> Raw:
        """Compute the same network on the CPU."""
        return Forward(self._loaded, self._state, simulated=True)(*args, **kwargs)

    def save(self, folder: str | os.PathLike[str], *, simulation: bool = False) -> None:
        """Write `model.plan` and `model.json`. With `simulation`, `simulate` also works after `load`.

        A portable model always has its network written, and some of the inputs that it was verified on.
        """
        store.save_converted(self._loaded.program, folder, simulation)

    def configure(self, *, cuda_graphs: bool | None = None, max_contexts: int | None = None) -> TRTModule:
        """Change options that `load` takes (docs/runtime.md), keep the others, and return this module."""
        given = {"cuda_graphs": cuda_graphs, "max_contexts": max_contexts}
        before = self._loaded
        options = before.options | {name: value for name, value in given.items() if value is not None}
        self._loaded = LoadedProgram(before.program, **options)
        self._connect()
        before.close()
        return self

    def close(self) -> None:
        """Free the GPU's memory. A later call loads the engine again."""
        self._loaded.close()

    def extra_repr(self) -> str:
        return ", ".join(f"{b.name}: {b.dtype}{list(b.shape)}" for b in self._loaded.method.arguments)


class TRTMethod:
    """A converted method. It is no module: `vae.decode = module` would leave the class's method in force."""

    def __init__(self, module: TRTModule) -> None:
        self.module = module

    def __call__(self, /, *args: Raw, **kwargs: Raw) -> Raw:
        return self.module(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return pickles.reduce("method", module=self.module)

    def __getattr__(self, name: str) -> Raw:
        if name == "module" or name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.module, name)
        if not inspect.ismethod(found):
            return found

        @functools.wraps(found)
        def method(*args: Raw, **kwargs: Raw) -> Raw:
            result = found(*args, **kwargs)
            return TRTMethod(result) if isinstance(result, TRTModule) else result

        return method

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.module.forward)
