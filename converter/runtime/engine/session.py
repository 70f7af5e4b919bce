"""Every call into TensorRT's runtime. The caller makes the GPU current and owns the buffers."""

from __future__ import annotations

import contextvars
import functools
import itertools
import threading
from collections.abc import Callable, Sequence

from ...core import _trt, gpu
from ...core.aliases import TrtObject
from ...core.errors import DeviceError, FormatError
from ...core.program import Engine
from .cuda_graph import DEFAULT_STREAMS, Launcher
from .kernel_cache import KernelCache

Shapes = tuple[tuple[int, ...], ...]

#: Contexts made while this is set tell it each kernel's engine, name and milliseconds. That slows them down.
TIMING = contextvars.ContextVar[Callable[[Engine, str, float], None] | None]("timing", default=None)


class _Reported(threading.local):
    """The first error that TensorRT reported in this thread since it was last read."""

    message: str | None = None


_reported = _Reported()


@functools.cache
def _listeners(trt: TrtObject) -> tuple[TrtObject, TrtObject]:
    """A quiet logger and an error recorder. They are kept for good, as TensorRT does not own them."""

    def report(description: str) -> None:
        _reported.message = _reported.message or description

    return trt.Logger(trt.Logger.INTERNAL_ERROR), _trt.error_recorder(trt, report)


def _profiler(trt: TrtObject, report: Callable[[str, float], None]) -> TrtObject:
    class Profiler(trt.IProfiler):
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            report(layer_name, ms)

    return Profiler()


def _failure(what: str, cure: str) -> DeviceError:
    message, _reported.message = _reported.message, None
    return DeviceError(f"{what}{f' ({_trt.tidy(message)})' if message else ''}. {cure}")


class Session:
    """One engine on one GPU. It is deserialized when the first context is made."""

    def __init__(self, engine: Engine, device: int, cuda_graphs: bool) -> None:
        found = gpu.current(device)
        if reason := gpu.why_not(engine.backend, engine.targets, found):
            raise DeviceError(reason)
        assert found is not None
        self.engine = engine
        self._gpu = found
        self._backend = _trt.backend(engine.backend)
        # Streaming weights makes a launch synchronous, which cannot be captured. Nor can PyTorch's allocator.
        self.cuda_graphs = (
            cuda_graphs and engine.weight_budget is None and not (engine.plugins or engine.capped)
        )
        self._lock = threading.Lock()
        self._loaded: TrtObject = None
        self._kernels: KernelCache | None = None

    @property
    def activation_bytes(self) -> int:
        """What a context needs on this GPU, with its buffers for streaming weights, once one is made."""
        return self._loaded.device_memory_size_v2

    def new_context(self, own_memory: bool = True) -> Context:
        """One without memory of its own must be given some, with `Context.use_memory`."""
        trt = self._backend.trt
        managed = () if own_memory else (trt.ExecutionContextAllocationStrategy.USER_MANAGED,)
        with self._lock:
            _reported.message = None
            if self._loaded is None:
                self._loaded = self._deserialize()
            config = None
            if self._backend.compiles_at_run_time:
                config = self._loaded.create_runtime_config()
                self._kernels = self._kernels or KernelCache(config, self.engine, self._gpu)
                config.set_runtime_cache(self._kernels.cache)
                if self.cuda_graphs:
                    config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
                if managed:
                    config.set_execution_context_allocation_strategy(*managed)
                context = self._loaded.create_execution_context(config)
            else:
                context = self._loaded.create_execution_context(*managed)
        if context is None:
            del config  # The traceback would keep it past its engine, which the bindings do not prevent.
            raise _failure(
                "TensorRT could not create an execution context",
                f"It needs {self.engine.activation_bytes:,} bytes on the GPU: free some memory, "
                "or convert with a memory_budget.",
            )
        # Plans keep all details of their kernels, which would otherwise go into a marker on each launch.
        context.nvtx_verbosity = trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        profiler = None
        if (timed := TIMING.get()) is not None:
            context.profiler = profiler = _profiler(trt, functools.partial(timed, self.engine))
        launcher = Launcher(capture=self.cuda_graphs and config is None)  # TensorRT-RTX makes its own graphs
        return Context(self.engine, context, (config, profiler), launcher, self.cuda_graphs, self._kernels)

    def unload(self) -> None:
        """Free the engine. Its contexts must be closed first."""
        with self._lock:
            if self._kernels:
                self._kernels.close()
            self._kernels = self._loaded = None

    def _deserialize(self) -> TrtObject:
        logger, recorder = _listeners(self._backend.trt)
        self._backend.register_plugins(logger)
        runtime = self._backend.start("Runtime", logger, recorder)  # The engine keeps it alive.
        if self.engine.version_compatible:
            runtime.engine_host_code_allowed = True
        loaded = runtime.deserialize_cuda_engine(self.engine.plan)
        if loaded is None:
            raise _failure(
                f"TensorRT {self._backend.version} could not load the engine on {self._gpu.name}",
                f"It needs {self.engine.weight_bytes:,} free bytes, and the operating system, TensorRT "
                f"version ({self.engine.version}) and GPU it was built for. Convert the model here. "
                f"{gpu.REBUILD}",
            )
        self._check_bindings(loaded)
        budget = self.engine.weight_budget
        if budget is not None and budget < loaded.streamable_weights_size:
            # It cannot be set once contexts exist. The property drops the verdict, but the recorder has it.
            _reported.message = None
            loaded.weight_streaming_budget_v2 = budget
            if _reported.message:
                raise _failure(
                    f"TensorRT could not keep {budget:,} bytes of weights on the GPU",
                    "Free some GPU memory, or convert with a smaller budget for weights.",
                )
        return loaded

    def _check_bindings(self, loaded: TrtObject) -> None:
        """Buffers are sized from our description, so a plan that differs would write out of bounds."""
        names = [loaded.get_tensor_name(index) for index in range(loaded.num_io_tensors)]
        actual = {name: loaded.get_tensor_dtype(name) for name in names}
        bindings = self.engine.inputs + self.engine.outputs
        if actual != {b.name: b.dtype in _trt.DTYPES and self._backend.dtype(b.dtype) for b in bindings}:
            found = ", ".join(f"{name}: {dtype.name}" for name, dtype in actual.items())
            raise FormatError(
                f"The plan's tensors ({found}) are not those that model.json describes. Save the model again."
            )
        for name in names:
            if loaded.get_tensor_location(name) != self._backend.trt.TensorLocation.DEVICE:
                raise DeviceError(
                    f"The engine wants {name!r} in host memory, as its values decide a shape. "
                    "Pass it to the conversion as a constant, with Input(value=...)."
                )


