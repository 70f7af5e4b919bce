"""What lets a large language model fit: calibrated and pre-quantized weights, and a budget for the GPU."""

import pytest
import torch
import transformers

from converter import BudgetError, Generation, InputError, to_trt
from converter.core import spill

from .test_generation import IDS, same, tiny

WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 1}
WIDE |= {"initializer_range": 0.05}


@pytest.mark.slow
def test_int4_is_calibrated_on_what_the_model_writes_or_on_the_users_texts():
    model, ids = tiny("Llama", **WIDE), torch.randint(48, (1, 12))
    plain = tiny("Llama", **WIDE)
    for layer in (layer for layer in plain.modules() if isinstance(layer, torch.nn.Linear)):
        step = (blocks := layer.weight.data.view(-1, 64)).abs().amax(1, keepdim=True) / 7
        blocks.div_(step).round_().mul_(step)
    want = model(ids).logits
    for texts in None, [{"input_ids": row.tolist()} for row in torch.randint(48, (20, 16))]:
        m = to_trt(model, Generation(1, 16), weight_only="int4", calibration=texts, verify=texts is None)
        assert (m.simulate(ids).logits - want).norm() < 0.75 * (plain(ids).logits - want).norm()
    with pytest.raises(InputError, match="what a tokenizer makes"):
        to_trt(model, Generation(1, 16), weight_only="int4", calibration=["some text"])


def checkpoint(folder, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q

    model = tiny("Llama", **WIDE)
    q.apply_quantization_config(
        model, q.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    )
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        blocks = layer.weight.data.view(*layer.weight_scale.shape, -1)
        scale, zero = q.utils.calculate_qparams(
            blocks.amin(-1), blocks.amax(-1), layer.quantization_scheme.weights
        )
        layer.weight_scale.data, layer.weight_zero_point.data = scale, zero
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    "preset",
    [
        "W4A16",
        *(pytest.param(p, marks=pytest.mark.slow) for p in ("W4A16_ASYM", "W8A16", "W8A8", "FP8_DYNAMIC")),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_of_compressed_tensors_keeps_its_codes(preset, tmp_path):
    model = checkpoint(tmp_path, preset)
    before, floats = list(model.state_dict()), 4 * sum(p.numel() for p in tiny("Llama", **WIDE).parameters())
    for _ in "packed", "expanded by its first call":
        m = to_trt(model, Generation(2, 16), target="sm89")
        assert m.report.weight_bytes < 0.45 * floats and (_ != "packed" or list(model.state_dict()) == before)
        got, want = m.simulate(IDS[:1]).logits, model(IDS[:1]).logits
        assert (got - want).norm() < (1e-4 if "A16" in preset else 2e-2) * want.norm()


@pytest.mark.slow
def test_gpu_budget_covers_the_weights_and_the_cache():
    model, cache = tiny("Llama", **WIDE), 2 * 2 * 2 * 64 * 32 * 2
    options = {"precision": "fp16", "verify": False}
    m = to_trt(model, Generation(2, 64), gpu_budget="64MiB", **options)
    assert cache < m.report.gpu.tensors < 2 * cache and m.report.gpu.weights == m.report.weight_bytes
    with pytest.raises(InputError, match="room for max_batch=2"):
        m.simulated().generate(IDS[:1], num_beams=3, max_new_tokens=1)
    with pytest.raises(BudgetError, match="The cache"):
        to_trt(model, Generation(2, 64), gpu_budget=cache, **options)


@pytest.mark.slow
def test_a_large_half_model_is_verified_without_a_copy_in_fp32(monkeypatch):
    monkeypatch.setattr(spill, "LARGE_BYTES", 1)
    monkeypatch.setattr("converter.verification.reference.private_copy", _refusing_floats)
    model = tiny("GPT2").bfloat16()
    m = to_trt(model, Generation(2, 16))
    assert m.report.verification.error > 0 and next(model.parameters()).dtype is torch.bfloat16
    same(m.simulated(), model, {"input_ids": IDS[:1]}, 5e-2, max_new_tokens=1, min_new_tokens=1)


def _refusing_floats(model):
    """Takes none of the options by which the reference makes a whole copy."""
    from converter.capture import private_copy

    return private_copy(model)
