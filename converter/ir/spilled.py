"""Keeps the large tensors that a conversion derives from a model's weights out of memory.

A cast, a join or a quantized form of each weight is another copy of the model, and all are needed until
the engine is built. In a mapped file they take memory only while they are read.
"""

from __future__ import annotations

import contextlib
import tempfile

import torch

#: Less than this is not worth a file.
_LEAST_BYTES = 2 << 20


def spilled(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, in a temporary file if they are large and there is room. It goes with the tensor."""
    if tensor.nbytes >= _LEAST_BYTES and tensor.is_cpu:
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        # Unlike `mmap`, `from_file` keeps no descriptor open, of which a deep model would need too many.
        with contextlib.suppress(OSError, RuntimeError), tempfile.NamedTemporaryFile() as file:
            file.write(data.numpy().data)
            file.flush()
            mapped = torch.from_file(file.name, shared=False, size=len(data), dtype=torch.uint8)
            return mapped.view(tensor.dtype).view(tensor.shape)
    return tensor
