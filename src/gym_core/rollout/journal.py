"""One rollout's journal, and the recovery rule.

A rollout is a series of steps. The journal holds the reply of each finished step and the newest saved
session state. To recover, an attempt installs that state and runs the agent's loop from the top:

* Session steps (seed, tools, game moves) that the state includes are answered from their saved replies.
  Later ones are dropped, because their effect on the session is lost, and so they run again. The loop goes on with
  what they answer now, so no saved turn is ever scored against another observation than the one that it was given.
* Model calls and the agent's own steps are answered from their saved replies while the request is the same.
  A model call that did not finish continues from its cuts.

Steps match by request digest and occurrence, never by position. An attempt that needs anything new before
it has asked for every included step, in order, has diverged: its transcript would not describe the installed state.

A rollout is `open` until it is `finished` or `failed`, and only a failed one can be reopened. While it is open, at most
one attempt is live. `begin` replaces that one, and a write by any other raises `StaleAttemptError`.

A rollout that may be forked keeps its steps in a history, and its records here only point there: see history.py.

This file has the rule. What it works on is in saved_replies.py, saved_session.py and cuts.py, and what a fork's member
begins with in inheritance.py.

Methods that change the journal return the changes. The caller makes them durable before acting on them.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Self

from attrs import asdict, evolve, frozen

from gym_core import strict_json
from gym_core.capture.call import Call
from gym_core.capture.draft import Draft, envelope_digest, find_parent
from gym_core.capture.tree import CallTree
from gym_core.conversation import Conversation
from gym_core.errors import StaleAttemptError
from gym_core.identity import EpisodeId
from gym_core.model_call import Response, did_not_fit
from gym_core.parts import ChangedParts
from gym_core.records import Change, Delete, Place, Put
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.cuts import Cuts
from gym_core.rollout.deaths import Deaths
from gym_core.rollout.forks import STAMP
from gym_core.rollout.history import History, Kept, Turn
from gym_core.rollout.inheritance import INHERITED, Prefix, inherited_records
from gym_core.rollout.kills import Repeats
from gym_core.rollout.notes import digest_of_reply
from gym_core.rollout.outcome import Failure, FailureKind, Outcome
from gym_core.rollout.positions import Positioned
from gym_core.rollout.results import TASK
from gym_core.rollout.saved_replies import SavedReplies
from gym_core.rollout.saved_session import SavedSession
from gym_core.rollout.step import Step, StepKind
from gym_core.strict_json import JsonObject

HEAD, OUTCOME = "head", "outcome"

RetryFailed = Literal["resume", "resample"]
Status = Literal["open", "finished", "failed"]
Describe = Callable[[], JsonObject]
"""Gives a failed outcome's `unfinished`. It is not called for an attempt that another follows."""

_FAULTS_IN_CODE = {
    FailureKind.ENVIRONMENT_ERROR,
    FailureKind.ENVIRONMENT_TIMEOUT,
    FailureKind.INVALID_REWARD,
    FailureKind.AGENT_ERROR,
    FailureKind.AGENT_TIMEOUT,
}
_REFUSALS = {FailureKind.MODEL_REJECTED, FailureKind.RESOURCES_REJECTED, FailureKind.PROMPT_TOO_LONG}
_MAX_EXCUSES = 20


@frozen
class Head:
    """The small record that says where a rollout stands."""

    status: Status = "open"
    attempts: int = 0
    resamples: int = 0
    terminal: bool = False
    faulty_step: str | None = None
    """Where the environment's or agent's own code last failed."""

    @classmethod
    def from_bytes(cls, record: bytes) -> Self:
        return cls(**strict_json.loads(record))

    def should_run(self, retry_failed: RetryFailed | None) -> bool:
        """Whether a new run takes this rollout up."""
        return self.status != "finished" and (not self.terminal or retry_failed is not None)


def owner_of(rollout_id: str) -> str:
    return f"rollout/{rollout_id}"


def rollout_of(owner: str) -> str:
    return owner.removeprefix("rollout/")


