"""Convert the samples of PyTorch's own operator suite, and compare the simulator's results with PyTorch's.

    python -m benchmarks.op_db                               # build the first, middle and last sample of each
    python -m benchmarks.op_db 'linalg.*' sum --dtype int64  # some entries, by name or pattern
    python -m benchmarks.op_db --fast --samples 0 --together 16 --json results.json

Every tensor of a sample is an input of the engine, and verification is off. The exit status is 1 if any
result is wrong or anything crashes; an operator that is refused by name is not a failure.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import fnmatch
import json
import multiprocessing
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from converter import Input, simulator, to_trt
from converter.backend.building.engine import Piece, lower_piece
from converter.backend.support import Support, UnsupportedError
from converter.capture import capture
from converter.core.errors import CaptureError, InputError
from converter.core.options import Options
from converter.ir.ops.own_signs import OwnSigns
from converter.passes.order import run_passes

DTYPES = ("float32", "int64", "bool")
#: A float may be off by RELATIVE of itself, plus ABSOLUTE of the result's median size or of 1.
RELATIVE, ABSOLUTE = 1e-4, 1e-5
#: An entry gets the first of these that any of its samples has. The three before "refused" are not counted.
STATUSES = ("crashed", "wrong", "random", "complex", "invalid", "refused", "matched")
UNCOUNTED = STATUSES[2:5]
#: Their results are whatever was in memory, which is as good as random.
UNINITIALIZED = ("empty*", "new_empty*")
#: Unless asked to be stable, these may name any of several equal elements. The position of `dim` in a call.
TIED = {"sort": 1, "argsort": 1, "mode": 1, "topk": 2, "kthvalue": 2}
SECONDS_PER_ENTRY = 300
#: In the note of a refused sample on which `torch.export` fails by itself.
UNTRACEABLE = "(torch.export fails too)"


@dataclasses.dataclass(frozen=True)
class Plan:
    #: How many of an entry's samples, spread from the first to the last. 0 is all of them.
    samples: int = 3
    #: How many share an engine. If that fails, it is halved until the sample at fault is alone.
    together: int = 1
    build: bool = True
    #: An axis of the first tensor to make dynamic, along with every other axis of the same length.
    dynamic: int | None = None


@dataclasses.dataclass
class Result:
    name: str
    dtype: str
    status: str
    #: What happened to each sample that did not match.
    notes: list[str]


class Sample:
    """One call of an operator, with its tensors taken out of its arguments."""

    def __init__(self, op: Any, index: int, given: Any) -> None:
        self.op, self.index = op, index
        self.leaves, self.spec = pytree.tree_flatten(
            ((given.input, *given.args), given.kwargs), is_leaf=lambda x: isinstance(x, torch.Size)
        )
        self.tensors = [_fresh(leaf) for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.expected: list[torch.Tensor] = []

    def __call__(self, tensors: Iterator[torch.Tensor]) -> list[torch.Tensor]:
        leaves = [next(tensors) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return [_as_tensor(r) for r in pytree.tree_leaves(self.op(*args, **kwargs)) if r is not None]

    def __str__(self) -> str:
        shown = [f"{str(x.dtype)[6:]}{list(x.shape)}" if torch.is_tensor(x) else x for x in self.leaves]
        return f"#{self.index} {pytree.tree_unflatten(shown, self.spec)}".replace("'", "")[:200]

    def input_shape(self, dynamic: int | None) -> list[Any]:
        """A dynamic axis is traced at another length than the sample's, which shows any that is baked in."""
        if dynamic is None or not (
            self.tensors and self.tensors[0].ndim and all(t.numel() for t in self.tensors)
        ):
            return [*map(_fresh, self.tensors)]
        length = self.tensors[0].shape[dynamic % self.tensors[0].ndim]

        def described(x: torch.Tensor) -> Any:
            if length not in x.shape:
                return _fresh(x)
            longer = [size + 6 * (size == length) for size in x.shape]
            axes = {axis: f"n{self.index}" for axis, size in enumerate(x.shape) if size == length}
            return Input(min=x.shape, opt=longer, max=longer, dtype=x.dtype, axes=axes)

        return [*map(described, self.tensors)]

    def canonical(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        """With indices that PyTorch leaves open replaced by what they point at, and how many repeat."""
        args, kwargs = pytree.tree_unflatten(self.leaves, self.spec)
        if self.op.name not in TIED or kwargs.get("stable") or not (args[0].ndim and args[0].numel()):
            return results
        dim, index = kwargs.get("dim", (*args, -1, -1)[TIED[self.op.name]]), results[-1]
        index = index if index.ndim == args[0].ndim else index.unsqueeze(dim)
        repeats = (index.sort(dim).values.diff(dim=dim) == 0).sum()
        return [*results[:-1], args[0].gather(dim, index).reshape(results[-1].shape), repeats]

    def run_in_pytorch(self) -> str | None:
        """Note the right results, and say why the sample has none to compare, if so."""
        try:
            with torch.no_grad(), _Draws() as draws:
                self(iter(map(_fresh, self.tensors)))
            with torch.no_grad(), OwnSigns():
                self.expected = self(iter(map(_fresh, self.tensors)))
        except Exception:
            return "invalid"
        if draws.seen or any(fnmatch.fnmatch(self.op.name, pattern) for pattern in UNINITIALIZED):
            return "random"
        return "complex" if any(t.is_complex() for t in (*self.tensors, *self.expected)) else None


class _Draws(TorchDispatchMode):
    """Notices whether an operator draws random numbers."""

    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **(kwargs or {}))
        self.seen |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


