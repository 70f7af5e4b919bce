"""Conditions on values, which the engine computes beside its results.

Some are the model's own: an `assert`, a `torch._check`, or a length that must stay within its bound. They
become one output of bools, and a call waits for it.

Others are *assumptions* of the conversion. PyTorch raises for an index out of range, an integer divided by
zero or a singular matrix, where TensorRT would give some number. And fp16 has no value beyond 65,504. These
checks must cost little, since most models have one, so no call waits for them:

    y = table[ids]     becomes     failed = ((ids < -10) | (ids >= 10)).any()
                                   y = table[ids] * where(failed, nan, 1)

So a failure never looks like an answer, even to a program that runs the bare plan. One more output has the
number of the check that failed, from which our runtimes make an error.

- `operands.py` checks indices, divisors and matrices, unless their range is proven.
- `half_range.py` checks what enters fp16.
- `join.py` makes the two outputs, and spoils the results.
"""

from .half_range import check_half_range
from .join import join_assumptions, join_checks
from .operands import check_operands

__all__ = ["check_half_range", "check_operands", "join_assumptions", "join_checks"]
