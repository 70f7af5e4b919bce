"""The arguments that every converting command takes."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from ..spec import BACKENDS, PRECISIONS, Options

_MODEL = (
    "torchvision:NAME, timm:NAME, hf:NAME, file.py:factory, package.module:factory, "
    "or a .pt2 file from torch.export"
)
_INPUT = (
    "[NAME=]SHAPE[:DTYPE], once per input: 1x3x224x224, or 1..8x3x224x224 for a range (MIN..OPT..MAX also "
    "works, and 1..8@batch names the axis), or a .npy file that holds an example"
)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("-i", "--input", action="append", default=[], metavar="SHAPE", help=_INPUT)
    parser.add_argument("--weights", metavar="FILE", help="a state dict, from torch.save or safetensors")
    parser.add_argument("--pretrained", action="store_true", help="download torchvision's or timm's weights")


def add_options(parser: argparse.ArgumentParser) -> None:
    """Each flag is stored under the name of the `to_trt` argument that it sets, and is None if not given."""
    add = parser.add_argument_group("conversion").add_argument
    add("--precision", help=f"{', '.join(PRECISIONS)} (default: the first)")
    add("--tf32", action="store_true", default=None, help="let fp32 matrix products round to TF32")
    add("--target", metavar="SM", help="the GPUs to build for, such as sm86 or sm86,sm89 (default: this one)")
    add("--backend", help=f"{', '.join(BACKENDS)} (default: standard TensorRT where it is usable)")
    add("--cache", metavar="DIR", help="keep built engines here, so that the same network is built once")
    add("--no-verify", dest="verify", action="store_false", default=None, help="do not compare with PyTorch")


def read_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments for `to_trt`. They are checked here, before a model is loaded."""
    names = [field.name for field in dataclasses.fields(Options)]
    options = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    Options(**options)
    return options


def read_model(args: argparse.Namespace) -> tuple[Any, Any]:
    """The model and its `input_shape`."""
    from .inputs import parse_input

    typed = [parse_input(text) for text in args.input]

    from . import models

    return models.load(args.model, typed, args.weights, args.pretrained)
