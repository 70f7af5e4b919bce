"""Measures the figures in docs/precision.md on pretrained models. It downloads them, and needs no GPU.

python benchmarks/precision.py [t5] [resnet50] [pinned]
"""

from __future__ import annotations

import argparse
import copy
import warnings

import torch

from converter import Input, to_trt

#: scikit-image's photographs. No crop of those that are judged is used for calibration.
CALIBRATION_PHOTOS = ("astronaut", "coffee", "stereo_motorcycle", "coins", "grass")
TEST_PHOTOS = ("chelsea", "rocket", "camera", "hubble_deep_field", "immunohistochemistry", "brick")
TEXTS = (
    "translate English to German: The house is wonderful.",
    "summarize: The committee met on Tuesday to discuss the budget, and after four hours of debate it "
    "agreed to repair the old bridge before winter, although nobody knew where the money would come from.",
    "cola sentence: The course is jumping well.",
)


def t5():
    """T5-small's encoder in fp16, converted with one sentence and then run on all, padded to one length."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small").eval()
    shapes = {"min": (1, 2), "max": (4, 128), "axes": {0: "batch", 1: "tokens"}}
    example, batch = (tokenizer(list(t), padding=True, return_tensors="pt") for t in (TEXTS[:1], TEXTS))
    m = to_trt(model, {name: Input(example=x, **shapes) for name, x in example.items()}, precision="fp16")
    print(m.report)
    with torch.no_grad():
        want, got = model(**batch).last_hidden_state, m.simulate(**batch).last_hidden_state
    return {
        "finite": bool(got.isfinite().all()),
        "relative error": float((got - want).norm() / want.norm()),
        "share of matrix FLOPs in fp16": m.report.matrix_flops["fp16"],
    }


def crops(names, count, seed):
    """Crops of 30% to 100% of a photograph, prepared as for ImageNet."""
    import skimage.data
    from torchvision.transforms import v2

    def photo(name):
        image = getattr(skimage.data, name)()
        image = torch.tensor(image[0] if isinstance(image, tuple) else image)
        return image.permute(2, 0, 1) if image.ndim == 3 else image.expand(3, -1, -1)

    prepare = v2.Compose(
        [
            v2.RandomResizedCrop(224, scale=(0.3, 1)),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    photos = [photo(name) for name in names]
    torch.manual_seed(seed)
    return torch.stack([prepare(photos[i % len(photos)]) for i in range(count)])


def quantized_by_pytorch(model, batches):
    """PyTorch's default post-training quantization: unsigned activations, weights by channel."""
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        prepared = quantize_fx.prepare_fx(copy.deepcopy(model), get_default_qconfig_mapping(), batches[:1])
        for batch in batches:
            prepared(batch)
        return quantize_fx.convert_fx(prepared)


def resnet50(pins=None):
    """ResNet-50 in int8, calibrated on 64 crops and judged on 300 crops of other photographs."""
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    calibration, test = crops(CALIBRATION_PHOTOS, 64, 0).split(4), crops(TEST_PHOTOS, 300, 1).split(4)
    full = to_trt(model, test[0].shape, verify=False)
    m = to_trt(model, test[0].shape, precision="int8", calibration=calibration, module_precision=pins)
    print(m.report)

    def classes(run):
        with torch.no_grad():
            return torch.cat([run(batch) for batch in test]).argmax(1)

    want = classes(model)
    found = {
        "weight bytes, int8 over fp32": m.report.weight_bytes / full.report.weight_bytes,
        "top class agrees with fp32": float((classes(m.simulate) == want).float().mean()),
    }
    if pins is None:
        theirs = classes(quantized_by_pytorch(model, calibration))
        found["the same for PyTorch's quantization"] = float((theirs == want).float().mean())
    return found


if __name__ == "__main__":
    known = {"t5": t5, "resnet50": resnet50, "pinned": lambda: resnet50({"conv1": "fp16", "layer1": "fp16"})}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(known)} (default: all)")
    for model in parser.parse_args().models or known:
        for figure, value in known[model]().items():
            print(f"{model}: {figure}: {value if isinstance(value, bool) else format(value, '.3g')}")
