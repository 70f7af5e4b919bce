"""Writes in place give what they give in PyTorch, or are refused."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from converter import ConversionError, to_trt
from converter.capture import capture
from tests.backend.lowering.ops.exact import at_every_size, exactly, numbers
from tests.cases.case import Fn


def assert_captured(function, *args):
    """The graph gives the results and the new contents of the inputs, and itself writes to nothing."""
    captured = capture(Fn(function).eval(), list(args))
    theirs, ours = [a.clone() for a in args], [a.clone() for a in args]
    expected, found = tree_leaves(function(*theirs)), captured.graph(*ours)
    torch.testing.assert_close(ours, list(args), rtol=0, atol=0)
    results = dict(zip(captured.signature.output_names, found))
    after = [
        results.get(captured.signature.writes.get(name), x) for name, x in zip(captured.inputs.tensors, args)
    ]
    torch.testing.assert_close([*found[: len(expected)], *after], [*expected, *theirs], rtol=0, atol=0)


VIEWS = {
    "slice": lambda x: x[:, 1::2],
    "select": lambda x: x[-1, :, 2],
    "narrow": lambda x: x.narrow(-1, -3, 2),
    "permute": lambda x: x.permute(2, 0, 1)[1:],
    "movedim": lambda x: x.movedim(0, -1).mT[0],
    "reshape": lambda x: x.flatten(1).unflatten(1, (2, -1))[:, 1],
    "chunk": lambda x: x.chunk(3, -1)[1],
    "unbind": lambda x: x.unbind(1)[2],
    "hsplit": lambda x: x.hsplit([1])[1],
    "diagonal": lambda x: x.diagonal(1, 2, 1),
    "expand": lambda x: x.expand(3, -1, -1, -1)[0, :, 1],
    "unfold": lambda x: x.unfold(2, 3, 1)[:, :, 1],
    "cast": lambda x: x.expand(2, -1, -1, -1).float().type_as(x)[0],
    "broadcast": lambda x: torch.broadcast_tensors(x + 1, x[:, :1])[1][:, 0],
    "atleast": lambda x: torch.atleast_2d(x[:, 0], x[0, 1])[1],
    "as_strided": lambda x: x[:, 1:].as_strided((2, 2), (5, 2)),
    "detach": lambda x: x.detach()[0],
    "data": lambda x: x.data[0],
    "dropout": lambda x: F.dropout(x, training=False)[0],
    "einsum": lambda x: torch.einsum("bij->jib", x)[0],
    "copy": lambda x: x.mT.contiguous()[0],
    "in place": lambda x: x[:, 1:].transpose_(1, 2).unsqueeze_(0)[0, :, 1],
}


def through_every_view(x):
    results = []
    for view in VIEWS.values():
        base = x * 2
        earlier, part = base[:, 1], view(base)
        part.add_(1000)
        base.mul_(3)
        results += [base, earlier, part]
    return results


def test_every_kind_of_view():
    exactly(through_every_view, numbers(2, 3, 6))


def test_views_of_a_dynamic_batch():
    def f(x):
        y = x * 2
        for name in (
            "slice",
            "select",
            "narrow",
            "permute",
            "reshape",
            "chunk",
            "diagonal",
            "expand",
            "unfold",
        ):
            VIEWS[name](y).add_(1000)
        y[1:, 0] = x[:-1, 1]
        y[:, 2].fill_diagonal_(-1)
        return y

    at_every_size(f, lambda n: [numbers(n, 3, 6)], [1, 3, 4])


def test_writes_to_inputs_reach_the_caller():
    def f(x, y):
        x[:, 1:].T[0] += y
        y.zero_()
        return x.sum(0)

    ours, theirs = [numbers(2, 3), numbers(2)], [numbers(2, 3), numbers(2)]
    m = to_trt(Fn(f).eval(), ours, verify=False)
    for _ in range(2):
        torch.testing.assert_close([m.simulate(*ours), *ours], [f(*theirs), *theirs], rtol=0, atol=0)


def out_arguments(x):
    wide, whole, order = (
        x.new_zeros(3, 4),
        torch.zeros(4, dtype=torch.int64),
        torch.zeros(4, dtype=torch.int64),
    )
    torch.add(x[0], 1, out=wide[0]).mul_(2)
    torch.sum(x / 3, 0, out=whole)
    values, _ = torch.max(x, 0, out=(wide[1], order))
    values.neg_()
    torch.arange(4, out=wide[2])
    return wide, whole, order, torch.cat([x, x], out=torch.empty(0))[1:]


def test_several_at_once():
    def f(x):
        y = x + 1
        torch._foreach_add_([x[0], y], 5)
        torch._foreach_mul_([y], 2)
        return y

    assert_captured(f, numbers(3, 4))


def strides_of_a_transposed_tensor(x):
    y = x.T + 1
    before = y.as_strided((2, 2), (1, 3), 1)
    y.T.reshape(-1)[2:5] = 0
    return before, y.as_strided((3,), (2,)), (x.T * 2).as_strided_scatter(x[0, :2], (2,), (3,), 1)


def views_after_a_transposed_write(x):
    y = x + 1
    flat = y.view(-1)
    y.T.copy_(x.T.contiguous() * 2).add_(1)
    y.T[1:] = 0
    return flat, y.view(2, 6)


def keeps_its_type(x):
    y = x.int()
    y[0] = x[1] / 3
    y += y.long()
    y //= 2
    return y, x.half().mul_(x), x.clone().lt_(50)


def resized(x):
    return x.new_empty(0).resize_(2, 2).fill_(3), (x + 1).resize_(2, 2)


def fills_what_overlaps(x):
    y = x + 1
    y[0].unfold(0, 2, 1)[:2].fill_(7)
    return y


@pytest.mark.parametrize(
    "f",
    [
        out_arguments,
        strides_of_a_transposed_tensor,
        views_after_a_transposed_write,
        keeps_its_type,
        resized,
        fills_what_overlaps,
    ],
)
def test_writes(f):
    exactly(f, numbers(3, 4))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x.unfold(1, 2, 1).add_(1), "share memory"),
        (lambda x: x.view(torch.int32).add_(1), "write through aten.view"),
        (lambda x: setattr(x, "data", x * 2) or x + 1, "assignment to .data"),
        (lambda x: (x + 1)[1:].resize_(2), "with views"),
        (lambda x: x.clone().random_(), "random"),
    ],
)
def test_refusals(f, message):
    with pytest.raises(ConversionError, match=message):
        to_trt(Fn(f).eval(), [numbers(3, 4)], verify=False)


def random_view(rng, x):
    if x.ndim == 0:
        return x[None]
    a, b = rng.randrange(x.ndim), rng.randrange(x.ndim)
    n = x.shape[a]
    start = rng.randrange(n)
    views = [
        lambda: x[(slice(None),) * a + (slice(start, None, rng.randint(1, 2)),)],
        lambda: x.select(a, start - n),
        lambda: x.narrow(a, start, rng.randint(1, n - start)),
        lambda: x.transpose(a, b),
        lambda: x.movedim(a, b),
        lambda: x.reshape(-1, n),
        lambda: x.flatten(),
        lambda: x.view(n, -1) if x.is_contiguous() else x.view_as(x),
        lambda: x.squeeze(),
        lambda: x.contiguous(),
        lambda: x * 2,
        lambda: rng.choice(x.split(2, a)),
        lambda: rng.choice(x.unbind(a)),
        lambda: x.diagonal(0, a, b) if a != b else x.detach(),
        lambda: x.expand(2, *x.shape)[rng.randrange(2)],
        lambda: x.unfold(a, n - start, 1).select(a, 0),
        lambda: x.as_strided(x.shape[a:], x.stride()[a:]),
    ]
    return rng.choice(views)()


def random_program(seed):
    def program(x):
        rng, tensors = random.Random(seed), [x, x.permute(2, 0, 1) + 1]
        for step in range(24):
            y = rng.choice(tensors)
            writes = [
                lambda y=y, step=step: y.add_(step),
                lambda y=y, step=step: y.fill_(step),
                lambda y=y: y.copy_(y.flip(tuple(range(y.ndim)))),
                lambda y=y: y.masked_fill_(y > 50, -1),
                lambda y=y: torch.sub(y.clone(), rng.choice(tensors).amax(), out=y),
            ]
            tensors.append(random_view(rng, y) if rng.random() < 0.65 else rng.choice(writes)())
        return tensors

    return program


@pytest.mark.parametrize("seed", range(25))
def test_random_programs(seed):
    assert_captured(random_program(seed), numbers(3, 4, 5))


@pytest.mark.parametrize("seed", range(25, 28))
def test_random_programs_in_an_engine(seed):
    exactly(random_program(seed), numbers(3, 4, 5))
