"""The arguments that every converting command takes."""

from __future__ import annotations

import argparse
import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from ..api.options import parse_options
from ..core.aliases import Raw
from ..core.errors import InputError
from ..core.images import SUFFIXES
from ..core.options import BACKENDS, PRECISIONS, Options
from ..core.spec import Generation
from ..runtime.serialization import manifest
from .inputs import literal, parse_inputs

if TYPE_CHECKING:
    from .models import Named

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_MODEL = (
    "torchvision:NAME, timm:NAME, hf:NAME, file.py:factory, package.module:factory, "
    "a TorchScript archive, a checkpoint of Ultralytics, a .pt2 file from torch.export, or a .onnx file"
)
_INPUT = (
    "[NAME=]SHAPE[:DTYPE], once per input: 1x3x224x224, or 1..8x3x224x224 for a range (MIN..OPT..MAX also "
    "works, and 1..8@batch names the axis), a .npy file or a photograph as the example, SHAPE=FILE "
    "for both, or NAME=VALUE for an argument that is no tensor"
)


def add_command(subparsers: Commands, name: str, summary: str, description: str) -> argparse.ArgumentParser:
    """A command that takes a model and the options of `to_trt`."""
    parser = subparsers.add_parser(name, help=summary, description=description)
    _add_model(parser)
    _add_options(parser)
    return parser


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("-i", "--input", action="append", default=[], metavar="SHAPE", help=_INPUT)
    parser.add_argument("--max-tokens", type=int, metavar="N", help="convert an hf: model for generation")
    parser.add_argument("--max-batch", type=int, metavar="N", help="with so many sequences (default 1)")
    parser.add_argument("--weights", metavar="FILE", help="a checkpoint, from torch.save or safetensors")
    parser.add_argument("--weights-key", metavar="ENTRY", help="which of its entries, such as params_ema")
    parser.add_argument(
        "--arg", action="append", default=[], metavar="NAME=VALUE", help="for the model's factory; repeatable"
    )
    parser.add_argument("--pretrained", action="store_true", help="download torchvision's or timm's weights")


def _add_options(parser: argparse.ArgumentParser) -> None:
    """Each flag is stored under the name of the `to_trt` argument that it sets, and is None if not given."""
    add = parser.add_argument_group("conversion").add_argument
    add("--precision", help=f"{', '.join(PRECISIONS)} (default: that of the weights)")
    add("--calibration", metavar="PATH", help="real inputs: a folder of images or .npy files, or an .npz")
    add_normalizing(parser)
    add("--weight-only", metavar="FORMAT", help="for the weights of linear layers: int8, int4, fp8 or fp4")
    add("--module-precision", action="append", metavar="NAME=PRECISION", help="such as head=fp32; repeatable")
    add("--io-dtype", metavar="DTYPE", help="for float inputs and outputs (default: the model's)")
    add("--max-error", type=float, metavar="X", help="fail if the outputs are further from the original's")
    add("--tune", action="store_true", default=None, help="pin the fewest layers that meet --max-error")
    add("--tf32", action="store_true", default=None, help="let fp32 matrix products round to TF32")
    add("--fp32-accumulation", action="store_true", default=None, help="add up fp16 products in fp32")
    add(
        "--truncate-double", action="store_true", default=None, help="accept fp32 where the model has float64"
    )
    add(
        "--max-length",
        type=int,
        metavar="N",
        help="the bound of lengths that follow from values and have none",
    )
    add("--outputs", metavar="NAMES", help="keep only these results, such as logits or boxes,scores")
    add("--memory-budget", metavar="SIZE", help="split layers so that activations fit, such as 256MiB")
    add("--gpu-budget", metavar="SIZE", help="fit weights, activations, inputs and outputs in this much")
    add("--weight-budget", metavar="SIZE", help="stream the weights beyond this much from the host")
    add("--target", metavar="SM", help="the GPUs to build for, such as sm86 or sm86,sm89 (default: this one)")
    add("--backend", help=f"{', '.join(BACKENDS)} (default: standard TensorRT where it is usable)")
    add("--builder", action="append", metavar="NAME=VALUE", help="such as optimization_level=5; repeatable")
    add(
        "--portable",
        nargs="?",
        const=True,
        metavar="VERSION",
        help="for `to-trt build` with TensorRT 10.3 or later",
    )
    add("--fallback", action="store_true", default=None, help="leave in PyTorch what does not convert")
    add(
        "--keep", action="append", metavar="NAME", help="also leave this module path, class or operator there"
    )
    add("--swappable", action="append", metavar="PATTERN", help="keep these weights outside the engine")
    add("--cache", metavar="DIR", help="keep built engines here, so that the same network is built once")
    add("--no-verify", dest="verify", action="store_false", default=None, help="do not compare with PyTorch")


