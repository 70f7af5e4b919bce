"""Kernel plugins, as far as they go without a GPU, and on one."""

import dataclasses
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.version import Version

import converter
from converter import ConversionError, Input, Unsupported, UnsupportedError, kernel_plugin, rule, to_trt
from converter.backend.lowering import registry
from converter.backend.plugins.descriptor import describe
from converter.backend.plugins.triton_aot import compile_kernel
from converter.runtime.serialization import store
from tests.cases.case import Fn
from tests.support import assert_matches

triton = pytest.importorskip("triton")
correlation = pytest.importorskip("trt_plugins.correlation")

IMAGES = [Input(min=(1, 3, 2, 2), max=(4, 3, 9, 9), axes={0: "batch", 2: "height", 3: "width"})] * 2


def _pool(a: torch.Tensor, b: torch.Tensor, cut: int) -> tuple[torch.Tensor, torch.Tensor]:
    return (a - b)[:, cut:, ::2].contiguous(), (a > b).flatten(2).sum(1)


pool = torch.library.custom_op("kernels::pool", _pool, mutates_args=())
pool.register_fake(_pool)


def call_of(op, launch=None, **options):
    """What the rule of a kernel plugin makes of `op(a, b, 1)` on dynamic shapes."""
    calls, overload = [], op._opoverload
    before = registry.RULES.get(overload)

    @rule(op)
    def _(*args):
        calls.append(describe(overload, args, {}, launch))
        raise Unsupported("seen")

    try:
        converter.check(Fn(lambda a, b: op(a, b, 1)).eval(), IMAGES, **options)
    finally:
        registry.RULES[overload] = before
    return calls[0]


@pytest.fixture(autouse=True)
def _private_triton_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(
    ("dtype", "shape", "radius"), [("float32", (2, 3, 5, 7), 2), ("float16", (1, 4, 1, 3), 1)]
)
def test_the_kernel_in_tritons_interpreter(dtype, shape, radius):
    from triton.runtime.interpreter import InterpretedFunction

    if Version(triton.__version__) < Version("3.7") and Version(np.__version__) >= Version("2.4"):
        pytest.skip(f"the interpreter of Triton {triton.__version__} cannot run a loop with this NumPy")
    first, second = torch.randn(2, *shape, dtype=getattr(torch, dtype))
    want = correlation.correlation(first, second, radius)
    memory = torch.full((want.numel() + 8,), 7.0, dtype=want.dtype)
    settings = correlation.launch(first, second, radius)
    InterpretedFunction(correlation.kernel.fn)[settings.pop("grid")](first, second, out=memory, **settings)
    torch.testing.assert_close(memory[:-8].view_as(want), want)
    assert (memory[-8:] == 7).all()


def test_correlation_finds_a_known_shift():
    first = torch.nn.functional.normalize(torch.randn(1, 16, 8, 8), dim=1)
    volume = correlation.correlation(first, first.roll((1, -2), (2, 3)), 2)
    assert (volume.argmax(1)[0, :7, 2:] == (2 + 1) * 5 + (2 - 2)).all()


@pytest.mark.parametrize(("target", "precision"), [("sm86", "fp32"), ("sm90", "fp16")])
def test_the_ptx_takes_exactly_what_tensorrt_passes(target, precision, tmp_path):
    call = call_of(correlation.correlation, correlation.launch, precision=precision)
    compiled = compile_kernel(correlation.kernel, call, target)
    parameters = re.search(r"\.entry \w+\(([^)]*)\)", compiled.ptx)[1]
    assert re.findall(r"\.param \.u(\d+)", parameters) == ["64", "64", "32", "32", "32", "32", "64"]
    (tmp_path / "kernel.ptx").write_text(compiled.ptx)
    gpu = re.search(r"\.target (\w+)", compiled.ptx)[1]
    assert gpu.startswith(f"sm_{target[2:]}")
    ptxas = triton.knobs.nvidia.ptxas.path
    subprocess.run([ptxas, f"--gpu-name={gpu}", "kernel.ptx"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: given.pop("grid"), "needs a 'grid'"),
        (lambda given: given.pop("width"), "must name each size"),
        (lambda given: given.update(WIDTH=3), "must name each size"),
        (lambda given: given.update(channels=0.5), "only int32 sizes"),
        (lambda given: given.update(BLOCK=given["width"]), "BLOCK .* depends on a dynamic size"),
    ],
)
def test_a_launch_that_does_not_fit_its_kernel(change, message, call_with_launch):
    call = dataclasses.replace(call_with_launch, launch=dict(call_with_launch.launch))
    change(call.launch)
    with pytest.raises(ConversionError, match=message):
        compile_kernel(correlation.kernel, call, "sm86")


