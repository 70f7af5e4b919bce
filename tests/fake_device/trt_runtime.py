"""TensorRT's runtime, engine and context. They compute with the simulator, through the pointers given."""

import contextlib
import functools
import math
import threading
import time
import types
import weakref

import torch

from converter import simulator
from converter.core import _trt
from converter.core.errors import SimulationError

from .device import DEVICE_ALIGNMENT, POISON, view

#: What torch's CPU allocator gives. It stands in for the 256 bytes that TensorRT asks for.
TORCH_ALIGNMENT = 64
#: What every engine says that a context needs.
ACTIVATION_BYTES = 12288
#: What the profiler says of every kernel.
KERNEL_MS = 0.25


class Runtime:
    def __init__(self, fake, trt, logger):
        if not isinstance(logger, trt.ILogger):
            raise TypeError("Runtime takes a logger")
        if not fake.happens("runtime"):
            raise TypeError("pybind11::init(): factory function returned nullptr")
        self._fake, self._trt = fake, trt
        self.error_recorder, self.engine_host_code_allowed = None, False

    def deserialize_cuda_engine(self, serialized_engine):
        if not self._fake.happens("deserialize"):
            return self._refuse("Serialization assertion failed", None)
        plan = bytes(serialized_engine)
        engine = ICudaEngine(self, self._fake.network_of(plan), self._fake.profiles.get(plan))
        engine._kernels = self._fake.kernels.get(plan, ())
        if plan in self._fake.figures:
            engine.device_memory_size_v2, engine._weight_bytes = self._fake.figures[plan]
        return engine

    def _refuse(self, message, result=False):
        if self.error_recorder is not None:
            self.error_recorder.report_error(self._trt.ErrorCodeTRT.INVALID_ARGUMENT, message)
        return result


class ICudaEngine:
    def __init__(self, runtime, network, profiles):
        self._runtime, self._fake, self._trt, self._network = runtime, runtime._fake, runtime._trt, network
        self._wires = {wire.name: wire for wire in network.inputs + network.outputs}
        self._profiles, self._index = profiles, self._fake.current
        self._contexts = weakref.WeakSet()
        self._inferred = {}
        self.num_io_tensors = len(self._wires)
        self.device_memory_size_v2 = ACTIVATION_BYTES
        sizes = [len(weights.data) for layer in network.layers for weights in layer.weights.values()]
        self.streamable_weights_size = self._budget = sum(sizes)
        self._fake.track(self)

    _weight_bytes = 0
    #: What its inspector says, in the form of standard TensorRT 10.
    _listing = (
        "Layers:\nName: PWN(exp), LayerType: PointWiseV2, Inputs: [ { Name: x, Location: Device, Dimensions: "
        "[4], Format/Datatype: Row major linear FP32 }], Outputs: [ { Name: y, Location: Device, Dimensions: "
        "[4], Format/Datatype: Row major linear FP32 }], ParameterType: PointWise, TacticValue: 0x1c, "
        "StreamId: 0, Metadata: [0: exp]\n\nBindings:\nx\ny\n"
    )

    @property
    def _gpu_bytes(self):
        return self._weight_bytes if self._budget == self.streamable_weights_size else self._budget

    @property
    def weight_streaming_budget_v2(self):
        return self._budget

    @weight_streaming_budget_v2.setter
    def weight_streaming_budget_v2(self, budget):
        if self._contexts or budget < 0 or not self._fake.happens("budget"):
            self._runtime._refuse("the budget cannot be set")
        else:
            self._budget = budget

    def get_tensor_name(self, index):
        return list(self._wires)[index]

    def get_tensor_dtype(self, name):
        return getattr(self._trt.DataType, _trt.DTYPES[self._wires[name].dtype])

    def get_tensor_location(self, name):
        return self._trt.TensorLocation.DEVICE

    def create_engine_inspector(self):
        def get_engine_information(format):
            assert format == self._trt.LayerInformationFormat.ONELINE
            return self._listing

        return types.SimpleNamespace(get_engine_information=get_engine_information)

    def create_runtime_config(self):
        return IRuntimeConfig(self)

    def create_execution_context(self, runtime_config=None):
        if self._fake.current != self._index:
            self._fake.fault("a context is made while another GPU is current")
        if not self._fake.happens("context"):
            return self._runtime._refuse("Cuda Runtime (out of memory)", None)
        if runtime_config is None or isinstance(runtime_config, IRuntimeConfig):
            context = IExecutionContext(
                self, runtime_config, bool(runtime_config and runtime_config._managed)
            )
        else:  # the other overload takes an allocation strategy
            context = IExecutionContext(self, None, runtime_config.name == "USER_MANAGED")
        self._contexts.add(context)
        self._fake.note_peak()
        return context

    def _output_shapes(self, shapes):
        network = self._network
        if all(wire.shape is not None and -1 not in wire.shape for wire in network.outputs):
            return {wire.name: wire.shape for wire in network.outputs}
        key = tuple(sorted(shapes.items()))
        if key not in self._inferred:
            # Shapes do not depend on the data, but zero is a bad divisor and one may be a bad index.
            try:
                outputs = self._compute(shapes, lambda wire, shape, dtype: torch.zeros(shape, dtype=dtype))
            except SimulationError:
                outputs = self._compute(shapes, lambda wire, shape, dtype: torch.ones(shape, dtype=dtype))
            self._inferred[key] = {name: tuple(tensor.shape) for name, tensor in outputs.items()}
        return self._inferred[key]

    def _compute(self, shapes, make):
        wires = self._network.inputs
        inputs = {wire.name: make(wire, shapes[wire.name], getattr(torch, wire.dtype)) for wire in wires}
        return simulator.run(self._network, inputs)


