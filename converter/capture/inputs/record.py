"""`record`: a module's real calls, as an `input_shape` and as calibration data."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Mapping

from torch import nn

from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.spec import is_size
from ...core.text import plural, table
from .call_kind import Arguments, CallKind, differences

#: Each kind of call holds the weights once more.
MAX_KINDS = 8


@contextlib.contextmanager
def record(module: nn.Module | Callable[..., Raw], max_calls: int = 64) -> Iterator[Recording]:
    """Watch the calls of a module, or of one of its methods, while the block runs.

    The result is an `input_shape` that covers them all, and also serves as `calibration=`. It keeps copies of
    at most `max_calls` of them on the CPU, picked evenly, and of the smallest and the largest.
    """
    owner, name = (module.__self__, module.__name__) if inspect.ismethod(module) else (module, "forward")
    if not isinstance(owner, nn.Module):
        raise InputError(f"record takes a torch.nn.Module or a method of one, not a {type(module).__name__}.")
    if not is_size(max_calls) or max_calls < 1:
        raise InputError(f"max_calls must be a whole number from 1 up, not {max_calls!r}.")
    method, inside = getattr(owner, name), threading.local()
    calls = Recording(f"{type(owner).__name__}.{name}", inspect.signature(method), max_calls)

    @functools.wraps(method)
    def watched(_: nn.Module, /, *args: Raw, **kwargs: Raw) -> Raw:
        if getattr(inside, "call", False):  # It calls itself.
            return method(*args, **kwargs)
        calls.add(args, kwargs)
        inside.call = True
        try:
            return method(*args, **kwargs)
        finally:
            inside.call = False

    with contextlib.ExitStack() as stack:
        stack.callback(setattr, calls, "finished", True)
        if name == "forward" and vars(owner)["_forward_pre_hooks"]:
            # The module's hooks are converted with it, so they must see the same arguments again.
            hook = owner.register_forward_pre_hook(
                lambda _, args, kwargs: calls.add(args, kwargs), prepend=True, with_kwargs=True
            )
            stack.callback(hook.remove)
        else:  # Pipelines also call `forward` itself, which no hook sees.
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                stack.callback(delattr, owner, name)
            watched.__signature__ = inspect.signature(method).replace(  # type: ignore[attr-defined]
                parameters=[_SELF, *inspect.signature(method).parameters.values()]
            )
            setattr(owner, name, types.MethodType(watched, owner))
        yield calls


_SELF = inspect.Parameter("_owner", inspect.Parameter.POSITIONAL_ONLY)


class Recording:
    """What `record` gives. Iterating over it gives the tensors of each call that it kept, by name."""

    def __init__(self, title: str, signature: inspect.Signature, max_calls: int) -> None:
        self._title, self._signature, self._max_calls = title, signature, max_calls
        self.finished = False
        #: How many calls there were.
        self.count = 0
        self._lock, self._problem = threading.Lock(), ""
        self._kinds: list[CallKind] = []

    def add(self, args: tuple[Raw, ...], kwargs: Mapping[str, Raw]) -> None:
        """A call that does not fit is an error only for a conversion, so the pipeline runs to its end."""
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return  # The call itself is about to raise this.
        with self._lock:
            self.count += 1
            if not self._problem:
                try:
                    self._add(Arguments.of(self._signature, args, kwargs))
                except InputError as error:
                    self._problem = str(error)

    def _add(self, call: Arguments) -> None:
        if (kind := next((kind for kind in self._kinds if kind.first.layout == call.layout), None)) is None:
            if len(self._kinds) == MAX_KINDS:
                found = differences(self._kinds[0].first, call)
                raise InputError(
                    f"There are more than {MAX_KINDS} kinds of them. In call {self.count}:\n{found}"
                )
            self._kinds.append(kind := CallKind(call, self._max_calls))
        kind.add(call, self.count)

    @property
    def kinds(self) -> list[CallKind]:
        """The calls by their structure, the most frequent first. Each kind needs an engine of its own."""
        if not self.finished:
            raise InputError("The calls are still being recorded. Use them after the `with` block.")
        if self._problem:
            raise InputError(f"The recorded calls of {self._title} cannot share a model. {self._problem}")
        if not self.count:
            raise InputError(
                f"{self._title} was never called while it was recorded. If the pipeline calls another "
                "method, record that, as in record(vae.decode)."
            )
        return sorted(self._kinds, key=lambda kind: -kind.count)

    def only_kind(self) -> CallKind:
        first, *others = self.kinds
        if others:
            raise InputError(
                f"The recorded calls of {self._title} cannot share an engine, so only to_trt, check and "
                f"verify take them. They differ:\n{differences(first.first, others[0].first)}"
            )
        return first

    def widen(
        self,
        name: str,
        axis: int | None = None,
        *,
        min: int | None = None,
        max: int | None = None,
        tied: bool = True,
    ) -> Recording:
        """Let an axis of the input `name` reach further, or the number `name` vary. Returns these calls.

        The axes that varied with it follow. If it never varied, the same axis of other inputs follows where
        it has the same size. With `tied=False` none does, and the axis becomes independent.
        """
        if not (having := [kind for kind in self.kinds if name in kind.first.leaves]):
            names = dict.fromkeys(name for kind in self.kinds for name in kind.first.leaves)
            raise InputError(f"There is no recorded input {name!r}. The inputs are: {', '.join(names)}.")
        for kind in having:
            kind.widen(name, axis, min, max, tied)
        return self

    def __iter__(self) -> Iterator[dict[str, Raw]]:
        return iter([call for kind in self.kinds for call in kind])

    def __len__(self) -> int:
        return sum(map(len, self._kinds))

    def __repr__(self) -> str:
        head = f"{plural(self.count, 'call')} of {self._title}"
        if self._problem or not self.count:
            return f"{head}. {self._problem}".strip()
        lines = [head]
        for kind in self._kinds:
            lines += [f"{kind.count} with:"] * (len(self._kinds) > 1) + table(kind.rows())
        return "\n  ".join(lines)
