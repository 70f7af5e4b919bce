"""Writes files with the `converter` that Python finds: `python -m tests.released.save NEW_FOLDER`.

The pickles name `Result` and the operator `released::accumulate`, so those stay in this module.
"""

import argparse
import contextlib
import copy
import inspect
import json
import lzma
import operator
import pickle
import sys
import tempfile
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.utils import _pytree as pytree

import converter
from converter import Input
from converter.cli import main as command
from converter.runtime import load as load_without_torch
from converter.serving import export_triton

IMAGE = (1, 3, 8, 8)


class Result(NamedTuple):
    total: torch.Tensor
    mean: torch.Tensor


@torch.library.custom_op("released::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 4, 3, padding=1)
        self.conv2 = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        x = self.conv1(x).relu()
        return x + self.conv2(x)


class Subtracting(Net):
    """What `Net` becomes when its addition is replaced."""

    def forward(self, x):
        x = self.conv1(x).relu()
        return x - self.conv2(x)


class Pairs(nn.Module):
    """Has a condition on a size, and a result with a structure."""

    def forward(self, x):
        pairs = x.reshape(x.shape[0], -1, 2)
        return {"sums": pairs.sum(2), "first": pairs[:, 0]}


class Scaled(nn.Module):
    def forward(self, x, factor):
        return Result(x * factor, x.sum(0) / x.shape[0])


class Accumulating(nn.Module):
    def forward(self, x):
        total = x * 2
        accumulate(total, x)
        return total + 1


class Writing(nn.Module):
    def forward(self, x, state):
        state.add_(x)
        return state * 2


class Spectral(nn.Module):
    """`svdvals` does not convert. Keeping `middle` in PyTorch too gives that piece weights."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(3, 2)
        self.middle = nn.Linear(3, 3)

    def forward(self, x):
        return self.last(self.middle(torch.linalg.svdvals(self.first(x))))


class Detecting(nn.Module):
    def __init__(self):
        super().__init__()
        from torchvision.ops import nms  # slow to import, and the tests do not need it

        self.nms = nms

    def forward(self, boxes, scores):
        return boxes[self.nms(boxes, scores, 0.3)]


def record(function, *calls):
    records = []
    for args in calls:
        after = copy.deepcopy(list(args))
        with torch.no_grad():
            result = function(*after)
        leaves = [leaf.clone() for leaf in pytree.tree_leaves(result)]
        records.append(
            {
                "args": copy.deepcopy(list(args)),
                "type": type(result).__name__,
                "result": leaves,
                "after": after,
            }
        )
    return records


def write(folder):
    torch.manual_seed(0)
    (folder / "pickles").mkdir(parents=True)
    calls, reports = {}, {}

    def dump(name, thing):
        (folder / "pickles" / f"{name}.pkl").write_bytes(pickle.dumps(thing, protocol=4))

    def convert(name, model, shape, *examples, **options):
        m = converter.to_trt(model.eval(), shape, backend="rtx", target="sm86", **options)
        m.save(folder / "saved" / name, simulation=True)
        dump(f"module_{name}", m)
        # PyTorch gives the answers, but for the model that is meant to differ from it.
        calls[name] = record(m.simulate if "precision" in options else model, *examples)
        reports[name] = m.report.to_dict()
        return m

    def rewrite(name, graph, model, *examples):
        dump(name, graph)
        calls[name] = record(model, *examples)

    net, image = Net().eval(), [torch.randn(IMAGE)]
    batch = Input(min=IMAGE, opt=(2, 3, 8, 8), max=(4, 3, 8, 8), axes={0: "batch"})
    batches = image, [torch.randn(3, 3, 8, 8)]
    rows = Input(min=(1, 2), opt=(2, 4), max=(4, 8), axes={0: "batch", 1: "width"})
    corners = torch.rand(12, 2) * 4
    boxes = [torch.cat([corners, corners + 4], 1), torch.rand(12)]

    convert("static", net, IMAGE, image)
    convert("dynamic", net, batch, *batches)
    convert("guarded", Pairs(), rows, [torch.randn(1, 2)], [torch.randn(3, 6)])
    convert("int8", net, IMAGE, image, precision="int8", calibration=[torch.randn(IMAGE) for _ in range(8)])
    mixed = convert("fallback", Spectral(), (3, 4), [torch.randn(3, 4)], fallback=["middle"])
    convert("writes", Writing(), [(2, 3), (2, 3)], [torch.randn(2, 3), torch.randn(2, 3)])
    convert("nms", Detecting(), boxes, boxes)
    export_triton(folder / "saved" / "dynamic", folder / "triton")

    scaled, accumulating, subtracting = Scaled().eval(), Accumulating().eval(), Subtracting().eval()
    subtracting.load_state_dict(net.state_dict())
    rewrite("trace_dynamic", converter.trace(net, batch), net, *batches)
    rewrite("trace_literal", converter.trace(scaled, [(2, 3), 4]), scaled, [torch.randn(2, 3), 4])
    rewrite("trace_in_place", converter.trace(accumulating, (2, 3)), accumulating, [torch.randn(2, 3)])
    rewrite("replace_op", converter.replace_op(net, IMAGE, "+", operator.sub), subtracting, image)
    rewrite("split_conv", converter.split_conv(net, IMAGE, "conv2"), net, image)

    support = converter.check(Spectral().eval(), (3, 4))
    example = Input(example=image[0], dtype=torch.float32, name="image")
    dump("inputs", {"static": Input(IMAGE), "dynamic": batch, "example": example, "value": Input(value=4)})
    dump("report", mixed.report)
    dump("check", support)
    wide = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 3, 3)).eval()
    options = {"precision": "fp16", "module_precision": {"2": "fp32"}, "memory_budget": "16MiB"}
    tiled = converter.to_trt(wide, (1, 3, 256, 256), **options).report
    dump("report_tiled", tiled)
    reports["tiled"] = tiled.to_dict()

    torch.save(calls, folder / "calls.pt")
    versions = {"torch": torch.__version__, "tensorrt-rtx": mixed.engines[0].version}
    expected = {"written_with": versions, "reports": reports, "check": support.to_dict()}
    for name, data in ("expected", expected), ("surface", surface()):
        (folder / f"{name}.json").write_text(json.dumps(data, indent=1) + "\n")
    # Even the smallest plan takes over 100 kB, and shrinks to a tenth.
    for path in [*folder.rglob("*.plan"), *folder.rglob("module_*.pkl")]:
        path.with_name(f"{path.name}.xz").write_bytes(lzma.compress(path.read_bytes()))
        path.unlink()


#: Only these have a constructor for users to call.
CONSTRUCTED = ("Cache", "Input", "Tracer")
#: Of these classes, only the members in the manual are public.
MEMBERS = {"Cache": (), "Tensor": ("ndim", "shape", "trt")}


def surface():
    """The public interface as `{name: facts}`, with nothing about which module a name lives in."""
    named = {f"converter.{name}": getattr(converter, name) for name in converter.__all__}
    named["converter.runtime.load"] = load_without_torch
    named["converter.serving.export_triton"] = export_triton
    found = {}
    for name, thing in named.items():
        found |= _class(name, thing) if isinstance(thing, type) else _function(name, thing)
    return found | _results() | _parser("to-trt", _top_parser())


def _function(name, function, skip=0):
    found = {name: {"is": "callable"}}
    for position, parameter in enumerate([*inspect.signature(function).parameters.values()][skip:]):
        facts = {"is": "argument", "kind": parameter.kind.name.lower()}
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            facts["position"] = position
        if parameter.default is not parameter.empty:
            facts["default"] = repr(parameter.default)
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind)
        facts["required"] = not stars and parameter.default is parameter.empty
        found[f"{name}({stars or parameter.name})"] = facts
    return found


def _class(name, cls):
    found = _function(name, cls) if cls.__name__ in CONSTRUCTED else {}
    found[name] = {"is": "class"}
    for base in cls.__mro__[1:-1]:
        if base.__module__.partition(".")[0] != "converter" or base.__name__ in converter.__all__:
            found[f"{name} < {base.__name__}"] = {"is": "base"}
    inherited = {*dir(nn.Module), *dir(Exception)}
    for member in MEMBERS.get(cls.__name__, [n for n in dir(cls) if n[0] != "_" and n not in inherited]):
        value = getattr(cls, member)
        path = f"{name}.{member}"
        found |= _function(path, value, skip=1) if callable(value) else {path: {"is": "attribute"}}
    return found


def _results():
    """The fields of what the functions return, whose classes have no public name."""
    model = nn.Conv2d(3, 2, 1).eval()
    m = converter.to_trt(model, IMAGE)
    with tempfile.TemporaryDirectory() as scratch:
        m.save(Path(scratch, "model"))
        exported = export_triton(Path(scratch, "model"), Path(scratch, "repository"))
    support = converter.check(Spectral().eval(), (3, 4))
    results = {
        "to_trt().report": m.report,
        "to_trt().engines[0].inputs[0]": m.engines[0].inputs[0],
        "verify()": converter.verify(m, model, IMAGE),
        "check()": support,
        "check().unsupported[0]": support.unsupported[0],
        "compare()": converter.compare(model, IMAGE),
        "find_convs()[0]": converter.find_convs(model, IMAGE)[0],
        "export_triton()": exported,
    }
    names = [f"to_trt().engines[0].{n}" for n in ("plan", "inputs", "outputs") if hasattr(m.engines[0], n)]
    for name, result in results.items():
        fields = [n for n in dir(result) if n[0] != "_"]
        names += [f"{name}.{n}" for n in fields if n == "to_dict" or not callable(getattr(result, n))]
    return {name: {"is": "attribute"} for name in names}


def _top_parser():
    """The parser that `to-trt` makes, taken as it is about to read the arguments."""
    parsers = []

    def stop(parser, *args, **kwargs):
        parsers.append(parser)
        raise SystemExit

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
        contextlib.suppress(SystemExit),
    ):
        command([])
    return parsers[0]


def _parser(name, parser):
    found = {name: {"is": "command"}}
    for position, action in enumerate(parser._get_positional_actions()):
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                found |= _parser(f"{name} {word}", inner)
        else:
            found |= _flag(f"{name} <{position}>", action)
    for flag, action in parser._option_string_actions.items():
        found |= _flag(f"{name} {flag}", action)
    return found


def _flag(name, action):
    facts = {
        "is": "flag",
        "kind": type(action).__name__.strip("_"),
        "nargs": action.nargs,
        "type": action.type.__name__ if isinstance(action.type, type) else None,
        "default": repr(action.default),
        "required": action.required,
    }
    return {name: facts} | {f"{name}={choice}": {"is": "choice"} for choice in action.choices or ()}


if __name__ == "__main__":
    # Reports hold the models' file name, and pickles their module's. Give both as any checkout has them.
    module = sys.modules["tests.released.save"] = types.ModuleType("tests.released.save")
    exec(compile(Path(__file__).read_text(), "tests/released/save.py", "exec"), vars(module))
    module.write(Path(sys.argv[1]))
