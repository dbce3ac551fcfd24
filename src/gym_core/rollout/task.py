"""A dataset row, checked and taken apart."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any, NamedTuple, Self

from attrs import field, frozen
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gym_core import chat, items
from gym_core.checkpoint.call_sampling import CallSampling
from gym_core.conversation import Conversation
from gym_core.errors import InputError, closest, did_you_mean
from gym_core.rollout import extras, padding, prompt_rows
from gym_core.rollout.prompt_rows import PARAMS as PARAMS
from gym_core.strict_json import JsonObject

_MOST_FIELDS_LISTED = 12
_ROLES = ("system", "developer", "user", "assistant")
_ROUTING_KEYS = (PARAMS, "agent_ref", "task_source", "skills_ref")
_OTHER_SPELLINGS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "stop_sequences": "stop",
    "enable_thinking": extras.TEMPLATE_KWARGS,
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"), extras.EXTRA_BODY),
}
# The rest of the Responses API's request. They may have any value.
_UNTYPED = (
    *("background", "context_management", "conversation", "include", "max_tool_calls", "model", "moderation"),
    *("previous_response_id", "prompt", "prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
    *("service_tier", "store", "stream", "stream_options", "top_logprobs", "truncation", "user"),
)


class _Settings(BaseModel):
    """The fields of the Responses API's request that engines read, less its input."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    instructions: str | None = None
    tools: list[JsonObject] | None = None
    tool_choice: str | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    reasoning: JsonObject | None = None
    text: JsonObject | None = None
    metadata: JsonObject | None = None


@frozen
class Task:
    row: JsonObject
    """The flat row."""
    input: Conversation
    params: JsonObject
    """The request's other settings, as `checked_settings` gives them."""
    call_sampling: CallSampling | None = None
    prompt_field: str | None = field(default=None, eq=False)
    """Where the input came from, if the row's request had none."""

    @classmethod
    def from_row(cls, row: object) -> Self:
        """Check a flat, materialized or trainer's row. An `InputError` names the field at fault."""
        if not isinstance(row, dict):
            raise InputError(f"A row must be a JSON object, not {row!r:.60}.")
        if row.get(PARAMS) is None and isinstance(row.get("task_input"), dict):
            row = _flattened(row)
        if prompt_field := prompt_rows.prompt_field_of(row):
            row = prompt_rows.with_request(row, prompt_field)
        request = row.get(PARAMS)
        if request is None:
            raise InputError(_has_no_prompt(row))
        if not isinstance(request, dict):
            raise InputError(f'{PARAMS}: must be an object. It holds the prompt, as in {{"input": "What is 2+2?"}}.')
        request = padding.request_without(request)
        row = padding.stamps_without(row) | {PARAMS: request}
        params = checked_settings({key: value for key, value in request.items() if key != "input"}, f"{PARAMS}.")
        conversation = checked_input(request.get("input"), prompt_field or f"{PARAMS}.input")
        return cls(row, conversation, params, CallSampling.in_row(row), prompt_field)

    @classmethod
    def without_prompt(cls, row: JsonObject) -> Self:
        """A session sees only the row's own fields, so a server or a worker takes a row that has no request."""
        return cls(row, Conversation(), {})

    @property
    def fields(self) -> JsonObject:
        """The row's own fields, without the request and NeMo Gym's bookkeeping."""
        return {
            key: value for key, value in self.row.items() if key not in _ROUTING_KEYS and not key.startswith("_ng_")
        }

    def as_sampled(self, params: JsonObject) -> JsonObject:
        """A call's settings, under the values that a trainer has put on the row."""
        return self.call_sampling.applied_to(params) if self.call_sampling else params

    def row_with(self, params: JsonObject) -> JsonObject:
        """The row with its request in Responses form, under these settings."""
        return self.row | {PARAMS: {"input": list(self.input), **extras.portable(params)}}

    def typed(self, model: type[BaseModel]) -> BaseModel:
        """The row's own fields as `model`. A field that nearly spells an absent optional one is refused."""
        fields = self.fields
        known = {info.alias or name for name, info in model.model_fields.items()}
        if model.model_config.get("extra") == "forbid":  # That is for misspelt fields, and these are the trainer's.
            unasked = set(prompt_rows.TRAINER_FIELDS) - known
            fields = {key: value for key, value in fields.items() if key not in unasked}
        given = {key for key, value in fields.items() if value is not None}
        unknown = given - known - model.model_fields.keys()
        try:
            typed = padding.validated_without(fields, model)
        except ValidationError as error:
            raise InputError(_described(error, unknown, known)) from None
        _check_spelling(frozenset(unknown), frozenset(known - fields.keys()))
        return typed


@lru_cache(maxsize=64)  # The rows of a file have much the same fields, and the search is slow.
def _check_spelling(unknown: frozenset[str], absent: frozenset[str]) -> None:
    for key in sorted(unknown):
        if meant := closest(key, absent, cutoff=0.85):
            raise InputError(f"{key}: unknown field. Did you mean {meant!r}? If not, give {meant!r} too.")


def with_prompt_from(row: Any, name: str) -> Any:
    """The row with its field `name` as the input of its request. What is no row is left for `Task` to refuse."""
    if not isinstance(row, dict):
        return row
    if name not in row:
        raise InputError(f"{name}: missing, and it is to hold the prompt.{did_you_mean(name, row) or _listed(row)}")
    if row[name] in (None, ""):
        raise InputError(_is_empty(name))
    if not isinstance(row[name], str | list):
        raise InputError(f"{name}: must be a string or a list of messages, not {row[name]!r:.60}.")
    return prompt_rows.with_request(row, name)


