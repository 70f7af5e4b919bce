"""Small programs whose engines TensorRT really builds, made by hand so that they depend on no lowering."""

import dataclasses
import functools

import numpy as np

from converter import simulator
from converter.core import _trt, gpu
from converter.core.ports import Binding, Role
from converter.core.program import Engine, Method, Program
from converter.core.sizes import Range, evaluate
from converter.runtime.serialization import store

AXES = {"batch": Range(0, 4, 16)}
SCALE = np.arange(1, 5, dtype=np.float32).reshape(1, 4)


def build(inputs, outputs, define):
    """An engine from `define(trt, network, *input tensors) -> output tensors`."""
    found = gpu.current()
    standard = found is not None and _trt.installed("tensorrt")
    return _build("tensorrt" if standard else "rtx", (found.sm,) if standard else (), inputs, outputs, define)


@functools.cache
def _build(name, targets, inputs, outputs, define):
    backend = _trt.backend(name)
    trt = backend.trt
    builder = trt.Builder(logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    tensors = []
    for binding in inputs:
        declared = [size if isinstance(size, int) else -1 for size in binding.shape]
        tensors.append(network.add_input(binding.name, backend.dtype(binding.dtype), declared))
        if -1 in declared:
            points = [
                {axis: getattr(span, at) for axis, span in AXES.items()} for at in ("min", "opt", "max")
            ]
            profile.set_shape(
                binding.name, *([evaluate(s, point) for s in binding.shape] for point in points)
            )
    for binding, tensor in zip(outputs, define(trt, network, *tensors), strict=True):
        tensor.name = binding.name
        network.mark_output(tensor)
    config.add_optimization_profile(profile)
    plan = bytes(builder.build_serialized_network(network, config))
    read = simulator.read(network, trt)
    return Engine(plan, inputs, outputs, name, backend.version, targets, 0, 0, len(read.layers), network=read)


@functools.cache
def logger(trt):
    return trt.Logger(trt.Logger.INTERNAL_ERROR)


def _scale_and_add(trt, network, x, y):
    scale = network.add_constant(SCALE.shape, SCALE).get_output(0)
    scaled = network.add_elementwise(x, scale, trt.ElementWiseOperation.PROD).get_output(0)
    total = network.add_elementwise(scaled, y, trt.ElementWiseOperation.SUM).get_output(0)
    return total, network.add_elementwise(x, y, trt.ElementWiseOperation.GREATER).get_output(0)


def _double(trt, network, x):
    return [network.add_elementwise(x, x, trt.ElementWiseOperation.SUM).get_output(0)]


def _constant(trt, network):
    return [network.add_identity(network.add_constant(SCALE.shape, SCALE).get_output(0)).get_output(0)]


def of(engine, writes=None):
    """`writes` names, for some inputs, the output that is their new contents."""
    dynamic = any(isinstance(size, str) for binding in engine.inputs for size in binding.shape)
    return Program.of(method(engine.inputs, engine.outputs, [engine], writes, axes=AXES if dynamic else {}))


def method(inputs, outputs, steps, writes=None, **fields):
    plain, targets = Method.of(inputs, outputs, steps, **fields), {v: k for k, v in (writes or {}).items()}
    ports = [
        dataclasses.replace(port, role=Role.WRITE, target=targets[port.name])
        if port.name in targets
        else port
        for port in plain.ports
    ]
    return dataclasses.replace(plain, ports=tuple(ports))


def two_inputs(**fields):
    """total = x * SCALE + y and greater = x > y, with a dynamic batch."""
    shape = ("batch", 4)
    inputs = (Binding("x", "float32", shape), Binding("y", "float32", shape))
    outputs = (Binding("total", "float32", shape), Binding("greater", "bool", shape))
    return of(build(inputs, outputs, _scale_and_add), **fields)


def double(dtype="float32", shape=("batch", 4), names=("x", "twice"), **fields):
    inputs, outputs = (Binding(names[0], dtype, shape),), (Binding(names[1], dtype, shape),)
    return of(build(inputs, outputs, _double), **fields)


def constant():
    return of(build((), (Binding("scale", "float32", (1, 4)),), _constant))


def save(program, folder):
    store.save(program, folder, simulation=[simulator.dumps(engine.network) for engine in program.engines])
    return folder


def arrays(batch, seed=0):
    """Inputs for `two_inputs`, and its outputs."""
    x, y = np.random.default_rng(seed).integers(-99, 99, (2, batch, 4)).astype(np.float32)
    return {"x": x, "y": y}, {"total": x * SCALE + y, "greater": x > y}
