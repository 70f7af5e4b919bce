"""The comparison of a converted model with PyTorch.

docs/verification.md says what passes. In detail:

- PyTorch's own error comes from rounding each operator's operands and result: to 20 of fp32's 23 bits, which
  stands for sums taken in another order, to 10 for TF32 and fp16, and to 7 for bf16. Resizes use exact
  positions, as fp32 alone is off by 1e-4 on a large image. Attention also rounds its scores and their
  softmax.
- Mask values such as -1e9 do not count towards a channel's mean size. A channel in which PyTorch is more
  exact than elsewhere gets a tighter limit.
- If an engine needs the allowance for fp16 accumulators, the simulator must still meet the plain limit.
- A limit drawn from under 256 elements is noise, so before a refusal up to 15 more inputs are judged with it.
- For near-ties, inexact values are shaken by two units in the last place. An element passes only if that
  moves this very element about as far. Exact ties are not shaken.
- Among rows that are compared as sets, twice as many may lack a partner as when PyTorch itself is rounded.
- An output is unchecked under a limit of 0.5 or more, or where rounding replaces most rows.
"""

from .outputs import compare, verify

__all__ = ["compare", "verify"]
