"""One choice for what PyTorch leaves open in `svd` and `eigh`.

If `v` is an eigenvector, so is `-v`, and PyTorch's CPU and GPU kernels do not agree on which to give. The
trace and the model that it is verified against both turn each vector to the same side. So they are compared
up to those signs, wherever the model then uses the vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode

from ...core.aliases import Raw


def _signs(vectors: torch.Tensor) -> torch.Tensor:
    """For each column, its side of a plane in which no vector of small integers lies."""
    normal = 1 / (torch.arange(vectors.shape[-2], device=vectors.device)[:, None] + math.pi)
    return torch.where((vectors * normal).sum(-2, keepdim=True) < 0, -1, 1)


def _completed(columns: torch.Tensor) -> torch.Tensor:
    """As a square matrix. Any basis of the rest would do, and this one follows from the columns."""
    if columns.shape[-2] == columns.shape[-1]:
        return columns
    return torch.cat([columns, torch.linalg.qr(columns, "complete").Q[..., columns.shape[-1] :]], -1)


def _linalg_svd(A: torch.Tensor, full_matrices: bool = True, *, driver: str | None = None) -> Raw:
    u, s, vh = torch.linalg.svd(A, False, driver=driver)
    signs = _signs(vh.mT)
    u, v = (_completed(x * signs) if full_matrices else x * signs for x in (u, vh.mT))
    return torch.return_types.linalg_svd((u, s, v.mT))


def _svd(input: torch.Tensor, some: bool = True, compute_uv: bool = True) -> Raw:
    if not compute_uv:
        return NotImplemented
    u, s, vh = _linalg_svd(input, not some)
    return torch.return_types.svd((u, s, vh.mT))


def _eigh(input: torch.Tensor, UPLO: str = "L") -> Raw:
    values, vectors = torch.linalg.eigh(input, UPLO)
    return torch.return_types.linalg_eigh((values, vectors * _signs(vectors)))


_BY_NAME: dict[str, Callable[..., Raw]] = {"linalg_svd": _linalg_svd, "svd": _svd, "linalg_eigh": _eigh}


def with_own_signs(func: object, args: Sequence[Raw], kwargs: Mapping[str, Raw]) -> Raw:
    """The call's result, or `NotImplemented` if it is of another function."""
    function = _BY_NAME.get(getattr(func, "__name__", "").removesuffix(".default"))
    if function is None or "out" in kwargs or not args or not args[0].is_floating_point():
        return NotImplemented
    return function(*args, **kwargs)


class OwnSigns(TorchFunctionMode):
    def __torch_function__(self, func: Raw, types: Raw, args: Raw = (), kwargs: Raw = None) -> Raw:
        result = with_own_signs(func, args, kwargs or {})
        return func(*args, **kwargs or {}) if result is NotImplemented else result
