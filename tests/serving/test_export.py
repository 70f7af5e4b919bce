import dataclasses
import errno
import json
import os

import pytest

from converter.core.errors import InputError
from converter.core.ports import Binding
from converter.core.program import Engine, Method, Program, TorchPiece
from converter.core.sizes import Guard, Range
from converter.runtime.serialization import atomic_io, store
from converter.serving import export_triton

from .server import needs_triton, run_client

IMAGE = Binding("image", "float16", ("n", 3, "h"))
SCORE = Binding("score", "float32", ("n", "h // 2"))


def program(inputs=(IMAGE,), outputs=(SCORE,), backend="tensorrt", weight_budget=None, **fields):
    engine = Engine(b"plan", inputs, outputs, backend, "10.8.0.43", ("sm90",), 0, 0, 1, weight_budget)
    fields = {"axes": {"n": Range(1, 2, 8), "h": Range(2, 4, 6)}, "independent": ("n",), **fields}
    return Program.of(Method.of(inputs, outputs, [engine], **fields))


@pytest.fixture
def export(tmp_path):
    def export(program, **options):
        store.save(program, tmp_path / "my model (2)")
        return export_triton(tmp_path / "my model (2)", tmp_path / "repository", **options)

    return export


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_a_standard_engine_goes_to_the_tensorrt_backend(export, tmp_path):
    exported = export(program())
    assert (exported.backend, exported.batching, exported.notes) == ("tensorrt", True, ())
    assert listing(tmp_path / "repository") == ["my_model_2/1/model.plan", "my_model_2/config.pbtxt"]
    assert (exported.path / "1" / "model.plan").read_bytes() == b"plan"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"backend": "rtx"}, "TensorRT-RTX"),
        ({"guards": (Guard("h % 2 == 0", "model.py:3"),)}, "conditions on its sizes"),
        ({"weight_budget": 0}, "streams its weights"),
        ({"outputs": (Binding("loss", "float32", ()),)}, "scalars"),
    ],
)
def test_what_that_backend_would_get_wrong_goes_to_our_runtime(export, fields, reason):
    exported = export(program(**fields))
    assert exported.backend == "python" and reason in exported.notes[0]
    assert listing(exported.path) == ["1/model.json", "1/model.plan", "1/model.py", "config.pbtxt"]
    assert store.load(exported.path / "1") == program(**fields)


@needs_triton
def test_tritons_protobuf_reads_the_configs(export):
    odd = 'a "b" \\ ../c\n} é'
    label = Binding(odd, "int64", ("n",))
    exports = [
        export(program(outputs=(SCORE, label)), name="batched"),
        export(program(outputs=(Binding("loss", "bool", ()),)), name="plain"),
    ]
    batched, plain = json.loads(run_client("config", *(each.path / "config.pbtxt" for each in exports)))
    assert batched == {
        "name": "batched",
        "backend": "tensorrt",
        "max_batch_size": 8,
        "input": [{"name": "image", "data_type": "TYPE_FP16", "dims": ["3", "-1"]}],
        "output": [
            {"name": "score", "data_type": "TYPE_FP32", "dims": ["-1"]},
            {"name": odd, "data_type": "TYPE_INT64", "dims": ["1"], "reshape": {}},
        ],
        "dynamic_batching": {},
    }
    assert plain == {
        "name": "plain",
        "backend": "python",
        "input": [{"name": "image", "data_type": "TYPE_FP16", "dims": ["-1", "3", "-1"]}],
        "output": [{"name": "loss", "data_type": "TYPE_BOOL", "dims": ["1"]}],
    }


def test_a_shared_first_axis_is_not_enough_to_batch_unless_the_user_says_so(export):
    unproven = program(independent=())
    exported = export(unproven)
    assert not exported.batching and "--batching" in str(exported)
    assert export(unproven, batching=True, force=True).batching
    assert not export(program(), batching=False, force=True).batching


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"inputs": (Binding("image", "float16", (1, "n", "h")),)}, "is fixed"),
        ({"inputs": (IMAGE, Binding("table", "float32", (5,)))}, "'table' does not start with"),
        ({"outputs": (Binding("pairs", "float32", ("n", "n - 1")),)}, "another axis of 'pairs'"),
        ({"axes": {"n": Range(2, 2, 8), "h": Range(2, 4, 6)}}, "cannot be 1"),
        ({"guards": (Guard("n % 2 == 1", "model.py:3"),)}, "condition on the size of 'n'"),
    ],
)
def test_shapes_that_cannot_be_batched(export, fields, reason):
    with pytest.raises(InputError, match=reason):
        export(program(**fields), batching=True)
    exported = export(program(**fields))
    assert reason in str(exported) and "max_batch_size: 0" in (exported.path / "config.pbtxt").read_text()


@pytest.mark.parametrize("name", ["../up", "/tmp/x", "a/b", "a\\b", "a b", 'a"b', "..", "", "a\n", "a" * 200])
def test_a_name_that_is_not_one_plain_folder_is_refused(export, tmp_path, name):
    with pytest.raises(InputError, match="cannot name a model"):
        export(program(), name=name)
    assert os.listdir(tmp_path) == ["my model (2)"]


def test_a_model_is_replaced_only_when_asked_and_its_neighbours_never(export, tmp_path):
    export(program(), name="other")
    export(program(backend="rtx"), name="this")
    with pytest.raises(InputError, match="--force"):
        export(program(), name="this")
    export(program(), name="this", force=True)
    expected = [f"{name}/{file}" for name in ("other", "this") for file in ("1/model.plan", "config.pbtxt")]
    assert listing(tmp_path / "repository") == expected


def test_force_deletes_nothing_but_a_triton_model(export, tmp_path):
    (tmp_path / "repository" / "photos").mkdir(parents=True)
    with pytest.raises(InputError, match="not a Triton model"):
        export(program(), name="photos", force=True)
    model = export(program(backend="rtx")).path
    with pytest.raises(InputError, match="holds the saved model itself"):
        export_triton(model / "1", model.parent, name=model.name, force=True)


def test_a_full_disk_leaves_the_old_model(export, tmp_path, monkeypatch):
    export(program(backend="rtx"))
    before = listing(tmp_path / "repository")

    def write(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(atomic_io, "write", write)
    with pytest.raises(InputError, match="No space left"):
        export_triton(tmp_path / "my model (2)", tmp_path / "repository", force=True)
    assert listing(tmp_path / "repository") == before and len(os.listdir(tmp_path / "repository")) == 1


def test_what_triton_cannot_serve(export):
    with pytest.raises(InputError, match="cannot carry 'score', which is bfloat16"):
        export(program(backend="rtx", outputs=(dataclasses.replace(SCORE, dtype="bfloat16"),)))
    plain = program()
    with pytest.raises(InputError, match="fallback=True"):
        export(
            Program.of(dataclasses.replace(plain.main, steps=(*plain.engines, TorchPiece((), (), [], b""))))
        )
