"""What conversion changes in the process is undone, and other threads do not see it."""

import gc
import logging
import math
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributions import Distribution, Normal
from torch.nn.modules import transformer

from converter import Input, to_trt, trace
from converter.ir.compat import patches, private
from tests.cases.case import Fn


def process_state():
    return (
        sys.stderr,
        list(warnings.filters),
        logging.Logger.handle,
        nn.Module.__call__,
        nn.Module.__call__.__code__,
        nn.Module.__getattr__,
        vars(Distribution)["_validate_args"],
        transformer._detect_is_causal_mask.__code__,
        [vars(owner).get(name) for owner, name in map(private.place_of, private.PATCHED)],
        private.shapes_config.backed_size_oblivious,
        torch.backends.mha.get_fastpath_enabled,
        gc.isenabled(),
        (max, min, math.pow, torch.compiler.is_exporting()),
        math,
        {"len", "int", "float", "type", "isinstance"} & globals().keys(),
    )


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_every_way_out_undoes_them(error):
    def forward(x):
        if error and "int" in globals():  # the second trace, which has all the patches
            raise error
        return x * len(x) / math.sqrt(x.shape[0])

    to_trt(nn.ReLU().eval(), (2, 3))  # imports add warning filters
    before = process_state()
    if error is None:
        to_trt(Fn(forward).eval(), Input(min=(1, 3), max=(4, 3)))
    else:
        with pytest.raises((KeyboardInterrupt, Exception), match="fixes it" if error is ValueError else None):
            to_trt(Fn(forward).eval(), Input(min=(1, 3), max=(40, 3)))  # too many sizes to trace each
    assert process_state() == before


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_another_thread_runs_pytorch_as_ever_while_a_model_is_traced(capsys, caplog, monkeypatch):
    monkeypatch.setattr(Distribution, "_validate_args", True)  # torch.compile turns it off in torch 2.11
    other, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU()), torch.randn(2, 3)
    seen = []

    def bystander():
        print("printed", file=sys.stderr)
        logging.getLogger("bystander").error("logged")
        warnings.warn("warned", stacklevel=1)
        with pytest.raises(ValueError, match="scale"):
            Normal(0.0, -1.0)
        mask = nn.Transformer.generate_square_subsequent_mask(3)
        return other(x), transformer._detect_is_causal_mask(mask), type(other[0].weight)

    def forward(y):
        print("hidden", file=sys.stderr)
        warnings.warn("hidden", stacklevel=1)
        SEEN(in_another_thread(bystander))
        return y + 1

    SEEN = seen.append
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graph = trace(Fn(forward).eval(), (2, 3)).graph

    (result, causal, kind), *_ = seen
    assert torch.equal(result, other(x)) and result.requires_grad and causal and kind is nn.Parameter
    assert not any("linear" in str(node.target) for node in graph.nodes)
    assert {str(warning.message) for warning in caught} == {"warned"}
    assert set(capsys.readouterr().err.split()) == {"printed"}
    assert set(caplog.messages) == {"logged"}


def test_another_thread_keeps_the_transformer_shortcut_while_the_reference_runs():
    with patches.plain_transformers():
        assert not torch.backends.mha.get_fastpath_enabled()
        assert in_another_thread(lambda: torch.backends.mha.get_fastpath_enabled())