class IRuntimeConfig:
    def __init__(self, engine):
        self._fake, self._engine, self._cache = engine._fake, weakref.ref(engine), None
        self.cuda_graph_strategy = engine._trt.CudaGraphStrategy.DISABLED

    def __del__(self):
        if self._engine() is None:
            self._fake.faults.append("use after free: a runtime config outlived its engine")

    _managed = False

    def set_execution_context_allocation_strategy(self, strategy):
        self._managed = strategy.name == "USER_MANAGED"

    def create_runtime_cache(self):
        return IRuntimeCache(self._fake)

    def set_runtime_cache(self, cache=None):
        self._cache = weakref.ref(cache)
        return True


class IRuntimeCache:
    """Holds one line for each set of shapes that kernels were compiled for."""

    _HEADER = b"fake kernels\n"

    def __init__(self, fake):
        self._fake, self._kernels = fake, set()

    def serialize(self):
        with self._fake.lock:
            return memoryview(self._HEADER + b"\n".join(sorted(self._kernels)))

    def deserialize(self, blob):
        if valid := bytes(blob).startswith(self._HEADER):
            self._kernels.update(bytes(blob).splitlines()[1:])
        return valid

    def _need(self, shapes):
        kernel = repr(sorted(shapes.items())).encode()
        with self._fake.lock:
            if kernel not in self._kernels:
                self._fake.happens("compile")
                self._kernels.add(kernel)


