"""Helpers that tests share."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

from converter import Input, to_trt
from converter.core.errors import CaptureError
from tests.cases.case import Fn

#: Older than the release that the published figures are for, which traces more operators.
OLDER_TORCH = torch.__version__ < "2.14"


def input_shape(case):
    """A `Case`'s inputs as `to_trt` takes them."""
    ranges = case.dynamic or [None] * len(case.inputs)
    return [Input(min=r[0], max=r[1], example=x) if r else x for x, r in zip(case.inputs, ranges)]


def assert_near(found, expected, tolerance=1e-4, **limits):
    """The same dtypes and shapes, and values within `tolerance` times the largest of each tensor.

    With `rtol` and `atol`, each element is held to its own size. Integers must be exact.
    """
    found, expected = tree_leaves(found), tree_leaves(expected)
    assert len(found) == len(expected)
    for index, (got, want) in enumerate(zip(found, expected)):
        allowed = {"rtol": 0, "atol": 0}
        if (
            isinstance(want, torch.Tensor)
            and (want.is_floating_point() or want.is_complex())
            and want.numel()
        ):
            largest = float(want.detach().abs().nan_to_num(0, 0, 0).max())
            allowed = limits or {"rtol": 0, "atol": tolerance * largest}
        torch.testing.assert_close(got, want, equal_nan=True, msg=f"result {index}: {{}}".format, **allowed)


def assert_matches(m, model, *args, **limits):
    """A converted model in the simulator, or any other function, is near `model` on these arguments."""
    with torch.no_grad():
        expected = model(*(a.clone() if isinstance(a, torch.Tensor) else a for a in args))
        assert_near(getattr(m, "simulate", m)(*args), expected, **limits)


@contextlib.contextmanager
def skipping_what_torch_cannot_trace(model, *args, dynamic_shapes=None):
    """On an older torch, a failed capture skips the test if `torch.export` fails by itself as well."""
    try:
        yield
    except CaptureError:
        if OLDER_TORCH:
            try:
                torch.export.export(model, args, dynamic_shapes=dynamic_shapes)
            except Exception as error:
                pytest.skip(f"torch {torch.__version__} cannot trace this: {str(error).strip()[:120]}")
        raise


def converts(model, *args, shapes=None, tolerance=1e-4, **options):
    """Convert a module or function with verification off, compare it here, and return the result."""
    model = model.eval() if isinstance(model, torch.nn.Module) else Fn(model).eval()
    with skipping_what_torch_cannot_trace(model, *args):
        m = to_trt(model, shapes or list(args), verify=False, **options)
    assert_matches(m, model, *args, tolerance=tolerance)
    return m
