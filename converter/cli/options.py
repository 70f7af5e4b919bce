"""The arguments that every converting command takes."""

from __future__ import annotations

import argparse
import ast
import dataclasses
import os
import re
from typing import TypeAlias

from ..api.options import parse_options
from ..core.aliases import Raw
from ..core.errors import InputError
from ..core.options import BACKENDS, PRECISIONS, Options
from ..core.spec import Generation

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_WORDS = ("true", "false", "none")
_MODEL = (
    "torchvision:NAME, timm:NAME, hf:NAME, file.py:factory, package.module:factory, "
    "a TorchScript archive, a .pt2 file from torch.export, or a .onnx file"
)
_INPUT = (
    "[NAME=]SHAPE[:DTYPE], once per input: 1x3x224x224, or 1..8x3x224x224 for a range (MIN..OPT..MAX also "
    "works, and 1..8@batch names the axis), or a .npy file that holds an example"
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
    for name in ("mean", "std"):
        add(
            f"--{name}",
            nargs="+",
            metavar="X",
            help="of those images, from 0 to 1 (default: the model's own)",
        )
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
    add("--fallback", action="store_true", default=None, help="leave in PyTorch what does not convert")
    add(
        "--keep", action="append", metavar="NAME", help="also leave this module path, class or operator there"
    )
    add("--swappable", action="append", metavar="PATTERN", help="keep these weights outside the engine")
    add("--cache", metavar="DIR", help="keep built engines here, so that the same network is built once")
    add("--no-verify", dest="verify", action="store_false", default=None, help="do not compare with PyTorch")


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
    if args.mean or args.std:
        if args.calibration is None:
            raise InputError("--mean and --std are for images. Name their folder with --calibration.")
        from ..passes.precision.images import images

        options["calibration"] = images(args.calibration, mean=_numbers(args.mean), std=_numbers(args.std))
    parse_options(options)
    return options


def _numbers(words: list[str] | None) -> list[str] | None:
    return words and re.findall(r"[^\s,()\[\]]+", " ".join(words))


def _argument(text: str) -> tuple[str, Raw]:
    """Its value is a Python literal, or else text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not name.isidentifier():
        raise InputError(f"--arg takes NAME=VALUE, such as num_classes=5, not {text!r}.")
    try:
        return name, ast.literal_eval(value.capitalize() if value.lower() in _WORDS else value)
    except (ValueError, SyntaxError, TypeError):
        return name, os.path.expanduser(value)


def read_model(args: argparse.Namespace) -> tuple[Raw, Raw]:
    """The model and its `input_shape`."""
    from .inputs import parse_inputs

    typed = [spec for text in args.input for spec in parse_inputs(text)]
    arguments = dict(map(_argument, args.arg))
    if args.weights_key is not None and not args.weights:
        raise InputError("--weights-key picks an entry of a checkpoint. Name the file with --weights.")

    if args.max_tokens is None and args.max_batch is not None:
        raise InputError("--max-batch is for generation. Give --max-tokens too.")
    generation = None
    if args.max_tokens is not None:
        batch = 1 if args.max_batch is None else args.max_batch
        generation = Generation(batch, args.max_tokens, typed[0] if typed else None)

    from . import models

    return models.load(
        args.model, typed, args.weights, args.pretrained, args.weights_key, arguments, generation
    )
