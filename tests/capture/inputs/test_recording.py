import dataclasses
import inspect
import threading

import pytest
import torch
from torch import nn

from converter import InputError, VerificationError, record, to_trt, verify
from converter.capture.inputs.parse import read_inputs
from converter.core.sizes import Range
from tests.cases.case import Fn
from tests.support import assert_matches


@dataclasses.dataclass
class Extra:
    shift: torch.Tensor
    crop: tuple


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.text = nn.Conv2d(2, 2, 3, padding=1), nn.Linear(4, 2)
        self.eval()

    def forward(self, sample, step, context, extra=None, gain=1.0, *, return_dict=True):
        y = self.conv(sample) * step * gain + self.text(context).mean(1)[..., None, None]
        y = y if extra is None else (y + extra.shift)[:, :, : extra.crop[0], : extra.crop[1]]
        return {"sample": y} if return_dict else (y,)

    def decode(self, z):
        return self.conv(z)


def arguments(batch=2, height=4, width=4, tokens=5):
    return torch.randn(batch, 2, height, width), torch.rand(()), torch.randn(batch, tokens, 4)


def shapes_of(model, calls):
    return {binding.name: binding.shape for binding in read_inputs(model, calls).bindings()}


def test_what_varied_is_a_range_what_was_equal_is_tied_and_literals_are_kept():
    model = Denoiser()
    with record(model) as calls:
        for size in [(1, 4, 6), (3, 8, 5), (3, 8, 5), (2, 6, 6)]:
            sample, step, context = arguments(*size)
            model(sample, step, context=context, extra=Extra(sample + 1, (3, 2)), return_dict=False)
    assert shapes_of(model, calls) == {
        "sample": ("sample_0", 2, "sample_2", "sample_3"),
        "step": (),
        "context": ("sample_0", 5, 4),
        "extra_shift": ("sample_0", 2, "sample_2", "sample_3"),
    }
    axes = read_inputs(model, calls).axes
    assert list(axes.values()) == [Range(1, 3, 3), Range(4, 8, 8), Range(5, 5, 6)]
    assert "4 calls of Denoiser.forward" in repr(calls) and "(sample_0=1..3, 5, 4)" in repr(calls)
    m, (sample, step, context) = to_trt(model, calls), arguments(2, 7, 5)
    rest = {"extra": Extra(sample * 2, (3, 2)), "return_dict": False}
    torch.testing.assert_close(
        m.simulate(sample, step, context, **rest), model(sample, step, context, **rest)
    )
    assert verify(m, model, calls).shapes > 1


def test_a_tuple_of_integers_is_no_shape():
    model = Fn(lambda x, size: nn.functional.interpolate(x, size)).eval()
    with record(model) as calls:
        model(x := torch.randn(1, 1, 2, 2), (4, 6))
    assert to_trt(model, calls).simulate(x, (4, 6)).shape == (1, 1, 4, 6)


def test_keywords_defaults_and_direct_calls_of_forward_are_one_kind_of_call():
    model, (sample, step, context) = Denoiser(), arguments()
    before = inspect.signature(model.forward)
    with record(model) as calls:
        assert inspect.signature(model.forward) == before
        model(sample, step, context, None)
        model.forward(context=context, step=step, sample=sample, gain=1.0)
        with pytest.raises(TypeError):
            model(sample)
    assert len(calls) == 2 and "forward" not in vars(model)
    assert_matches(to_trt(model, calls), model, sample, step, context)


def test_the_modules_own_hooks_apply_once_and_inputs_are_copied_before_it_writes_them():
    model = Fn(lambda x: x.add_(1)).eval()
    model.register_forward_pre_hook(lambda module, args: args[0].mul_(10))
    with record(model) as calls, torch.inference_mode():
        model(torch.ones(2))
    (call,) = calls
    assert [tensor.tolist() for tensor in call.values()] == [[1, 1]] and len(model._forward_pre_hooks) == 1
    assert to_trt(model, calls).simulate(torch.ones(2)).tolist() == [11, 11]


def test_a_method_is_recorded_and_an_error_restores_it():
    model = Denoiser()
    with pytest.raises(KeyError), record(model.decode) as calls:
        model.decode(torch.randn(1, 2, 4, 4))
        model(*arguments())
        raise KeyError
    assert [list(call) for call in calls] == [["z"]] and "decode" not in vars(model)


