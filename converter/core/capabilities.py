"""What each TensorRT can do, and what it is known to get wrong. Lowering asks only this table.

It never asks the installed module. So the network for any version can be made on any machine.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

Version = tuple[int, int]

#: The oldest standard TensorRT that is supported, and the newest that this table knows of.
OLDEST, NEWEST = (10, 3), (11, 4)
_EVER = (0, 0)

#: The first version of standard TensorRT that has each feature, or None, and whether TensorRT-RTX has it.
#: A layer goes by the name of its `add_` function. One that is not listed is in all of them.
FEATURES: dict[str, tuple[Version | None, bool]] = {
    "nms": (_EVER, False),
    "non_zero": (_EVER, False),
    "plugin": ((10, 6), False),
    "squeeze": ((10, 7), True),
    "unsqueeze": ((10, 7), True),
    "cumulative": ((10, 8), True),
    "fp4": ((10, 8), True),
    "dynamic_quantize": ((10, 8), True),
    "attention": ((10, 14), True),
    "normalization_v2": ((10, 15), True),
    "rotary_embedding": ((10, 15), True),
    "kv_cache_update": ((10, 15), True),
    "attention_v2": ((11, 0), True),
    # Quantized layers in half precision may have their scales in fp32.
    "fp32_scales": ((11, 0), True),
    # The builder fuses a product of int8 codes, which are scaled afterwards.
    "products_of_codes": (None, True),
}

#: The first and last version of standard TensorRT with each fault, and whether TensorRT-RTX has it. Both
#: flavours have one compiler, so a fault that was found in RTX is feared in the other too.
FAULTS: dict[str, tuple[Version, Version, bool]] = {
    # The builder crashes on a loop after an attention layer of dynamic shape.
    "loop_after_attention": (OLDEST, NEWEST, True),
    # It fails on a linear resize of dynamic shape after a loop.
    "resize_after_loop": (OLDEST, NEWEST, True),
    # It fails on a conditional of dynamic shapes within another.
    "nested_conditionals": (OLDEST, NEWEST, True),
    # It crashes if attention absorbs the scaling of its queries or keys, and something else reads those.
    "absorbed_scale": (OLDEST, NEWEST, True),
    # Fused causal attention in half precision is reported wrong from 512 keys on.
    "long_causal_attention": (OLDEST, (10, 99), False),
}


def read_version(text: str) -> Version:
    """(10, 15) for "10.15.1.29"."""
    major, minor, *_ = [*map(int, re.findall(r"\d+", text)), 0]
    return major, minor


@dataclass(frozen=True)
class Capabilities:
    """Of one TensorRT, or of all that may come to build a portable model."""

    #: The oldest and the newest version of standard TensorRT among them.
    standard: tuple[Version, Version] | None
    rtx: bool

    @classmethod
    def of(cls, backend: str, version: str) -> Capabilities:
        known = min(read_version(version), NEWEST)
        return cls(None, True) if backend == "rtx" else cls((known, known), False)

    @classmethod
    def since(cls, version: str) -> Capabilities:
        """Standard TensorRT from this version on, and TensorRT-RTX."""
        return cls((min(read_version(version), NEWEST), NEWEST), True)

    def has(self, feature: str) -> bool:
        first, in_rtx = FEATURES.get(feature, (_EVER, True))
        in_standard = self.standard is None or (first is not None and first <= self.standard[0])
        return in_standard and (in_rtx or not self.rtx)

    def suffers(self, fault: str) -> bool:
        first, last, in_rtx = FAULTS[fault]
        in_standard = self.standard is not None and first <= self.standard[1] and self.standard[0] <= last
        return in_standard or (in_rtx and self.rtx)
