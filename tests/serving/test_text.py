"""Requests of different lengths: padding, the tokenizer, versions, and building at the first load."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import converter
from converter import Input, InputError
from converter.building.builder import Builder
from converter.cli import main
from converter.serving import export_triton, first_load

from .in_process import serve
from .server import fake_the_gpu, needs_triton, serving

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "dog", "on", "mat", "the", "of", "is", "."]
PAD = {"input_ids": 0, "attention_mask": 0}


def tokens(example):
    return Input(min=(1, 1), max=(16, 40), example=example, axes={0: "batch", 1: "length"})


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)})


@pytest.fixture(scope="module")
def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertModel(
        transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.5, **sizes)
    ).eval()


@pytest.fixture(scope="module")
def saved(bert, tmp_path_factory):
    ids, folder = torch.randint(5, 14, (2, 9)), tmp_path_factory.mktemp("text") / "bert"
    shapes = {"input_ids": tokens(ids), "attention_mask": tokens(torch.ones_like(ids))}
    converter.to_trt(bert, shapes, portable=True, backend="rtx", target="sm86").save(folder)
    return folder


@needs_triton
def test_32_texts_take_at_most_8_executions_and_each_gets_its_own_answer(
    bert, tokenizer, saved, tmp_path, monkeypatch
):
    monkeypatch.setenv(first_load.VARIABLE, str(tmp_path / "builds"))
    exported = export_triton(saved, tmp_path / "repository", tokenizer=tokenizer)
    config = exported.path / "config.pbtxt"
    patient = "dynamic_batching { max_queue_delay_microseconds: 200000 }"
    config.write_text(config.read_text().replace("dynamic_batching {}", patient))
    fake_the_gpu(exported.path, saved)
    texts = [" ".join(WORDS[5 + (i * n) % 9] for i in range(n)) for n in range(1, 33)]
    with serving(tmp_path / "repository") as server:
        answers = server.infer("http", "bert", [{"text": np.array([[text.encode()]])} for text in texts])
        answered, executions = server.counts("bert")
        mixed = server.infer(
            "grpc", "bert", [{"text": np.array([[x]])} for x in (b"a " * 50, b"\xff", b"a cat")]
        )
    assert answered == 32 and executions <= 8
    for text, answer in zip(texts, answers):
        with torch.no_grad():
            want = bert(**tokenizer(text, return_tensors="pt"))
        for name in ("last_hidden_state", "pooler_output"):
            np.testing.assert_allclose(answer[name], want[name], atol=1e-4)
    assert "from 1 to 40" in str(mixed[0]["error"]) and "UTF-8" in str(mixed[1]["error"])
    assert mixed[2]["last_hidden_state"].shape == (1, 4, 16)


def test_a_portable_model_is_built_once_and_its_requests_are_padded(
    bert, saved, tmp_path, fake_gpu, monkeypatch
):
    monkeypatch.setenv(first_load.VARIABLE, str(tmp_path / "builds"))
    fake_gpu.learn(saved)
    assert (
        main(["export-triton", str(saved), "-o", str(tmp_path), "--pad", "input_ids=0, attention_mask=0"])
        == 0
    )
    assert (tmp_path / "bert" / "config.pbtxt").read_text().count("allow_ragged_batch") == 2
    builds, build = [], Builder.build
    monkeypatch.setattr(Builder, "build", lambda *a, **k: builds.append(1) or build(*a, **k))
    calls = [
        {"input_ids": x, "attention_mask": torch.ones_like(x)}
        for x in map(torch.tensor, ([[5, 6]], [[7, 8, 9]] * 2))
    ]
    for _ in range(2):
        for call, response in zip(calls, serve(tmp_path / "bert", calls)):
            torch.testing.assert_close(response["last_hidden_state"], bert(**call)[0], atol=1e-4, rtol=0)
    assert len(builds) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": PAD | {"attention_mask": 1}}, "Padding to length=.* changes 'last_hidden_state'"),
        ({"pad": {"input_ids": 0}}, "'attention_mask' has the axis 'length' too"),
        ({"pad": {"ids": 0}}, "the model's inputs are"),
        ({"pad": PAD | {"input_ids": 0.5}}, "int64 value"),
        ({"pad": PAD, "batching": False}, "does not go with"),
        ({"pad": PAD, "examples": [dict.fromkeys(PAD, np.ones((1, 40), int))]}, "shorter than the longest"),
        ({"version": 0}, "from 1 up"),
    ],
)
def test_refusals_write_nothing(saved, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        export_triton(saved, tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_versions_stand_side_by_side_under_the_owners_config(saved, tmp_path):
    model = export_triton(saved, tmp_path, pad=PAD).path
    tuned = (model / "config.pbtxt").read_text().replace(
        "size: 16", "size: 8"
    ) + "instance_group { count: 2 }\n"
    (model / "config.pbtxt").write_text(tuned)
    export_triton(saved, tmp_path, pad=PAD, version=2)
    with pytest.raises(InputError, match="has a version 2"):
        export_triton(saved, tmp_path, pad=PAD, version=2)
    export_triton(saved, tmp_path, pad=PAD, version=2, force=True)
    with pytest.raises(InputError, match="share one config"):
        export_triton(saved, tmp_path, version=3)
    assert sorted(path.name for path in model.iterdir()) == ["1", "2", "config.pbtxt"]
    assert (model / "config.pbtxt").read_text() == tuned and list(tmp_path.iterdir()) == [model]


def test_the_operator_that_turns_batching_off_is_named(tmp_path):
    m = converter.to_trt(nn.Sequential(nn.Softmax(0)).eval(), Input(min=(1, 4), max=(8, 4)))
    m.save(tmp_path / "saved")
    assert "may affect another, in aten.softmax in 0" in str(
        export_triton(tmp_path / "saved", tmp_path / "models")
    )
