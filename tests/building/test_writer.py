"""A network that is written into TensorRT again is the network that was read."""

import pytest

from converter import network, to_trt
from converter.building.builder import Builder
from converter.core.options import Options
from tests.cases.hard import CASES
from tests.support import input_shape


def outline(data):
    """All but the names of the tensors within it, which TensorRT makes up."""
    numbers = {}

    def wires(group):
        return [wire and (numbers.setdefault(wire, len(numbers)), wire.dtype, wire.shape) for wire in group]

    regions = {}
    layers = [
        (
            *(layer.kind, layer.name, wires(layer.inputs[: 1 if layer.kind == "RECURRENCE" else None])),
            *(wires(layer.outputs), repr(layer.attributes), regions.setdefault(layer.region, len(regions))),
            {role: (each.dtype, each.data.tobytes()) for role, each in layer.weights.items()},
        )
        for layer in data.layers
        if layer.kind != "ATTENTION_OUTPUT"
    ]
    ends = [(wire.name, *wires([wire])) for wire in (*data.inputs, *data.outputs)]
    return layers, ends, data.named_axes


def assert_written_faithfully(data):
    builder = Builder(Options())
    builder.load(copy := network.loads(network.dumps(data)))
    assert not builder.take_errors() and not network.unwritable(copy)
    assert outline(network.read(builder.network, builder.backend.trt)) == outline(data)


@pytest.mark.filterwarnings("ignore::converter.ConversionWarning")
@pytest.mark.parametrize("name", list(CASES)[::6])
def test_a_converted_network(name):
    case = CASES[name]()
    for engine in to_trt(case.model, input_shape(case), verify=False, **case.options).engines:
        assert_written_faithfully(engine.network)
