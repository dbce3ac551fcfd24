"""A rollout whose loop runs in someone else's process, seen only through its model calls.

The recovery rule is the journal's, with no session state. What differs is how an attempt shows: by a higher
`-aN` in the capture key, or by the first call after this process started.
"""

from collections.abc import Mapping
from itertools import count

from gym_core.capture.call import Call
from gym_core.capture.draft import Draft
from gym_core.capture.rows import TrainingRow
from gym_core.conversation import Conversation
from gym_core.errors import StaleAttemptError
from gym_core.identity import EpisodeId
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.journal import Journal, owner_of
from gym_core.rollout.records import Change, Delete, Put
from gym_core.rollout.step import Step, StepKind
from gym_core.strict_json import JsonObject

_KEY_ATTEMPT, _USED = "key_attempt", "used/"


class HarnessRollout:
    def __init__(self, rollout_id: str, records: Mapping[str, bytes], *, reuse_replies: bool) -> None:
        self.journal = Journal(rollout_id, records)
        self.attempt: Attempt | None = None
        self.key_attempt = int(records[_KEY_ATTEMPT]) if _KEY_ATTEMPT in records else None
        """The highest N seen in a key. None while the rollout has no data."""
        self._owner = owner_of(rollout_id)
        self._reuse_replies = reuse_replies
        self._taken: set[Step] = set()
        self._last_used_in = {
            slot.removeprefix(_USED): int(body) for slot, body in records.items() if slot.startswith(_USED)
        }

    def admit(self, episode: EpisodeId) -> tuple[Attempt, list[Change]]:
        self._check_current(episode)
        if self.attempt and episode.attempt == self.key_attempt:
            return self.attempt, []
        self.key_attempt, self._taken = episode.attempt, set()
        self.attempt, changes = self.journal.begin(use_state=False)
        return self.attempt, [*changes, Put(self._owner, _KEY_ATTEMPT, str(episode.attempt).encode())]

    def ask(self, digest: str) -> tuple[Step, bytes | None]:
        """The step for a request, and its saved reply if that is to be reused. No step serves twice in an attempt."""
        steps = (Step(StepKind.MODEL, digest, occurrence) for occurrence in count())
        step = next(s for s in steps if s not in self._taken and (self._reuse_replies or not self.journal.reply(s)))
        self._taken.add(step)
        return step, self.journal.reply(step)

    def draft(self, attempt: Attempt, step: Step, conversation: Conversation, params: JsonObject) -> Draft:
        # A harness that outlived this server goes on from replies that the new attempt was never asked for.
        return self.journal.draft(attempt, step, conversation, params, from_any_attempt=True)

    def withdraw(self, attempt: Attempt, step: Step) -> None:
        """The reply did not reach the harness. Its retry takes the same step, and with it the saved prefix."""
        if attempt is self.attempt:
            self._taken.discard(step)

    def deliver(self, attempt: Attempt, step: Step) -> list[Change]:
        self.journal.check(attempt)
        call: Call | None = self.journal.use(attempt, step)
        if call is None:
            return []
        self._last_used_in[call.id] = attempt.id.attempt
        return [Put(self._owner, _USED + call.id, str(attempt.id.attempt).encode())]

    def rows(self, episode: EpisodeId, reward: float | None) -> list[TrainingRow] | None:
        """The rows of the latest attempt, and of those that it went on from. None if the key made no call."""
        self._check_current(episode)
        if episode.attempt != self.key_attempt:
            return None
        tree, attempts = self.journal.tree, {self.journal.head.attempts - 1}
        while True:
            needed = tree.needed_for(each for each in tree.calls if self._last_used_in.get(each) in attempts)
            reached = {self._last_used_in.get(call.id, -1) for call in needed}
            if reached <= attempts:
                return tree.rows(episode.rollout_id, reward, dict.fromkeys(call.id for call in needed))
            attempts |= reached

    def remove(self, episode: EpisodeId) -> list[Change]:
        """Discard everything, unless a later attempt than `episode` has taken it over."""
        if self.key_attempt is None or self.key_attempt > episode.attempt:
            return []
        self.journal.retire()
        self.journal, self.attempt, self.key_attempt, self._last_used_in = Journal(episode.rollout_id), None, None, {}
        return [Delete(self._owner)]

    def _check_current(self, episode: EpisodeId) -> None:
        if self.key_attempt is not None and episode.attempt < self.key_attempt:
            newer = EpisodeId(episode.rollout_id, self.key_attempt).capture_key
            raise StaleAttemptError(f"{episode.capture_key} was replaced by {newer}. Use that key, or a later attempt.")
