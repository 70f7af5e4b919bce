"""Takes our plugins through the real `tensorrt.plugin` and plugin registry. Run by `test_kernels.py`.

Standard TensorRT's builder needs a GPU, so this makes the calls into a plugin that it would make, and
evaluates the size expressions that it gets back.
"""

import contextlib
import importlib
import json
import operator
import sys
import types
from unittest import mock

import numpy as np
import tensorrt_bindings as trt
import torch

from converter.backend import plugins as kernels
from converter.backend.plugins import torch_op, triton_aot
from converter.core import _trt
from tests.plugins.test_kernels import call_of, pool
from trt_plugins import correlation

sys.modules["tensorrt"] = trt
plugins = importlib.import_module("tensorrt_bindings.plugin")
backend = _trt.Backend("tensorrt", trt)
REQUEST = trt.QuickPluginCreationRequest.UNKNOWN


class Expressions:
    """An `IExprBuilder` for one call's sizes."""

    def __init__(self):
        self.values = {}

    def constant(self, value):
        made = trt.IDimensionExpr.__new__(trt.IDimensionExpr)
        self.values[id(made)] = value, made
        return made

    def value(self, expression):
        return self.values[id(expression)][0]

    def operation(self, kind, a, b):
        how = {
            "SUM": operator.add,
            "PROD": operator.mul,
            "FLOOR_DIV": operator.floordiv,
            "MIN": min,
            "MAX": max,
        }
        return self.constant(how[kind.name](self.value(a), self.value(b)))


def create(definition, phase):
    namespace, name = definition.plugin_id.split("::")
    creator = trt.get_plugin_registry().get_creator(name, "1", namespace)
    return creator.create_plugin(name, namespace, trt.PluginFieldCollection([]), phase, REQUEST)


def outputs_of(plugin, dtypes, shapes, expressions):
    found = plugin.get_output_data_types(dtypes, [len(shape) for shape in shapes])
    with mock.patch.object(trt, "DimsExprs", lambda length: [None] * length):
        given = [[expressions.constant(size) for size in shape] for shape in shapes]
        made = plugin.get_output_shapes(given, [], expressions)
    return found, [[expressions.value(size) for size in shape] for shape in made]


def described(dtype, shape):
    desc = trt.PluginTensorDesc()
    desc.type, desc.dims, desc.format = dtype, shape, trt.TensorFormat.LINEAR
    return desc


def compiled_kernel():
    call = call_of(correlation.correlation, correlation.launch, precision="fp16")
    definition = triton_aot.define(plugins, backend, correlation.kernel, call, "sm86")
    assert triton_aot.define(plugins, backend, correlation.kernel, call, "sm86") is definition
    plugin, expressions = create(definition, trt.TensorRTPhase.BUILD), Expressions()
    shapes = [[2, 3, 5, 7]] * 2
    assert outputs_of(plugin, [trt.float16] * 2, shapes, expressions) == ([trt.float16], [[2, 9, 5, 7]])

    class Sizes(dict):
        pass

    descs = [trt.DynamicPluginTensorDesc() for _ in range(3)]
    for desc, shape in zip(descs, [*shapes, [2, 9, 5, 7]]):
        desc.desc = described(trt.float16, shape)
    launch, sizes = types.SimpleNamespace(), Sizes()
    plugin.set_tactic(0)
    # TensorRT's own wrapper of a size cannot be read from Python.
    with mock.patch.object(plugins._tensor, "SymExprImpl", lambda size: expressions.value(size._expr)):
        plugin.get_launch_params(None, descs, 2, launch, sizes, expressions)
    assert (launch.grid_x, launch.grid_y, launch.grid_z, launch.block_x) == (3, 1, 1, 128)
    assert list(sizes.values()) == [3, 5, 7, 630]
    name, ptx = plugin.get_kernel([desc.desc for desc in descs[:2]], [descs[2].desc])
    assert f".entry {name}(".encode() in ptx


def calling_pytorch():
    record = json.loads(json.dumps(call_of(pool).record))
    kernels.kernel_plugin(pool)
    saved = types.SimpleNamespace(backend="tensorrt", plugins=[json.dumps(record)])
    kernels.register([saved])
    (name,) = [name for name in vars(plugins.op.trt_converter) if "pool" in name]
    definition = torch_op.define(plugins, backend, pool, call_of(pool).record)
    assert definition.plugin_id.endswith(name), "loading must define the plugin that converting did"

    a, b = torch.randn(2, 3, 5, 7), torch.randn(2, 3, 5, 7)
    want = pool(a, b, 1)
    built = create(definition, trt.TensorRTPhase.BUILD)
    dtypes, shapes = outputs_of(built, [trt.float32] * 2, [a.shape] * 2, Expressions())
    assert (dtypes, shapes) == ([trt.float32, trt.int64], [list(t.shape) for t in want])

    got = [torch.zeros_like(t) for t in want]
    streams = []

    def as_tensor(memory, device):  # host memory stands in for the GPU's
        return torch.from_numpy(
            np.asarray(types.SimpleNamespace(__array_interface__=memory.__cuda_array_interface__))
        )

    def on(stream):
        streams.append(stream)
        return contextlib.nullcontext()

    with (
        mock.patch("torch.as_tensor", as_tensor),
        mock.patch.multiple("torch.cuda", ExternalStream=str, stream=on),
    ):
        create(definition, trt.TensorRTPhase.RUNTIME).enqueue(
            [described(trt.float32, list(a.shape))] * 2,
            list(map(described, dtypes, shapes)),
            [a.data_ptr(), b.data_ptr()],
            [t.data_ptr() for t in got],
            [a.stride()] * 2,
            [t.stride() for t in got],
            77,
        )
    torch.testing.assert_close(got, list(want))
    assert streams == ["77"]


compiled_kernel()
calling_pytorch()
