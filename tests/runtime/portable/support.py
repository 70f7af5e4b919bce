"""Building a saved model in a process that cannot import torch."""

import subprocess
import sys

import converter
from converter import runtime

_WITHOUT_TORCH = (
    "import sys; sys.modules['torch'] = None; from converter.cli import main; sys.exit(main(sys.argv[1:]))"
)


def without_torch(*arguments):
    command = [sys.executable, "-c", _WITHOUT_TORCH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900)


def kernels(m):
    return sorted((kernel.kind, kernel.results, kernel.read_bytes) for kernel in m.report.kernels)


def assert_travels(m, folder, fake_gpu):
    """Built without torch, it has the kernels of the direct build, and gives the saved answers."""
    m.save(folder / "saved")
    done = without_torch("build", folder / "saved", "-o", folder / "built", "--target", "sm86")
    assert done.returncode == 0 and "Its engines were not run" in done.stdout, done.stderr
    assert kernels(converter.load(folder / "built")) == kernels(m)
    fake_gpu.learn(folder / "built")
    assert runtime.verify(folder / "built").calls == m.report.saved_calls > 0
