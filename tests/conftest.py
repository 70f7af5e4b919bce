"""Fixtures for the device. Imports are inside them, so that collecting a test needs no torch."""

import gc
import os
import sys
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # there is a worker for each core already
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--fake-gpu", metavar="KIND", help="run the tests marked `gpu` on a fake t4, rtx4090, h100 or orin"
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file's tests share converted models and servers, so they go to one worker."""
    from xdist.scheduler import LoadFileScheduling

    return LoadFileScheduling(config, log)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = set((Path(__file__).parent / "slow.txt").read_text().splitlines())
    for item in items:
        if item.nodeid in slow:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Each collection would otherwise walk all that the tests' libraries have imported."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("fake_gpu"):
        from converter.api.doctor.installation import why_no_self_test
        from converter.core import gpu

        if gpu.current() is None:
            pytest.skip("needs a GPU")
        if reason := why_no_self_test():  # A skip would look like a pass to whoever has the GPU.
            pytest.fail(reason, pytrace=False)


@pytest.fixture(autouse=True, scope="session")
def _fake_machine(pytestconfig, _private_kernel_cache):
    """With --fake-gpu, a fake is this machine's GPU throughout, as a real one would be."""
    if kind := pytestconfig.getoption("fake_gpu"):
        from tests.fake_device.machines import machine

        with machine(kind) as fake:
            yield fake
    else:
        yield None


@pytest.fixture(autouse=True, scope="session")
def _private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRT_CONVERTER_KERNEL_CACHE", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _invariants_after_each_pass():
    from converter.passes import order
    from tests.passes.invariants import checked

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "PASSES", tuple(map(checked, order.PASSES)))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    """A test draws the same numbers whichever tests ran before it."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture
def fake_gpu():
    """A fake GPU, on which CPU tensors stand in for CUDA ones. The test fails if it is misused."""
    from tests import fake_device

    with fake_device.installed() as fake:
        yield fake


@pytest.fixture
def no_gpu(monkeypatch):
    """A machine with no NVIDIA driver, whatever this one has."""
    import torch

    from converter.core import gpu

    monkeypatch.setattr(gpu, "_driver", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def device(request, _fake_machine):
    """The `torch.device` to put inputs on. The test runs on the fake GPU, and on any real one."""
    import torch

    if request.param == "fake":
        request.getfixturevalue("fake_gpu")
    elif _fake_machine is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
