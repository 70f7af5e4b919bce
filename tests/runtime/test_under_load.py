"""What both runtimes promise to a server."""

import contextlib
import gc
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from converter.core import _trt
from converter.core.errors import DeviceError
from converter.runtime.torch import cuda_torch
from tests.fake_device.trt_runtime import IExecutionContext

from . import programs

on_the_fake = pytest.mark.parametrize("device", ["fake"], indirect=True)


class OnTensors:
    """`TorchEngine`, called like the other runtime. Every other thread has a stream of its own."""

    def __init__(self, device, **options):
        self._engine, self._device = (
            cuda_torch.TorchEngine(programs.two_inputs().engines[0], **options),
            device,
        )
        self._streams = {}
        self.close = self._engine.close

    def run(self, inputs):
        cuda, thread = cuda_torch.cuda, threading.get_ident()
        if thread not in self._streams:
            self._streams[thread] = cuda.Stream() if len(self._streams) % 2 else cuda.current_stream()
        with cuda.stream(self._streams[thread]):
            tensors = {name: torch.tensor(array, device=self._device) for name, array in inputs.items()}
            return {
                name: tensor.cpu().numpy() for name, tensor in self._engine(tensors, self._device).items()
            }


@pytest.fixture(params=["torch", "numpy"])
def start(request, device):
    if request.param == "torch":
        return lambda **options: OnTensors(device, **options)
    load = request.getfixturevalue("load")
    return lambda **options: load(programs.two_inputs(), **options)


@pytest.fixture
def like_standard_tensorrt(monkeypatch):
    """Standard TensorRT has no graphs of its own, so the runtime captures them."""
    monkeypatch.setattr(_trt.Backend, "compiles_at_run_time", False)


def overlap_calls(fake_gpu, monkeypatch, contexts):
    """Have each call last until so many contexts were asked for, however the threads are scheduled."""
    execute, deadline = IExecutionContext.execute_async_v3, time.monotonic() + 60

    def slowly(context, stream_handle):
        while fake_gpu.counts["context"] < contexts and time.monotonic() < deadline:
            time.sleep(0.001)
        return execute(context, stream_handle)

    monkeypatch.setattr(IExecutionContext, "execute_async_v3", slowly)


def check(model, batch, seed=0):
    inputs, expected = programs.arrays(batch, seed)
    np.testing.assert_equal(model.run(inputs), expected)


def hammer(model):
    together = threading.Barrier(16, timeout=60)

    def client(number):
        calls = [programs.arrays(1 + (number + call // 3) % 16, 100 * number + call) for call in range(6)]
        together.wait()
        # Compared only once all are made, so an output that a later call overwrote would show.
        np.testing.assert_equal(
            [model.run(inputs) for inputs, _ in calls], [expected for _, expected in calls]
        )

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(client, range(16)))


@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["plain", "graphs"])
def test_16_threads_get_their_own_answers(start, cuda_graphs):
    hammer(start(cuda_graphs=cuda_graphs))


@on_the_fake
@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["plain", "captured graphs"])
def test_the_pool_is_bounded_and_close_frees_everything(
    start, fake_gpu, like_standard_tensorrt, cuda_graphs, monkeypatch
):
    model = start(max_contexts=3, cuda_graphs=cuda_graphs)
    overlap_calls(fake_gpu, monkeypatch, 3)
    hammer(model)
    assert (fake_gpu.counts["deserialize"], fake_gpu.counts["context"]) == (1, 3)
    with ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(model.close).result()
    assert fake_gpu.alive() == []


@on_the_fake
def test_close_waits_for_calls_under_way(start, fake_gpu):
    model, running = start(), threading.Semaphore(0)

    def client(number):
        try:
            for _ in range(10):
                check(model, 2, number)
                running.release()
        except DeviceError as error:
            assert "closed" in str(error)

    with ThreadPoolExecutor(4) as threads:
        results = threads.map(client, range(4))
        assert running.acquire(timeout=60)
        model.close()
        list(results)
    model.close()
    assert fake_gpu.alive() == []


