"""Text that a model makes of a value which the trace does not know, such as a dynamic size.

Most such text is only a message. But some is looked up, and then decides the result:

    print(f"a batch of {x.shape[0]}")              # the same graph for every size
    gain = {"7": 10}.get(f"{x.shape[0]}", 1)       # another graph for size 7

The two are told apart by what happens to the text. It is given a mark, and the frame that asked for it is
followed with Python's trace function. As soon as marked text is stored in a variable or passed to a Python
function, an `AbstractValue` takes its place, which reports any attempt to read it. `print`, logging and
warnings read none. Marked text that never turns up has gone into something that cannot be watched, such as
`dict.get` above, and so counts as read too.
"""

from __future__ import annotations

import contextlib
import dis
import itertools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from ...ir.compat import patches
from ..make_fx.source_location import is_deliberate
from .abstract_value import WATCHER, AbstractValue, Read, Reader

#: A number between two characters of Unicode's private use area.
_MARK = re.compile("\ue000[0-9]+\ue001")
_MARKS = (f"\ue000{number}\ue001" for number in itertools.count())
_DUPLICATES = {dis.opmap[name] for name in ("COPY", "DUP_TOP") if name in dis.opmap}


def without_marks(text: str) -> str:
    return _MARK.sub("", text)


class AbstractText(AbstractValue):
    """An abstract value that is known to be a string."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str

    def __bool__(self) -> bool:
        return True

    def __add__(self, other: Any) -> Any:
        return self if type(other) is str and not _is_marked(other) else self._read()

    __radd__ = __add__


def shown(text: object) -> Any:
    """What is written out in place of an abstract text."""
    return "?" if type(text) is AbstractText else text


def settle_texts() -> None:
    """Between two calls of the model in one trace: tell the readers what has been read so far."""
    if watcher := WATCHER.get():
        watcher.report_reads()


class TextWatcher:
    """For one run of the model."""

    def __init__(self) -> None:
        #: What each mark stands for, as the name and the reader of an abstract value.
        self._sources: dict[str, tuple[str, Reader]] = {}
        #: The marks that have not turned up yet, each with the frame that holds its text.
        self._loose: dict[str, types.FrameType] = {}
        #: The reader of each abstract text, and the marks that it was made of.
        self._joined: list[tuple[Reader, list[str]]] = []
        #: The last two instructions of a frame that is followed, and whether an exception is leaving it.
        self._opcodes, self._raising = (0, 0), False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._outer, token = sys.gettrace(), WATCHER.set(self)
        with contextlib.ExitStack() as self._undo, patches.seeing_output(shown):
            try:
                yield
            except Exception as error:
                self._settle(error)
                raise
            else:
                self._settle(None)
            finally:
                WATCHER.reset(token)
                if self._sources:
                    sys.settrace(self._outer)
                self.report_reads()

    def mark(self, text: str, name: str, reader: Reader, frame: types.FrameType) -> str:
        """`text` with a mark. If the model reads it, `reader` is told so."""
        if not self._sources:
            self._undo.enter_context(patches.without_warnings())
        self._sources[mark := next(_MARKS)] = name, reader
        self._follow(mark, frame)
        return text + mark

    def report_reads(self) -> None:
        for reader, marks in reversed(self._joined):  # a text may be made of earlier ones
            self._count_as_read(marks if reader.reads or reader.asked else [])

    def _follow(self, mark: str, frame: types.FrameType) -> None:
        self._loose[mark] = frame
        frame.f_trace, frame.f_trace_opcodes = self._step, True
        sys.settrace(self._call)

    def _call(self, frame: types.FrameType, event: str, argument: object) -> None:
        if frame.f_back in self._loose.values():
            variables = frame.f_locals
            for name, value in list(variables.items()):
                if type(value) is tuple and any(map(_is_marked, value)):  # `*args`
                    variables[name] = tuple(map(self._abstract, value))
                elif type(value) is dict and any(map(_is_marked, value.values())):
                    value.update({key: self._abstract(item) for key, item in value.items()})
                elif _is_marked(value):
                    variables[name] = self._abstract(value)

    def _step(self, frame: types.FrameType, event: str, argument: object) -> Any:
        variables = frame.f_locals
        for name in [name for name, value in variables.items() if _is_marked(value)]:
            variables[name] = text = self._abstract(variables[name])
            if self._opcodes[0] in _DUPLICATES:  # after `:=`, the text itself is still in use
                text._reader.reads.append(Read(text._name))
        if event == "opcode":
            self._opcodes = self._opcodes[1], frame.f_code.co_code[frame.f_lasti]
        if event == "return" and frame.f_back and _is_marked(argument):
            for mark in self._loose.keys() & _MARK.findall(str(argument)):
                self._follow(mark, frame.f_back)
        elif event == "return" and not self._raising:
            self._count_as_read([mark for mark, holder in self._loose.items() if holder is frame])
        self._raising = event == "exception"
        return self._step

    def _abstract(self, value: Any) -> Any:
        if not _is_marked(value):
            return value
        marks = [mark for mark in _MARK.findall(value) if mark in self._sources]
        for mark in marks:
            self._loose.pop(mark, None)
        if not self._loose:
            sys.settrace(self._outer)
        if not marks:
            return value
        made = AbstractText(self._sources[marks[0]][0], reader := Reader())
        self._joined.append((reader, marks))
        return made

    def _settle(self, error: Exception | None) -> None:
        """At the end of a run. The model's own errors may hold text, but Python's show that it was used."""
        said = "" if error is None else str(error)
        if error is not None and is_deliberate(error):
            self._count_as_read([mark for mark in self._loose if mark not in said])
        else:
            self._count_as_read(list(self._sources if AbstractText.__name__ in said else self._loose))

    def _count_as_read(self, marks: list[str]) -> None:
        for mark in marks:
            self._loose.pop(mark, None)
            name, reader = self._sources[mark]
            reader.reads.append(Read(name))


def _is_marked(value: object) -> bool:
    return type(value) is str and "\ue000" in value
