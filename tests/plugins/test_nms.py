"""Unchanged torchvision code that ends in NMS is one engine, and gives exactly what PyTorch does."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torchvision.ops import batched_nms, nms, roi_align

import converter
from converter import ConversionError, Input, UnsupportedError, to_trt
from converter.simulator.layers import KERNELS
from tests.cases.case import Fn
from tests.support import assert_matches, converts
from trt_plugins.vision import padded_nms


def detections(count, seed=0, extent=60):
    generator = torch.Generator().manual_seed(seed)
    corner, size, scores = torch.rand(count, 5, generator=generator).split(2, 1)
    boxes = torch.cat([corner * extent, corner * extent + size * 30 + 1], 1)
    return boxes, scores[:, 0].clone(), torch.randint(3, (count,), generator=generator)


def up_to(most, *tensors):
    return [
        Input(min=(1, *t.shape[1:]), max=(most, *t.shape[1:]), example=t, axes={0: "boxes"}) for t in tensors
    ]


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.regress, self.classify = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 3, 3, padding=1)

    def forward(self, features):
        centre, size = self.regress(features)[0].flatten(1).T.split(2, 1)
        boxes = torch.cat([centre * 8 - size.exp() * 3, centre * 8 + size.exp() * 3], 1)
        scores, labels = self.classify(features)[0].flatten(1).sigmoid().max(0)
        good = scores > 0.6
        boxes, scores, labels = boxes[good], scores[good], labels[good]
        keep = batched_nms(boxes, scores, labels, 0.4)[:20]
        return {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}


def convert_head():
    model = Head().eval()
    return model, to_trt(model, Input(min=(1, 4, 2, 2), opt=(1, 4, 8, 8), max=(1, 4, 12, 12)))


@pytest.fixture(scope="module")
def head():
    return convert_head()


def test_a_detection_head_is_one_engine(head):
    model, m = head
    assert len(m.engines) == 1
    lengths = set()
    for x in (torch.randn(1, 4, 12, 11), torch.randn(1, 4, 3, 3), torch.zeros(1, 4, 5, 5)):
        assert_matches(m, model, x)
        lengths.add(len(m.simulate(x)["boxes"]))
    assert {0, 20} < lengths


def test_both_runtimes_cut_the_outputs_after_loading(device, tmp_path):
    model, m = convert_head()
    m.save(tmp_path, simulation=True)
    x = torch.randn(1, 4, 4, 4, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        want = model(x)
    assert 0 < len(want["boxes"]) < 16
    loaded = converter.load(tmp_path)
    torch.testing.assert_close(loaded.simulate(x), want)
    torch.testing.assert_close(loaded(x.to(device)), want, check_device=False)
    loaded.close()
    pytest.importorskip("pycuda.driver")
    with converter.runtime.load(tmp_path) as runner:
        assert [output.shape for output in runner.outputs] == [("?", 4), ("?",), ("?",)]
        arrays = runner.run({"features": x.numpy()})
    torch.testing.assert_close({name: torch.from_numpy(a) for name, a in arrays.items()}, want)


def test_a_damaged_length_is_refused(head, tmp_path):
    head[1].save(tmp_path)
    document = json.loads((tmp_path / "model.json").read_text())
    (port,) = (port for port in document["methods"]["forward"]["ports"] if port["name"] == "scores")
    port["lengths"][0]["axis"] = 1
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(ConversionError, match=r"lengths\[0\] is not an axis"):
        converter.load(tmp_path)


def test_nms_on_awkward_values():
    model = Fn(lambda boxes, scores: nms(boxes, scores, 0.3))
    boxes, scores, _ = detections(40)
    m = converts(model, boxes, scores, shapes=up_to(64, boxes, scores))
    odd = scores.clone()
    odd[[3, 20]], odd[[1, 7]], odd[30:] = torch.nan, torch.inf, -torch.inf
    broken = boxes.clone()
    broken[::5, 2:], broken[1::7, 0], broken[2] = broken[::5, :2], torch.nan, boxes[2].flip(0)
    # Their overlap is 0.3 in float32, which is just above 0.3.
    on_the_threshold = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]])
    for args in [
        (boxes, scores.round(decimals=1)),
        (boxes, odd),
        (broken, scores),
        (boxes[:1], scores[:1]),
        (boxes[:1].expand(9, 4), torch.zeros(9)),
        (on_the_threshold, torch.tensor([2.0, 1])),
    ]:
        assert_matches(m, model, *args)


def test_batched_nms_on_both_sides_of_torchvisions_switch():
    model = Fn(lambda *args: batched_nms(*args, 0.1)[:60])
    m = converts(model, *detections(50), shapes=up_to(20_000, *detections(50)))
    for count in (1000, 1001, 5000):
        boxes, scores, classes = detections(count)
        assert_matches(m, model, boxes - 60, scores, classes)
    assert m.report.guards == ()
    assert m.report.activation_bytes < 20_000 * 200


def two_images(boxes, scores):
    first, second = nms(boxes[:9], scores[:9], 0.2), nms(boxes[9:], scores[9:], 0.2)
    return torch.cat([boxes[first], boxes[:2], boxes[9:][second]])


def filtered_after(boxes, scores):
    keep = nms(boxes, scores, 0.2)
    return keep[scores[keep] > 0.5]


def rows_of_six(boxes, scores):
    rows = torch.cat([boxes, scores[:, None]], 1)[nms(boxes, scores, 0.2)][:5]
    return torch.cat([rows[:, :4].clamp(0, 50) / 2, rows[:, 4:], torch.ones_like(rows[:, :1])], 1)[None]


def by_where(boxes, scores):
    box, label = torch.where(torch.stack([scores, 1 - scores], 1) > 0.4)
    keep = batched_nms(boxes[box], scores[box], label, 0.2)
    return box[keep], label[keep], torch.scalar_tensor(keep.shape[0])


def per_class_then_sorted(boxes, scores):
    keeps = [
        torch.where(side)[0][nms(boxes[side], scores[side], 0.2)] for side in (scores > 0.5, scores <= 0.5)
    ]
    keep = torch.cat(keeps[::-1])
    best = keep[scores.gather(0, keep).argsort(descending=True)][:12]
    return best, scores[keep].sort()


def scaled_in_place(boxes, scores):
    kept = boxes[scores > 0.3][nms(boxes[scores > 0.3], scores[scores > 0.3], 0.2)]
    kept[:, 0::2] *= 2
    kept[:, 1].clamp_(0, 9)
    kept[:, 3] = 1
    return kept


def into_an_roi_head(boxes, scores):
    features = (scores[:, None] * scores).reshape(1, 1, 30, 30)
    pooled = roi_align(features, [boxes[nms(boxes, scores, 0.2)[:8]]], 2, 0.3, 2)
    return pooled.flatten(1).softmax(1)


@pytest.mark.parametrize(
    "function",
    [
        per_class_then_sorted,
        scaled_in_place,
        two_images,
        filtered_after,
        rows_of_six,
        by_where,
        into_an_roi_head,
    ],
)
def test_what_follows_nms_stays_in_the_engine(function):
    m = converts(function, *detections(30)[:2])
    assert len(m.engines) == 1
    assert_matches(m, Fn(function), *detections(30, seed=1, extent=3)[:2])


def test_a_use_that_cannot_be_padded_is_refused():
    model = Fn(lambda boxes, scores: boxes[nms(boxes, scores, 0.5)].mode(0))
    with pytest.raises(
        UnsupportedError, match=r"(?s)torchvision\.nms.*test_nms\.py.*padded_nms.*fallback=True"
    ):
        to_trt(model.eval(), list(detections(10)[:2]))


def test_fallback_takes_what_padding_cannot():
    with pytest.warns(converter.ConversionWarning, match="batched_nms will run in PyTorch"):
        converts(lambda b, s, c: b[batched_nms(b * 2, s, c, 0.3)].mode(0), *detections(20), fallback=True)


def test_no_boxes_at_all():
    converts(lambda b, s, c: (b[nms(b, s, 0.3)], batched_nms(b, s, c, 0.3)), *detections(0))


def test_the_padded_form_has_a_fixed_size():
    boxes, scores, classes = detections(30)
    want = batched_nms(boxes, scores, classes, 0.2)
    m = converts(lambda *args: padded_nms(args[0], args[1], 0.2, 40, args[2]), boxes, scores, classes)
    keep, count = m.simulate(boxes, scores, classes)
    assert count == len(want) and keep.tolist() == want.tolist() + [0] * (40 - len(want))


def test_fp16_leaves_boxes_and_scores_alone():
    boxes, scores, classes = detections(60)
    converts(lambda *args: batched_nms(*args, 0.3), boxes + 9000, scores + 100, classes, precision="fp16")


def test_the_entry_point_finds_the_rules_and_torchvision_is_left_as_it_was():
    script = """