class IExecutionContext:
    def __init__(self, engine, config, managed):
        self._engine, self._fake = engine, engine._fake
        self._config = config and weakref.ref(config)
        self._shapes = {wire.name: wire.shape for wire in engine._network.inputs}
        self._addresses = {}
        self._managed, self._memory = managed, None
        self._gpu_bytes = 0 if self._managed else engine.device_memory_size_v2
        self.active_optimization_profile = 0
        self._busy = threading.Lock()
        self._preparing = None  # the thread that has changed something and not yet launched
        self._launched = None  # the shapes of the last launch
        self._last = (None, 0)  # and its place in time
        self._fake.track(self)

    def __del__(self):
        if self._fake.complete.get(self._last[0], 0) < self._last[1]:
            self._fake.faults.append(
                "use after free: a context was destroyed while the GPU may be running it"
            )

    def set_device_memory(self, memory, size):
        if size < self._engine.device_memory_size_v2 or memory % (
            DEVICE_ALIGNMENT if self._fake.thread.contexts else TORCH_ALIGNMENT
        ):
            self._fake.fault("the memory for activations is too small, or misaligned")
        if self._fake.thread.contexts:
            self._fake.memory_at(memory, size)
        self._memory = memory, size

    def set_optimization_profile_async(self, profile_index, stream_handle):
        with self._alone():
            if self._engine._profiles and not 0 <= profile_index < len(self._engine._profiles):
                return self._engine._runtime._refuse("profileIndex < getNbOptimizationProfiles()")
            self._fake.stream(int(stream_handle))
            self._fake.happens("set_optimization_profile")
            self.active_optimization_profile, self._addresses = profile_index, {}
            self._shapes = {wire.name: wire.shape for wire in self._engine._network.inputs}
            return True

    def set_input_shape(self, name, shape):
        if not isinstance(shape, (tuple, list)):
            raise TypeError("shape must be a tuple or a list")
        with self._alone():
            declared = self._engine._wires[name].shape if name in self._shapes else None
            fits = declared is not None and len(shape) == len(declared)
            fits = fits and all(size >= 0 and fixed in (-1, size) for size, fixed in zip(shape, declared))
            profile = (
                self._engine._profiles[self.active_optimization_profile] if self._engine._profiles else {}
            )
            smallest, _, largest = profile.get(name, [shape] * 3)
            fits = fits and all(low <= size <= high for low, size, high in zip(smallest, shape, largest))
            if not fits or not self._fake.happens("set_input_shape"):
                return self._engine._runtime._refuse(
                    "Set dimension does not satisfy any optimization profiles"
                )
            self._shapes[name] = tuple(shape)
            return True

    def infer_shapes(self):
        with self._alone():
            unset = [name for name, shape in self._shapes.items() if -1 in shape]
            try:
                return unset or (self._engine._output_shapes(self._shapes) and [])
            except SimulationError as error:
                self._engine._runtime._refuse(str(error))
                raise RuntimeError("infer_shapes error code: -1") from None

    def get_tensor_shape(self, name):
        with self._alone():
            shapes = self._shapes if name in self._shapes else self._engine._output_shapes(self._shapes)
            return self._engine._trt.Dims(shapes[name])

    def set_tensor_address(self, name, memory):
        with self._alone():
            if name not in self._engine._wires:
                return self._engine._runtime._refuse(f"Given invalid tensor name: {name}")
            if int(memory) % (256 if self._fake.thread.contexts else TORCH_ALIGNMENT):
                self._fake.fault(f"the address of {name} is misaligned")
            self._addresses[name] = int(memory)
            return True

    def execute_async_v3(self, stream_handle):
        with self._alone():
            fake, stream = self._fake, self._fake.stream(int(stream_handle))
            self._preparing = None
            if not stream.handle:
                fake.fault("on the default stream, TensorRT makes the host wait for the GPU")
            if not fake.current == stream.index == self._engine._index:
                fake.fault("the engine, the stream and the current GPU are not the same")
            if not all(self._addresses.get(name) for name in self._engine._wires):
                return self._engine._runtime._refuse("an address is not set")
            if self._managed and self._memory is None:
                return self._engine._runtime._refuse("the context has no memory")
            if any(-1 in shape for shape in self._shapes.values()) or not fake.happens("execute"):
                return self._engine._runtime._refuse("Cuda Runtime (launch failure)")
            for layer in self._engine._network.layers:
                ends = (layer.outputs[0], *layer.sources[:1]) if layer.kind == "KV_CACHE_UPDATE" else ()
                if len({self._addresses[wire.name] for wire in ends}) > 1:
                    fake.fault("the output of a KV cache layer must have the address of its input")
            self._use_config(stream)
            launch = functools.partial(
                _launch, weakref.ref(self), fake, dict(self._shapes), dict(self._addresses)
            )
            if stream.captured is None:
                launch(stream)
                self._launched = dict(self._shapes)
                self._report_times(stream)
            elif self._launched != self._shapes:
                fake.fault("the first launch after a change of shapes must not be captured")
            else:
                stream.captured.append(launch)
            return True

    _profiler = None

    @property
    def profiler(self):
        return self._profiler and self._profiler()

    @profiler.setter
    def profiler(self, profiler):
        if not isinstance(profiler, self._engine._trt.IProfiler):
            raise TypeError("profiler must be an IProfiler")
        self._profiler = weakref.ref(profiler)

    def _report_times(self, stream):
        """Each of the builder's kernels takes `KERNEL_MS`."""
        if self._profiler is not None:
            if self.profiler is None:
                self._fake.fault("use after free: the profiler must outlive the context")
            stream.synchronize()
            for name in self._engine._kernels:
                self.profiler.report_layer_time(name, KERNEL_MS)

    def _use_config(self, stream):
        if self._config is None:
            return
        config = self._config()
        if config is None or (config._cache and config._cache() is None):
            self._fake.fault("use after free: the runtime config and its cache must outlive the context")
        if config._cache:
            config._cache()._need(self._shapes)
        if config.cuda_graph_strategy.name == "WHOLE_GRAPH_CAPTURE" and stream.handle:
            self._fake.happens("launch with RTX graphs")

    @contextlib.contextmanager
    def _alone(self):
        me = threading.get_ident()
        if self._preparing not in (None, me) or not self._busy.acquire(blocking=False):
            self._fake.fault("a context is used by two threads at once")
        try:
            self._preparing = me
            time.sleep(0)  # Let another thread in, if the runtime would.
            yield
        finally:
            self._busy.release()


