"""Measures the figures in docs/precision.md on pretrained models. It downloads them, and needs no GPU.

python -m benchmarks.precision [t5] [resnet50] [pytorch] [tuned] [vit] [text]
"""

from __future__ import annotations

import argparse
import copy
import random
import re
import time
import warnings

import torch

from converter import Input, to_trt

#: scikit-image's photographs. No crop of those that are judged is used for calibration.
CALIBRATION_PHOTOS = ("astronaut", "coffee", "stereo_motorcycle", "coins", "grass")
TEST_PHOTOS = ("chelsea", "rocket", "camera", "hubble_deep_field", "immunohistochemistry", "brick")
#: Its logits lie around -9, which makes their distance small for the error that they have.
RESNET_LIMIT = 0.0042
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


def crops(names, count, seed, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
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
            v2.Normalize(mean, std),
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


def in_int8(model, shape, calibration, test, max_error=None):
    """Tuned if there is a limit. `test` has the keyword arguments of each call."""
    started = time.process_time()
    options = {"max_error": max_error, "tune": max_error is not None}
    m = to_trt(model, shape, precision="int8", calibration=calibration, **options)
    seconds = time.process_time() - started
    print(m.report, flush=True)
    return {
        "top class agrees with fp32": agreement(m.simulate, model, test),
        "weight bytes over fp32's": m.report.weight_bytes / sum(p.nbytes for p in model.parameters()),
        "share of matrix FLOPs in int8": m.report.matrix_flops.get("int8", 0),
        "pinned modules": len(m.report.pins),
        "CPU seconds": seconds,
    }


def agreement(run, model, test):
    def classes(run):
        with torch.no_grad():
            results = [run(**batch) for batch in test]
        return torch.cat([getattr(result, "logits", result) for result in results]).argmax(1)

    return float((classes(run) == classes(model)).float().mean())


def on_photos(model, name, max_error, count=300, **normalization):
    """Calibrated on 64 crops, and judged on crops of other photographs."""
    calibration = crops(CALIBRATION_PHOTOS, 64, 0, **normalization).split(4)
    test = [{name: batch} for batch in crops(TEST_PHOTOS, count, 1, **normalization).split(4)]
    return in_int8(model, {name: calibration[0].shape}, calibration, test, max_error)


def resnet50(max_error=None):
    import timm

    return on_photos(timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), "x", max_error)


def resnet50_by_pytorch():
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    theirs = quantized_by_pytorch(model, crops(CALIBRATION_PHOTOS, 64, 0).split(4))
    test = [{"x": batch} for batch in crops(TEST_PHOTOS, 300, 1).split(4)]
    return {"top class agrees with fp32": agreement(theirs, model, test)}


def vit():
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    return on_photos(model, "pixel_values", 0.05, count=100, mean=[0.5] * 3, std=[0.5] * 3)


def text():
    """A sentiment classifier on sentences of Python's own reference: 128 calibrate, and the others judge."""
    import pydoc_data.topics

    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,140}\.", prose)))
    random.Random(0).shuffle(sentences)
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    batches = [
        dict(tokenizer(sentences[i : i + 8], **options)) for i in range(0, min(len(sentences), 528), 8)
    ]
    shapes = {"min": (1, 2), "max": (8, 64), "axes": {0: "batch", 1: "tokens"}}
    shape = {name: Input(example=x, **shapes) for name, x in batches[0].items()}
    found = in_int8(model, shape, batches[:16], batches[16:], 0.03)
    return found | {"sentences judged": sum(len(batch["input_ids"]) for batch in batches[16:])}


if __name__ == "__main__":
    known = {"t5": t5, "resnet50": resnet50, "pytorch": resnet50_by_pytorch}
    known |= {"tuned": lambda: resnet50(RESNET_LIMIT), "vit": vit, "text": text}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(known)} (default: all)")
    for model in parser.parse_args().models or known:
        for figure, value in known[model]().items():
            print(f"{model}: {figure}: {value if isinstance(value, bool) else format(value, '.3g')}")
