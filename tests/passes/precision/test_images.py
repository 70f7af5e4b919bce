"""Calibration from a folder of images."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn

from converter import ConversionWarning, Input, InputError, images, to_trt
from converter.capture.inputs.parse import read_inputs
from converter.passes.precision import calibration
from tests.cases.case import Fn
from tests.passes.precision.models import SHAPE, Net


def photo(seed=0, size=(96, 64)):
    coarse = np.random.default_rng(seed).integers(256, size=(4, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def read(data, shape, model=None):
    model = model or nn.Identity()
    batches = calibration.samples(data, read_inputs(model, shape), model)
    return torch.cat([next(iter(batch.values())) for batch in batches])


@pytest.fixture
def one(tmp_path):
    photo().save(tmp_path / "a.png")
    return tmp_path


def test_a_folder_as_people_have_it(tmp_path):
    for seed, name in enumerate(["a.JPG", "cats/b.jpeg", "cats/more/c.Png", "dogs/d.webp", ".cache/e.jpg"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        photo(seed).save(tmp_path / name)
    for name in ("labels.txt", "Thumbs.db", "._a.JPG", "cats/cut.jpg"):
        (tmp_path / name).write_bytes((tmp_path / "a.JPG").read_bytes()[:700])
    (tmp_path / "dogs/again").symlink_to(tmp_path)
    data = images(tmp_path, mean=0.5, std=(0.25, 0.25, 0.5))
    with pytest.warns(ConversionWarning, match="1 damaged calibration image, such as .*cut.jpg"):
        assert len(read(data, (1, 3, 8, 8)).unique(dim=0)) == 4
        m = to_trt(Net(), SHAPE, precision="int8", calibration=data)
    assert m.report.quantized and m.report.verification.distance < 0.05
    assert len(images(tmp_path, count=2).files) == 2


def test_a_bare_folder_is_scaled_with_a_warning(one):
    with pytest.warns(ConversionWarning, match="not normalized"):
        got = read(str(one), Input(min=(1, 3, 8, 8), opt=(1, 3, 64, 96), max=(1, 3, 99, 99)))
    torch.testing.assert_close(got[0].permute(1, 2, 0), torch.tensor(np.array(photo())) / 255)


@pytest.mark.parametrize("shape", [(1, 64, 96, 3), (64, 96, 3), (3, 64, 96), (2, 3, 64, 96)])
def test_the_layout_and_dtype_are_the_inputs(one, shape):
    want = torch.tensor(np.array(photo()))
    want = want if shape[-1] == 3 else want.permute(2, 0, 1)
    assert read(one, Input(shape, dtype="uint8")).equal(want.expand(shape))


@pytest.mark.parametrize("form", ["rotated", "16 bits", "palette", "alpha", "CMYK"])
def test_each_form_of_file_gives_the_same_pixels(tmp_path, form):
    grey = photo().convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6
    made, options = {
        "rotated": (grey.rotate(90, expand=True), {"exif": exif}),
        "16 bits": (Image.fromarray(np.array(grey).astype(np.uint16) * 257), {}),
        "palette": (grey.convert("P"), {}),
        "alpha": (grey.convert("RGBA"), {}),
        "CMYK": (grey.convert("CMYK"), {}),
    }[form]
    made.save(tmp_path / ("a.tif" if form == "CMYK" else "a.png"), **options)
    for channels in (1, 3):
        got = read(tmp_path, Input((1, channels, 64, 96), dtype="uint8"))
        assert got.equal(torch.tensor(np.array(grey)).expand_as(got))


def test_a_timm_model_has_its_own_preprocessing(one):
    model = timm.create_model("test_vit")
    want = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(photo())
    assert (read(one, (1, *want.shape), model)[0] - want).abs().mean() < 0.02


@pytest.mark.parametrize("processor", ["ViTImageProcessor", "CLIPImageProcessor", "ConvNextImageProcessor"])
def test_a_transformers_model_has_its_own_preprocessing(one, processor):
    prepare = getattr(transformers, processor)(
        **{"size": {"shortest_edge": 224}} if "Conv" in processor else {}
    )
    prepare.save_pretrained(one)
    model = nn.Identity()
    model.name_or_path = str(one)
    want = prepare(photo(), return_tensors="pt").pixel_values
    assert (read(images(one), tuple(want.shape), model) - want).abs().mean() < 0.02


def test_other_inputs_keep_their_examples(one):
    model = Fn(lambda ids, x: x)
    inputs = read_inputs(model, [torch.arange(5)[None], (2, 3, 8, 8)])
    (batch,) = calibration.samples(images(one, std=1), inputs, model)
    assert batch["args_0"].tolist() == [[0, 1, 2, 3, 4]] and batch["args_1"].shape == (2, 3, 8, 8)


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"mean": [123.7, 116.3, 103.5]}, SHAPE, "Divide it by 255"),
        ({"std": 0}, SHAPE, "positive"),
        ({"mean": "imagenet"}, SHAPE, "must be a number"),
        ({"mean": (0.5, 0.5)}, SHAPE, "has 3 channels"),
        ({"mean": 0.5}, Input(SHAPE, dtype="uint8"), "do not apply"),
        ({}, (2, 16), "needs one input with"),
        ({"count": 0}, SHAPE, "count="),
    ],
)
def test_mistakes(one, options, shape, message):
    with pytest.raises(InputError, match=message):
        read(images(one, **options), shape)


def test_folders_without_images(tmp_path):
    for folder, message in (tmp_path / "absent", "no folder"), (tmp_path, "no images in"):
        with pytest.raises(InputError, match=message):
            images(folder)
    (tmp_path / "a.jpg").touch()
    with pytest.raises(InputError, match="None of the calibration images can be read"):
        read(images(tmp_path, std=1), SHAPE)


def test_a_transform_of_the_users_does_all_the_preparation(tmp_path):
    Image.new("RGB", (20, 10), (255, 0, 0)).save(tmp_path / "wide.png")
    seen = []

    def letterbox(image):
        seen.append(image.size)
        return torch.full((3, 8, 8), 1e5)

    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(4, 4, 3)).eval()
    m = to_trt(model, (1, 3, 8, 8), precision="fp16", calibration=images(tmp_path, transform=letterbox))
    assert set(seen) == {(20, 10)}
    assert any("values reach" in kept.reason for kept in m.report.kept)
