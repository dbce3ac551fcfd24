"""Rows and results that have been through a table mean what they meant before."""

import json

import pytest
from pydantic import BaseModel, ConfigDict, StrictInt

from gym_core import InputError
from gym_core.rollout.results import as_written, comparable, indices_in, task_of
from gym_core.rollout.task import PARAMS, Task


def as_table(column):
    """The values with one shape, as Arrow gives them to pandas."""
    present = [each for each in column if each is not None]
    if present and all(isinstance(each, dict) for each in present):
        keys = dict.fromkeys(key for each in present for key in each)
        members = {key: iter(as_table([each.get(key) for each in present])) for key in keys}
        return [None if each is None else {key: next(members[key]) for key in keys} for each in column]
    if present and all(isinstance(each, list) for each in present):
        members = iter(as_table([member for each in present for member in each]))
        return [None if each is None else [next(members) for _ in each] for each in column]
    has_floats = any(each is None or type(each) is float for each in column)
    return [float(each) if has_floats and type(each) is int else each for each in column]


def function(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})
    return {"name": name, "parameters": parameters}


def called(name, **arguments):
    made = {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "tool_call_id": name, "content": "12"}]


NULLABLE = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
WEATHER = function("weather", ["day"], day=NULLABLE, size={"type": "integer", "default": 3}, unit={"enum": ["C", None]})
CONVERT = function("convert", size={"type": "integer", "minimum": 1}, default={"type": "string", "maxLength": 9})
PARTS = [{"type": "input_text", "text": "Look."}, {"type": "input_image", "image_url": "data:,"}]
REQUESTS = [
    {
        "input": [
            {"role": "user", "content": "Go."},
            *called("weather", day=None, size=2),
            *called("convert", unit="F"),
        ],
        "tools": [{"type": "function", "function": WEATHER}, {"type": "function", **CONVERT, "strict": True}],
        "max_output_tokens": 64,
        "text": {"format": {"type": "json_object"}},
    },
    {
        "input": [{"role": "user", "content": PARTS}, {"type": "reasoning", "summary": [PARTS[0]]}],
        "tools": [{"type": "function", **CONVERT}, {"type": "function", **WEATHER, "description": "Ask."}],
        "text": {"format": {"type": "json_schema", "name": "a", "schema": CONVERT["parameters"]}},
    },
]


@pytest.mark.parametrize("index", range(2))
def test_padded_row_is_the_clean_one(index):
    rows = [{PARAMS: REQUESTS[0], "_ng_task_index": 3}, {PARAMS: REQUESTS[1]}]
    padded = Task.from_row(as_table(rows)[index])
    assert json.dumps(padded.row, sort_keys=True) == json.dumps(rows[index], sort_keys=True)


def test_clean_row_keeps_its_nulls():
    tool = {"type": "function", **function("find", text={"type": "string", "default": None}), "strict": None}
    row = {
        PARAMS: {"input": [{"role": "user", "content": "Go."}, *called("find", text=None)], "tools": [tool]},
        "a": None,
    }
    assert Task.from_row(row).row == row


class Limits(BaseModel):
    model_config = ConfigDict(extra="forbid")
    most: StrictInt = 5


class Fields(BaseModel):
    answer: int | None
    level: int = 1
    levels: list[Limits] | str = ""
    weights: dict[str, float] = {}


def test_null_that_a_task_model_refuses_counts_as_absent():
    fields = {"level": None, "levels": [{"most": None, "other": None}, {"most": 2.0}], "weights": {"a": None, "b": 1}}
    typed = Task.from_row({PARAMS: {"input": ""}, "answer": None, **fields}).typed(Fields)
    assert typed == Fields(answer=None, levels=[Limits(), Limits(most=2)], weights={"b": 1})
    with pytest.raises(InputError, match="level: Input should be a valid integer"):
        Task.from_row({PARAMS: {"input": ""}, "answer": 1, "level": 1.5}).typed(Fields)


def test_padded_result_is_read_as_the_clean_one():
    output = [{"type": "function_call", "name": "a", "arguments": "{}"}, {"role": "assistant", "content": PARTS[:1]}]
    common = {PARAMS: {"input": "Go."}, "response": {"output": output}, "reward": 1.0, "a": 1, "b": 2}
    first = common | {"_ng_task_index": 3, "_gym_seed": 7, "_gym_task_fields": {"a": 0}}
    padded = as_written(as_table([first, common | {"_gym_task_fields": {"b": 0}, "c": 1}])[0])
    assert indices_in(padded, 0)[0] == "3"
    assert task_of(padded).fields == {"a": 0, "b": 2, "c": None}
    assert json.dumps(comparable(padded), sort_keys=True) == json.dumps(comparable(first), sort_keys=True)
