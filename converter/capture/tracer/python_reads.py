"""What a model's Python reads of tensors and sizes, where a trace would answer otherwise than a call."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Mapping, Sequence

import torch

from ...core.aliases import Raw
from ...core.errors import CaptureError
from ...ir.analysis.layout_dependence import contiguity
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, Symbolic
from ...ir.symbolic.shape_env import expression_of, from_data
from ..branches.explorer import PathExplorer
from ..make_fx.source_location import is_the_users, line_of, only_makes_contiguous, only_shows_text
from .shape_tensors import ShapeTensors
from .weight_values import READS

_T = torch.Tensor

#: Each gives a bool that depends on values. In a trace it is that of a tensor with one element.
ON_VALUES: dict[object, Callable[..., torch.Tensor]] = {
    **dict.fromkeys((_T.__bool__, _T.is_nonzero, torch.is_nonzero), lambda x: x),
    **dict.fromkeys(
        (_T.allclose, torch.allclose), lambda *args, **named: torch.isclose(*args, **named).all()
    ),
    **dict.fromkeys(
        (_T.equal, torch.equal), lambda a, b: (a == b).all() if a.shape == b.shape else a.new_zeros(())
    ),
}
_NUMBERS: dict[object, Callable[[Raw], Raw]] = {
    _T.__bool__: bool,
    _T.__int__: int,
    _T.__index__: int,
    _T.__float__: float,
}
#: These read a tensor of rank 0 as a number, after their first argument or anywhere.
_TAKING_SIZES = {
    *[
        "view",
        "reshape",
        "unflatten",
        "expand",
        "repeat",
        "tile",
        "split",
        "split_with_sizes",
        "narrow",
        "roll",
        "topk",
        "pad",
        "interpolate",
    ],
    *["new_zeros", "new_ones", "new_full", "new_empty", "adaptive_avg_pool2d", "__getitem__", "__setitem__"],
}
_MADE_OF_SIZES = {"arange", "linspace", "zeros", "ones", "empty", "full", "eye"}
_LAYOUT = (_T.is_contiguous, _T.stride, _T.storage_offset)
_TEXT = (_T.__repr__, _T.__format__)
#: It reads strides only to choose a faster kernel.
_TRANSFORMS = re.compile(r"[\\/]torchvision[\\/]transforms[\\/]")
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


class Reads:
    def __init__(self, paths: PathExplorer) -> None:
        self.paths, self.shapes = paths, ShapeTensors(paths.tape)

    def call(
        self, func: Callable[..., Raw], args: Sequence[Raw], kwargs: Mapping[str, Raw], frame: types.FrameType
    ) -> Raw:
        """What to give for such a read, or `NotImplemented` where the trace's own answer is right."""
        if func in _LAYOUT:
            return self._layout(func, args[0], kwargs, frame)
        if func in _TEXT and isinstance(args[0], private.FakeTensor) and _is_used(frame):
            raise CaptureError(
                f"The model turns a tensor into text, and uses that {line_of(frame)}\n"
                "An engine cannot. Compare the tensor itself."
            )
        if func in READS and (known := self.shapes.value(args[0])) is not None:
            if func is _T.tolist or args[0].numel() != 1:
                return known if func is _T.tolist else NotImplemented
            return _NUMBERS.get(func, lambda number: number)(private.tree_leaves(known)[0])
        if not self.paths.values:
            return NotImplemented
        if func in ON_VALUES:
            return _truth(ON_VALUES[func](*args, **kwargs))
        return _truth(args[0]) if func is _T.item and args[0].dtype == torch.bool else NotImplemented

    def with_sizes(self, func: object, args: Sequence[Raw], kwargs: dict[str, Raw]) -> tuple[Raw, Raw, Raw]:
        """A call, with a size for each tensor of rank 0 that stands for one."""

        def read(value: Raw) -> Raw:
            if isinstance(value, slice):
                return slice(*map(read, (value.start, value.stop, value.step)))
            if type(value) in (list, tuple, torch.Size):
                return (list if type(value) is list else tuple)(map(read, value))
            scalar = isinstance(value, torch.Tensor) and not value.ndim and value.dtype != torch.bool
            return known if scalar and (known := self.shapes.value(value)) is not None else value

        name = getattr(func, "__name__", "")
        if name not in _TAKING_SIZES and name not in _MADE_OF_SIZES:
            return func, args, kwargs
        kept, end = int(name in _TAKING_SIZES), 2 if name == "__setitem__" else len(args)
        return (
            func,
            (*args[:kept], *map(read, args[kept:end]), *args[end:]),
            {k: read(v) for k, v in kwargs.items()},
        )

    def _layout(
        self, func: object, x: torch.Tensor, options: Mapping[str, Raw], frame: types.FrameType
    ) -> Raw:
        file = frame.f_code.co_filename
        if not is_the_users(file) or _TRANSFORMS.search(file) or only_makes_contiguous(line_of(frame)):
            return NotImplemented
        if (node := self.paths.tape.node_of(x)) is not None:
            self.paths.layouts.depend_on(node, line_of(frame), func is _T.storage_offset)
        if func is not _T.is_contiguous or options or from_data(condition := contiguity(x)):
            return NotImplemented
        return bool(self.paths.answer(condition, False) if condition.free_symbols else condition)

    def compare(self, name: str, a: torch.SymFloat, b: object) -> Raw:
        """The model's comparison of a float from a tensor, made as one of tensors.

        Such a float may be NaN, of which sympy knows nothing: it takes `not a <= b` to be `a > b`.
        """
        asked_by_model = self.paths.place is None and is_the_users(sys._getframe(2).f_code.co_filename)
        if not (asked_by_model and from_data(a.node.expr) and isinstance(b, (int, float, *SYMBOLIC))):
            return NotImplemented
        # Until the model is known to branch on values, only `v != v` needs this, which sympy would call
        # false.
        if not self.paths.values and expression_of(b) != a.node.expr:
            return NotImplemented
        left, right = (torch.scalar_tensor(number, dtype=torch.float32) for number in (a, b))
        return _truth(getattr(torch, name)(left, right))

    def text_of(self, plain: Callable[[Symbolic], str], number: Symbolic) -> str:
        """A size as text. Unless that is only for a message, it is a number that Python needs."""
        if self.paths.place is not None or not _is_used(sys._getframe(2)):
            return plain(number)
        return repr({torch.SymInt: int, torch.SymFloat: float}.get(type(number), bool)(number))


def _truth(x: torch.Tensor) -> Raw:
    """Through an integer, as PyTorch can work out formulas over those."""
    return x.bool().long().item() != 0


def _is_used(frame: types.FrameType | None) -> bool:
    """Whether the text that `frame` asks for is the model's to use."""
    while (
        frame is not None
        and (file := frame.f_code.co_filename).startswith(_PYTHON)
        and "-packages" not in file
    ):
        frame = frame.f_back
    return (
        frame is not None and is_the_users(frame.f_code.co_filename) and not only_shows_text(line_of(frame))
    )
