"""`to-trt compare`: the error of each module, and where it first grows."""

from __future__ import annotations

import argparse

from . import options


def register(subparsers: options.Commands) -> None:
    parser = options.add_command(
        subparsers,
        "compare",
        summary="show each module's error, and where it first grows",
        description="Simulate the converted model beside PyTorch, and print each module's error in execution "
        "order. Exits with 1 if a layer is wrong, rather than only rounded.",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    given = options.read_options(args)
    model, input_shape, _ = options.read_model(args)

    from ..api.functions import compare

    comparison = compare(model, input_shape, **given)
    print(comparison)
    return int(comparison.wrong)
