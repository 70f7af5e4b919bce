"""A shortcut gives the fake tensor that PyTorch gives, and takes nothing that PyTorch refuses."""

import random

import pytest
import torch

from converter.ir import private, shortcuts

aten = torch.ops.aten
OPS = [op for op in shortcuts.SHAPES if op.namespace == "aten"]


def tensor(rng, shape):
    made = torch.empty(shape, dtype=rng.choice([torch.float32] * 12 + [torch.float16, torch.int32]))
    return made.mT.contiguous().mT if len(shape) > 1 and rng.random() < 0.1 else made


def operands(op, rng):
    def some(usual, *others):
        return rng.choice(others) if rng.random() < 0.07 else usual

    if op is aten.convolution.default:
        rank, groups, width = rng.randint(1, 3), rng.randint(1, 2), rng.randint(1, 2)
        x = tensor(rng, [rng.randint(1, 2), some(groups * width, 3), *rng.choices([1, 2, 5, 6], k=rank)])
        weight = tensor(rng, [some(groups * rng.randint(1, 2), 3), width, *rng.choices([1, 1, 3], k=rank)])
        bias = rng.choice([None, tensor(rng, [some(len(weight), 5)])])
        stride, padding, dilation = (
            [some(rng.choice(values), -1, 0) for _ in range(rank)] for values in ([1, 2], [0, 1], [1, 2])
        )
        return x, weight, bias, stride, padding, dilation, some(False, True), [0] * rank, groups
    if op is aten.adaptive_avg_pool2d.default:
        return tensor(rng, rng.choices([1, 2, 5], k=some(4, 3, 2))), [some(rng.randint(1, 2), 0, -1), 1]
    x = tensor(rng, [some(rng.randint(1, 3), 0) for _ in range(rng.randint(0, 4))])
    if op is aten.linear.default:
        weight = tensor(rng, some([rng.randint(1, 3), some(x.shape[-1] if x.ndim else 1, 4)], [2], [2, 2, 2]))
        return x, weight, rng.choice([None, tensor(rng, some([len(weight)], [5], [1], []))])
    if op is aten.layer_norm.default:
        last = some(list(x.shape[-rng.randint(1, 2) :]), [], [4])
        return x, last, *(rng.choice([None, tensor(rng, some(last, [5]))]) for _ in range(2))
    if "hardtanh" in str(op):
        return x, 0.0, some(6.0, -1.0)
    if op.overloadpacket in (aten.add, aten.add_, aten.mul):
        other = tensor(rng, [some(rng.choice([1, size, size]), 2, 3) for size in x.shape])
        return (x, 0.5) if rng.random() < 0.2 else rng.sample([x, other], 2)
    return (x,)


def described(result, first):
    return result.shape, result.stride(), result.dtype, result.device, result is first


@pytest.mark.parametrize("op", OPS, ids=str)
def test_they_agree_with_pytorch(op):
    rng, mode, taken = random.Random(0), private.FakeTensorMode(), 0
    tries = 300 if len(op._schema.arguments) > 1 else 15
    for _ in range(tries):
        real = operands(op, rng)
        args = private.tree_map_only(torch.Tensor, mode.from_tensor, real)
        if (quick := shortcuts.dispatch(lambda *_: None, mode, op, (), args)) is not None:
            assert op(*real).shape == quick.shape
            with mode:
                assert described(quick, args[0]) == described(op(*args), args[0])
            taken += 1
    assert taken > tries // 10


def view_arguments(op, rng, x):
    axis, few = rng.randint(-x.ndim - 1, x.ndim), rng.randint(-1, 4)
    sizes = rng.choice([rng.sample(list(x.shape), x.ndim), [-1], [1, -1, 2]])
    return {
        "view": [sizes],
        "_unsafe_view": [sizes],
        "expand": [[2, *(rng.choice([-1, 3]) for _ in x.shape)]],
        "permute": [rng.sample(range(x.ndim), x.ndim)],
        "transpose": [axis, -1],
        "slice": [axis, rng.choice([None, few]), rng.choice([None, -1, 9]), rng.randint(1, 2)],
        "select": [axis, few],
        "split": [few, axis],
        "split_with_sizes": [[1, few], axis],
        "_reshape_alias": [list(x.shape), list(x.stride())],
        **{name: [axis] for name in ("unsqueeze", "squeeze", "unbind")},
    }.get(op.overloadpacket.__name__, [])


@pytest.mark.parametrize("op", sorted(shortcuts.VIEWS, key=str), ids=str)
def test_a_view_is_laid_out_as_a_real_one_and_shares_its_memory(op):
    def layouts(result, base):
        return [
            (
                t.shape,
                t.stride(),
                t.storage_offset(),
                t.dtype,
                private.storage_id(t) == private.storage_id(base),
            )
            for t in private.tree_leaves(result)
        ]

    rng, mode, taken = random.Random(0), private.FakeTensorMode(), 0
    for _ in range(100):
        x = tensor(rng, [rng.randint(0, 4) for _ in range(rng.randint(1, 3))])
        rest, fake = view_arguments(op, rng, x), mode.from_tensor(x)
        try:
            expected = layouts(op(x, *rest), x)
        except (RuntimeError, IndexError) as error:
            with pytest.raises(type(error)):
                shortcuts.dispatch(None, mode, op, (), (fake, *rest))
        else:
            assert layouts(shortcuts.dispatch(None, mode, op, (), (fake, *rest)), fake) == expected
            taken += 1
    assert taken > 5


@pytest.mark.parametrize(
    "weight",
    [
        torch.nn.Parameter(torch.ones(2, 3)),
        torch.nn.Parameter(torch.ones(2, 3).T, requires_grad=False),
        torch.ones(5, dtype=torch.int64)[2:],
        torch.ones(2, dtype=torch.complex64).conj(),
        torch.tensor(True),
        torch.ones(0, 3),
    ],
    ids=["parameter", "transposed", "slice", "conjugate", "scalar", "empty"],
)
def test_a_weights_fake_answers_as_the_weight_does(weight):
    def answers(t):
        return t.shape, t.stride(), t.storage_offset(), t.dtype, t.device, t.is_conj(), t.requires_grad

    fake, value = shortcuts.fakes_of(private.FakeTensorMode(), weight)
    assert answers(fake) == answers(weight) and answers(value)[:-1] == answers(weight)[:-1]
    assert isinstance(fake, torch.nn.Parameter) == isinstance(weight, torch.nn.Parameter)
    assert fake is not value and private.storage_id(fake) == private.storage_id(value)
