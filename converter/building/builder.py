"""TensorRT's builder: choosing one, collecting its errors, and turning its network into an `Engine`."""

from __future__ import annotations

import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Sequence

from ..core import _trt, gpu, install, progress, spill
from ..core.aliases import Raw, TrtObject
from ..core.errors import BuildError, DeviceError, InputError
from ..core.options import Options
from ..core.ports import Binding
from ..core.profile import Profile
from ..core.program import Engine
from ..core.recipe import Recipe
from ..network import Network, unwritable, write
from . import kernel_list, worker
from .crashes import likely_layers
from .kernel_list import InModule, LayerOrigin, label_layers
from .settings import check_settings, configure, timing_cache

#: The first compute capability that has each format.
_FIRST_SM = {"bf16": 80, "int4": 80, "fp8": 89, "fp4": 100}

_OUT_OF_MEMORY = re.compile(r"out ?of ?memory", re.IGNORECASE)
#: How the message that lists the kernels begins.
_LISTING = "Layers:"


def choose_backend(options: Options) -> _trt.Backend:
    """Standard TensorRT where it is installed and can build for the target here, else TensorRT-RTX."""
    here, name = gpu.current(), options.backend
    if name == "auto":
        for_here = here is not None and set(options.target) <= {here.sm}
        suits = (for_here and not gpu.why_not("tensorrt", (), here)) or not _trt.installed("rtx")
        name = "tensorrt" if suits and _trt.installed("tensorrt") else "rtx"
        if not _trt.installed(name):
            cure = here.installing if here and for_here else f"Run: {install.RTX}"
            raise DeviceError(f"No TensorRT is installed. {cure}")
    backend = _trt.backend(name)
    if name == "tensorrt":
        if reason := gpu.why_not(name, (), here):
            raise DeviceError(f"Standard TensorRT builds only on a GPU; backend='rtx' needs none. {reason}")
    elif here is not None and not options.target and (reason := gpu.why_not(name, (here.sm,), here)):
        raise DeviceError(f"{reason}\nTo build for another GPU instead, name it with target=.")
    return backend


def choose_targets(options: Options, backend: _trt.Backend) -> tuple[str, ...]:
    """The GPUs to build for. Empty is TensorRT-RTX's default."""
    here = gpu.current()
    targets = options.target or ((here.sm,) if here else ())
    known = gpu.rtx_targets() if backend.name == "rtx" else [here.sm] if here else []
    for target in targets:
        if target not in known:
            if backend.name != "rtx":
                cure = f"backend='rtx' builds for other GPUs: {install.RTX}"
            elif here and here.sm == target:
                cure = f"This GPU needs standard TensorRT. {here.installing}"
            else:
                cure = "For another GPU, convert on it with backend='tensorrt'."
            raise InputError(
                f"Unknown target {target!r} for {_trt.package(backend.name)}, which builds for "
                f"{', '.join(known)} here. {cure}"
            )
    for precision in (
        options.precision,
        options.weight_only,
        options.io_dtype,
        *options.own_formats,
        *(options.module_precision or {}).values(),
    ):
        first = _FIRST_SM.get(precision or "", 0)
        if lacking := [target for target in targets if gpu.capability(target) < first]:
            whose = f"The target {lacking[0]}" if options.target else f"This GPU ({lacking[0]})"
            raise InputError(
                f"{whose} has no {precision}, which needs sm{first} or later. "
                f"Use {'fp16' if precision == 'bf16' else 'int8'} instead, or name a newer GPU with target=."
            )
        if not targets and first > gpu.DEFAULT_SM:  # the default would claim GPUs that cannot run the engine
            targets = tuple(gpu.rtx_targets(first))
    check_settings(options, backend, targets)
    return targets