import torch, torchvision, converter
class Model(torch.nn.Module):
    def forward(self, boxes, scores):
        return torchvision.ops.batched_nms(boxes, scores, scores.long(), 0.5)
code = torchvision.ops.batched_nms.__code__
assert converter.check(Model().eval(), [(2000, 4), (2000,)]).ok
assert torchvision.ops.batched_nms.__code__ is code
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_memory_is_linear_in_the_candidates():
    def function(predictions):
        scores, labels = (predictions[:, 4:5] * predictions[:, 5:]).max(1)
        good = scores > 0.25
        rows = torch.cat([predictions[:, :4], scores[:, None]], 1)[good]
        return rows[batched_nms(rows[:, :4], rows[:, 4], labels[good], 0.45)[:300]]

    boxes, scores, _ = detections(25_200, extent=600)
    m = converts(function, torch.cat([boxes, scores[:, None], torch.rand(25_200, 80)], 1))
    assert m.engines[0].outputs[0].shape == (300, 5) and m.report.activation_bytes < 64 * 2**20


def chain(count):
    """Each box overlaps only its neighbours, so whether the last is kept depends on all before it."""
    left = torch.arange(count)[:, None] * torch.tensor([1.0, 0, 1, 0])
    return left + torch.tensor([0, 0, 3.5, 1]), -torch.arange(count).float()