def checked_settings(settings: Mapping[str, Any], where: str = "") -> JsonObject:
    """Responses API settings in the form that engines get."""
    return extras.without_any_nulls(_checked_with_nulls(settings, where)) if settings else {}


def changed_settings(params: JsonObject, changes: Mapping[str, Any]) -> JsonObject:
    """Checked settings with some replaced, or removed by None."""
    if extras.EXTRA_BODY in changes and changes[extras.EXTRA_BODY] is None:
        switches = {name: value for name, value in params.get(chat.EXTRA, {}).items() if name in extras.SWITCHES}
        params = params | {chat.EXTRA: switches}
    return extras.merged(params, _checked_with_nulls(changes, ""))


def _checked_with_nulls(settings: Mapping[str, Any], where: str) -> JsonObject:
    checked = extras.gathered(settings, where)
    try:
        _Settings.model_validate(
            {name: value for name, value in checked.items() if name not in (chat.EXTRA, *_UNTYPED)}
        )
    except ValidationError as error:
        known = ["input", *_Settings.model_fields, *_UNTYPED, *extras.NAMES]
        raise InputError(_described(error, (), known, where)) from None
    if not isinstance((checked.get("text") or {}).get("format") or {}, dict):
        raise InputError(f"{where}text.format: must be an object with a 'type'.")
    if checked.get("tools"):
        checked["tools"] = [chat.tool_from_chat(tool) for tool in checked["tools"]]
        for index, tool in enumerate(checked["tools"]):
            if "type" not in tool or (tool["type"] == "function" and not isinstance(tool.get("name"), str)):
                raise InputError(f"{where}tools.{index}: a tool needs a 'type', and a function needs a 'name'.")
    return checked


class CheckedInput(NamedTuple):
    """An input as it came, and as a conversation."""

    given: list[Any]
    conversation: Conversation


def checked_input(given: object, name: str, earlier: CheckedInput | None = None) -> Conversation:
    """If it begins with an `earlier` input, only the rest costs time."""
    if not isinstance(given, str | list):
        raise InputError(f"{name}: must be a string or a list of messages, not {given!r:.60}.")
    entries = [items.user_message(given)] if isinstance(given, str) else given
    if not (earlier and entries[: len(earlier.given)] == earlier.given):
        earlier = CheckedInput([], Conversation())
    conversation, replied = earlier.conversation.take_reply(entries[len(earlier.given) :])
    known = len(earlier.given) + replied
    for index in range(len(earlier.given), known):
        _check_if_message(entries[index], f"{name}.{index}")
    for index, entry in enumerate(entries[known:], known):
        where, before = f"{name}.{index}", len(conversation)
        try:
            conversation += (entry,)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        for item in conversation[before:]:
            _check_if_message(item, where)
    return conversation


def _check_if_message(item: items.Item, where: str) -> None:
    if items.kind_of(item) != "message":
        return
    role = item.get("role")
    if role not in _ROLES:
        raise InputError(f"{where}.role: {role!r} is not one of {_ROLES}.{did_you_mean(str(role), _ROLES)}")
    if "content" not in item:
        raise InputError(f"{where}.{_missing('content', item)}")
    if not isinstance(item["content"], str | list):
        raise InputError(f"{where}.content: must be a string or a list of parts.")


def _flattened(row: JsonObject) -> JsonObject:
    task_input = dict(row["task_input"])
    data = task_input.pop("task_data", None) or {}
    if not isinstance(data, dict):
        raise InputError("task_input.task_data: must be an object.")
    stamps = {key: value for key, value in row.items() if key not in ("task_id", "task_input")}
    stamps = {key: value for key, value in stamps.items() if value is not None or key not in (*data, *task_input)}
    return {**data, **task_input, **stamps, "_ng_task_id": row.get("task_id")}


def _has_no_prompt(row: JsonObject) -> str:
    for name in prompt_rows.PROMPT_FIELDS:
        if name in row:
            return _is_empty(name)
    if closest(PARAMS, row.keys() - {PARAMS}):
        return _missing(PARAMS, row.keys() - {PARAMS})
    return (
        f"{PARAMS}: missing, and so are prompt and messages.{_listed(row)} "
        "Rename the field that holds the prompt, or name that field with --prompt-field."
    )


def _is_empty(name: str) -> str:
    return f"{name}: it is empty. Fill it in, or remove the row."


def _listed(row: JsonObject) -> str:
    names = ", ".join(f"{name!r:.40}" for name in islice(row, _MOST_FIELDS_LISTED))
    return f" The row has {names or 'no fields'}{', and more' if len(row) > _MOST_FIELDS_LISTED else ''}."


def _missing(name: str, present: Iterable[str]) -> str:
    misspelt = closest(name, present)
    return f"{name}: missing." + (f" The row has {misspelt!r}; did you mean {name!r}?" if misspelt else "")


def _described(error: ValidationError, unknown: Iterable[str], known: Iterable[str], where: str = "") -> str:
    faults = []
    for fault in error.errors():
        path = ".".join(map(str, fault["loc"]))
        if fault["type"] == "missing":
            faults.append(where + _missing(path, unknown))
        elif fault["type"] == "extra_forbidden":
            faults.append(f"{where}{path}: unknown field.{did_you_mean(_OTHER_SPELLINGS.get(path, path), known)}")
        else:
            faults.append(f"{where}{path or 'row'}: {fault['msg']}, not {fault['input']!r:.60}.")
    return " ".join(faults)