def _fresh(x: torch.Tensor) -> torch.Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format) if x.layout == torch.strided else x


def _as_tensor(result: Any) -> torch.Tensor:
    if isinstance(result, torch.Tensor):
        return result
    if isinstance(result, (bool, torch.SymBool)):
        return torch.scalar_tensor(result, dtype=torch.bool)
    return torch.scalar_tensor(result, dtype=torch.int64 if isinstance(result, (int, torch.SymInt)) else None)


def _model(samples: Sequence[Sample]) -> torch.nn.Module:
    class Calls(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
            remaining = iter(tensors)
            return [result for sample in samples for result in sample(remaining)]

    return Calls().eval()


def _simulate(samples: Sequence[Sample], plan: Plan) -> list[torch.Tensor]:
    # An engine needs an input even where the operator, such as arange, has none.
    inputs = [_fresh(tensor) for sample in samples for tensor in sample.tensors] or [torch.zeros(1)]
    if plan.build:
        input_shape = [given for sample in samples for given in sample.input_shape(plan.dynamic)] or inputs
        return to_trt(_model(samples), input_shape, verify=False).simulate(*inputs)
    captured, options = capture(_model(samples), inputs), Options()
    piece = Piece.of(run_passes(captured, options))
    builder, failures = lower_piece(piece, options, captured.guards)
    if failures:
        raise UnsupportedError(Support.of(failures))
    network = simulator.read(builder.network, builder.backend.trt, builder.memory)
    values = simulator.run(network, dict(zip(piece.inputs, inputs)))
    return [
        values[name]
        for name in captured.signature.output_names
        if name not in captured.signature.writes.values()
    ]


def _exports(sample: Sample) -> bool:
    try:
        torch.export.export(_model([sample]), tuple(map(_fresh, sample.tensors)))
    except Exception:
        return False
    return True


def compare(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    """Raise `AssertionError` unless floats are close, and all else, even NaN and dtypes, is equal."""
    for got, want in zip(found, expected):
        rtol = atol = 0.0
        if want.is_floating_point() and want.numel():
            rtol = max(RELATIVE, 2 * torch.finfo(want.dtype).eps)
            atol = ABSOLUTE * rtol / RELATIVE * max(1.0, float(want.nan_to_num(0, 0, 0).abs().median()))
        torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)


def judge(samples: Sequence[Sample], plan: Plan) -> list[tuple[str, str]]:
    """A status and a note for these samples as one engine, or for each half of them if that fails."""
    status, note = "matched", ""
    try:
        found = _simulate(samples, plan)
    except UnsupportedError as error:
        status, note = "refused", "; ".join(f"{op.op}: {op.reason}" for op in error.unsupported)
    except (CaptureError, InputError) as error:
        status, note = "refused", f"{type(error).__name__}: {error}"
        if len(samples) == 1 and isinstance(error, CaptureError) and not _exports(samples[0]):
            note = f"{UNTRACEABLE} {note}"
    except Exception as error:
        status, note = "crashed", f"{type(error).__name__}: {error}"
    else:
        try:
            assert len(found) == sum(len(sample.expected) for sample in samples), "wrong number of results"
            remaining = iter(found)
            for sample in samples:
                own = [next(remaining) for _ in sample.expected]
                compare(sample.canonical(own), sample.canonical(sample.expected))
        except (AssertionError, RuntimeError) as error:  # the second is an index out of range
            status, note = "wrong", str(error)
    if status == "matched" or len(samples) == 1:
        return [(status, f"{samples[0]}: {' '.join(note.split())[:500]}")]
    return judge(samples[: len(samples) // 2], plan) + judge(samples[len(samples) // 2 :], plan)


def name_of(op: Any) -> str:
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def entries(patterns: Sequence[str] = ("*",), dtypes: Sequence[str] = DTYPES) -> list[tuple[Any, str]]:
    named = [op for op in op_db if any(fnmatch.fnmatchcase(name_of(op), pattern) for pattern in patterns)]
    return [
        (op, dtype) for dtype in dtypes for op in named if op.supports_dtype(getattr(torch, dtype), "cpu")
    ]


def sweep_entry(op: Any, dtype: str, plan: Plan) -> Result:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        given = list(op.sample_inputs("cpu", getattr(torch, dtype)))
        count = min(plan.samples or len(given), len(given))
        picked = [min(len(given) * i // max(count - 1, 1), len(given) - 1) for i in range(count)]
        samples, verdicts = [], []
        for sample in (Sample(op, i, given[i]) for i in (range(count) if count == len(given) else picked)):
            if reason := sample.run_in_pytorch():
                verdicts.append((reason, str(sample)))
            else:
                samples.append(sample)
        for start in range(0, len(samples), plan.together):
            verdicts += judge(samples[start : start + plan.together], plan)
    status = min((status for status, _ in verdicts), key=STATUSES.index, default="invalid")
    verdicts.sort(key=lambda verdict: STATUSES.index(verdict[0]))
    return Result(name_of(op), dtype, status, [f"{s} {note}" for s, note in verdicts if s != "matched"])


def sweep(todo: Sequence[tuple[Any, str]], plan: Plan) -> Iterator[Result]:
    """Sweep in a child process, so that a segfault or a hang costs one entry only."""
    context, done = multiprocessing.get_context("fork"), 0

    def work(first: int, pipe: Any) -> None:
        for op, dtype in todo[first:]:
            pipe.send(sweep_entry(op, dtype, plan))

    while done < len(todo):
        ours, theirs = context.Pipe()
        child = context.Process(target=work, args=(done, theirs), daemon=True)
        child.start()
        theirs.close()
        try:
            while done < len(todo) and ours.poll(SECONDS_PER_ENTRY):
                yield ours.recv()
                done += 1
        except EOFError:
            pass
        child.kill()
        child.join()
        if done < len(todo):
            op, dtype = todo[done]
            yield Result(name_of(op), dtype, "crashed", [f"died or hung (exit code {child.exitcode})"])
            done += 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"], help="entries, by name or shell pattern")
    parser.add_argument("--dtype", action="append", help=f"may be repeated (default: {', '.join(DTYPES)})")
    parser.add_argument("--samples", type=int, default=3, help="how many of each entry's; 0 for all")
    parser.add_argument("--together", type=int, default=1, help="samples to an engine; more is faster")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--fast", action="store_true", help="lower and simulate, but do not build")
    mode.add_argument("--dynamic", type=int, metavar="AXIS", help="make this axis of each sample dynamic")
    parser.add_argument("--notes", type=int, default=1, help="how many failing samples to print of each")
    parser.add_argument("--json", type=Path, help="write every result to this file")
    args = parser.parse_args()
    if not (todo := entries(args.names, args.dtype or DTYPES)):
        parser.error("no entry has these names and dtypes")
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    results = []
    for result in sweep(todo, Plan(args.samples, args.together, not args.fast, args.dynamic)):
        results.append(result)
        if result.status not in ("matched", *UNCOUNTED):
            print(f"{result.name} {result.dtype}", *result.notes[: args.notes], sep="\n    ", flush=True)
    if args.json:
        args.json.write_text(json.dumps([dataclasses.asdict(result) for result in results], indent=1))
    for dtype in dict.fromkeys(result.dtype for result in results):
        counts = collections.Counter(result.status for result in results if result.dtype == dtype)
        counted = sum(n for status, n in counts.items() if status not in UNCOUNTED)
        others = ", ".join(f"{counts[status]} {status}" for status in STATUSES[:-1])
        print(f"{dtype}: {counts['matched']} of {counted} matched ({others})")
    return int(any(result.status in ("crashed", "wrong") for result in results))


if __name__ == "__main__":
    raise SystemExit(main())
