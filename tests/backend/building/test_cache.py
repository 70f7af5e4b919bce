import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from converter import Input, VerificationError, to_trt
from converter.backend.building import cached
from converter.backend.lowering.registry import RULES
from converter.building.builder import Builder
from converter.core import _trt
from converter.core.errors import ConversionWarning, InputError
from converter.runtime.serialization import atomic_io
from converter.runtime.serialization.engine_cache import Cache
from tests.runtime.serialization.test_store import engine


def built(plan=b"plan"):
    return engine(plan, "x", "y")


def test_what_is_put_comes_back_whatever_the_key(tmp_path):
    cache = Cache(tmp_path / "new" / "cache")
    assert cache.get("../a") is None
    cache.put("../a", built(b"a"))
    cache.put("b", built(b"old"))
    cache.put("b", built(b"b"))
    assert (cache.get("../a"), cache.get("b")) == (built(b"a"), built(b"b"))
    assert os.listdir(tmp_path / "new") == ["cache"] and len(os.listdir(cache.folder)) == 2


@pytest.mark.parametrize("name", ["model.plan", "model.json"])
def test_a_damaged_entry_is_dropped(tmp_path, name):
    cache = Cache(tmp_path)
    cache.put("a", built())
    next(tmp_path.glob(f"*/{name}")).write_bytes(b"{")
    assert cache.get("a") is None and os.listdir(tmp_path) == []


def test_the_entry_used_longest_ago_goes_and_nothing_of_the_users(tmp_path):
    (tmp_path / "mine.engine").write_bytes(bytes(50_000))
    cache, entry = Cache(tmp_path, max_bytes=25_000), built(bytes(10_000))
    for moment, key in enumerate("ab"):
        cache.put(key, entry)
        os.utime(cache._entry(key), (moment, moment))
    cache.get("a")
    cache.put("c", entry)
    assert [key for key in "abc" if cache.get(key)] == ["a", "c"]
    assert (tmp_path / "mine.engine").exists()


def test_what_cannot_be_kept_only_warns_and_evicts_nothing(tmp_path):
    cache = Cache(tmp_path, max_bytes=5_000)
    cache.put("small", built())
    with pytest.warns(ConversionWarning, match="whole cache may take 5,000"):
        cache.put("large", built(bytes(5_000)))
    assert cache.get("small") and len(os.listdir(tmp_path)) == 1


def test_what_a_killed_process_left_is_cleared_later(tmp_path):
    old, recent = tmp_path / ".engine-old", tmp_path / ".engine-recent"
    old.mkdir(), recent.mkdir()
    os.utime(old, (0, 0))
    Cache(tmp_path).put("a", built())
    assert (old.exists(), recent.exists()) == (False, True)


def test_bad_settings(tmp_path):
    for arguments in (True,), ("",), (tmp_path, 0), (__file__,):
        with pytest.raises(InputError):
            Cache(*arguments)


def test_processes_share_a_cache(tmp_path):
    code = """
import sys
from converter import Cache
from tests.runtime.serialization.test_store import engine
cache, hits = Cache(sys.argv[1], 25_000), 0
for turn in range(30):
    key = str((turn + int(sys.argv[2])) % 4)
    entry = engine(key.encode() * 10_000, "x", "y")
    cache.put(key, entry)
    found = cache.get(key)
    assert found in (None, entry)
    hits += bool(found)
assert hits
"""
    command = [sys.executable, "-W", "error::UserWarning", "-c", code, tmp_path]
    processes = [subprocess.Popen([*command, str(n)], cwd=Path(__file__).parents[3]) for n in range(3)]
    assert [process.wait(120) for process in processes] == [0, 0, 0]
    assert 0 < sum(map(atomic_io.size, tmp_path.iterdir())) <= 25_000


def small(dilation=1):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(2, 2, 3, padding=dilation, dilation=dilation), nn.ReLU()).eval()


SHAPE = (1, 2, 8, 8)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Converts through one cache, and tells whether TensorRT's builder ran."""
    build, calls = Builder.build, []
    monkeypatch.setattr(Builder, "build", lambda *given, **named: calls.append(1) or build(*given, **named))

    def builds(model, input_shape=SHAPE, **options):
        calls.clear()
        builds.last = to_trt(model, input_shape, cache=tmp_path, **{"verify": False, **options})
        return bool(calls)

    return builds


def test_a_hit_skips_the_builder_and_is_still_verified(builds):
    assert builds(small())
    plan = builds.last.engines[0].plan
    assert not builds(small(), verify=True)
    assert builds.last.engines[0].plan == plan and builds.last.report.verification


def test_a_wrong_engine_in_the_cache_fails_verification(fake_gpu, builds, tmp_path):
    builds(small(dilation=2))
    (other,) = tmp_path.iterdir()
    builds(small())
    (entry,) = set(tmp_path.iterdir()) - {other}
    atomic_io.remove(entry)
    other.rename(entry)
    with pytest.raises(VerificationError):
        builds(small(), verify=True)


def test_whatever_changes_the_engine_is_a_miss(builds):
    nudged = small()
    with torch.no_grad():
        nudged[0].weight[1, 1, 2, 2] += 1e-6
    assert builds(small())
    assert builds(nudged)
    assert builds(small(dilation=2))
    assert builds(small(), precision="fp16")
    assert builds(small(), tf32=True)
    assert builds(small(), backend="rtx", target="sm86") and builds(small(), backend="rtx", target="sm89")
    for largest in 2, 3:
        assert builds(small(), Input(min=SHAPE, opt=SHAPE, max=(largest, 2, 8, 8)))
    assert not builds(small())


def test_another_version_or_rule_is_a_miss(builds, monkeypatch):
    assert builds(small())
    monkeypatch.setattr(_trt.Backend, "version", "1.0.0.1")
    assert builds(small())
    relu = RULES[torch.ops.aten.relu.default]
    monkeypatch.setitem(RULES, torch.ops.aten.relu.default, lambda x: relu(x))
    assert builds(small())


def test_a_damaged_entry_is_built_again(builds, tmp_path):
    builds(small())
    next(tmp_path.glob("*/model.plan")).write_bytes(b"damaged")
    assert builds(small()) and not builds(small())


def test_another_process_finds_the_same_key(builds, tmp_path, monkeypatch):
    # Rules that other tests have registered here would be part of the key.
    monkeypatch.setattr(cached, "RULES", {})
    cached._own_source.cache_clear()
    code = "import sys; from tests.backend.building.test_cache import *\n"
    code += "to_trt(small(), SHAPE, cache=sys.argv[1], verify=False)"
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[3], check=True)
    assert not builds(small())
