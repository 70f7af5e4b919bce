import os
import subprocess
import sys
from pathlib import Path

import pytest

from converter import files
from converter.cache import Cache
from converter.errors import ConversionWarning, InputError

from .test_store import single


def test_what_is_put_comes_back_whatever_the_key(tmp_path):
    cache = Cache(tmp_path / "new" / "cache")
    assert cache.get("../a") is None
    cache.put("../a", single(b"a"), None)
    cache.put("b", single(b"old"), None)
    cache.put("b", single(b"b"), [b"network"])
    assert (cache.get("../a"), cache.get("b")) == ((single(b"a"), None), (single(b"b"), [b"network"]))
    assert os.listdir(tmp_path / "new") == ["cache"] and len(os.listdir(cache.folder)) == 2


@pytest.mark.parametrize("name", ["model.plan", "model.json", "model.network"])
def test_a_damaged_entry_is_dropped(tmp_path, name):
    cache = Cache(tmp_path)
    cache.put("a", single(), [b"network"])
    next(tmp_path.glob(f"*/{name}")).write_bytes(b"{")
    assert cache.get("a") is None and os.listdir(tmp_path) == []


def test_the_entry_used_longest_ago_goes_and_nothing_of_the_users(tmp_path):
    (tmp_path / "mine.engine").write_bytes(bytes(50_000))
    cache, program = Cache(tmp_path, max_bytes=25_000), single(bytes(10_000))
    for moment, key in enumerate("ab"):
        cache.put(key, program, None)
        os.utime(cache._entry(key), (moment, moment))
    cache.get("a")
    cache.put("c", program, None)
    assert [key for key in "abc" if cache.get(key)] == ["a", "c"]
    assert (tmp_path / "mine.engine").exists()


def test_what_cannot_be_kept_only_warns_and_evicts_nothing(tmp_path):
    cache = Cache(tmp_path, max_bytes=5_000)
    cache.put("small", single(), None)
    with pytest.warns(ConversionWarning, match="whole cache may take 5,000"):
        cache.put("large", single(bytes(5_000)), None)
    assert cache.get("small") and len(os.listdir(tmp_path)) == 1


def test_what_a_killed_process_left_is_cleared_later(tmp_path):
    old, recent = tmp_path / ".engine-old", tmp_path / ".engine-recent"
    old.mkdir(), recent.mkdir()
    os.utime(old, (0, 0))
    Cache(tmp_path).put("a", single(), None)
    assert (old.exists(), recent.exists()) == (False, True)


def test_bad_settings(tmp_path):
    for arguments in (True,), ("",), (tmp_path, 0), (__file__,):
        with pytest.raises(InputError):
            Cache(*arguments)


def test_processes_share_a_cache(tmp_path):
    code = """
import sys
from converter.cache import Cache
from tests.test_store import single
cache, hits = Cache(sys.argv[1], 25_000), 0
for turn in range(30):
    key = str((turn + int(sys.argv[2])) % 4)
    program = single(key.encode() * 10_000)
    cache.put(key, program, [key.encode()])
    found = cache.get(key)
    assert found in (None, (program, [key.encode()]))
    hits += bool(found)
assert hits
"""
    command = [sys.executable, "-W", "error::UserWarning", "-c", code, tmp_path]
    processes = [subprocess.Popen([*command, str(n)], cwd=Path(__file__).parents[1]) for n in range(3)]
    assert [process.wait(120) for process in processes] == [0, 0, 0]
    assert 0 < sum(map(files.size, tmp_path.iterdir())) <= 25_000
