"""Write the generated parts of docs/operator-list.md.

python -m benchmarks.operator_tables               # the list of rules
python -m benchmarks.operator_tables results.json  # and the tables of a sweep by op_db.py --json
"""

from __future__ import annotations

import collections
import json
import re
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from converter.backend.lowering import registry

PAGE = Path(__file__).parent.parent / "docs" / "operator-list.md"
#: A reason for the table, and how to know it in a refusal.
REASONS = {
    "A type that TensorRT lacks": r"TensorRT has no (float|complex|u?int|tensors)",
    "A sparse tensor": "dense tensor|_to_sparse",
    "The result's shape depends on values": "its result depends on|DynamicOutputShape",
    "PyTorch's own code reads a tensor's values, or cannot be traced": "CaptureError|DataDependent",
    "No rule": "(?<!embedding_renorm): no rule",  # that one is the max_norm of an embedding
    "Some arguments or types": "",
}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(set(names), key=lambda name: (name.strip("_"), name)))


def rules() -> str:
    names = (op.overloadpacket.__name__ for op in registry.BUILT_IN if op.namespace == "aten")
    return textwrap.fill(_listed(names), 110)


def sweep(results: list[dict[str, Any]]) -> str:
    statuses = ("matched", "refused", "wrong", "crashed")
    lines = [f"| dtype | entries | {' | '.join(statuses)} |", "|---" * 6 + "|"]
    for dtype in dict.fromkeys(result["dtype"] for result in results):
        counts = [sum(r["dtype"] == dtype and r["status"] == status for r in results) for status in statuses]
        lines.append(f"| {dtype} | {sum(counts)} | {' | '.join(map(str, counts))} |")
    floats, refused = [r for r in results if r["dtype"] == "float32"], collections.defaultdict(list)
    for result in floats:
        if result["status"] == "refused":
            reason = next(why for why, pattern in REASONS.items() if re.search(pattern, result["notes"][0]))
            refused[reason].append(result["name"])
    lines += ["", "| why at least one float32 sample is refused | entries |", "|---|---|"]
    lines += [f"| {reason} | {_listed(refused[reason])} |" for reason in REASONS if refused[reason]]
    return "\n".join(lines)


def filled(page: str, section: str, text: str) -> str:
    before, rest = page.split(f"<!-- generated: {section} -->\n")
    return (
        f"{before}<!-- generated: {section} -->\n\n{text}\n\n<!-- end -->{rest.split('<!-- end -->', 1)[1]}"
    )


def main() -> None:
    page = filled(PAGE.read_text(), "rules", rules())
    if sys.argv[1:]:
        page = filled(page, "sweep", sweep(json.loads(Path(sys.argv[1]).read_text())))
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
