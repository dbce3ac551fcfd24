"""Which call a whole prompt continues, for a trainer that calls its engine itself."""

from collections.abc import Iterable
from operator import is_
from typing import TypeAlias

from gym_core.capture.call import Call
from gym_core.capture.packed_ids import Ids, checked_ids, unpacked

_Tokens: TypeAlias = "list[int] | Ids"

_SAMPLE_SIZE = 64


class PromptSearch:
    """Finds where a whole prompt leaves a tree."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._children: dict[str | None, list[Call]] = {}
        self._is_one_chain = True
        self._last: tuple[str | None, _Tokens] | None = None
        """The call that the last prompt began with, and its tokens. In a chain the next search can start there."""
        self._sample: list[int] = []
        """The final ids of the last prompt, if that was a list."""
        self._sampled_at = slice(0, 0)
        for call in calls:
            self.add(call)

    def add(self, call: Call) -> None:
        if not call.untrainable:
            self._is_one_chain &= call.parent not in self._children
            self._children.setdefault(call.parent, []).append(call)

    def split(self, prompt: Iterable[int]) -> tuple[str | None, Ids]:
        # A loop that extends its own list gives the very same objects each time, and those are compared unread.
        # Any other prompt is packed, since its objects would be slow to compare and large to keep.
        given: _Tokens = prompt if type(prompt) is list and self._has_the_sample(prompt) else checked_ids(prompt)
        self._take_sample(prompt if type(prompt) is list else [])
        parent, start, copy = self._starting_point(given)
        rest = checked_ids(given[start:])
        found, length = self._longest_match(parent, rest)
        del copy[start + length :]
        self._last = found, copy
        return found, rest[length:]

    def _has_the_sample(self, prompt: list[int]) -> bool:
        """It is from the end, since prompts that are otherwise made anew often share their beginning."""
        there = prompt[self._sampled_at]
        return len(there) == len(self._sample) > 0 and all(map(is_, there, self._sample))

    def _take_sample(self, prompt: list[int]) -> None:
        self._sampled_at = slice(max(len(prompt) - _SAMPLE_SIZE, 0), len(prompt))
        self._sample = prompt[self._sampled_at]

    def _starting_point(self, given: _Tokens) -> tuple[str | None, int, _Tokens]:
        """A call that `given` begins with, how many tokens that covers, and a copy of `given`."""
        last, self._last = self._last, None  # Taken, because it is extended in place.
        if last and self._is_one_chain and type(last[1]) is type(given):
            found, known = last
            start = len(known)
            known.extend(given[start:])  # That is far quicker than to slice the beginning off `given`.
            if known == given:
                return found, start, known
        return None, 0, given[:]

    def _longest_match(self, root: str | None, ids: Ids) -> tuple[str | None, int]:
        """Among the descendants of `root`, whose tokens come before `ids`."""
        best = root, 0
        pending = [best]
        while pending:
            parent, start = pending.pop()
            for call in self._children.get(parent, ()):
                own = unpacked(call.packed_prompt, call.packed_generated)
                end = start + len(own)
                if own == ids[start:end]:
                    pending.append((call.id, end))
                    if end > best[1]:
                        best = call.id, end
        return best
