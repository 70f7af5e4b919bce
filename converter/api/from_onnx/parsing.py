"""Runs NVIDIA's parser, and finds every node that it or the runtime cannot take, not just the first."""

from __future__ import annotations

import collections
import re
from pathlib import Path

import onnx

from ... import simulator
from ...backend.support import Support
from ...building.builder import Builder
from ...core.aliases import TrtObject
from ...core.errors import BuildError
from ...core.options import Options
from ...core.report import UnsupportedOp
from . import graphs
from .seeding import replace_random_fills

_CURE = "Export the model without them, or convert the PyTorch model itself, with fallback=True if need be."
_FROM_DATA = "the shape of its result depends on the values in a tensor, and an engine's outputs cannot"
_SELECTING = ("NonZero", "NonMaxSuppression", "Unique", "Compress")
#: For each type of layer, the inputs whose values give its result's shape.
_SHAPE_INPUTS = {"SHUFFLE": (1,), "SLICE": (2,), "FILL": (0,), "RESIZE": (1,), "TOPK": (1,), "ONE_HOT": (2,)}
#: Each try parses the whole model again.
_MAX_TRIES = 25


def parse(model: onnx.ModelProto, path: Path, options: Options) -> tuple[Builder, TrtObject, Support]:
    """A builder that holds the model and its network as read back, unless something is unsupported."""
    reasons: dict[str, str] = {}
    for _ in range(_MAX_TRIES):
        builder, network = Builder(options), None
        parser = builder.onnx_parser()
        builder.memory.append(parser)  # it owns the weights
        reasons = reasons or _screen(model, parser, builder.backend.name)
        rest = _without(model, reasons) if reasons else model
        if not rest.graph.output:
            break
        if parser.parse(rest.SerializeToString(), str(path)):
            _allow_plain_attention(builder)
            network = simulator.read(builder.network, builder.backend.trt)
            reasons |= _shaped_by_data(network, rest)
            if not reasons and replace_random_fills(builder):
                network = simulator.read(builder.network, builder.backend.trt, builder.memory[1:])
            break
        found = _errors(parser, rest)
        if not found.keys() - reasons.keys():
            if reasons:
                break
            described = _tidy(parser.get_error(0).desc()) if parser.num_errors else "no reason given"
            if "initializer" in described:
                kinds = {onnx.TensorProto.DataType.Name(t.data_type).lower() for t in model.graph.initializer}
                described = f"it refuses a weight. Their dtypes are: {', '.join(sorted(kinds))}."
            raise BuildError(f"TensorRT's parser cannot read {path}: {described}\nExport it again.")
        reasons |= found
    builder.take_errors()
    return builder, network, _support(model, reasons, path)


def _allow_plain_attention(builder: Builder) -> None:
    """Or the build fails wherever TensorRT has no fused kernel, as in fp32."""
    trt = builder.backend.trt
    for layer in map(builder.network.get_layer, range(builder.network.num_layers)):
        if layer.type == getattr(trt.LayerType, "ATTENTION_INPUT", None):
            bare, layer.__class__ = layer.__class__, trt.IAttentionInputLayer
            layer.attention.decomposable = True
            layer.__class__ = bare


def _screen(model: onnx.ModelProto, parser: TrtObject, backend: str) -> dict[str, str]:
    """What must not reach the parser. It takes an unknown node for a plugin, and TensorRT-RTX has none."""
    functions = {(function.domain, function.name) for function in model.functions}
    reasons = {}
    same: dict[str, str] = {}
    for node in graphs.all_nodes(model):
        sources = [same.get(name, name) for name in node.input]
        if node.op_type == "Identity":
            same.update(zip(node.output, sources))
        # The parser ignores domains, so it would mistake another library's operator for ONNX's.
        foreign = node.domain not in ("", "ai.onnx") and not node.op_type.startswith("TRT_")
        plugin = any(attribute.name.startswith("plugin_") for attribute in node.attribute)
        if (node.domain, node.op_type) in functions:
            continue
        if node.op_type in _SELECTING:
            reasons[node.name] = _FROM_DATA
        elif backend == "rtx" and node.op_type == "Attention" and len(set(sources[:2])) == 1:
            reasons[node.name] = "its query is also its key, which crashes TensorRT-RTX's builder"
        elif backend == "rtx" and (plugin or (foreign and node.domain != "trt")):
            reasons[node.name] = "it needs a plugin, and TensorRT-RTX has none"
        elif backend == "rtx" and not parser.supports_operator(node.op_type):
            reasons[node.name] = "TensorRT's parser does not have this operator"
    return reasons


