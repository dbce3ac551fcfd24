"""From a table's row to a task. tests/adapters/test_row_formats.py reads the files."""

import json

import pytest
from pydantic import BaseModel

from gym_core.rollout.cells import from_text, without_empty
from gym_core.rollout.prompt_rows import PARAMS, with_request

TOOLS = [{"type": "function", "name": "add"}]


class Limit(BaseModel):
    most: int | None


class Task(BaseModel):
    count: int | None = None
    limit: Limit | int = 0
    size: int = 0


@pytest.mark.parametrize(
    ("cell", "offered"), [(json.dumps(TOOLS), {"tools": TOOLS}), ('["saw"]', {}), ("a hammer and a saw", {})]
)
def test_tools_in_a_text_cell_are_offered_only_if_they_are_function_schemas(cell, offered):
    row = {"prompt": "Hi", "tools": cell}
    assert with_request(row, "prompt") == row | {PARAMS: {"input": "Hi", **offered}}


@pytest.mark.parametrize(("cell", "value"), [(" ", None), ("NaN", None), ("007", 7), ("seven", "seven")])
def test_a_cell_for_a_number_is_converted_only_if_it_spells_one_or_nothing(cell, value):
    assert from_text({"count": cell}, Task, ["count"]) == {"count": value}


def test_a_null_stays_only_where_a_member_of_a_union_requires_the_field():
    row = {"limit": {"most": None, "least": None}, "size": None}
    assert without_empty(row, Task) == {"limit": {"most": None}}
