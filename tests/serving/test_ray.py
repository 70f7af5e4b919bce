"""The manual's recipe for Ray Serve, in a real cluster on this machine. Only the GPU is fake."""

import os

import numpy as np
import pytest
import torch
import torchvision

from converter import Input, to_trt
from tests.test_docs import BLOCK, ROOT

_ON_THE_FAKE = """
        from tests.fake_device import installed
        self.gpu = installed()
        self.gpu.__enter__().learn(folder)
        self.model = runtime.load(folder)
        open(f"{folder}/{__import__('os').getpid()}.replica", "w").close()
"""


@pytest.mark.slow
def test_two_replicas_answer_as_pytorch_does(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    ray, serve = pytest.importorskip("ray"), pytest.importorskip("ray.serve")
    model, images = torchvision.models.resnet18().eval(), torch.randn(24, 3, 32, 32)
    to_trt(model, Input(min=(1, 3, 32, 32), max=(8, 3, 32, 32)), target="sm86").save(
        tmp_path, simulation=True
    )
    code = BLOCK.search((ROOT / "docs" / "serving.md").read_text().split("## Several machines")[1])[2]
    code = code.replace("\n        self.model = runtime.load(folder)\n", _ON_THE_FAKE)
    ray.init("local", num_cpus=4, num_gpus=1, include_dashboard=False, _node_ip_address="127.0.0.1")
    try:
        serve.start(proxy_location="Disabled")
        exec(code.replace('"/models/out"', repr(str(tmp_path))), names := {"__name__": "__main__"})
        answers = [names["classifier"].remote(image.numpy()) for image in images]
        got = np.stack([answer.result(timeout_s=120) for answer in answers])
    finally:
        serve.shutdown()
        ray.shutdown()
    np.testing.assert_allclose(got, model(images).detach(), atol=1e-4)
    assert len(list(tmp_path.glob("*.replica"))) == 2
