"""Get at the bytes behind a layer's weights, without copying those whose owner is known."""

from __future__ import annotations

import bisect
import ctypes
from collections.abc import Iterable

import numpy as np
import torch

from ..core.aliases import TrtObject
from ..core.errors import SimulationError
from . import dtypes
from .network import Weights


class _NativeWeights(ctypes.Structure):
    """`nvinfer1::Weights`."""

    _fields_ = (("type", ctypes.c_int32), ("values", ctypes.c_void_p), ("count", ctypes.c_int64))


def _address(weights: TrtObject) -> int | None:
    """Where a `trt.Weights` points. The bindings tell that only for types NumPy has.

    A pybind11 object starts with a pointer to the C++ value it wraps. The two fields that the
    bindings do tell confirm that the right struct was found.
    """
    if type(type(weights)).__name__ != "pybind11_type":
        return None
    pointer = ctypes.c_void_p.from_address(id(weights) + object.__basicsize__).value
    if pointer is None:
        return None
    native = _NativeWeights.from_address(pointer)
    return native.values if (native.type, native.count) == (int(weights.dtype), weights.size) else None


class SharedMemory:
    """The tensors whose storage TensorRT was given by pointer."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors)
        self._storages = sorted(storages, key=lambda storage: (storage.data_ptr(), storage.nbytes()))
        self._starts = [storage.data_ptr() for storage in self._storages]

    def weights(self, given: TrtObject) -> Weights:
        """Take what a layer's weights attribute returned: a NumPy array or a `trt.Weights`."""
        address: int | None
        if isinstance(given, np.ndarray):
            dtype, address = given.dtype.name, given.ctypes.data
        else:
            dtype, address = dtypes.NAMES[given.dtype.name], _address(given)
        if given.size == 0:
            return Weights(dtype, 0, torch.empty(0, dtype=torch.uint8))
        if address is None:
            raise SimulationError(
                f"This release of TensorRT does not let {dtype} weights be read back. "
                "Convert at another precision, or with the 'rtx' backend."
            )
        return Weights(dtype, given.size, self._bytes(address, dtypes.byte_count(dtype, given.size)))

    def _bytes(self, address: int, size: int) -> torch.Tensor:
        index = bisect.bisect_right(self._starts, address) - 1
        if index >= 0:
            storage, offset = self._storages[index], address - self._starts[index]
            if offset + size <= storage.nbytes():
                return torch.empty(0, dtype=torch.uint8).set_(storage, offset, (size,))
        copy = torch.empty(size, dtype=torch.uint8)
        ctypes.memmove(copy.data_ptr(), address, size)
        return copy
