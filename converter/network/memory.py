"""Get at the bytes behind a layer's weights, without copying those whose owner is known."""

from __future__ import annotations

import bisect
import ctypes
from collections.abc import Iterable

import numpy as np

from ..core.aliases import Raw, TrtObject
from ..core.errors import SimulationError
from .data import DTYPE_NAMES, Weights, byte_count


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
    """The torch tensors whose storage TensorRT was given by pointer."""

    def __init__(self, tensors: Iterable[Raw]) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors)
        self._storages = sorted(storages, key=lambda storage: (storage.data_ptr(), storage.nbytes()))
        self._starts = [storage.data_ptr() for storage in self._storages]

    def weights(self, given: TrtObject) -> Weights:
        """Take what a layer's weights attribute returned: a NumPy array or a `trt.Weights`."""
        address: int | None
        if isinstance(given, np.ndarray):
            dtype, address = given.dtype.name, given.ctypes.data
        else:
            dtype, address = DTYPE_NAMES[given.dtype.name], _address(given)
        if given.size == 0:
            return Weights(dtype, 0, np.empty(0, np.uint8))
        if address is None:
            raise SimulationError(
                f"This release of TensorRT does not let {dtype} weights be read back. "
                "Convert at another precision, or with the 'rtx' backend."
            )
        size = byte_count(dtype, given.size)
        # Not through `Tensor.numpy`, after which the owner could no longer resize the tensor.
        data = np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)
        index = bisect.bisect_right(self._starts, address) - 1
        if index >= 0 and address - self._starts[index] + size <= self._storages[index].nbytes():
            return Weights(dtype, given.size, data, self._storages[index])
        return Weights(dtype, given.size, data.copy())