def _without(model: onnx.ModelProto, failed: dict[str, str]) -> onnx.ModelProto:
    """A copy with inputs for the failed nodes' results. What reads one of unknown shape goes too."""
    model = graphs.copied(model)
    graph, declared = model.graph, graphs.declared(model.graph)
    functions = {(function.domain, function.name): function for function in model.functions}

    def fails(node: onnx.NodeProto) -> bool:
        inner = [*graphs.subgraphs(node), *filter(None, [functions.get((node.domain, node.op_type))])]
        return node.name in failed or any(fails(part) for owner in inner for part in owner.node)

    lost: set[str] = set()
    kept, ends = [], set()
    for node in graph.node:
        if not fails(node) and not graphs.reads(node) & lost:
            kept.append(node)
            continue
        ends |= graphs.reads(node)
        for name in filter(None, node.output):
            known = name in declared and declared[name].type.tensor_type.HasField("shape")
            graph.input.append(declared[name]) if known else lost.add(name)
    ends |= {value.name for value in graph.output}
    outputs = [name for node in kept for name in node.output if name and name in ends]
    outputs = [graphs.copied(declared.get(name, onnx.ValueInfoProto(name=name))) for name in outputs]
    for value in outputs:  # the parser works the real type out, but complains of a missing one
        value.type.tensor_type.elem_type = value.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
    del graph.output[:]
    graph.output.extend(outputs)
    graphs.set_nodes(graph, kept)
    for function in model.functions:  # the parser may look into those that nothing calls
        if any(map(fails, function.node)):
            del function.node[:]
    return model


def _errors(parser: TrtObject, model: onnx.ModelProto) -> dict[str, str]:
    names, found = {node.name for node in graphs.all_nodes(model)}, dict[str, str]()
    for error in map(parser.get_error, range(parser.num_errors)):
        name = error.node_name()
        if name not in names:  # the one error that the parser gives without its node
            scatters = [node for node in graphs.all_nodes(model) if node.op_type == "ScatterElements"]
            reducing = [n.name for n in scatters if any(a.s not in (b"", b"none") for a in n.attribute)]
            found |= dict.fromkeys(reducing if "reduction" in error.desc() else (), _tidy(error.desc()))
        else:
            found[name] = _tidy(error.desc())
    return found


def _tidy(text: str) -> str:
    if text == "false":
        return "TensorRT's parser does not have this operator"
    if "plugin" in text.lower():
        return "it needs a plugin that this TensorRT does not have"
    text = re.sub(r"^Invalid Node - .*\n|^Assertion failed: .*?: |\s+In \w+ at \S+:\d+\)?", "", text)
    return " ".join(re.sub(r"^.*?Error Code \d+: [\w ]+\(", "", text).split())[:400]


def _shaped_by_data(network: simulator.Network, model: onnx.ModelProto) -> dict[str, str]:
    names = [node.name for node in graphs.all_nodes(model)]
    values, found = set(network.inputs), {}
    for layer in network.layers:
        if layer.kind != "SHAPE" and values.intersection(layer.sources):
            values.update(layer.outputs)
        given = dict(enumerate(layer.inputs))
        if any(given.get(index) in values for index in _SHAPE_INPUTS.get(layer.kind, ())):
            # The parser names a node's first layers after it.
            owners = [name for name in names if layer.name.startswith(name)]
            found[max(owners, key=len, default=layer.name)] = _FROM_DATA
    return found


def _support(model: onnx.ModelProto, reasons: dict[str, str], path: Path) -> Support:
    nodes = {node.name: node for node in graphs.all_nodes(model)}
    groups = collections.defaultdict(list)
    for name in [*(name for name in nodes if name in reasons), *(reasons.keys() - nodes)]:
        node = nodes.get(name) or onnx.NodeProto(op_type="a layer")
        op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        groups[(op, *_source(node, path), reasons[name])].append(name)
    ops = [
        UnsupportedOp(op, names[0], len(names), file, line, code, reason)
        for (op, file, line, code, reason), names in groups.items()
    ]
    return Support(tuple(ops), _CURE)


def _source(node: onnx.NodeProto, path: Path) -> tuple[str, int, str]:
    """The line of Python that PyTorch's exporter noted for a node, or else just the file."""
    trace = next((entry.value for entry in node.metadata_props if entry.key.endswith("stack_trace")), "")
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n\s*(.*)', trace)
    own = [frame for frame in frames if "/torch/" not in frame[0].replace("\\", "/")]
    return (own[-1][0], int(own[-1][1]), own[-1][2]) if own else (str(path), 0, "")
