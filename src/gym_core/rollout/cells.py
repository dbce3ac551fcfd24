"""From the cells of a table to the values of a task.

A table has a cell for each column in each row, so it cannot leave a field out: an empty cell or a null stands for
that. In a CSV or TSV file every cell is text, and only the environment's `task` model can say that 007 is a number.
Nothing is guessed from how a cell looks.
"""

import re
from collections.abc import Collection
from functools import cache
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from gym_core import strict_json
from gym_core.errors import InputError
from gym_core.rollout.prompt_rows import PARAMS
from gym_core.strict_json import JsonObject

OBJECT_COLUMNS = (PARAMS, "task_input", "extra_info", "reward_model", "agent_ref")
"""Their cells hold JSON, whatever the task's model is."""

_REQUESTS = (PARAMS, "task_input")  # Some of their nulls have a meaning, which `padding` knows.
_WHOLE_NUMBER = re.compile(r"[-+]?[0-9]+(\.00?)?")
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+")


def object_in(name: str, cell: str) -> Any:
    if not cell.strip():
        return None
    try:
        return strict_json.loads(cell)
    except ValueError:
        raise InputError(f"{name}: {cell!r:.60} is not JSON. Write it with json.dumps, or use Parquet.") from None


def from_text(row: JsonObject, model: type[BaseModel] | None, columns: Collection[str]) -> JsonObject:
    """An empty cell becomes a null. One that `model` does not take as text becomes the value that it spells."""
    types = _types_of(model) if model else {}
    converted = dict(row)
    for name in columns:
        cell = row[name]
        if cell == "":
            converted[name] = None
        elif isinstance(cell, str) and name in types and not _fits(types[name], cell):
            converted[name] = _value_in(name, cell.strip(), types[name])
    return converted


def numbers_in(row: JsonObject) -> list[str]:
    """The fields whose text spells a number."""
    return [name for name, cell in row.items() if isinstance(cell, str) and _NUMBER.fullmatch(cell)]


def without_empty(row: JsonObject, model: type[BaseModel] | None) -> JsonObject:
    """With no null member at any depth, except where `model` requires a field."""
    bare = {name: value if name in _REQUESTS else _bare(value) for name, value in row.items() if value is not None}
    if model is None or bare == row:
        return bare
    try:
        model.model_validate_json(strict_json.dumps(bare))
    except ValidationError as error:
        for fault in error.errors():
            if fault["type"] == "missing":
                _put_null_back(row, bare, fault["loc"])
    return bare


def _bare(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _bare(each) for name, each in value.items() if each is not None}
    return [_bare(each) for each in value] if isinstance(value, list) else value


def _put_null_back(padded: Any, bare: Any, location: tuple[Any, ...]) -> None:
    *path, name = location
    for part in path:  # It also names the members of unions, which are no part of the value.
        if (isinstance(bare, dict) and part in bare) or (isinstance(bare, list) and part in range(len(bare))):
            padded, bare = padded[part], bare[part]
    if isinstance(bare, dict) and name in padded:
        bare.setdefault(name, None)


@cache
def _types_of(model: type[BaseModel]) -> dict[str, TypeAdapter[Any]]:
    types: dict[str, TypeAdapter[Any]] = {}
    for name, field in model.model_fields.items():
        try:
            types[field.alias or name] = TypeAdapter(field.annotation or Any)
        except PydanticUserError:  # A type of the author's own, whose validator gets the text.
            continue
    return types


def _fits(wanted: TypeAdapter[Any], value: Any) -> bool:
    try:
        wanted.validate_json(strict_json.dumps(value), strict=True)
    except ValidationError:
        return False
    return True


def _value_in(name: str, text: str, wanted: TypeAdapter[Any]) -> Any:
    """Text that spells nothing stays, for the model to convert or to refuse."""
    if not text:
        return None
    if text.lower() in ("true", "false"):
        value: Any = text.lower() == "true"
        return value if _fits(wanted, value) else text
    if _WHOLE_NUMBER.fullmatch(text) and len(text) < 1000:
        return int(text.partition(".")[0])
    try:
        value = strict_json.loads(text)
    except ValueError:
        return text
    if isinstance(value, float) and value.is_integer() and not _fits(wanted, value):
        # 1.000 may be a thousand, and 1.23457E+18 is what a spreadsheet leaves of a long id.
        raise InputError(f"{name}: it is not clear which whole number {text!r:.60} is. Write it with digits alone.")
    return value
