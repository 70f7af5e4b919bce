"""A converted model as plain data.

A program has methods. Most have one, `forward`; a model for generation has a decoder, and may have an
encoder. A method has ports, which are the tensors that it takes and gives, and steps, which compute them. A
step is an engine, or a piece of the graph that stays in PyTorch.

A method keeps its ports in one list, as their roles say which are inputs. An engine that sweeps tiles from
the host is an `Engine` with a `sweep`, and no further kind of step, since all else about it is the same.

`runtime/common/executor.py` runs a method on a device. `runtime/serialization/codec.py` saves it by its
annotations, so a new field with a default needs no code, and `migration.py` reads the older formats. A pickle
holds the saved files and names only `core.pickles.restore`. Pickles of reports and traced graphs name their
classes and functions, so a module that has those needs a row in `core/pickles.py` if it moves.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .aliases import Json, Raw
from .errors import CheckError
from .gpu import describe_builder
from .growing import Growing
from .kernels import Kernel
from .ports import SEED, Binding, Length, Port, Role
from .recipe import Recipe
from .sizes import Guard, Range
from .sweep import Sweep

if TYPE_CHECKING:
    import numpy as np
    import torch

    from ..network import Network


@dataclass(frozen=True)
class Engine(Growing):
    #: A plain serialized engine, which C++ or an inference server can deserialize.
    plan: bytes = field(repr=False)
    #: Named as in the plan.
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    #: "rtx" or "tensorrt", and the full version of the builder.
    backend: str
    version: str
    #: The GPUs it was built for, such as ("sm86",). Empty for TensorRT-RTX's default (`gpu.DEFAULT_SM`).
    targets: tuple[str, ...]
    #: As the builder reports them.
    activation_bytes: int
    weight_bytes: int
    layers: int
    #: How many bytes of weights may stay on the GPU, for an engine that streams the rest from the host.
    weight_budget: int | None = None
    #: JSON text for each plugin that calls an operator in PyTorch, which must be defined again to load it.
    plugins: tuple[str, ...] = ()
    #: The network as it was read back from TensorRT, where it was kept.
    network: Network | None = field(default=None, repr=False, compare=False)
    #: Whether the plan holds a runtime of its own, with which later releases of TensorRT can run it.
    version_compatible: bool = False
    #: Outputs that must be given the address of an input, which the engine then overwrites: output -> input.
    in_place: dict[str, str] = field(default_factory=dict)
    #: Under a budget for the GPU: it gets one context, and no buffers beyond its inputs and outputs.
    capped: bool = False
    #: For an engine of a tile's size, how it is run over tensors on the host.
    sweep: Sweep | None = None
    #: If the plan has several optimization profiles: in each, the least and most shape of each dynamic input.
    profiles: tuple[dict[str, tuple[tuple[int, ...], tuple[int, ...]]], ...] = ()
    #: How it was built. An earlier release's engine has none.
    recipe: Recipe | None = field(default=None, repr=False)
    #: The builder's list of kernels, as text. It is kept only in the cache, and read into `kernels`.
    listing: str = field(default="", repr=False)
    #: They are saved with the report.
    kernels: tuple[Kernel, ...] = field(default=(), repr=False, compare=False)

    def profile_for(self, shapes: Sequence[Sequence[int]]) -> int:
        """The first profile that takes these shapes of the inputs. If none does, TensorRT will say so."""
        given = {binding.name: shape for binding, shape in zip(self.inputs, shapes)}
        for index, profile in enumerate(self.profiles):
            sizes = (
                each for name, (least, most) in profile.items() for each in zip(least, given[name], most)
            )
            if all(low <= size <= high for low, size, high in sizes):
                return index
        return 0


@dataclass(frozen=True)
class TorchPiece(Growing):
    """Operators left in PyTorch, between engines."""

    #: Values of the method, by name. A name in `Method.axes` is passed as an integer.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: The operators as JSON data, and the safetensors bytes of the constants they use.
    graph: Json = field(repr=False)
    weights: bytes = field(repr=False)


Step = Engine | TorchPiece


@dataclass(frozen=True)
class Method:
    """One function of a model. Its steps run in order, and each reads and writes tensors by name."""

    ports: tuple[Port, ...]
    steps: tuple[Step, ...]
    #: Dynamic axes by name. In an input's shape, a dynamic size is always one bare name from here.
    axes: dict[str, Range] = field(default_factory=dict)
    #: Checked on every call.
    guards: tuple[Guard, ...] = ()
    #: The Python signature and the structure of the result, as JSON data (see `ir/calling/convention.py`).
    calling: Json = None
    #: The dynamic axes along which no row affects another, so a server may join requests (`passes/rows.py`).
    independent: tuple[str, ...] = ()
    #: The model's attributes that hold the state, each as a tree over the state's ports.
    remembered: dict[str, Json] = field(default_factory=dict)
    #: Under a memory budget, the most that its engines' activations may take together.
    activation_budget: int | None = None
    #: Where no axis is `independent`, the operator at which that proof ended.
    mixes_rows: str = ""

    @classmethod
    def of(
        cls, inputs: Iterable[Binding], outputs: Iterable[Binding], steps: Iterable[Step], **fields: Raw
    ) -> Method:
        """A plain function: all its inputs are arguments, and all its outputs results."""
        ports = [Port.of(b, Role.ARGUMENT) for b in inputs] + [Port.of(b, Role.RESULT) for b in outputs]
        return cls(tuple(ports), tuple(steps), **fields)

    def with_role(self, *roles: Role) -> tuple[Port, ...]:
        return tuple(port for port in self.ports if port.role in roles)

    @functools.cached_property
    def inputs(self) -> tuple[Port, ...]:
        """The tensors that differ from call to call: the arguments and the state."""
        return self.with_role(Role.ARGUMENT, Role.STATE)

    @functools.cached_property
    def outputs(self) -> tuple[Port, ...]:
        """What is left after a call has been checked and cut to length: the results and the writes."""
        return self.with_role(Role.RESULT, Role.WRITE)

    @functools.cached_property
    def arguments(self) -> tuple[Port, ...]:
        """The inputs that a caller gives."""
        return self.with_role(Role.ARGUMENT)

    @functools.cached_property
    def results(self) -> tuple[Port, ...]:
        """The outputs that a caller gets, which are all but the next state."""
        return tuple(port for port in self.outputs if port.name not in self.next_state.values())

    @functools.cached_property
    def writes(self) -> dict[str, str]:
        """For each input that is written in place, the output that holds its new contents."""
        return {port.target: port.name for port in self.with_role(Role.WRITE)}

    @functools.cached_property
    def next_state(self) -> dict[str, str]:
        """Those of the `writes` that are to the state."""
        return {port.name: self.writes[port.name] for port in self.with_role(Role.STATE)}

    @functools.cached_property
    def swappable(self) -> dict[str, str]:
        """For each name of a swappable weight in the model's state dict, that of its port."""
        return {alias: port.name for port in self.ports for alias in port.aliases}

    @functools.cached_property
    def checks(self) -> dict[str, tuple[str, ...]]:
        return {port.name: port.messages for port in self.with_role(Role.CHECK)}

    @functools.cached_property
    def assumptions(self) -> dict[str, tuple[str, ...]]:
        return {port.name: port.messages for port in self.with_role(Role.ASSUMPTION)}

    @functools.cached_property
    def padding(self) -> list[tuple[str, Length]]:
        """Each padded axis of each output."""
        return [(port.name, length) for port in self.ports for length in port.lengths]

    @functools.cached_property
    def engines(self) -> tuple[Engine, ...]:
        return tuple(step for step in self.steps if isinstance(step, Engine))

    @functools.cached_property
    def takes_seed(self) -> bool:
        return any(SEED in engine.inputs for engine in self.engines)

    @functools.cached_property
    def on_host(self) -> bool:
        """Whether its tensors live in host memory. Every step is then an engine with a `sweep`."""
        return any(engine.sweep for engine in self.engines)

    @functools.cached_property
    def last_uses(self) -> list[list[str]]:
        """For each step, the tensors that nothing needs after it."""
        last = {}
        for index, step in enumerate(self.steps):
            ends = (*step.inputs, *step.outputs)
            last.update({end if isinstance(end, str) else end.name: index for end in ends})
        kept = {*self.axes, *(port.name for port in (*self.outputs, *self.with_role(Role.LENGTH)))}
        return [
            [n for n, i in last.items() if i == index and n not in kept] for index in range(len(self.steps))
        ]

    def check(self, values: Mapping[str, torch.Tensor | np.ndarray]) -> None:
        """Raise for the first check or assumption among these values that fails. This waits for the GPU."""
        for name, messages in self.assumptions.items():
            if name in values and (number := max(values[name].reshape(-1).tolist(), default=0)):
                raise CheckError(messages[number - 1])
        for name, messages in self.checks.items():
            if name in values and False in (holds := values[name].reshape(-1).tolist()):
                raise CheckError(messages[holds.index(False)])

    def trim(self, values: dict[str, torch.Tensor | np.ndarray]) -> dict[str, torch.Tensor | np.ndarray]:
        """Cut the padded outputs among these tensors or arrays. Reading a count waits for the GPU."""
        counts = {count: int(values[count]) for count in {length.count for _, length in self.padding}}
        for name, length in self.padding:
            values[name] = values[name][(*[slice(None)] * length.axis, slice(counts[length.count]))]
        return values


