"""Random modules are converted rightly, or refused.

They have state, branches on sizes, views, mutated arguments, hooks, shared modules and attention near loops.
Those of a second kind are in half precision, with large inputs and state that lives for hundreds of calls.
"""

import collections
import random
import warnings
import weakref

import pytest
import torch
from torch import nn

from converter import ConversionError, Input, to_trt
from tests.cases.case import Net
from tests.support import assert_near

MOST = 6


def _buffer(m, y, st, k):
    m.total.mul_(0.5).add_(y.mean(0))
    return y + m.total


def _rebind(m, y, st, k):
    m.peak = torch.maximum(m.peak, y.abs().max())
    return y / m.peak


def _lazy(m, y, st, k):
    m.hidden = y.sum(0) + (torch.zeros(4) if m.hidden is None else m.hidden)
    return y + m.hidden


def _counter(m, y, st, k):
    m.calls += 1
    return -y if m.calls % (k + 1) == 0 else y


def _tally(m, y, st, k):
    m.tally += 1
    m.last = y
    return y


def _window(m, y, st, k):
    m.window.append(y.mean(0))
    return y + sum(m.window) / len(m.window)


def _draw(m, y, st, k):
    return y * 2 if m.generator.random() < k / 8 else y


def _table(m, y, st, k):
    if m.table is None:
        m.table = torch.arange(4.0) * k
    return y + m.table


def _grid(m, y, st, k):
    if m.rows != y.shape[0]:
        m.rows, m.grid = y.shape[0], torch.arange(y.shape[0])[:, None] / y.shape[0]
    return y + m.grid


def _longest(m, y, st, k):
    if y.shape[0] > m.longest:
        m.longest = y.shape[0]
    return y / m.longest


def _set_on_one_path(m, y, st, k):
    if y.shape[0] == k:
        m.gain = 3.0
    return y * m.gain


def _write_view(m, y, st, k):
    y = y * 1
    y[:, k % 4 :].mul_(2)
    return y


def _write_if_shared(m, y, st, k):
    y = y * 1
    (y[:, :2].contiguous() if k % 2 else y.T.reshape(-1)).clamp_(-0.5, 0.5)
    return y


def _write_rows(m, y, st, k):
    y = y * 1
    y[1:-1:k] *= -2
    return y


def _assign(m, y, st, k):
    st["h"] = st["h"] + y.mean(0)
    return y * st["h"]


def _write_argument(m, y, st, k):
    st["h"][k % 4 :].add_(y[0, 0])
    return y + st["h"]


def _rotate(m, y, st, k):
    st["past"].append(y[-1] * 1)
    return y - st["past"].pop(0)


def _caught(m, y, st, k):
    try:
        return y / k if y.max() > 1 else y
    except RuntimeError:
        return y


def _attend_and_loop(m, y, st, k):
    y = y[None].tanh()
    return m.lstm(m.attention(y, y, y, need_weights=False)[0])[0][0]


def _by_class(m, y, st, k):
    return y + m.linear.weight[y.shape[0] % 4] if type(y) is torch.Tensor else -y


STEPS = [
    *(_buffer, _rebind, _lazy, _counter, _tally, _window, _draw, _table, _grid, _longest, _set_on_one_path),
    *(_write_view, _write_if_shared, _write_rows, _assign, _write_argument, _rotate, _caught),
    lambda m, y, st, k: y * 2 if y.shape[0] == k else y + 1,
    lambda m, y, st, k: y.flip(0) if y.shape[0] > k else y.tanh(),
    lambda m, y, st, k: y - y.mean(0) if y.shape[0] % 2 else y,
    lambda m, y, st, k: y * {str(k): 2}.get(f"{y.shape[0]}", 1),
    lambda m, y, st, k: y + y[:k].sum(0),
    lambda m, y, st, k: y.T.contiguous().view(-1, 4),
    lambda m, y, st, k: m.linear(y),
    lambda m, y, st, k: m.hooked(y),
    lambda m, y, st, k: m.twin(y).clamp(-6, 6) if m.twin is m.linear else y,
    lambda m, y, st, k: m.layers(y) * (2 if type(m.layers[1]) is nn.Linear else 3),
    _attend_and_loop,
    _by_class,
]