def add_normalizing(parser: argparse.ArgumentParser) -> None:
    for name in ("mean", "std"):
        parser.add_argument(
            f"--{name}", nargs="+", metavar="X", help="of images, from 0 to 1 (default: the model's own)"
        )


def _setting(text: str) -> tuple[str, Raw]:
    """NAME=VALUE, or NAME alone for true."""
    name, _, value = (part.strip() for part in text.partition("="))
    truth = {"": True, "true": True, "false": False}
    return name.replace("-", "_"), int(value) if value.isdecimal() else truth.get(value.lower(), value)


def read_options(args: argparse.Namespace) -> dict[str, Raw]:
    """The keyword arguments for `to_trt`. They are checked here, before a model is loaded."""
    names = [field.name for field in dataclasses.fields(Options)]
    options = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    if args.keep:
        options["fallback"] = args.keep
    if args.builder:
        options["builder"] = dict(map(_setting, args.builder))
    if args.module_precision:
        if bad := [pin for pin in args.module_precision if "=" not in pin]:
            raise InputError(f"--module-precision takes NAME=PRECISION, such as head=fp32, not {bad[0]!r}.")
        options["module_precision"] = dict(pin.rsplit("=", 1) for pin in args.module_precision)
    if (args.mean or args.std) and args.calibration is not None:
        from ..passes.precision.images import images

        mean, std = normalizing(args)
        options["calibration"] = images(args.calibration, mean=mean, std=std)
    elif (args.mean or args.std) and not any(end in text.lower() for text in args.input for end in SUFFIXES):
        raise InputError(
            "--mean and --std are for images. Name one with --input, or a folder with --calibration."
        )
    parse_options(options)
    return options


def normalizing(args: argparse.Namespace) -> list[list[str] | None]:
    """The words after --mean and after --std."""
    return [words and re.findall(r"[^\s,()\[\]]+", " ".join(words)) for words in (args.mean, args.std)]


def _argument(text: str) -> tuple[str, Raw]:
    """Its value is a Python literal, or else text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not name.isidentifier():
        raise InputError(f"--arg takes NAME=VALUE, such as num_classes=5, not {text!r}.")
    return name, literal(value)


def read_model(args: argparse.Namespace) -> Named:
    """The model and its `input_shape`."""
    typed = [each for text in args.input for each in parse_inputs(text)]
    arguments = dict(map(_argument, args.arg))
    if args.weights_key is not None and not args.weights:
        raise InputError("--weights-key picks an entry of a checkpoint. Name the file with --weights.")
    if args.max_tokens is None and args.max_batch is not None:
        raise InputError("--max-batch is for generation. Give --max-tokens too.")
    if args.max_tokens is not None:
        Generation(1 if args.max_batch is None else args.max_batch, args.max_tokens)  # to fail before loading

    from . import models

    return models.load(args, typed, arguments, normalizing(args))


def is_saved(args: argparse.Namespace, *flags: str) -> bool:
    """Whether MODEL is a folder that is converted already, for which the command has only these flags."""
    path = Path(args.model).expanduser()
    if not (path.name in (manifest.NAME, "model.plan") or path.is_dir()):
        return False
    for_a_model = (args.input, args.weights, args.arg, args.pretrained, args.max_tokens, args.max_batch)
    if any(for_a_model) or read_options(args):
        raise InputError(
            f"{args.model} is converted already, so it takes no flags but {' and '.join(flags)}."
        )
    return True
