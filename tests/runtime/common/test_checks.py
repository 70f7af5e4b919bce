import dataclasses

import pytest

from converter.core import gpu
from converter.core.errors import InputError
from converter.core.gpu import Gpu
from converter.core.ports import Binding
from converter.core.program import Method
from converter.core.sizes import Guard, Range
from converter.runtime.common.input_checks import bind_axes

METHOD = Method.of(
    inputs=(Binding("x", "float32", ("batch", 3, "width")), Binding("mask", "bool", ("batch",))),
    outputs=(),
    steps=(),
    axes={"batch": Range(1, 2, 8), "width": Range(4, 8, 64)},
    guards=(Guard("48 % (width - 4) == 0", "model.py:7"),),
)
GOOD = {"mask": (2,), "x": (2, 3, 8)}


def test_axes_are_bound_and_a_caller_cannot_spoil_what_is_remembered():
    bind_axes(METHOD, GOOD).clear()
    assert bind_axes(METHOD, GOOD) == {"batch": 2, "width": 8}


def test_what_passed_one_program_is_checked_again_for_another():
    for _ in range(20):  # Each new program is likely to get the address of the last.
        bind_axes(dataclasses.replace(METHOD), GOOD)
        with pytest.raises(InputError):
            bind_axes(dataclasses.replace(METHOD, guards=(Guard("width > 8", ""),)), GOOD)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": (3, 8)}, "3 dimensions, not 2"),
        ({"x": (2, 4, 8)}, "axis 1 is fixed at 3"),
        ({"x": (2, 3, 65)}, r"\(batch=1\.\.8, 3, width=4\.\.64\): axis 2 must be from 4 to 64"),
        ({"x": (0, 3, 8)}, "from 1 to 8"),
        ({"mask": (3,)}, "axis 0 of 'x' is 2 and axis 0 of 'mask' is 3"),
        ({"x": (2, 3, 9)}, r"width=9.*model\.py:7"),
        ({"x": (2, 3, 4)}, r"width=4.*model\.py:7"),
        ({"y": ()}, "no input 'y'"),
    ],
)
def test_a_bad_shape_is_explained_every_time(shapes, message):
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            bind_axes(METHOD, GOOD | shapes)


def test_the_gpu_is_read_from_the_driver(fake_gpu):
    fake_gpu.gpus[1], fake_gpu.cuda_version = ("RTX 5090", 12, 0), 13020
    assert gpu.current(1) == Gpu("RTX 5090", "sm120", (13, 2))
    assert gpu.current(2) is None
    assert gpu.current().sm == "sm86"
    with fake_gpu.torch_cuda.device(1):
        assert (gpu.current().sm, gpu.current(0).sm) == ("sm120", "sm86")
    fake_gpu.gpus.clear()
    assert "CUDA_ERROR_NO_DEVICE" in gpu.why_not("rtx", (), gpu.current())


@pytest.mark.parametrize(
    ("backend", "targets", "sm", "cuda", "cure"),
    [
        ("rtx", (), "sm86", 13, None),
        ("rtx", ("sm75", "sm89"), "sm75", 13, None),
        ("tensorrt", ("sm90",), "sm90", 13, None),
        ("rtx", (), "sm75", 13, "target='sm75'"),
        ("rtx", (), "sm90", 13, "pip install tensorrt"),
        ("rtx", (), "sm86", 11, "driver is too old"),
        ("rtx", (), "sm90", 12, '".[cu12]"'),
        ("tensorrt", ("sm80",), "sm90", 13, "target='sm90'"),
    ],
)
def test_what_runs_where(backend, targets, sm, cuda, cure):
    reason = gpu.why_not(backend, targets, Gpu("Some GPU", sm, (cuda, 0)))
    assert reason is None if cure is None else cure in reason
