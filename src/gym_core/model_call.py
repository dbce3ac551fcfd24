"""What an engine is asked and what it answers."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, Literal, Self

from attrs import field, frozen

from gym_core import chat, items, signatures
from gym_core.answers import last_answer
from gym_core.capture.draft import Draft
from gym_core.checkpoint.wire import Caller
from gym_core.conversation import Conversation
from gym_core.errors import EngineError
from gym_core.items import Item
from gym_core.strict_json import JsonObject

Incomplete = Literal["max_output_tokens", "context_length", "content_filter"]

_TERMINATION_REASON = "ng_termination_reason"
_MESSAGE_FIELDS = {"content", "tool_calls", "refusal", "reasoning_content", "reasoning"}
_CONTENT = (str, list, type(None))
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


@frozen
class ModelRequest:
    """One call to a model."""

    conversation: Conversation
    params: Mapping[str, Any] = field(factory=dict)
    """Responses API settings (`tools`, `temperature`, `max_output_tokens`, ...), with no nulls."""
    seed: int = 0
    """The same in every attempt at this call, and different for every other call."""
    rollout_id: str = ""
    idempotency_key: str = ""
    draft: Draft = field(factory=Draft, eq=False, repr=False)
    """Where the built-in engines and `TokenEngine` keep the call's tokens. Other engines leave it alone."""
    caller: Caller = field(factory=Caller, eq=False, repr=False)
    """The attempt as the servers around it know it."""

    @property
    def messages(self) -> list[JsonObject]:
        """The instructions and the conversation as Chat Completions messages."""
        return chat.messages_from_items(self.conversation, self.params.get("instructions"))


@frozen(kw_only=True)
class ModelReply:
    """A model's answer. A prompt that does not fit is no error: it has `incomplete="context_length"`."""

    output: Sequence[Item] = ()
    model: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    incomplete: Incomplete | None = None
    id: str = ""
    """The response's id, where a policy server's ledger knows the call by it."""

    @classmethod
    def from_message(cls, message: str | Mapping[str, Any], **fields: Any) -> Self:
        """Build a reply from plain text or from a Chat Completions message."""
        whole = {"content": message} if isinstance(message, str) else message
        if not isinstance(whole, (dict, Mapping)) or _MESSAGE_FIELDS.isdisjoint(whole):
            raise TypeError(f"a reply is text, or a Chat message with 'content' or 'tool_calls', not {message!r:.100}")
        if not isinstance(whole.get("content"), _CONTENT):
            raise TypeError(f"a message's content is text, not {whole['content']!r:.100}")
        received = signatures.with_parts_as_field(dict(whole))
        return cls(output=signatures.attached(chat.output_from_message(received), received), **fields)


class Response(dict[str, Any]):
    """A Responses API response: a dict, with shortcuts."""

    @classmethod
    def of(cls, reply: ModelReply, name: str) -> Self:
        """The response for `reply`. Missing ids derive from `name`, so that a repeated run repeats them."""
        response = cls(
            id=reply.id or f"resp_{name}",
            object="response",
            created_at=0,
            model=reply.model,
            status="completed",
            incomplete_details=None,
            output=[_with_ids(item, f"{name[:20]}{index}") for index, item in enumerate(reply.output)],
            usage=usage(reply.input_tokens, reply.output_tokens),
        )
        if reply.incomplete:
            # The Responses API has no reason for a full context, so that one travels in the metadata.
            reason = "max_output_tokens" if reply.incomplete == "context_length" else reply.incomplete
            response.update(status="incomplete", incomplete_details={"reason": reason})
            response.mark_truncated(reply.incomplete)
        elif not response.tool_calls and not any(items.assistant_texts(response.output)):
            has_reasoning = any(item["type"] != "message" for item in response.output)
            response["status"] = "incomplete"
            response.mark_truncated("incomplete_reasoning" if has_reasoning else "empty_output")
        return response

    @property
    def output(self) -> list[Item]:
        output: list[Item] = self["output"]
        return output

    @property
    def output_text(self) -> str:
        """The answer in the model's last reply, without its reasoning. It is empty if that reply has none."""
        return last_answer(self.output)

    @property
    def tool_calls(self) -> list[Item]:
        return [item for item in self["output"] if item.get("type") == "function_call"]

    @property
    def truncated(self) -> str | None:
        """Why the model or the episode stopped early, if it did."""
        reason: str | None = (self.get("metadata") or {}).get(_TERMINATION_REASON)
        return reason

    def echoing(self, params: Mapping[str, Any]) -> "Response":
        """With the request's settings that the Responses API repeats in its reply."""
        defaults = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        return Response(self | {name: params.get(name, default) for name, default in defaults.items()})

    def mark_truncated(self, reason: str | None) -> None:
        self["metadata"] = {_TERMINATION_REASON: reason} if reason else None


def did_not_fit(response: Response) -> bool:
    """Whether the model never got to answer, because the prompt filled its context."""
    return response.truncated == "context_length" and not (response.output or response["usage"]["output_tokens"])


def is_blank_at_limit(response: Mapping[str, Any]) -> bool:
    """How NeMo Gym's servers say that a prompt did not fit: a reply at its token limit that has no tokens."""
    is_at_limit = (response.get("incomplete_details") or {}).get("reason") == "max_output_tokens"
    if not is_at_limit or (response.get("usage") or {}).get("output_tokens"):
        return False
    output = response.get("output") or ()
    return all(isinstance(item, dict) and items.assistant_texts([item]) == [""] for item in output)


def check_verdict(response: Response) -> None:
    """Refuse a judge's reply that is no whole verdict. Whatever a verifier read from it would be false."""
    causes = {
        "context_length": "the prompt and the verdict do not fit in its context. Shorten the prompt",
        "max_output_tokens": "its reply was cut off at the token limit. Raise max_output_tokens",
        "content_filter": "it refused, or its provider's filter stopped the reply",
    }
    if cause := causes.get(response.truncated or ""):
        raise EngineError(f"It gave no verdict: {cause}.")
    if not (response.output_text.strip() or response.tool_calls):
        raise EngineError("It gave no verdict: its reply has no text besides reasoning.")


def usage(input_tokens: int, output_tokens: int) -> JsonObject:
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": input_tokens + output_tokens,
    }


def without_nulls(params: Mapping[str, Any], but: Container[str] = ()) -> JsonObject:
    return {key: value for key, value in params.items() if value is not None or key in but}


def _with_ids(item: Item, name: str) -> Item:
    kind = item.get("type") if isinstance(item, dict) else None
    is_call = kind == "function_call"
    is_whole = not is_call or (isinstance(item.get("name"), str) and isinstance(item.get("arguments"), str))
    if not (isinstance(kind, str) and is_whole):
        raise EngineError(f"The engine gave {item!r:.200}, which is not a Responses output item.")
    if kind not in _ID_PREFIXES:
        return item
    named = {**item, "id": item.get("id") or f"{_ID_PREFIXES[kind]}_{name}"}
    if is_call:
        named["call_id"] = item.get("call_id") or f"call_{name}"
    return named
