"""A rollout whose loop runs in someone else's process, seen only through its model calls.

The recovery rule is the journal's, with no session state. What differs is how an attempt shows: by a higher
`-aN` in the capture key, or by the first call after this process started.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from typing import NamedTuple

from gym_core import strict_json
from gym_core.capture.call import Call
from gym_core.capture.draft import Draft
from gym_core.conversation import Conversation
from gym_core.errors import StaleAttemptError
from gym_core.identity import EpisodeId, check_not_replaced
from gym_core.identity import digest as digest_of
from gym_core.records import Change, Delete, Put
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.job import WHOLE_ROLLOUT
from gym_core.rollout.journal import Journal, owner_of
from gym_core.rollout.step import Step, StepKind
from gym_core.strict_json import JsonObject

_KEY_ATTEMPT, _USED, _ASKED, _HELD, _SETTLED = "key_attempt", "used/", "asked/", "held", "settled/"
_LOST = "the policy server lost some of its calls, as it does in a restart without a store"
_UNSURE = "calls from before a restart of the server are left out, since no later one repeats or continues them"


class _Use(NamedTuple):
    """When a call's reply was last delivered, and for which request."""

    key_attempt: int
    attempt: int
    digest: str
    is_repeat: bool


class HarnessRollout:
    def __init__(self, rollout_id: str, records: Mapping[str, bytes], *, reuse_replies: bool) -> None:
        self.rollout_id = rollout_id
        self.journal = Journal(rollout_id, records)
        self.attempt: Attempt | None = None
        self.key_attempt = int(records[_KEY_ATTEMPT]) if _KEY_ATTEMPT in records else None
        """The highest N seen in a key. None while the rollout has no data."""
        self._owner = owner_of(rollout_id)
        self._reuse_replies = reuse_replies
        self._taken: set[Step] = set()
        self._uses = {
            slot.removeprefix(_USED): _Use(*strict_json.loads(body))
            for slot, body in records.items()
            if slot.startswith(_USED)
        }
        self._earlier_uses: dict[Step, _Use | None] = {}
        self._asked = {slot: Step.from_key(body.decode()) for slot, body in records.items() if slot.startswith(_ASKED)}
        self._held = set(map(Step.from_key, strict_json.loads(records.get(_HELD, b"[]"))))
        """A checkpoint saved these steps before their replies were delivered."""
        self._undelivered: set[Step] = set()
        self._broken_off: Counter[str] = Counter()
        """By digest, the calls that are known to have got no reply, and have not been retried yet."""
        self._retries: dict[Step, int] = {}
        """The count with which each was last asked for."""
        self._settled = {slot: strict_json.loads(body) for slot, body in records.items() if slot.startswith(_SETTLED)}

    @property
    def is_served(self) -> bool:
        return self.attempt is not None

    def admit(self, episode: EpisodeId) -> tuple[Attempt, list[Change]]:
        check_not_replaced(episode, self.key_attempt, StaleAttemptError)
        if self.attempt and episode.attempt == self.key_attempt:
            return self.attempt, []
        self.key_attempt = episode.attempt
        self._taken, self._undelivered, self._earlier_uses = set(), set(), {}
        self._broken_off, self._retries = Counter(), {}
        self.attempt, changes = self.journal.begin(use_state=False)
        return self.attempt, [*changes, Put(self._owner, _KEY_ATTEMPT, str(episode.attempt).encode())]

    def ask(
        self, digest: str, idempotency_key: str | None = None, *, retries: int = 0
    ) -> tuple[Step, bytes | None, list[Change]]:
        """The step for a request, and its saved reply if that is to be reused.

        No step serves twice in an attempt, unless the caller says that this is the same call again: by its key, or as
        the official clients do, which count their `retries` and send no key.
        """
        slot = _ASKED + digest_of(idempotency_key)
        step = self._missed(digest, retries) if retries and not idempotency_key else self._asked.get(slot)
        if step is None or step.digest != digest or step in self._undelivered:
            step = next(each for each in _steps_for(digest) if each not in self._taken and self._is_free(each))
        self._taken.add(step)
        self._undelivered.add(step)
        if retries:
            self._retries[step] = retries
        if not idempotency_key:
            return step, self.journal.reply(step), []
        self._asked[slot] = step
        return step, self.journal.reply(step), [Put(self._owner, slot, step.key.encode())]

    def settle(self, loop: str, call_ids: list[str]) -> list[Change]:
        """A loop has ended, and used just these calls. Only it can know: it replays some, and abandons others.

        They go by their ids, because a request that arrived twice has one idempotency key and two replies.
        """
        name, _, number = loop.partition("/")
        attempt = int(number) if name == WHOLE_ROLLOUT and number.isdecimal() else 0
        slot = _SETTLED + digest_of(name if name == WHOLE_ROLLOUT else loop)
        earlier = self._settled.get(slot, {})
        if earlier.get("key_attempt") == self.key_attempt and earlier.get("attempt", 0) > attempt:
            return []  # An abandoned loop has ended after the one that replaced it.
        self._settled[slot] = {"key_attempt": self.key_attempt, "attempt": attempt, "calls": call_ids}
        return [Put(self._owner, slot, strict_json.dumps(self._settled[slot]))]

    def held(self) -> dict[str, bytes]:
        """The record that a checkpoint adds, so that a finished reply that was held back is not generated again."""
        return {_HELD: strict_json.dumps(sorted(step.key for step in self._held | self._undelivered))}

    @staticmethod
    def carried_over(records: Mapping[str, bytes], episode: EpisodeId) -> dict[str, bytes]:
        """Saved records as the ledger of `episode`, which goes on from the attempt that made them."""
        carried = dict(records)
        source = int(records[_KEY_ATTEMPT])
        for slot, body in records.items():
            if slot.startswith(_USED) and (use := _Use(*strict_json.loads(body))).key_attempt == source:
                carried[slot] = strict_json.dumps(list(use._replace(key_attempt=episode.attempt)))
            if slot.startswith(_SETTLED) and (settled := strict_json.loads(body))["key_attempt"] == source:
                carried[slot] = strict_json.dumps(settled | {"key_attempt": episode.attempt})
        return carried | {_KEY_ATTEMPT: str(episode.attempt).encode()}

    def draft(self, attempt: Attempt, step: Step, conversation: Conversation, params: JsonObject) -> Draft:
        # A harness that outlived this server goes on from replies that the new attempt was never asked for.
        draft = self.journal.draft(attempt, step, conversation, params, from_any_attempt=True)
        draft.is_always_named = True  # `captured` follows the links between calls.
        return draft

    def deliver(self, attempt: Attempt, step: Step) -> list[Change]:
        self.journal.check(attempt)
        assert self.key_attempt is not None
        self._undelivered.discard(step)
        changes: list[Change] = []
        if step in self._held:
            self._held.remove(step)
            changes.append(Put(self._owner, _HELD, strict_json.dumps([each.key for each in self._held])))
        if (call := self.journal.use(attempt, step)) is None:
            return changes
        self._earlier_uses[step] = self._uses.get(call.id)
        use = _Use(self.key_attempt, attempt.id.attempt, step.digest, is_repeat=call.id in self._uses)
        return [*changes, self._set_use(call.id, use)]

    def withdraw(self, attempt: Attempt, step: Step) -> list[Change]:
        """The reply did not reach the harness, so it is not trained on. A retry takes the step and its prefix."""
        if attempt is not self.attempt:
            return []
        self._taken.discard(step)
        self._undelivered.discard(step)
        changes = []
        if step in self._earlier_uses and (call := self.journal.use(attempt, step)):
            del attempt.used[call.id]
            changes.append(self._set_use(call.id, self._earlier_uses.pop(step)))
        if not self._was_given(step):
            self._broken_off[step.digest] += 1
        return changes

    def captured(self, episode: EpisodeId) -> tuple[list[Call], list[str]] | None:
        """The calls that rows need, and the ids to train on: the latest attempt's, and those that it went on from.

        None if the key made no call.
        """
        check_not_replaced(episode, self.key_attempt, StaleAttemptError)
        if episode.attempt != self.key_attempt:
            return None
        if settled := [each["calls"] for each in self._settled.values() if each["key_attempt"] == episode.attempt]:
            return self._exactly(list(dict.fromkeys(call_id for call_ids in settled for call_id in call_ids)))
        tree = self.journal.tree
        latest = self.journal.head.attempts - 1
        by_attempt: dict[int, list[str]] = {}
        for call_id, use in self._uses.items():
            if use.key_attempt == episode.attempt:
                by_attempt.setdefault(use.attempt, []).append(call_id)
        trained: set[str] = set()
        pending = by_attempt.pop(latest, [])
        asked = {self._uses[call_id].digest for call_id in pending}
        while pending:
            call = tree.calls[pending.pop()]
            if call.id in trained:
                continue
            trained.add(call.id)
            pending += filter(None, (call.parent, call.follows))
            # Under one key, only a restart of this server parts two attempts. Here the harness went on across it.
            if call.id in self._uses:
                pending += by_attempt.pop(self._uses[call.id].attempt, [])
        used = [each for each in tree.calls if each in trained]
        calls = tree.needed_for(used)
        left_out = {self._uses[call_id].digest for call_ids in by_attempt.values() for call_id in call_ids}
        has_repeats = any(use.is_repeat for use in self._uses.values() if use.attempt == latest)
        if left_out and not (left_out & asked or has_repeats):
            return [*calls, Call("unsure", untrainable=_UNSURE)], [*used, "unsure"]
        return calls, used

    def remove(self, episode: EpisodeId) -> list[Change]:
        """Discard everything, unless a later attempt than `episode` has taken it over."""
        if self.key_attempt is None or self.key_attempt > episode.attempt:
            return []
        self.close()
        self.journal = Journal(episode.rollout_id, {})
        self.key_attempt = None
        self._uses, self._asked, self._held, self._settled = {}, {}, set(), {}
        return [Delete(self._owner)]

    def close(self) -> None:
        """Calls that are still running can add nothing."""
        self.journal.retire()
        self.attempt = None

    def _exactly(self, used: list[str]) -> tuple[list[Call], list[str]]:
        if not all(call_id in self.journal.tree.calls for call_id in used):
            return [Call("lost", untrainable=_LOST)], ["lost"]
        return self.journal.tree.needed_for(used), used

    def _missed(self, digest: str, retries: int) -> Step | None:
        """The reply that this retry has most likely missed. Retries of several like requests each get another."""
        if self._broken_off[digest]:
            self._broken_off[digest] -= 1
            return None
        known = takewhile(lambda step: step in self._taken or self.journal.reply(step), _steps_for(digest))
        given = filter(self._was_given, known)
        return max((step for step in given if self._retries.get(step, 0) < retries), default=None)

    def _was_given(self, step: Step) -> bool:
        call = self.journal.call_of(step)
        return bool(call and call.id in self._uses and self._uses[call.id].key_attempt == self.key_attempt)

    def _is_free(self, step: Step) -> bool:
        return self._reuse_replies or step in self._held or not self.journal.reply(step)

    def _set_use(self, call_id: str, use: _Use | None) -> Change:
        if use is None:
            del self._uses[call_id]
            return Delete(self._owner, _USED + call_id)
        self._uses[call_id] = use
        return Put(self._owner, _USED + call_id, strict_json.dumps(list(use)))


def _steps_for(digest: str) -> Iterator[Step]:
    return (Step(StepKind.MODEL, digest, occurrence) for occurrence in count())
