"""From the values that an environment makes to JSON: its state, its tools' results and its verdict.

State must come back exactly. What a model or a reader gets is plain JSON and valid text.
"""

import dataclasses
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel, RootModel, ValidationError
from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from gym_adapters.environments import tagged
from gym_core import strict_json, tool_results, unicode
from gym_core.rollout.outcome import verdict_from
from gym_core.strict_json import JsonObject

_TAGGED = "_gym_tagged"
"""The only key of a state that is saved in tagged form."""
_TAGGED_START = f'{{"{_TAGGED}":'.encode()

_NOT_JSON = (PydanticSerializationError, TypeError, ValueError)


def tool_output(result: object) -> str:
    if isinstance(result, str):
        return tool_results.from_text(unicode.valid(result))
    try:
        encoded = to_json(result, fallback=strict_json.plain)
    except _NOT_JSON:
        encoded = to_json(_readable(result), fallback=strict_json.plain)
    return tool_results.from_json(encoded.decode())


def plain_verdict(returned: object) -> JsonObject:
    verdict: JsonObject = to_jsonable_python(_readable(verdict_from(returned)), fallback=strict_json.plain)
    return verdict


def dump_state(state: object, model: type[BaseModel]) -> tuple[bytes, BaseModel]:
    """`state` as JSON, and as a recovery would get it. A difference would change the rollout, and is refused."""
    if not isinstance(state, model):
        raise TypeError(f"self.state must be a {model.__name__}, not {type(state).__name__}; set it in seed()")
    fields = state.model_dump(round_trip=True, warnings=False, by_alias=False)
    is_tagged = tagged.any_needs_tags([fields])
    try:
        saved = _dump_tagged(fields) if is_tagged else to_json(fields, inf_nan_mode="constants")
    except _NOT_JSON:
        _name_unsavable(fields)
        raise
    try:
        restored = load_state(saved, model)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, ("state", *fault["loc"])))
        raise TypeError(f"{where} could not be restored: {fault['msg']}; give it a value of its type") from None
    with suppress(ValueError):  # Arrays, as in a private attribute, have no single answer.
        if not is_tagged and restored == state:
            return saved, restored
    after = fields_of(restored) or {}
    for name, value in (fields_of(state) or {}).items():
        if not _is_same(value, after.get(name)):
            raise TypeError(
                f"state.{name} is {value!r:.100} but would be restored as {after.get(name)!r:.100}; "
                "make it a field with an exact type"
            )
    return saved, restored


def load_state(saved: bytes, model: type[BaseModel]) -> BaseModel:
    if not saved.startswith(_TAGGED_START):
        return model.model_validate_json(saved, by_alias=False, by_name=True)
    encoded = strict_json.loads(saved)[_TAGGED]
    fields = tagged.decode(encoded)
    validate = partial(model.model_validate, strict=False, by_alias=False, by_name=True)
    try:
        validated = validate(fields)
    except ValidationError:  # Some types refuse a NumPy number whose value they take, as `int` does a large uint64.
        validated = validate(tagged.decode(tagged.with_plain_numbers(encoded)))
    state: BaseModel = _with_numpy(validated, fields)
    return state


def dump_exported(exported: object) -> bytes:
    """What an `export_state` or `export_snapshot` hook returned."""
    return _dump_tagged(exported) if tagged.any_needs_tags([exported]) else strict_json.dumps(exported)


def load_exported(saved: bytes) -> Any:
    value = strict_json.loads(saved)
    return tagged.decode(value[_TAGGED]) if saved.startswith(_TAGGED_START) else value


def _dump_tagged(value: object) -> bytes:
    return strict_json.dumps({_TAGGED: tagged.encode(value)})


def _name_unsavable(fields: object) -> None:
    for name, value in fields.items() if isinstance(fields, dict) else [("root", fields)]:
        try:
            tagged.encode(value) if tagged.any_needs_tags([value]) else to_json(value)
        except _NOT_JSON as error:
            raise TypeError(
                f"state.{name} cannot be saved: {error}. Keep plain or NumPy values in it, "
                "or write export_state and restore_state"
            ) from None


def fields_of(value: Any) -> dict[str, Any] | None:
    """Of a model or a dataclass."""
    if isinstance(value, BaseModel):
        return vars(value) | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _with_numpy(validated: Any, saved: Any) -> Any:
    """Put back the NumPy values that validation has made plain. A float32 does not add up as a float does."""
    if tagged.is_numpy(saved):
        return saved
    if isinstance(validated, RootModel):
        saved = {"root": saved}
    if isinstance(saved, dict) and (attributes := fields_of(validated)):
        for name in saved.keys() & attributes.keys():
            if (value := _with_numpy(attributes[name], saved[name])) is not attributes[name]:
                object.__setattr__(validated, name, value)  # It may be frozen, or validate what is assigned.
    elif isinstance(saved, dict) and isinstance(validated, dict) and len(saved) == len(validated):
        members = dict(map(_with_numpy, validated.items(), saved.items()))
        validated.clear()
        validated.update(members)
    elif isinstance(saved, set | frozenset) and saved == validated:
        return type(validated)(saved)
    elif _are_sequences(validated, saved):
        members_in_order = list(map(_with_numpy, validated, saved))
        if isinstance(validated, tuple):
            return getattr(validated, "_make", tuple)(members_in_order)  # A named tuple has `_make`.
        validated.clear()
        validated.extend(members_in_order)
    return validated


def _are_sequences(first: Any, second: Any) -> bool:
    """Of one kind and length."""
    is_one_kind = any(isinstance(first, kind) and isinstance(second, kind) for kind in (list, tuple, deque))
    return is_one_kind and len(first) == len(second)


def _is_same(before: Any, after: Any) -> bool:
    if before is after:
        return True
    if tagged.is_numpy(before) or tagged.is_numpy(after):
        with suppress(*_NOT_JSON):
            return bool(tagged.encode(before) == tagged.encode(after))
        return False
    if (attributes := fields_of(before)) is not None:
        return type(before) is type(after) and _is_same(attributes, fields_of(after))
    if isinstance(before, dict) and isinstance(after, dict):
        return before.keys() == after.keys() and all(_is_same(value, after[key]) for key, value in before.items())
    if _are_sequences(before, after):
        return all(map(_is_same, before, after))
    with suppress(ValueError):  # It may hold arrays.
        return bool(before == after) or repr(before) == repr(after)  # NaN differs from itself.
    return False


def _readable(value: Any) -> Any:
    """With valid text, and with plain values for NumPy's, also as keys."""
    if isinstance(value, str | bytes | bytearray):
        return unicode.valid(value)
    if isinstance(value, PurePath):
        return unicode.valid(str(value))
    if isinstance(value, BaseModel):
        fields = value.model_dump(by_alias=True, warnings=False)
        return _readable(fields) if tagged.any_needs_tags([fields]) else value
    if isinstance(value, Mapping):
        return {_readable(key): _readable(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset | deque):
        return tuple(map(_readable, value))
    if hasattr(value, "tolist"):
        return _readable(value.tolist())
    attributes = fields_of(value)
    return value if attributes is None else _readable(attributes)
