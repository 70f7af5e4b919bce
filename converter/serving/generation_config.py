"""The `config.pbtxt` of a model for generation, whose requests are Triton's iterative sequences."""

from __future__ import annotations

import json

from ..core.errors import InputError
from ..core.program import Program

#: What a request may give, with Triton's types. It needs one of the first two.
INPUTS = {
    "text_input": "STRING",
    "messages": "STRING",
    "stream": "BOOL",
    "max_tokens": "INT32",
    "temperature": "FP32",
    "top_p": "FP32",
    "top_k": "INT32",
    "repetition_penalty": "FP32",
    "seed": "INT64",
}
OUTPUTS = {"text_output": "STRING", "finish_reason": "STRING"}
#: With these, all rows' rotary frequencies follow the longest row.
_SHARED_ROPES = ('"dynamic"', '"longrope"')


def most_rows(program: Program) -> tuple[int, str]:
    """How many requests may share a batch, and why it is only one, if the engine would take more."""
    layout = program.metadata.generation["layout"]
    if layout["source"]:
        raise InputError(
            "Triton serves models for generation that have only a decoder, and this has an encoder."
        )
    if layout["widths"] and not layout["takes_positions"]:
        return 1, "the model takes no position_ids, so a row cannot be shifted"
    if any(rope in json.dumps(program.metadata.attributes.get("config")) for rope in _SHARED_ROPES):
        return 1, "its rotary embedding depends on the longest row"
    return layout["max_batch"], ""


def config(name: str, rows: int) -> str:
    """`name` has only characters that need no escaping."""
    lines = [f'name: "{name}"', 'backend: "python"', f"max_batch_size: {rows}"]
    for role, types, more in ("input", INPUTS, " optional: true"), ("output", OUTPUTS, ""):
        lines += [f'{role} {{ name: "{n}" data_type: TYPE_{t} dims: [1]{more} }}' for n, t in types.items()]
    lines += [
        "model_transaction_policy { decoupled: true }",
        "sequence_batching {",
        "  iterative_sequence: true",
        "  max_sequence_idle_microseconds: 600000000",
        f"  oldest {{ max_candidate_sequences: {rows} }}",
        "}",
    ]
    return "\n".join(lines) + "\n"
