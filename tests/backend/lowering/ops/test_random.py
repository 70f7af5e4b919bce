"""Random numbers inside an engine."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from converter import Input, VerificationError, check, compare, runtime, simulator, to_trt
from converter.backend.lowering import registry
from converter.core.ports import SEED
from tests.backend.lowering.ops.networks import randn
from tests.cases.case import Fn, Net

COUNT = 20_000
WEIGHTS = torch.tensor([0.0, 1, 3, 0, 4, 2, 0])


def drawn(x):
    """`x` is a vector of quarters."""
    weights, blank = WEIGHTS + 0 * x[:, None], torch.empty_like
    return [
        *(torch.rand_like(x), torch.randn_like(x), torch.rand(x.shape, dtype=torch.half).float()),
        *(
            blank(x).uniform_(-3, 2),
            blank(x).normal_(1, 2),
            blank(x).exponential_(3),
            blank(x).log_normal_(1, 0.5),
        ),
        *(
            blank(x).cauchy_(1, 2),
            blank(x).geometric_(0.3),
            torch.normal(x, 2 * x),
            torch.normal(1, 2, x.shape),
        ),
        *(x.bernoulli(), blank(x).bernoulli_(0.7), torch.randint(-2, 5, x.shape), torch.randint_like(x, 3)),
        *(weights.multinomial(2)[:, 1], weights[0].multinomial(x.shape[0], True), torch.randperm(x.shape[0])),
        *(F.dropout(x, 0.3), F.alpha_dropout(x, 0.2, True), F.dropout1d(x[:, None], 0.6)[:, 0]),
        F.gumbel_softmax(weights, hard=True).argmax(1),
    ]


@pytest.mark.slow
def test_distributions_are_pytorchs():
    """By the distance between the two empirical distributions, which chance all but never takes to 0.03."""
    x = torch.full((COUNT,), 0.25)
    m = to_trt(Fn(drawn).eval(), x, verify=False)
    for index, (got, want) in enumerate(zip(m.simulate(x), drawn(x), strict=True)):
        assert got.dtype == want.dtype
        got, want = (t.double().round(decimals=4).sort().values for t in (got, want))
        points = torch.cat([got, want])
        gap = (torch.searchsorted(got, points) - torch.searchsorted(want, points)).abs().max()
        assert gap / COUNT < 0.03, f"result {index}"


@pytest.mark.slow
def test_they_verify_on_shared_draws_at_every_size():
    m = to_trt(Fn(drawn).eval(), Input(min=(1,), max=(40,), example=torch.full((9,), 0.25)))
    assert m.report.verification.error < 1e-5


def noisy():
    return Net(lambda m, x: m.head(x + torch.randn_like(x) * torch.rand(())), head=nn.Linear(8, 8)).eval()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_each_call_draws_afresh_and_follows_torchs_seed(precision, device):
    m, x = to_trt(noisy(), (4, 8), precision=precision), randn(4, 8).to(device)
    assert m.report.verification.ran_on == "engine" and "follows torch.manual_seed" in str(m.report)
    for graphs in (False, True):
        m.configure(cuda_graphs=graphs)
        runs = []
        for _ in range(2):
            torch.manual_seed(3)
            runs.append(torch.stack([m(x) for _ in range(4)]))
        assert torch.equal(*runs) and len(runs[0].unique(dim=0)) == 4


def correlation(*draws):
    """The largest between any two."""
    return float((torch.stack(draws).flatten(1).corrcoef() - torch.eye(len(draws))).abs().max())


def test_the_bare_plan_draws_from_its_seed_alone():
    x = torch.zeros(100, 200)
    (engine,) = to_trt(Fn(lambda x: [torch.rand_like(x), torch.rand_like(x)]).eval(), x).engines
    assert engine.inputs[-1] == SEED
    assert all(layer["operation"] == "LINSPACE" for layer in engine.network.layers if layer.kind == "FILL")

    def run(seed):
        given = {engine.inputs[0].name: x, SEED.name: torch.tensor([seed])}
        return list(simulator.run(engine.network, given).values())

    draws = [each for seed in (0, 1, 2, 2**30, -1, 2**63 - 1 - 2**59) for each in run(seed)]
    assert torch.equal(run(0)[0], draws[0])
    assert correlation(*draws, draws[0].roll(1, 0), draws[0].roll(1, 1)) < 0.04


def test_each_trip_of_a_loop_and_each_engine_draws_its_own():
    def fn(m, x):
        rows = torch._higher_order_ops.map(lambda row: row + torch.randn_like(row), x)
        return *rows, m.apart(torch.randn_like(x[0])) + torch.randn_like(x[0]) * 1e3

    m = to_trt(Net(fn, apart=nn.Tanh()).eval(), x := torch.zeros(3, 20_000), fallback=["apart"])
    assert len(m.engines) == 2 and correlation(*m.simulate(x)) < 0.04


@pytest.mark.parametrize("options", [{}, {"gpu_budget": "10MiB"}])
def test_without_torch_it_follows_numpys_seed(options, fake_gpu, tmp_path):
    x = torch.zeros(1, 8, 400, 400)
    model = Net(lambda m, x: m.conv(x + torch.rand(())), conv=nn.Conv2d(8, 8, 1)).eval()
    to_trt(model, x, **options).save(tmp_path)
    with runtime.load(tmp_path) as runner:
        (given,), results = runner.inputs, []
        for seed in (5, None, 5):
            np.random.seed(seed) if seed else None
            results += runner.run({given.name: x.numpy()}).values()
    assert np.array_equal(results[0], results[2]) and not np.array_equal(*results[:2])


def test_a_wrong_rule_is_found(monkeypatch):
    assert not compare(noisy(), (4, 8)).wrong
    monkeypatch.setitem(registry.RULES, torch.ops.aten.randn_like.default, lambda x: torch.rand_like(x))
    with pytest.raises(VerificationError, match="randn_like"):
        to_trt(noisy(), (4, 8))


def test_another_distribution_is_refused():
    (found,) = check(Fn(lambda x: torch.poisson(x.abs())).eval(), (4,)).unsupported
    assert (found.op, found.reason) == (
        "aten.poisson",
        "it is random, and no rule draws from its distribution",
    )
