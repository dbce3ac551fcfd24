"""The capture ledger, for a trainer that calls its engine itself.

Each attempt has a tree of calls. A call stores only the tokens that it adds to its parent's, so the path from the root
to a call spells all that the model saw and sampled. A prompt that extends no call starts a new root. Each path to a
leaf becomes one training row, and a token that several paths share is trained on in the first.

The ledger only grows, until an attempt is retired: then a fence is written and its tree is deleted (`fences.py`).
Every write returns changes, which the caller makes durable before acting on it.
"""

import math
from collections.abc import Iterable

from gym_core.capture.call import Call
from gym_core.capture.rows import TrainingRow
from gym_core.capture.tree import CallTree
from gym_core.errors import InputError
from gym_core.fences import Fenced
from gym_core.records import Change, Put


class CaptureLedger(Fenced[CallTree]):
    """A tree of calls for each capture key. A key is a rollout id, with `-aN` after it for attempt N."""

    _OWNER = "ledger/"

    def record(self, key: str, call: Call) -> list[Change]:
        """Add a call. Repeating it changes nothing; a bad one is refused and changes nothing."""
        episode, tree = self._open(key)
        if not tree.add(call):
            return []
        return [Put(self._keep(episode, tree), str(len(tree.calls)), call.pack())]

    def resolve(self, key: str, prompt_ids: Iterable[int]) -> tuple[str | None, list[int]]:
        """The `parent` and `prompt` of a call with this whole prompt. One that extends no call starts a branch."""
        parent, rest = self._open(key)[1].split(prompt_ids)
        return parent, rest.tolist()

    def tokens(self, key: str, call_id: str) -> list[int]:
        """All the ids up to the end of a call: what the next prompt begins with."""
        return self._open(key)[1].tokens(call_id).tolist()

    def rows(self, key: str, reward: float | None = None, *, used: Iterable[str] | None = None) -> list[TrainingRow]:
        """Training rows for all the calls, or for those `used`: leave out replies that the agent never got."""
        episode, tree = self._open(key)
        if not tree.calls:
            raise InputError(f"No call was recorded under {key}. Check the key and its -aN.")
        if reward is not None and not math.isfinite(reward):
            raise InputError(f"The reward is {reward}. Give a finite number, or None.")
        return tree.rows(episode.rollout_id, reward, None if used is None else dict.fromkeys(used))

    def _load(self, slots: dict[str, bytes]) -> CallTree:
        return CallTree(call for slot in sorted(slots, key=int) for call in Call.unpack(slots[slot]))
