"""What a model's Python reads of tensors and sizes, where a trace would answer otherwise than a call."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from ...core.aliases import Raw
from ...core.errors import CaptureError
from ...ir.analysis.intervals import Intervals
from ...ir.analysis.layout_dependence import contiguity, laid_out_by
from ...ir.analysis.values import ancestors
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, Symbolic, val
from ...ir.meta import Origin
from ...ir.symbolic.shape_env import expression_of, from_data
from ...ir.transforms.checkpoint import Tape
from ..branches.explorer import PathExplorer
from ..effects.abstract_text import AbstractText, TextWatcher, shown
from ..effects.abstract_value import Reader, Site
from ..make_fx.source_location import asked_by_model, is_the_users, line_of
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
#: Operators whose text is only a label or a message.
_LABELLED = ("_record_function_enter", "_assert", "_functional_assert")


@dataclass
class Questions:
    """What the model has asked in a trace, where the first answer may have to be taken back."""

    #: The places that get real digits for a size, and the lines that are told that nothing is contiguous.
    texts_needed: frozenset[Site]
    not_contiguous: frozenset[Origin]
    #: For each place that makes text of a size or a tensor, what has become of that text.
    texts: dict[Site, Reader] = field(default_factory=dict)
    #: For each input, the lines that ask whether something is contiguous whose layout follows from it.
    layouts: dict[fx.Node, list[Origin]] = field(default_factory=dict)


class Reads:
    def __init__(self, paths: PathExplorer, questions: Questions) -> None:
        self.paths, self.shapes, self.questions = paths, ShapeTensors(paths.tape), questions
        self.start_run()

    def start_run(self) -> None:
        """The model is run once for each arm."""
        self.watcher, self.compared = TextWatcher(), dict[object, torch.SymBool]()

    def call(
        self, func: Callable[..., Raw], args: Sequence[Raw], kwargs: Mapping[str, Raw], frame: types.FrameType
    ) -> Raw:
        """What to give for such a read, or `NotImplemented` where the trace's own answer is right."""
        if func in _LAYOUT:
            return self._layout(func, args[0], kwargs, frame)
        if func in _TEXT and isinstance(args[0], private.FakeTensor) and asked_by_model(frame):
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

    def tensor_as_text(self, func: object, args: Sequence[Raw], frame: types.FrameType) -> str | None:
        """For a call that makes text of a tensor, unless the model is known to use that text."""
        is_traced = func in _TEXT and isinstance(args[0], private.FakeTensor)
        return self._marked("tensor(...)", frame) if is_traced and asked_by_model(frame) else None

    def _marked(self, text: str, frame: types.FrameType) -> str | None:
        if (site := (frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)) in self.questions.texts_needed:
            return None
        return self.watcher.mark(text, "", self.questions.texts.setdefault(site, Reader()), frame)

    def with_labels(self, func: object, args: Sequence[Raw]) -> Sequence[Raw]:
        """PyTorch takes no abstract text. It may have a placeholder where it only shows the text."""
        for text in (arg for arg in args if type(arg) is AbstractText):
            if not getattr(func, "__name__", "").startswith(_LABELLED):
                hash(text)  # which reports that it is read
        return tuple(map(shown, args))

    def with_sizes(self, func: object, args: Sequence[Raw], kwargs: dict[str, Raw]) -> tuple[Raw, Raw, Raw]:
        """A call, with a size for each tensor of rank 0 that stands for one."""

        def read(value: Raw) -> Raw:
            if isinstance(value, slice):
                return slice(*map(read, (value.start, value.stop, value.step)))
            if type(value) in (list, tuple, torch.Size):
                return (list if type(value) is list else tuple)(map(read, value))
            scalar = isinstance(value, torch.Tensor) and not value.ndim and value.dtype != torch.bool
            if scalar and (known := self.shapes.value(value)) is None:
                known = _only_value(self.paths.tape, value)
            return known if scalar and known is not None else value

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
        if not is_the_users(file) or _TRANSFORMS.search(file):
            return NotImplemented
        node, place = self.paths.tape.node_of(x), line_of(frame)
        if node is not None and func is _T.is_contiguous:
            for source in laid_out_by(node):
                self.questions.layouts.setdefault(source, []).append(place)
            if place in self.questions.not_contiguous:
                return False
        elif node is not None:
            self.paths.layouts.depend_on(node, place, func is _T.storage_offset)
        if func is not _T.is_contiguous or options or from_data(condition := contiguity(x)):
            return NotImplemented
        return bool(self.paths.answer(condition, False) if condition.free_symbols else condition)

    def compare(self, name: str, a: torch.SymFloat, b: object) -> Raw:
        """The model's comparison of a float from a tensor, made as one of tensors.

        Such a float may be NaN, of which sympy knows nothing: it takes `not a <= b` to be `a > b`.
        """
        is_own = self.paths.place is None and is_the_users(sys._getframe(2).f_code.co_filename)
        if not (is_own and from_data(a.node.expr) and isinstance(b, (int, float, *SYMBOLIC))):
            return NotImplemented
        # Until the model is known to branch on values, only `v != v` needs this, which sympy would call
        # false.
        if not self.paths.values and expression_of(b) != a.node.expr:
            return NotImplemented
        # Within an arm of `if scale == 1:`, the same question has the same answer, and is no further branch.
        key = (
            "eq" if name == "ne" else name,
            a.node.expr,
            expression_of(b) if isinstance(b, SYMBOLIC) else float(b),
        )
        if (
            key in self.compared
            and (known := self.paths.region().decide(self.compared[key].node.expr)) is not None
        ):
            return known != (name == "ne")
        left, right = (torch.scalar_tensor(number, dtype=torch.float32) for number in (a, b))
        self.compared[key] = truth = _truth(getattr(torch, key[0])(left, right))
        return torch.sym_not(truth) if name == "ne" else truth

    def text_of(self, plain: Callable[[Symbolic], str], number: Symbolic) -> str:
        """A size as text. Unless that is only for a message, it is a number that Python needs."""
        if self.paths.place is not None or not asked_by_model(frame := sys._getframe(2)):
            return plain(number)
        if (marked := self._marked(plain(number), frame)) is not None:
            return marked
        return repr({torch.SymInt: int, torch.SymFloat: float}.get(type(number), bool)(number))


def _only_value(tape: Tape, x: torch.Tensor) -> int | None:
    """For an integer whose range is one number, as that of `max(0, 1 - n)` is where `n` is positive."""
    if (node := tape.node_of(x)) is None:
        return None
    tensors = [val(each) for each in ancestors([node]) if isinstance(val(each), torch.Tensor)]
    if any(tensor.is_floating_point() or private.version(tensor) for tensor in tensors):
        return None
    with private.DisableTorchFunction(), private.disable_current_modes():
        ends = Intervals(tape.value_of)(node).numbers
    return int(ends.low) if ends.low == ends.high else None


def _truth(x: torch.Tensor) -> Raw:
    """Through an integer, as PyTorch can work out formulas over those."""
    return x.bool().long().item() != 0
