import dataclasses

import pytest
import torch
from torch import nn

import converter
from converter import DeviceError, InputError, to_trt
from converter.api.options import parse_options
from converter.building.builder import Builder
from converter.cli import main
from converter.core import gpu
from converter.runtime.serialization import store
from converter.serving import export_triton
from tests.fake_device.machines import machine

MODEL, SHAPE = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()).eval(), (1, 3, 8, 8)
COMMON = {"optimization_level": 1, "workspace": "64MiB", "sparse_weights": True, "aux_streams": 2}


@pytest.fixture
def configs(monkeypatch):
    """What TensorRT's config held at each build."""
    seen, build = [], Builder.build

    def noting(builder, *arguments, **named):
        config, trt = builder.config, builder.backend.trt
        flags = {name for name, flag in trt.BuilderFlag.__members__.items() if config.get_flag(flag)}
        workspace = config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE)
        seen.append((config.builder_optimization_level, workspace, config.max_aux_streams, flags))
        return build(builder, *arguments, **named)

    monkeypatch.setattr(Builder, "build", noting)
    return seen


def test_they_reach_the_builder_and_the_key_of_the_cache(configs, tmp_path):
    for settings in (COMMON, COMMON, COMMON | {"aux_streams": 0}):
        to_trt(MODEL, SHAPE, builder=settings, cache=tmp_path)
    assert [config[:3] for config in configs] == [(1, 2**26, 2), (1, 2**26, 0)]
    assert "SPARSE_WEIGHTS" in configs[0][3] and "TF32" not in configs[0][3]


def test_on_the_command_line(configs, tmp_path):
    settings = [
        "optimization-level=1",
        "workspace=64MiB",
        "sparse_weights",
        "aux_streams=2",
        "timing_cache=False",
    ]
    assert (
        main(
            [
                "convert",
                "torch.nn:ReLU",
                "-i",
                "4",
                "-o",
                str(tmp_path),
                *(f"--builder={s}" for s in settings),
            ]
        )
        == 0
    )
    assert configs[0][:3] == (1, 2**26, 2) and "SPARSE_WEIGHTS" in configs[0][3]


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("rtx4090", 5, "is a dict"),
        ("rtx4090", {"level": 1}, "They are: optimization_level"),
        ("rtx4090", {"optimization_level": 6}, "from 0 to 5"),
        ("rtx4090", {"workspace": "much"}, "workspace"),
        ("rtx4090", {"version_compatible": True}, "needs standard TensorRT"),
        ("h100", {"hardware_compatibility": "all"}, "'ampere_plus'"),
        ("h100", {"timing_cache": True}, "cache="),
        ("t4", {"hardware_compatibility": "ampere_plus"}, "Ampere or later"),
        ("orin", {"hardware_compatibility": "ampere_plus"}, "not a Jetson"),
    ],
)
def test_what_cannot_apply_is_refused(kind, settings, message):
    with machine(kind), pytest.raises(InputError, match=message):
        to_trt(MODEL, SHAPE, builder=settings)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # TensorRT-RTX has no use for timings.
def test_the_timing_cache_is_kept_read_again_and_replaced_if_damaged(tmp_path, monkeypatch):
    read, get = [], converter.Cache.get_timings
    monkeypatch.setattr(converter.Cache, "get_timings", lambda *given: read.append(get(*given)) or read[-1])
    with machine("h100"):
        to_trt(MODEL, SHAPE, cache=tmp_path, builder={"timing_cache": False})
        assert not read and not list(tmp_path.glob("*.timings"))
        to_trt(MODEL, (2, 3, 8, 8), cache=tmp_path)
        (path,) = tmp_path.glob("*.timings")
        kept = path.read_bytes()
        to_trt(MODEL, (3, 3, 8, 8), cache=tmp_path)
        assert read == [b"", kept] and kept
        path.write_bytes(b"damaged" * 100)
        to_trt(MODEL, (4, 3, 8, 8), cache=tmp_path)
        assert not path.read_bytes().startswith(b"damaged")


def test_a_compatibility_setting_reaches_the_config_or_is_refused():
    """Only standard TensorRT's own builder can build with them."""
    with machine("h100"):
        builder = Builder(parse_options({"builder": {"version_compatible": True}}))
        assert builder.config.get_flag(builder.backend.trt.BuilderFlag.VERSION_COMPATIBLE)
        with pytest.raises(InputError, match="ignores hardware_compatibility"):
            to_trt(MODEL, SHAPE, builder={"hardware_compatibility": "ampere_plus"})


def test_a_compatible_engine_loads_on_later_gpus_and_versions(tmp_path):
    with machine("h100", standard="10.16.1.11"):
        program = to_trt(MODEL, SHAPE)._loaded.program
    engine = dataclasses.replace(program.engines[0], targets=(gpu.AMPERE_PLUS,), version_compatible=True)
    store.save(program.with_steps(lambda _: engine), saved := tmp_path / "saved")
    assert "version-compatible=true" in str(export_triton(saved, tmp_path / "repository"))
    x = torch.randn(SHAPE)
    with machine("rtx4090", standard="11.4.0.106") as fake:
        m = converter.load(saved)
        torch.testing.assert_close(m(x), MODEL(x))
        assert fake.contexts[0]._engine._runtime.engine_host_code_allowed
    with machine("h100", standard="10.3.0"), pytest.raises(DeviceError, match=r"10\.3\.0 is installed"):
        converter.load(saved)
    for kind in ("t4", "orin"):
        with machine(kind, standard="11.4.0.106"), pytest.raises(DeviceError, match=r"built for sm80\+"):
            converter.load(saved)(x)


@pytest.mark.gpu
def test_standard_tensorrt_builds_a_compatible_engine(tmp_path):
    pytest.importorskip("tensorrt", reason="needs standard TensorRT")
    m = to_trt(MODEL, SHAPE, builder={"version_compatible": True}, cache=tmp_path)
    assert m.report.verification.ran_on == "engine" and list(tmp_path.glob("*.timings"))
    if gpu.why_not("tensorrt", [gpu.AMPERE_PLUS], gpu.current()) is None:
        m = to_trt(MODEL, SHAPE, builder={"hardware_compatibility": "ampere_plus"})
        assert m.engines[0].targets == (gpu.AMPERE_PLUS,) and m.report.verification.ran_on == "engine"
