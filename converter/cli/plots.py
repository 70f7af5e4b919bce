"""The `--plot` flag: its file, and a figure to draw in it."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS = ("png", "svg", "pdf")


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", metavar="FILE", help="also draw it in a .png, .svg or .pdf file")


def checked_path(given: str) -> Path:
    path = Path(given).expanduser()
    if path.suffix[1:].lower() not in _FORMATS or not path.parent.is_dir() or path.is_dir():
        raise InputError(f"Cannot draw to {given}. Name a .png, .svg or .pdf file in a folder that exists.")
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("--plot needs Matplotlib. Run: pip install matplotlib")
    return path


@contextlib.contextmanager
def drawing(path: Path, height: float) -> Iterator[Axes]:
    """Axes that are saved when the block ends. `height` is in inches."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, height), layout="constrained")
    yield figure.subplots()
    drawn = io.BytesIO()
    figure.savefig(drawn, format=path.suffix[1:].lower())
    try:
        path.write_bytes(drawn.getvalue())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
