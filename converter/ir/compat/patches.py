"""Everything that conversion changes in the process, each with its reason.

A patch holds only in the thread that applies it, and is undone on every way out. The exceptions say so.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import io
import logging
import os
import signal
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    guard_or_false,
    statically_known_true,
)

from . import private

#: PyTorch's tracer keeps its own state in globals, so one model is traced at a time.
_TRACING = threading.RLock()
_INSTALLING = threading.Lock()
_BEFORE_2_14 = torch.__version__ < "2.14"
_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules")
_UNINTERRUPTED = ("__torch_dispatch__", "__enter__", "__exit__", "__del__")


@contextlib.contextmanager
def tracing(
    substitutes: Mapping[types.FunctionType, Callable[..., object]],
    names: Iterable[tuple[dict[str, object], str, object]],
) -> Iterator[None]:
    """For one trace. `names` are globals of the user's modules to set: a module's dict, a name, a value."""
    with _TRACING, contextlib.ExitStack() as stack:
        for original, substitute in substitutes.items():
            stack.enter_context(_code_swapped(original, functools.partial(_with_defaults, substitute)))
        for namespace, name, value in names:
            stack.enter_context(_global_set(namespace, name, value))
        for patch in _quiet(), _lean_fx(), any_size(), _tracer_in_this_thread():
            stack.enter_context(patch)
        # Distributions read their arguments' values, only to raise an error on bad ones.
        stack.enter_context(_replaced(*private.place_of("validate_args"), False))
        yield


@contextlib.contextmanager
def _tracer_in_this_thread() -> Iterator[None]:
    """FX would patch `nn.Module` for all threads, record their calls too, and void each subclass's caches.

    If a module has several names, FX would also hand the model a new proxy for each child that it looks up,
    so that `self.a is self.b` were false. The model gets the children themselves. A shared one is recorded
    under its name within the module that calls it.
    """
    plain = _original(*private.place_of("patch_method"))
    looked_up: dict[int, str] = {}

    def patch(
        patcher: object, owner: type, name: str, traced: Callable[..., object], deduplicate: bool = True
    ) -> None:
        tracer, original = proxy_tensor.get_proxy_mode().tracer, vars(owner)[name]

        def noting(module: nn.Module, key: str) -> object:
            looked_up[id(found := original(module, key))] = key
            return found

        if name == "__getattr__" and getattr(tracer, "enable_attr_proxy", False):
            plain(patcher, owner, name, _method(noting, original, threading.get_ident()), deduplicate)

    def call(original: Callable[..., object], module: nn.Module, /, *args: Any, **kwargs: Any) -> object:
        if (mode := proxy_tensor.get_proxy_mode()) is None:
            return original(module, *args, **kwargs)
        tracer = mode.tracer
        if len(paths := getattr(tracer, "module_id_cache", {}).get(id(module), ())) > 1:
            caller, key = tracer.scope.module_path + ".", looked_up.pop(id(module), None)
            # On a tie, as in a Sequential that has it twice, its names take turns.
            path = max(paths, key=lambda path: (path.startswith(caller), path.rpartition(".")[2] == key))
            paths.append(paths.pop(paths.index(path)))
            tracer.submodule_paths[module] = path
        return tracer.call_module(module, functools.partial(original, module), args, kwargs)

    with _replaced(*private.place_of("patch_method"), patch), _code_swapped(private.call_module, call):
        yield


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Within a trace. Models ask whether they are being exported, which PyTorch answers for all threads."""
    with (
        _code_swapped(torch.compiler.is_compiling, lambda original: True),
        _code_swapped(torch.compiler.is_exporting, lambda original: True),
    ):
        yield


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Hold Ctrl-C back while PyTorch's C++ is calling Python, where an exception can abort the process.

    It is raised as soon as that call is over, or at once on a second Ctrl-C.
    """
    if threading.current_thread() is not threading.main_thread() or (
        signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return
    profiler = sys.getprofile()

    def when_safe(frame: types.FrameType, event: str, argument: object) -> None:
        if event in ("call", "c_call") and _may_raise(frame):
            sys.setprofile(profiler)
            raise KeyboardInterrupt

    def interrupt(number: int, frame: types.FrameType | None) -> None:
        if sys.getprofile() is when_safe or frame is None or _may_raise(frame):
            sys.setprofile(profiler)
            raise KeyboardInterrupt
        sys.setprofile(when_safe)

    try:
        signal.signal(signal.SIGINT, interrupt)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if sys.getprofile() is when_safe:
            sys.setprofile(profiler)
            raise KeyboardInterrupt


def _may_raise(frame: types.FrameType) -> bool:
    """Not within a call from C++, nor while a patch or one of PyTorch's modes is put in place or removed."""
    if frame.f_code.co_filename.startswith(_TORCH) and not frame.f_code.co_filename.startswith(_LAYERS):
        return False
    codes = [each.f_code for each, _ in traceback.walk_stack(frame)]
    return frame.f_code.co_filename != __file__ and not any(
        code.co_name in _UNINTERRUPTED or code.co_filename.endswith("sym_node.py") for code in codes
    )


