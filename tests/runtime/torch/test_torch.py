import copy
import dataclasses
import gc

import pytest
import torch

from converter import to_trt
from converter.core.errors import DeviceError, FormatError, InputError
from converter.runtime.torch import cuda_torch
from converter.runtime.torch.cuda_torch import TorchEngine, device_of
from tests.runtime import programs

graphs = pytest.mark.parametrize("cuda_graphs", [False, True], ids=["plain", "graphs"])


def doubler(*arguments, cuda_graphs=False, max_contexts=4):
    engine = programs.double(*arguments).engines[0]
    return TorchEngine(engine, cuda_graphs=cuda_graphs, max_contexts=max_contexts)


@graphs
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda data: data[:12].view(3, 4), id="contiguous"),
        pytest.param(lambda data: data[:12].view(4, 3).T, id="transposed"),
        pytest.param(lambda data: data[1:13].view(3, 4), id="misaligned"),
        pytest.param(lambda data: data[:4].expand(3, 4), id="expanded"),
        pytest.param(lambda data: torch._neg_view(data[:12].view(3, 4)), id="negated lazily"),
        pytest.param(lambda data: data[:12].view(3, 4).requires_grad_(), id="requires grad"),
        pytest.param(lambda data: data.new_empty(0, 4), id="empty"),
    ],
)
def test_any_layout_gives_the_right_values(device, make, cuda_graphs):
    x = make(torch.arange(16.0, device=device))
    result = doubler(cuda_graphs=cuda_graphs)({"x": x}, device)["twice"]
    torch.testing.assert_close(result, x * 2, rtol=0, atol=0)
    assert not result.requires_grad


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int64"])
def test_a_scalar_of_each_dtype(device, dtype):
    x = torch.tensor(21, dtype=getattr(torch, dtype), device=device)
    torch.testing.assert_close(doubler(dtype, ())({"x": x}, device)["twice"], x * 2)


@graphs
def test_an_engine_with_no_inputs(device, cuda_graphs):
    engine = TorchEngine(programs.constant().engines[0], cuda_graphs=cuda_graphs)
    assert engine({}, device_of({}))["scale"].tolist() == [[1, 2, 3, 4]]


def test_contiguous_inputs_and_outputs_are_not_copied(fake_gpu):
    engine, x = doubler(), torch.ones(2, 4)
    result = engine({"x": x}, x.device)["twice"]
    assert fake_gpu.contexts[0]._addresses == {"x": x.data_ptr(), "twice": result.data_ptr()}


def test_graph_buffers_made_in_inference_mode_serve_calls_outside_it(device):
    engine, x = doubler(cuda_graphs=True), torch.ones(2, 4, device=device)
    with torch.inference_mode():
        engine({"x": x}, device)
    assert engine({"x": x * 3}, device)["twice"].unique().tolist() == [6]


def test_it_runs_on_the_current_stream(fake_gpu):
    engine, stream = doubler(), fake_gpu.torch_cuda.Stream()
    with fake_gpu.torch_cuda.stream(stream):
        engine({"x": torch.ones(2, 4)}, torch.device("cpu"))
    assert fake_gpu.contexts[0]._last == (stream.cuda_stream, 1)


@graphs
def test_streams_take_turns_on_one_context(device, cuda_graphs):
    cuda, engine = cuda_torch.cuda, doubler(cuda_graphs=cuda_graphs, max_contexts=1)
    results = []
    for value, stream in enumerate([cuda.Stream(), cuda.Stream()] * 3):
        with cuda.stream(stream):
            results.append(engine({"x": torch.full((2, 4), float(value), device=device)}, device)["twice"])
    cuda.synchronize()
    assert [result.unique().item() for result in results] == [0, 2, 4, 6, 8, 10]


