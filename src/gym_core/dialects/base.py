from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from gym_core import chat, strict_json
from gym_core.conversation import Conversation
from gym_core.errors import InputError
from gym_core.model_call import Response, without_nulls
from gym_core.rollout import extras
from gym_core.rollout.task import CheckedInput, checked_input, checked_settings
from gym_core.strict_json import JsonObject

Event = tuple[str | None, JsonObject | str]
"""A server-sent event's name, if it has one, and its data."""

# These do not change what is sampled, and some differ each time that a harness starts.
_IGNORED = (
    *("model", "stream", "stream_options", "metadata", "user", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "include", "logprobs", "top_logprobs", "seed", "background"),
    "client_metadata",
)
_LOGPROBS_IN_RESPONSES = "message.output_text.logprobs"


class Parsed(NamedTuple):
    """What was checked of a request. The same client's next one repeats most of it."""

    input: CheckedInput
    settings: bytes
    params: JsonObject

    @property
    def conversation(self) -> Conversation:
        return self.input.conversation


class Dialect(ABC):
    def parse(self, body: object, earlier: Parsed | None = None) -> tuple[Parsed, JsonObject]:
        """The request's conversation and its Responses API settings. `earlier` is the same client's last."""
        if not isinstance(body, dict):
            raise InputError("The request's body must be a JSON object.")
        _refuse_logprobs(body)
        fields = {name: value for name, value in body.items() if value is not None and name not in _IGNORED}
        try:
            conversation, settings, extra = self._parse(fields)
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else "a field has the wrong type"
            raise InputError(f"The request does not follow this API: {cause}.") from None
        # Where NeMo Gym's agents pass on a row's own settings. The rest of the metadata changes nothing.
        if isinstance(metadata := body.get("metadata"), dict):
            passed_on = (extras.TEMPLATE_KWARGS, extras.EXTRA_BODY)
            settings["metadata"] = {name: metadata[name] for name in passed_on if name in metadata}
        settings |= {name: extra.pop(name) for name in extras.NAMES if name in extra}
        spelled = strict_json.dumps(settings)
        checked_params = earlier.params if earlier and earlier.settings == spelled else checked_settings(settings)
        params = {name: value for name, value in checked_params.items() if name != "metadata"}
        if extra:
            params[chat.EXTRA] = params.get(chat.EXTRA, {}) | extra
        if not conversation:
            raise InputError("The request has no messages.")
        checked = checked_input(conversation, "messages", earlier.input if earlier else None)
        given = conversation if isinstance(conversation, list) else list(checked)
        return Parsed(CheckedInput(given, checked), spelled, checked_params), params

    @abstractmethod
    def _parse(self, fields: JsonObject) -> tuple[Any, JsonObject, JsonObject]:
        """The conversation, the Responses API settings, and the settings that this has no name for."""

    @abstractmethod
    def reply(self, response: Response, params: JsonObject) -> JsonObject: ...

    @abstractmethod
    def events(self, reply: JsonObject, body: JsonObject) -> Iterator[Event]:
        """The whole reply as a stream."""


def refuse_any(fields: JsonObject, where: str = "") -> None:
    """For the settings that a dialect has left unread."""
    for name in without_nulls(fields):
        raise InputError(f"{where}{name}: this server cannot honour that setting. Check its spelling, or leave it out.")


def _refuse_logprobs(body: JsonObject) -> None:
    """Many clients send `false` or 0, which asks for nothing."""
    asked = [name for name in ("logprobs", "top_logprobs") if body.get(name)]
    if isinstance(body.get("include"), list) and _LOGPROBS_IN_RESPONSES in body["include"]:
        asked.append("include")
    if asked:
        raise InputError(
            f"{asked[0]}: replies carry no logprobs. Leave that out, and take those of the sampled tokens from the "
            "rollout's training rows."
        )
