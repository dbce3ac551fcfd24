"""From the cells of a table to the values of a task.

A table has a cell for each column in each row, so it cannot leave a field out: an empty cell or a null stands for
that. In a CSV or TSV file every cell is text, and only the environment's `task` model can say that 007 is a number.
Nothing is guessed from how a cell looks.
"""

import re
from collections.abc import Collection
from functools import cache, lru_cache
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from gym_core import strict_json
from gym_core.errors import InputError
from gym_core.rollout.prompt_rows import PARAMS, PROMPT_FIELDS
from gym_core.strict_json import JsonObject

OBJECT_COLUMNS = (PARAMS, "task_input", "extra_info", "reward_model", "agent_ref")
"""Their cells hold JSON, whatever the task's model is."""

_REQUESTS = (PARAMS, "task_input")  # Some of their nulls have a meaning, which `padding` knows.
_WHOLE_NUMBER = re.compile(r"[-+]?[0-9]+(\.00?)?")
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+")
_WITH_SEPARATORS = re.compile(r"[-+]?[0-9]+([,.'\s][0-9]+)+")
_COUNT_OF_DAYS = re.compile(r"[0-9]{1,5}(\.[0-9]+)?")
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)


class _Type:
    def __init__(self, annotation: Any) -> None:
        self._adapter = TypeAdapter[Any](annotation)
        self.is_a_date = not self.takes("text") and (self.takes("2000-01-01") or self.takes("2000-01-01T00:00:00Z"))

    def takes(self, value: Any) -> bool:
        """As it is, with no conversion."""
        try:
            self._adapter.validate_json(strict_json.dumps(value), strict=True)
        except Exception:  # An author's validator may raise anything at a value that is only tried.
            return False
        return True


def plain_name(column: str) -> str:
    """People head the column of `expected_count` with Expected Count."""
    return "_".join(column.casefold().replace("-", " ").split())


def with_field_names(row: JsonObject, model: type[BaseModel] | None, prompt_field: str | None) -> JsonObject:
    """Each column that differs from a wanted field only in case or spaces gets that field's name."""
    return dict(zip(_field_names(tuple(row), model, prompt_field), row.values(), strict=True))


@lru_cache(maxsize=16)
def _field_names(columns: tuple[str, ...], model: type[BaseModel] | None, prompt_field: str | None) -> list[str]:
    declared = [field.alias or name for name, field in model.model_fields.items()] if model else []
    wanted = [*declared, *([prompt_field] if prompt_field else PROMPT_FIELDS)]
    names = list(columns)
    for field in wanted:
        spellings = [name for name in names if name not in wanted and plain_name(name) == plain_name(field)]
        if field not in names and len(spellings) == 1:
            names[names.index(spellings[0])] = field
    return names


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
        elif isinstance(cell, str) and name in types:
            try:
                converted[name] = _value_in(cell, types[name])
            except ValueError as error:
                raise InputError(f"{name}: {cell!r:.60} {error}.") from None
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
def _types_of(model: type[BaseModel]) -> dict[str, _Type]:
    types = {}
    for name, field in model.model_fields.items():
        try:
            types[field.alias or name] = _Type(field.annotation)
        except PydanticUserError:  # A type of the author's own, whose validator gets the text.
            continue
    return types


def _value_in(cell: str, wanted: _Type) -> Any:
    """Text that spells nothing stays, for the model to convert or to refuse."""
    text = cell.strip()
    if _COUNT_OF_DAYS.fullmatch(text) and wanted.is_a_date:  # pydantic would take it for seconds since 1970.
        raise ValueError("is a spreadsheet's count of days. Write the date as in 2024-12-31")
    if wanted.takes(cell):
        return cell
    if text.lower() in ("", "nan"):
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true" if wanted.takes(True) else text
    if _WHOLE_NUMBER.fullmatch(text):
        return int(text.partition(".")[0])
    try:
        value = strict_json.loads(text)
    except ValueError:
        if _INFINITY.fullmatch(text) or (_WITH_SEPARATORS.fullmatch(text) and wanted.takes(1)):
            raise ValueError("is no plain number. Write it as in 1234.5, with no mark between thousands") from None
        return text
    if isinstance(value, float) and not wanted.takes(value) and wanted.takes(1):
        # 1.000 may be a thousand, and 1.23457E+18 is what a spreadsheet leaves of a long id.
        raise ValueError("is not clearly a whole number. Write it with digits alone")
    return value
