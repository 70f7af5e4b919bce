"""The manual's Python examples run, and its links lead somewhere."""

import linecache
import re
from pathlib import Path

import pytest

from converter.backend.lowering import registry

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: These need models and a device, which `test_recipes.py` gives them.
RECIPES = ROOT / "docs" / "recipes.md"
BLOCK = re.compile(r"(<!-- not run:.*-->\n+)?^```python\n((?s:.*?))^```", re.MULTILINE)


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples(page):
    return [code for excused, code in BLOCK.findall(page.read_text()) if not excused]


def run(blocks, name):
    registry.load_plugins()
    rules, namespace = dict(registry.RULES), {"__name__": "example"}
    try:
        for index, code in enumerate(blocks):  # with their source known, as a notebook's cells are
            file = f"{name}[{index}]"
            linecache.cache[file] = len(code), None, code.splitlines(True), file
            exec(compile(code, file, "exec"), namespace)
    finally:
        registry.RULES.update(rules)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p) and p != RECIPES], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(examples(page), page.name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    def leads(path, anchor):
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    assert [link for link in links if not leads(*link)] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
