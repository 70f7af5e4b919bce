"""A folder of images as calibration data, prepared for the input that the model is converted for."""

from __future__ import annotations

import functools
import os
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ...core.aliases import Raw
from ...core.errors import InputError, warn
from ...core.images import SUFFIXES, Preprocessing, is_image_shape, per_channel, prepared, preprocessing
from ...core.spec import Input, is_size
from ...core.text import dtype_name, plural

COUNT = 512


@dataclass(frozen=True)
class Images:
    files: tuple[Path, ...]
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    transform: Callable[[Raw], Raw] | None = None

    def items(
        self, specs: Mapping[str, Input], model: nn.Module | None
    ) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
        """Batches of the shape that the engine is tuned for, each with the name of its first file."""
        name = _image_input(specs)
        spec, others = specs[name], {key: other.example for key, other in specs.items() if key != name}
        batch, own = spec.opt[:-3], own_preprocessing(model)
        prepare = functools.partial(self._transformed, spec)
        if self.transform is None:
            steps = preprocessing(own, self.mean, self.std, name, dtype_name(spec.dtype), spec.opt)
            prepare = functools.partial(prepared, shape=spec.opt, steps=steps)
        rows: list[torch.Tensor] = []
        unreadable: list[str] = []
        for file in self.files:
            try:
                rows.append(torch.as_tensor(prepare(file)).to(spec.dtype))
            except (OSError, ValueError, SyntaxError):
                unreadable.append(str(file))
            if rows and (len(rows) == (batch or [1])[0] or file == self.files[-1]):
                rows = (rows * (batch or [1])[0])[: (batch or [1])[0]]
                yield str(file), {name: torch.stack(rows).reshape(spec.opt), **others}
                rows = []
        if len(unreadable) == len(self.files):
            raise InputError(f"None of the calibration images can be read, such as {unreadable[0]}.")
        if unreadable:
            warn(f"Left out {plural(len(unreadable), 'damaged calibration image')}, such as {unreadable[0]}.")

    def _transformed(self, spec: Input, file: Path) -> torch.Tensor:
        from PIL import Image, ImageOps

        assert self.transform is not None
        with Image.open(file) as opened:
            picture = ImageOps.exif_transpose(opened).convert("RGB")
        try:
            made = torch.as_tensor(self.transform(picture))
        except Exception as error:
            raise InputError(f"transform= must make a tensor or an array of {file}: {error!r}") from error
        if made.shape[-3:] != spec.opt[-3:] or made.is_floating_point() != spec.dtype.is_floating_point:
            raise InputError(
                f"transform= gives {dtype_name(made.dtype)} {tuple(made.shape)} for {file}, and each image "
                f"of the model's input is {dtype_name(spec.dtype)} {spec.opt[-3:]}."
            )
        return made


def images(
    folder: str | os.PathLike[str],
    *,
    mean: Raw = None,
    std: Raw = None,
    count: int = COUNT,
    transform: Callable[[Raw], Raw] | None = None,
) -> Images:
    """The images in a folder and its subfolders, for `calibration=`. They are sized from the model's input.

    Args:
        mean, std: for RGB pixels from 0 to 1, as one number or one for each channel. Models of timm and
            Transformers have their own; for others the default is no normalization.
        count: at most this many are used, picked at random but the same each time.
        transform: your own preparation, such as a letterbox, from a PIL image in RGB to one row of the input.
    """
    if transform is not None and (not callable(transform) or mean is not None or std is not None):
        raise InputError(
            "transform= is a function that does all the preparation, so it takes no mean= or std=."
        )
    if not isinstance(folder, (str, os.PathLike)) or not os.path.exists(path := Path(folder).expanduser()):
        raise InputError(f"There is no folder of images at {folder}.")
    if not is_size(count) or count < 1:
        raise InputError(f"count= must be a positive whole number, not {count!r}.")
    if not (found := files_in(path, SUFFIXES)):
        raise InputError(f"There are no images in {path} or its subfolders ({', '.join(SUFFIXES)}).")
    picked = random.Random(0).sample(found, min(count, len(found)))
    return Images(tuple(picked), per_channel("mean", mean), per_channel("std", std), transform)


def files_in(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Those with such an ending in any letter case, but for hidden ones, which macOS and editors leave."""
    found, seen = [path] * path.is_file(), set()
    for folder, subfolders, names in os.walk(path, followlinks=True):
        again = (real := os.path.realpath(folder)) in seen
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and not again)
        found += [Path(folder, name) for name in sorted(names) if not name.startswith(".") and not again]
    return [file for file in found if file.suffix.lower() in suffixes]


def _image_input(specs: Mapping[str, Input]) -> str:
    found = [
        name
        for name, spec in specs.items()
        if is_image_shape(spec.opt) and (spec.dtype.is_floating_point or spec.dtype is torch.uint8)
    ]
    found = [name for name in found if len(specs[name].opt) == 4] or found
    if len(found) != 1 or any(spec.example is None for name, spec in specs.items() if name != found[0]):
        shapes = ", ".join(f"{name}: {spec.opt}" for name, spec in specs.items())
        raise InputError(
            "Calibration from images needs one input with 1, 3 or 4 channels, such as (1, 3, 224, 224), "
            f"and a real example for each other input. The model takes {shapes}. Or give tensors."
        )
    return found[0]


def own_preprocessing(model: nn.Module | None) -> Preprocessing | None:
    return _from_timm(model) or _from_transformers(model)


def _from_timm(model: nn.Module | None) -> Preprocessing | None:
    """The command line gives torchvision's models such a description too."""
    if not isinstance(config := getattr(model, "pretrained_cfg", None), Mapping) or "mean" not in config:
        return None
    crop = None if config.get("crop_mode") == "squash" else min(config.get("crop_pct") or 1.0, 1.0)
    return Preprocessing(
        tuple(config["mean"]), tuple(config["std"]), crop, config.get("interpolation", "bilinear")
    )


def _from_transformers(model: nn.Module | None) -> Preprocessing | None:
    if not (name := getattr(model, "name_or_path", "")):
        return None
    import transformers

    try:
        config = transformers.AutoImageProcessor.from_pretrained(name).to_dict()
    except (OSError, ValueError, ImportError):
        return None
    scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize") else (0, 1)
    size, crop = config.get("size") or {}, config.get("crop_pct")
    if config.get("do_center_crop") and (kept := config.get("crop_size", {}).get("height")):
        crop = kept / (size.get("shortest_edge") or size.get("height") or kept)
    return Preprocessing(
        tuple((np.ravel(mean) / scale).tolist()),
        tuple((np.ravel(std) / scale).tolist()),
        crop and min(crop, 1.0),
        {0: "nearest", 1: "lanczos", 3: "bicubic"}.get(config.get("resample"), "bilinear"),
    )
