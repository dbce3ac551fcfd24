"""Settings that the Responses API has no name for, such as `top_k`.

People give them by their own names, in `extra_body`, or as NeMo Gym does, in JSON strings under `metadata`.
Engines find them all under `chat.EXTRA`. Whatever leaves this process has them in NeMo Gym's form, which is the only
one that its servers take.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from gym_core import strict_json
from gym_core.chat import EXTRA, KEEP_REASONING
from gym_core.errors import InputError, closest
from gym_core.model_call import without_nulls
from gym_core.strict_json import JsonObject

TEMPLATE_KWARGS, EXTRA_BODY = "chat_template_kwargs", "extra_body"
RETURN_EXPERTS, RETURN_MASK = "return_routed_experts", "return_sampling_mask"
_ON_OR_OFF = (KEEP_REASONING, RETURN_EXPERTS, RETURN_MASK)

SWITCHES = (TEMPLATE_KWARGS, "top_k", "min_p", "stop", "stop_token_ids", *_ON_OR_OFF)
NAMES = (*SWITCHES, EXTRA_BODY, "reasoning_effort")
"""All that may stand beside the Responses API's own settings."""

# A chat request's names for settings that the Responses API has too.
_RESPONSES_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "max_output_tokens": "max_output_tokens",
}
_HAS_A_SETTING = {
    "tools": "the setting tools",
    "tool_choice": "the setting tool_choice",
    "parallel_tool_calls": "the setting parallel_tool_calls",
    "response_format": "the setting text.format",
    "seed": "the run's seed (--seed)",
    "model": "the engine's model (--model)",
    "chat_template": "the engine's template (--chat-template)",
}
_OURS_IN_A_BODY = (
    *("messages", "prompt", "input", "input_ids", "stream", "stream_options", "n", "best_of", "echo"),
    *("logprobs", "top_logprobs", "return_logprob", "return_token_ids", "return_tokens_as_token_ids"),
    *("sampling_params", "ng_capture", "required_prefix_token_ids"),
)
_OURS_IN_A_TEMPLATE = (
    *("messages", "conversation", "tools", "chat_template"),
    *("tokenize", "add_generation_prompt", "continue_final_message"),
)
_NO_MISSPELLINGS = ("chat_template_args",)  # A hosted API's own field.
_SAME_AS_UNSET: JsonObject = {TEMPLATE_KWARGS: {}, "stop": [], "stop_token_ids": [], **dict.fromkeys(_ON_OR_OFF, False)}

_LISTS = ("stop", "stop_token_ids")  # Their rule is for each member, and one member may stand for the list.
_RULES: dict[str, tuple[Callable[[Any], object], str]] = {
    "top_k": (lambda k: type(k) is int and k >= -1, "a whole number above 0, or 0 or -1 for no limit"),
    "min_p": (lambda p: isinstance(p, int | float) and type(p) is not bool and 0 <= p <= 1, "a number from 0 to 1"),
    "repetition_penalty": (lambda r: isinstance(r, int | float) and type(r) is not bool and r > 0, "a number above 0"),
    "stop": (lambda text: isinstance(text, str) and text, "a string or a list of strings that are not empty"),
    "stop_token_ids": (
        lambda n: type(n) is int and 0 <= n < 2**32,
        "a list of token ids, which are whole numbers from 0",
    ),
    **dict.fromkeys(_ON_OR_OFF, (lambda switch: isinstance(switch, bool), "true or false")),
    # Which words there are is up to the model.
    "reasoning_effort": (lambda word: isinstance(word, str) and word, "a word such as 'low' or 'high'"),
}


def gathered(settings: Mapping[str, Any], where: str = "") -> JsonObject:
    """The settings, with those of this module checked and under `EXTRA`. Nulls stay, for `merged` to act on."""
    if EXTRA in settings:
        raise InputError(f"{where}{EXTRA}: unknown field. Did you mean {EXTRA_BODY!r}?")
    rest = {name: value for name, value in settings.items() if name not in NAMES}
    if len(rest) == len(settings) and "metadata" not in rest:
        return rest
    in_metadata = _taken_from_metadata(rest, where)
    # From the weakest to the strongest, as NeMo Gym's model server ranks them.
    sources = [
        _from_body(in_metadata.get(EXTRA_BODY), f"{where}metadata.{EXTRA_BODY}"),
        _from_body(settings.get(EXTRA_BODY), f"{where}{EXTRA_BODY}"),
        _from_fields({name: settings[name] for name in NAMES if name in settings and name != EXTRA_BODY}, where),
    ]
    if TEMPLATE_KWARGS in in_metadata:
        sources.append(_from_fields({TEMPLATE_KWARGS: in_metadata[TEMPLATE_KWARGS]}, f"{where}metadata."))
    found: JsonObject = {}
    for source in sources:
        found = _overlaid(found, source)
    if isinstance(found.get("reasoning"), dict) and isinstance(rest.get("reasoning"), dict):
        rest["reasoning"] = found["reasoning"] | rest["reasoning"]
    return rest | found | without_nulls(rest)


def merged(weaker: Mapping[str, Any], stronger: Mapping[str, Any]) -> JsonObject:
    """The settings for an engine. Extra fields and template variables merge key by key, and a null removes one."""
    if EXTRA not in weaker and EXTRA not in stronger:
        return without_nulls({**weaker, **stronger})
    params = without_any_nulls(_overlaid(weaker, stronger))
    extra = params.pop(EXTRA, {})
    # An engine that lacks a switch need not refuse one that is off.
    extra = {name: value for name, value in extra.items() if value != _SAME_AS_UNSET.get(name)}
    return params | ({EXTRA: extra} if extra else {})


