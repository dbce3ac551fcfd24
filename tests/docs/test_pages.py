"""What holds for every page of the manual."""

import ast
import re
from functools import cache

import pytest

from support.docs import PAGES, ROOT, example, examples_on


@cache
def examples_in_tests():
    taken = set()
    for file in ROOT.glob("tests/**/*.py"):
        source = file.read_text()
        if file.name == "test_pages.py" or ("support.docs" not in source and file.name != "docs.py"):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "example":
                page, words = map(ast.literal_eval, node.args)
                taken.add((page, example(page, words)))
    return taken


@pytest.mark.parametrize("page", PAGES)
def test_each_example_has_a_test(page):
    assert [text for text in examples_on(page) if (page, text) not in examples_in_tests()] == []


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
    assert (ROOT / page).read_text().count("```") % 2 == 0


def test_each_promise_names_tests_that_exist():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/promises.md").read_text()))
    written = {name for file in ROOT.glob("tests/**/*.py") for name in re.findall(r"def (test_\w+)", file.read_text())}
    assert named and not named - written
