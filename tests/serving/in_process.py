"""Runs an exported repository's `model.py` in this process, as Triton's Python backend would."""

import json
import re
import runpy
import sys
import types
from unittest import mock

import torch

import converter
from converter.capture import as_python, read_inputs
from converter.serving import export_triton

_START, _END = 1, 2


class _Request:
    def __init__(self, tensors, flags):
        self.tensors, self.flags, self.correlation_id = tensors, lambda: flags, lambda: 7


def _utils():
    """Stands in for the module that only Triton's server has."""
    utils = types.ModuleType("triton_python_backend_utils")
    utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = (
        _START,
        _END,
    )
    utils.get_input_tensor_by_name = lambda request, name: types.SimpleNamespace(
        as_numpy=torch.atleast_1d(request.tensors[name]).clone().numpy
    )
    utils.Tensor = lambda name, array: (name, torch.from_numpy(array))
    utils.InferenceResponse = dict
    return utils


def serve(folder, requests):
    """The responses to these dicts of tensors. For a model with state, they are one sequence."""
    text = (folder / "config.pbtxt").read_text()
    config = {"max_batch_size": int(re.search(r"max_batch_size: (\d+)", text)[1])}
    if "sequence_batching" in text:
        config["sequence_batching"] = {"oldest": {"max_candidate_sequences": 1}}
    with mock.patch.dict(sys.modules, triton_python_backend_utils=_utils()):
        model = runpy.run_path(str(folder / "1" / "model.py"))["TritonPythonModel"]()
    place = {"model_repository": str(folder), "model_version": "1", "model_instance_device_id": "0"}
    model.initialize({"model_config": json.dumps(config), **place})
    try:
        responses = model.execute([_Request(each, 0 if i else _START) for i, each in enumerate(requests)])
    finally:
        model.finalize()
    declared = set(re.findall(r'output {\s+name: "(.*)"', text))
    assert all(response.keys() == declared for response in responses)
    return responses


def assert_served(m, folder, fake_gpu, model, input_shape):
    """Saved, exported and served, `m` gives on its examples what it gives in the simulator."""
    m.save(folder / "saved", simulation=True)
    assert converter.load(folder / "saved").report == m.report
    fake_gpu.learn(folder / "saved")
    inputs = read_inputs(as_python(model), input_shape)
    examples = inputs.examples(inputs.sizes("opt"))
    (response,) = serve(export_triton(folder / "saved", folder / "models").path, [examples])
    wanted = []
    m.reset()
    with mock.patch.object(m._loaded, "simulate", _noting(m._loaded.simulate, wanted)):
        inputs.calling.call(m.simulate, {name: tensor.clone() for name, tensor in examples.items()})
    for name, found in response.items():
        assert found.shape == torch.atleast_1d(wanted[0][name]).shape or m.report.seeded
        if not m.report.seeded:
            torch.testing.assert_close(found, torch.atleast_1d(wanted[0][name]), equal_nan=True)


def _noting(function, results):
    def call(*args):
        results.append(function(*args))
        return results[-1]

    return call
