import dataclasses
import errno
import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from converter.core import _trt
from converter.core.errors import DeviceError, FormatError, InputError
from converter.core.ports import Binding
from converter.core.program import Engine, Program, TorchPiece
from converter.core.sizes import Guard, Range
from converter.runtime.serialization import atomic_io, store
from tests.runtime.programs import method

#: Written by the first release, and never to be regenerated: users have folders like it.
FORMAT_1 = Path(__file__).parents[2] / "data" / "format-1"


def engine(plan, source, result):
    inputs, outputs = (Binding(source, "float32", ("n", 3)),), (Binding(result, "float16", ("n // 2",)),)
    return Engine(plan, inputs, outputs, "rtx", "1.7.1.116", ("sm86",), 1024, 64, 3)


def single(plan=b"only plan"):
    step = engine(plan, "x", "y")
    return Program.of(method(step.inputs, step.outputs, [step], axes={"n": Range(2, 4, 8)}))


def mixed():
    first = engine(b"first plan", "x", "a")
    piece = TorchPiece(("a", "n"), ("b",), [{"op": "aten.fft"}], b"constants")
    last = dataclasses.replace(engine(b"second plan", "b", "y"), weight_budget=32)
    guards = (Guard("n % 2 == 0", "model.py:7"),)
    axes = {"n": Range(2, 4, 8)}
    forward = method(
        first.inputs, last.outputs, (first, piece, last), {"x": "y"}, axes=axes, guards=guards, calling=[1]
    )
    return Program.of(forward).with_metadata(report={"é": 2})


def simulation(folder):
    with store.opened(folder) as manifest:
        return manifest.simulation()


@pytest.fixture
def saved(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "out"))


def test_format_1_still_opens():
    assert store.load(FORMAT_1) == mixed()
    assert simulation(FORMAT_1) == [b"first network", b"second network"]


def test_one_engine_is_a_plain_plan_and_a_manifest(tmp_path):
    store.save(single(), tmp_path / "a" / "b")
    assert sorted(os.listdir(tmp_path / "a" / "b")) == ["model.json", "model.plan"]
    assert (tmp_path / "a" / "b" / "model.plan").read_bytes() == b"only plan"
    assert store.load(tmp_path / "a" / "b") == store.load(tmp_path / "a" / "b" / "model.plan") == single()
    assert simulation(tmp_path / "a" / "b") is None


def test_other_languages_find_their_keys_where_the_first_release_put_them(tmp_path):
    store.save(mixed(), tmp_path)
    now, then = (json.loads((folder / "model.json").read_text()) for folder in (tmp_path, FORMAT_1))
    then["axes"] = {name: span | {"step": 1} for name, span in then["axes"].items()}
    for key in "inputs", "outputs", "axes", "guards", "writes", "report":
        assert now[key] == then[key]


def test_every_kind_of_step_comes_back(tmp_path):
    store.save(mixed(), tmp_path, simulation=[b"1", b"2"])
    assert (store.load(tmp_path), simulation(tmp_path)) == (mixed(), [b"1", b"2"])


def test_saving_again_removes_our_stale_files_and_no_others(saved):
    for name in "notes.txt", "model.7.plan":
        (saved / name).write_text("mine")
    store.save(single(), saved)
    assert sorted(os.listdir(saved)) == ["model.7.plan", "model.json", "model.plan", "notes.txt"]


@pytest.mark.parametrize("name", ["model.json", "model.plan"])
def test_a_file_of_the_users_with_one_of_our_names_is_kept(tmp_path, name):
    (tmp_path / name).write_text('{"format": "layers-model"}')
    with pytest.raises(InputError, match="not part of a saved model"):
        store.save(single(), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"format": "layers-model"}']


