"""Token ids on messages, which is how NeMo RL gets them by default.

The last item of each reply carries all that the model saw and all that it sampled. A client sends the item back as it
came, so the next prompt can go on from those very tokens although the server has kept nothing.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from gym_core import items
from gym_core.capture.call import Call
from gym_core.capture.draft import NO_IDS, Draft, Parent, envelope_digest
from gym_core.capture.experts import RoutedExperts
from gym_core.capture.tree import SOME_EXPERTS, CallTree
from gym_core.conversation import Conversation
from gym_core.dialects.expert_envelope import envelope_of, experts_in
from gym_core.errors import EngineError, InputError
from gym_core.identity import sha256
from gym_core.items import Item
from gym_core.model_call import Response
from gym_core.strict_json import JsonObject

PROMPT, GENERATED, LOGPROBS = "prompt_token_ids", "generation_token_ids", "generation_log_probs"
ROUTED_EXPERTS = "routed_experts"
FIELDS = (PROMPT, GENERATED, LOGPROBS, ROUTED_EXPERTS)

ASKING_A_WORKER = {"logprobs": True, "top_logprobs": 0, "return_tokens_as_token_ids": True}
"""With these in a chat request, NeMo RL's workers tell the tokens."""
REQUIRED_PREFIX = "required_prefix_token_ids"

_CARRIED = "carried"
_MOST_REMEMBERED = 2**16


@frozen
class Carried:
    """The tokens on the last reply in a request."""

    call: Call
    later_items: int
    """How many items of the conversation follow that reply."""
    experts: object = None
    """Its routed experts, unread: they are large, and a worker needs none back."""

    def new_draft(self, conversation: Conversation) -> tuple[CallTree, Draft]:
        """For a call of which nothing is kept."""
        end = len(conversation) - self.later_items
        call = evolve(self.call, request_length=_start_of_reply(conversation, end))
        tree = CallTree([call])
        return tree, Draft(tree, Parent(call, end))

    def parent_in(self, tree: CallTree, conversation: Conversation) -> Parent | None:
        """The kept call that ends in just these tokens."""
        call_id, rest = tree.split(self.call.prompt + self.call.generated)
        end = len(conversation) - self.later_items
        if call_id is None or rest or tree.calls[call_id].request_length != _start_of_reply(conversation, end):
            return None
        # The client has these tokens as they are, so the next prompt goes on from them even after a stop string.
        return Parent(evolve(tree.calls[call_id], finish=self.call.finish), end)


class RecentReplies:
    """What each reply's tokens were an answer to. They stand for all before it, so they must not hide an edit there."""

    def __init__(self) -> None:
        self._requests: OrderedDict[str, set[str]] = OrderedDict()

    def note(self, response: Response, conversation: Conversation, params: Mapping[str, Any]) -> None:
        if GENERATED in (fields := fields_of(response.output)):
            name = _name_of(call_in(fields))
            self._requests.setdefault(name, set()).add(envelope_digest(params) + conversation.digest)
            self._requests.move_to_end(name)
            if len(self._requests) > _MOST_REMEMBERED:
                self._requests.popitem(last=False)

    def is_edited(self, carried: Carried, conversation: Conversation, params: Mapping[str, Any]) -> bool:
        """False for a reply that is not remembered, as after a restart."""
        length = _start_of_reply(conversation, len(conversation) - carried.later_items)
        asked = next((digest for count, digest in conversation.prefixes() if count == length), "")
        known = self._requests.get(_name_of(carried.call))
        return known is not None and envelope_digest(params) + asked not in known


def _name_of(call: Call) -> str:
    return sha256(call.prompt.tobytes(), call.generated.tobytes())