class Journal:
    """What one rollout has saved. Only its newest attempt can write to it."""

    def __init__(
        self, rollout_id: str, records: Mapping[str, bytes], *, owner: str = "", history: History | None = None
    ) -> None:
        self.rollout_id = rollout_id
        self.fork = history.fork if history else None
        self.head = Head.from_bytes(records[HEAD]) if HEAD in records else Head()
        self._owner = owner or owner_of(rollout_id)
        self._history = history
        self._prefix = Prefix(self.fork, history) if history and self.fork else None
        self._inheritance: dict[str, bytes] = {}
        """The records of a fork's prefix, until they are written."""
        if history and self.fork and INHERITED not in records:
            self._inheritance = inherited_records(self.fork, history)
            records = {**self._inheritance, **records}
        self._load(records)
        self._next_position = max(map(self._replies.position_of, self._replies), default=-1) + 1
        if history:
            self._next_position, history.kept = history.next_position, {}
        self._live: Attempt | None = None
        self._diverged = False
        self._recovers_with_state = True
        self._dropped: dict[Step, str] = {}
        """The digests of the replies to session steps that are to run again."""
        self.unsaved_steps = 0
        """The live attempt's finished session steps that a kill would have it take again."""
        self.failures = 0
        """Failed attempts since the journal was loaded."""
        self.excuses = 0
        """And those that ended for something that was none of this rollout's doing."""
        self.was_harness_killed = False
        """Whether a signal has ended the harness of one of those attempts."""
        self.repeats = Repeats()
        self.deaths = Deaths(self._owner, records, is_resumed=bool(self.head.attempts))

    @property
    def owner(self) -> str:
        """Of its records in the store."""
        return self._owner

    @property
    def tree(self) -> CallTree:
        """The capture ledger: the tokens of the saved model calls."""
        return self._replies.tree

    @property
    def has_parts(self) -> bool:
        return bool(self._session.parts)

    def reopen(self, retry_failed: RetryFailed | None) -> list[Change]:
        """Take up a failed rollout again. `resample` forgets its steps and changes its seeds."""
        if self.head.status != "failed":
            return []
        if retry_failed == "resample":
            return self.start_over()
        faulty_step = None if self.head.terminal else self.head.faulty_step
        head = evolve(self.head, status="open", terminal=False, faulty_step=faulty_step)
        return [Delete(self._owner, OUTCOME), self._set(head)]

    def start_over(self) -> list[Change]:
        """Forget all steps. The task and the session's random numbers stay; the samples are new."""
        self._load({})
        return [Delete(self._owner), self._set(Head(attempts=self.head.attempts, resamples=self.head.resamples + 1))]

    def give_up(self, failure: Failure, row: JsonObject | None = None) -> tuple[Outcome, list[Change]]:
        """End for good, whatever attempt is running."""
        self._live = None
        return self._failed(self.head, evolve(failure, terminal=True), {TASK: row} if row else {})

    def begin(self, *, use_state: bool, continues: str | None = None) -> tuple[Attempt, list[Change]]:
        """Replace the running attempt, if any. Without `use_state` the new one starts from the seed, or a fork's state.

        A state that only refers to a server's session is good for one attempt: the one that `continues` the
        checkpoint from which that server has just been restored, or the attempt that has left the session to it.
        """
        assert self.head.status == "open"
        changes: list[Change] = [Put(self._owner, slot, body) for slot, body in self._inheritance.items()]
        self._inheritance = {}
        session, replies = self._session, self._replies
        is_state_usable = use_state and not self._diverged and session.reference in (None, continues)
        if session.state and not is_state_usable:
            self._diverged = False
            changes += session.drop()
            if inherited := self._inherited_state:
                changes += session.save(inherited, is_in_history=True)
        lost = [step for step in replies if step.kind.in_session and not session.includes(replies.position_of(step))]
        self._dropped |= {step: digest_of_reply(replies.reply_to(step)) for step in lost}
        changes += map(replies.drop, lost)
        self.unsaved_steps, self._recovers_with_state = 0, use_state
        episode_id = EpisodeId(self.rollout_id, self.head.attempts)
        state = session.state.body if session.state else None
        self._live = Attempt(episode_id, state, {step: replies.reply_to(step) for step in replies})
        return self._live, [*changes, self._set(evolve(self.head, attempts=self.head.attempts + 1))]

    def reply(self, step: Step) -> bytes | None:
        return self._replies.reply_to(step) if step in self._replies else None

    def call_of(self, step: Step) -> Call | None:
        return self._replies.call_of(step)

    def draft(
        self,
        attempt: Attempt,
        step: Step,
        conversation: Conversation,
        params: JsonObject,
        *,
        from_any_attempt: bool = False,
        envelope: str | None = None,
    ) -> Draft:
        """The draft for a model call: its parent among the calls that the attempt has used, and its saved prefix.

        A caller that knows the `envelope_digest` of the `params` can give it.
        """
        tree, envelope = self._replies.tree, envelope or envelope_digest(params)
        visible = (attempt.used, tree.calls) if from_any_attempt else (attempt.used,)
        cuts = self._cuts.of(step)
        if cuts and cuts[0].parent is not None and cuts[0].parent not in visible[-1]:
            cuts = []
        draft = Draft(tree, find_parent(tree, conversation, envelope, *visible), cuts)
        draft.envelope = envelope
        return draft

    def save_cut(self, attempt: Attempt, step: Step, draft: Draft) -> list[Change]:
        """Save what a running model call has generated since its last cut."""
        self.check(attempt)
        return self._cuts.save(step, draft)

    def use(self, attempt: Attempt, step: Step) -> Call | None:
        """The loop has been given this step's reply, so its tokens belong to the attempt."""
        attempt.given.append(step)
        if call := self._replies.call_of(step):
            attempt.used[call.id] = None
        if self._history and step in self._replies:
            attempt.note_taken(step)
        return call

    def put_away(self, step: Step) -> None:
        """Let go of a reply that is in the store, so that only the loop holds its text. `recall` undoes it."""
        self._replies.put_away(step)

    def places_of_put_away(self) -> list[Place]:
        return list(self._replies.put_away_at().values())

    def recall(self, stored: Mapping[Place, bytes]) -> None:
        """Once an attempt has ended with no result. `stored` are the records at `places_of_put_away`."""
        for step, place in self._replies.put_away_at().items():
            if place not in stored:
                raise StaleAttemptError(f"The journal of rollout {self.rollout_id} was discarded while it ran.")
            self._replies.recall(step, stored[place])

    def replies_given(self, attempt: Attempt) -> Iterator[tuple[Step, Any]]:
        for step in attempt.given:
            if reply := self.reply(step):
                yield step, strict_json.loads(reply, any_depth=True)

    def note_turn(self, attempt: Attempt, step: Step) -> list[Change]:
        """The loop has asked for its next model call, from which it can then be forked."""
        if not self._history or attempt is not self._live:
            return []
        turn = attempt.turns - 1
        if self._prefix:
            self._prefix.check_turn(turn, step)
        since, attempt.taken_in_turn = attempt.taken_in_turn, []
        return self._history.note_turn(turn, Turn(step.key, sorted(map(self._replies.position_of, since))))

    def check_follows_its_prefix(self, attempt: Attempt) -> None:
        """Before a fork's member is scored. One that has left out a part of the prefix did not begin where it says."""
        if self._prefix:
            self._prefix.check_followed(attempt)

    def differs_from_before(self, step: Step, reply: bytes) -> bool:
        """Whether a session step that has run again gave another reply the last time."""
        return step in self._dropped and self._dropped.pop(step) != digest_of_reply(reply)

    def record(
        self,
        attempt: Attempt,
        step: Step,
        reply: bytes,
        state: bytes | None = None,
        call: Call | None = None,
        parts: ChangedParts | None = None,
    ) -> list[Change]:
        """Save a step's reply and, in the same write, its tokens or the session's state after it."""
        self.check(attempt)
        assert state is None or step.kind.in_session
        if self._prefix:
            self._prefix.check_reply(step, reply)
        position = self._next_position
        record, stored = self._replies.add(step, position, reply, call)
        self._next_position += 1
        if step.kind.in_session:
            attempt.session_steps += 1
            self.unsaved_steps += 1
        changes = self._cuts.drop(step)
        if self._history:
            changes += self._history.keep(position, Kept(step, record, state), parts or {})
            if step.kind.in_session:  # The session includes it even if the loop has stopped waiting for it.
                attempt.note_taken(step)
        elif parts:
            changes += self._session.save_parts(parts)
        changes.append(stored)
        if state is not None:
            changes += self._session.save(Positioned(position, state), is_in_history=self._history is not None)
            if self._recovers_with_state:  # Otherwise it is saved only for forks.
                self.unsaved_steps = 0
        return changes

    def places_of_parts(self) -> list[Place]:
        """Where a history has the parts of the saved state."""
        if not self._history:
            return []
        return self._history.places_of_parts(filter(self._session.includes, self._replies.session_positions()))

    def save_state(self, attempt: Attempt, state: bytes, *, reference: str | None = None) -> list[Change]:
        """Save the session's state between steps. `reference` names the checkpoint in which a server keeps it."""
        self.check(attempt)
        if not (included := self._replies.session_positions()):
            return []
        if not reference:  # A reference is good only after a restore.
            self.unsaved_steps = 0
        return self._session.save(Positioned(max(included), state), reference=reference)

    def finish(
        self, attempt: Attempt, result: JsonObject, captured: tuple[list[Call], list[str]] | None = None
    ) -> tuple[Outcome, list[Change]]:
        """End with a result, which takes the place of the steps and keeps the tokens of the calls that were used.

        Where a model server holds the tokens, `captured` is its calls and the ids of those to train on.
        """
        self.check(attempt)
        assert not attempt.owes_steps, "a diverged attempt is never scored"
        # A fork's prefix is its parent's to train on.
        prefix = map(self._replies.call_of, self._prefix.steps if self._prefix else ())
        inherited = {call.id for call in prefix if call}
        own = [call_id for call_id in attempt.used if call_id not in inherited]
        calls, used = captured or (self.tree.needed_for(own), own)
        stored: JsonObject = {"result": result | {STAMP: self.fork.stamp} if self.fork else result}
        if len(calls) > len(used):
            stored["used"] = used
        text, own_copy = strict_json.dumps_and_copy(stored)
        packed_calls = b"".join(map(Call.pack, calls))
        body = strict_json.with_attachment(text, packed_calls)
        outcome = Outcome.from_json(self.rollout_id, own_copy, packed_calls, len(body))
        self._live = None
        self._load({})
        head = self._set(Head("finished", self.head.attempts, self.head.resamples))
        turns = self._history.end_at(attempt.turns) if self._history else []
        return outcome, [Delete(self._owner), head, Put(self._owner, OUTCOME, body), *turns]

    def fail(
        self, attempt: Attempt, failure: Failure, *, max_attempts: int, describe: Describe = dict
    ) -> tuple[Outcome | None, list[Change]]:
        """End an attempt that failed. There is no outcome if the rollout should be tried again now."""
        self.check(attempt)
        self._live = None
        self.failures += 1
        in_code = failure.kind in _FAULTS_IN_CODE
        terminal = failure.terminal or failure.kind in _REFUSALS or (in_code and failure.step == self.head.faulty_step)
        head = evolve(self.head, faulty_step=failure.step) if in_code else self.head
        if self.failures < max_attempts and not terminal:
            return None, [self._set(head)]
        outcome, changes = self._failed(head, evolve(failure, terminal=terminal), describe())
        if failure.kind is FailureKind.PROMPT_TOO_LONG:
            changes += self._drop_calls_that_did_not_fit()
        return outcome, changes

    def excuse(self, attempt: Attempt) -> bool:
        """End an attempt at no cost. False if that has happened so often that the rollout may be the cause."""
        self.check(attempt)
        if self.excuses == _MAX_EXCUSES:
            return False
        self._live = None
        self.excuses += 1
        return True

    def diverge(self, attempt: Attempt) -> None:
        """End an attempt that cannot use its state. That is no failure: the next one starts from the seed."""
        self.check(attempt)
        assert attempt.state is not None
        self._live = None
        self.distrust_state()

    def give_up_inherited_state(self) -> None:
        """From now on, a fork's member replays its prefix."""
        assert self._prefix
        self._prefix.state = None

    @property
    def has_only_inherited_state(self) -> bool:
        inherited, saved = self._inherited_state, self._session.state
        return bool(inherited and saved and saved.position == inherited.position)

    @property
    def _inherited_state(self) -> Positioned | None:
        """None once the prefix's steps have run again."""
        state = self._prefix.state if self._prefix else None
        return state if state and state.position in self._replies.session_positions() else None

    def distrust_state(self) -> None:
        """The next attempt starts from the seed, or from a fork's state."""
        self._diverged = True

    def retire(self) -> None:
        self._live = None

    def check(self, attempt: Attempt) -> None:
        if attempt is not self._live:
            raise StaleAttemptError(f"Attempt {attempt.id.attempt} of rollout {self.rollout_id} has ended.")

    def _failed(self, head: Head, failure: Failure, unfinished: JsonObject) -> tuple[Outcome, list[Change]]:
        unfinished = unfinished | ({STAMP: self.fork.stamp} if self.fork else {})
        body = strict_json.dumps({"failure": asdict(failure)} | ({"unfinished": unfinished} if unfinished else {}))
        return Outcome.from_bytes(self.rollout_id, body), [
            self._set(evolve(head, status="failed", terminal=failure.terminal)),
            Put(self._owner, OUTCOME, body),
        ]

    def _load(self, records: Mapping[str, bytes]) -> None:
        self._replies = SavedReplies(self._owner, records, self._history)
        self._session = SavedSession(self._owner, records, self._history)
        self._cuts = Cuts(self._owner, records)

    def _drop_calls_that_did_not_fit(self) -> list[Change]:
        """A retry may meet a larger context window."""
        replies = self._replies
        calls = (step for step in replies if step.kind is StepKind.MODEL)
        unfit = [step for step in calls if did_not_fit(Response(strict_json.loads(replies.reply_to(step))))]
        return [replies.drop(step) for step in unfit]

    def _set(self, head: Head) -> Put:
        self.head = head
        return Put(self._owner, HEAD, strict_json.dumps(asdict(head)))
