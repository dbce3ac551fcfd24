"""Noticing that a client has left a reply's reasoning out of the conversation that it sends back."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice, takewhile

from gym_core import items
from gym_core.conversation import Conversation
from gym_core.items import Item


def omits_reasoning(conversation: Conversation, output_after: Callable[[str], Sequence[Item]]) -> bool:
    """Whether the model's last turn has lost it. `output_after` gives the reply to the conversation with a digest."""
    since = sum(1 for _ in takewhile(lambda item: not items.is_model_output(item), reversed(conversation)))
    turn = list(takewhile(items.is_model_output, islice(reversed(conversation), since, None)))
    if not turn or _has_reasoning(turn):
        return False
    _, asked = next(islice(conversation.prefixes(), since + len(turn), None), (0, ""))
    return _has_reasoning(output_after(asked))


def _has_reasoning(output: Iterable[Item]) -> bool:
    return any(items.kind_of(item) == "reasoning" and items.reasoning_text(item) for item in output)
