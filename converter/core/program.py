"""A converted model as plain data: its engines, any PyTorch pieces, and how it is called."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .aliases import Json
from .errors import CheckError
from .growing import Growing
from .kernels import Kernel
from .sizes import Guard, Range, Size
from .sweep import Sweep

if TYPE_CHECKING:
    import numpy as np
    import torch

    from ..simulator import Network


@dataclass(frozen=True)
class Binding:
    """An input or output tensor."""

    name: str
    #: As torch names it: "float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool".
    dtype: str
    shape: tuple[Size, ...]

    @property
    def nbytes(self) -> int | None:
        """None if the shape is dynamic."""
        sizes = [size for size in self.shape if isinstance(size, int)]
        bits = int(re.sub(r"\D", "", self.dtype.partition("_")[0]) or 8)
        return math.prod(sizes) * bits // 8 if len(sizes) == len(self.shape) else None


#: An engine that draws random numbers has this input too. Its draws follow from that value alone, so the
#: runtimes give it a new one on each call.
SEED = Binding("__seed__", "int64", (1,))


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
    #: The `simulator.Network` read back from TensorRT, where it was kept.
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

    #: Values of the program, by name. A name in `Program.axes` is passed as an integer.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: The operators as JSON data, and the safetensors bytes of the constants they use.
    graph: Json = field(repr=False)
    weights: bytes = field(repr=False)


@dataclass(frozen=True)
class Length:
    """An output is padded along `axis`, and the scalar value named `count` says how much of it is real."""

    count: str
    axis: int


@dataclass(frozen=True)
class Program(Growing):
    """Steps run in order over one namespace of tensors: each reads and writes values by name."""

    inputs: tuple[Binding, ...]
    #: Each output has a name of its own, which one step writes.
    outputs: tuple[Binding, ...]
    steps: tuple[Engine | TorchPiece, ...]
    #: Dynamic axes by name. In `inputs` a dynamic size is always one bare name from here.
    axes: dict[str, Range] = field(default_factory=dict)
    #: Checked on every call.
    guards: tuple[Guard, ...] = ()
    #: Inputs that the model writes in place: input name -> the output that holds its new contents.
    writes: dict[str, str] = field(default_factory=dict)
    #: The Python signature and output structure, as JSON data (see `ir/calling.py`).
    calling: Json = None
    #: The conversion's report, as JSON data (see `report.py`).
    report: Json = None
    #: The dynamic axes along which no row affects another, so a server may join requests (`passes/rows.py`).
    independent: tuple[str, ...] = ()
    #: Outputs whose length depends on data (see `passes/ragged`).
    lengths: dict[str, Length] = field(default_factory=dict)
    #: Conditions on values: for a bool tensor that a step writes, the error for each element that is false.
    checks: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: Whether the model assigns into its arguments (see `ir/assignments.py`).
    assignments: bool = False
    #: The attributes that the model remembers between calls, each as a tree over some of `inputs`.
    state: dict[str, Json] = field(default_factory=dict)
    #: For each of those inputs, its bytes before the first call. `writes` has its next value.
    initial: dict[str, bytes] = field(default_factory=dict, repr=False)
    #: For the outputs that are padded along several axes, the lengths of all but the first.
    further_lengths: dict[str, tuple[Length, ...]] = field(default_factory=dict)
    #: The safetensors bytes of the swappable weights, which steps read by name.
    weights: bytes = field(default=b"", repr=False)
    #: For each of their names in the model's state dict, the name in `weights`.
    swappable: dict[str, str] = field(default_factory=dict)
    #: Beside those, a fingerprint of each other entry. That of state is empty, as it may differ.
    built_in: dict[str, str] = field(default_factory=dict, repr=False)
    #: Outputs that an engine gives in float32, and the model in float64.
    float64_outputs: tuple[str, ...] = ()
    #: The model's plain attributes (see `runtime/module/attributes.py`). No result depends on them.
    attributes: dict[str, Json] = field(default_factory=dict, repr=False)
    #: If this is one step of a decoder: the model's class, and the layout of its cache.
    generation: Json = None
    #: In saved files, the other programs that generation needs, each as its own files by name.
    parts: dict[str, dict[str, bytes]] = field(default_factory=dict, repr=False)
    #: Whether a `torch.Generator` is among the arguments or results, which format 1 cannot say.
    generators: bool = False

    @property
    def arguments(self) -> tuple[Binding, ...]:
        """The inputs that a caller gives."""
        return tuple(binding for binding in self.inputs if binding.name not in self.initial)

    @property
    def results(self) -> tuple[Binding, ...]:
        """The outputs that a caller gets."""
        kept = {self.writes[name] for name in self.initial}
        return tuple(binding for binding in self.outputs if binding.name not in kept)

    @property
    def padding(self) -> list[tuple[str, Length]]:
        """Each padded axis of each output."""
        return [
            *self.lengths.items(),
            *((name, n) for name, more in self.further_lengths.items() for n in more),
        ]

    def check(self, values: Mapping[str, torch.Tensor | np.ndarray]) -> None:
        """Raise for the first of the `checks` among these values that fails. This waits for the GPU."""
        for name, messages in self.checks.items():
            if name in values and False in (holds := values[name].reshape(-1).tolist()):
                raise CheckError(messages[holds.index(False)])

    def trim(self, values: dict[str, torch.Tensor | np.ndarray]) -> dict[str, torch.Tensor | np.ndarray]:
        """Cut the padded outputs among these tensors or arrays. Reading a count waits for the GPU."""
        counts = {count: int(values[count]) for count in {length.count for _, length in self.padding}}
        for name, length in self.padding:
            values[name] = values[name][(*[slice(None)] * length.axis, slice(counts[length.count]))]
        return values

    @functools.cached_property
    def takes_seed(self) -> bool:
        return any(SEED in engine.inputs for engine in self.engines)

    @property
    def on_host(self) -> bool:
        """Whether its tensors live in host memory. Every step is then an engine with a `sweep`."""
        return any(engine.sweep for engine in self.engines)

    @property
    def engines(self) -> tuple[Engine, ...]:
        return tuple(step for step in self.steps if isinstance(step, Engine))
