"""Helpers for the tests of neural-network rules."""

import torch

from converter import Input
from converter.core._trt import Backend
from tests.cases.case import Fn
from tests.support import assert_matches, converts

HALF = {"precision": "fp16", "tolerance": 1e-2}


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape)))


def randomized(module):
    """Without the ones and zeros that would hide a dropped parameter."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(0, 0.5, generator=generator)
            if name.endswith("running_var"):
                tensor.abs_().add_(0.1)
    return module.eval()


def converts_over(model, *shapes, **options):
    """Convert for the range that these shapes of one input span, and compare at each of them."""
    model = model if isinstance(model, torch.nn.Module) else Fn(model)
    low, high = (tuple(map(pick, zip(*shapes))) for pick in (min, max))
    m = converts(model, randn(*shapes[0]), shapes=Input(min=low, opt=shapes[0], max=high), **options)
    for shape in shapes[1:]:
        assert_matches(m, model, randn(*shape), tolerance=options.get("tolerance", 1e-4))
    return m


def layer_types(m):
    return [layer.kind for layer in m.engines[0].network.layers]


def hide_layers(monkeypatch, *names):
    """As in an older TensorRT."""
    has_layer = Backend.has_layer
    monkeypatch.setattr(Backend, "has_layer", lambda self, name: name not in names and has_layer(self, name))