@on_the_fake
def test_threads_share_the_contexts_that_fit(start, fake_gpu, monkeypatch):
    model = start()
    check(model, 1)
    fake_gpu.fail["context"] = 10**6
    overlap_calls(fake_gpu, monkeypatch, 2)
    hammer(model)
    attempts = fake_gpu.counts["context"]
    hammer(model)
    assert len(fake_gpu.contexts) == 1 < attempts == fake_gpu.counts["context"]


@on_the_fake
@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["plain", "graphs"])
def test_a_failed_call_leaves_the_runtime_usable(start, fake_gpu, cuda_graphs):
    model = start(max_contexts=1, cuda_graphs=cuda_graphs)
    steps = {"set_input_shape": "optimization profiles", "execute": "launch failure"}
    if not isinstance(model, OnTensors):
        steps |= {"allocate": "out of memory", "synchronize": "launch failure"}
    for step, message in steps.items():
        check(model, 1)
        fake_gpu.fail[step] = 1
        with pytest.raises(DeviceError, match=message):
            check(model, 5)
    check(model, 5)
    model.close()
    assert fake_gpu.alive() == []


@on_the_fake
def test_graphs_are_replayed_and_captured_again_for_a_new_shape(start, fake_gpu, like_standard_tensorrt):
    model = start(cuda_graphs=True, max_contexts=1)
    for seed, batch in enumerate([2, 2, 2, 2, 3, 3, 3]):
        check(model, batch, seed)
    assert (fake_gpu.counts["capture"], fake_gpu.counts["replay"]) == (2, 5)


@on_the_fake
def test_an_engine_that_cannot_be_captured_runs_without_a_graph(start, fake_gpu, like_standard_tensorrt):
    model = start(cuda_graphs=True)
    fake_gpu.fail["capture"] = 1
    for seed in range(4):
        check(model, 2, seed)
    assert (fake_gpu.counts["capture"], fake_gpu.counts["replay"]) == (1, 0)


@on_the_fake
def test_nvidias_plugins_are_registered_before_an_engine_is_loaded(
    start, fake_gpu, like_standard_tensorrt, monkeypatch
):
    loaded = []
    monkeypatch.setattr(
        _trt.backend("rtx").trt,
        "init_libnvinfer_plugins",
        lambda logger, namespace: loaded.append(fake_gpu.counts["deserialize"]),
    )
    check(start(), 2)
    assert loaded == [0]


@on_the_fake
def test_rtx_makes_its_own_graphs_off_the_default_stream(start, fake_gpu):
    check(start(cuda_graphs=True), 2)
    assert (fake_gpu.counts["launch with RTX graphs"], fake_gpu.counts["capture"]) == (1, 0)


def held(fake):
    """What is held on the GPU, and how many objects Python holds."""
    while gc.collect():  # What earlier tests left can take several rounds.
        pass
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # It keeps names that C++ looked up.
    if fake is None:
        torch.cuda.synchronize()
        # Other workers change the free memory at times of their own.
        free = 0 if "PYTEST_XDIST_WORKER" in os.environ else torch.cuda.mem_get_info()[0] >> 24
        return (torch.cuda.memory_allocated(), free), sys.getallocatedblocks()
    return (fake.allocated, len(fake.alive())), sys.getallocatedblocks()


def test_memory_is_flat_over_10000_calls(request, start, device, _fake_machine):
    model, inputs = start(), [programs.arrays(batch)[0] for batch in (16, 1, 5, 9)]

    def run(count):
        for call in range(count):
            model.run(inputs[call // 25 % len(inputs)])

    run(100)
    with contextlib.ExitStack() as stack:
        fake = _fake_machine or (request.getfixturevalue("fake_gpu") if device.type == "cpu" else None)
        if fake:  # It goes on allocating and copying, but skips the arithmetic.
            stack.enter_context(fake.do_nothing())
        on_gpu, objects = held(fake)
        run(10_000)
        on_gpu_now, objects_now = held(fake)
        assert on_gpu_now == on_gpu and objects_now < objects + 200