def test_a_file_is_not_a_folder(tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(InputError, match="it is a file"):
        store.save(single(), tmp_path / "out")
    with pytest.raises(FormatError, match="not a folder"):
        store.load(tmp_path / "out")
    with pytest.raises(FormatError, match="does not exist"):
        store.load(tmp_path / "nowhere")


@pytest.mark.parametrize("keep", [0, 10, 200])
def test_saving_again_cures_a_truncated_manifest(saved, keep):
    (saved / "model.json").write_bytes((saved / "model.json").read_bytes()[:keep])
    with pytest.raises(FormatError, match="truncated"):
        store.load(saved)
    store.save(single(), saved)
    assert store.load(saved) == single()


@pytest.mark.parametrize(("old", "new"), [(mixed(), single()), (single(), mixed())], ids=["shrink", "grow"])
def test_a_crash_at_any_point_leaves_one_whole_model(tmp_path, monkeypatch, old, new):
    """Copies the folder before every change to it, which is what a kill at that moment would leave."""
    folder, snapshots, copying = tmp_path / "out", [], []
    store.save(old, folder)

    def watched(function):
        def call(*arguments, **keywords):
            if not copying:
                copying.append(True)
                snapshots.append(shutil.copytree(folder, tmp_path / str(len(snapshots))))
                copying.clear()
            return function(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for name in "replace", "unlink", "rmdir", "fsync":
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr(Path, "unlink", watched(Path.unlink))
        store.save(new, folder)
    found = [store.load(snapshot) for snapshot in snapshots]
    assert old in found and new in found
    assert found == [old] * found.count(old) + [new] * found.count(new)
    for snapshot in snapshots:
        store.save(single(b"third"), snapshot)
        assert store.load(snapshot) == single(b"third")
        assert sorted(os.listdir(snapshot)) == ["model.json", "model.plan"]


def test_a_full_disk_leaves_the_old_model_and_no_litter(saved, monkeypatch):
    def write(path, data):
        path.write_bytes(data[:2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(atomic_io, "write", write)
    with pytest.raises(InputError, match="No space left"):
        store.save(single(), saved)
    assert store.load(saved) == mixed()
    assert sorted(os.listdir(saved)) == sorted(os.listdir(FORMAT_1))


def test_readers_see_whole_models_while_others_save(saved):
    def keep_saving(program):
        for _ in range(10):
            store.save(program, saved)

    threads = [threading.Thread(target=keep_saving, args=[program]) for program in (single(), mixed())]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert store.load(saved) in (single(), mixed())


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("model.plan", b"first", r"model\.plan.*truncated.*5 of 10 bytes"),
        ("model.1.plan", b"secund plan", r"model\.1\.plan.*checksum"),
        ("model.plan", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", None, r"model\.safetensors is missing"),
        ("model.json", None, r"model\.json is missing"),
        ("model.json", b"\x80\x04pickle", "not JSON"),
        ("model.json", b"[" * 100_000, "not JSON"),
        ("model.json", b'{"format": "layers-model"}', "not written by trt-converter"),
        ("model.json", b"[]", "not written by trt-converter"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(saved, name, contents, message):
    (saved / name).unlink()
    if contents is not None:
        (saved / name).write_bytes(contents)
    with pytest.raises(FormatError, match=message):
        store.load(saved)


def edit(folder, path, value):
    document = owner = json.loads((folder / "model.json").read_text())
    for key in path[:-1]:
        owner = owner[key]
    owner[path[-1]] = value
    (folder / "model.json").write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format_version"], 4, "newer than this release.*pip install"),
        (["steps", 0, "plan"], "../model.plan", r"steps\[0\]\.plan.*not a file of the model"),
        (["steps", 0, "layers"], True, r"steps\[0\]\.layers should be a whole number"),
        (["steps", 1, "inputs", 0], "y", "not an input or the output of an earlier step"),
        (["inputs", 0, "shape", 0], "m", "not a dynamic axis"),
        (["inputs", 0, "dtype"], "load", "not a dtype"),
        (["outputs", 0, "name"], "z", "writes names 'y', which is not an output"),
        (["axes", "n", "min"], 9, "min <= opt <= max"),
        (["guards", 0, "condition"], "print(n)", "not a condition"),
        (["guards", 0, "condition"], "m > 1", "not a condition"),
        (["writes"], {"z": "y"}, "not an input"),
    ],
)
def test_a_bad_field_is_named(saved, path, value, message):
    edit(saved, path, value)
    with pytest.raises(FormatError, match=message):
        store.load(saved)


@pytest.mark.parametrize("newest", [False, True])
def test_a_wrong_type_anywhere_is_a_format_error(saved, newest):
    if newest:
        store.save(mixed(), saved, simulation=[b"1", b"2"])
    text = (saved / "model.json").read_text()
    document = json.loads(text)
    read = {key: document[key] for key in ("files", "methods")} if newest else document

    def paths(value, path):
        items = (
            value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        )
        for key, item in items:
            if key not in ("calling", "report", "graph"):  # Their readers check them.
                yield [*path, key]
                yield from paths(item, [*path, key])

    for path in paths(read, []):
        for wrong in 1.5, [[]]:
            (saved / "model.json").write_text(text)
            edit(saved, path, wrong)
            with pytest.raises(FormatError):
                store.load(saved)
                simulation(saved)


def test_saving_deletes_nothing_outside_the_folder_that_a_manifest_lists(saved, tmp_path):
    (tmp_path / "model.plan").write_text("mine")
    listed = json.loads((saved / "model.json").read_text())["files"]
    edit(saved, ["files"], {**listed, "../model.plan": {}})
    store.save(single(), saved)
    assert (tmp_path / "model.plan").read_text() == "mine"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_by_a_windows_editor(saved, encoding):
    text = (saved / "model.json").read_text()
    (saved / "model.json").write_text(text, encoding=encoding, newline="\r\n")
    assert store.load(saved) == mixed()


def built_with(backend, version):
    return single().with_steps(lambda step: dataclasses.replace(step, backend=backend, version=version))


def test_only_the_version_that_built_an_engine_runs_it():
    have = _trt.backend("rtx").version
    for same in have, f"{have}.post1", have.rpartition(".")[0]:
        store.check_version(built_with("rtx", same), "out")
    for other in "1.0.0.21", f"{have}1":
        with pytest.raises(DeviceError, match=f"but {have} is installed.*pip install tensorrt-rtx=={other}"):
            store.check_version(built_with("rtx", other), "out")


def test_an_engine_of_the_other_backend(monkeypatch):
    monkeypatch.setattr(_trt, "installed", lambda name: name == "rtx")
    with pytest.raises(DeviceError, match=r"tensorrt 10\.8\.0\.43, which is not installed"):
        store.check_version(built_with("tensorrt", "10.8.0.43"), "out")
