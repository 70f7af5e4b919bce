"""The host memory that converting a bf16 language model takes, for each of its parameters.

    python -m benchmarks.host_memory [--weight-only int4] [--layers 6 14]

Each size converts and verifies in a process of its own, on Linux. The figure is the peak of the anonymous
memory of that process and its builder together. Mapped temporary files are left out, as the system can
drop their pages.
"""

from __future__ import annotations

import argparse
import multiprocessing
import time

import psutil

_SIZES = {"vocab_size": 2048, "hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
#: They are measured apart. Calibration needs the same at any depth, and would hide how the rest grows.
_STAGES = ("tracing and quantizing", "building and verifying")


def _convert(layers: int, weight_only: str | None, parameters: multiprocessing.Queue) -> None:
    import torch
    import transformers

    from converter import Generation, to_trt

    config = transformers.LlamaConfig(**_SIZES, num_hidden_layers=layers, num_key_value_heads=4)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").eval().init_weights()
    parameters.put(model.num_parameters())
    texts = [torch.randint(2048, (16,))] if weight_only == "int4" else None
    to_trt(model, Generation(1, 16), weight_only=weight_only, calibration=texts, max_error=10, target="sm86")


def _anonymous(process: psutil.Process) -> tuple[int, bool]:
    """The bytes, and whether the builder is running."""
    try:
        every = [process, *process.children(True)]
        used = sum((use := each.memory_info()).rss - use.shared for each in every)
        return used, any("worker_main" in " ".join(each.cmdline()) for each in every)
    except psutil.NoSuchProcess:
        return 0, False


def peaks(layers: int, weight_only: str | None) -> tuple[int, list[int]]:
    """The parameters, and the bytes at the peak of each of `_STAGES`."""
    context = multiprocessing.get_context("spawn")
    child = context.Process(target=_convert, args=(layers, weight_only, parameters := context.Queue()))
    child.start()
    most, stage, process = [0, 0], 0, psutil.Process(child.pid)
    while child.is_alive():
        used, building = _anonymous(process)
        stage |= building
        most[stage] = max(most[stage], used)
        time.sleep(0.05)
    assert child.exitcode == 0
    return parameters.get(), most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weight-only")
    parser.add_argument("--layers", type=int, nargs=2, default=(6, 14))
    args = parser.parse_args()
    (few, small), (many, large) = (peaks(layers, args.weight_only) for layers in args.layers)
    for stage, less, more in zip(_STAGES, small, large):
        print(
            f"{stage}: {less / 1e9:.2f} GB for {few / 1e6:.0f}M parameters, {more / 1e9:.2f} GB for "
            f"{many / 1e6:.0f}M, {(more - less) / (many - few):.2f} bytes for each, the model's own 2 "
            f"included"
        )


if __name__ == "__main__":
    main()
