"""Runs the calls that a portable model keeps, and compares the results with PyTorch's saved answers."""

from __future__ import annotations

import dataclasses

from ...core import gpu
from ...core.errors import DeviceError, InputError, VerificationError
from ...core.program import Program
from ...core.text import plural
from ..serialization import store
from ..serialization.atomic_io import PathLike
from . import answers
from .anywhere import Arrays, must_simulate, running, why_not_here


@dataclasses.dataclass(frozen=True)
class Replayed:
    calls: int
    #: The GPU's name, or None for the simulator.
    gpu: str | None

    def __str__(self) -> str:
        where = self.gpu or "the CPU simulator, so TensorRT's kernels are not checked"
        return f"{plural(self.calls, 'saved call')} gave PyTorch's answers on {where}."


def verify(folder: PathLike) -> Replayed:
    """Check a portable model's engines on this GPU. A wrong answer raises `VerificationError`.

    With no GPU, and with torch installed, the network is checked in the simulator.
    """
    with store.opened(folder) as saved:
        program = saved.with_networks()
    if not program.constants.answers:
        raise InputError(
            f"{folder} holds no answers to compare with. Convert the model with --portable and with "
            "verification, or check it beside the model with converter.verify."
        )
    simulated = must_simulate(program, folder)
    if simulated and gpu.current() is not None:  # what is asked about here is the engines
        store.check_version(program, folder)
        raise DeviceError(why_not_here(program))
    return replay(program, simulated)


def replay(program: Program, simulated: bool = False) -> Replayed:
    here, count = None if simulated else gpu.current(), 0
    for name, data in program.constants.answers.items():
        recorded = answers.loads(data)
        with running(Program.of(program.methods[name], weights=recorded.weights), simulated) as run:
            for call in recorded.calls:
                _compare(call, run(call.inputs), here.name if here else "the simulator")
        count += len(recorded.calls)
    return Replayed(count, here.name if here else None)


def _compare(call: answers.Call, got: Arrays, where: str) -> None:
    found = {name: answer.problem(got[name]) for name, answer in call.answers.items()}
    if problems := [f"  {name!r} {problem}" for name, problem in found.items() if problem]:
        shapes = ", ".join([f"{name}: {array.shape}" for name, array in call.inputs.items()][:4])
        raise VerificationError(
            "\n".join([f"On {where}, the model does not give PyTorch's answers ({shapes}):", *problems[:5]])
            + "\nThe network was right when it was converted, so suspect this TensorRT's kernels. Try "
            "another version, or convert with portable='10.3' for plainer layers, or in a higher precision."
        )