@pytest.mark.parametrize(("wait", "contexts"), [(True, 1), (False, 2)])
def test_a_second_stream_gets_its_own_context_only_while_the_first_is_busy(fake_gpu, wait, contexts):
    cuda, engine, x = fake_gpu.torch_cuda, doubler(), torch.ones(2, 4)
    engine({"x": x}, x.device)
    if wait:
        cuda.synchronize()
    with cuda.stream(cuda.Stream()):
        engine({"x": x}, x.device)
    assert len(fake_gpu.contexts) == contexts


def test_nothing_is_loaded_before_a_call_or_after_close_or_collection(fake_gpu):
    engine, x = doubler(), torch.ones(2, 4)
    assert not fake_gpu.counts["deserialize"]
    engine({"x": x}, x.device)
    engine.close()
    assert fake_gpu.alive() == []
    assert engine({"x": x}, x.device)["twice"].sum() == 16
    del engine
    gc.collect(0)
    assert fake_gpu.alive() == []


def test_a_copy_has_its_own_contexts(fake_gpu):
    m, x = to_trt(torch.nn.ReLU().eval(), (2, 4), verify=False), torch.ones(2, 4)
    m(x)
    twin = copy.deepcopy(m)
    assert twin(x).sum() == 8
    assert len(fake_gpu.contexts) == 2


def test_the_weight_budget_is_set_before_any_context(fake_gpu):
    streaming = dataclasses.replace(programs.two_inputs().engines[0], weight_budget=4)
    engine, x = TorchEngine(streaming, cuda_graphs=True), torch.ones(2, 4)
    engine({"x": x, "y": x}, x.device)
    assert fake_gpu.contexts[0]._engine.weight_streaming_budget_v2 == 4
    assert not fake_gpu.counts["launch with RTX graphs"]
    engine.close()
    fake_gpu.fail["budget"] = 2
    with pytest.raises(DeviceError, match="could not keep 4 bytes of weights"):
        engine({"x": x, "y": x}, x.device)


def test_torchs_cache_is_emptied_when_a_context_does_not_fit(fake_gpu):
    fake_gpu.fail["context"] = 1
    assert doubler()({"x": torch.ones(2, 4)}, torch.device("cpu"))["twice"].sum() == 16
    assert fake_gpu.counts["empty_cache"] == 1


def test_a_description_that_differs_from_the_plan_is_refused(device):
    engine = programs.double().engines[0]
    halved = (dataclasses.replace(engine.outputs[0], dtype="float16"),)
    with pytest.raises(FormatError, match="twice: FLOAT"):
        TorchEngine(dataclasses.replace(engine, outputs=halved))(
            {"x": torch.ones(2, 4, device=device)}, device
        )


def test_torchs_own_graph_capture_is_refused(fake_gpu):
    fake_gpu.torch_cuda.capturing = True
    with pytest.raises(DeviceError, match="cuda_graphs=True"):
        doubler()({"x": torch.ones(2, 4)}, torch.device("cpu"))


def test_inputs_must_be_on_one_gpu(device):
    here, elsewhere = torch.ones(1, device=device), torch.ones(1, device="meta")
    assert device_of({"x": here, "y": here}) == device
    assert cuda_torch.to_device(torch.ones(1)).device == device
    for inputs in {"x": here, "y": elsewhere}, {"y": elsewhere}:
        with pytest.raises(InputError, match="'y' is on meta"):
            device_of(inputs)


def test_without_a_gpu_the_error_points_to_simulate(no_gpu):
    with pytest.raises(DeviceError, match=r"no NVIDIA driver.*m\.simulate"):
        device_of({"x": torch.ones(1)})
    assert not cuda_torch.usable(programs.double().engines[0])


def test_an_engine_for_another_gpu(fake_gpu):
    engine = programs.double().engines[0]
    other = dataclasses.replace(engine, targets=("sm120",))
    assert cuda_torch.usable(engine) and not cuda_torch.usable(other)
    with pytest.raises(DeviceError, match=r"built for sm120.*target='sm86'"):
        TorchEngine(other)({"x": torch.ones(2, 4)}, torch.device("cpu"))
