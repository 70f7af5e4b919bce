"""A traced model behaves as the user's own object does, whatever its code is called or looks like."""

import logging
import os
import re
import signal
import threading
import types
import warnings
import weakref

import pytest
import torch
from torch import nn

from converter import ConversionError, Input, VerificationError, to_trt, verify
from converter.core.errors import InputError
from tests.cases.case import Fn, Net
from tests.support import assert_matches

GAINS = {}


def hooked(gain_for):
    """`gain_for` takes the model, and gives a function from a layer to its gain."""
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Linear(3, 3))
    gain = gain_for(model)
    for layer in model:
        layer.register_forward_hook(lambda layer, args, y: y * gain(layer))
    return model


def by_global(model):
    GAINS[model[0]] = 6.0
    return lambda layer: GAINS.get(layer, 1.0)


def by_id(model):
    skip = {(id(model[0]), "gain")}
    return lambda layer: 6.0 if (id(layer), "gain") in skip else 1.0


def by_helper(model):
    helper = types.SimpleNamespace(layer=model[0])
    return lambda layer: 6.0 if layer is helper.layer else 1.0


def by_weak_reference(model):
    first = weakref.ref(model[0])
    return lambda layer: 6.0 if layer is first() else 1.0


def by_weak_keys(model):
    gains = weakref.WeakKeyDictionary({model[0]: 6.0})
    return lambda layer: gains.get(layer, 1.0)


def by_weight(model):
    gains = {model[0].weight: 6.0}
    return lambda layer: gains.get(getattr(layer, "weight", None), 1.0)


def contents(model):
    return [(id(vars(m)), m.training) for m in model.modules()], [
        (id(p), p.dtype) for p in model.parameters()
    ]


@pytest.mark.filterwarnings("ignore:The model is in training mode")
@pytest.mark.parametrize("how", ["eval", "train", "half"])
@pytest.mark.parametrize(
    "gain_for", [by_global, by_id, by_helper, by_weak_reference, by_weak_keys, by_weight]
)
def test_a_model_that_knows_its_layers_by_identity(gain_for, how):
    model, x = getattr(hooked(gain_for).eval(), how)(), torch.randn(2, 3)
    x, before = x.half() if how == "half" else x, contents(model)
    m = to_trt(model, x)
    verify(m, model, x)
    assert contents(model) == before
    assert_matches(m, model.eval(), x, tolerance=5e-3)


def test_the_copy_keeps_what_getstate_would_drop():
    class Forgetful(nn.Linear):
        def __getstate__(self):
            return {key: value for key, value in vars(self).items() if key != "gain"}

        def forward(self, x):
            return super().forward(x) * getattr(self, "gain", 1.0)

    model = Forgetful(3, 3).eval()
    model.gain = 6.0
    assert_matches(to_trt(model, (2, 3)), model, torch.randn(2, 3))


def test_the_reference_is_the_users_own_object():
    model = nn.Linear(3, 3).eval()
    label = f"{id(model):x}"  # which no search for references finds
    model.register_forward_hook(lambda layer, args, y: y * (6 if f"{id(layer):x}" == label else 1))
    with pytest.raises(VerificationError):
        to_trt(model, (2, 3))


RELU = nn.ReLU()


@pytest.mark.parametrize(
    "asks",
    [
        lambda m, x: m.a is m.b,
        lambda m, x: m.layers[0] is m.layers[2],
        lambda m, x: type(m.layers[1]) is nn.Linear,
        lambda m, x: type(x) is torch.Tensor and type(x + 1) in (torch.Tensor,),
        lambda m, x: type(m.a.weight) is nn.Parameter,
        lambda m, x: isinstance(x.shape[0], int) and type(x.shape[0]) is int,
        lambda m, x: int is int and isinstance(int, type) and int(x.shape[0]) > 0,
        lambda m, x: m.kept[0] is m.a.weight,
    ],
)
def test_python_gives_the_same_answers_while_tracing(asks):
    shared = nn.Linear(3, 3)
    model = Net(lambda m, x: m.layers(m.b(m.a(x))) * (2 if asks(m, x) else 1), a=shared, b=shared).eval()
    model.layers, model.kept = nn.Sequential(RELU, nn.Linear(3, 3), RELU).eval(), [shared.weight]
    assert asks(model, torch.ones(2, 3))
    m = to_trt(model, Input(min=(1, 3), max=(40, 3)), verify=False)
    assert_matches(m, model, torch.randn(7, 3) * 9)


def pick_checkpoint(y, key):
    return y * {"7": 10, "b7": 10}.get(key, 1)


def stored(y):
    log_key = f"b{y.shape[0]}"
    print(log_key)
    return y * (10 if log_key == "b7" else 1)


