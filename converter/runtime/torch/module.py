"""The converted model as an `nn.Module`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import os
import types
from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from ...core import pickles
from ...core.aliases import Json, Raw
from ...core.program import Engine, Method, Program
from ...core.report import Report
from ...core.spec import UNSET
from ..serialization import store
from . import attributes, cuda_torch, outline
from .forward import Forward, Stream
from .guarded import BuiltIn, WatchedTable
from .layers import Layers
from .loaded_program import LoadedProgram

#: The attributes that a pickle holds in another way, or that are made again.
_DERIVED = ("_loaded", "_host", "_layers", "forward", "_compiled_call_impl")
#: A model's class may have its own version of these, which would work on its weights or call them again.
_AS_IN_ANY_MODULE = ("__call__", "to", "cuda", "cpu", "half", "float", "train", "eval")
#: Predictors call these on a model, to merge layers as an engine has done already.
_DONE_ALREADY = ("fuse", "fuse_qkv_projections")


class TRTModule(nn.Module):
    """Runs a converted model on the current CUDA stream. Made by `to_trt` and `load`.

    It is an instance of the model's own class too, where that is to be had.
    """

    _simulated = False
    #: Where it was moved to.
    _gpu: torch.device | None = None
    _layers: Layers | None = None

    def __init__(self, loaded: LoadedProgram) -> None:
        super().__init__()
        self._loaded = loaded
        self.report = Report.from_dict(loaded.program.metadata.report)
        self._state = Stream()
        #: The model's attributes that have been asked for, unless it has the model's class.
        self._attributes: dict[str, Raw] = {}
        self.eval()
        if tree := loaded.program.metadata.outline:
            self._take_on(tree)
        self._connect()

    def _take_on(self, tree: Json) -> None:
        """The model's layers, and then its attributes and its class."""
        self._layers, metadata = Layers(self, self._loaded), self._loaded.program.metadata
        self._layers.watch.device = functools.partial(_device_of, self._loaded.method)
        if self._loaded.program.constants.other_weights:
            self.to(self.device)
        if both := _also(cast(Raw, type(self)), cast(Raw, outline.class_of(tree))):
            names = [n for n in metadata.attributes if n not in vars(self) and not hasattr(type(self), n)]
            self.__dict__.update({name: attributes.build(metadata.attributes[name]) for name in names})
            self.__class__ = both

    def _connect(self) -> None:
        self.__dict__["forward"] = Forward(self._loaded, self._state, self._simulated, self._layers)

    def _present_program(self) -> Program:
        """With its layers as they are now."""
        if self._layers is None:
            return self._loaded.program
        self._layers.update(self._loaded)
        program = self._loaded.program
        tree, weights = outline.describe(self, (), ())
        constants = dataclasses.replace(program.constants, other_weights=weights)
        tree["class"] = program.metadata.outline["class"]
        return dataclasses.replace(program, constants=constants).with_metadata(outline=tree)

    def __reduce__(self) -> tuple[object, ...]:
        others = {name: value for name, value in vars(self).items() if name not in _DERIVED}
        metadata = self._loaded.program.metadata
        if self.report == Report.from_dict(metadata.report):
            del others["report"]
        if self._layers is not None:
            self._loaded.program = self._present_program()
            now = attributes.describe(self, others.keys() - metadata.attributes.keys())[0]
            same = [name for name, tree in now.items() if tree == metadata.attributes.get(name)]
            others = {n: v for n, v in others.items() if n not in (*outline.TABLES, *same)}
        is_ours = type(self).__module__.startswith(f"{__package__}.") or outline.STANDS_FOR in vars(
            type(self)
        )
        return *pickles.reduce(
            "module", loaded=self._loaded, subclass=None if is_ours else type(self)
        ), others

    def __setstate__(self, state: dict[str, Raw]) -> None:
        nn.Module.__setstate__(self, state)
        self._connect()

    def __copy__(self) -> TRTModule:
        other = object.__new__(type(self))
        other.__setstate__(dict(vars(self)))
        return other

    __deepcopy__ = None  # The model's class may have one.

    def __getattr__(self, name: str) -> Raw:
        """The plain attributes of the model that it stands in for."""
        if not name.startswith("_") and not any(name in vars(self)[table] for table in outline.TABLES):
            if name not in self._attributes and (tree := self._loaded.program.metadata.attributes.get(name)):
                self._attributes[name] = attributes.build(tree)
            if self._attributes.get(name, UNSET) is not UNSET:
                return self._attributes[name]
        return super().__getattr__(name)

    def __delattr__(self, name: str) -> None:
        """One of the model's attributes must not come back from its saved form."""
        if name in self._loaded.program.metadata.attributes:
            self._attributes[name] = UNSET
            self.__dict__.pop(name, None)
        else:
            super().__delattr__(name)

    @property
    def device(self) -> torch.device:
        """Where its inputs must be. With no GPU that is the CPU, for `simulated`."""
        return torch.device("cpu") if self._simulated else _device_of(self._loaded.method, self._gpu)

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
        return nn.Module._apply(self, lambda t: t if isinstance(t, BuiltIn) else fn(t), recurse)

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
        own = {
            k: v
            for k, v in vars(self).items()
            if isinstance(v, (dict, set)) and not isinstance(v, WatchedTable)
        }
        other.__dict__.update({name: copy.copy(table) for name, table in own.items()})
        other._state = self._state.fork()
        other._connect()
        return other

    def load_weights(self, state_dict: Mapping[str, Tensor]) -> None:
        """Give new values to some or all of the `swappable=` weights, here and in forks. Nothing is built.

        Other entries of the model's state dict may be among them, as long as they have not changed.
        """
        self._loaded.load_weights(state_dict)
        if self._layers:
            self._layers.show(state_dict, self._loaded)

    @property
    def engines(self) -> tuple[Engine, ...]:
        """Each has its serialized `plan`, and its `inputs` and `outputs`."""
        return self._loaded.program.numbered_engines

    def simulate(self, /, *args: Raw, **kwargs: Raw) -> Raw:
        """Compute the same network on the CPU."""
        return Forward(self._loaded, self._state, True, self._layers)(*args, **kwargs)

    def save(self, folder: str | os.PathLike[str], *, simulation: bool = False) -> None:
        """Write `model.plan` and `model.json`. With `simulation`, `simulate` also works after `load`.

        A portable model always has its network written, and some of the inputs that it was verified on.
        """
        store.save_converted(self._present_program(), folder, simulation)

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

    def __repr__(self) -> str:
        return f"TRTModule({self.extra_repr()})"

    def extra_repr(self) -> str:
        return ", ".join(f"{b.name}: {b.dtype}{list(b.shape)}" for b in self._loaded.method.arguments)


def _device_of(method: Method, moved_to: torch.device | None = None) -> torch.device:
    if method.on_host or not cuda_torch.cuda.is_available():
        return torch.device("cpu")
    return moved_to or cuda_torch.device_of({})


@functools.cache
def _also(ours: Raw, kind: Raw) -> type[TRTModule] | None:
    """A subclass of both under the model's name, by which libraries look it up, if the class allows."""
    if kind in (None, nn.Module) or issubclass(kind, TRTModule) or vars(kind).get("__slots__"):
        return None
    members: dict[str, Raw] = {name: getattr(nn.Module, name) for name in _AS_IN_ANY_MODULE}
    members |= {name: lambda self, *args, **kwargs: self for name in _DONE_ALREADY if hasattr(kind, name)}
    members |= {"__module__": kind.__module__, outline.STANDS_FOR: kind}
    try:
        return types.new_class(kind.__name__, (ours, kind), exec_body=lambda body: body.update(members))
    except Exception:  # from its metaclass or `__init_subclass__`, as in a registry that has the name already
        return None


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
