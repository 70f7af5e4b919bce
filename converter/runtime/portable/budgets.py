"""Proves a conversion's memory budgets again, with the figures of another builder."""

from __future__ import annotations

import dataclasses

from ...core.errors import BudgetError, InputError
from ...core.program import Program
from ...core.report import GpuMemory, Report
from ...core.text import memory


def with_budgets(program: Program, memory_budget: int | None, gpu_budget: int | None) -> Program:
    """With other budgets in place of the conversion's."""
    report, methods = Report.from_dict(program.metadata.report), program.methods
    if gpu_budget is not None:
        if report.gpu is None:
            raise InputError("This model was not converted with a gpu_budget, so build cannot prove one.")
        report = dataclasses.replace(report, gpu=dataclasses.replace(report.gpu, budget=gpu_budget))
    if memory_budget is not None:
        left = memory_budget - (report.memory.between if report.memory else 0)
        methods = {name: dataclasses.replace(each, activation_budget=left) for name, each in methods.items()}
        used = report.memory and dataclasses.replace(report.memory, budget=memory_budget)
        report = dataclasses.replace(report, memory=used)
    return dataclasses.replace(program, methods=methods).with_metadata(report=report.to_dict())


def prove(before: Program, after: Program, report: Report) -> Report:
    """The report with the new figures for its budgets. The tiles are in the network, so none can be added."""
    for method in after.methods.values():
        if method.activation_budget is not None:
            used = (max if method.on_host else sum)(engine.activation_bytes for engine in method.engines)
            _require(report, "memory_budget", used, method.activation_budget)
    if report.memory is not None:
        used = report.memory.between + sum(engine.activation_bytes for engine in after.main.engines)
        report = dataclasses.replace(report, memory=dataclasses.replace(report.memory, after=used))
    if (gpu := report.gpu) is not None:
        report = dataclasses.replace(report, gpu=_on_the_gpu(before, after, gpu))
        _require(report, "gpu_budget", report.gpu_bytes or 0, gpu.budget)
    return report


def _on_the_gpu(before: Program, after: Program, used: GpuMemory) -> GpuMemory:
    """Engines take turns in one block of memory, which grows by no more than the one that has grown most."""
    pairs = list(zip(before.engines, after.engines))
    activations = max(new.activation_bytes - old.activation_bytes for old, new in pairs)
    weights = sum(new.weight_bytes - old.weight_bytes for old, new in pairs if new.weight_budget is None)
    return dataclasses.replace(
        used, weights=used.weights + weights, activations=max(used.activations + activations, 0)
    )


def _require(report: Report, option: str, used: int, budget: int) -> None:
    if used > budget:
        raise BudgetError(
            f"Built by {report.builder}, the model takes {memory(used)}, where {option}= leaves it "
            f"{memory(budget)}. Nothing was written. Convert it with a budget that is smaller by at least "
            f"{memory(used - budget)}, and give the real one to build as --{option.replace('_', '-')}.",
            smallest=used,
        )