def without_any_nulls(params: JsonObject) -> JsonObject:
    """Nor those among the extra fields and the template's variables, which a table adds to a row."""
    rest = without_nulls(params)
    extra = without_nulls(rest.pop(EXTRA, {}))
    if TEMPLATE_KWARGS in extra:
        extra[TEMPLATE_KWARGS] = without_nulls(extra[TEMPLATE_KWARGS])
    return rest | ({EXTRA: extra} if extra else {})


def portable(params: Mapping[str, Any]) -> JsonObject:
    """As a valid Responses API request, in the form that NeMo Gym's model server reads, and `gathered` too."""
    request = dict(params)
    if EXTRA not in request:
        return request
    body = dict(request.pop(EXTRA))
    parts = {TEMPLATE_KWARGS: body.pop(TEMPLATE_KWARGS, None), EXTRA_BODY: body}
    if texts := {name: strict_json.dumps(part).decode() for name, part in parts.items() if part}:
        request["metadata"] = request.get("metadata", {}) | texts
    return request


def by_name(params: Mapping[str, Any]) -> JsonObject:
    """Each setting under the name that its user knows, so that a change to it can be named."""
    named = dict(params)
    for name, value in named.pop(EXTRA, {}).items():
        named[name if name in SWITCHES else f"{EXTRA_BODY}.{name}"] = value
    return named


def keeps_reasoning(params: Mapping[str, Any]) -> bool:
    return is_on(params, KEEP_REASONING)


def is_on(params: Mapping[str, Any], switch: str) -> bool:
    return bool(params.get(EXTRA, {}).get(switch))


def object_in(given: object, name: str) -> JsonObject:
    """A copy of a mapping, or the object in a JSON text."""
    try:
        text = given if isinstance(given, str) else json.dumps(given, allow_nan=False, default=strict_json.plain)
        parsed = strict_json.loads(text)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a JSON object, not {given!r:.60}: {error}.") from None
    if not isinstance(parsed, dict):
        raise InputError(f'{name} must be a JSON object, such as {{"name": false}}, not {given!r:.60}.')
    return parsed


def _overlaid(weaker: Mapping[str, Any], stronger: Mapping[str, Any]) -> JsonObject:
    params = {**weaker, **stronger}
    if EXTRA in weaker and EXTRA in stronger:
        params[EXTRA] = weaker[EXTRA] | stronger[EXTRA]
        below, above = weaker[EXTRA].get(TEMPLATE_KWARGS), stronger[EXTRA].get(TEMPLATE_KWARGS)
        if below and above is not None:
            params[EXTRA][TEMPLATE_KWARGS] = below | above
    return params


def _taken_from_metadata(settings: JsonObject, where: str) -> dict[str, JsonObject]:
    """Removes them from `settings`. Metadata that sets nothing stays as it is, and so does its request's digest."""
    metadata, taken = settings.get("metadata"), {}
    if not isinstance(metadata, dict):
        return {}
    for name in (TEMPLATE_KWARGS, EXTRA_BODY):
        if metadata.get(name) and (parsed := object_in(metadata[name], f"{where}metadata.{name}")):
            taken[name] = parsed
    if taken:
        settings["metadata"] = {name: value for name, value in metadata.items() if name not in taken}
        if not settings["metadata"]:
            del settings["metadata"]
    return taken


def _from_body(given: object, name: str) -> JsonObject:
    body = {} if given is None else object_in(given, name)
    for key in without_nulls(body):
        if key in _HAS_A_SETTING:
            raise InputError(f"{name}.{key}: it cannot be set here. Use {_HAS_A_SETTING[key]}.")
        if key in _OURS_IN_A_BODY:
            raise InputError(f"{name}.{key}: gym-core sets this field itself. Take it out.")
        meant = closest(key.replace("-", "_"), SWITCHES, cutoff=0.85)
        if meant and meant != key and key not in _NO_MISSPELLINGS:
            raise InputError(f"{name}.{key}: a server would ignore this field. Did you mean {meant!r}?")
    # Under their own names they take part in our limits, and in the rule of which setting replaces which.
    settings = {own: body.pop(key) for key, own in _RESPONSES_NAMES.items() if key in body}
    return settings | _from_fields(body, f"{name}.")


def _from_fields(fields: JsonObject, where: str) -> JsonObject:
    """Fields that we do not know are the server's to judge."""
    extra, settings = dict(fields), {}
    if extra.get(TEMPLATE_KWARGS) is not None:
        extra[TEMPLATE_KWARGS] = _template_variables(extra[TEMPLATE_KWARGS], where + TEMPLATE_KWARGS)
    for name, (is_valid, wanted) in _RULES.items():
        if (given := extra.get(name)) is None:
            continue
        values = [given]
        if name in _LISTS:
            values = extra[name] = list(given) if isinstance(given, list | tuple) else [given]
        if not all(map(is_valid, values)):
            raise InputError(f"{where}{name} must be {wanted}, not {given!r:.60}.")
    if (effort := extra.pop("reasoning_effort", None)) is not None:
        settings["reasoning"] = {"effort": effort}
    return settings | ({EXTRA: extra} if extra else {})


def _template_variables(given: object, name: str) -> JsonObject:
    variables = object_in(given, name)
    for key in variables:
        if key in _OURS_IN_A_TEMPLATE:
            raise InputError(f"{name}.{key}: gym-core gives this to the template itself. Take it out.")
    return variables
