"""The examples in each release's manual still run. Its recipes are today's, which `test_recipes.py` runs."""

import pytest

from tests.released import DATA, SECOND
from tests.test_docs import RECIPES, examples, run

PAGES = [page for release in (DATA, SECOND) for page in sorted((release / "manual").iterdir())]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.stem != "recipes"],
    ids=lambda page: f"{page.parts[-3]}-{page.stem}",
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run([page.read_text()], page.name)


def test_each_released_recipe_is_still_in_the_manual():
    released = (SECOND / "manual" / "recipes.txt").read_text()
    today = "".join(examples(RECIPES))
    assert [line for line in released.splitlines() if line not in today] == []
