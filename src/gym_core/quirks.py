"""How a Chat Completions server wants its requests, learned from its refusals.

Gateways put any provider behind any URL, so a host's name says little. A quirk is a change that leaves the user's
settings in force: leaving out what gym-core added by itself, or saying the same in another way.
"""

from collections.abc import Collection, Iterator
from itertools import groupby
from operator import itemgetter

from gym_core import items, signatures
from gym_core.server_errors import ServerError
from gym_core.strict_json import JsonObject

NO_SEED = "takes no seed"
NEW_LIMIT_NAME = "takes the token limit as max_completion_tokens"
IMAGES_IN_TOOL_MESSAGES = "takes no user message after a tool's"
_NO_FIELD = "takes no {} in messages"

_IMAGE_FOLLOWS = "The image is in the next user message."


def adapted(body: JsonObject, seed: int | None, quirks: Collection[str]) -> JsonObject:
    """The request for a server with these quirks. `seed` is gym-core's own, and yields to one in `body`."""
    body = dict(body)
    if seed is not None and NO_SEED not in quirks:
        body.setdefault("seed", seed)
    if NEW_LIMIT_NAME in quirks and "max_tokens" in body:
        body["max_completion_tokens"] = body.pop("max_tokens")
    if IMAGES_IN_TOOL_MESSAGES not in quirks and _has_tool_with_parts(body["messages"]):
        body["messages"] = list(_with_images_from_user(body["messages"]))
    if quirks and set(quirks) - {NO_SEED, NEW_LIMIT_NAME, IMAGES_IN_TOOL_MESSAGES}:
        body["messages"] = [_without_refused(message, quirks) for message in body["messages"]]
    return body


def quirk_behind(error: ServerError, body: JsonObject, known: Collection[str]) -> str | None:
    """A further quirk that may explain why the server refused `body`, which is as it was before `adapted`."""
    return next((quirk for quirk in _suspects(error, body) if quirk not in known), None)


def refused_settings(error: ServerError, body: JsonObject) -> list[str]:
    """The user's settings that the server says it does not have."""
    if not error.is_about_unknown_field:
        return []
    return [name for name in body if name not in ("model", "messages") and error.names(name)]


def _suspects(error: ServerError, body: JsonObject) -> Iterator[str]:
    if error.names("seed") and "seed" not in body:
        yield NO_SEED
    if error.names("max_tokens") and (error.is_about_unknown_field or error.names("max_completion_tokens")):
        yield NEW_LIMIT_NAME
    if error.is_about_user_after_tool and _has_tool_with_parts(body["messages"]):
        yield IMAGES_IN_TOOL_MESSAGES
    if error.is_about_unknown_field:
        holders = [each for message in body["messages"] for each in (message, *message.get("tool_calls", ()))]
        sent = {name for holder in holders for name in holder if signatures.is_wanted_back(name)}
        # The longest first, since a plain "reasoning" may be just a word in the sentence.
        for name in sorted(sent, key=lambda name: (-len(name), name)):
            if error.names(name):
                yield _NO_FIELD.format(name)


def _without_refused(fields: JsonObject, quirks: Collection[str]) -> JsonObject:
    kept = {name: value for name, value in fields.items() if _NO_FIELD.format(name) not in quirks}
    if "tool_calls" in kept:
        kept["tool_calls"] = [_without_refused(call, quirks) for call in kept["tool_calls"]]
    return kept


def _has_tool_with_parts(messages: list[JsonObject]) -> bool:
    has_parts = list in map(type, map(itemgetter("content"), messages))  # With no Python for each message.
    return has_parts and any(map(_is_tool_with_parts, messages))


def _is_tool_with_parts(message: JsonObject) -> bool:
    return message["role"] == "tool" and isinstance(message["content"], list)


def _with_images_from_user(messages: list[JsonObject]) -> Iterator[JsonObject]:
    """The API has images only in a user's messages, and none of those may come between one turn's tool results."""
    for _, run in groupby(messages, lambda message: message["role"]):
        moved: list[JsonObject] = []
        for message in run:
            if not _is_tool_with_parts(message):
                yield message
                continue
            texts = [part["text"] for part in message["content"] if items.is_text_part(part)]
            yield message | {"content": "\n".join([*texts, _IMAGE_FOLLOWS])}
            moved.append({"type": "text", "text": f"From the tool call {message['tool_call_id']}:"})
            moved += [part for part in message["content"] if not items.is_text_part(part)]
        if moved:
            yield {"role": "user", "content": moved}
