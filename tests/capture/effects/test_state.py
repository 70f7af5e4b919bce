"""What a model remembers between calls is converted, proven to make no difference, or refused by name."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import converter
from converter import ConversionError, Input, to_trt, trace
from converter.capture.effects.snapshot import Heap
from tests.cases.case import Fn, Net
from tests.support import assert_matches

T = torch.tensor
ROWS = Input(min=(2, 3), opt=(4, 3), max=(9, 3))


class Keeps(nn.Module):
    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            self.register_buffer(name, value) if name in buffers else setattr(self, name, value)
        self.eval()

    def forward(self, x):
        return self.step(self, x)


def put(holder, **values):
    for name, value in values.items():
        setattr(holder, name, value)
    return value


def follows(model, shape=(3,), calls=6, sizes=None, **options):
    """Convert, and compare with an untouched copy over several calls."""
    original = copy.deepcopy(model)
    m = to_trt(model, shape, **options)
    for seed in range(calls):
        size = sizes[seed % len(sizes)] if sizes else shape
        x = torch.randn(size, generator=torch.Generator().manual_seed(seed)) * (1 + seed % 3)
        assert_matches(m, original, x)
    return m


def _swap(self, x):
    self.a, self.b = self.b, self.a + x
    return self.a


def _shift(self, x):
    self.q.append(x * 2)
    return sum(self.q)


def _lazy(self, x):
    if self.h is None:
        self.h = torch.zeros_like(x)
    if self.table is None:
        self.table = torch.arange(3.0).sin()
    return put(self, h=self.h * 0.5 + x) + self.table


def _both_names(self, x):
    self.a.add_(x)
    return self.b * 2


def _old_value(self, x):
    before, self.h = self.h, x + 1
    return before


STATE = {
    "buffer in place": lambda: Keeps(lambda s, x: s.total.add_(x) * 2, ["total"], total=torch.ones(3)),
    "view of a buffer": lambda: Keeps(lambda s, x: s.t[:1].add_(1) + x, ["t"], t=torch.zeros(3)),
    "through data": lambda: Keeps(lambda s, x: s.t.data.mul_(0.5) + x, ["t"], t=torch.ones(3)),
    "parameter": lambda: Keeps(lambda s, x: s.w.data.add_(x) * 2, w=nn.Parameter(torch.ones(3))),
    "attribute": lambda: Keeps(lambda s, x: put(s, h=s.h + x), h=torch.zeros(3)),
    "attribute in place": lambda: Keeps(lambda s, x: s.h.add_(x) + 1, h=torch.zeros(3)),
    "integer": lambda: Keeps(lambda s, x: x * put(s, n=s.n + 1), ["n"], n=T(0)),
    "helper object": lambda: Keeps(lambda s, x: s.o.h.add_(x) + 1, o=types.SimpleNamespace(h=torch.ones(3))),
    "tuple": lambda: Keeps(lambda s, x: put(s, p=(s.p[1], s.p[0] + x))[0], p=(torch.ones(3), torch.zeros(3))),
    "swap": lambda: Keeps(_swap, a=torch.zeros(3), b=torch.ones(3)),
    "full deque": lambda: Keeps(_shift, q=collections.deque([torch.zeros(3)] * 3, maxlen=3)),
    "starts as None": lambda: Keeps(_lazy, h=None, table=None),
    "two names": lambda: Keeps(_both_names, a=(shared := torch.ones(3)), b=shared),
    "returns the old value": lambda: Keeps(_old_value, h=torch.ones(3)),
}


@pytest.mark.parametrize("name", STATE)
def test_tensors_become_state_and_the_model_is_left_alone(name):
    model, fresh = STATE[name](), STATE[name]()
    follows(model)
    with torch.no_grad():
        torch.testing.assert_close(model(torch.ones(3)), fresh(torch.ones(3)))


def test_a_running_maximum():
    model = Keeps(lambda s, x: x / put(s, m=torch.maximum(s.m, x.abs().max())), ["m"], m=T(5.0))
    m = to_trt(model, (1,))
    assert [m.simulate(T([x])).item() for x in (10.0, 1.0)] == pytest.approx([1, 0.1])
    m.reset()
    assert m.simulate(T([1.0])).item() == pytest.approx(0.2)
    traced = trace(model, (1,))
    assert [traced(T([x])).item() for x in (10.0, 1.0)] == pytest.approx([1, 0.1])
    assert converter.verify(m, model, (1,)).shapes == 1
    assert model.m == 5


def _every(period):
    def step(self, x):
        if self.n % period == 0:
            self.kept = x * 2
        self.n += 1
        return x + self.kept

    return step


def _late(self, x):
    self.n += 1
    return x * 2 if self.n > 1000 else x


def _average(self, x):
    self.q.append(x)
    return sum(self.q) / len(self.q)


def _delay(self, x):
    if self.q is None:
        self.q = [torch.zeros(3)] * 6
    self.q.append(x)
    return self.q.pop(0) + x


def _first(self, x):
    if self.first is None:
        self.first = x
    return x - self.first


def _numpy(self, x):
    self.a += 1
    return x * 2 if self.a[0] > 50 else x


def _swallowed(self, x):
    self.n += 1
    with contextlib.suppress(Exception):
        x = x * (1 + int(self.n) // 100)
    return x


def _rare_write(self, x):
    self.n += 1
    if self.n == 77:
        self.double = True
    return x * 2 if self.double else x


@dataclasses.dataclass(slots=True)
class Slotted:
    n: int = 0


REFUSED = {
    "every second call": ("n|kept", lambda: Keeps(_every(2), n=0, kept=None)),
    "every 1000th call": ("n|kept", lambda: Keeps(_every(1000), n=0, kept=None)),
    "after 1000 calls": ("n", lambda: Keeps(_late, n=0)),
    "counter": ("n", lambda: Keeps(lambda s, x: x + put(s, n=s.n + 1), n=0)),
    "toggle": ("on", lambda: Keeps(lambda s, x: x * 2 if put(s, on=not s.on) else x, on=False)),
    "deque": ("q", lambda: Keeps(_average, q=collections.deque(maxlen=4))),
    "list in an object": ("o", lambda: Keeps(lambda s, x: _average(s.o, x), o=types.SimpleNamespace(q=[]))),
    "delay line": ("q", lambda: Keeps(_delay, q=None)),
    "first frame": ("first", lambda: Keeps(_first, first=None)),
    "growing": ("h", lambda: Keeps(lambda s, x: put(s, h=torch.cat([s.h, x])).sum(), h=torch.zeros(0))),
    "slots": ("o.n", lambda: Keeps(lambda s, x: _late(s.o, x), o=Slotted())),
    "array": ("a", lambda: Keeps(_numpy, a=np.zeros(2))),
    "Random": ("g", lambda: Keeps(lambda s, x: -x if s.g.random() < 1e-9 else x, g=random.Random(0))),
    "Generator": ("g", lambda: Keeps(lambda s, x: x * s.g.normal(), g=np.random.default_rng(0))),
    "iterator": ("c", lambda: Keeps(lambda s, x: x * 2 if next(s.c) > 9 else x, c=itertools.count())),
    "caught read": ("n", lambda: Keeps(_swallowed, n=0)),
    "flag set late": ("n|double", lambda: Keeps(_rare_write, n=0, double=False)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_python_state_is_refused_by_name_and_left_alone(name):
    attribute, make = REFUSED[name]
    model, fresh = make(), make()
    with pytest.raises(ConversionError, match=rf"keeps state between calls in .*'({attribute})\b"):
        to_trt(model, (3,), verify=False)
    for i in range(3):
        torch.testing.assert_close(model(torch.ones(3) + i), fresh(torch.ones(3) + i))


FRAMES = 0


class Shared:
    n = 0


def _global(x):
    global FRAMES
    FRAMES += 1
    return x if FRAMES < 100 else -x


def _default(x, seen=[]):  # noqa: B006
    seen.append(x)
    return seen[0] + x


def _closure():
    n = 0

    def step(x):
        nonlocal n
        n += 1
        return x * (n // 50 + 1)

    return step


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("FRAMES", _global),
        ("Shared.n", lambda x: _late(Shared, x)),
        ("_default", _default),
        ("'n'", _closure()),
        ("random'", lambda x: x * random.random()),
        ("rand'", lambda x: -x if np.random.rand() < 1e-9 else x),
        ("rand'", lambda x: torch.from_numpy(np.abs(x.numpy())) if np.random.rand() < 2 else x),
    ],
)
def test_state_outside_the_model_is_refused_too(name, step):
    with pytest.raises(ConversionError, match=f"keeps state.*{name}"):
        to_trt(Fn(step).eval(), (3,), verify=False)
    assert (FRAMES, Shared.n, _default.__defaults__) == (0, 0, ([],))
    assert type(random.random()) is type(np.random.rand()) is float


def _logs(self, x):
    self.calls += 1
    self.seen.append(x)
    self.last, self.even = x * 2, not self.even
    if self.calls % 100 == 0:
        self.note = f"{self.calls} frames"
    return x + 1


def _once(self, x):
    if not self.ready:
        self.table, self.ready = torch.arange(3.0) * self.table, True
    return x + self.table


def _grid(self, x):
    if self.shape != x.shape:
        self.grid, self.shape = torch.linspace(0, 1, x.shape[0])[:, None] * T([1.0, 2, 3]), x.shape
    return x + self.grid


def _rotary(self, x):
    if x.shape[0] > self.length:
        angles = torch.outer(torch.arange(x.shape[0]).float(), T([1.0, 0.5]))
        self.length, self.cos = x.shape[0], torch.cat([angles, angles[:, :1]], -1).cos()
    return x * self.cos[: x.shape[0]]


def _stretched(self, x):
    if x.shape[0] > self.length:
        self.length, self.ramp = x.shape[0], torch.linspace(0, 1, x.shape[0])[:, None]
    return x * self.ramp[: x.shape[0]]


HARMLESS = {
    "written only": lambda: Keeps(_logs, calls=0, seen=[], last=None, even=True),
    "filled once": lambda: Keeps(_once, ready=False, table=torch.ones(3) * 2),
    "buffer written only": lambda: Keeps(lambda s, x: (s.n.add_(1), x * 2)[1], ["n"], n=T(0)),
    "moved": lambda: Keeps(lambda s, x: x + put(s, t=s.t.to(x.device)), t=torch.ones(3)),
    "layer drop": lambda: Fn(lambda x: x if random.random() < 0.0 else x * 2).eval(),
    "layer drop in NumPy": lambda: Fn(lambda x: x if np.random.uniform(0, 1) > 1 else x * 2).eval(),
    "weight norm": lambda: nn.utils.weight_norm(nn.Linear(3, 3)).eval(),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("name", HARMLESS)
def test_what_changes_no_result_converts_without_state(name, tmp_path):
    model = HARMLESS[name]()
    m = to_trt(model, (3,))
    assert not getattr(model, "n", 0) and not getattr(model, "seen", 0)
    for _ in range(3):
        assert_matches(m, model, torch.randn(3))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("step", [_grid, _rotary])
def test_a_cache_that_follows_the_size_converts(step, warm):
    model = Keeps(step, shape=None, length=0)
    if warm:
        model(torch.ones(4, 3))
    follows(model, ROWS, sizes=[(4, 3), (9, 3), (2, 3), (2, 3)])


def _set_at_one_size(self, x):
    if x.shape[0] == 7:
        self.length = 3
    return x + self.length


def _first_size(self, x):
    if not torch.is_tensor(self.length):
        self.length = x.new_full((), x.shape[0])
    return x * self.length


def _longest(self, x):
    return x / put(self, length=self.length if self.length > x.shape[0] else x.shape[0])


@pytest.mark.parametrize(
    ("step", "length"),
    [(_stretched, 0), (_longest, 0), (_longest, 5), (_set_at_one_size, 0), (_first_size, 0)],
)
def test_a_remembered_size_that_changes_values_is_refused(step, length):
    with pytest.raises(ConversionError, match=r"keeps state.*'length'"):
        to_trt(Keeps(step, length=length), ROWS, verify=False)


TABLES = {}


def _from_dict(n):
    if n not in TABLES:
        TABLES[n] = torch.linspace(0, 1, n)
    return TABLES[n]


@pytest.mark.parametrize("kind", ["lru_cache", "cache", "dict", "dynamic"])
def test_a_cold_cache_converts_and_is_left_with_nothing_fake(kind):
    ramp = lambda n: torch.linspace(0, 1, n)  # noqa: E731
    table = {"dict": _from_dict, "cache": functools.cache(ramp)}.get(kind) or functools.lru_cache(ramp)
    model = Fn(lambda x: x * table(x.shape[0])[:, None]).eval()
    m = to_trt(model, ROWS if kind == "dynamic" else (4, 3), verify=False)
    assert type(model(torch.ones(4, 3))) is torch.Tensor
    assert_matches(m, model, torch.randn(4, 3))


def test_a_failed_trace_leaves_nothing_fake_in_a_cache():
    table = functools.lru_cache(lambda n: torch.linspace(0, 1, n))
    model = Fn(lambda x: torch.from_numpy(np.unwrap((x * table(3)).numpy()))).eval()
    with pytest.raises(ConversionError, match="cannot be traced"):
        to_trt(model, (3,))
    assert model(torch.ones(3)).tolist() == [0, 0.5, 1]


@pytest.mark.parametrize("use", [lambda t: t(torch.ones).add_(1), lambda t: t(torch.rand)])
def test_a_cache_of_something_that_is_not_constant_is_refused(use):
    table = functools.cache(lambda make: make(3))
    with pytest.raises(ConversionError, match=r"keeps state.*'table'"):
        to_trt(Fn(lambda x: x + use(table)).eval(), (3,), verify=False)


def _accumulate(x, st):
    st["h"] = st["h"] + x
    return st["h"] * 2


@pytest.mark.parametrize("how", ["simulate", "load", "trace"])
def test_an_assignment_into_an_argument_is_made_on_every_call(how, tmp_path):
    shape = [(1,), {"h": torch.zeros(1)}]
    if how == "trace":
        run = trace(Fn(_accumulate).eval(), shape)
    else:
        m = to_trt(Fn(_accumulate).eval(), shape)
        m.save(tmp_path, simulation=True)
        run = (converter.load(tmp_path) if how == "load" else m).simulate
    st = {"h": (start := torch.zeros(1))}
    assert [run(torch.ones(1), st).item() for _ in range(3)] == [2, 4, 6]
    assert st["h"] == 3 and start == 0


def _edits(x, st):
    st.frames.append(x + 1)
    st.frames.pop(0)
    st.extra["new"] = {"sum": x.sum()}
    del st.extra["old"]
    st.rows += x.shape[0]
    return x * 2


def test_lists_objects_and_numbers_are_assigned_too():
    def state():
        return types.SimpleNamespace(frames=[torch.ones(3), torch.ones(3) * 2], extra={"old": 1}, rows=2)

    m, x = to_trt(Fn(_edits).eval(), [ROWS, state()]), torch.randn(5, 3)
    m.simulate(x, got := state())
    _edits(x, want := state())
    assert (got.rows, type(got.rows), list(got.extra)) == (7, int, ["new"])
    torch.testing.assert_close(tree_leaves(vars(got)), tree_leaves(vars(want)))


@pytest.mark.parametrize("reads", [False, True])
def test_a_key_that_the_model_adds_may_be_there_already_unless_it_is_read(reads):
    def step(features):
        features["y"] = features["x"] * 2 + (features.get("y", 0) if reads else 0)
        return features["y"]

    m, features = to_trt(Fn(step).eval(), [{"x": (3,)}]), {"x": torch.ones(3)}
    assert m.simulate(features) is features["y"]
    with pytest.raises(ConversionError, match="entries") if reads else contextlib.nullcontext():
        assert m.simulate(features).tolist() == [2, 2, 2]


def _tiny(kind):
    import transformers

    config = getattr(transformers, f"{kind}Config")(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        sliding_window=4,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def test_a_dynamic_cache_is_updated():
    model, ids = _tiny("Qwen2"), T([[1, 2, 3]])
    with torch.no_grad():
        cache = model(ids).past_key_values
        m = to_trt(model, {"input_ids": ids[:, :1], "past_key_values": copy.deepcopy(cache)})
        m.simulate(input_ids=T([[7]]), past_key_values=(ours := copy.deepcopy(cache)))
        model(input_ids=T([[7]]), past_key_values=cache)
    assert ours.get_seq_length() == 4
    torch.testing.assert_close(ours.layers[0].keys, cache.layers[0].keys)


def test_a_counter_in_a_sliding_cache_advances_and_then_stops_the_next_call():
    from transformers import StaticCache

    model = _tiny("Mistral")
    with torch.no_grad():
        model(T([[1, 2]]), past_key_values=(cache := StaticCache(model.config, max_cache_len=8)))
    m = to_trt(model, {"input_ids": T([[3]]), "past_key_values": copy.deepcopy(cache)})
    got = m.simulate(input_ids=T([[3]]), past_key_values=(ours := copy.deepcopy(cache))).logits
    with torch.no_grad():
        torch.testing.assert_close(got, model(T([[3]]), past_key_values=cache).logits)
    with pytest.raises(ConversionError, match=r"cumulative_length.*was 2"):
        m.simulate(input_ids=T([[4]]), past_key_values=ours)


@pytest.mark.parametrize(
    "risky",
    [
        lambda x: x / x.abs().max() if x.abs().max() > 6 else x,
        lambda x: x / 10 if x.max().item() > 6 else x,
        lambda x: x * [1, 2][int(x.argmax()) - 1],
        lambda x: torch.from_numpy(x.numpy() / 10),
    ],
)
def test_a_refusal_that_the_model_catches_is_not_taken_for_its_answer(risky):
    def step(x):
        try:
            x = risky(x)
        except Exception:
            return x + 0
        return x

    try:
        m = to_trt(Fn(step).eval(), (2,), verify=False)
    except ConversionError as error:
        assert "test_state.py" in str(error)
    else:
        assert_matches(m, step, T([10.0, 5.0]))


def test_an_error_that_pytorch_raises_too_may_be_caught():
    def step(x):
        try:
            return x.T.view(-1)
        except Exception:
            return x.T.reshape(-1)

    follows(Fn(step).eval(), (2, 3), calls=1)


def test_the_walk_stays_out_of_the_tool_that_runs_the_model():
    def step(x):
        assert x.ndim == 1  # which pytest rewrites into calls of its own
        return x

    assert len(Heap(Fn(step)).holders) < 100


@pytest.mark.parametrize(
    "options",
    [{"precision": "bf16"}, {"precision": "fp16"}, {"precision": "fp16", "io_dtype": "fp16"}],
    ids=str,
)
def test_state_and_its_updates_keep_their_precision(options):
    def fn(m, x):
        y = m.layer(x)
        m.count += 1
        m.average = 0.9995 * m.average + 0.0005 * y.mean()
        return y, m.count - 4000, m.average - 1

    layer = nn.Linear(4, 4)
    nn.init.constant_(layer.bias, 1.5)
    model = Net(fn, layer=layer, count=torch.tensor(4000.0), average=torch.ones(())).eval()
    m, x = to_trt(model, (2, 4), **options), torch.zeros(2, 4)
    for _ in range(60):
        (_, count, average), (*_, wanted) = m.simulate(x.to(m.dtype)), model(x)
    assert count == 60
    assert average.item() == pytest.approx(wanted.item(), rel=0.02)
