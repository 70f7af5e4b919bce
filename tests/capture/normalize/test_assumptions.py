"""Numbers read from tensors: what is asserted or assumed about them is checked on every call."""

import pytest
import torch
from torch import tensor as T

from converter import Input, InputError, load, to_trt, trace
from converter.core.errors import CaptureError
from tests.cases.case import Fn
from tests.support import assert_matches, converts

X = torch.arange(10.0).reshape(2, 5)


def masked_sum(x, n):
    return (x * (torch.arange(n.max().item()) < n[:, None])).sum(1)


def checked(x, n):
    k = n.max().item()
    torch._check(k % 2 == 1)
    return x * k


def unused(x, n):
    with torch.no_grad():
        torch._check(n[0].item() > n[1].item())
    return x + 1


def narrowed(x, n):
    return x.narrow(1, n[0].item() - 2, 2) * 2


def reshaped(x, n):
    return x.reshape(n[1].item(), 5) + 1


def on_a_float(x, n):
    torch._check(n.float().mean().item() > 2.5)
    return x + 1


def on_a_bool(x, n):
    torch._check((n > 1).all().item())
    return x + 1


def on_a_tensor(x, n):
    torch._check_tensor_all(n > 1)
    return x + 1


def asserted(x, n):
    torch._assert_async((n > 1).all(), "too short")
    return x + 1


def written_later(x, n):
    n = n.clone()
    torch._check(n[0].item() == 5)
    n += 1
    return x * n[:, None]


@pytest.mark.parametrize(
    "function, bad, line",
    [
        (masked_sum, [1, 1], "torch.arange"),
        (checked, [4, 2], "k % 2"),
        (unused, [2, 2], "torch._check"),
        (narrowed, [6, 2], "narrow"),
        (reshaped, [5, 3], "reshape"),
        (on_a_float, [2, 2], "2.5"),
        (on_a_bool, [5, 1], "n > 1"),
        (on_a_tensor, [5, 1], "n > 1"),
        (asserted, [5, 1], "n > 1.*\ntoo short"),
        (written_later, [4, 2], "== 5"),
    ],
)
def test_a_call_that_breaks_a_condition_is_refused_with_its_line(function, bad, line):
    m = converts(function, X, T([5, 2]))
    with pytest.raises(InputError, match=rf"test_assumptions.py:\d+: .*{line}"):
        m.simulate(X, T(bad))


def test_a_value_may_have_to_equal_a_dynamic_size():
    m = converts(masked_sum, X, T([5, 2]), shapes=[Input(min=(2, 2), max=(2, 8), example=X), T([5, 2])])
    assert_matches(m, Fn(masked_sum), torch.randn(2, 7), T([3, 7]))
    with pytest.raises(InputError, match="only where"):
        m.simulate(torch.randn(2, 7), T([1, 1]))


def test_a_refused_call_writes_nothing():
    def function(x, n):
        torch._check(n.item() < 3)
        return x.add_(1) * 2

    m, x = converts(function, X.clone(), T(1)), X.clone()
    with pytest.raises(InputError):
        m.simulate(x, T(3))
    assert torch.equal(x, X)


def test_checks_are_saved(tmp_path):
    converts(checked, X, T([5, 2])).save(tmp_path / "checked", simulation=True)
    with pytest.raises(InputError, match="k % 2"):
        load(tmp_path / "checked").simulate(X, T([4, 2]))


def test_a_traced_graph_keeps_its_checks():
    graph = trace(Fn(masked_sum).eval(), [X, T([5, 2])])
    with pytest.raises(RuntimeError, match="only where"):
        graph(X, T([1, 1]))
    with pytest.raises(InputError, match="only where"):
        converts(graph, X, T([5, 2])).simulate(X, T([1, 1]))


def test_a_condition_inside_a_branch_is_refused():
    def function(x, n):
        return torch.cond(x.sum() > 0, checked, lambda x, n: x + 1, (x, n))

    with pytest.raises(CaptureError, match=r"inside torch\.cond"):
        to_trt(Fn(function).eval(), [X, T([5, 2])])
