"""A photograph as a model's input. It needs no torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .aliases import Raw
from .errors import InputError, warn
from .text import plural

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".gif",
    ".ppm",
    ".pgm",
    ".avif",
)
MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Preprocessing:
    #: For pixels from 0 to 1: one value, or one for each channel.
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    #: The share of the shorter side that the centre crop keeps. With None, the whole image is stretched.
    crop: float | None = 1.0
    #: One of Pillow's filters.
    interpolation: str = "bilinear"


def has_channels_last(shape: Sequence[int]) -> bool:
    return shape[-3] not in MODES or shape[-1] == 3 != shape[-3]


def is_image_shape(shape: Sequence[int]) -> bool:
    return len(shape) in (3, 4) and (shape[-3] in MODES or shape[-1] in MODES)


def preprocessing(
    own: Preprocessing | None, mean: Raw, std: Raw, name: str, dtype: str, shape: Sequence[int]
) -> Preprocessing:
    """For this input: the model's `own`, with any `mean` and `std` that the user gave."""
    given: Raw = {key: per_channel(key, x) for key, x in (("mean", mean), ("std", std)) if x is not None}
    if "float" not in dtype:
        if given:
            raise InputError(f"{name!r} takes {dtype} pixels, so mean and std do not apply.")
        return dataclasses.replace(own or Preprocessing(), mean=(0.0,), std=(1 / 255,))
    if own is None and not given:
        warn(
            "The images are scaled to 0..1 and not normalized, as the model does not say "
            "how. Give images(folder, mean=, std=), or --mean and --std. If 0..1 is right, give 0 and 1."
        )
    steps = dataclasses.replace(own or Preprocessing(), **given)
    channels = shape[-1 if has_channels_last(shape) else -3]
    if not {len(steps.mean), len(steps.std)} <= {1, channels}:
        raise InputError(
            f"{name!r} has {plural(channels, 'channel')}, but mean is {steps.mean} and std is "
            f"{steps.std}. Give one value of each, or one for each channel."
        )
    return steps


def prepared(file: Path, shape: Sequence[int], steps: Preprocessing) -> np.ndarray:
    """In float32, for the last three axes of `shape`."""
    a, b, c = shape[-3:]
    pixels = _read(file, c, (b, a), steps) if has_channels_last(shape) else _read(file, a, (c, b), steps)
    values = ((pixels / 255 - steps.mean) / steps.std).astype(np.float32)
    return values if has_channels_last(shape) else np.ascontiguousarray(np.moveaxis(values, 2, 0))


def photograph(file: Path, shape: Sequence[int], steps: Preprocessing) -> np.ndarray:
    """As `prepared`, in every row of `shape`, and with an error for users."""
    if not is_image_shape(shape):
        raise InputError(f"The photograph {file} needs an input with 1, 3 or 4 channels, not {tuple(shape)}.")
    try:
        return np.broadcast_to(prepared(file, shape, steps), shape).copy()
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(
            f"Cannot read the image {file}: {getattr(error, 'strerror', None) or error}."
        ) from None


def per_channel(name: str, given: Raw) -> tuple[float, ...] | None:
    if given is None:
        return None
    try:
        values = np.asarray(given, dtype=np.float64).ravel()
    except (ValueError, TypeError):
        values = np.array([np.nan])
    if not values.size or not np.isfinite(values).all() or (name == "std" and (values <= 0).any()):
        kind = "a positive number" if name == "std" else "a number"
        raise InputError(f"{name} must be {kind}, or one for each channel, not {given!r}.")
    if (values > 2).any():
        raise InputError(
            f"{name} is for pixels from 0 to 1, and {given!r} is for 0 to 255. Divide it by 255."
        )
    return tuple(values.tolist())


def _read(file: Path, channels: int, size: tuple[int, int], steps: Preprocessing) -> np.ndarray:
    """Pixels from 0 to 255, as (height, width, channels). `size` is a width and a height."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise InputError("Reading images needs a package: pip install pillow") from None
    try:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
    except Image.DecompressionBombError:
        raise InputError(f"The image {file} is too large to decode. Shrink or remove it.") from None
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        image = Image.fromarray((np.asarray(image) / 257).clip(0, 255).round().astype(np.uint8))
    image = image.convert("RGBA" if image.mode == "P" else image.mode).convert(MODES[channels])
    method = Image.Resampling[steps.interpolation.upper()]
    if steps.crop is None:
        image = image.resize(size, method)
    else:
        image = ImageOps.fit(image, size, method, bleed=(1 - steps.crop) / 2)
    return np.atleast_3d(np.array(image))
