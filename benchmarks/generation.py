"""Tokens per second of `generate` on a GPU, converted and in PyTorch, both in fp16."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from converter import Generation, to_trt
from converter.api.benchmarking import measure
from converter.core.text import table
from converter.runtime.torch import cuda_torch

from .conversion import Row, in_fresh_process
from .routes import OURS

#: Transformers' configurations, of 124 and 135 million parameters. The weights are random.
MODELS: dict[str, Row] = {
    "gpt2": {},
    "llama": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "vocab_size": 49152,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    },
}
BATCHES = (1, 8)
PROMPT_TOKENS, NEW_TOKENS = 128, 128
WARMUP, RUNS = 2, 10


def one(name: str, route: str, batch: int) -> Row:
    """Greedy decoding, with the prompt's time included."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **MODELS[name])).eval()
    prompt = cuda_torch.to_device(torch.randint(3, model.config.vocab_size, (batch, PROMPT_TOKENS)))
    mask, total = torch.ones_like(prompt), PROMPT_TOKENS + NEW_TOKENS
    if route == OURS:
        model = to_trt(model, Generation(max_batch=batch, max_tokens=total), precision="fp16")
    else:
        model = model.to(prompt.device, torch.float16)

    def generate() -> None:
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        made = model.generate(prompt, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)
        assert made.shape == (batch, total)

    return {"tokens_per_second": measure(generate, batch * NEW_TOKENS, 0, WARMUP, RUNS).throughput}


def run() -> Iterator[Row]:
    for name, batch, route in itertools.product(MODELS, BATCHES, (OURS, "PyTorch")):
        yield {"model": name, "batch": batch, "route": route, **in_fresh_process(one, name, route, batch)}


def as_table(rows: list[Row]) -> list[str]:
    def speed(row: Row) -> str:
        return "fails" if "error" in row else f"{row['tokens_per_second']:,.0f}"

    keys = ["model", "batch", "route"]
    return table([[*keys, "tokens per second"], *([*(row[key] for key in keys), speed(row)] for row in rows)])
