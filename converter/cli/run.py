"""`to-trt run`: a saved model on .npy files, a photograph or a text."""

from __future__ import annotations

import argparse
import io
import re
import sys
from pathlib import Path

import numpy as np

from ..core import images
from ..core.errors import InputError
from ..core.ports import Port
from ..core.program import Program
from ..core.sizes import evaluate
from ..core.text import table
from ..runtime.common.input_checks import check_names
from ..runtime.portable.anywhere import Arrays, must_simulate, running
from ..runtime.serialization import atomic_io, store
from ..serving import text
from . import options
from .inputs import read_array

#: Of each row of scores, so many of the largest are shown.
_BEST = 5


def register(subparsers: options.Commands) -> None:
    summary = "run a saved model on .npy files, a photograph or a text"
    description = f"R{summary[1:]}. With no GPU, a model that was saved with its network is simulated."
    parser = subparsers.add_parser("run", help=summary, description=description)
    add = parser.add_argument
    add("folder", metavar="DIR", help="a folder written by `to-trt convert` or `save`")
    add("-i", "--input", action="append", default=[], metavar="[NAME=]FILE", help="once per input")
    add("--prompt", metavar="TEXT", help="for a model that takes tokens; a model for generation continues it")
    add("--tokenizer", metavar="NAME", help="for that text: a tokenizer's folder, or its name on the hub")
    add("--max-new-tokens", type=int, default=32, metavar="N", help="to generate (default 32)")
    options.add_normalizing(parser)
    add("-o", "--output", metavar="FILE", help="write the outputs to this .npz file")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    with store.opened(args.folder) as saved:
        program = saved.with_networks()
    if (args.prompt is None) != (args.tokenizer is None):
        raise InputError("--prompt and --tokenizer go together.")
    if simulated := must_simulate(program, args.folder):
        print("The engines cannot run here, so this is the CPU simulator.", file=sys.stderr)
    if program.metadata.generation:
        print(_generated(args, simulated))
        return 0
    inputs = _inputs(program, args)
    with running(program, simulated) as call:
        found = call(inputs)
    outputs = {port.name: found[port.name] for port in program.main.results}
    print("\n".join(table([(name, f"{x.dtype} {x.shape}", _summary(x)) for name, x in outputs.items()])))
    if args.output:
        _save(outputs, Path(args.output).expanduser())
    return 0


def _inputs(program: Program, args: argparse.Namespace) -> Arrays:
    """A file goes to the input that it is named for, and the others to the remaining inputs in order."""
    ports = {port.name: port for port in program.main.arguments}
    inputs = {}
    if args.prompt is not None:
        inputs = text.Tokenizer(text.read_tokenizer(args.tokenizer)[0], program.main).encode([args.prompt])
    typed = [re.fullmatch(r"(?s)(?:([^=/\\]+)=)?(.*)", each.strip()) for each in args.input]
    files = [(match[1], match[2]) for match in typed if match]
    free = [name for name in ports if name not in inputs and name not in dict(files)]
    for name, file in files:
        if (name := name or (free.pop(0) if free else None)) not in ports or name in inputs:
            raise InputError(f"There is no input left for {file}. The model's inputs are {list(ports)}.")
        is_photograph = file.lower().endswith(images.SUFFIXES)
        inputs[name] = _photograph(program, ports[name], file, args) if is_photograph else read_array(file)
        if inputs[name].dtype.kind == "f" and not is_photograph and "float" not in ports[name].dtype:
            raise InputError(f"{file} holds {inputs[name].dtype}, and {name!r} takes {ports[name].dtype}.")
    check_names(ports.values(), inputs)
    return inputs


def _photograph(program: Program, port: Port, file: str, args: argparse.Namespace) -> np.ndarray:
    """At the size that the engine is tuned for, in the smallest batch."""
    axes = program.main.axes
    sizes = {name: span.min if (name,) == port.shape[:-3] else span.opt for name, span in axes.items()}
    shape, own = [evaluate(size, sizes) for size in port.shape], program.metadata.preprocessing
    if not images.is_image_shape(shape):
        raise InputError(f"{port.name!r} has the shape {tuple(shape)}, which is no image's.")
    mean, std = options.normalizing(args)
    steps = images.preprocessing(own and images.Preprocessing(**own), mean, std, port.name, port.dtype, shape)
    return images.photograph(Path(file).expanduser(), shape, steps)


def _summary(array: np.ndarray) -> str:
    if array.size <= _BEST:
        return str(array.ravel().tolist())
    if array.size == array.shape[-1] and array.dtype.kind == "f":
        best = np.argsort(-array.ravel())[:_BEST]
        return "largest: " + ", ".join(f"[{index}] {array.ravel()[index]:.4g}" for index in best)
    return f"from {array.min():.4g} to {array.max():.4g}"


def _save(outputs: Arrays, path: Path) -> None:
    np.savez(file := io.BytesIO(), **outputs)  # type: ignore[arg-type]
    try:
        atomic_io.replace(path, file.getvalue())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _generated(args: argparse.Namespace, simulated: bool) -> str:
    if args.prompt is None or args.input or args.output:
        raise InputError("A model for generation takes --prompt and --tokenizer, and no --input or --output.")
    from ..api.functions import load

    tokenizer, model = text.from_pretrained(args.tokenizer), load(args.folder)
    model = model.simulated() if simulated else model
    given = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
    tokens = model.generate(**given, max_new_tokens=args.max_new_tokens)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)
