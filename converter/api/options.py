"""Reads the keyword arguments of `to_trt` into `Options`. It imports no torch."""

from __future__ import annotations

import numbers
import os
import re
import types
from collections.abc import Callable, Iterable, Mapping, Sequence

from ..core.aliases import Raw
from ..core.capabilities import NEWEST, OLDEST, read_version
from ..core.errors import InputError
from ..core.gpu import read_targets
from ..core.options import BACKENDS, FLOATS, PRECISIONS, QUANTIZED, Named, Options
from ..core.recipe import BuilderSettings
from ..core.text import dtype_name
from ..core.units import read_bytes
from ..runtime.serialization.engine_cache import Cache

_SYNONYMS = {
    **dict.fromkeys(("float32", "float", "single", "f32"), "fp32"),
    **dict.fromkeys(("float16", "half", "f16"), "fp16"),
    "bfloat16": "bf16",
    **dict.fromkeys(("float8", "float8_e4m3fn"), "fp8"),
}


def parse_options(given: Mapping[str, Raw]) -> Options:
    if unknown := given.keys() - _READERS.keys():
        raise InputError(f"Unknown option {min(unknown)!r}. The options are: {', '.join(_READERS)}.")
    options = Options(**{name: read(given[name]) for name, read in _READERS.items() if name in given})
    if options.weight_only and options.precision in QUANTIZED:
        raise InputError(
            f"precision={options.precision!r} quantizes weights and activations, so it does not go with "
            "weight_only=. For the weights alone, use precision='fp16'."
        )
    if options.max_error is not None and not options.verify:
        raise InputError("max_error= needs verification, so it does not go with verify=False.")
    if options.metric is not None and options.max_error is None:
        raise InputError("metric= needs max_error=, which is the most that it may give.")
    quantizes = options.weight_only or options.precision in QUANTIZED
    if options.tune and not (quantizes and options.max_error and options.calibration is not None):
        raise InputError(
            "tune=True picks the layers to leave unquantized, so it needs max_error=, calibration=, and "
            "precision='int8' or 'fp8', or weight_only=."
        )
    return options


def _optional(read: Callable[[Raw], object]) -> Callable[[Raw], object]:
    return lambda given: None if given is None else read(given)


def _flag(name: str, given: Raw) -> bool:
    if not isinstance(given, bool):
        raise InputError(f"{name}= must be True or False, not {given!r}.")
    return given


def _calibration(given: Raw) -> object:
    if not isinstance(given, (Iterable, os.PathLike)) and not {"__getitem__", "items"} & {*dir(given)}:
        raise InputError(
            "calibration= takes an iterable of inputs, such as a list or a DataLoader, or the path of a "
            f"folder of images or .npy files or of an .npz, not a {type(given).__name__}."
        )
    return given


def _pins(given: Raw) -> Mapping[str, str]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(f"module_precision= is a dict such as {{'head': 'fp32'}}, not {given!r}.")
    return types.MappingProxyType(
        {name: _one_of(f"precision for {name!r}:", given[name], FLOATS) for name in given}
    )


def _max_error(given: Raw) -> float:
    if isinstance(given, bool) or not isinstance(given, numbers.Real) or not float(given) > 0:
        raise InputError(f"max_error= must be a positive number, such as 0.05, not {given!r}.")
    return float(given)


def _metric(given: Raw) -> Raw:
    if not callable(given):
        raise InputError(f"metric= is a function of the converted and the original result, not {given!r}.")
    return given


def _outputs(given: Raw) -> tuple[str, ...]:
    names = given.split(",") if isinstance(given, str) else given
    if not isinstance(names, (list, tuple, set)) or not names or not all(isinstance(n, str) for n in names):
        raise InputError(f"outputs= takes a list of the results' names, such as ['logits'], not {given!r}.")
    return tuple(name.strip() for name in names)


def _max_length(given: Raw) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or not 0 < int(given) < 2**31:
        raise InputError(
            f"max_length= must be a whole number from 1 to 2**31 - 1, such as 2000, not {given!r}."
        )
    return int(given)


def _one_of(what: str, given: Raw, choices: Sequence[str]) -> str:
    text = dtype_name(given).strip().lower()
    if (name := _SYNONYMS.get(text, text)) not in choices:
        raise InputError(f"Unknown {what} {given!r}. Use one of: {', '.join(map(repr, choices))}.")
    return name


