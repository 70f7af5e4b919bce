"""The `builder=` option, as settings of TensorRT's `IBuilderConfig`, and the timing cache."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ..core import _trt, gpu, install
from ..core.aliases import TrtObject
from ..core.errors import InputError
from ..core.options import Options

_STANDARD_ONLY = ("timing_cache", "hardware_compatibility", "version_compatible")


def check_settings(options: Options, backend: _trt.Backend, targets: tuple[str, ...]) -> None:
    settings, levels = options.builder, backend.trt.HardwareCompatibilityLevel
    for name in _STANDARD_ONLY if backend.name == "rtx" else ():
        if getattr(settings, name):
            raise InputError(
                f"The builder's {name} needs standard TensorRT, on a GPU. TensorRT-RTX times no kernels, "
                "runs on each GPU in target=, and opens only the plans of its own version."
            )
    if settings.timing_cache and options.cache is None:
        raise InputError("The timing cache is kept beside the engines. Name a folder for both with cache=.")
    if level := settings.hardware_compatibility:
        own = gpu.capability(targets[0])
        if not hasattr(levels, level.upper()):
            raise InputError(f"TensorRT {backend.version} has no hardware compatibility level {level!r}.")
        if own in install.JETSONS or (level == "ampere_plus" and own < gpu.DEFAULT_SM):
            raise InputError(
                f"This GPU ({targets[0]}) cannot build with hardware_compatibility={level!r}. Build on an "
                "Ampere or later GPU that is not a Jetson, or leave that out."
            )


def configure(config: TrtObject, trt: TrtObject, options: Options) -> None:
    settings = options.builder
    flags = {
        "TF32": options.tf32,
        "WEIGHT_STREAMING": options.weight_budget is not None,
        "SPARSE_WEIGHTS": settings.sparse_weights,
        "VERSION_COMPATIBLE": settings.version_compatible,
    }
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # or the builder lists only kernels' names
    config.clear_flag(trt.BuilderFlag.TF32)
    for name in filter(flags.get, flags):
        config.set_flag(getattr(trt.BuilderFlag, name))
    if settings.optimization_level is not None:
        config.builder_optimization_level = settings.optimization_level
    if settings.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace)
    if settings.aux_streams is not None:
        config.max_aux_streams = settings.aux_streams
    if level := settings.hardware_compatibility:
        config.hardware_compatibility_level = getattr(trt.HardwareCompatibilityLevel, level.upper())
        if config.hardware_compatibility_level.name != level.upper():  # The engine would claim too many GPUs.
            raise InputError(f"This TensorRT ignores hardware_compatibility={level!r}. Leave it out.")


@contextlib.contextmanager
def timing_cache(
    config: TrtObject, backend: _trt.Backend, options: Options, take_errors: Callable[[], list[str]]
) -> Iterator[None]:
    """Around a build. Standard TensorRT then times only the layers that it has not met on this GPU."""
    if backend.name == "rtx" or options.cache is None or options.builder.timing_cache is False:
        yield
        return
    key = repr((backend.version, gpu.current(), options.builder.hardware_compatibility))
    for data in (options.cache.get_timings(key), b""):  # TensorRT refuses a damaged one.
        timings = config.create_timing_cache(data)
        usable = timings is not None and config.set_timing_cache(timings, False)
        if not take_errors() and usable:
            break
    yield
    if usable and (serialized := timings.serialize()) is not None:
        options.cache.put_timings(key, bytes(serialized))
