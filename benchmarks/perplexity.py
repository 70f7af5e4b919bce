"""How much quantized weights raise a pretrained language model's perplexity, as the simulator scores it.

    python -m benchmarks.perplexity [--model NAME] [--weight-only int4] [TEXT_FILE ...]

The model is calibrated as by default, on what it writes itself. Without files, the texts are topics of
Python's language reference, which comes with Python.
"""

from __future__ import annotations

import argparse
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from converter import Generation, to_trt

_TOPICS = ("exceptions", "objects", "naming", "import", "debugger", "types", "execmodel", "truth")
_TOKENS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weight-only", default="int4")
    args = parser.parse_args()
    texts = {path.name: path.read_text("utf-8") for path in args.files} or {n: topics[n] for n in _TOPICS}
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    m = to_trt(model, Generation(1, _TOKENS), precision="fp16", weight_only=args.weight_only, target="sm86")
    print(f"weights: {m.report.weight_bytes / model.num_parameters():.2f} bytes for each parameter")
    losses = {}
    for name, text in texts.items():
        ids = tokenizer(" ".join(text.split()), return_tensors="pt").input_ids[:, :_TOKENS]
        with torch.no_grad():
            losses[name] = [float(each(ids, labels=ids).loss) for each in (model, m.simulated())]
    losses["all"] = [statistics.mean(column) for column in zip(*losses.values())]
    for name, (before, after) in losses.items():
        print(
            f"{name:20}{math.exp(before):7.1f} to {math.exp(after):.1f}: {math.exp(after - before) - 1:+.1%}"
        )


if __name__ == "__main__":
    main()