@dataclass(frozen=True)
class Constants:
    """The values of the ports that no caller gives."""

    #: For each port of state, its bytes before the first call.
    initial: dict[str, bytes] = field(default_factory=dict, repr=False)
    #: For each method that has swappable weights, their safetensors bytes, by the names of their ports.
    weights: dict[str, bytes] = field(default_factory=dict, repr=False)
    #: For each method of a portable model, some calls with PyTorch's answers (see `runtime/portable/`).
    answers: dict[str, bytes] = field(default_factory=dict, repr=False)
    #: The safetensors bytes of the model's weights that no engine holds, such as those of a child that
    #: `forward` never calls.
    other_weights: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class Metadata:
    """What is known of the model beside its computation."""

    #: The conversion's report, as JSON data (see `report.py`).
    report: Json = None
    #: The model's plain attributes (see `runtime/torch/attributes.py`).
    attributes: dict[str, Json] = field(default_factory=dict, repr=False)
    #: Where some weights are swappable, a fingerprint of each other entry of the state dict. That of state
    #: is empty, as it may differ.
    built_in: dict[str, str] = field(default_factory=dict, repr=False)
    #: For a model for generation: its class, and the layout of its cache.
    generation: Json = None
    #: Whether a method such as `vae.decode` was converted, and not a module.
    bound_method: bool = False
    #: For a portable model, the oldest TensorRT that can build it.
    portable: str | None = None
    #: How a photograph becomes its input, if that is known (see `core/images.py`).
    preprocessing: Json = None
    #: For a model of Ultralytics, the header of its `.engine` files.
    ultralytics: Json = None
    #: During a conversion: the weights that the engines have built in, and the attributes that calls write
    #: to.
    held: tuple[str, ...] = field(default=(), repr=False, compare=False)
    changing: tuple[str, ...] = field(default=(), repr=False, compare=False)
    #: Its class and its layers (see `runtime/torch/outline.py`).
    outline: Json = field(default=None, repr=False)
    #: For each LoRA layer, the scaling of each adapter that the engine computes.
    adapters: dict[str, Json] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Program:
    #: By name. The first is the one that a call of the model runs.
    methods: dict[str, Method]
    constants: Constants = field(default_factory=Constants)
    metadata: Metadata = field(default_factory=Metadata)

    @classmethod
    def of(cls, forward: Method, initial: Mapping[str, bytes] | None = None, weights: bytes = b"") -> Program:
        """With one method."""
        return cls(
            {"forward": forward}, Constants(dict(initial or {}), {"forward": weights} if weights else {})
        )

    @property
    def main(self) -> Method:
        return next(iter(self.methods.values()))

    @property
    def engines(self) -> tuple[Engine, ...]:
        return tuple(engine for method in self.methods.values() for engine in method.engines)

    @property
    def pieces(self) -> int:
        """How many steps run in PyTorch."""
        return sum(len(method.steps) for method in self.methods.values()) - len(self.engines)

    @property
    def numbered_engines(self) -> tuple[Engine, ...]:
        """As users and reports count them: an encoder's come before the decoder's."""
        return self.engines[len(self.main.engines) :] + self.main.engines

    def builder_figures(self) -> dict[str, Raw]:
        """The fields of the report that come from the builder."""
        engines = self.numbered_engines
        builders = {describe_builder(engine.backend, engine.version, engine.targets) for engine in engines}
        together = max if self.main.on_host else sum
        return {
            "builder": ", ".join(builders) or "nothing",
            "layers": sum(engine.layers for engine in engines),
            "activation_bytes": together(engine.activation_bytes for engine in engines),
            "weight_bytes": sum(engine.weight_bytes for engine in engines),
            "kernels": tuple(
                dataclasses.replace(kernel, engine=index)
                for index, engine in enumerate(engines)
                for kernel in engine.kernels
            ),
        }

    def with_metadata(self, **changes: Raw) -> Program:
        return dataclasses.replace(self, metadata=dataclasses.replace(self.metadata, **changes))

    def with_steps(self, change: Callable[[Step], Step]) -> Program:
        """With `change(step)` in place of each step. It is called in the order of methods and steps."""
        methods = {
            name: dataclasses.replace(method, steps=tuple(map(change, method.steps)))
            for name, method in self.methods.items()
        }
        return dataclasses.replace(self, methods=methods)
