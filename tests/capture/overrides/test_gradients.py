"""`torch.autograd.grad` inside `forward`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad

from converter import ConversionError, Input, to_trt
from tests.backend.lowering.ops.networks import randn, randomized
from tests.cases.case import Fn, Net
from tests.support import assert_near


def agrees(model, *shapes):
    model = model.eval()
    m = to_trt(model, Input(min=shapes[0], max=shapes[-1]))
    for x in (randn(*shape) for shape in shapes):
        assert_near(m.simulate(x), model(x.clone()), rtol=1e-4, atol=1e-5)


def test_second_derivatives_of_a_model_that_takes_autograd_for_granted():
    def fn(m, x):
        x.requires_grad_(True)
        y = m.net(x)
        (slope,) = grad(y, x, torch.ones_like(y), create_graph=True)
        return y, slope, grad(slope[:, 0].sum(), x)[0]

    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.LayerNorm(8), nn.Softplus(), nn.Linear(8, 1))
    agrees(Net(fn, net=net), (1, 2), (6, 2))


def test_what_autograd_does_not_record_is_a_constant():
    def fn(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            with torch.no_grad():
                scale = x.exp()
            middle = x.sin()
            y = middle * scale * x.detach() + x[[1, 1, 0]].sum(0)
            y[0] *= 3
            return grad([y.sum(), middle], [x, middle], [None, x])

    agrees(Fn(fn), (3, 2), (3, 5))


def test_through_convolutions_norms_and_attention():
    def fn(m, x):
        with torch.enable_grad():
            y = m.net(x := x.detach().requires_grad_()).mT
            return grad(F.scaled_dot_product_attention(y, y, y, y[:, None, :, 0] > -1).square().sum(), x)

    net = nn.Sequential(
        nn.Conv1d(2, 4, 3, 3, 1), nn.BatchNorm1d(4), nn.Mish(), nn.ConvTranspose1d(4, 4, 2, 2, 0, 1)
    )
    agrees(randomized(Net(fn, net=net)), (2, 2, 7), (2, 2, 8), (2, 2, 9))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, slope: -slope)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x, y: grad(Reversed.apply(x).sum() + x.sum(), x), "Reversed"),
        (lambda x, y: grad(x.sum(), [x, y], allow_unused=True), "do not depend"),
    ],
)
def test_refusals(fn, message):
    with pytest.raises(ConversionError, match=message):
        to_trt(Fn(lambda x: fn(x.detach().requires_grad_(), x.exp().detach().requires_grad_())).eval(), (3,))
