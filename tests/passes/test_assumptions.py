"""What conversion assumes of values, the engine checks. A failure is an error, never a plausible number."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from converter import Input, load, runtime, simulator, to_trt
from converter.core.errors import CheckError
from converter.runtime.torch import cuda_torch
from converter.serving import triton_config
from converter.serving.settings import Settings
from tests.cases.case import Fn, Net
from tests.support import assert_matches

T = torch.tensor
TABLE = torch.arange(20.0).view(10, 2)
SINGULAR, REGULAR = T([[1.0, 2], [2, 4]]), T([[2.0, 1], [1, 3]])

RAISING = {
    "embedding": (lambda i: F.embedding(i, TABLE), T([1, 9]), T([1, 12])),
    "negative embedding": (lambda i: F.embedding(i, TABLE), T([1, 9]), T([-1, 2])),
    "int32": (lambda i: F.embedding(i, TABLE), T([1, 9]).int(), T([10, 2]).int()),
    "index": (lambda i: TABLE[i], T([-10, 9]), T([-11, 0])),
    "second index": (lambda i: TABLE[:, i], T([-2, 1]), T([2, 0])),
    "computed": (lambda i: TABLE[i * 2 + 1], T([0, 4]), T([0, 5])),
    "gather": (lambda i: TABLE.gather(0, i[None]), T([1, 9]), T([1, 10])),
    "index_select": (lambda i: TABLE.index_select(1, i), T([1, 0]), T([1, 2])),
    "take": (lambda i: TABLE.take(i), T([-20, 19]), T([0, 20])),
    "scatter": (lambda i: TABLE.scatter(0, i[None], 5.0), T([1, 9]), T([1, 10])),
    "index_add": (lambda i: TABLE.index_add(0, i, TABLE[:2]), T([1, 9]), T([99, 1])),
    "index_put": (lambda i: TABLE.index_put((i,), T(1.0)), T([-1, 3]), T([10, 1])),
    "one_hot": (lambda i: F.one_hot(i, 4).float(), T([0, 3]), T([0, 4])),
    "bag": (lambda i: F.embedding_bag(i[None], TABLE), T([0, 3]), T([0, 10])),
    "loss": (lambda i: F.cross_entropy(TABLE.T, i), T([-100, 3]), T([0, 10])),
    "laundered": (lambda i: F.embedding(i, TABLE).relu().argmax(1), T([1, 9]), T([1, 12])),
    "quotient": (lambda n: 100 // n * 1.0, T([3, -7]), T([3, 0])),
    "remainder": (lambda n: T([7, 9]) % n * 1.0, T([3, -7]), T([0, 2])),
    "inv": (torch.linalg.inv, REGULAR, SINGULAR),
    "solve": (lambda a: torch.linalg.solve(a, TABLE[1]), REGULAR, SINGULAR),
    "cholesky": (torch.linalg.cholesky, REGULAR, -REGULAR),
}


def bare_plan(m, *args):
    """The outputs of the engine alone, as a program in C++ gets them."""
    (engine,) = m.engines
    return simulator.run(engine.network, {end.name: arg for end, arg in zip(engine.inputs, args)})


@pytest.mark.parametrize("name", RAISING)
def test_what_pytorch_raises_on_is_an_error_and_spoils_the_bare_plans_result(name):
    fn, good, bad = RAISING[name]
    with pytest.raises((IndexError, RuntimeError)):
        fn(bad)
    m = to_trt(Fn(fn).eval(), good)
    assert_matches(m, fn, good)
    with pytest.raises(CheckError, match=r"out of range|by zero|singular|positive definite"):
        m.simulate(bad)
    result, number = bare_plan(m, bad).values()
    assert number.item() and (result.isnan() if result.is_floating_point() else result == -(2**63)).all()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: TABLE[x.argmax(1)],
        lambda x: x.gather(1, x.topk(2).indices),
        lambda x: TABLE[x.long().clamp(0, 9)],
        lambda x: TABLE[x.long() % 10],
        lambda x: TABLE[(x > 0).sum(1)],
        lambda x: x[torch.arange(x.shape[0]), x.argmin(1)],
        lambda x: x.long() // (x.long().abs().clamp(1, 5) + 1),
    ],
)
def test_a_proven_range_costs_nothing(fn):
    m = to_trt(Fn(fn).eval(), Input(min=(1, 4), max=(6, 4)))
    assert len(m.engines[0].outputs) == 1


def test_an_arm_that_is_not_taken_and_padding_do_not_fail():
    def fn(i):
        return TABLE[i[i < 10]].sum() + (TABLE[i].sum() if i.max() < 10 else 0)

    assert_matches(to_trt(Fn(fn).eval(), T([1, 2, 3])), fn, T([1, 50, 3]))


def encoder():
    return Net(
        lambda m, ids, kinds: m.head(m.words(ids) + m.kinds(kinds)),
        words=nn.Embedding(10, 8),
        kinds=nn.Embedding(2, 8),
        head=nn.Linear(8, 32),
    ).eval()


TOKENS = [Input(min=(1, 1), max=(4, 6), dtype=torch.int64, axes={0: "batch", 1: "tokens"})] * 2
GOOD, BAD = T([[1, 2], [3, 4]]), T([[1, 2], [3, 12]])


def test_only_the_row_that_fails_is_spoiled_and_the_error_names_its_module():
    m = to_trt(model := encoder(), TOKENS, precision="fp16")
    result, numbers = bare_plan(m, BAD, GOOD * 0).values()
    assert numbers.bool().tolist() == [False, True] and result[1].isnan().all()
    torch.testing.assert_close(result[0], model(GOOD, GOOD * 0)[0], atol=1e-2, rtol=0)
    for args, module in ((BAD, GOOD * 0), "words"), ((GOOD, GOOD), "kinds"):
        with pytest.raises(CheckError, match=f"in {module}"):
            m.simulate(*args)
    assert "failed_check" in triton_config.config(m._loaded.method, "model", "tensorrt", True, Settings())
    assert "failed_check" not in triton_config.config(m._loaded.method, "model", "python", True, Settings())


def test_the_checks_take_at_most_two_launches():
    checked, clamped = encoder(), encoder()
    clamped.register_forward_pre_hook(lambda _, args: (args[0].clamp(0, 9), args[1].clamp(0, 1)))
    launches = [len(to_trt(model, TOKENS, precision="fp16").report.kernels) for model in (checked, clamped)]
    assert launches[0] <= launches[1] + 2


def test_the_torch_runtime_does_not_wait_and_a_later_call_raises(device, tmp_path):
    to_trt(model := encoder(), TOKENS).save(tmp_path)
    m, (good, bad, kinds) = load(tmp_path), (t.to(device) for t in (GOOD, BAD, GOOD * 0))
    assert m(bad, kinds)[1].isnan().all()
    cuda_torch.cuda.synchronize()
    with pytest.raises(CheckError, match=r"An earlier call.*out of range"):
        m(good, kinds)
    torch.testing.assert_close(m(good, kinds).cpu(), model(GOOD, GOOD * 0))


def test_the_numpy_runtime_raises_at_once(fake_gpu, tmp_path):
    to_trt(encoder(), TOKENS).save(tmp_path)
    with runtime.load(tmp_path) as m:
        names = [end.name for end in m.inputs]
        assert len(m.run(dict(zip(names, (GOOD.numpy(), np.zeros((2, 2), np.int64)))))) == 1
        with pytest.raises(CheckError, match="out of range"):
            m.run(dict(zip(names, (BAD.numpy(), np.zeros((2, 2), np.int64)))))


def test_a_failed_call_leaves_the_state_as_it_was(fake_gpu):
    def fn(m, i):
        m.total = m.total + TABLE[i].sum()
        return m.total

    m = to_trt(Net(fn, total=T(0.0)).eval(), T([0]))
    assert m(T([1])) == 5 and m(T([30])).isnan()
    cuda_torch.cuda.synchronize()
    with pytest.raises(CheckError):
        m(T([1]))
    assert m(T([1])) == 10


@pytest.mark.parametrize(
    "fn",
    [
        lambda m, x: m.a(x).tanh(),
        lambda m, x: m.a(x * 100).tanh(),
        lambda m, x: m.a(m.a(x.tanh()) + x).tanh(),
    ],
)
def test_an_input_that_enters_fp16_beyond_its_range_is_an_error(fn):
    model = Net(fn, a=nn.Linear(4, 4)).eval()
    m = to_trt(model, (2, 4), precision="fp16")
    with pytest.raises(CheckError, match="beyond 65,504"):
        m.simulate(torch.full((2, 4), 1e5))
    large = torch.randn(2, 4) * 1e5
    assert_matches(to_trt(model, large, precision="fp16"), model, large, tolerance=1e-2)


@pytest.mark.parametrize(
    ("fn", "given", "options"),
    [
        (lambda m, x: m.a(x), (2, 4), {"io_dtype": "fp16"}),
        (lambda m, x: m.a(x / 255), torch.ones(2, 4, dtype=torch.uint8), {}),
        (lambda m, x: m.a(x.sigmoid()), (2, 4), {}),
    ],
)
def test_an_input_that_must_fit_fp16_is_not_checked(fn, given, options):
    m = to_trt(Net(fn, a=nn.Linear(4, 4)).eval(), given, precision="fp16", **options)
    assert len(m.engines[0].outputs) == 1
