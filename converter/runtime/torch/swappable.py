"""A program's swappable weights as tensors, and new values for them."""

from __future__ import annotations

import collections
import dataclasses
import difflib
import hashlib
import threading
from collections.abc import Mapping

import safetensors.torch
import torch

from ...core.aliases import Raw
from ...core.errors import InputError
from ...core.program import Program
from ...core.text import dtype_name
from . import cuda_torch

Tensors = dict[str, torch.Tensor]


class SwappableWeights:
    """One set of values, which is never written to: a call under way keeps the set that it began with."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._lock = threading.Lock()
        self._cpu: Tensors | None = None if data else {}
        self._gpus: dict[torch.device, cuda_torch.Packed] = {}

    def on_cpu(self) -> Tensors:
        if self._cpu is None:
            self._cpu = safetensors.torch.load(self._data)
        return self._cpu

    def on(self, device: torch.device) -> Tensors:
        if not self._data:
            return {}
        with self._lock:
            if device not in self._gpus:
                self._gpus[device] = cuda_torch.Packed(safetensors.torch.load(self._data), device)
            return self._gpus[device].for_current_stream()

    def close(self) -> None:
        with self._lock:
            self._gpus.clear()


def fingerprint(tensor: torch.Tensor) -> str:
    """Its dtype, and a digest of its shape and values."""
    dense = tensor.detach().cpu().to_dense()
    digest = hashlib.sha256(repr(tuple(dense.shape)).encode())
    digest.update(dense.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return f"{dtype_name(dense.dtype)} {digest.hexdigest()[:16]}"


def with_weights(program: Program, state_dict: Raw) -> Program:
    """The program with these values, and its present ones for the swappable weights that are left out."""
    stored = {name: safetensors.torch.load(data) for name, data in program.constants.weights.items()}
    #: For each name in the state dict: the tensors of each method that reads it, and its key among those.
    places = collections.defaultdict(list)
    for method, tensors in stored.items():
        for name, port in program.methods[method].swappable.items():
            places[name].append((tensors, port))
    if not places:
        raise InputError(
            "All of this model's weights are in its engine. Convert it with swappable=[patterns]."
        )
    if not isinstance(state_dict, Mapping):
        raise InputError(f"load_weights takes a dict of tensors by name, not a {type(state_dict).__name__}.")
    present = {name: [tensors[port] for tensors, port in found] for name, found in places.items()}
    problems, given = [], dict[tuple[int, str], str]()
    for name, value in state_dict.items():
        if problem := _problem(present, program.metadata.built_in, name, value):
            problems.append(f"  {name!r} {problem}")
            continue
        for tensors, port in places.get(name, ()):
            new = value.detach().to("cpu", tensors[port].dtype, copy=True).contiguous()
            first = given.setdefault((id(tensors), port), name)
            if first != name and fingerprint(new) != fingerprint(tensors[port]):
                problems.append(f"  {name!r} is tied to {first!r}, but has other values")
            tensors[port] = new
    if not problems and not given:
        problems.append(f"  none of them is swappable, as {next(iter(places))!r} is")
    if problems:
        more = [f"  and {len(problems) - 5} more"] if problems[5:] else []
        raise InputError(
            "\n".join(["These weights do not fit, so nothing was changed:", *problems[:5], *more])
        )
    weights = {method: safetensors.torch.save(tensors) for method, tensors in stored.items()}
    return dataclasses.replace(program, constants=dataclasses.replace(program.constants, weights=weights))


def _problem(
    swappable: Mapping[str, list[torch.Tensor]], built_in: Mapping[str, str], name: str, value: Raw
) -> str | None:
    if name not in swappable and name not in built_in:
        close = difflib.get_close_matches(str(name), swappable, 1, 0.3)
        return "is no weight of the model" + (f"; did you mean {close[0]!r}?" if close else "")
    if not isinstance(value, torch.Tensor) or value.is_meta:
        return "is not a tensor with values"
    if name in built_in:
        known = built_in[name]
        if known and fingerprint(value.to(getattr(torch, known.partition(" ")[0], value.dtype))) != known:
            return "has changed, but is built into the engine; convert again with it in swappable="
        return None
    return next(filter(None, (_misfit(value, now) for now in swappable[name])), None)


def _misfit(value: torch.Tensor, now: torch.Tensor) -> str | None:
    if value.shape != now.shape or value.layout != now.layout:
        return f"has shape {tuple(value.shape)}, and the engine takes a dense {tuple(now.shape)}"
    if value.is_floating_point() != now.is_floating_point() or value.is_complex():
        return f"is {dtype_name(value.dtype)}, and the engine takes {dtype_name(now.dtype)}"
    held = value.to(now.dtype)
    if (held.isinf() & value.isfinite() if now.is_floating_point() else held != value).any():
        return f"has values that are too large for {dtype_name(now.dtype)}"
    return None
