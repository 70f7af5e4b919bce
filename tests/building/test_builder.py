"""What the builder must bear on a GPU. TensorRT really builds, and the tests say what it would there."""

import pytest

from converter import simulator
from converter.building import builder
from converter.core import _trt
from converter.core.errors import BuildError, DeviceError
from converter.core.options import Options
from converter.core.ports import Binding
from converter.core.profile import Profile
from tests.fake_device.trt_runtime import ACTIVATION_BYTES
from tests.runtime import programs

pytestmark = pytest.mark.skipif(not _trt.installed("rtx"), reason="needs TensorRT-RTX")

SKIPPED = "Error Code: 9: Skipping tactic 0xaa15e43058248292 due to exception canImplement1"
NO_MEMORY = "[resizingAllocator.cpp::allocate::75] Error Code 2: OutOfMemory (Requested size was 4096 bytes.)"
FATAL = "Error Code 10: Internal Error (Could not find any implementation for node exp)"


def exponential():
    made = builder.Builder(Options(backend="rtx"))
    trt, network = made.backend.trt, made.network
    y = network.add_unary(network.add_input("x", trt.float32, (4,)), trt.UnaryOperation.EXP).get_output(0)
    y.name = "y"
    network.mark_output(y)
    return made


def build(made, *errors):
    trt = made.backend.trt
    for error in errors:
        builder._listeners(trt)[1].report_error(trt.ErrorCodeTRT.INTERNAL_ERROR, error)
    return made.build([Binding("x", "float32", (4,))], [Binding("y", "float32", (4,))], Profile())


def test_kernels_that_failed_their_trial_do_not_fail_the_build(no_gpu):
    assert build(exponential(), SKIPPED, NO_MEMORY).plan


def test_nor_do_they_hide_the_error_that_did(no_gpu):
    with pytest.raises(BuildError, match=r"for SM 80 and later could not build the network: Internal Error"):
        build(exponential(), SKIPPED, SKIPPED, FATAL)


def test_a_build_that_ran_out_of_memory_says_so(no_gpu):
    with pytest.raises(BuildError, match=r"any implementation.*\n.*out of memory"):
        build(exponential(), NO_MEMORY, FATAL)


@pytest.fixture
def unheard(monkeypatch):
    """The log goes to a logger that is not the builder's own."""
    trt = _trt.backend("rtx").trt
    listeners = programs.logger(trt), builder._listeners(trt)[1]
    monkeypatch.setattr(builder, "_listeners", lambda trt: listeners)


def test_memory_that_was_not_logged_is_read_from_the_engine(fake_gpu, unheard):
    made = exponential()
    network = simulator.read(made.network, made.backend.trt)
    fake_gpu.network_of = lambda plan: network
    engine = build(made)
    assert (engine.activation_bytes, engine.weight_bytes) == (ACTIVATION_BYTES, len(engine.plan))
    (kernel,) = made.with_kernels(engine, Profile()).kernels
    assert (kernel.name, kernel.read_bytes, kernel.written_bytes) == ("PWN(exp)", 16, 16)
    assert fake_gpu.alive() == []


def test_without_a_gpu_it_is_not_guessed(no_gpu, unheard):
    with pytest.raises(BuildError, match="did not log"):
        build(exponential())


def test_the_target_is_the_gpu_that_the_thread_has_chosen(fake_gpu):
    fake_gpu.gpus[1] = ("RTX 4090", 8, 9)
    with fake_gpu.torch_cuda.device(1):
        assert exponential().targets == ("sm89",)
    assert exponential().targets == ("sm86",)


def test_a_gpu_that_rtx_lacks_points_to_standard_tensorrt(fake_gpu):
    fake_gpu.gpus[0] = ("H100", 9, 0)
    with pytest.raises(DeviceError, match="pip install tensorrt"):
        exponential()
