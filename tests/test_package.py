"""The wheel works outside the checkout."""

import collections
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import converter

ROOT = Path(__file__).parent.parent
SCRIPT = """
import sys, converter, trt_plugins
from converter.cli import main
assert converter.__file__.startswith(sys.argv[1]) and trt_plugins.__file__.startswith(sys.argv[1])
sys.exit(main(["convert", "torch.nn:Hardswish", "--input", "2x3", "-o", "out"]))
"""


def test_an_installed_copy_has_every_module_and_converts_a_model(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__"))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", site, source], check=True, capture_output=True)
    for folder, package in (("converter", "converter"), ("plugins", "trt_plugins")):
        written = {path.relative_to(source / folder) for path in (source / folder).rglob("*.py")}
        assert {path.relative_to(site / package) for path in (site / package).rglob("*.py")} == written
    shutil.rmtree(source)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", SCRIPT, site], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "out" / "model.plan").stat().st_size > 0


def test_every_public_name_exists_and_every_error_is_a_conversion_error():
    for name in converter.__all__:
        found = getattr(converter, name)
        if isinstance(found, type) and issubclass(found, Exception) and not issubclass(found, Warning):
            assert issubclass(found, converter.ConversionError)


def test_type_checkers_and_the_manual_know_every_public_name():
    source, manual = Path(converter.__file__).read_text(), (ROOT / "docs" / "api.md").read_text()
    declared = {name: home for home, name in re.findall(r"from \.([\w.]+) import (\w+) as", source)}
    assert declared == converter._HOMES
    assert [name for name in converter.__all__ if not re.search(rf"\b{name}\b", manual)] == []


def test_no_two_classes_share_a_name():
    source = "".join(path.read_text() for path in (ROOT / "converter").rglob("*.py"))
    counts = collections.Counter(re.findall(r"(?m)^class (\w+)", source))
    assert [name for name, count in counts.items() if count > 1] == []
