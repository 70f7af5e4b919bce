"""A stand-in for the GPU, under which the real runtime code runs on a machine that has none.

Only the device is replaced: the CUDA driver, `torch.cuda`, pycuda, and TensorRT's `Runtime` with the objects
it makes. The builder is real. CPU tensors stand in for CUDA ones.

It computes with the simulator, through the pointers that it is given. It fails a test for a context used by
two threads or streams at once, memory used after it was freed, a misaligned address, a launch on the default
stream, or a stale CUDA graph. It refuses shapes outside the range of an engine that was converted while it
was in place. With pycuda, its work runs only when the host waits for it, so an early read gets wrong numbers.
It cannot tell when a torch tensor is freed.

It was checked against the headers and the Python bindings of TensorRT 10.3 and 11.1, the docstrings of
TensorRT-RTX 1.7, and pycuda's source.
"""

import contextlib
import functools
import gc
import os
import sys
import types
import weakref
from unittest import mock

from converter import simulator
from converter.api import benchmarking
from converter.building.builder import Builder
from converter.core import _trt, gpu
from converter.core.program import Engine
from converter.runtime.engine.kernel_cache import VARIABLE
from converter.runtime.engine.pool import Pool
from converter.runtime.serialization import store
from converter.runtime.torch import cuda_torch

from . import trt_runtime
from .device import Device, Fault
from .libcuda import LibCuda
from .pycuda_driver import Driver
from .torch_cuda import TorchCuda, TorchEvent

__all__ = ["FakeGpu", "Fault", "installed"]


class FakeGpu(Device):
    def __init__(self):
        super().__init__()
        self.libcuda, self.pycuda, self.torch_cuda = LibCuda(self), Driver(self), TorchCuda(self)
        #: By plan. Profiles are known only for what `Builder` built while the fake was in place.
        self.networks, self.profiles = {}, {}
        #: By plan, the builder's figures for activations and weights.
        self.figures = {}
        #: By plan, the names of the kernels that the builder listed.
        self.kernels = {}

    @property
    def contexts(self):
        return self.alive(trt_runtime.IExecutionContext)

    def learn(self, folder):
        """Be able to run the engines of a folder that was saved with its simulation."""
        with store.opened(folder) as saved:
            for engine, blob in zip(saved.program().engines, saved.simulation(), strict=True):
                self.networks[engine.plan] = simulator.loads(blob)

    def network_of(self, plan):
        """A plan cannot be opened without a GPU, so this finds the network that it was built from."""
        if plan not in self.networks:
            for thing in gc.get_objects():  # built before the fake was installed
                if type(thing) is Engine and thing.network is not None and thing.plan == plan:
                    self.networks[plan] = thing.network
        if plan not in self.networks:
            raise LookupError("The fake GPU has no network for this plan: keep it, or call learn(folder).")
        return self.networks[plan]

    def do_nothing(self):
        """A context manager under which the device does no work and no checks, to time the runtime alone."""
        stack = contextlib.ExitStack()
        for owner, name, replacement in [
            (trt_runtime.IExecutionContext, "set_tensor_address", lambda self, name, memory: True),
            (trt_runtime.IExecutionContext, "execute_async_v3", lambda self, stream_handle: True),
            (LibCuda, "cuEventRecord", lambda self, event, stream: 0),
            (LibCuda, "cuStreamWaitEvent", lambda self, stream, event, flags: 0),
            (TorchEvent, "record", lambda self, stream: None),
        ]:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        return stack


@contextlib.contextmanager
def installed(kernel_cache=""):
    """Put the fake in place. On leaving, raise if anything was done that a real GPU would not bear."""
    fake = FakeGpu()
    make_engine, build = Engine.__init__, Builder.build

    def remember(engine, *arguments, **keywords):
        make_engine(engine, *arguments, **keywords)
        fake.figures[engine.plan] = engine.activation_bytes, engine.weight_bytes
        if engine.kernels:
            fake.kernels[engine.plan] = [kernel.name for kernel in engine.kernels]
        if engine.network is not None:
            fake.networks.setdefault(engine.plan, engine.network)

    def build_and_remember(builder, inputs, outputs, *profiles, data=None):
        engine = build(builder, inputs, outputs, *profiles, data=data)
        if data is not None:
            fake.networks[engine.plan] = data
        fake.profiles[engine.plan] = [profile.shapes for profile in profiles]
        return engine

    patches = [
        mock.patch.object(gpu, "_driver", lambda: fake.libcuda),
        mock.patch.object(Engine, "__init__", remember),
        mock.patch.object(Builder, "build", build_and_remember),
        mock.patch.multiple(
            cuda_torch, cuda=fake.torch_cuda, _DEVICE_TYPE="cpu", _ALIGNMENT=trt_runtime.TORCH_ALIGNMENT
        ),
        mock.patch.object(benchmarking, "cuda", fake.torch_cuda),
        mock.patch.dict(os.environ, {VARIABLE: str(kernel_cache)}),
        _module("pycuda", types.ModuleType("pycuda")),
        _module("pycuda.driver", fake.pycuda),
        _closing_pools(),
    ]
    if _trt.installed("rtx"):
        trt = _trt.backend("rtx").trt
        patches.append(mock.patch.object(trt, "Runtime", functools.partial(trt_runtime.Runtime, fake, trt)))
    # Standard TensorRT's builder needs a real GPU, so conversions under the fake must not choose it.
    is_installed = _trt.installed
    patches.append(mock.patch.object(_trt, "installed", lambda name: name == "rtx" and is_installed(name)))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield fake
    if fake.counts["push"] != fake.counts["pop"]:
        fake.faults.append("a pycuda context was left pushed, which aborts the process")
    fake.networks.clear()
    if fake.faults:
        raise Fault("; ".join(fake.faults))


@contextlib.contextmanager
def _module(name, module):
    before = sys.modules.get(name)
    sys.modules[name] = module
    try:
        yield
    finally:
        sys.modules.pop(name)
        if before is not None:
            sys.modules[name] = before


@contextlib.contextmanager
def _closing_pools():
    """Unload what was loaded on the fake before it goes, as a converted model may outlive it."""
    owners = weakref.WeakSet()
    clear_after = Pool.clear_after

    def note(pool, owner):
        owners.add(owner)
        clear_after(pool, owner)

    with mock.patch.object(Pool, "clear_after", note):
        try:
            yield
        finally:
            for owner in list(owners):
                owner.close()
                getattr(owner, "_pools", {}).clear()
