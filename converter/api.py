"""The functions that users call. Each reads `input_shape` the same way (see docs/inputs.md)."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from . import pipeline, simulator, store
from .cache import Cache
from .calling import read_inputs
from .capture.copying import private_copy
from .engine import Engine
from .errors import InputError
from .module import TRTModule
from .report import Verification
from .spec import Options
from .support import Support


def to_trt(
    model: nn.Module,
    input_shape: Any,
    *,
    precision: str = "fp32",
    tf32: bool = False,
    target: str | Sequence[str] | None = None,
    backend: str = "auto",
    verify: bool = True,
    cache: str | os.PathLike[str] | Cache | None = None,
) -> TRTModule:
    """Convert `model` to a TensorRT engine, and check it against PyTorch. The model is left as it is.

    Args:
        model: any module that `torch.export` can trace.
        input_shape: a shape, a tensor or an `Input`; or a list (positional) or dict (keyword) of these.
        precision: "fp32" or "fp16". Inputs and outputs keep the model's dtypes.
        tf32: let fp32 matrix products round their operands to TF32.
        target: the GPUs to build for, such as "sm86". By default this GPU; with none, SM 80 and later.
        backend: "tensorrt", "rtx", or "auto" for standard TensorRT where it is installed and usable.
        verify: compare with PyTorch before returning, and raise on a mismatch.
        cache: a folder that keeps built engines, so that the same network is built once (docs/files.md).
    """
    options = Options(
        precision=precision,
        tf32=tf32,
        target=target,
        backend=backend,
        verify=verify,
        cache=cache,
    )
    return TRTModule(pipeline.convert(model, input_shape, options))


def check(model: nn.Module, input_shape: Any, **options: Any) -> Support:
    """Everything that `to_trt` with these options would refuse, found without building."""
    return pipeline.check(model, input_shape, Options.of(options))


def verify(m: TRTModule, model: nn.Module, input_shape: Any) -> Verification:
    """Check a converted model against `model` on these inputs. A mismatch raises `VerificationError`."""
    if not isinstance(m, TRTModule):
        raise InputError(f"verify takes the result of to_trt or load first, not a {type(m).__name__}.")
    program, inputs = m._executor.program, read_inputs(model, input_shape)
    return pipeline.verify(program, private_copy(model), inputs.named_as(program.calling), m.report.precision)


def load(folder: str | os.PathLike[str], **runtime_options: Any) -> TRTModule:
    """Open a folder written by `save`. The options are `cuda_graphs` and `max_contexts` (docs/runtime.md)."""
    with store.opened(folder) as saved:
        program, networks = saved.program(), iter(saved.simulation() or ())
    store.check_version(program)
    steps = tuple(
        dataclasses.replace(step, network=simulator.loads(data))
        if isinstance(step, Engine) and (data := next(networks, None))
        else step
        for step in program.steps
    )
    return TRTModule(dataclasses.replace(program, steps=steps), **runtime_options)