@contextlib.contextmanager
def any_size() -> Iterator[None]:
    """Have PyTorch work out shapes that hold for every size, and not only for those like the example.

    By default it takes a dynamic size to be at least 2, and so skips branches without a guard. Older
    releases keep that setting for all threads, where only another trace with dynamic sizes reads it.
    """
    with (
        _replaced(*private.place_of("pooled_size"), _pooled_size),
        private.shapes_config.patch(backed_size_oblivious=True),
        contextlib.ExitStack() as stack,
    ):
        if _BEFORE_2_14:
            stack.enter_context(_replaced(*private.place_of("slice_index"), _clamped_index))
            stack.enter_context(_replaced(*private.place_of("fake_dispatch"), _with_empty_slices))
        yield


def _clamped_index(size: int, index: int) -> int | None:
    """Where `x[:3]` may pass the end of a dynamic axis, older releases take its length to depend on data."""
    if (found := _original(*private.place_of("slice_index"))(size, index)) is not None:
        return found
    if statically_known_true(index >= 0):
        return torch.sym_min(index, size)
    return torch.sym_max(size + index, 0) if statically_known_true(index < 0) else None


def _with_empty_slices(
    mode: private.FakeTensorMode, op: object, types: object, args: Any, kwargs: Any
) -> object:
    """Older releases also take the length of `x[1:-1]` to depend on data, where it may be empty."""
    plain = _original(*private.place_of("fake_dispatch"))
    found = _maybe_empty(*args) if op is torch.ops.aten.slice.Tensor and not kwargs else None
    return plain(mode, op, types, args, kwargs) if found is None else found


