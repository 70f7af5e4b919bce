"""Each recipe of the manual runs as it is written, and gives PyTorch's result."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import converter
from tests.api.test_pipelines import TEXT, small_stable_diffusion
from tests.cases import detectors
from tests.support import assert_near
from tests.test_docs import BLOCK, RECIPES

SMALL_AND_PRETRAINED = pytest.mark.parametrize(
    "pretrained", [pytest.param(False, id="small"), pytest.param(True, id="real", marks=pytest.mark.slow)]
)
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "dog", "on", "mat", "the", "of", "is", "."]


@pytest.fixture
def run(device, tmp_path, monkeypatch):
    """Runs the recipe under a heading beside a photo of a cat, and gives its variables."""
    import PIL.Image
    import skimage.data

    def run(heading):
        code = BLOCK.search(RECIPES.read_text().split(f"## {heading}\n")[1])[2]
        exec(compile(code.replace('"cuda"', f'"{device}"'), RECIPES.name, "exec"), names)
        return names

    monkeypatch.chdir(tmp_path)
    PIL.Image.fromarray(skimage.data.chelsea()).save("photo.jpg")
    torch.manual_seed(0)
    names = {"__name__": "example"}
    yield run
    if "m" in names:
        names["m"].close()


@pytest.fixture
def downloads(monkeypatch):
    """Makes the function of this name give a model that is at hand."""
    return lambda name, model: monkeypatch.setattr(name, lambda *args, **kwargs: model)


def _tokenizer():
    tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)})
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    return tokenizer


@SMALL_AND_PRETRAINED
def test_a_classifier(pretrained, run, downloads):
    if not pretrained:
        layers = nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)
        downloads("timm.create_model", nn.Sequential(*layers))
    names = run("A classifier")
    assert_near(names["scores"].cpu(), names["model"](names["x"]), 0.01)


@pytest.mark.slow
def test_a_detector(run, downloads):
    downloads("torchvision.models.detection.fasterrcnn_resnet50_fpn", detectors.tiny("faster_rcnn"))
    names = run("A detector")
    assert_near(names["found"]["scores"].cpu(), names["model"]([names["image"]])[0]["scores"], 0.01)
    assert len(names["found"]["boxes"]) > 0 and len(names["m"].engines) == 1


@SMALL_AND_PRETRAINED
def test_an_embedding_model_in_triton(pretrained, run, downloads, tmp_path):
    if not pretrained:
        downloads(
            "transformers.AutoModel.from_pretrained", transformers.BertModel(transformers.BertConfig(**TEXT))
        )
        downloads("transformers.AutoTokenizer.from_pretrained", _tokenizer())
    names = run("An embedding model in Triton")
    assert "dynamic_batching" in (tmp_path / "models" / "embedder" / "config.pbtxt").read_text()
    text = {key: names["text"][key] for key in names["inputs"]}
    with converter.runtime.load("embedder") as model:
        got = model.run({key: x.numpy() for key, x in text.items()})["embedding"]
    assert_near(torch.from_numpy(got).cpu(), names["Embedder"]().eval()(**text)["embedding"], 0.01)


@SMALL_AND_PRETRAINED
def test_a_language_model(pretrained, run, downloads):
    if not pretrained:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, initializer_range=0.5))
        downloads("transformers.AutoModelForCausalLM.from_pretrained", model.eval())
        downloads("transformers.AutoTokenizer.from_pretrained", _tokenizer())
    names = run("A language model")
    want = names["model"].float().generate(**names["prompt"].to("cpu"), max_new_tokens=8)
    assert names["answer"] == names["tokenizer"].decode(want[0])


@pytest.mark.slow
def test_a_diffusion_pipeline(run, downloads, device):
    downloads("diffusers.DiffusionPipeline.from_pretrained", small_stable_diffusion())
    pipe, pictures = run("A diffusion pipeline")["pipe"], []
    for each in (pipe, small_stable_diffusion().to(device)):
        seeded = torch.Generator().manual_seed(0)
        pictures.append(each("a cat", num_inference_steps=2, generator=seeded, output_type="np").images)
    np.testing.assert_allclose(*pictures, atol=0.01)
    pipe.unet.close()
    pipe.vae.decode.close()


def test_a_huge_image_on_a_small_gpu(run):
    names = run("A huge image on a small GPU")
    assert names["m"].report.gpu_bytes <= 32 * 2**20 < names["m"].report.gpu.host
    assert_near(names["larger"].cpu(), names["model"](names["x"]), 0.01)
