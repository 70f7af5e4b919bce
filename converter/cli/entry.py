"""The `to-trt` command. Each module named in `_COMMANDS` adds its parsers, and imports torch only to run."""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import re
import sys
import warnings
from collections.abc import Sequence

from ..core.errors import ConversionError, ConversionWarning

#: Other libraries' messages, which ours quote, may hold these.
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_COMMANDS = (
    "convert",
    "build",
    "run",
    "compare",
    "memory",
    "profile",
    "inspect",
    "export_triton",
    "doctor",
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="to-trt", description="Convert PyTorch models to TensorRT engines, checked against PyTorch."
    )
    parser.add_argument("--version", action="version", version=_version())
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        importlib.import_module(f"{__package__}.{name}").register(subparsers)
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return int(args.run(args))
    except ConversionError as error:
        print(f"error: {_COLOURS.sub('', str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("stopped", file=sys.stderr)
        return 130


def _version() -> str:
    try:
        return importlib.metadata.version("trt-converter")
    except importlib.metadata.PackageNotFoundError:
        return "a clone that is not installed"


def _show_warning(
    message: Warning | str,
    category: type,
    filename: str,
    lineno: int,
    file: object = None,
    line: object = None,
) -> None:
    ours = issubclass(category, ConversionWarning)
    print(f"warning: {message}" if ours else f"{filename}:{lineno}: {message}", file=sys.stderr)
