"""Small versions of well-known models that need Fourier transforms or float64."""

import pytest
import torch

from converter import Input, to_trt
from tests.cases.case import Net
from tests.serving.in_process import assert_served

pytestmark = pytest.mark.slow


def whisper():
    transformers = pytest.importorskip("transformers")
    config = transformers.WhisperConfig(
        d_model=32, encoder_layers=2, encoder_attention_heads=2, encoder_ffn_dim=64, max_source_positions=50
    )

    def hear(m, wave):
        power = torch.stft(wave, 400, 160, window=m.window, return_complex=True)[..., :-1].abs() ** 2
        level = (m.bank @ power).clamp(min=1e-10).log10()
        return m.encoder((torch.maximum(level, level.amax((1, 2), keepdim=True) - 8) + 4) / 4)[0]

    encoder = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    bank = torch.from_numpy(transformers.WhisperFeatureExtractor().mel_filters.T).float()
    model = Net(hear, window=torch.hann_window(400), bank=bank, encoder=encoder)
    return model, Input(min=(1, 16000), max=(3, 16000))


def flux():
    model = pytest.importorskip("diffusers").FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=12,
        pooled_projection_dim=10,
        axes_dims_rope=(4, 6, 6),
    )
    patches = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0) * 16, torch.arange(4.0) * 16)
    return model, {
        "hidden_states": Input(min=(1, 4, 8), opt=(1, 16, 8), max=(1, 64, 8), axes={1: "patches"}),
        "encoder_hidden_states": (1, 7, 12),
        "pooled_projections": (1, 10),
        "timestep": torch.tensor([0.4]),
        "img_ids": Input(min=(4, 3), max=(64, 3), example=patches, axes={0: "patches"}),
        "txt_ids": torch.zeros(7, 3),
    }


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("make", [whisper, flux])
def test_it_converts_whole_and_is_saved_and_served(make, precision, tmp_path, fake_gpu):
    torch.manual_seed(0)
    model, shapes = make()
    m = to_trt(model.eval(), shapes, precision=precision)
    assert len(m.engines) == 1 and not m.report.fallbacks and not m.report.verification.unchecked
    assert_served(m, tmp_path, fake_gpu, model, shapes)