class Context:
    """An execution context, for one call at a time."""

    def __init__(
        self,
        engine: Engine,
        context: TrtObject,
        used: tuple[TrtObject, ...],
        launcher: Launcher,
        graphs: bool,
        kernels: KernelCache | None,
    ) -> None:
        self._engine, self._context, self._profile = engine, context, 0
        self._used = used  # The context does not keep them alive.
        self._launcher, self._graphs = launcher, graphs
        self._unsaved = kernels
        self._inputs = [binding.name for binding in engine.inputs]
        self._outputs = [binding.name for binding in engine.outputs]
        self._names = self._inputs + self._outputs
        self._shapes: Shapes | None = None
        self._output_shapes: Shapes = ()
        self._addresses: Sequence[int] = ()

    def use_memory(self, address: int, size: int) -> None:
        self._context.set_device_memory(address, size)

    def reshape(self, shapes: Shapes, stream: int = 0) -> Shapes:
        """Set the inputs' shapes, and get the outputs'. A change of profile is queued on `stream`."""
        if shapes != self._shapes:
            self._shapes = _reported.message = None
            self._launcher.reset()
            if (profile := self._engine.profile_for(shapes)) != self._profile:
                if not self._context.set_optimization_profile_async(profile, stream):
                    raise _failure(f"TensorRT refused its profile {profile}", "Convert the model again.")
                self._profile, self._addresses = profile, ()
            self._output_shapes = self._infer(shapes)
            self._shapes = shapes
        return self._output_shapes

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        """Queue the engine on a stream. `addresses` are the inputs', then the outputs'; none may be null."""
        if addresses != self._addresses:
            self._launcher.reset()
            bind, before, self._addresses = self._context.set_tensor_address, self._addresses, ()
            for name, address, old in itertools.zip_longest(self._names, addresses, before):
                if address != old and not bind(name, address):
                    raise _failure(
                        f"TensorRT refused the memory for {name!r}", "It must be on the engine's GPU."
                    )
            self._addresses = addresses
        apart = self._graphs or stream in DEFAULT_STREAMS
        if not (self._launcher.launch(self._enqueue, stream) if apart else self._enqueue(stream)):
            raise _failure(
                "TensorRT could not run the engine", "Check the GPU's free memory with `nvidia-smi`."
            )
        if self._unsaved:
            # The first launch compiles most kernels, and a server may be killed before it closes.
            self._unsaved.save()
            self._unsaved = None

    def close(self) -> None:
        """Free the context. The GPU must be done with it."""
        self._launcher.close()
        self._context = None
        self._used, self._unsaved = (), None

    def _enqueue(self, stream: int) -> bool:
        _reported.message = None  # A failed capture leaves one behind, though the call succeeds.
        return self._context.execute_async_v3(stream)

    def _infer(self, shapes: Shapes) -> Shapes:
        cure = "Use sizes that the model accepts, within the range it was converted for."
        for name, shape in zip(self._inputs, shapes):
            if not self._context.set_input_shape(name, tuple(shape)):
                raise _failure(f"TensorRT refused the shape {tuple(shape)} for {name!r}", cure)
        try:
            self._context.infer_shapes()
            outputs = tuple(tuple(self._context.get_tensor_shape(name)) for name in self._outputs)
        except (RuntimeError, ValueError):
            raise _failure(
                f"The engine is not valid for the shapes {list(map(tuple, shapes))}", cure
            ) from None
        for name, shape in zip(self._outputs, outputs):
            if -1 in shape:
                raise DeviceError(
                    f"The shape of {name!r} depends on the data, which this runtime cannot allocate for. "
                    "Leave that operator in PyTorch, with fallback=True."
                )
        return outputs
