"""Notices when weights have changed since an engine was built from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from ...ir.compat import private

_CHUNK_BYTES = 2**26
_ROW = 4096


def versions(weights: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """Reads no values. It misses writes through `.data` or NumPy, which PyTorch does not count."""
    return [
        (weight.data_ptr(), 0 if weight.is_inference() else private.version(weight)) for weight in weights
    ]


def checksum(weights: Sequence[torch.Tensor]) -> list[int]:
    """Integer sums over all the bits, weighted by position. On a GPU, reading them waits for it."""
    sums = []
    for parts in _chunks(weights):
        size = sum(part.numel() for part in parts)
        words = torch.cat([*parts, parts[0].new_zeros(-size % (4 * _ROW))]).view(torch.int32).view(-1, _ROW)
        # In 64 bits, as flipping an even number of signs would leave a sum in 32 as it was.
        for totals in (words.sum(0), words.sum(1)):
            places = torch.arange(1, 2 * len(totals), 2, device=totals.device)
            sums.append((totals * places * places * places).sum().to(weights[0].device))
    return torch.stack(sums).tolist() if sums else []


def _chunks(weights: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """The weights' bytes in groups, so that a few kernels read them all with little memory."""
    parts: list[torch.Tensor] = []
    size = 0
    for weight in weights:
        for part in weight.detach().contiguous().view(-1).view(torch.uint8).split(_CHUNK_BYTES):
            if parts and (size + part.numel() > _CHUNK_BYTES or part.device != parts[0].device):
                yield parts
                parts, size = [], 0
            parts.append(part)
            size += part.numel()
    if parts:
        yield parts