def _fallback(given: Raw) -> tuple[Named, ...] | None:
    if given is None or isinstance(given, bool):
        return () if given else None
    entries = tuple(given) if isinstance(given, (list, tuple, set, frozenset)) else (given,)
    for entry in entries:
        if not (isinstance(entry, str) or callable(entry)):
            raise InputError(
                f"fallback= takes True, or a list of module paths, classes and operators, not {entry!r}."
            )
    return entries


def _patterns(given: Raw) -> tuple[str, ...] | None:
    patterns = tuple(given) if isinstance(given, (list, tuple, set, frozenset)) else (given,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(
            f"swappable= takes names of weights or modules, such as ['*.lora_*'], not {given!r}."
        )
    return patterns or None


def _portable(given: Raw) -> str | None:
    oldest, newest = (".".join(map(str, version)) for version in (OLDEST, NEWEST))
    if given is None or isinstance(given, bool):
        return oldest if given else None
    # As a float, 10.10 would be 10.1.
    text = str(given).strip() if isinstance(given, (str, int)) else ""
    if not re.fullmatch(r"\d+(\.\d+)*", text) or not OLDEST <= read_version(text) <= NEWEST:
        raise InputError(
            f"portable= takes True, or as text the oldest TensorRT that is to build the model, from "
            f"'{oldest}' to '{newest}', not {given!r}."
        )
    return ".".join(map(str, read_version(text)))


def _whole(name: str, given: Raw, most: int) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or not 0 <= int(given) <= most:
        raise InputError(f"The builder's {name} must be a whole number from 0 to {most}, not {given!r}.")
    return int(given)


def _builder(given: Raw) -> BuilderSettings:
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise InputError(f"builder= is a dict such as {{'optimization_level': 5}}, not {given!r}.")
    for name in given.keys() - _SETTINGS.keys():
        raise InputError(f"Unknown setting {name!r} of the builder. They are: {', '.join(_SETTINGS)}.")
    return BuilderSettings(**{name: _SETTINGS[name](name, v) for name, v in given.items() if v is not None})


_SETTINGS: dict[str, Callable[[str, Raw], Raw]] = {
    "optimization_level": lambda name, given: _whole(name, given, 5),
    "workspace": lambda name, given: read_bytes("The builder's workspace", given, least=0),
    "sparse_weights": _flag,
    "aux_streams": lambda name, given: _whole(name, given, 64),
    "timing_cache": _flag,
    "hardware_compatibility": lambda name, given: _one_of(
        name, given, ("ampere_plus", "same_compute_capability")
    ),
    "version_compatible": _flag,
}

_READERS: dict[str, Callable[[Raw], Raw]] = {
    "precision": lambda given: _one_of("precision", given, PRECISIONS),
    "calibration": _optional(_calibration),
    "weight_only": _optional(lambda given: _one_of("weight_only", given, ("int8", "int4", "fp8", "fp4"))),
    "module_precision": _optional(_pins),
    "io_dtype": _optional(lambda given: _one_of("io_dtype", given, FLOATS)),
    "max_error": _optional(_max_error),
    "metric": _optional(_metric),
    "tune": lambda given: _flag("tune", given),
    "tf32": lambda given: _flag("tf32", given),
    "fp32_accumulation": lambda given: _flag("fp32_accumulation", given),
    "truncate_double": lambda given: _flag("truncate_double", given),
    "target": read_targets,
    "backend": lambda given: _one_of("backend", given, BACKENDS),
    "builder": _builder,
    "portable": _portable,
    "verify": lambda given: _flag("verify", given),
    "cache": _optional(lambda given: given if isinstance(given, Cache) else Cache(given)),
    "fallback": _fallback,
    "max_length": _optional(_max_length),
    "outputs": _optional(_outputs),
    "swappable": _optional(_patterns),
    "memory_budget": _optional(lambda given: read_bytes("The memory budget", given)),
    "gpu_budget": _optional(lambda given: read_bytes("The GPU budget", given)),
    "weight_budget": _optional(lambda given: read_bytes("The budget for weights", given, least=0)),
}
