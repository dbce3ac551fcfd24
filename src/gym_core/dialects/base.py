from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from gym_core import chat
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


class Dialect(ABC):
    def parse(self, body: object, earlier: CheckedInput | None = None) -> tuple[CheckedInput, JsonObject]:
        """The request's conversation and its Responses API settings. `earlier` is the same client's last."""
        if not isinstance(body, dict):
            raise InputError("The request's body must be a JSON object.")
        _refuse_logprobs(body)
        fields = {name: value for name, value in without_nulls(body).items() if name not in _IGNORED}
        try:
            conversation, settings, extra = self._parse(fields)
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else "a field has the wrong type"
            raise InputError(f"The request does not follow this API: {cause}.") from None
        # Where NeMo Gym's agents pass on a row's own settings. The rest of the metadata changes nothing.
        if isinstance(metadata := body.get("metadata"), dict):
            passed_on = (extras.TEMPLATE_KWARGS, extras.EXTRA_BODY)
            settings["metadata"] = {name: metadata[name] for name in passed_on if name in metadata}
        params = checked_settings(settings | {name: extra.pop(name) for name in extras.NAMES if name in extra})
        params.pop("metadata", None)
        if extra:
            params[chat.EXTRA] = params.get(chat.EXTRA, {}) | extra
        if not conversation:
            raise InputError("The request has no messages.")
        checked = checked_input(conversation, "messages", earlier)
        given = conversation if isinstance(conversation, list) else list(checked)
        return CheckedInput(given, checked), params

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
