"""One of dynamo's graphs, as a model that `to_trt` takes."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

import sympy
import torch
from torch import fx, nn
from torch.fx.node import Argument

from ...capture import user_line
from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.spec import Input
from ...ir import meta
from ...ir.compat import private
from ...ir.graph import SYMBOLIC, attribute
from ...ir.meta import Origin

_CPU = torch.device("cpu")
_IN_PLACE = re.compile(
    r"(?!and_|or_|not_|is_)\w*[^_]_|setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor)"
)
_SWITCHES = private.present("set_grad_enabled", "enter_autocast", "exit_autocast")


def _example(node: Argument) -> Argument:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _memory(value: Argument) -> int | None:
    return private.storage_id(value) if isinstance(value, torch.Tensor) else None


class Frame:
    """Sorts a graph's arguments, by their positions, into weights, input tensors, sizes and numbers."""

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Raw]) -> None:
        self.graph = graph
        self._arguments = graph.graph.find_nodes(op="placeholder")
        self._fakes = fakes = [_example(node) for node in self._arguments]
        self.outputs = [_example(node) for node in graph.graph.output_node().args[0]]
        self.need_gradients = [getattr(output, "requires_grad", False) for output in self.outputs]
        self.weights: list[int] = []
        self.inputs: list[int] = []
        self._numbers: list[int] = []
        written = _written_memory(graph.graph)
        for index, (node, value) in enumerate(zip(self._arguments, examples)):
            # A Python float that has changed between calls arrives as a tensor.
            if not isinstance(value, torch.Tensor) or _is_wrapped_number(node):
                self._numbers.append(index)
            else:
                is_weight = _is_weight(node, value) and _memory(fakes[index]) not in written
                (self.weights if is_weight else self.inputs).append(index)
        #: Positions in `inputs`.
        self.written = [n for n, i in enumerate(self.inputs) if _memory(fakes[i]) in written]
        #: For each symbol that is a dimension of an input: that argument and dimension.
        self.axes: dict[sympy.Symbol, tuple[int, int]] = {}
        for index in self.inputs:
            for axis, size in enumerate(fakes[index].shape):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self.axes.setdefault(size.node.expr, (index, axis))
        self._numbers = [index for index in self._numbers if self._symbol(fakes[index]) not in self.axes]
        self._owners = {_memory(fakes[i]): i for i in (*self.weights, *self.inputs)}
        self._shared = collections.Counter(map(_memory, self.outputs))
        #: False where the graph only takes views of its arguments.
        self.computes = bool(self.written) or any(m not in (None, *self._owners) for m in self._shared)
        switches = graph.graph.find_nodes(op="call_function", target=_SWITCHES[0])
        self._grad_mode = switches[-1].args[0] if switches else None

    @staticmethod
    def _symbol(value: Argument) -> sympy.Expr | None:
        return value.node.expr if isinstance(value, torch.SymInt) else None

    def numbers(self, args: Sequence[Raw]) -> str:
        """The arguments that an engine has built in, other than weights."""
        return repr([_number(args[index]) for index in self._numbers])

    def writes_shared_memory(self, args: Sequence[Raw]) -> bool:
        """To an engine each input is separate, so a write to one would not show in another."""
        if not self.written:
            return False
        memory = [_memory(args[index]) for index in (*self.inputs, *self.weights)]
        return any(memory.count(memory[index]) > 1 for index in self.written)

    def restore_grad_mode(self) -> None:
        if self._grad_mode is not None:
            torch.set_grad_enabled(self._grad_mode)

    def model(self, args: Sequence[Raw], dynamic: bool) -> tuple[nn.Module, list[Input]]:
        """A module of the input tensors on the CPU, and its `input_shape`."""
        graph, held = fx.Graph(), {}
        copies: dict[fx.Node, Argument] = {
            self._arguments[index]: graph.placeholder(self._arguments[index].name) for index in self.inputs
        }
        for index, node in enumerate(self._arguments):
            if index in self.weights:
                held[node.name] = args[index].detach()
                copies[node] = graph.get_attr(node.name)
            elif index in self._numbers:
                copies[node] = _number(args[index])
            elif index in self.inputs:
                if self.inputs.index(index) not in self.written:
                    copies[node] = _with_strides(graph, copies[node], args[index])
            else:
                owner, axis = self.axes[self._symbol(self._fakes[index])]
                copies[node] = graph.call_method("size", (copies[self._arguments[owner]], axis))
        for node in self.graph.graph.nodes:
            _refuse_training(node)
            if node.op in ("get_attr", "call_module"):
                held[node.target] = attribute(node)
            if node.target == "item" and not isinstance(copies[node.args[0]], fx.Node):
                copies[node] = copies[node.args[0]]
            elif node.target in _SWITCHES:
                copies[node] = None
            elif node.op != "placeholder":
                copies[node] = made = graph.node_copy(node, copies.__getitem__)
                meta.reset(made, _origin(node))
                _onto_cpu(made)
        if self.written:  # a graph may do nothing else, and a model must return a tensor
            output = graph.output_node()
            output.args = ((*output.args[0], copies[self._arguments[self.inputs[self.written[0]]]]),)
        model = fx.GraphModule(held, graph, class_name="CompiledGraph").eval()
        return model, [self._input(args[index], self._fakes[index], dynamic) for index in self.inputs]

    def _input(self, tensor: torch.Tensor, fake: torch.Tensor, dynamic: bool) -> Input:
        """A dynamic size gets a range around its value, so that a growing one needs few engines."""
        low, high, axes = list(tensor.shape), list(tensor.shape), {}
        for axis, size in enumerate(fake.shape if dynamic else ()):
            if (symbol := self._symbol(size)) in self.axes:
                known, axes[axis] = size.node.shape_env.var_to_range[symbol], str(symbol)
                low[axis] = int(max(known.lower, min(low[axis], 2), low[axis] // 4))
                high[axis] = int(min(known.upper, 2 * high[axis]))
        example = tensor.detach()
        return Input(min=low, max=high, example=example, axes=axes) if axes else Input(example=example)

    def as_in_eager(self, results: Sequence[Raw], args: Sequence[Raw]) -> list[Raw]:
        """With the types, strides and shared memory that the code after a graph break relies on."""
        sizes = {
            self._symbol(fake): value for fake, value in zip(self._fakes, args) if isinstance(value, int)
        }
        sizes |= {symbol: args[index].shape[axis] for symbol, (index, axis) in self.axes.items()}
        sizes.pop(None, None)

        def known(size: int | torch.SymInt) -> int:
            return int(size.node.expr.xreplace(sizes)) if isinstance(size, torch.SymInt) else size

        outputs, buffers = [], {}
        for result, fake in zip(results, self.outputs):
            if not isinstance(fake, torch.Tensor):
                outputs.append(_number(result) if isinstance(fake, SYMBOLIC) else result)
                continue
            result, memory = result.to(fake.device, fake.dtype), _memory(fake)
            try:
                strides, offset = tuple(map(known, fake.stride())), known(fake.storage_offset())
                length = known(fake.untyped_storage().nbytes()) // fake.element_size()
            except TypeError:  # its size depends on the data
                outputs.append(result)
                continue
            if (owner := self._owners.get(memory)) is not None and args[owner].dtype == fake.dtype:
                offset += args[owner].storage_offset() - known(self._fakes[owner].storage_offset())
                result = args[owner].as_strided(result.shape, strides, offset)
            elif owner is None and (self._shared[memory] > 1 or result.stride() != strides):
                if (memory, fake.dtype) not in buffers:
                    buffers[memory, fake.dtype] = result.new_empty(length)
                view = buffers[memory, fake.dtype].as_strided(result.shape, strides, offset)
                once = tuple(slice(None) if stride else slice(1) for stride in strides)  # of an expanded axis
                view[once] = result[once]
                result = view
            outputs.append(result)
        return outputs


def _number(value: Argument) -> Argument:
    return value.item() if isinstance(value, torch.Tensor) else value


def _is_wrapped_number(node: fx.Node) -> bool:
    return getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False) and all(
        user.target == "item" for user in node.users
    )


def _is_weight(node: fx.Node, value: torch.Tensor) -> bool:
    """A parameter or a buffer. A tensor in a plain attribute is an input, as code often assigns it anew."""
    return isinstance(value, nn.Parameter) or "_buffers_" in node.name or "_parameters_" in node.name


def _written_memory(graph: fx.Graph) -> set[int | None]:
    """By the count of writes that fake tensors keep, and for inference mode, which has none, by name."""
    found = set()
    for node in graph.nodes:
        fake, name = _example(node), getattr(node.target, "__name__", str(node.target)).partition(".")[0]
        if node.op == "placeholder":
            if isinstance(fake, torch.Tensor) and not fake.is_inference() and private.version(fake) > 0:
                found.add(_memory(fake))
        elif node.op.startswith("call") and (_IN_PLACE.fullmatch(name) or node.kwargs.get("inplace")):
            found.update(_memory(_example(first)) for first in node.args[:1])
    return found - {None}


def _with_strides(graph: fx.Graph, node: fx.Node, tensor: torch.Tensor) -> fx.Node:
    """Capture makes inputs contiguous, and the graph's `view` calls may need the order that they had."""
    if tensor.is_contiguous():
        return node
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
    dense = graph.call_method("contiguous", (graph.call_method("permute", (node, order)),))
    return graph.call_method("permute", (dense, [order.index(axis) for axis in range(tensor.ndim)]))


def _refuse_training(node: fx.Node) -> None:
    """Batch norm does not declare that it writes its statistics, so an engine would drop the update."""
    training = node.kwargs.get("training", node.args[5] if node.args[5:] else False)
    if node.target is nn.functional.batch_norm and training and node.args[1:2] != (None,):
        raise InputError(f"Batch norm is in training mode {_origin(node)}\nCall model.eval() first.")


def _onto_cpu(node: fx.Node) -> None:
    """Capture runs on the CPU, and dynamo has written the GPU into the graph."""

    def moved(value: Argument) -> Argument:
        is_device = isinstance(value, str) and re.fullmatch(r"cuda(:\d+)?", value)
        return _CPU if is_device or isinstance(value, torch.device) else value

    if node.op == "call_method" and node.target == "cuda":
        node.target, node.args, node.kwargs = "cpu", node.args[:1], {}
    node.args = tuple(map(moved, node.args))
    node.kwargs = {key: _CPU if key == "device" else value for key, value in node.kwargs.items()}


def _origin(node: fx.Node) -> Origin:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    place = user_line((file, int(line)) for file, line in reversed(frames))
    path = next(reversed(node.meta.get("nn_module_stack", {}).values()), [""])[0]
    module = re.sub(r"\._modules\['(.*?)'\]", r".\1", path).partition(".")[2]
    return Origin(module, place.file, place.line)
