"""Reading, running and storing a network as a whole."""

import gc
import weakref

import pytest
import safetensors.torch
import torch

from converter import simulator
from converter.core.errors import FormatError, SimulationError
from converter.network import storage

from .net import Net, same, trt

TYPES = [
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.int64,
    torch.int8,
    torch.bool,
]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("shared", [True, False])
def test_weights_are_shared_only_with_the_memory_given(dtype, shared):
    net, owner = Net(), torch.tensor([0.0, 1, 2]).to(dtype)
    y = net.const(owner[1:])
    if not shared:
        net.memory.clear()
    network = net.read(y)
    del net, y
    gc.collect()
    before = owner[1:].tolist()
    owner.zero_()
    assert simulator.run(network, {})["y0"].tolist() == ([0, 0] if shared else before)


def test_weights_come_from_tensorrt_not_from_the_caller():
    net = Net()
    layer = net.constant((1,), net.weights([1.0], torch.bfloat16))
    layer.weights = net.weights([2.0], torch.bfloat16)
    same(net.run(layer), [2])


def test_layers_are_sorted_after_set_input():
    net = Net()
    x = net.input([1.0, 2])
    early = net.unary(x, trt.UnaryOperation.NEG)
    early.set_input(0, net.binary("SUM", x, x))
    network = net.read(early)
    assert [layer.kind for layer in network.layers] == ["ELEMENTWISE", "UNARY"]
    same(simulator.run(network, net.feeds)["y0"], [-2, -4])


def test_outputs_alias_nothing():
    net = Net()
    x = net.input([1.0, 2])
    for output in net.run(net.identity(x), net.identity(net.const([3.0]))):
        output.zero_()
    same(net.feeds["x0"], [1, 2])
    same(net.memory[0], [3])


def test_a_deep_network_holds_only_its_live_tensors():
    net = Net()
    y = net.input([1.0])
    for _ in range(1500):
        y = net.unary(y, trt.UnaryOperation.NEG).get_output(0)
    seen, alive = [], []

    def observe(name, value):
        seen.append(weakref.ref(value))
        alive.append(sum(ref() is not None for ref in seen))

    same(simulator.run(net.read(y), net.feeds, observe)["y0"], [1])
    assert (len(seen), max(alive)) == (1500, 2)


def test_observe_sees_names_and_rounded_values():
    net, seen = Net(), {}
    half = net.cast(net.input([2049.0]), trt.float16).get_output(0)
    half.name = "half"
    simulator.run(net.read(net.cast(half, trt.float32)), net.feeds, seen.__setitem__)
    assert {name: (x.dtype, x.item()) for name, x in seen.items()} == {
        "half": (torch.float16, 2048),
        "y0": (torch.float32, 2048),
    }


def test_the_callers_autocast_changes_nothing():
    net = Net()
    x = net.input([[1.001]])
    with torch.autocast("cpu"):
        y = net.run(net.matrix_multiply(x, trt.MatrixOperation.NONE, x, trt.MatrixOperation.NONE))
    same(y, [[1.002001]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": torch.ones(1)}, "inputs are"),
        ({"x0": torch.ones(2, 3)}, r"shape \(-1, 2\), not \(2, 3\)"),
        ({"x0": torch.ones(2)}, "must have shape"),
        ({"x0": torch.ones(2, 2).half()}, "must be float32"),
        ({"x0": [[1.0, 2]]}, "must be a tensor"),
        ({"x0": torch.ones(1, 2)}, "named 'batch' must be equally long"),
    ],
)
def test_inputs_are_checked(change, message):
    net = Net()
    a, b = (net.input(torch.ones(2, 2), shape=(-1, 2)) for _ in range(2))
    for tensor in (a, b):
        tensor.set_dimension_name(0, "batch")
    network = simulator.loads(simulator.dumps(net.read(net.binary("SUM", a, b))))
    with pytest.raises(SimulationError, match=message):
        simulator.run(network, net.feeds | change)


def test_an_assertion_runs_though_nothing_uses_it():
    net = Net()
    x = net.dynamic([1.0, 2])
    net.assertion(net.binary("EQUAL", net.shape(x).get_output(0), net.const([2])), "needs two")
    network = net.read(net.identity(x))
    same(simulator.run(network, net.feeds)["y0"], [1, 2])
    with pytest.raises(SimulationError, match="assertion failed: needs two"):
        simulator.run(network, {"x0": torch.ones(3)})


def test_a_shape_that_tensorrt_did_not_infer_is_an_error():
    net = Net()
    network = net.read(net.slice(net.input([1.0, 2]), (0,), (1,), (1,)))
    network.layers[0].attributes["shape"] = [2]
    with pytest.raises(SimulationError, match=r"TensorRT inferred \(1,\)"):
        simulator.run(network, net.feeds)


def test_an_unknown_layer_fails_only_when_run():
    net = Net()
    network = net.read(net.dynamic_quantize(net.input(torch.ones(2, 32)), 1, 32, trt.fp8, trt.e8m0))
    assert simulator.missing(network) == ["DYNAMIC_QUANTIZE"]
    with pytest.raises(SimulationError, match="does not implement DYNAMIC_QUANTIZE"):
        simulator.run(network, net.feeds)


@pytest.fixture
def saved():
    net, weights = Net(), torch.arange(1000.0).bfloat16()
    x = net.input(torch.ones(1000), torch.bfloat16)
    y = net.binary("SUM", net.binary("PROD", x, net.const(weights)), net.const(weights))
    clip = net.activation(y, trt.ActivationType.CLIP)
    clip.alpha, clip.beta = -3e38, 100.0
    return simulator.dumps(net.read(clip)), net.feeds, (2 * weights).clamp(max=100)


def test_a_saved_network_computes_the_same_and_holds_shared_weights_once(saved):
    data, feeds, expected = saved
    same(simulator.run(simulator.loads(data), feeds)["y0"], expected)
    assert sum(len(x) for x in safetensors.torch.load(data).values()) == 2000


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: b"not a network at all", "damaged"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b"SUM", b"SUB"), "checksum"),
        (lambda data: safetensors.torch.save({"weight": torch.ones(1)}), "does not hold a network"),
        (
            lambda data: safetensors.torch.save({"weight": torch.ones(1).bfloat16()}),
            "does not hold a network",
        ),
    ],
)
def test_damaged_data_is_refused(saved, damage, message):
    with pytest.raises(FormatError, match=message):
        simulator.loads(damage(saved[0]))


def test_a_newer_format_is_refused(saved, monkeypatch):
    network = simulator.loads(saved[0])
    with monkeypatch.context() as patch:
        patch.setattr(storage, "_VERSION", 99)
        data = simulator.dumps(network)
    with pytest.raises(FormatError, match="version 99"):
        simulator.loads(data)


def test_an_unknown_mode_is_an_error_that_names_the_layer():
    net = Net()
    network = net.read(net.unary(net.input([1.0]), trt.UnaryOperation.NEG))
    network.layers[0].attributes["op"] = "TRUNC"
    with pytest.raises(SimulationError, match=r"UNARY.*TRUNC"):
        simulator.run(network, net.feeds)
