"""The arithmetic of one token, 40 into a cache of 4,096, over PyTorch's. Both are counted on the CPU.

python -m benchmarks.decode_step
"""

from __future__ import annotations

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
    with FlopCounterMode(display=False) as counter:
        model(ids[:, 40:], past_key_values=cache)
    return counter.get_total_flops()


def main() -> None:
    for name, config, precision in (
        ("dense", _DENSE, "fp16"),
        ("dense", _DENSE, "fp32"),
        ("2 of 32 experts", _EXPERTS, "fp16"),
    ):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        m = to_trt(model, Generation(1, 4096), precision=precision, verify=False)
        model.set_attn_implementation("eager")  # whose products the counter sees
        model.set_experts_implementation("eager")
        with torch.no_grad():
            print(f"{name}, {precision}: {flops(m.simulated()) / flops(model):.2f}", flush=True)


if __name__ == "__main__":
    main()
