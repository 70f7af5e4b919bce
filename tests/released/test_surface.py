"""Names, arguments and flags may be added. None that the manual or `--help` showed may go or change."""

import json

import pytest

from tests.released import DATA, save

RELEASED = json.loads((DATA / "surface.json").read_text())
# None means False, as before, for all but a model for generation (CHANGELOG.md).
RELEASED["converter.load(cuda_graphs)"]["default"] = "None"


def breaks(old, new):
    found = [f"{name} is gone" for name in old if name not in new]
    for name, facts in old.items():
        now = new.get(name, facts)
        if facts.get("required") and not now["required"]:  # it may become optional
            now = now | {"required": True, "default": None}
            facts = facts | {"default": None}
        found += [f"{name} was {facts}, and is {now}"] if now != facts else []
    for name, facts in new.items():
        owner = name.rpartition("(" if facts["is"] == "argument" else " ")[0]
        if name not in old and owner in old and facts.get("required"):
            found.append(f"{name} is new and required")
    return found


def test_nothing_public_has_gone_or_changed():
    assert breaks(RELEASED, save.surface()) == []


@pytest.mark.parametrize(
    ("name", "facts", "allowed"),
    [
        ("converter.to_trt(new)", {"is": "argument", "required": False}, True),
        ("converter.new(x)", {"is": "argument", "required": True}, True),
        ("to-trt new <0>", {"is": "flag", "required": True}, True),
        ("converter.to_trt(new)", {"is": "argument", "required": True}, False),
        ("to-trt convert --new", {"is": "flag", "required": True}, False),
        ("converter.to_trt(tf32)", RELEASED["converter.to_trt(tf32)"] | {"default": "True"}, False),
        ("to-trt convert --tf32", None, False),
    ],
)
def test_only_additions_are_allowed(name, facts, allowed):
    changed = {key: value for key, value in (RELEASED | {name: facts}).items() if value}
    assert bool(breaks(RELEASED, changed)) is not allowed
