"""From a captured graph to a TensorRT network, one rule per operator.

The faults and limits of TensorRT that the rules work around:

- In TensorRT-RTX 1.7, conditionals with dynamic shapes do not nest. An inner `torch.cond` computes both
  branches.
- Its builder crashes on one condition that selects between equal tensors. The condition is expanded.
- It crashes on a loop, such as an LSTM's, after its attention layer with dynamic shapes. Such attention is
  written out.
- It fails on a linear resize of dynamic shape after a loop. The pixels are gathered instead.
- It fails on interleaved rotary layers beside loops. Only fixed shapes before any loop use them.
- Before TensorRT 11, fused causal attention in half precision is reported wrong
  (https://github.com/pytorch/TensorRT/pull/4246) from 512 keys. Only TensorRT 11 and TensorRT-RTX get its
  layer.
- Standard TensorRT takes two running sums of one tensor for the same
  (https://github.com/NVIDIA/TensorRT/issues/4551), whatever their axes. Each reads a view of its own.
- TensorRT 10 is reported (https://github.com/NVIDIA/TensorRT/issues/4606) to lose the upper bound of a clip
  after a matrix product. No clip is used there.
- The builder's time can double with each fused pointwise layer. A kernel ends after 128 operations.
- A linear layer with an odd number of outputs gets a padded copy of its weight. A tied embedding shares that
  copy.
- Writing the same number to an element twice, as `index_fill` may, is unspecified. `to-trt doctor` tests it.
"""

from . import ops  # noqa: F401 (registers the rules)
from .dispatch import call
from .driver import Failure, lower
from .network import NetworkBuilder
from .registry import rule
from .tensor import Tensor

__all__ = ["Failure", "NetworkBuilder", "Tensor", "call", "lower", "rule"]