def taken_from(body: Any) -> tuple[Any, Carried | None]:
    """A Chat or Responses request without the token fields, and those of its last reply."""
    name = "messages" if isinstance(body, dict) and "messages" in body else "input"
    entries = body.get(name) if isinstance(body, dict) else None
    if not isinstance(entries, list) or (last := _last_with_tokens(entries)) is None:
        return body, None
    try:
        call = call_in(entries[last])
        carried = Carried(call, len(Conversation(entries[last + 1 :])), entries[last].get(ROUTED_EXPERTS))
    except InputError as error:
        raise InputError(f"{name}.{last}: {error} Send each reply back as it came.") from None
    return body | {name: list(map(_without_tokens, entries))}, carried


def call_in(message: Mapping[str, Any]) -> Call:
    if missing := [name for name in (PROMPT, GENERATED, LOGPROBS) if not isinstance(message.get(name), list)]:
        raise InputError(f"It has no list {missing[0]}.")
    if not message[PROMPT]:
        raise InputError(f"Its {PROMPT} is empty.")
    return Call(_CARRIED, None, message[PROMPT], message[GENERATED], message[LOGPROBS], finish="stop")


def attached(response: Response, tree: CallTree, carried: Carried | None) -> Response:
    """The response with its call's tokens. A reply without them would pass for prompt, so it is refused."""
    call = tree.calls.get(response["id"])
    if call is None:  # The prompt did not fit.
        return response
    if call.untrainable or not call.generated:
        raise EngineError(f"The reply can carry no token ids: {call.untrainable or NO_IDS}.", retryable=False)
    fields: JsonObject = {
        PROMPT: (tree.tokens(call.parent) + call.prompt).tolist(),
        GENERATED: call.generated.tolist(),
        LOGPROBS: call.logprobs.tolist(),
    }
    if call.routed_experts is not None:
        length = len(fields[PROMPT]) + len(call.generated)
        fields[ROUTED_EXPERTS] = envelope_of(_experts_up_to(call, tree, carried, length))
    return Response(response | {"output": on_the_last(response.output, fields, f"msg_{call.id}")})


def on_the_last(output: Sequence[Item], fields: JsonObject, blank_id: str | None = None) -> list[Item]:
    """A reply that only ends its turn has tokens too, so it gets a blank message to carry them."""
    *earlier, last = output or [items.assistant_message("") | {"id": blank_id}]
    return [*earlier, last | fields]


def fields_of(output: list[Item]) -> JsonObject:
    last = output[-1] if output else {}
    return {name: last[name] for name in FIELDS if name in last}


def only_on_the_last(history: Iterable[Item]) -> list[Item]:
    """Each reply repeats the tokens before it, so a request with all of them would grow with the square."""
    entries = list(history)
    if (last := _last_with_tokens(entries)) is None:
        return entries
    return [*map(_without_tokens, entries[:last]), *entries[last:]]


def _experts_up_to(last: Call, tree: CallTree, carried: Carried | None, length: int) -> RoutedExperts:
    """NeMo RL wants them for the whole sequence, with a filler for its last token, which was never routed."""
    pieces = []
    for call in reversed(list(tree.lineage(last.id))):
        if carried and call.id == _CARRIED:
            pieces.append(experts_in(carried.experts)[:-1])
        elif call.routed_experts is not None:
            pieces.append(call.routed_experts)
    experts = RoutedExperts.joined(pieces)
    if len(experts) != length - 1:
        raise EngineError(f"The reply can carry no routed experts: {SOME_EXPERTS}.", retryable=False)
    return experts.filled_to(length)


def _last_with_tokens(entries: list[Any]) -> int | None:
    if not items.may_have_key(entries, GENERATED):
        return None
    for index in reversed(range(len(entries))):
        if isinstance(entries[index], dict) and entries[index].get(GENERATED):
            return index
    return None


def _without_tokens(entry: Any) -> Any:
    if not (isinstance(entry, dict) and GENERATED in entry):
        return entry
    return {name: value for name, value in entry.items() if name not in FIELDS}


def _start_of_reply(conversation: Conversation, end: int) -> int:
    start = end
    for item in reversed(conversation[:end]):
        if not items.is_model_output(item):
            break
        start -= 1
    return start
