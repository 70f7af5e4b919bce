"""State from call to call, in both runtimes."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import converter
from converter import ConversionError, runtime, to_trt
from converter.runtime.torch import cuda_torch
from tests.cases.case import Net
from tests.cases.streaming import CHUNK, Streaming


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Streaming().eval()


def chunks(seed):
    audio = torch.randn(1, 2, 20, generator=torch.Generator().manual_seed(seed))
    return audio.split([5, 1, 12, 2], -1)


@torch.no_grad()
def expected(model, seed):
    """The whole signal at once."""
    return copy.deepcopy(model)(torch.cat(chunks(seed), -1))


def streams(run, model, seed, device="cpu"):
    found = torch.cat([run(chunk.to(device)).cpu() for chunk in chunks(seed)], 1)
    torch.testing.assert_close(found, expected(model, seed), atol=1e-4, rtol=0)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_chunks_give_the_result_of_the_whole_and_a_reset_starts_again(model, device, cuda_graphs):
    m = to_trt(model, CHUNK).configure(cuda_graphs=cuda_graphs)
    for seed in range(2):
        streams(m, model, seed, device)
        m.reset()
    assert (m.report.inputs, len(m.report.outputs)) == (("x: float32 (1, 2, x_2=1..12)",), 1)


def test_sixteen_threads_on_sixteen_forks(model, device):
    m = to_trt(model, CHUNK, verify=False)

    def work(seed):
        with cuda_torch.cuda.stream(cuda_torch.cuda.Stream()):
            streams(m.fork(), model, seed, device)

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(work, range(16)))


def test_forks_copies_and_other_streams_go_on_from_the_present_state(model, device):
    m, (first, *rest) = to_trt(model, CHUNK, verify=False), chunks(0)
    m(first.to(device))
    for other in (m.fork(), pickle.loads(pickle.dumps(m.fork())).fork(), m):
        with cuda_torch.cuda.stream(cuda_torch.cuda.Stream()):
            found = torch.cat([other(chunk.to(device)).cpu() for chunk in rest], 1)
        torch.testing.assert_close(found, expected(model, 0)[:, 5:], atol=1e-4, rtol=0)


def test_calls_on_one_state_take_turns_and_a_failed_one_changes_nothing(device):
    def count(self, x):
        torch._assert_async((x > 0).all())
        return self.total.add_(x) * 1

    m = to_trt(Net(count, total=torch.zeros(1)).eval(), torch.ones(1))
    one = torch.ones(1, device=device)
    with ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(lambda _: m(one).item(), range(24))) == list(range(1, 25))
    for bad in (-one, one.repeat(2), one.double()):
        with pytest.raises(ConversionError):
            m(bad)
    assert m(one).item() == 25


def test_state_is_saved_as_it_was_at_conversion(model, tmp_path, fake_gpu):
    m = to_trt(model, CHUNK, verify=False)
    m(chunks(0)[0])
    m.save(tmp_path, simulation=True)
    streams(converter.load(tmp_path).simulate, model, 1)
    with runtime.load(tmp_path) as runner:
        assert [end.name for end in (*runner.inputs, *runner.outputs)] == ["x", "output"]
        for seed, stream in enumerate([runner.fork(), runner, runner]):
            streams(lambda x: torch.from_numpy(stream.run({"x": x.numpy()})["output"]), model, seed)  # noqa: B023
            stream.reset()


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"precision": "int8"}, {"io_dtype": "float16"}])
def test_state_in_other_precisions(model, options):
    m = to_trt(model, CHUNK, calibration=[chunk for seed in range(4) for chunk in chunks(seed)], **options)
    dtype = torch.half if "io_dtype" in options else torch.float
    found = torch.cat([m.simulate(chunk.to(dtype)) for chunk in chunks(0)], 1)
    torch.testing.assert_close(found.float(), expected(model, 0), atol=0.03, rtol=0)