@pytest.fixture(scope="module")
def call_with_launch():
    return call_of(correlation.correlation, correlation.launch)


def test_what_cannot_be_a_plugin():
    with pytest.raises(ConversionError, match="writes to its arguments"):
        kernel_plugin(torch.ops.aten.relu_.default)
    with pytest.raises(ConversionError, match="or neither"):
        kernel_plugin(pool, correlation.kernel)
    with pytest.raises(ConversionError, match="not a Triton kernel"):
        kernel_plugin(pool, print, print)


def test_rtx_points_to_fallback_which_works():
    model = Fn(lambda a, b: correlation.correlation(a.exp(), b, 1).relu()).eval()
    with pytest.raises(
        UnsupportedError, match=r"(?s)trt_plugins\.correlation.*RTX has no plugins.*fallback=True"
    ):
        to_trt(model, IMAGES, backend="rtx")
    with pytest.warns(converter.ConversionWarning, match="correlation will run in PyTorch"):
        m = to_trt(model, IMAGES, backend="rtx", fallback=True)
    assert_matches(m, model, *torch.randn(2, 2, 3, 4, 5))


def test_a_saved_plugin_that_calls_pytorch_needs_its_operator(tmp_path):
    program = to_trt(torch.nn.ReLU().eval(), (2,))._loaded.program
    record = json.dumps({"op": "elsewhere.warp.default", "arguments": [[], {}], "inputs": [], "outputs": []})
    engine = dataclasses.replace(program.engines[0], plugins=(record,))
    store.save(program.with_steps(lambda _: engine), tmp_path / "model")
    with pytest.raises(ConversionError, match=r"elsewhere\.warp.*import the module"):
        converter.load(tmp_path / "model")
    with pytest.raises(ConversionError, match="cannot run without torch"):
        converter.runtime.load(tmp_path / "model")


def test_the_glue_against_tensorrts_own_plugin_module(tmp_path):
    """The lean runtime has the registry. The bindings also link to a builder and a parser, never called."""
    lean, compiler = importlib.util.find_spec("tensorrt_lean_libs"), shutil.which("cc")
    if not (lean and compiler and importlib.util.find_spec("tensorrt_bindings")):
        pytest.skip("needs tensorrt-cu13-bindings, tensorrt-lean-cu13-libs and a C compiler")
    (runtime,) = Path(lean.origin).parent.glob("libnvinfer_lean.so.*")
    absent = "createInferBuilder createInferRefitter createNvOnnxParser createNvOnnxParserRefitter"
    names = [f"{name}_INTERNAL" for name in absent.split()]
    names += ["getBuilderPluginRegistry", "getNvOnnxParserVersion", "initLibNvInferPlugins"]
    source = "".join(f"void {name}(void) {{ __builtin_trap(); }}\n" for name in names)
    parser = tmp_path / f"libnvonnxparser.so{runtime.suffix}"
    subprocess.run(
        [compiler, "-shared", "-fPIC", "-xc", "-", "-o", parser], input=source, text=True, check=True
    )
    for name in ("libnvinfer", "libnvinfer_plugin"):
        (tmp_path / f"{name}.so{runtime.suffix}").symlink_to(runtime)
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    command = [sys.executable, "-m", "tests.plugins.drive_bindings"]
    subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | {"LD_LIBRARY_PATH": paths}, check=True
    )


@pytest.mark.gpu
@pytest.mark.parametrize("op", [pool, correlation.correlation], ids=["in_pytorch", "compiled"])
def test_a_plugin_runs_and_loads_again(op, tmp_path):
    plugins = pytest.importorskip("tensorrt.plugin", reason="needs standard TensorRT 10.6")
    if op is correlation.correlation and not hasattr(plugins, "KernelLaunchParams"):
        pytest.skip("needs standard TensorRT 10.9")
    kernel_plugin(pool)
    model, args = Fn(lambda a, b: op(a.exp(), b, 1)).eval(), torch.randn(2, 2, 3, 4, 5)
    to_trt(model, IMAGES, backend="tensorrt").save(tmp_path / "model")
    torch.testing.assert_close(
        converter.load(tmp_path / "model")(*args.cuda()), model(*args), check_device=False
    )
