"""What one token costs, 40 into a cache of 4,096.

    python -m benchmarks.decode_step

The arithmetic is counted in the simulator, over PyTorch's. The bytes are those in the builder's list of
kernels, over the weights that the token uses and the 256 slots of the cache that are live.
"""

from __future__ import annotations

import math

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from converter import Generation, to_trt

_SIZES = {"vocab_size": 4096, "hidden_size": 512, "num_hidden_layers": 2, "max_position_embeddings": 4096}
_SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2}
_DENSE = transformers.LlamaConfig(**_SIZES, intermediate_size=1408)
_EXPERTS = transformers.MixtralConfig(**_SIZES, intermediate_size=128, num_local_experts=32)


def flops(model: torch.nn.Module) -> int:
    ids, cache = torch.arange(41)[None], transformers.DynamicCache()
    model(ids[:, :40], past_key_values=cache)
    # A few rows' experts are products of elements, each of which is added up too.
    products = {torch.ops.aten.mul: lambda *shapes, out_shape: 2 * math.prod(out_shape)}
    with FlopCounterMode(display=False, custom_mapping=products) as counter:
        model(ids[:, 40:], past_key_values=cache)
    return counter.get_total_flops()


def needed_bytes(model: torch.nn.Module) -> float:
    """In fp16."""
    config, sizes = model.config, {name: weight.numel() for name, weight in model.named_parameters()}
    chosen = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_local_experts", 1)
    weights = sum(
        n * (chosen if "experts" in name else 1) for name, n in sizes.items() if "embed" not in name
    )
    width = config.num_key_value_heads * config.hidden_size // config.num_attention_heads
    return 2 * (weights + 2 * config.num_hidden_layers * 256 * width)


def main() -> None:
    for name, config, precision in (
        ("dense", _DENSE, "fp16"),
        ("dense", _DENSE, "fp32"),
        ("2 of 32 experts", _EXPERTS, "fp16"),
    ):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        m = to_trt(model, Generation(1, 4096), precision=precision, verify=False, target="sm86")
        model.set_attn_implementation("eager")  # whose products the counter sees
        model.set_experts_implementation("eager")
        with torch.no_grad():
            arithmetic = flops(m.simulated()) / flops(model)
        moved = sum(kernel.bytes for kernel in m.report.kernels if not kernel.looped)
        moved /= needed_bytes(model) * (2 if precision == "fp32" else 1)
        print(f"{name}, {precision}: arithmetic {arithmetic:.2f}, bytes {moved:.2f}", flush=True)


if __name__ == "__main__":
    main()