def named(n):
    return f"b{n}"


def caught(y):
    try:
        return y * {"7": 10}[f"{y.shape[0]}"]
    except KeyError:
        return y


warn = {"7": 10}.get
USES = [
    lambda y: pick_checkpoint(y, f"{y.shape[0]}"),
    lambda y: pick_checkpoint(y, key="b" + str(y.shape[0])),
    lambda y: pick_checkpoint(y, named(y.shape[0])),
    lambda y: y * warn(f"{y.shape[0]}", 1),
    lambda y: y * warn(key := f"{y.shape[0]}", 1) + (key is None),
    lambda y: y * (10 if re.search("7", f"{y.shape}") else 1),
    lambda y: y * len(f"{y.shape[0]}"),
    stored,
    caught,
]


@pytest.mark.parametrize("fn", USES)
def test_text_of_a_size_that_is_used(fn):
    m = to_trt(Fn(fn).eval(), Input(min=(1, 3), max=(12, 3)), verify=False)
    for rows in 1, 7, 12:
        assert_matches(m, fn, torch.ones(rows, 3))
    with pytest.raises(ConversionError, match=os.path.basename(__file__)):
        to_trt(Fn(fn).eval(), Input(min=(1, 3), max=(400, 3)), verify=False)


def say(*parts, verbose=False):
    if verbose:
        print(*parts)


def messages(y):
    text = f"rows: {y.shape[0]}"
    text += "."
    say(text, f"{y.shape}")
    say(text, y, verbose=True)
    print(y.shape, named(y.shape[0]), f"{text}!")
    logging.getLogger(__name__).debug(f"{y.shape} {y}")
    logging.getLogger(__name__).error(text)
    warnings.warn(text, stacklevel=1)
    torch._assert(y.shape[1] == 3, f"bad {y.shape}")
    if y.shape[0] == 99:
        raise ValueError(f"not {y.shape[0]}")
    with torch.profiler.record_function(f"step {y.shape[0]}"):
        return y + 1


@pytest.mark.filterwarnings("ignore:rows")
def test_text_that_is_only_shown_fixes_no_size_and_needs_no_source():
    source = "lambda y: (say(f'{y.shape}'), while_ := 2 if y.sum() > 0 else 3, y * while_)[-1]"
    for fn in messages, eval(source, {"say": say}):
        assert_matches(to_trt(Fn(fn).eval(), Input(min=(1, 3), max=(400, 3))), fn, torch.ones(7, 3))


def test_text_of_a_counter_that_is_used_is_refused():
    def fn(m, x):
        m.calls += 1
        return x * {"50": 2}.get(f"{m.calls}", 1)

    model = Net(fn).eval()
    model.calls = 0
    with pytest.raises(ConversionError, match="calls"):
        to_trt(model, (2, 3))


def test_a_question_about_layout_binds_the_caller_only_if_the_answer_matters():
    def harmless(x):
        tight = x.is_contiguous()
        return (x if tight else x.contiguous()) + 1

    def check(x):
        return (x if x.is_contiguous() else x.contiguous()) * (2 if x.is_contiguous() else 3)

    strided = torch.randn(3, 2).T
    assert_matches(to_trt(Fn(harmless).eval(), (2, 3)), harmless, strided)
    with pytest.raises(InputError, match="contiguous"):
        to_trt(Fn(check).eval(), (2, 3)).simulate(strided)


def test_other_threads_keep_their_random_numbers_and_are_not_told_of_a_compiler(tmp_path):
    def bystander():
        with open(tmp_path / "seen", "a") as file:
            print(torch.rand(()).item(), torch.compiler.is_compiling(), file=file)

    def fn(x):
        (thread := threading.Thread(target=bystander)).start(), thread.join()
        return x + torch.rand_like(x) + torch.poisson(torch.zeros(3))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        to_trt(Fn(fn).eval(), (2, 3), precision="fp16", fallback=True)
    bystander()
    seen = (tmp_path / "seen").read_text().splitlines()
    assert len(set(seen)) == len(seen) > 2 and all(line.endswith("False") for line in seen)


def test_ctrl_c_waits_until_pytorch_has_returned_from_python():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Interrupted(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            signal.raise_signal(signal.SIGINT)
            os.environ["REACHED"] = "1"
            return op(*args, **kwargs or {})

    def fn(x):
        with Interrupted():
            return x.neg()

    with pytest.raises(KeyboardInterrupt):
        to_trt(Fn(fn).eval(), (2, 3))
    assert os.environ.pop("REACHED") and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    to_trt(nn.ReLU().eval(), (2, 3))