@pytest.mark.parametrize("dynamic", [False, True])
def test_blocks_give_the_greedy_result(dynamic):
    model, (boxes, scores, _) = Fn(lambda *args: nms(*args, 0.4)), detections(900, extent=150)
    m = converts(model, boxes, scores, shapes=up_to(900, boxes, scores) if dynamic else None)
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0])
    shuffled = torch.randperm(900, generator=torch.Generator().manual_seed(0))
    for args in [
        chain(900),
        tuple(x[shuffled] for x in chain(900)),
        *((boxes, tied) for tied in (scores.round(decimals=1), scores * 0, scores * 0 - torch.inf)),
        (boxes, torch.where(scores < 0.7, odd[shuffled % 5], scores)),
        *([(boxes[:count], scores[:count]) for count in (1, 255, 256, 257)] if dynamic else []),
    ]:
        assert_matches(m, model, *args)


def test_it_takes_a_few_trips_however_many_boxes_are_kept(monkeypatch):
    model, (boxes, scores, _) = Fn(lambda *args: nms(*args, 0.5)[:300]), detections(8400, extent=300)
    m, calls, top = converts(model, boxes, scores), [], KERNELS["TOPK"]
    monkeypatch.setitem(KERNELS, "TOPK", lambda *given: calls.append(1) or top(*given))
    assert len(m.simulate(boxes, scores)) == 300 and len(calls) <= 2 * 3  # a trip has two


@pytest.mark.parametrize("count", [3, 4])
def test_the_builder_finishes_on_a_few_boxes(count):
    converts(lambda boxes, scores: nms(boxes, scores, 0.1), *detections(count, extent=10)[:2])
