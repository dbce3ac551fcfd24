from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from gym_core import chat
from gym_core.errors import InputError
from gym_core.model_call import Response, without_nulls
from gym_core.rollout.task import Checked, checked_input, checked_settings
from gym_core.strict_json import JsonObject

Event = tuple[str | None, JsonObject | str]
"""A server-sent event's name, if it has one, and its data."""

# These do not change what is sampled, and some differ each time that a harness starts.
_IGNORED = (
    *("model", "stream", "stream_options", "metadata", "user", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "include", "logprobs", "top_logprobs", "seed", "background"),
)


class Dialect(ABC):
    def parse(self, body: object, earlier: Checked | None = None) -> tuple[Checked, JsonObject]:
        """The request's conversation and its Responses API settings. `earlier` is the same client's last."""
        if not isinstance(body, dict):
            raise InputError("The request's body must be a JSON object.")
        fields = {name: value for name, value in without_nulls(body).items() if name not in _IGNORED}
        try:
            conversation, settings, extra = self._parse(fields)
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else "a field has the wrong type"
            raise InputError(f"The request does not follow this API: {cause}.") from None
        _check_extra(extra)
        if not conversation:
            raise InputError("The request has no messages.")
        checked = checked_input(conversation, "messages", earlier)
        given = conversation if isinstance(conversation, list) else list(checked)
        return Checked(given, checked), checked_settings(settings) | ({chat.EXTRA: extra} if extra else {})

    @abstractmethod
    def _parse(self, fields: JsonObject) -> tuple[Any, JsonObject, JsonObject]:
        """The conversation, the Responses API settings, and the settings that this has no name for."""

    @abstractmethod
    def reply(self, response: Response, params: JsonObject) -> JsonObject: ...

    @abstractmethod
    def events(self, reply: JsonObject, body: JsonObject) -> Iterator[Event]:
        """The whole reply as a stream."""


def _check_extra(extra: JsonObject) -> None:
    stop = extra.get("stop", [])
    if not (isinstance(stop, list) and all(isinstance(each, str) and each for each in stop)):
        raise InputError("stop: must be a list of strings that are not empty.")
    if type(extra.get("top_k", 0)) is not int or not isinstance(extra.get("chat_template_kwargs", {}), dict):
        raise InputError("top_k must be a whole number, and chat_template_kwargs an object.")
