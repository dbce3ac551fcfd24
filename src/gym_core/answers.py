"""What counts as a model's answer: the text of its last reply, without its reasoning.

A server with no reasoning parser leaves the reasoning in the text, between tags. The conversation keeps such a
message as it came, so that the next prompt extends the same tokens. It is taken apart only where it is graded.
"""

import re
from collections.abc import Iterable, Sequence

from gym_core import items
from gym_core.items import Item

_OPENINGS, _CLOSINGS = ("<think>", "[THINK]", "<seed:think>"), ("</think>", "[/THINK]", "</seed:think>")
_ANY = "|".join(map(re.escape, _OPENINGS + _CLOSINGS))
# A tag in quotes or backticks is spoken of, not used.
_TAG = re.compile(rf"""((?<![`'"])(?:{_ANY})|(?:{_ANY})(?![`'"]))""")


def reasoning_and_answer(text: str) -> tuple[str, str]:
    """A template may have opened the block, and a token limit may have left it open."""
    pieces = _TAG.split(text)
    if len(pieces) == 1:
        return "", text
    reasoning: list[str] = []
    answer: list[str] = []
    is_thinking = False
    for piece in pieces:
        if piece in _OPENINGS:
            is_thinking = True
        elif piece in _CLOSINGS:
            if not is_thinking:
                reasoning, answer = reasoning + answer, []
            is_thinking = False
        elif is_thinking:
            reasoning.append(piece)
        else:
            answer.append(piece)
    return "".join(reasoning).strip(), "".join(answer).strip()


def last_answer(output: Sequence[Item]) -> str:
    """An earlier reply's text never stands in for a last reply that has none."""
    is_in_reply = False
    for item in reversed(output):
        if items.is_assistant_message(item):
            return reasoning_and_answer(items.text_of(item.get("content")))[1]
        if items.kind_of(item) not in ("message", "function_call_output"):
            is_in_reply = True
        elif is_in_reply:
            break
    return ""


def with_reasoning_apart(output: Iterable[Item]) -> list[Item]:
    """For verifiers that read the items themselves, as NeMo Gym's do."""
    parted: list[Item] = []
    for item in output:
        text = items.text_of(item.get("content")) if items.is_assistant_message(item) else ""
        reasoning, answer = reasoning_and_answer(text)
        if reasoning:
            parted.append(items.reasoning(reasoning) | {"id": f"rs_{item.get('id', len(parted))}"})
        if answer == text:
            parted.append(item)
        else:
            parted.append(item | {"content": items.assistant_message(answer)["content"]})
    return parted