def _launch(reference, fake, shapes, addresses, stream):
    context = reference()
    if context is None or context._shapes != shapes:
        fake.fault("a graph is replayed after its context was changed or destroyed")
    if not stream.follows(context._last):
        fake.fault("a context is used on two streams at once")
    engine = context._engine
    every_shape = {**shapes, **engine._output_shapes(shapes)}
    sizes = {
        name: math.prod(every_shape[name]) * getattr(torch, wire.dtype).itemsize
        for name, wire in engine._wires.items()
    }
    # Only pycuda's memory is tracked. torch's stands in CPU tensors, and its work runs before they can die.
    tracked = [fake.memory_at(addresses[name], sizes[name]) for name in sizes] if fake.thread.contexts else []
    if any(memory.index != engine._index for memory in tracked):
        fake.fault("memory is on another GPU than the engine")
    copies = [
        moment
        for name, memory in zip(sizes, tracked)
        for (start, stop), moment in memory.copied.items()
        if start < addresses[name] + max(sizes[name], 1) and addresses[name] < stop
    ]
    if not all(map(stream.follows, copies)):
        fake.fault("the engine may run before a copy on another stream has finished")
    references = [weakref.ref(memory) for memory in tracked]

    def tensor_at(wire, shape, dtype):
        if not sizes[wire.name]:
            return torch.empty(shape, dtype=dtype)
        return torch.from_numpy(view(addresses[wire.name], sizes[wire.name])).view(dtype).view(shape)

    activations = context._memory

    def compute():
        if any(memory() is None for memory in references):
            fake.fault("memory was freed before the engine ran: use after free")
        if activations:  # so that a tensor which lies in them is noticed
            view(*activations)[:] = POISON
        outputs = engine._compute(shapes, tensor_at)
        for wire in engine._network.outputs:
            result = outputs[wire.name]
            if result.shape != every_shape[wire.name]:
                fake.fault(f"{wire.name} has shape {tuple(result.shape)}, not {every_shape[wire.name]}")
            tensor_at(wire, result.shape, getattr(torch, wire.dtype)).copy_(result)

    context._last = stream.submit(compute)
