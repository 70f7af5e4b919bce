"""Finds the layer that TensorRT's kernels get wrong, where the simulator shows no fault in the network.

The engine is built again with the results of its layers as further outputs. That also keeps TensorRT from
fusing them, so where the fault then vanishes, it is found by how many must be kept apart.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Sequence

from ..capture import Capture
from ..core import progress
from ..core.options import Options
from ..core.ports import Binding
from ..core.profile import Profile
from ..core.text import dtype_name
from ..ir.graph import op_name, origin
from ..runtime.torch import cuda_torch
from .comparison import Comparison
from .layers import Lowered
from .reference import Tensors


def compare_on_gpu(captured: Capture, options: Options, tensors: Tensors) -> Comparison:
    """Each layer as the GPU computes it, against PyTorch on the same inputs."""
    lowered = Lowered(captured, options, tensors)
    with progress.step("Comparing layers on the GPU"):
        values = _run(lowered, [*filter(None, itertools.chain(*lowered.wires.values()))])
    table = lowered.compare(lambda observe: list(map(observe, values, values.values())), on_gpu=True)
    if not table.wrong or table.first is None:
        return table
    return dataclasses.replace(table, cause=f"{table.cause}, on the GPU")


def faulty_fusion(
    captured: Capture, options: Options, tensors: Tensors, right: Callable[[Tensors], bool]
) -> str | None:
    """The operator whose fusion with the next makes the outputs wrong, if keeping it apart mends them."""
    nodes = [node for node, wires in Lowered(captured, options, tensors).wires.items() if any(wires)]

    def mended(count: int) -> bool:
        lowered = Lowered(captured, options, tensors)
        return right(_run(lowered, [w for node in nodes[:count] for w in lowered.wires[node] if w]))

    with progress.step("Looking for the fusion at fault"):
        count = bisect.bisect_left(range(len(nodes) + 1), True, key=mended)
    return f"{op_name(nodes[count - 1])} {origin(nodes[count - 1])}" if 0 < count <= len(nodes) else None


def _run(lowered: Lowered, shown: Sequence[str]) -> Tensors:
    """The network's outputs and these tensors of it, from the GPU."""
    raw, wanted = lowered.builder.network, set(shown)
    for layer in map(raw.get_layer, range(raw.num_layers)):
        for tensor in map(layer.get_output, range(layer.num_outputs)):
            if tensor.name in wanted and not tensor.is_network_output:
                raw.mark_output(tensor)
    network, given = lowered.read(), lowered.captured.inputs
    inputs = given.bindings()
    if len(lowered.feed) > len(inputs):  # what PyTorch computes for it is known only at this shape
        inputs = tuple(Binding(name, dtype_name(t.dtype), tuple(t.shape)) for name, t in lowered.feed.items())
    outputs = [
        Binding(wire.name, wire.dtype, tuple("?" if n < 0 else n for n in wire.shape or ()))
        for wire in network.outputs
    ]
    built = lowered.builder.build(inputs, outputs, Profile.of(inputs, given.axes))
    engine = cuda_torch.TorchEngine(dataclasses.replace(built, network=network))
    feed = {name: cuda_torch.to_device(tensor) for name, tensor in lowered.feed.items()}
    try:
        return {name: value.cpu() for name, value in engine(feed, cuda_torch.device_of(feed)).items()}
    finally:
        engine.close()
