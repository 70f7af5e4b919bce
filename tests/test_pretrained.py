"""Real weights on real inputs. They are downloaded from Hugging Face by name."""

import re

import pytest
import torch

from converter import Input, load, to_trt
from converter.api import profiling
from converter.cli import main
from tests.support import assert_matches

pytestmark = pytest.mark.slow

SENTENCES = ["Paris is the capital of France, and it lies on the Seine.", "The cat sat on the mat."]


@pytest.fixture(scope="module")
def cat():
    import PIL.Image
    import skimage.data

    return PIL.Image.fromarray(skimage.data.chelsea())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_resnet18_gives_the_same_top_five(cat, precision):
    import timm

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(cat)[None]
    found = to_trt(model, x, precision=precision).simulate(x).topk(5).indices[0].tolist()
    assert found == model(x).topk(5).indices[0].tolist()
    assert found[0] in range(281, 286)  # ImageNet's house cats


@pytest.fixture(autouse=True)
def _one_timed_call(monkeypatch):
    """The fake GPU computes with the simulator."""
    monkeypatch.setattr(profiling, "_WARMUP", 0)
    monkeypatch.setattr(profiling, "_RUNS", 1)


def saved_and_run(kind, name, photograph, device, folder):
    """The results in fp16 from a saved engine on the device, PyTorch's, and the model's labels."""
    import transformers

    model = getattr(transformers, kind).from_pretrained(name).eval()
    given = dict(transformers.AutoImageProcessor.from_pretrained(name)(photograph, return_tensors="pt"))
    converted = to_trt(model, given, precision="fp16")
    assert converted.report.verification.ran_on == "engine"
    converted.save(folder)
    with torch.no_grad():
        got = load(folder)(**{key: x.to(device) for key, x in given.items()})
        return {key: x.cpu() for key, x in got.items()}, model(**given), model.config.id2label


def test_resnet50_names_a_photograph_in_fp16(cat, device, tmp_path, capsys):
    got, want, labels = saved_and_run(
        "AutoModelForImageClassification", "microsoft/resnet-50", cat, device, tmp_path
    )
    best = got["logits"][0].topk(5).indices.tolist()
    assert best == want.logits[0].topk(5).indices.tolist() and "cat" in labels[best[0]]
    assert main(["profile", str(tmp_path)]) == 0
    assert re.search(r"resnet.encoder.stages.3.* ms .* modeling_resnet.py:\d+", capsys.readouterr().out)


def test_detr_finds_the_same_boxes_in_fp16(cat, device, tmp_path, capsys):
    got, want, labels = saved_and_run(
        "AutoModelForObjectDetection", "facebook/detr-resnet-50", cat, device, tmp_path
    )
    ours, theirs = (found["logits"][0].softmax(-1)[:, :-1].max(-1) for found in (got, want))
    sure = theirs.values > 0.9
    assert torch.equal(ours.values > 0.9, sure) and torch.equal(ours.indices[sure], theirs.indices[sure])
    assert [labels[index] for index in ours.indices[sure].tolist()] == ["cat"]
    torch.testing.assert_close(got["pred_boxes"][0, sure], want.pred_boxes[0, sure], rtol=0, atol=2e-3)
    assert main(["profile", str(tmp_path)]) == 0
    assert re.search(r"model.encoder.layers.0.* ms .* modeling_detr.py:\d+", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("AutoModel", "google-bert/bert-base-uncased", {}),
        ("AutoModelForCausalLM", "distilbert/distilgpt2", {"use_cache": False}),
        ("AutoModelForCausalLM", "distilbert/distilgpt2", {}),
    ],
)
def test_text(kind, name, options):
    import transformers

    model = getattr(transformers, kind).from_pretrained(name, **options).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    axes = {0: "batch", 1: "length"}
    m = to_trt(model, {k: Input(min=(1, 1), max=(2, 24), example=x, axes=axes) for k, x in batch.items()})
    assert not m.report.fallbacks
    with torch.no_grad():
        got, want = m.simulate(**batch), model(**batch)
    assert list(got) == list(want)
    torch.testing.assert_close(got[0], want[0], rtol=0, atol=1e-4 * float(want[0].abs().max()))
    if "past_key_values" in want:
        for ours, theirs in zip(got.past_key_values.layers, want.past_key_values.layers, strict=True):
            torch.testing.assert_close(
                (ours.keys, ours.values), (theirs.keys, theirs.values), rtol=0, atol=1e-3
            )


def test_vit(cat):
    import transformers

    name = "google/vit-base-patch16-224"
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    x = transformers.AutoImageProcessor.from_pretrained(name)(cat, return_tensors="pt").pixel_values
    assert_matches(to_trt(model, x), model, x)


def test_whisper_encoder():
    import transformers

    name = "openai/whisper-tiny"
    model = transformers.WhisperModel.from_pretrained(name).encoder.eval()
    time = torch.arange(48_000) / 16_000
    sound = (2 * torch.pi * (200 + 300 * time) * time).sin() * (torch.pi * 3 * time).sin().abs()
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    x = extract(sound.numpy(), sampling_rate=16_000, return_tensors="pt").input_features
    assert_matches(to_trt(model, x), model, x, tolerance=1e-3)
