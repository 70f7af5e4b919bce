"""Scripted and traced modules convert as the Python that they were made from does."""

import io
from typing import NamedTuple

import pytest
import torch
import torchvision
from torch import nn

from converter import ConversionError, Input, InputError, VerificationError, check, to_trt, verify
from converter.capture.model.torchscript import operators
from tests.support import assert_matches

pytestmark = [
    pytest.mark.filterwarnings(f"ignore::{kind}") for kind in ("FutureWarning", "DeprecationWarning")
]

IMAGES = Input(min=(1, 4, 6, 6), opt=(2, 4, 8, 8), max=(3, 4, 12, 12))
TOKENS = Input(min=(1, 2, 8), opt=(2, 5, 8), max=(3, 9, 8))


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Sizes(nn.Module):
    def forward(self, x):
        n, c, h, w = x.shape
        y = x.view(n, 2, c // 2, h * w).transpose(1, 2).reshape(n, -1, h, w)
        y = nn.functional.pad(y, (0, 1))[:, :, : h - 1] * 0.5 + torch.arange(w + 1).to(x.dtype)
        return nn.functional.interpolate(y, size=(h * 2, w), mode="bilinear").flatten(2) / 3


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.gains = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(2)), [0.5, 2.0]

    def forward(self, x, shift: float = 1.5, mask: torch.Tensor | None = None):
        if x.dim() != 4:
            raise ValueError(f"{x.dim()} axes")
        found = [layer(x) for layer in self.layers]
        for i in range(1, x.size(1), 2):
            found.append(x[:, i : i + 1] * self.gains[i // 2] + shift)
        if mask is not None:
            found[0] = found[0] * mask
        return {"all": torch.cat(found, 1), "ones": torch.ones(x.shape[0], dtype=torch.int32)}


class Named(nn.Module):
    def forward(self, x) -> Pair:
        return Pair(x.min(1)[0], x.max(1)[0])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 4, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)[0]


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        y, shares = self.attention(x, x, x, key_padding_mask=(x[..., 0] > 1) & (x[..., 0] > x[:, :1, 0]))
        assert shares is not None
        return y, shares


def convolutions():
    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_()
    layers = (nn.Conv2d(4, 4, 3), norm, nn.ReLU(True), nn.MaxPool2d(2), nn.ConvTranspose2d(4, 2, 2, 2))
    return nn.Sequential(*layers, nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 3))


MODELS = {
    "convolutions": (convolutions, IMAGES),
    "sizes": (Sizes, IMAGES),
    "containers": (Containers, IMAGES),
    "named": (Named, IMAGES),
    "recurrent": (Recurrent, TOKENS),
    "attention": (Attends, TOKENS),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), TOKENS),
}


def archived(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def compiled(model, how, example):
    if how == "traced":
        with torch.no_grad():
            return torch.jit.trace(model, example, strict=False, check_trace=False)
    return torch.jit.freeze(torch.jit.script(model)) if how == "frozen" else torch.jit.script(model)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("how", ["scripted", "traced", pytest.param("frozen", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
def test_an_archive_converts_with_dynamic_sizes(name, how):
    torch.manual_seed(0)
    make, shape = MODELS[name]
    model = make().eval()
    m = to_trt(archived(compiled(model, how, torch.randn(shape.opt))), shape)
    assert_matches(m, model, torch.randn(shape.max))


def test_a_scripted_submodule_and_function_keep_sizes_dynamic():
    @torch.jit.script
    def halves(x, gain: float = 2.0):
        return x.view(x.size(0), 2, -1) * gain

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.inner = nn.Conv2d(4, 4, 1), torch.jit.script(nn.Sequential(Containers()))
            self.named = torch.jit.script(Named())

        def forward(self, x):
            return halves(self.inner(self.first(x))["all"]), self.named(x).high

    model = Outer().eval()
    m = to_trt(model, IMAGES, module_precision={"inner.0.layers.1": "fp16"})
    assert {kept.module for kept in m.report.kept} == {"inner.0.layers.1"}
    assert_matches(m, model, torch.randn(3, 4, 7, 9), tolerance=2e-3)
    assert isinstance(model.inner, torch.jit.ScriptModule)


def test_arguments_keep_their_names_and_defaults():
    script, x, mask = torch.jit.script(Containers().eval()), torch.randn(2, 4, 3, 3), torch.rand(1, 3)
    m = to_trt(script, {"x": x, "mask": mask})
    assert m.report.model == "Containers" and verify(m, script, {"x": x, "mask": mask}).error < 1e-5
    torch.testing.assert_close(m.simulate(x, mask=mask), script(x, mask=mask))


def test_the_reference_is_torchscripts_own_run(monkeypatch):
    monkeypatch.setitem(operators._PLAIN, "floordiv", lambda a, b: 0)
    with pytest.raises(VerificationError):
        to_trt(torch.jit.script(Containers().eval()), (1, 4, 2, 2))


def test_training_mode_is_left_as_it_is():
    script = torch.jit.script(convolutions())
    with pytest.warns(UserWarning, match="training mode"):
        m = to_trt(script, (2, 4, 8, 8))
    assert script.training and script.state_dict()["1.num_batches_tracked"] == 0
    assert_matches(m, script.eval(), torch.randn(2, 4, 8, 8))


def test_errors_cite_the_source_and_the_module():
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.igamma(x, x)

    (found,) = check(torch.jit.script(nn.Sequential(nn.ReLU(), Spectrum()).eval()), (3, 3)).unsupported
    assert (found.module, found.code) == ("1", "return torch.igamma(x, x)")
    with pytest.raises(InputError, match="fails in PyTorch itself"):
        to_trt(torch.jit.script(Containers().eval()), (4, 2, 2))


def test_a_counter_is_never_frozen():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    script = torch.jit.script(Counts().eval())
    with pytest.raises(ConversionError, match="calls"):
        to_trt(script, (2,))
    assert script.calls == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("how", ["scripted", "traced"])
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5", "vit", "swin"])
def test_torchvisions_models(name, how):
    small = {
        "vit": lambda: torchvision.models.VisionTransformer(64, 16, 2, 2, 16, 32, num_classes=5),
        "swin": lambda: torchvision.models.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [4, 4]),
    }
    model = small.get(name, lambda: torchvision.models.get_model(name))().eval()
    script = archived(compiled(model, how, torch.randn(2, 3, 64, 64)))
    m = to_trt(script, Input(min=(1, 3, 64, 64), max=(3, 3, 64, 64)))
    assert_matches(m, model, torch.randn(3, 3, 64, 64))
