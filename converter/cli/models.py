"""Finds the model that a command line names, and gives it its weights and inputs."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from ..api import exported
from ..capture import as_python
from ..core.aliases import Json, Raw
from ..core.errors import ConversionError, InputError, warn
from ..core.spec import Generation
from . import checkpoints, hub, ultralytics, weights
from .examples import completed
from .inputs import Typed, arrange

_LIBRARIES = {"torchvision": "torchvision", "timm": "timm", "hf": "transformers"}
_FILES = (".onnx", ".pt2", ".pt", ".pth", ".ts", ".torchscript", ".jit", ".ckpt", ".safetensors")


class Named(NamedTuple):
    model: Raw
    input_shape: Raw
    #: Fields of the program's `Metadata` that only the command line knows.
    metadata: dict[str, Json]


def load(args: argparse.Namespace, typed: list[Typed], arguments: dict[str, Raw], normalizing: Raw) -> Named:
    """The model, and its `input_shape` from what was typed. `normalizing` is a mean and std."""
    name, checkpoint, pretrained = args.model, args.weights, args.pretrained
    source, _, rest = name.partition(":")
    path = Path(os.path.expanduser(name))
    if pretrained and source not in _LIBRARIES:
        raise InputError("--pretrained is for torchvision: and timm: models. Give others their --weights.")
    is_file = os.path.isfile(path) or (path.suffix.lower() in _FILES and source not in _LIBRARIES)
    if is_file and arguments:
        raise InputError(f"--arg is for a model's factory, and {name} is a finished model.")
    if path.suffix.lower() == ".onnx":
        if checkpoint:
            raise InputError("An ONNX file holds its own weights, so --weights does not apply.")
        specs, steps = completed(typed, None, *normalizing)
        return Named(name, specs or None, {"preprocessing": steps})
    is_yolo = is_file and ultralytics.is_checkpoint(path)
    if path.suffix.lower() == ".pt2":
        model, own = exported.as_module(path)
    elif not typed and args.max_tokens is None and not is_yolo and source != "hf":
        raise InputError("Give the model's input with --input, such as --input 1x3x224x224.")
    else:
        with _explained(f"Cannot create the model {name}"):
            if source in _LIBRARIES:
                model = _from_library(source, rest, pretrained, bool(checkpoint), arguments)
            elif is_yolo:
                model = ultralytics.load(path)
            else:
                model = _archived(path) if is_file else _made(name, arguments)
        model = as_python(model).eval()
    if checkpoint:
        weights.load(model, checkpoint, args.weights_key)
    specs, steps = completed(typed, model, *normalizing)
    metadata = {"preprocessing": steps}
    if args.max_tokens is not None:
        batch = 1 if args.max_batch is None else args.max_batch
        return Named(model, Generation(batch, args.max_tokens, specs[0] if specs else None), metadata)
    if is_yolo:
        spec = ultralytics.named_input(model, specs)
        return Named(model, [spec], metadata | {"ultralytics": ultralytics.header(model, spec)})
    if not specs:
        return Named(model, hub.usual_inputs(model) if source == "hf" else own, metadata)
    return Named(model, arrange(model, specs, token_ids=source == "hf"), metadata)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except ConversionError:
        raise
    except Exception as error:
        raise InputError(f"{what}: {type(error).__name__}: {str(error).strip()[:500]}") from None


def _from_library(
    source: str, name: str, pretrained: bool, weights: bool, arguments: dict[str, Raw]
) -> nn.Module:
    try:
        library = importlib.import_module(_LIBRARIES[source])
    except ImportError:
        raise InputError(f"{source}: models need a package: pip install {_LIBRARIES[source]}") from None
    if source == "hf":
        return hub.load(os.path.expanduser(name), arguments)
    known = library.list_models() if source == "timm" else library.models.list_models()
    if name.partition(".")[0] not in known and ":" not in name:
        close = ", ".join(difflib.get_close_matches(name, known)) or "see its list_models()"
        raise InputError(f"{source} has no model {name!r}. Did you mean: {close}?")
    pretrained = pretrained or (source == "timm" and not weights and ("." in name or ":" in name))
    if not (pretrained or weights):
        warn(f"{source}:{name} has random weights. Pass --pretrained, or --weights FILE.")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if source == "timm":
            return library.create_model(name, **{"pretrained": pretrained, **arguments})
        # Without this, a segmentation model with random weights still downloads its backbone's.
        takes = inspect.signature(library.models.get_model_builder(name)).parameters
        extra = {"weights_backbone": None} if "weights_backbone" in takes else {}
        chosen = {"weights": "DEFAULT" if pretrained else None, **extra, **arguments}
        model = library.models.get_model(name, **chosen)
    trained = library.models.get_model_weights(name)[str(chosen["weights"] or "DEFAULT").rpartition(".")[2]]
    model.pretrained_cfg = _preprocessing(trained.transforms())
    return model


def _preprocessing(preset: nn.Module) -> dict[str, Raw]:
    """One of torchvision's presets, in timm's words. A detector normalizes its images itself."""
    if not hasattr(preset, "mean"):
        return {"mean": [0], "std": [1]}
    crop = preset.crop_size[0] / preset.resize_size[0] if hasattr(preset, "crop_size") else 1
    return {
        "mean": preset.mean,
        "std": preset.std,
        "crop_pct": crop,
        "input_size": (3, preset.crop_size[0], preset.crop_size[-1])
        if hasattr(preset, "crop_size")
        else None,
        "interpolation": preset.interpolation.value,
    }


def _made(name: str, arguments: dict[str, Raw]) -> nn.Module:
    """`file.py:factory` or `package.module:factory`: a function, a class, or a module that is there."""
    where, _, factory = name.rpartition(":")
    if not where or not factory.isidentifier():
        raise InputError(
            f"Cannot tell what model {name!r} is. Write torchvision:NAME, timm:NAME, hf:NAME, "
            "file.py:factory, package.module:factory or a file. A checkpoint goes with --weights."
        )
    if where.lower().endswith(".py"):
        path = Path(where).expanduser().resolve()
        if not path.is_file():
            raise InputError(f"There is no file {where}.")
        sys.path.insert(0, str(path.parent))  # as when it is run, so that it finds its neighbours
        loader = importlib.machinery.SourceFileLoader(path.stem, str(path))
        spec = importlib.util.spec_from_file_location(path.stem, path, loader=loader)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(path.stem, module)
        loader.exec_module(module)
    else:
        sys.path.insert(0, os.getcwd())
        module = importlib.import_module(where)
    if not hasattr(module, factory):
        raise InputError(f"{where} has no {factory!r}. Name a function that returns the model.")
    found = getattr(module, factory)
    if arguments and isinstance(found, nn.Module):
        raise InputError(f"--arg is for a model's factory, and {name} is a finished model.")
    model = found if isinstance(found, nn.Module) else found(**arguments)
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must give a torch.nn.Module, but gave a {type(model).__name__}.")
    return model


def _archived(path: Path) -> nn.Module:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() == ".py":
        raise InputError(f"Name the model's class or function as well, as in {path}:Net.")
    if not checkpoints.is_torchscript(path):
        raise InputError(
            f"{path} is no TorchScript archive, or is damaged. If it is a checkpoint, name its model, as in "
            f"file.py:factory or timm:NAME, and add --weights {path}."
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that TorchScript is deprecated
        with contextlib.suppress(ImportError):
            importlib.import_module("torchvision")  # for its operators, which detectors' archives call
        return torch.jit.load(path, map_location="cpu")