class Random(nn.Module):
    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        torch.manual_seed(seed)
        self.steps = [(choose.choice(STEPS), choose.randint(1, MOST)) for _ in range(choose.randint(1, 3))]
        self.linear, self.peak, self.generator = nn.Linear(4, 4), torch.tensor(2.0), random.Random(seed)
        self.register_buffer("total", torch.ones(4))
        self.calls = self.tally = self.rows = self.longest = 0
        self.hidden = self.table = self.last = self.grid = None
        self.window, self.gain = collections.deque(maxlen=3), 1.0
        self.twin, self.layers = self.linear, nn.Sequential(relu := nn.ReLU(), nn.Linear(4, 4), relu)
        self.attention, self.lstm = (
            nn.MultiheadAttention(4, 2, batch_first=True),
            nn.LSTM(4, 4, batch_first=True),
        )
        self.hooked = nn.Linear(4, 4)
        gains = {choose.choice([lambda layer: layer, id, weakref.ref])(self.hooked): 6.0}
        self.hooked.register_forward_hook(
            lambda layer, args, y: (
                y * max(gains.get(key, 1.0) for key in (layer, id(layer), weakref.ref(layer)))
            )
        )
        self.eval()

    def forward(self, x, st):
        for step, k in self.steps:
            x = step(self, x, st, k)
        return x + 1


def arguments():
    return {"h": torch.ones(4), "past": [torch.full((4,), 2.0), torch.full((4,), 3.0)]}


def converts_rightly(seed):
    """False if it is refused."""
    model, choose = Random(seed), random.Random(-seed)
    low, high = (choose.randint(1, MOST),) * 2 if seed % 4 == 0 else (1, MOST)
    rows = Input(min=(low, 4), opt=(choose.randint(low, high), 4), max=(high, 4))
    original, ours, theirs = Random(seed), arguments(), arguments()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            m = to_trt(model, [rows, arguments()], verify=False)
    except ConversionError as error:
        assert "keeps state" in str(error) or "test_random_modules.py" in str(error), seed
        return False
    sizes = [*range(low, high + 1)] * 2 + [low] * 6
    choose.shuffle(sizes)
    for size in sizes:
        x = torch.randn(size, 4) * choose.choice([0.1, 1, 5])
        with torch.no_grad():
            want = original(x.clone(), theirs)
        got = m.simulate(x, ours)
        scale = max(1, *(t.abs().max().item() for t in (want, theirs["h"], *theirs["past"])))
        torch.testing.assert_close(
            (got, ours), (want, theirs), rtol=0, atol=1e-4 * scale, msg=lambda text: f"seed {seed}: {text}"
        )
    return True


BEFORE = [
    lambda x: (x - 80_000) / 300,
    lambda x: (x * x.flip(1)).sqrt() / 1e5,
    lambda x: (x - x.mean(1, keepdim=True)) / (x.std(1, keepdim=True) + 1),
    lambda x: x.long().float() / 70_000,
    lambda x: x.square().log1p(),
]
CARRIED = [
    lambda old, y: old + 1,
    lambda old, y: 0.9995 * old + 0.0005 * y.abs().mean(0),
    lambda old, y: old + y.square().sum(0) / 10,
]


def is_right_in_half_precision(seed):
    choose = random.Random(seed)
    scaled, carried, precision = (
        choose.choice(BEFORE),
        choose.choice(CARRIED),
        choose.choice(["fp16", "bf16"]),
    )

    def forward(m, x):
        y = m.layer(scaled(x))
        m.kept = carried(m.kept, y)
        return y, m.kept

    torch.manual_seed(seed)
    model = Net(forward, layer=nn.Linear(4, 4), kept=torch.zeros(4)).eval()
    m = to_trt(model, (3, 4), precision=precision, verify=False)
    with torch.no_grad():
        for x in 80_000 + 300 * torch.randn(300, 3, 4):
            got, want = m.simulate(x), model(x)
    assert_near(got, want, tolerance=3e-2)
    return True


@pytest.mark.parametrize(
    "seeds", [[*range(20), 153], pytest.param(range(20, 2020), marks=pytest.mark.slow)], ids=["quick", "long"]
)
def test_a_random_module_is_right_or_refused(seeds):
    refused = sum(not (converts_rightly if seed % 10 else is_right_in_half_precision)(seed) for seed in seeds)
    print(f"{refused} of {len(seeds)} modules were refused")
    assert refused < len(seeds) * 0.6