def test_it_keeps_few_calls_from_all_over_and_every_call_counts_towards_the_range():
    model = nn.Identity()
    with record(model, max_calls=8) as calls:
        for index in range(500):
            model(torch.full(({100: 1, 300: 9}.get(index, 4),), float(index)))
    kept = [int(call["input"][0]) for call in calls]
    assert calls.count == 500 and len(kept) <= 10 and {100, 300} < {*kept} and max(kept) > 300
    assert read_inputs(model, calls).axes == {"input_0": Range(1, 4, 9)}


def test_threads_are_all_recorded():
    model = nn.Identity()
    with record(model) as calls:
        threads = [threading.Thread(target=model, args=(torch.ones(n),)) for n in range(1, 9)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert sorted(len(call["input"]) for call in calls) == list(range(1, 9))


def test_widening():
    model = Denoiser()
    with record(model) as calls:
        model(*arguments(2, 4, 4))
        model(*arguments(2, 8, 8))
    assert shapes_of(model, calls)["sample"] == (2, 2, "sample_2", "sample_2")
    calls.widen("context", 0, min=1, max=6).widen("sample", -1, max=12).widen("sample", 2, min=3, tied=False)
    assert shapes_of(model, calls) == {
        "sample": ("sample_0", 2, "sample_2", "sample_3"),
        "step": (),
        "context": ("sample_0", 5, 4),
    }
    assert_matches(to_trt(model, calls), model, *arguments(6, 3, 12))
    for given, message in [
        (("smaple", 0), "The inputs are: sample, step, context, gain"),
        (("step", 0), "has 0 axes"),
        (("sample", 0), r"is 1\.\.6, and 1\.\.5 does not cover"),
    ]:
        with pytest.raises(InputError, match=message):
            calls.widen(*given, max=5)


def test_the_real_calls_are_what_is_verified():
    def wrong_on_one_call(x):
        return x + (not torch.compiler.is_exporting() and bool((x == 7).any()))

    model = Fn(wrong_on_one_call).eval()
    with record(model) as calls:
        for length, value in [(2, 1.0), (6, 7.0), (9, 1.0), (9, 2.0)]:
            model(torch.full((length,), value))
    with pytest.raises(VerificationError, match=r"\(6,\)"):
        to_trt(model, calls)


@pytest.mark.filterwarnings("ignore:.*int8")
def test_all_the_calls_calibrate():
    model = nn.Sequential(nn.Linear(8, 8)).eval()
    with record(model) as calls:
        for scale in (1, 1, 6, 1):
            model(torch.randn(4, 8) * scale)
    loud = list(calls)[2]["input"]
    m = to_trt(model, calls, precision="int8", calibration=calls)
    assert (m.simulate(loud) - model(loud)).abs().max() < 0.1 * model(loud).abs().max()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": 3}, "step is a tensor of rank 0 in one, and a number in another"),
        ({"step": torch.ones(1)}, "and a tensor of rank 1"),
        ({"extra": Extra(torch.ones(1), (1, 1))}, r"extra\['shift'\] is absent"),
    ],
)
def test_calls_that_cannot_share_an_engine_say_how_they_differ(change, message):
    model, given = Denoiser(), dict(zip(("sample", "step", "context"), arguments()))
    with record(model) as calls:
        model(**given)
        model(**given | change)
    with pytest.raises(InputError, match=f"(?s)cannot share an engine.*{message}"):
        read_inputs(model, calls)


def test_misuse():
    model = Fn(lambda x, function: function(x)).eval()
    with record(model) as calls, pytest.raises(InputError, match="after the `with` block"):
        to_trt(model, calls)
    with pytest.raises(InputError, match="never called"):
        to_trt(model, calls)
    with record(model) as calls:
        assert model(torch.ones(1), torch.neg) == -1
    with pytest.raises(InputError, match="builtin_function"):
        to_trt(model, calls)
    for given, message in [((torch.relu,), "Module or a method"), ((model, 0), "max_calls")]:
        with pytest.raises(InputError, match=message), record(*given):
            pass
