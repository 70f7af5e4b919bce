"""What we use of PyTorch beyond its documented names is listed in one file, and a change there is loud."""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx.experimental import proxy_tensor, symbolic_shapes

import converter
from converter import Input, to_trt
from converter.ir.compat import private
from tests.cases.case import Fn
from tests.support import converts

ROOT = Path(converter.__file__).parent
#: `os._exit`, and the steps of Transformers' `generate`.
NOT_PYTORCHS = {
    "building/worker_main.py": {"_exit"},
    "runtime/torch/generation/shell_model.py": {"_prepare_generated_length"},
    "runtime/torch/generation/running_batch.py": {
        "_get_logits_processor",
        "_prepare_generation_config",
        "_prepare_special_tokens",
    },
}
DYNAMIC = Input(min=(1, 2, 4, 4), max=(4, 2, 8, 8))


def network():
    return nn.Sequential(nn.Conv2d(2, 2, 1), nn.MaxPool2d(2)).eval()


def refused(model, shape, cause, **options):
    with pytest.raises(converter.ConversionError, match=cause) as caught:
        to_trt(model, shape, **options)
    assert "supports PyTorch 2.11 to 2.14" in str(caught.value)
    assert "Rewrite" not in str(caught.value)


@pytest.mark.parametrize("name", private.HOMES)
def test_this_pytorch_has_each_name(name):
    assert getattr(private, name) is not None


def test_setup_allows_the_supported_releases_and_no_others():
    first, last = private.SUPPORTED
    assert f'"torch>={first},<2.{int(last[2:]) + 1}"' in (ROOT.parent / "setup.py").read_text()


def test_a_renamed_name_costs_only_the_feature_that_needs_it(monkeypatch):
    monkeypatch.setitem(private.HOMES, "compute_overlapping_tensors", "torch._C:renamed")
    monkeypatch.delitem(vars(private), "compute_overlapping_tensors", raising=False)
    converts(nn.ReLU(), torch.randn(2))
    m, x = converts(lambda a, b: a.add_(1) + b, torch.randn(2), torch.randn(2)), torch.randn(4)
    with pytest.raises(converter.ConversionError, match=r"torch\._C\.renamed"):
        m.simulate(x[:2], x[2:])


@pytest.mark.parametrize("patched", ["validate_args", "patch_method", "pooled_size"])
def test_a_patched_name_that_is_gone(patched, monkeypatch):
    owner, name = private.place_of(patched)
    monkeypatch.delattr(owner, name)
    refused(network(), DYNAMIC, f"has no .*{name}")


def test_a_patched_function_with_another_parameter(monkeypatch):
    monkeypatch.setattr(*private.place_of("pooled_size"), lambda a, b, c, d, e, f, g, added: 0)
    refused(network(), DYNAMIC, "has changed the parameters")


def test_a_private_function_with_another_parameter(monkeypatch):
    def _ignore_backend_decomps(added):
        pass

    monkeypatch.setattr(private, "ignore_backend_decomps", _ignore_backend_decomps)
    refused(network(), DYNAMIC, "has changed the parameters of _ignore_backend_decomps")


def test_a_method_of_the_shape_environment_that_is_gone(monkeypatch):
    monkeypatch.delattr(symbolic_shapes.ShapeEnv, "guard_or_defer_runtime_assert")
    refused(network(), (1, 2, 4, 4), "ShapeEnv.guard_or_defer_runtime_assert")


def test_an_attribute_of_the_tracer_that_is_gone(monkeypatch):
    plain = proxy_tensor.PythonKeyTracer.trace

    @functools.wraps(plain)
    def trace(tracer, *args, **kwargs):
        del tracer.sympy_expr_tracker
        return plain(tracer, *args, **kwargs)

    monkeypatch.setattr(proxy_tensor.PythonKeyTracer, "trace", trace)
    refused(network(), (1, 2, 4, 4), "sympy_expr_tracker")


def test_a_tracer_that_names_no_modules_does_not_drop_module_precision(monkeypatch):
    monkeypatch.setattr(private, "name_modules_from", lambda function, root: None)
    refused(network(), (1, 2, 4, 4), "which module is running", module_precision={"0": "fp32"})


def test_the_users_own_mistakes_are_not_laid_on_pytorch():
    with pytest.raises(converter.InputError, match="no attribute 'shap'"):
        to_trt(Fn(lambda x: x.shap).eval(), (2,))


def test_a_function_of_the_users_may_have_the_name_of_one_of_ours():
    def explore(x):
        return x + 1 if x.shape[0] > 2 else x * 2

    def _call_module(x):
        return explore(x) - x

    m = to_trt(Fn(_call_module).eval(), Input(min=(1,), max=(4,)))
    assert [m.simulate(torch.full((n,), 3.0))[0].item() for n in (2, 3)] == [3, 1]


#: Documented, although they start with an underscore: PyTorch's check, and the members of named tuples.
DOCUMENTED = {"_check", "_make", "_replace", "_fields", "_asdict", "_getframe", "_apply"}


@functools.cache
def sources():
    return {str(path.relative_to(ROOT)): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}


def foreign_private_names(tree):
    """Private attributes that are used but not defined in the package, and private imports from torch."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            operator = re.search(r"\b(aten|ops\.\w+)$", ast.unparse(node.value))
            in_torch = re.match(r"torch\b", ast.unparse(node.value))
            if not operator and node.attr not in DOCUMENTED and (in_torch or node.attr not in our_names()):
                yield node.attr
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
            yield from (n for n in (*node.module.split("."), *(a.name for a in node.names)) if n[0] == "_")
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("_replaced", "_original"):
            named = (a.value for a in node.args if isinstance(a, ast.Constant) and isinstance(a.value, str))
            yield from (name for name in named if re.match("_[^_]", name))


@functools.cache
def our_names():
    names = set()
    for node in (node for tree in sources().values() for node in ast.walk(tree)):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.update([node.attr] if ast.unparse(node.value) == "self" else [])
    return names


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.x",
        "region._enabled = True",
        "from torch._ops import OpOverload",
        "_replaced(Distribution, '_validate_args', False)",
    ],
)
def test_each_way_to_name_a_private_part_is_found(line):
    assert list(foreign_private_names(ast.parse(line)))


def test_no_other_module_names_a_private_part_of_pytorch():
    found = {
        name: set(foreign_private_names(tree)) - NOT_PYTORCHS.get(name, set())
        for name, tree in sources().items()
    }
    assert {name: used for name, used in found.items() if used and not name.endswith("private.py")} == {}
