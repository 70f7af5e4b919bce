import dataclasses
import subprocess
import sys

import numpy as np
import pytest

from converter import runtime
from converter.core.errors import ConversionWarning, DeviceError, InputError
from converter.core.gpu import Gpu
from converter.core.ports import Binding
from converter.core.program import Program, TorchPiece
from converter.runtime.engine import session
from converter.runtime.engine.kernel_cache import VARIABLE
from converter.runtime.serialization import store
from tests.runtime import programs


def with_engine(program, **changes):
    return program.with_steps(lambda step: dataclasses.replace(step, **changes))


def test_it_runs_any_batch_and_any_layout(load):
    model = load(programs.two_inputs())
    assert [binding.name for binding in model.inputs + model.outputs] == ["x", "y", "total", "greater"]
    for batch in 3, 0, 16, 1:
        inputs, expected = programs.arrays(batch)
        inputs = {"y": np.asfortranarray(inputs["y"]), "x": inputs["x"].astype(">f4")}
        np.testing.assert_equal(model.run(inputs), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int64"])
def test_a_scalar_of_each_dtype(load, dtype):
    pytest.importorskip("ml_dtypes")
    result = load(programs.double(dtype, ())).run({"x": np.dtype(dtype).type(21)})["twice"]
    assert (result.shape, result.dtype.name, float(result)) == ((), dtype, 42)


def test_no_inputs(load):
    assert load(programs.constant()).run({})["scale"].tolist() == [[1, 2, 3, 4]]


def test_engines_in_a_row_and_a_dtype_that_tensorrt_lacks(load):
    first, second = programs.double(names=("x", "middle")), programs.double(names=("middle", "y"))
    ends = [(Binding(name, "float64", ("batch", 4)),) for name in "xy"]
    model = load(Program.of(programs.method(*ends, first.engines + second.engines, axes=programs.AXES)))
    outputs = model.run({"x": np.ones((1, 4))})
    assert list(outputs) == ["y"]
    np.testing.assert_array_equal(outputs["y"], np.full((1, 4), 4.0), strict=True)


def test_an_input_that_the_model_writes_is_written(load):
    model = load(programs.two_inputs(writes={"x": "total"}))
    inputs, expected = programs.arrays(2)
    model.run(inputs)
    np.testing.assert_equal(inputs["x"], expected["total"])
    for x in inputs["y"], np.broadcast_to(np.float32(1), (2, 4)):
        with pytest.raises(InputError, match="writes 'x' in place"):
            model.run({"x": x, "y": inputs["y"]})


ONES = np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (ONES, "takes a dict of arrays, {'x': array, 'y': array}"),
        ({"x": ONES, "z": ONES}, "no input 'z' and 'y' is missing"),
        ({"x": ONES, "y": ONES.tolist()}, "'y' is a list, not a NumPy array"),
        ({"x": ONES, "y": np.ones((2, 4))}, "'y' is float64, but the engine takes float32"),
        ({"x": ONES, "y": ONES[:1]}, "axis 0 of 'x' is 2 and axis 0 of 'y' is 1"),
    ],
)
def test_a_bad_call_is_explained_and_does_no_harm(load, inputs, message):
    model = load(programs.two_inputs())
    with pytest.raises(InputError, match=message):
        model.run(inputs)
    good, expected = programs.arrays(2)
    np.testing.assert_equal(model.run(good), expected)


def test_a_closed_model_says_so(load):
    with load(programs.double()) as model:
        pass
    with pytest.raises(DeviceError, match="closed"):
        model.run({"x": ONES})


def test_buffers_are_reused(fake_gpu, tmp_path):
    model = runtime.load(programs.save(programs.double(), tmp_path))
    for batch in 2, 1, 2, 2:
        model.run({"x": ONES[:batch]})
    assert fake_gpu.counts["allocate"] == 4  # pinned and device memory, for the input and the output


def test_the_chosen_gpu_is_used(fake_gpu, tmp_path):
    model = runtime.load(programs.save(programs.double(), tmp_path), device=1)
    assert model.run({"x": ONES})["twice"].sum() == 16
    assert fake_gpu.contexts[0]._engine._index == 1


