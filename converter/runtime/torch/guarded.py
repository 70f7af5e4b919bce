"""The weights and tables of a converted model's layers, which must not drift apart from its engine."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ...core.aliases import Raw
from ...core.errors import InputError
from ...ir.compat import private

_METADATA = {
    "shape",
    "size",
    "dtype",
    "ndim",
    "dim",
    "numel",
    "nelement",
    "element_size",
    "itemsize",
    "nbytes",
}
_METADATA |= {
    "requires_grad",
    "requires_grad_",
    "grad",
    "grad_fn",
    "is_leaf",
    "layout",
    "is_sparse",
    "__len__",
}
_METADATA |= {"is_floating_point", "is_complex", "is_quantized", "is_inference", "is_contiguous", "__hash__"}
_SAME = {"detach", "data", "to", "cpu", "cuda", "float", "half", "bfloat16", "contiguous"}


@dataclass
class Watch:
    """What all the layers of one converted model share."""

    #: Whether something may have changed since the engine was last compared with them.
    touched: bool = False
    device: Callable[[], torch.device] = lambda: torch.device("cpu")


def _name_of(function: Raw) -> str:
    is_property = function.__name__ in ("__get__", "__set__")
    return function.__self__.__name__ if is_property else function.__name__


class BuiltIn(nn.Parameter):
    """Stands for a weight that is in the engine. It has that weight's shape and dtype, and no values."""

    label: str
    watch: Watch

    @classmethod
    def of(cls, label: str, shape: Sequence[int], dtype: torch.dtype, watch: Watch) -> BuiltIn:
        made = cls(torch.empty(shape, dtype=dtype, device="meta"), False)
        made.label, made.watch = label, watch
        return made

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Raw],
        types: Raw,
        args: Sequence[Raw] = (),
        kwargs: Mapping[str, Raw] | None = None,
    ) -> Raw:
        own = next(leaf for leaf in private.tree_leaves((args, kwargs)) if isinstance(leaf, BuiltIn))
        name, sets = _name_of(func), func.__name__ == "__set__"
        if name in _METADATA or name == "_has_compatible_shallow_copy_type":
            with private.DisableTorchFunction():
                return func(*args, **kwargs or {})
        if name in _SAME and args[0] is own and (not sets or args[1] is own):
            return None if sets else own
        device = own.watch.device()
        places = {
            "device": device,
            "is_meta": False,
            "is_cuda": device.type == "cuda",
            "is_cpu": device.type == "cpu",
        }
        if name in places:
            return places[name]
        raise own.refusal()

    def refusal(self) -> InputError:
        return InputError(
            f"{self.label!r} is built into the engine, so it cannot be read or changed here. Use the "
            "original model for that, or convert again with this weight in swappable=. To save the converted "
            "model, call save."
        )

    def __repr__(self) -> str:
        return f"<{self.label}: {tuple(self.shape)}, built into the engine>"

    def __reduce_ex__(self, protocol: object) -> Raw:
        raise self.refusal()

    def __deepcopy__(self, memo: object) -> BuiltIn:
        return self


class Swappable(nn.Parameter):
    """A weight that the engine takes as an input. After any use of it, the next call looks for a change."""

    watch: Watch

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Raw],
        types: Raw,
        args: Sequence[Raw] = (),
        kwargs: Mapping[str, Raw] | None = None,
    ) -> Raw:
        for own in (
            private.tree_leaves((args, kwargs)) if _name_of(func) not in {*_METADATA, "device"} else ()
        ):
            with contextlib.suppress(AttributeError):  # a copy has no watch
                own.watch.touched = True
        with private.DisableTorchFunction():
            return func(*args, **kwargs or {})


class WatchedTable(dict[str, Raw]):
    """A module's children, parameters or buffers."""

    def __init__(self, items: Mapping[str, Raw], watch: Watch | None = None) -> None:
        super().__init__(items)
        self.watch = watch or Watch()

    def __setitem__(self, name: str, value: Raw) -> None:
        self.watch.touched |= self.get(name) is not value
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        self.watch.touched = True
        super().__delitem__(name)

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)
