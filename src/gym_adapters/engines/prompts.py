"""The ids that a model call begins with: its parent's own tokens and then what is new, or a whole new rendering."""

from collections.abc import Sequence

from gym_adapters.engines.base import messages_of
from gym_adapters.engines.chat_format import ChatFormat
from gym_core import ModelRequest, chat
from gym_core.capture.call import Scale
from gym_core.capture.draft import Parent
from gym_core.rollout import extras
from gym_core.strict_json import JsonObject
from gym_core.templates.splice import Splice


async def begin_prompt(chat_format: ChatFormat, request: ModelRequest, scale: Scale) -> None:
    draft, messages = request.draft, messages_of(request)
    if draft.parent and (ids := await _ids_after(draft.parent, chat_format, request, messages)) is not None:
        draft.begin(ids, parent=draft.parent.call.id, scale=scale)
    else:
        text = await chat_format.render(messages, request.params)
        draft.begin(await chat_format.encode(text, is_start=True), parent=None, scale=scale)


async def _ids_after(
    parent: Parent, chat_format: ChatFormat, request: ModelRequest, messages: Sequence[JsonObject]
) -> list[int] | None:
    """None if the prompt cannot extend the parent's tokens."""
    call, params = parent.call, request.params
    since = request.conversation[call.request_length :]
    reply_length = parent.length - call.request_length
    replies, new = chat.messages_from_items(since[:reply_length]), chat.messages_from_items(since[reply_length:])
    earlier = messages[: len(messages) - len(replies) - len(new)]
    if [*earlier[-1:], *replies, *new] != list(messages[max(len(earlier) - 1, 0) :]) or len(replies) != 1:
        return None  # The reply is not a message of its own.
    keeps_reasoning = extras.keeps_reasoning(params)
    if call.finish == "stop_string" and not keeps_reasoning:
        return None  # Its tokens hold the string, and the conversation does not.

    splice = Splice(chat_format.profile, earlier, replies[0], new)
    now = await chat_format.render(splice.messages_now(), params)
    if not (keeps_reasoning or splice.keeps_history(await chat_format.render(splice.messages_then(), params), now)):
        return None
    ends_on_stop = call.finish == "stop" and chat_format.is_stop(call.generated[-1])
    stop_ids = call.generated[-1:].tolist() if ends_on_stop else []
    stop = await chat_format.decode(stop_ids)
    text = splice.new_text(now, stop, at_any_cost=keeps_reasoning)
    if text is None:
        return None
    # The stop token is encoded too, because some tokenizers treat the start of a text specially.
    ids = await chat_format.encode(text, is_start=False)
    return ids[len(stop_ids) :] if ids[: len(stop_ids)] == stop_ids else None