@pytest.mark.parametrize(
    ("changes", "options", "error", "message"),
    [
        ({}, {"device": 2}, DeviceError, "driver sees 2"),
        ({}, {"device": "cuda:0"}, InputError, "index of a GPU"),
        ({}, {"max_contexts": 0}, InputError, "at least 1"),
        ({"targets": ("sm89",)}, {}, DeviceError, "built for sm89"),
        ({"version": "1.0.0.21"}, {}, DeviceError, "built with tensorrt-rtx 1.0.0.21"),
    ],
)
def test_what_cannot_run_is_refused_as_it_loads(fake_gpu, tmp_path, changes, options, error, message):
    with pytest.raises(error, match=message):
        runtime.load(programs.save(with_engine(programs.double(), **changes), tmp_path), **options)


@pytest.mark.parametrize(
    ("step", "message"),
    [("runtime", "could not start"), ("deserialize", "Serialization"), ("context", "out of memory")],
)
def test_tensorrts_reason_is_passed_on_and_nothing_is_left_loaded(fake_gpu, tmp_path, step, message):
    fake_gpu.fail[step] = 1
    with pytest.raises(DeviceError, match=message):
        runtime.load(programs.save(programs.double(), tmp_path))
    assert fake_gpu.alive() == []


def test_the_real_runtimes_errors_are_reported_and_not_printed(capfd):
    engine = dataclasses.replace(programs.double().engines[0], plan=b"not a plan" * 100)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            session.gpu, "current", lambda device: Gpu("Some GPU", (*engine.targets, "sm86")[0], (99, 0))
        )
        with pytest.raises(
            DeviceError, match=r"could not load the engine on Some GPU \(.+\)\. It needs"
        ) as error:
            session.Session(engine, 0, False).new_context()
    assert ".cpp" not in str(error.value) and capfd.readouterr() == ("", "")


def test_pytorch_pieces_are_refused(tmp_path):
    program = programs.double()
    piece = TorchPiece(("twice",), ("unused",), [], b"")
    store.save(Program.of(dataclasses.replace(program.main, steps=(*program.engines, piece))), tmp_path)
    with pytest.raises(InputError, match=r"1 of the 2 steps.*fallback=True.*converter\.load"):
        runtime.load(tmp_path)


def test_no_driver(no_gpu, tmp_path):
    with pytest.raises(DeviceError, match="no NVIDIA driver"):
        runtime.load(programs.save(programs.double(), tmp_path))


def test_neither_pycuda_nor_cuda_bindings(fake_gpu, tmp_path, monkeypatch):
    sys.modules["pycuda.driver"] = None
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(DeviceError, match="pip install cuda-bindings"):
        runtime.load(programs.save(programs.double(), tmp_path))


def test_torch_is_never_imported(tmp_path):
    code = """
import sys
from converter import Cache, ConversionError, runtime, serving
serving.export_triton(sys.argv[1], sys.argv[2])
try:
    runtime.load(sys.argv[1]).close()
except ConversionError:
    pass
assert "torch" not in sys.modules
"""
    saved = programs.save(programs.double(), tmp_path / "saved")
    subprocess.run([sys.executable, "-c", code, saved, tmp_path / "repository"], check=True)


class TestKernelCache:
    @pytest.fixture
    def start(self, fake_gpu, tmp_path, monkeypatch):
        """Loads the model and runs some batches. Gives the model, and how many kernels that compiled."""
        monkeypatch.setenv(VARIABLE, str(tmp_path / "kernels"))
        saved = programs.save(programs.double(), tmp_path / "saved")

        def start(*batches):
            before, model = fake_gpu.counts["compile"], runtime.load(saved)
            for batch in batches:
                assert model.run({"x": ONES[:batch]})["twice"].sum() == 8 * batch
            return model, fake_gpu.counts["compile"] - before

        return start

    def test_a_restart_compiles_nothing(self, start):
        model, compiled = start(1, 2)
        model.close()
        assert (compiled, start(1, 2)[1]) == (2, 0)

    def test_the_first_kernels_survive_a_kill(self, start):
        _never_closed = start(1)
        assert start(1)[1] == 0

    def test_a_damaged_file_is_replaced(self, start, tmp_path):
        start(1)[0].close()
        (path,) = (tmp_path / "kernels").iterdir()
        path.write_bytes(b"damaged")
        assert (start(1)[1], start(1)[1]) == (1, 0)

    def test_a_folder_that_cannot_be_written_only_warns(self, start, tmp_path):
        (tmp_path / "kernels").touch()
        with pytest.warns(ConversionWarning, match=VARIABLE):
            start(1)

    def test_it_can_be_turned_off(self, start, monkeypatch):
        monkeypatch.setenv(VARIABLE, "")
        assert (start(1)[1], start(1)[1]) == (1, 1)
