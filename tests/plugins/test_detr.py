"""A pretrained detector finds the same objects in a photograph."""

import pytest
import torch

from converter import to_trt


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_detr_finds_the_same_objects(precision):
    from skimage import data
    from transformers import AutoImageProcessor, DetrForObjectDetection

    name = "facebook/detr-resnet-50"
    model = DetrForObjectDetection.from_pretrained(name).eval()
    processor = AutoImageProcessor.from_pretrained(name, size={"shortest_edge": 320, "longest_edge": 480})
    photograph = data.coffee()
    inputs = dict(processor(images=photograph, return_tensors="pt"))
    m = to_trt(model, inputs, precision=precision)
    assert len(m.engines) == 1

    with torch.no_grad():
        want, got = (
            processor.post_process_object_detection(run(**inputs), 0.9, [photograph.shape[:2]])[0]
            for run in (model, m.simulate)
        )
    assert {"cup", "spoon"} <= {model.config.id2label[label] for label in want["labels"].tolist()}
    assert got["labels"].tolist() == want["labels"].tolist()
    pixels, score = (0.01, 1e-4) if precision == "fp32" else (2, 1e-2)
    torch.testing.assert_close(got["boxes"], want["boxes"], rtol=0, atol=pixels)
    torch.testing.assert_close(got["scores"], want["scores"], rtol=0, atol=score)
