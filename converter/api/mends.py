"""Tries the option that a failed verification suggests, since an error must offer only what works."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterator

import torch

from ..core.errors import ConversionError, VerificationError
from ..core.options import Options
from ..verification.comparison import Comparison


def working_mend(error: VerificationError, options: Options, convert: Callable[[Options], object]) -> str:
    """The argument of `to_trt` with which the conversion passes, as users write it. Else nothing."""
    layers = error.comparison
    if layers is None or not layers.mend or isinstance(options.calibration, Iterator):  # which is used up
        return ""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            convert(_mended(options, layers))
    except ConversionError:
        return ""
    return layers.mend


def _mended(options: Options, layers: Comparison) -> Options:
    assert layers.remedy is not None
    row, precision = layers.remedy
    if precision is None:
        namespace, _, name = row.operator.partition(".")
        named = row.module or getattr(getattr(torch.ops, namespace), name, row.operator)
        return dataclasses.replace(options, fallback=(*(options.fallback or ()), named))
    if not row.module:
        return dataclasses.replace(options, precision=precision, tune=False)
    return dataclasses.replace(
        options, module_precision={**(options.module_precision or {}), row.module: precision}
    )
