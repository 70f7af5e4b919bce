"""The builder's own process: what happens when it dies, and that it does not stay behind."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

from converter import to_trt
from converter.building import worker
from converter.core.errors import BuildError

#: The real builder, which dies of a real fault on any network that needs a layer of the module `bad`.
_CRASHING = """
import ctypes, sys
sys.path[:] = sys.argv[1:]
from converter.building import worker_main
from converter.network import topological

def build(job, show, real=worker_main._build):
    makers = {wire: layer for layer in job.network.layers for wire in layer.outputs}
    needs = lambda layer: [makers[wire] for wire in layer.sources if wire in makers]
    if any(x.name.startswith("bad") for x in topological(map(makers.get, job.network.outputs), needs)):
        ctypes.string_at(0)
    return real(job, show)

worker_main._build = build
worker_main.main()
"""


def model(middle="good"):
    names = ("first", "second", middle, "fourth", "last")
    layers = nn.Sequential()
    for name in names:
        layers.add_module(name, nn.Tanh() if name == middle else nn.Linear(4, 4))
    return layers.eval()


@pytest.fixture
def own_workers(monkeypatch):
    monkeypatch.setattr(worker, "_idle", [])
    yield
    worker.end_all()


def test_a_crash_is_an_error_that_names_the_layer_and_the_next_conversion_works(own_workers, monkeypatch):
    monkeypatch.setattr(worker, "_START", _CRASHING)
    with pytest.raises(BuildError, match=r"crashed \(Segmentation fault\). It is likely at the layers 'bad"):
        to_trt(model("bad"), (1, 4), backend="rtx")
    assert to_trt(model(), (1, 4), backend="rtx").report.verification


def test_one_worker_serves_all_builds_and_is_replaced_if_it_dies_idle(own_workers):
    pids = []
    for kill in (False, True, False):
        to_trt(model(), (1, 4), backend="rtx", verify=False)
        (idle,) = worker._idle
        pids.append(idle.process.pid)
        if kill:
            idle.process.kill()
            idle.process.wait()
    assert pids[0] == pids[1] != pids[2]


def test_ctrl_c_ends_the_worker(own_workers, monkeypatch):
    started, run = [], worker.run

    def interrupt(text):
        raise KeyboardInterrupt

    take = worker._take
    monkeypatch.setattr(worker, "_take", lambda: started.append(take()) or started[-1])
    monkeypatch.setattr(worker, "run", lambda job, show: run(job, interrupt))
    with pytest.raises(KeyboardInterrupt):
        to_trt(model(), torch.randn(1, 4), backend="rtx")
    assert started[0].process.poll() is not None and not worker._idle


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_worker_does_not_outlive_a_killed_process():
    code = "import os; from converter.building.worker import _Worker as W; w = W(); "
    code += f"print(w.process.pid, flush=True); os.kill(os.getpid(), {int(signal.SIGKILL)})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    status, deadline = f"/proc/{int(done.stdout)}/status", time.monotonic() + 30  # it has closed its stderr

    def running():
        try:
            with open(status) as file:
                return "zombie" not in file.read()
        except OSError:
            return False

    while running() and time.monotonic() < deadline:
        os.sched_yield()
    assert not running()
