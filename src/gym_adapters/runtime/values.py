"""From the values that an environment makes to JSON: its state, its tools' results and its verdict."""

from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json, to_jsonable_python

from gym_core.rollout.outcome import verdict_from
from gym_core.strict_json import JsonObject


def tool_output(result: object) -> str:
    return result if isinstance(result, str) else to_json(result, fallback=_plain).decode()


def plain_verdict(returned: object) -> JsonObject:
    verdict: JsonObject = to_jsonable_python(verdict_from(returned), fallback=_plain)
    return verdict


def dump_state(state: object, model: type[BaseModel]) -> bytes:
    """`state` as JSON, checked to come back the same: a difference would change the rollout after a recovery."""
    if not isinstance(state, model):
        raise TypeError(f"self.state must be a {model.__name__}, not {type(state).__name__}; set it in seed()")
    saved = to_json(state.model_dump(round_trip=True, warnings=False), inf_nan_mode="constants")
    restored = load_state(saved, model)
    if restored != state:
        before, after = (vars(each) | (each.__pydantic_private__ or {}) for each in (state, restored))
        for name, value in before.items():
            if value != after.get(name) and repr(value) != repr(after.get(name)):  # NaN differs from itself.
                raise TypeError(
                    f"state.{name} is {value!r:.100} but would be restored as {after.get(name)!r:.100}; "
                    "make it a field with an exact type"
                )
    return saved


def load_state(saved: bytes, model: type[BaseModel]) -> BaseModel:
    return model.model_validate_json(saved, by_alias=False, by_name=True)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy and torch values.
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON; return plain values")
