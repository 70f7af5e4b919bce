"""A method's engines on one GPU, as the executor's device. Its tensors are NumPy arrays on the host."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import safetensors

from ...core.ports import Port, Role
from ...core.program import Method, Program
from ..offload.tiles import shape_at
from .cuda_numpy import NumpyEngine, Values, numpy_dtype
from .offload import NumpySweeps


def initial_arrays(program: Program) -> dict[str, np.ndarray]:
    """The main method's state before its first call, as far as the program holds it."""
    return {
        port.name: np.frombuffer(data, numpy_dtype(port)).reshape(shape_at(port.shape, {}))
        for port in program.main.with_role(Role.STATE)
        if (data := program.constants.initial.get(port.name)) is not None
    }


class NumpyDevice:
    def __init__(
        self,
        method: Method,
        saved: bytes,
        device: int,
        cuda_graphs: bool = False,
        max_contexts: int = 1,
        resident: Collection[str] = (),
    ) -> None:
        """`saved` holds the swappable weights. The outputs in `resident` are left on the GPU."""
        self.steps: list[NumpyEngine | NumpySweeps] = []
        self.weights: Values = {}
        weights = {name: tensor["data"] for name, tensor in safetensors.deserialize(saved)} if saved else {}
        if method.on_host:
            self.steps.append(NumpySweeps(method, device, weights))
            return
        try:
            for engine in method.engines:
                loaded = NumpyEngine(engine, device, cuda_graphs, max_contexts, resident)
                self.steps.append(loaded)
                for binding in engine.inputs:
                    if data := weights.pop(binding.name, None):
                        self.weights[binding.name] = loaded.keep(binding, data)
        except BaseException:
            self.close()
            raise

    def seed(self) -> np.ndarray:
        return np.random.randint(2**60, size=1, dtype=np.int64)

    def to_engine(self, array: np.ndarray, port: Port) -> np.ndarray:
        parts = np.stack([array.real, array.imag], -1) if np.iscomplexobj(array) else array
        return parts.astype(port.in_engine().dtype)

    def from_engine(self, array: np.ndarray, port: Port) -> np.ndarray:
        is_complex = port.dtype.startswith("complex")
        return (np.ascontiguousarray(array).view(np.complex64)[..., 0] if is_complex else array).astype(
            port.dtype
        )

    def check(self, method: Method, written: Values) -> None:
        method.check(written)

    def close(self) -> None:
        self.weights.clear()
        for step in self.steps:
            step.close()