class Builder:
    """A builder with one empty, strongly typed network."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.backend = dataclasses.replace(choose_backend(options), portable=options.portable)
        self.targets = choose_targets(options, self.backend)
        trt = self.backend.trt
        self.logger, recorder = _listeners(trt)
        self.take_errors()
        #: Tensors whose memory the network's weights point into.
        self.memory: list[Raw] = []
        #: The calls that plugins make into PyTorch, in order (see `kernels`).
        self.plugins: dict[str, None] = {}
        #: By number, where in the model each layer comes from.
        self.origins: dict[int, LayerOrigin] = {}
        self._raw = self.backend.start("Builder", self.logger, recorder)
        self.network = self._raw.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self.config = self._raw.create_builder_config()
        configure(self.config, trt, options)
        if errors := self.take_errors():
            raise InputError(f"TensorRT refused a setting of its builder: {errors[0]}")
        if self.backend.name == "rtx" and self.targets:
            self.config.num_compute_capabilities = len(self.targets)
            for index, target in enumerate(self.targets):
                self.config.set_compute_capability(getattr(trt.ComputeCapability, target.upper()), index)

    def onnx_parser(self) -> TrtObject:
        """NVIDIA's parser, for this network. It is freed after the network, whose recorder it would touch."""
        self.network.error_recorder = None
        self.backend.register_plugins(self.logger)
        return self.backend.trt.OnnxParser(self.network, self.logger)

    def take_errors(self) -> list[str]:
        """What TensorRT has objected to since this was last called."""
        errors, _log.errors = _log.errors, []
        # With no GPU, each real error is followed by one about the missing driver.
        return [_trt.tidy(error) for error in errors if "catchCudaError" not in error]

    def load(self, network: Network) -> None:
        """Fill the empty network from data."""
        self.memory += [weights.data for weights in network.weights]
        for layer, index in write(network, self.network, self.backend.trt).items():
            layer.number, self.origins[index] = index, InModule(layer.name.rpartition("/")[0])

    def build(
        self,
        inputs: Sequence[Binding],
        outputs: Sequence[Binding],
        *profiles: Profile,
        data: Network | None = None,
    ) -> Engine:
        """`data` is the network as it was read back. With that, TensorRT-RTX builds in a worker process."""
        errors, settings, recipe = self.take_errors(), self.options.builder, self.recipe(profiles)
        if self._weight_bytes() >= spill.LARGE_BYTES // 2:  # in 4 bits, that is a model four times as large
            spill.trim_heap()
        if self.backend.name == "rtx" and data is not None and not unwritable(data) and worker.is_possible():
            plan, logged, found, _ = self._in_worker(worker.Job(data, recipe, self.targets))
            errors += found
        else:
            label_layers(self.network, self.backend.trt)
            with progress.building(self.backend.trt) as monitor:
                plan, logged = self.compile(recipe, monitor)
        errors += self.take_errors()
        # Standard TensorRT tries kernels on the GPU. It reports each that fails, and goes on with the rest.
        fatal = [
            error for error in errors if not ("Skipping tactic" in error or _OUT_OF_MEMORY.search(error))
        ]
        fatal += [line for line in logged if re.search(r"[Pp]rofile k(MIN|MAX|OPT) values are not", line)]
        if plan is None or fatal:
            who = gpu.describe_builder(self.backend.name, self.backend.version, self.targets)
            why = " ".join((fatal or errors)[:2])
            raise BuildError(f"{who} could not build the network: {why}\n{self._cure(errors)}")
        activation_bytes, weight_bytes, listing = self._describe(plan, logged)
        return Engine(
            plan,
            tuple(inputs),
            tuple(outputs),
            self.backend.name,
            self.backend.version,
            (gpu.AMPERE_PLUS,) if settings.hardware_compatibility == "ampere_plus" else self.targets,
            activation_bytes=activation_bytes,
            weight_bytes=weight_bytes,
            layers=self.network.num_layers,
            plugins=tuple(self.plugins),
            version_compatible=settings.version_compatible,
            recipe=recipe,
            listing=listing,
        )

    def recipe(self, profiles: Sequence[Profile]) -> Recipe:
        shapes = tuple({n: (s.min, s.opt, s.max) for n, s in p.shapes.items()} for p in profiles if p.shapes)
        return Recipe(shapes, self.options.builder, self.options.tf32, self.options.weight_budget is not None)

    @classmethod
    def following(cls, recipe: Recipe, **options: Raw) -> Builder:
        """With the settings of an earlier build. `options` choose the backend and the target."""
        streaming = 0 if recipe.streams_weights else None
        return cls(Options(builder=recipe.settings, tf32=recipe.tf32, weight_budget=streaming, **options))

    def compile(self, recipe: Recipe, monitor: TrtObject) -> tuple[bytes | None, list[str]]:
        """In this process: the plan, unless the build has failed, and what TensorRT has logged."""
        for profile in recipe.profiles:
            made = self._raw.create_optimization_profile()
            for name, shapes in profile.items():
                made.set_shape(name, *shapes)
            self.config.add_optimization_profile(made)
        logged = _log.lines = []
        with timing_cache(self.config, self.backend, self.options, self.take_errors):
            self.config.progress_monitor = monitor
            return self._serialized(), logged

    def _in_worker(self, job: worker.Job) -> worker.BuildResult:
        try:
            with progress.step("Building the engine") as shown:
                return worker.run(job, lambda text: shown.set_postfix_str(text, refresh=False))
        except worker.Crash as crash:
            who = gpu.describe_builder(self.backend.name, self.backend.version, self.targets)
            raise BuildError(f"The builder of {who} {crash}. {likely_layers(job, crash)}") from None

    def with_kernels(self, engine: Engine, profile: Profile) -> Engine:
        """With its list of kernels read, for the usual shapes of `profile`."""
        usual = {name: shapes.opt for name, shapes in profile.shapes.items()}
        kernels = kernel_list.kernels(engine.listing, self.network, self.backend.trt, usual, self.origins)
        self.take_errors()  # from asking for shapes
        return dataclasses.replace(engine, listing="", kernels=kernels)

    def _weight_bytes(self) -> int:
        return sum(getattr(owner, "nbytes", 0) for owner in self.memory)  # an ONNX parser has none

    def _serialized(self) -> bytes | None:
        """The plan. TensorRT holds the weights until it has written all of it, so a large one is streamed."""
        stream = getattr(self._raw, "build_serialized_network_to_stream", None)
        if stream is None or self._weight_bytes() < spill.LARGE_BYTES:
            plan = self._raw.build_serialized_network(self.network, self.config)
            return None if plan is None else bytes(plan)
        trt: TrtObject = self.backend.trt

        def produce(keep: Callable[[bytes], None]) -> bool:
            class Writer(trt.IStreamWriter):
                def write(self, data: bytes) -> int:
                    keep(data)
                    return len(data)

            return stream(self.network, self.config, Writer())

        return spill.collected(produce)

    def _describe(self, plan: bytes, log: list[str]) -> tuple[int, int, str]:
        """The bytes of activations and of weights, and the list of kernels.

        Without a GPU, the log is the only place to learn them.
        """
        activations, weights = _figure(log, "Activation"), _figure(log, "Weights")
        listing = next((line for line in log if line.startswith(_LISTING)), None)
        if activations is not None and weights is not None and listing is not None:
            return activations, weights, listing
        # Standard TensorRT may log only to the first logger in the process, which need not be ours.
        if not gpu.why_not(self.backend.name, self.targets, gpu.current()):
            trt = self.backend.trt
            runtime = self.backend.start("Runtime", *_listeners(trt))
            runtime.engine_host_code_allowed = self.options.builder.version_compatible
            if (loaded := runtime.deserialize_cuda_engine(plan)) is not None:
                listing = loaded.create_engine_inspector().get_engine_information(
                    trt.LayerInformationFormat.ONELINE
                )
                return loaded.device_memory_size_v2, len(plan) if weights is None else weights, listing
        if activations is not None and weights is not None:
            return activations, weights, ""
        raise BuildError(
            "This TensorRT did not log the engine's memory, so it is not supported. Use another."
        )

    def _cure(self, errors: list[str]) -> str:
        if any(map(_OUT_OF_MEMORY.search, errors)):
            return "The builder ran out of memory. Free some on the GPU, as with torch.cuda.empty_cache()."
        if self.options.builder.workspace is not None:
            return "Give the builder a larger workspace, or leave that setting out."
        if "sm75" in self.targets and self.backend.name == "rtx":
            return (
                "TensorRT-RTX multiplies matrices on sm75 only in fp16, so use precision='fp16' with no "
                f"product kept in fp32. Or convert on that GPU with standard TensorRT: {install.STANDARD}"
            )
        return "Try smaller shapes, or keep the module that it names in PyTorch with fallback=[name]."


def _figure(lines: list[str], kind: str) -> int | None:
    """The largest that the builder logged."""
    return max(map(int, re.findall(rf"Total {kind} Memory:\s*(\d+)", "\n".join(lines))), default=None)


class _Log(threading.local):
    """What TensorRT has said in this thread."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.errors: list[str] = []


_log = _Log()


@functools.cache
def _listeners(trt: TrtObject) -> tuple[TrtObject, TrtObject]:
    """A logger and an error recorder. They are kept for good, as TensorRT does not own them."""

    class Logger(trt.ILogger):
        def log(self, severity: TrtObject, message: str) -> None:
            if severity != trt.ILogger.VERBOSE or message.startswith(_LISTING):
                _log.lines.append(message)

    return Logger(), _trt.error_recorder(trt, lambda error: _log.errors.append(error))
