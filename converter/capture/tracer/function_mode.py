"""Watches a model while it is traced, to learn the user's line behind each node, guard and error."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from ...ir import meta
from ...ir.compat import private
from ...ir.graph import SYMBOLIC
from ...ir.meta import Origin
from ...ir.transforms.checkpoint import switches_mode
from ..branches.explorer import PathExplorer
from ..make_fx.cuda_on_cpu import CudaOnCpu
from ..make_fx.source_location import is_the_users, line_of
from ..normalize.explicit_fp32 import DtypeReads
from ..overrides import meta_kernels, quantized
from .promotion import note_use
from .python_reads import ON_VALUES, Questions, Reads
from .weight_values import READS, WeightValues

_DYNAMO = os.path.join(os.path.dirname(torch.__file__), "_dynamo", "")
_DTYPE = torch.Tensor.dtype.__get__
_CASTS = (torch.Tensor.to, torch.Tensor.type)


def _caught_by_model(error: Exception) -> bool:
    """A traceback starts at the frame that caught the error."""
    trace = error.__traceback__
    return trace is not None and is_the_users(trace.tb_frame.f_code.co_filename)


def _fails_on_real_tensors(func: Callable[..., Any], given: Any) -> bool:
    def real(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            sizes, strides = ([real(n) for n in numbers] for numbers in (value.shape, value.stride()))
            return torch.empty_strided(sizes, strides, dtype=value.dtype).fill_(1)
        return value.node.hint if isinstance(value, SYMBOLIC) else value

    with private.DisableTorchFunction(), private.disable_current_modes():
        try:
            args, kwargs = private.tree_map(real, given)
        except (TypeError, RuntimeError):  # a size that follows from values
            return False
        try:
            return func(*args, **kwargs) is NotImplemented
        except Exception:
            return True


class TracingMode(TorchFunctionMode):
    def __init__(self, paths: PathExplorer, constants: WeightValues | None, questions: Questions) -> None:
        super().__init__()
        self.paths, self.constants = paths, constants
        self.dtypes, self.device, self.reads = DtypeReads(), CudaOnCpu(), Reads(paths, questions)
        #: Set while a graph that knows its own origins is traced again.
        self.origin: Origin | None = None
        #: Errors that a real call would not raise, and calls that have failed, which a real one may too.
        self.refusals: list[Exception] = []
        self._failed: list[tuple[Exception, Callable[..., Any], Any]] = []

    def check_nothing_caught(self) -> None:
        """Raise what the model has caught, if only a trace raises it: PyTorch would not run the handler."""
        for error in filter(_caught_by_model, self.refusals):
            raise error
        for error, func, given in self._failed:
            if _caught_by_model(error) and not _fails_on_real_tensors(func, given):
                raise error

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or switches_mode(func):  # the branches of torch.cond
            return func(*args, **kwargs)
        frame = sys._getframe(1)
        if frame.f_code.co_filename.startswith(_DYNAMO):  # its calls differ from one run to the next
            return func(*args, **kwargs)
        if func == _DTYPE:
            self.dtypes.note(frame)
        if (text := self.reads.tensor_as_text(func, args, frame)) is not None:
            return text
        place, args = self.origin or line_of(frame), self.reads.with_labels(func, args)

        def run() -> Any:
            if self.constants and func in READS and (known := self.constants.value(args[0])) is not None:
                with private.disable_current_modes():
                    return func(known)
            if self.constants and (picked := self.constants.selection(func, args, kwargs)) is not None:
                return picked
            if (result := self.reads.call(func, args, kwargs, frame)) is not NotImplemented:
                return result
            given = (
                quantized.with_known_grid(func, (args, kwargs), self.constants.value)
                if self.constants
                else (args, kwargs)
            )
            return meta_kernels.call(*self.device.adapt(*self.reads.with_sizes(func, *given)))

        operands = private.tree_leaves((args, kwargs)) if self.paths.dynamic else ()
        try:
            result = self.paths.call(func, run, operands, place)
        except Exception as error:
            self._failed.append((error, func, (args, kwargs)))
            raise
        for node in reversed(self.paths.tape.graph.nodes):
            if meta.ORIGIN.on(node):
                break
            meta.ORIGIN.set(node, place)
            meta.RECORDED.set(node, torch.is_grad_enabled())
            meta.WIDENED.set(node, self.device.autocast_off)
            if func in _CASTS:
                meta.CAST_BACK.set(node, self.dtypes.passed_by(frame))
        if is_the_users(frame.f_code.co_filename):
            note_use(func, args, kwargs, result, self.paths.tape.node_of)
        return bool(result) if func in ON_VALUES else result


class Retrace(fx.Interpreter):
    """Runs one of our own graphs under a `TracingMode`, so that it keeps the origins it has."""

    def __init__(self, module: fx.GraphModule, mode: TracingMode) -> None:
        super().__init__(module)
        self.mode, self.extra_traceback = mode, False

    def call(self, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(self.module.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        return self.run(*bound.args)

    def run_node(self, node: fx.Node) -> Any:
        self.mode.origin = meta.ORIGIN.get(node)
        return super().run_node(node)
