"""What counts as a model's answer: the text of its last reply, without its reasoning.

A server with no reasoning parser leaves the reasoning in the text, between tags. The conversation keeps such a
message as it came, so that the next prompt extends the same tokens. It is taken apart only where it is graded.
"""

import re
from collections.abc import Iterable, Sequence

from gym_core import items
from gym_core.items import Item

_OPENINGS = ("<think>", "[THINK]", "<seed:think>", "<thought>")
_CLOSINGS = ("</think>", "[/THINK]", "</seed:think>", "</thought>")
_ANY = "|".join(map(re.escape, _OPENINGS + _CLOSINGS))
# A tag in quotes or backticks is spoken of, not used.
_TAG = re.compile(rf"""((?<![`'"])(?:{_ANY})|(?:{_ANY})(?![`'"]))""")
_LEADING = re.compile(
    "|".join(rf"\s*{re.escape(a)}.*?(?:{re.escape(b)}|\Z)" for a, b in zip(_OPENINGS, _CLOSINGS, strict=True)),
    re.DOTALL,
)


def leading_reasoning(text: str) -> str:
    """The block that `text` begins with, with its tags."""
    block = _LEADING.match(text)
    return block[0] if block else ""


def trimmed(answer: str) -> str:
    """Without the space that parted it from reasoning or calls. Code keeps its first line's indent."""
    return re.sub(r"\A(?:\s*\n| (?! ))", "", answer).rstrip()


def reasoning_and_answer(text: str, before: Item | None = None) -> tuple[str, str]:
    """A template may have opened the block, and a token limit may have left it open.

    If the item `before` it is the reply's reasoning, a tag further on in the text is only spoken of.
    """
    if "<" not in text and "[" not in text:  # Far quicker than the search for tags.
        return "", text
    if before and items.kind_of(before) == "reasoning" and not leading_reasoning(text):
        return "", text
    pieces = _TAG.split(text)
    if len(pieces) > 2 and pieces[-2] in _OPENINGS and pieces[-3].endswith(" ") and pieces[-1].startswith(" "):
        pieces[-3:] = ["".join(pieces[-3:])]  # A word in a sentence, since nothing closes it.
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
    return "".join(reasoning).strip(), trimmed("".join(answer))


def last_answer(output: Sequence[Item]) -> str:
    """An earlier reply's text never stands in for a last reply that has none."""
    is_in_reply = False
    for index, item in reversed(list(enumerate(output))):
        if items.is_assistant_message(item):
            return reasoning_and_answer(items.text_of(item.get("content")), output[index - 1] if index else None)[1]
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
        reasoning, answer = reasoning_and_answer(text, parted[-1] if parted else None)
        if reasoning:
            parted.append(items.reasoning(reasoning) | {"id": f"rs_{item.get('id', len(parted))}"})
        if answer == text:
            parted.append(item)
        else:
            parted.append(item | {"content": items.assistant_message(answer)["content"]})
    return parted
