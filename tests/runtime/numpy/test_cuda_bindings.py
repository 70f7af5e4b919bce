"""Without pycuda, the NumPy runtime goes through NVIDIA's bindings."""

import ctypes
import gc
import inspect
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

from converter import DeviceError, Input, runtime, to_trt
from tests.fake_device.device import Memory
from tests.fake_device.pycuda_driver import Error

real = pytest.importorskip("cuda.bindings.driver")
_STATUS = real.CUresult


class Bindings:
    """`cuda.bindings.driver` on the fake GPU, with handles where pycuda has objects."""

    __spec__ = None

    def __init__(self, fake):
        self._driver, self._thread, self.live = fake.pycuda, fake.thread, {}

    def _keep(self, handle, thing):
        self.live[handle] = thing
        return handle

    def _free(self, handle):
        assert self._thread.contexts, "nothing can be freed without a context"
        del self.live[handle]

    def _host(self, address, size):
        return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)

    def __getattr__(self, name):
        driver, live = self._driver, self.live
        function = {
            "cuInit": driver.init,
            "cuDeviceGet": driver.Device,
            "cuDevicePrimaryCtxRetain": lambda device: device.retain_primary_context(),
            "cuCtxPushCurrent": lambda context: context.push(),
            "cuCtxPopCurrent": lambda: self._thread.contexts[-1].pop(),
            "cuCtxGetCurrent": lambda: self._thread.contexts[-1],
            "cuMemAlloc": lambda size: self._keep(int(made := driver.mem_alloc(size)), made),
            "cuMemHostAlloc": lambda size, flags: self._keep(
                (made := driver.pagelocked_empty(size, np.uint8)).ctypes.data, made
            ),
            "cuStreamCreate": lambda flags: self._keep((made := driver.Stream(flags)).handle, made),
            "cuEventCreate": lambda flags: self._keep(id(made := driver.Event()), made),
            "cuMemcpyHtoDAsync": lambda to, at, size, stream: driver.memcpy_htod_async(
                to, self._host(at, size), live[stream]
            ),
            "cuMemcpyDtoHAsync": lambda to, at, size, stream: driver.memcpy_dtoh_async(
                self._host(to, size), at, live[stream]
            ),
            "cuStreamSynchronize": lambda stream: live[stream].synchronize(),
            "cuStreamWaitEvent": lambda stream, event, flags: live[stream].wait_for_event(live[event]),
            "cuEventRecord": lambda event, stream: live[event].record(live[stream]) and None,
            **dict.fromkeys(("cuMemFree", "cuMemFreeHost", "cuStreamDestroy", "cuEventDestroy"), self._free),
        }[name]

        def call(*arguments):
            inspect.signature(getattr(real, name)).bind(*arguments)
            try:
                result = function(*arguments)
            except Error:
                return _STATUS.CUDA_ERROR_OUT_OF_MEMORY, None
            return (_STATUS.CUDA_SUCCESS,) if result is None else (_STATUS.CUDA_SUCCESS, result)

        return call


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def bindings(request, monkeypatch, _fake_machine):
    fake = request.getfixturevalue("fake_gpu") if request.param == "fake" else _fake_machine
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pycuda.driver", None)
        if fake:
            patch.setitem(sys.modules, "cuda.bindings.driver", api := Bindings(fake))
        yield types.SimpleNamespace(fake=fake, live=api.live if fake else {})


@pytest.mark.filterwarnings("ignore::converter.ConversionWarning")
@pytest.mark.parametrize("options", [{}, {"gpu_budget": "3MiB"}], ids=["whole", "tiles"])
def test_a_model_runs_and_frees_all_it_took(bindings, options, tmp_path):
    model, x = nn.Sequential(nn.MaxPool2d(8), nn.Tanh()).eval(), torch.randn(1, 1, 1024, 1024)
    m = to_trt(model, x, verify=False, **options)
    m.save(tmp_path)
    with runtime.load(tmp_path) as loaded:
        np.testing.assert_allclose(loaded.run({"input": x.numpy()})["output"], model(x), atol=1e-5)
        assert bindings.live or not bindings.fake
    gc.collect()
    assert not bindings.live and not (bindings.fake and bindings.fake.alive(Memory))


def test_an_error_is_named(tmp_path, fake_gpu, monkeypatch):
    m = to_trt(nn.Tanh().eval(), Input((4,)))
    m.save(tmp_path)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pycuda.driver", None)
        patch.setitem(sys.modules, "cuda.bindings.driver", Bindings(fake_gpu))
        patch.setattr(
            fake_gpu, "happens", lambda event, real=fake_gpu.happens: event != "allocate" and real(event)
        )
        with runtime.load(tmp_path) as loaded, pytest.raises(DeviceError, match="CUDA_ERROR_OUT_OF_MEMORY"):
            loaded.run({"input": np.zeros(4, np.float32)})
