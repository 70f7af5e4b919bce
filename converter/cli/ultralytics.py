"""A checkpoint of Ultralytics, set up as that library's own exporter sets it up."""

from __future__ import annotations

import importlib
import zipfile
from pathlib import Path

import torch
from torch import nn

from ..core.aliases import Json, Raw
from ..core.errors import InputError
from ..core.spec import Input

#: The name that its loader gives an engine's input.
INPUT = "images"


def is_checkpoint(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            return any(b"ultralytics.nn." in archive.read(name) for name in pickles)
    except (OSError, zipfile.BadZipFile):
        return False


def load(path: Path) -> nn.Module:
    try:
        library = importlib.import_module("ultralytics")
    except ImportError:
        raise InputError(
            f"{path} is a checkpoint of Ultralytics, which it needs: pip install ultralytics"
        ) from None
    model = library.YOLO(str(path)).model.float().eval().fuse()
    head = model.model[-1]
    head.export, head.format, head.dynamic = True, "engine", True  # only the predictions, and no cached grid
    head.anchors = head.strides = head.shape = None
    trained = model.args if isinstance(model.args, dict) else vars(model.args)
    side = trained.get("imgsz", 640)
    size = model.yaml.get("channels", 3), *((side, side) if isinstance(side, int) else side)
    model.pretrained_cfg = {"mean": [0], "std": [1], "input_size": size}
    return model


def named_input(model: Raw, specs: list[Input]) -> Input:
    """By default one image, of the size that it was trained on."""
    if specs[1:]:
        raise InputError("A model of Ultralytics takes one input, its images.")
    spec = specs[0] if specs else Input((1, *model.pretrained_cfg["input_size"]))
    if len(spec.opt) != 4:
        raise InputError(
            f"A model of Ultralytics takes a batch of images, such as 1x3x640x640, not {spec.opt}."
        )
    if spec.example is None:
        spec.example = torch.rand(spec.opt, generator=torch.Generator().manual_seed(0))
    spec.name = INPUT
    return spec


def header(model: Raw, spec: Input) -> Json:
    """What its loader and predictors read."""
    head = model.model[-1]
    return {
        "task": model.task,
        "head": type(head).__name__,
        "stride": int(max(model.stride)),
        "batch": spec.max[0],
        "channels": spec.opt[1],
        "imgsz": list(spec.opt[2:]),
        "names": dict(model.names),
        "end2end": bool(getattr(model, "end2end", False)),
        "args": {"batch": spec.max[0], "dynamic": spec.min != spec.max, "nms": False},
        **({"kpt_shape": list(head.kpt_shape)} if hasattr(head, "kpt_shape") else {}),
    }
