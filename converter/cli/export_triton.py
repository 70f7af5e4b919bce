"""`to-trt export-triton`: add a saved model to a Triton model repository."""

from __future__ import annotations

import argparse
import os
import zipfile

import numpy as np

from ..core.errors import InputError
from .inputs import literal
from .options import Commands


def register(subparsers: Commands) -> None:
    summary = "add a saved model to a model repository for Triton Inference Server"
    parser = subparsers.add_parser("export-triton", help=summary, description=f"A{summary[1:]}.")
    parser.add_argument("folder", metavar="DIR", help="a folder written by `to-trt convert` or `save`")
    parser.add_argument(
        "-o", "--output", metavar="REPO", required=True, help="the repository, new or existing"
    )
    parser.add_argument("--name", help="the model's name in the server (default: the name of DIR)")
    parser.add_argument(
        "--batching",
        action=argparse.BooleanOptionalAction,
        help="let the server join requests along the first axis "
        "(default: where the conversion proved that no row affects another)",
    )
    add = parser.add_argument
    add("--version", type=int, metavar="N", help="add this version beside those that the model has")
    add(
        "--force",
        action="store_true",
        help="replace a model of the same name, or with --version that version",
    )
    add(
        "--pad", action="append", default=[], metavar="INPUT=VALUE", help="join requests of different lengths"
    )
    add(
        "--tokenizer",
        metavar="NAME",
        help="let clients send text: a tokenizer's folder or its name on the hub",
    )
    add(
        "--example",
        action="append",
        default=[],
        metavar="FILE",
        help="an .npz of real inputs, to check padding",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from ..serving import export_triton

    options = {name: getattr(args, name) for name in ("name", "batching", "force", "version", "tokenizer")}
    pairs = [part.partition("=") for text in args.pad for part in text.split(",") if part.strip()]
    pad = {name.strip(): literal(value.strip() or "0") for name, _, value in pairs}
    print(
        export_triton(
            args.folder, args.output, pad=pad, examples=list(map(_example, args.example)), **options
        )
    )
    return 0


def _example(path: str) -> dict[str, np.ndarray]:
    try:
        with np.load(os.path.expanduser(path), allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or "it is no .npz file of numbers"
        raise InputError(
            f"Cannot read {path}: {cause}. Write it with numpy.savez, by the inputs' names."
        ) from None
