"""What the releases at the commits cc14536 and eab711a wrote and offered must go on working.

`save.py` and `save_eab711a.py` wrote their folders in `tests/data` with those releases. Users have files like
these, so never write them again: a later release gets a folder of its own. These tests import only public
names.
"""

import io
import json
import lzma
import shutil
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

DATA, SECOND = (Path(__file__).parent.parent / "data" / commit for commit in ("cc14536", "eab711a"))
MODELS = ("static", "dynamic", "guarded", "int8", "fallback", "writes", "nms")


def unpack(folder, release=DATA):
    """A copy with every file as the release wrote it. Large ones are kept compressed.

    Its manifests name the installed TensorRT, as `load` takes no other. Nothing here opens a plan.
    """
    import tensorrt_rtx

    copy = shutil.copytree(release, folder / "data")
    for path in list(copy.rglob("*.xz")):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        path.unlink()
    written = expected("written_with", release)["tensorrt-rtx"]
    for path in copy.rglob("model.json"):
        path.write_text(path.read_text().replace(f'"{written}"', f'"{tensorrt_rtx.__version__}"'))
    return copy


def read(path):
    return path.read_bytes() if path.exists() else lzma.decompress(Path(f"{path}.xz").read_bytes())


def expected(key, release=DATA):
    return json.loads(read(release / "expected.json"))[key]


def calls(name, release=DATA):
    """Each has the `args`, the leaves of the `result`, and the arguments as they are `after` the call."""
    return torch.load(io.BytesIO(read(release / "calls.pt")), weights_only=True)[name]


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


def assert_answers(function, name, release=DATA):
    for call in calls(name, release):
        with torch.no_grad():
            result = function(*call["args"])
        assert type(result).__name__ == call["type"]
        assert_close(pytree.tree_leaves(result), call["result"])
        assert_close(call["args"], call["after"])


def assert_holds(found, wanted):
    """`found` has all that the JSON data `wanted` has. Its dicts may have more."""
    if isinstance(wanted, dict):
        for key, value in wanted.items():
            assert_holds(found[key], value)
    elif isinstance(wanted, list):
        for item, value in zip(found, wanted, strict=True):
            assert_holds(item, value)
    else:
        assert found == wanted
