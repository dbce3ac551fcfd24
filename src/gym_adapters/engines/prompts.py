"""The ids that a model call begins with."""

from gym_adapters.engines.chat_format import ChatFormat
from gym_core import ModelRequest, chat
from gym_core.capture.call import Scale
from gym_core.capture.splice import text_after_reply


async def begin_prompt(chat_format: ChatFormat, request: ModelRequest, scale: Scale) -> None:
    """Fix the prompt: the parent's own tokens and then what is new, or else a whole new rendering."""
    draft, now = request.draft, await chat_format.render(request.messages, request.params)
    if parent := draft.parent:
        call, instructions = parent.call, request.params.get("instructions")
        earlier = chat.messages_from_items(request.conversation[: call.request_length], instructions)
        end = len(call.generated) - (call.finish == "stop")
        new_text = text_after_reply(
            now,
            then=await chat_format.render(earlier, request.params),
            said=await chat_format.decode(call.generated[:end]),
            stop=await chat_format.decode(call.generated[end:]),
        )
        if new_text is not None:
            # The stop token is encoded too, because some tokenizers treat the start of a text specially.
            ids, stop = await chat_format.encode(new_text, is_start=False), call.generated[end:].tolist()
            if ids[: len(stop)] == stop:
                return draft.begin(ids[len(stop) :], parent=call.id, scale=scale)
    return draft.begin(await chat_format.encode(now, is_start=True), parent=None, scale=scale)
