"""A run as a table: its rows, and the one type that each column needs."""

from enum import Enum
from typing import Any

from attrs import define, field

from gym_core import items, strict_json, unicode
from gym_core.errors import InputError
from gym_core.rollout.results import ONLY_OF_A_VERDICT, TASK, fields_in, only_task_fields_in
from gym_core.rollout.task import PARAMS
from gym_core.seeing.entries import items_in
from gym_core.seeing.rollout_view import countable
from gym_core.seeing.standing import said_in, status_of
from gym_core.strict_json import JsonObject

_EXACT_AS_FLOAT = 2**53


class Kind(Enum):
    TRUTH = "truth"
    INTEGER = "integer"
    LONG_INTEGER = "an integer that no float holds"
    NUMBER = "number"
    TEXT = "text"
    """Any other value is its JSON here."""
    EMPTY_LIST = "empty list"
    INTEGERS = "integers"
    NUMBERS = "numbers"


_WIDER = {
    frozenset({Kind.INTEGER, Kind.NUMBER}): Kind.NUMBER,
    frozenset({Kind.INTEGER, Kind.LONG_INTEGER}): Kind.LONG_INTEGER,
    frozenset({Kind.INTEGERS, Kind.NUMBERS}): Kind.NUMBERS,
    frozenset({Kind.EMPTY_LIST, Kind.INTEGERS}): Kind.INTEGERS,
    frozenset({Kind.EMPTY_LIST, Kind.NUMBERS}): Kind.NUMBERS,
}

# Every table has these, so that those of two runs can be joined.
_INDICES = {"task_index": Kind.INTEGER, "rollout_index": Kind.INTEGER}
OF_ROLLOUTS = _INDICES | {
    "status": Kind.TEXT,
    "reward": Kind.NUMBER,
    "masked_reward": Kind.NUMBER,
    "failure_kind": Kind.TEXT,
    "failure_stage": Kind.TEXT,
    "failure_message": Kind.TEXT,
    "truncated": Kind.TEXT,
    "input_tokens": Kind.INTEGER,
    "output_tokens": Kind.INTEGER,
    "input_text": Kind.TEXT,
    "output_text": Kind.TEXT,
}
TRANSCRIPT = {PARAMS: Kind.TEXT, "response": Kind.TEXT}
OF_TRAINING_ROWS = _INDICES | {
    "branch": Kind.INTEGER,
    "reward": Kind.NUMBER,
    "untrainable": Kind.TEXT,
    "prompt_len": Kind.INTEGER,
    "token_ids": Kind.INTEGERS,
    "token_mask": Kind.INTEGERS,
    "logprobs": Kind.NUMBERS,
    "weight_version_spans": Kind.TEXT,
    "calls": Kind.TEXT,
}


def row_of_result(result: Any) -> JsonObject:
    """A masked reward has a column of its own, so that the mean of `reward` is the run's."""
    status, reward = status_of(result)
    if status == "failed":
        return row_of_failure(result)
    response = countable(said_in(result))
    row = _indices_of(result) | {
        "status": status,
        "masked_reward" if status == "masked" else "reward": reward,
        "failure_kind": result.get("failure_kind"),
        "failure_message": result.get("failure_reason"),
        "truncated": response.truncated,
        "input_tokens": response["usage"].get("input_tokens"),
        "output_tokens": response["usage"].get("output_tokens"),
        "input_text": _question_in(result),
        "output_text": response.output_text,
    }
    return row | _own_fields_of(result) | {name: result.get(name) for name in TRANSCRIPT}


def row_of_failure(failure: Any) -> JsonObject:
    """With its task, so that a table can say which kinds of task fail."""
    row = _indices_of(failure) | {
        "status": "failed",
        "failure_kind": failure.get("failure_kind") or failure.get("_ng_failure_class"),
        "failure_stage": failure.get("_ng_failure_stage"),
        "failure_message": failure.get("_ng_failure_message") or failure.get("failure_reason"),
    }
    task = failure[TASK] if isinstance(failure.get(TASK), dict) else {}
    fields = {_column_of(name): value for name, value in fields_in(task).items() if name not in ONLY_OF_A_VERDICT}
    return row | fields | {"input_text": _question_in(task), PARAMS: task.get(PARAMS)}


def row_of_training_row(line: Any) -> JsonObject:
    return _indices_of(line) | {name: value for name, value in line.items() if not name.startswith("_ng_")}


def _indices_of(line: Any) -> JsonObject:
    if not isinstance(line, dict):
        raise InputError("It is not a JSON object. Run the same command again, which writes the file anew.")
    return {name: line.get(f"_ng_{name}") for name in _INDICES}


def _question_in(row: JsonObject) -> str | None:
    request = row.get(PARAMS)
    prompt = items_in(request.get("input")) if isinstance(request, dict) else []
    questions = [item for item in prompt if item.get("role") == "user"]
    return items.text_of(questions[-1].get("content")) if questions else None


def _column_of(name: str) -> str:
    return f"field/{name}" if name in OF_ROLLOUTS else name


def _own_fields_of(result: JsonObject) -> JsonObject:
    """The task's and the verifier's."""
    own: JsonObject = {}
    for name, value in fields_in(result).items():
        if name in ONLY_OF_A_VERDICT and isinstance(value, dict):
            own |= {f"{name}/{part}": reward for part, reward in value.items()}
        elif name not in ("reward", "failure_kind", "failure_reason"):
            own[_column_of(name)] = value
    of_the_task = only_task_fields_in(result)
    return own | ({"field/reward": of_the_task["reward"]} if "reward" in of_the_task else {})


@define
class Columns:
    """Those of the rows so far, each with the narrowest kind that loses nothing."""

    _first: dict[str, Kind]
    _last: dict[str, Kind] = field(factory=dict)
    _found: dict[str, Kind | None] = field(init=False)

    def __attrs_post_init__(self) -> None:
        self._found = {**self._first, **self._last}

    def add(self, row: JsonObject) -> None:
        for name, value in row.items():
            known = self._found.setdefault(name, None)
            if value is not None and known is not Kind.TEXT and (kind := _kind_of(value)) is not known:
                self._found[name] = kind if known is None else _WIDER.get(frozenset({known, kind}), Kind.TEXT)

    def kinds(self) -> dict[str, Kind]:
        """The others are in the order of their names, since rollouts end in any order."""
        others = sorted(self._found.keys() - self._first.keys() - self._last.keys())
        return {name: self._found[name] or Kind.TEXT for name in (*self._first, *others, *self._last)}


def as_text(value: Any) -> str:
    return unicode.valid(value) if isinstance(value, str) else strict_json.dumps(value).decode()


def _kind_of(value: Any) -> Kind:
    if isinstance(value, bool):
        return Kind.TRUTH
    if isinstance(value, float):
        return Kind.NUMBER
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return Kind.INTEGER if abs(value) <= _EXACT_AS_FLOAT else Kind.LONG_INTEGER
    return _kind_of_list(value) if isinstance(value, list) else Kind.TEXT


def _kind_of_list(values: list[Any]) -> Kind:
    types = set(map(type, values))
    if not types:
        return Kind.EMPTY_LIST
    if not types <= {int, float} or (int in types and max(map(abs, values)) > _EXACT_AS_FLOAT):
        return Kind.TEXT
    return Kind.NUMBERS if float in types else Kind.INTEGERS