def _maybe_empty(
    x: torch.Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> torch.Tensor | None:
    sizes, strides = list(x.shape), list(x.stride())
    if start is None or end is None or not sizes or statically_known_true(end == sys.maxsize):
        return None
    first, last = (_clamped_index(sizes[dim], i) for i in (start, end))
    if first is None or last is None or guard_or_false(last >= first) or guard_or_false(first >= last):
        return None
    offset = x.storage_offset() + first * strides[dim]
    sizes[dim], strides[dim] = (torch.sym_max(last - first, 0) + step - 1) // step, strides[dim] * step
    return x.as_strided(sizes, strides, offset)


@contextlib.contextmanager
def noting_refusals(errors: list[Exception]) -> Iterator[None]:
    """Within a trace. Asking for a value that only a real call has is an error, which a model may catch."""
    plain = GuardOnDataDependentSymNode.__init__

    def note(error: Exception, *args: Any) -> None:
        errors.append(error)
        plain(error, *args)

    with _replaced(GuardOnDataDependentSymNode, "__init__", note):
        yield


@contextlib.contextmanager
def as_on_a_gpu(regions: list[torch.dtype | None]) -> Iterator[None]:
    """For a call on the CPU. CUDA's autocast would do nothing there, so its regions go into `regions`."""
    initialize = torch.autocast.__init__
    answers: list[contextlib.ExitStack] = []

    def create(
        region: torch.autocast,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: Any = None,
    ) -> None:
        initialize(region, device_type, dtype, False, cache_enabled)
        region.fast_dtype = dtype or torch.float16
        private.enable_autocast_region(region, enabled)

    def enter(region: torch.autocast) -> torch.autocast:
        # `x.device.type` makes a new string, and is "cuda" on a GPU. One that was typed is interned.
        enabled = private.autocast_region_is_enabled(region)
        if enabled and region.device is sys.intern("cpu"):
            raise NotImplementedError("An engine has no autocast for the CPU. Choose with precision=.")
        regions.append(region.fast_dtype if enabled else None)
        answers.append(stack := contextlib.ExitStack())
        if len(regions) == 1:
            stack.enter_context(_replaced(torch, "is_autocast_enabled", lambda *_: bool(regions[-1])))
            stack.enter_context(
                _replaced(torch, "get_autocast_dtype", lambda *_: regions[-1] or torch.float16)
            )
        return region

    def leave(region: torch.autocast, *error: object) -> None:
        answers.pop().close()
        regions.pop()

    def nothing(*args: object) -> None:
        pass

    methods: list[tuple[object, str, object]] = [
        *(
            (torch.autocast, n, f)
            for n, f in (("__init__", create), ("__enter__", enter), ("__exit__", leave))
        ),
        *((torch.cuda.device, name, nothing) for name in ("__init__", "__enter__", "__exit__")),
    ]
    if not torch.cuda.is_available():
        methods += [(torch.cuda, name, nothing) for name in ("synchronize", "set_device")]
        methods.append((torch.cuda, "current_device", lambda: 0))
    with contextlib.ExitStack() as stack:
        for owner, name, method in methods:
            stack.enter_context(_replaced(owner, name, method))
        yield


@contextlib.contextmanager
def transforms_run_by(call: Callable[..., object]) -> Iterator[None]:
    """Within a trace. `call` takes the function that begins `vmap` or the like, and then its arguments."""
    with contextlib.ExitStack() as stack:
        for entry in private.present("vmap_impl", "vjp_impl", "jvp_impl", "grad_impl", "backward_impl"):
            stack.enter_context(_code_swapped(inspect.unwrap(entry), call))
        yield


@contextlib.contextmanager
def code_replaced(codes: Mapping[types.FunctionType, types.CodeType]) -> Iterator[None]:
    """For the user's functions whose loops are rewritten. In other threads, the new code does the same."""
    before = {function: function.__code__ for function in codes}
    try:
        for function, code in codes.items():
            function.__code__ = code
        yield
    finally:
        for function, code in before.items():
            function.__code__ = code


def script_functions_run_by(call: Callable[..., object]) -> contextlib.AbstractContextManager[None]:
    """Within a trace. `call` takes the scripted function, and then its arguments."""
    return _replaced(torch.jit.ScriptFunction, "__call__", call)


@contextlib.contextmanager
def seeing_text(text_of: Callable[[Callable[[Any], str], Any], str]) -> Iterator[None]:
    """Within a trace. A symbolic number prints as its formula, which a model would take for the number."""
    with contextlib.ExitStack() as stack:
        for kind in (torch.SymInt, torch.SymFloat, torch.SymBool):
            plain = _original(kind, "__repr__")
            stack.enter_context(_replaced(kind, "__repr__", lambda n, plain=plain: text_of(plain, n)))
        yield


@contextlib.contextmanager
def seeing_output(shown: Callable[[Any], str]) -> Iterator[None]:
    """Within a trace. What is printed goes through `shown` first."""

    class Stream:
        def __init__(self, stream: Any) -> None:
            self.stream = stream.current() if isinstance(stream, _PerThread) else stream

        def write(self, text: object) -> object:
            return self.stream.write(shown(text))

        def __getattr__(self, name: str) -> object:
            return getattr(self.stream, name)

    with _replaced(sys, "stdout", Stream(sys.stdout)), _replaced(sys, "stderr", Stream(sys.stderr)):
        yield


def without_warnings() -> contextlib.AbstractContextManager[None]:
    """Within a trace, whose warnings nobody sees. `warn` would look a message up among the earlier ones."""
    return _replaced(warnings, "warn", lambda *args, **kwargs: None)


@contextlib.contextmanager
def comparing_floats(compare: Callable[[str, torch.SymFloat, object], object]) -> Iterator[None]:
    """Within a trace. `compare` takes a name such as "le" and the operands, and may give `NotImplemented`."""

    def method(name: str) -> Callable[[torch.SymFloat, object], object]:
        plain = _original(torch.SymFloat, f"__{name}__")
        return lambda a, b: plain(a, b) if (found := compare(name, a, b)) is NotImplemented else found

    with contextlib.ExitStack() as stack:
        for name in "lt", "le", "gt", "ge", "eq", "ne":
            stack.enter_context(_replaced(torch.SymFloat, f"__{name}__", method(name)))
        yield


def sizes_from_zero() -> contextlib.AbstractContextManager[None]:
    """For one trace. PyTorch's symbols for sizes are positive, so it would take `n == 0` to be false."""
    make = _original(*private.place_of("make_symbol"))

    def symbol(*args: Any, positive: bool | None = None, **facts: Any) -> object:
        return make(*args, **facts | ({"nonnegative": True} if positive else {}))

    return _replaced(*private.place_of("make_symbol"), symbol)


def plain_flags() -> contextlib.AbstractContextManager[None]:
    """Within a trace. `is_causal=n > 1 and ...` can give attention a symbolic bool, which it refuses."""
    attend = _original(F, "scaled_dot_product_attention")

    def attention(*args: Any, **kwargs: Any) -> object:
        flags = {name: bool(flag) for name, flag in kwargs.items() if isinstance(flag, torch.SymBool)}
        return attend(*args, **kwargs | flags)

    return _replaced(F, "scaled_dot_product_attention", attention)


def plain_transformers() -> contextlib.AbstractContextManager[None]:
    """Run `nn.Transformer` as it is traced. Its inference shortcut leaves zeros for padded tokens."""
    return _replaced(torch.backends.mha, "get_fastpath_enabled", lambda: False)


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Tracing makes many objects that stay alive, and each collection would walk all of PyTorch's too.

    This holds for all threads, and only delays the freeing of cycles.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _pooled_size(size: int, kernel: int, left: int, right: int, step: int, gap: int, ceil: bool) -> int:
    """As PyTorch has it, but with no branch on whether the last window would start in the padding."""
    reach = gap * (kernel - 1)
    return (size + left + (min(right + step - 1, reach) if ceil else right) - reach - 1) // step + 1


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch warns, logs a traceback and prints the partial graph before an error that we explain."""
    threads = {threading.get_ident()}
    # A filter's pattern is any object with `match`.
    here = types.SimpleNamespace(match=lambda message: threading.get_ident() in threads)
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", here, Warning, None, 0))
    try:
        with _replaced(sys, "stderr", io.StringIO()), _replaced(logging.Logger, "handle", lambda *_: None):
            yield
    finally:
        threads.clear()
        with contextlib.suppress(ValueError):
            filters.remove(entry)


@contextlib.contextmanager
def _lean_fx() -> Iterator[None]:
    """Spare the tracer what we do not use: a stack trace for each node, and Python source for its graphs.

    This holds for all threads. A graph that another makes meanwhile gets its source when it is first used.
    """
    before = getattr(fx.config, "do_not_emit_stack_traces", False)  # torch 2.11 has no such setting
    fx.config.do_not_emit_stack_traces = True
    try:
        with private.use_lazy_graph_module(True):
            yield
    finally:
        fx.config.do_not_emit_stack_traces = before


@contextlib.contextmanager
def _global_set(namespace: dict[str, object], name: str, value: object) -> Iterator[None]:
    """For substitutes of `len`, `type` and the like, which are the same for all but traced values."""
    before = {name: namespace[name]} if name in namespace else {}
    namespace[name] = value
    try:
        yield
    finally:
        namespace.update(before) if before else namespace.pop(name, None)


@contextlib.contextmanager
def _code_swapped(original: types.FunctionType, substitute: Callable[..., object]) -> Iterator[None]:
    """A function may be held under any name. `substitute` takes the original, then its arguments."""
    code, defaults = original.__code__, original.__kwdefaults__
    if code is not _forward.__code__:
        copied = types.FunctionType(code, original.__globals__, None, original.__defaults__)
        copied.__kwdefaults__ = defaults
        target = functools.partial(_choose, copied, substitute, threading.get_ident())
        original.__kwdefaults__ = {**(defaults or {}), "_to": target}
        original.__code__ = _forward.__code__
    try:
        yield
    finally:
        original.__code__, original.__kwdefaults__ = code, defaults


def _forward(*args: Any, _to: Callable[..., object], **kwargs: Any) -> object:
    return _to(*args, **kwargs)


def _choose(
    original: Callable[..., object],
    substitute: Callable[..., object],
    tracer: int,
    /,
    *args: Any,
    **kwargs: Any,
) -> object:
    if threading.get_ident() != tracer:
        return original(*args, **kwargs)
    return substitute(original, *args, **kwargs)


def _with_defaults(
    substitute: Callable[..., object], original: Callable[..., object], /, *args: Any, **kwargs: Any
) -> object:
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    result = substitute(*bound.args, **bound.kwargs)
    return original(*args, **kwargs) if result is NotImplemented else result


def _method(
    here: Callable[..., object], elsewhere: Callable[..., object], thread: int
) -> Callable[..., object]:
    @functools.wraps(here)
    def method(*args: Any, **kwargs: Any) -> object:
        return (here if threading.get_ident() == thread else elsewhere)(*args, **kwargs)

    return method


class _PerThread:
    """Takes the place of a function, a class attribute or a stream, and is another in some threads."""

    def __init__(self, original: object) -> None:
        self.original = original
        self.by_thread: dict[int, object] = {}

    def current(self) -> Any:
        return self.by_thread.get(threading.get_ident(), self.original)

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        return self.current()(*args, **kwargs)

    def __get__(self, instance: object, owner: type) -> object:
        value = self.current()
        return value.__get__(instance, owner) if callable(value) else value

    def __getattr__(self, name: str) -> object:
        return getattr(self.current(), name)


def _original(owner: object, name: str) -> Any:
    """What PyTorch has under this name, also while it is replaced."""
    if name not in vars(owner):
        raise private.UnknownTorch(f"has no {getattr(owner, '__name__', owner)}.{name}")
    found = vars(owner)[name]
    return found.original if isinstance(found, _PerThread) else found


def _check_parameters(original: object, substitute: object) -> None:
    """Raise if PyTorch's function takes other arguments than its substitute was written for."""
    if isinstance(original, types.FunctionType) and isinstance(substitute, types.FunctionType):
        theirs, ours = original.__code__, substitute.__code__
        required = ours.co_argcount - len(substitute.__defaults__ or ())
        too_many = theirs.co_argcount > ours.co_argcount and not ours.co_flags & inspect.CO_VARARGS
        too_few = theirs.co_argcount < required and not theirs.co_flags & inspect.CO_VARARGS
        if too_many or too_few:
            raise private.UnknownTorch(
                f"has changed the parameters of {original.__module__}.{original.__qualname__}"
            )


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """In this thread, `owner.name` is `value`."""
    thread = threading.get_ident()
    _check_parameters(_original(owner, name), value)
    with _INSTALLING:
        slot = vars(owner)[name]
        if not isinstance(slot, _PerThread):
            setattr(owner, name, slot := _PerThread(slot))
        before = {thread: slot.by_thread[thread]} if thread in slot.by_thread else {}
        slot.by_thread[thread] = value
    try:
        yield
    finally:
        with _INSTALLING:
            slot.by_thread.update(before) if before else slot.by_thread.pop(thread)
            if not slot.by_thread and vars(owner)[name] is slot:
                setattr(owner, name, slot.original)
