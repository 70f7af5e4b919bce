"""What a real GPU can show with no TensorRT. cuda-bindings is the oracle for our use of the driver."""

import ctypes
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from converter.backend.plugins import torch_op
from converter.capture import capture
from converter.core import gpu
from converter.core.ports import Binding
from converter.core.program import Engine
from converter.runtime.engine import cuda_graph, session
from converter.runtime.torch import cuda_torch
from converter.verification.reference import float32_math

driver = pytest.importorskip("cuda.bindings.driver")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_our_constants_are_the_drivers():
    attribute = driver.CUdevice_attribute
    assert gpu._CAPABILITY_MAJOR == attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    assert gpu._CAPABILITY_MINOR == attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
    assert cuda_graph.NON_BLOCKING == driver.CUstream_flags.CU_STREAM_NON_BLOCKING
    assert cuda_graph._NO_TIMING == driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
    assert cuda_graph._THREAD_LOCAL == driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


@needs_cuda
def test_the_gpu_is_the_one_that_torch_sees():
    found, (major, minor) = gpu.current(), torch.cuda.get_device_capability()
    assert (found.name, found.sm) == (torch.cuda.get_device_name(), f"sm{major}{minor}")
    assert found.cuda[0] * 1000 + found.cuda[1] * 10 == driver.cuDriverGetVersion()[1]
    assert gpu.current(torch.cuda.device_count()) is None


class Copier:
    """In the place of TensorRT's execution context, one copy on the GPU from `x` to `y`."""

    def __init__(self, copy):
        self._copy, self._addresses = copy, {}

    def set_input_shape(self, name, shape):
        self._shape = shape
        return True

    def infer_shapes(self):
        return []

    def get_tensor_shape(self, name):
        return self._shape

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        return self._copy(self._addresses["y"], self._addresses["x"], 4 * self._shape[0], stream)


@pytest.fixture(params=["fake", pytest.param("real", marks=needs_cuda)])
def copy(request):
    """Queues a copy on a stream."""
    if request.param == "real":
        return lambda *arguments: driver.cuMemcpyDtoDAsync(*arguments)[0] == driver.CUresult.CUDA_SUCCESS
    fake = request.getfixturevalue("fake_gpu")

    def on_the_fake(target, source, size, handle):
        def launch(stream):
            stream.submit(lambda: ctypes.memmove(target, source, size))

        stream = fake.stream(handle)
        launch(stream) if stream.captured is None else stream.captured.append(launch)
        return True

    return on_the_fake


@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["plain", "graphs"])
def test_the_torch_runtimes_threads_streams_and_graphs(copy, cuda_graphs, monkeypatch):
    x, y = (Binding(name, "float32", ("n",)) for name in "xy")
    engine, launchers = Engine(b"", (x,), (y,), "tensorrt", "", (), 0, 0, 1), []

    def new_context():
        launchers.append(cuda_graph.Launcher(capture=cuda_graphs))
        return session.Context(engine, Copier(copy), (), launchers[-1], cuda_graphs, None)

    opened = types.SimpleNamespace(
        engine=engine, cuda_graphs=cuda_graphs, new_context=new_context, unload=lambda: None
    )
    monkeypatch.setattr(cuda_torch, "Session", lambda *arguments: opened)
    run = cuda_torch.TorchEngine(engine, cuda_graphs=cuda_graphs, max_contexts=2)
    cuda, device, together = cuda_torch.cuda, cuda_torch.device_of({}), threading.Barrier(8, timeout=60)

    def client(number):
        together.wait()
        with cuda.stream(cuda.Stream() if number % 2 else cuda.current_stream()):
            inputs = [
                torch.full((2**18 + call // 5,), 100.0 * number + call, device=device) for call in range(10)
            ]
            outputs = [run({"x": x}, device)["y"] for x in inputs]
            return all(map(torch.equal, outputs, inputs))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(client, range(8)))
    for _ in range(3):
        assert run({"x": torch.ones(5, device=device)}, device)["y"].tolist() == [1] * 5
    assert not cuda_graphs or any(launcher._graph for launcher in launchers)
    run.close()


@needs_cuda
def test_a_model_on_the_gpu_is_captured_and_left_there():
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.Conv2d(64, 8, 3)).eval().cuda()
    x = torch.randn(2, 3, 32, 32, device="cuda")
    with torch.no_grad(), float32_math("ieee"):
        torch.testing.assert_close(capture(model, x).graph(x.cpu())[0], model(x).cpu(), rtol=1e-4, atol=2e-5)


@needs_cuda
def test_a_plugin_sees_the_engines_memory_as_tensors():
    x = torch.zeros(2, 3, dtype=torch.bfloat16, device="cuda")
    torch_op._view(types.SimpleNamespace(shape=(2, 3), data_ptr=x.data_ptr()), "bfloat16").add_(2)
    assert x.unique().tolist() == [2]


@needs_cuda
def test_the_correlation_kernel():
    pytest.importorskip("triton")
    try:
        from trt_plugins import correlation
    except ImportError:  # a clone that is not installed
        from plugins import correlation

    first, second = torch.randn(2, 2, 3, 5, 7, device="cuda")
    want, settings = correlation.correlation(first, second, 2), correlation.launch(first, second, 2)
    got = torch.empty_like(want)
    correlation.kernel[settings.pop("grid")](first, second, out=got, **settings)
    torch.testing.assert_close(got, want)
