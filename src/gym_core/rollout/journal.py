"""One rollout's journal, and the recovery rule.

A rollout is a series of steps. The journal holds the reply of each finished step and the newest saved
session state. To recover, an attempt installs that state and runs the agent's loop from the top:

* Session steps (seed, tools, game moves) that the state includes are answered from their saved replies.
  Later ones are dropped, because their effect on the session is lost, and so they run again.
* Model calls and the agent's own steps are answered from their saved replies while the request is the same.
  A model call that did not finish continues from its cuts.

Steps match by request digest and occurrence, never by position. An attempt that needs anything new before
it has asked for every included step, in order, has diverged: its transcript would not describe the installed state.

A rollout is `open` until it is `finished` or `failed`, and only a failed one can be reopened. While it is open, at most
one attempt is live. `begin` replaces that one, and a write by any other raises `StaleAttemptError`.

A rollout that may be forked keeps its steps in a history, and its records here only point there: see history.py.

Methods that change the journal return the changes. The caller makes them durable before acting on them.
"""

import struct
from collections.abc import Mapping
from typing import Literal, NamedTuple, Self

from attrs import asdict, evolve, frozen

from gym_core import strict_json
from gym_core.capture.call import Call
from gym_core.capture.draft import Draft, find_parent
from gym_core.capture.tree import CallTree
from gym_core.conversation import Conversation
from gym_core.errors import StaleAttemptError
from gym_core.identity import EpisodeId, sha256
from gym_core.model_call import Response, did_not_fit
from gym_core.parts import ChangedParts, is_part
from gym_core.records import Change, Delete, Put
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.deaths import Deaths
from gym_core.rollout.forks import STAMP
from gym_core.rollout.history import History, Kept, Turn
from gym_core.rollout.outcome import Failure, FailureKind, Outcome
from gym_core.rollout.step import Step, StepKind
from gym_core.strict_json import JsonObject

HEAD, OUTCOME, CUT, _STATE, _REFERENCE, _STEP = "head", "outcome", "cut/", "state", "reference", "step/"
_INHERITED = "inherited"
_POSITION = struct.Struct("<I")

RetryFailed = Literal["resume", "resample"]
Status = Literal["open", "finished", "failed"]

_FAULTS_IN_CODE = {
    FailureKind.ENVIRONMENT_ERROR,
    FailureKind.ENVIRONMENT_TIMEOUT,
    FailureKind.INVALID_REWARD,
    FailureKind.AGENT_ERROR,
    FailureKind.AGENT_TIMEOUT,
}
_REFUSALS = {FailureKind.MODEL_REJECTED, FailureKind.RESOURCES_REJECTED, FailureKind.PROMPT_TOO_LONG}
_MAX_EXCUSES = 20


class _Saved(NamedTuple):
    """A reply or a state, and the place in the journal of the step that it came from."""

    position: int
    body: bytes

    def to_bytes(self) -> bytes:
        return _POSITION.pack(self.position) + self.body

    @classmethod
    def from_bytes(cls, record: bytes) -> Self:
        return cls(_POSITION.unpack_from(record)[0], record[_POSITION.size :])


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
        self._inheritance = self._inherited(history) if history and _INHERITED not in records else {}
        """The records of a fork's prefix, until they are written."""
        records = {**self._inheritance, **records} if self._inheritance else records
        self._state = _Saved.from_bytes(records[_STATE]) if _STATE in records else None
        self._reference = records[_REFERENCE].decode() if _REFERENCE in records else None
        self._parts = set(filter(is_part, records))
        self._replies: dict[Step, _Saved] = {}
        self._calls: dict[Step, Call] = {}
        self._cuts: dict[Step, list[Call]] = {}
        self.tree = CallTree()
        """The capture ledger: the tokens of the saved model calls."""
        steps = {slot: _Saved.from_bytes(record) for slot, record in records.items() if slot.startswith(_STEP)}
        for slot, saved in sorted(steps.items(), key=lambda pair: pair[1].position):
            reply, packed = strict_json.split_attachment(history.kept[saved.position].record if history else saved.body)
            self._keep(Step.from_key(slot.removeprefix(_STEP)), _Saved(saved.position, reply), *Call.unpack(packed))
        cuts = (slot.removeprefix(CUT).rpartition("/") for slot in records if slot.startswith(CUT))
        for key, _, index in sorted(cuts, key=lambda parts: int(parts[2])):
            self._cuts.setdefault(Step.from_key(key), []).extend(Call.unpack(records[f"{CUT}{key}/{index}"]))
        self._next_position = max((saved.position for saved in steps.values()), default=-1) + 1
        self._prefix: dict[Step, str] = {}
        """A fork's inherited steps, each with a digest of its reply."""
        if history:
            self._take_up(history)
        self._live: Attempt | None = None
        self._diverged = False
        self.unsaved_steps = 0
        """The live attempt's finished session steps that a kill would have it take again."""
        self.failures = 0
        """Failed attempts since the journal was loaded."""
        self.excuses = 0
        """And those that ended for something that was none of this rollout's doing."""
        self.was_harness_killed = False
        """Whether a signal has ended the harness of one of those attempts."""
        self.deaths = Deaths(self._owner, records, is_resumed=bool(self.head.attempts))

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
        self._forget_steps()
        return [Delete(self._owner), self._set(Head(attempts=self.head.attempts, resamples=self.head.resamples + 1))]

    def give_up(self, failure: Failure) -> tuple[Outcome, list[Change]]:
        """End for good, whatever attempt is running."""
        self._live = None
        return self._failed(self.head, evolve(failure, terminal=True))

    def begin(self, *, use_state: bool, continues: str | None = None) -> tuple[Attempt, list[Change]]:
        """Replace the running attempt, if any. Without `use_state` the new one starts from the seed.

        A state that only refers to a server's session is good for one attempt: the one that `continues` the
        checkpoint from which that server has just been restored, or the attempt that has left the session to it.
        """
        assert self.head.status == "open"
        changes: list[Change] = [Put(self._owner, slot, body) for slot, body in self._inheritance.items()]
        self._inheritance = {}
        is_state_usable = use_state and not self._diverged and self._reference in (None, continues)
        if self._state and not is_state_usable:
            self._state = self._reference = None
            self._diverged = False
            changes += [Delete(self._owner, _STATE), Delete(self._owner, _REFERENCE)]
            changes += self._save_parts(dict.fromkeys(self._parts))
        last_included = self._state.position if self._state else -1
        for step, saved in list(self._replies.items()):
            if step.kind.in_session and saved.position > last_included:
                del self._replies[step]
                changes.append(Delete(self._owner, _STEP + step.key))
        self.unsaved_steps = 0
        episode_id = EpisodeId(self.rollout_id, self.head.attempts)
        replies = {step: saved.body for step, saved in self._replies.items()}
        self._live = Attempt(episode_id, self._state.body if self._state else None, replies)
        return self._live, [*changes, self._set(evolve(self.head, attempts=self.head.attempts + 1))]

    def reply(self, step: Step) -> bytes | None:
        return self._replies[step].body if step in self._replies else None

    def draft(
        self,
        attempt: Attempt,
        step: Step,
        conversation: Conversation,
        params: JsonObject,
        *,
        from_any_attempt: bool = False,
    ) -> Draft:
        """The draft for a model call: its parent among the calls that the attempt has used, and its saved prefix."""
        visible = (attempt.used, self.tree.calls) if from_any_attempt else (attempt.used,)
        cuts = self._cuts.get(step, [])
        if cuts and cuts[0].parent is not None and cuts[0].parent not in visible[-1]:
            cuts = []
        return Draft(self.tree, find_parent(self.tree, conversation, params, *visible), cuts)

    def save_cut(self, attempt: Attempt, step: Step, draft: Draft) -> list[Change]:
        """Save what a running model call has generated since its last cut."""
        self.check(attempt)
        if (cut := draft.cut()) is None:
            return []
        changes = self._drop_cuts(step) if draft.cuts == 1 else []
        cuts = self._cuts.setdefault(step, [])
        cuts.append(cut)
        return [*changes, Put(self._owner, f"{CUT}{step.key}/{len(cuts) - 1}", cut.pack())]

    def use(self, attempt: Attempt, step: Step) -> Call | None:
        """The loop has been given this step's reply, so its tokens belong to the attempt."""
        if call := self._calls.get(step):
            attempt.used[call.id] = None
        if self._history and step in self._replies:
            attempt.given.append(step)
        return call

    def note_turn(self, attempt: Attempt, step: Step) -> list[Change]:
        """The loop asks for its next model call, from which it can then be forked."""
        if not self._history or attempt is not self._live:
            return []
        turn, attempt.turns = attempt.turns, attempt.turns + 1
        if self.fork and turn == self.fork.turn and self.fork.step not in (None, step.key):
            raise self.fork.refusal(f"the agent asks for something else in model call {turn}")
        # The session's state also includes the steps that the loop has stopped waiting for.
        taken = (each for each in self._replies if each.kind.in_session and not attempt.has_saved_reply(each))
        since = [each for each in dict.fromkeys([*attempt.given, *taken]) if each not in attempt.noted]
        attempt.noted.update(since)
        return self._history.note_turn(turn, Turn(step.key, sorted(self._replies[each].position for each in since)))

    def check_follows_its_prefix(self, attempt: Attempt) -> None:
        """Before a fork's member is scored. One that has left out a part of the prefix did not begin where it says."""
        if self.fork and attempt.turns <= self.fork.turn:
            raise self.fork.refusal(f"it ends after {attempt.turns} model calls")
        if self.fork and not attempt.noted.union(attempt.given).issuperset(self._prefix):
            raise self.fork.refusal("the agent takes other steps")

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
        assert step not in self._replies and (state is None or step.kind.in_session)
        if self.fork and step in self._prefix and self._prefix[step] != sha256(reply):
            raise self.fork.refusal(
                f"a {step.kind} step gave {reply.decode(errors='replace'):.200}, which is not the same"
            )
        saved = _Saved(self._next_position, reply)
        self._keep(step, saved, call)
        self._next_position += 1
        if step.kind.in_session:
            attempt.session_steps += 1
            self.unsaved_steps += 1
        record = strict_json.with_attachment(reply, call.pack() if call else b"")
        changes = self._drop_cuts(step)
        if self._history:
            changes += self._history.keep(saved.position, Kept(step, record, state), parts or {})
        elif parts:
            changes += self._save_parts(parts)
        changes.append(Put(self._owner, _STEP + step.key, self._stored(saved.position, record)))
        if state is not None:
            changes += self._put_state(_Saved(saved.position, state), self._stored(saved.position, state), None)
        return changes

    @property
    def has_parts(self) -> bool:
        return bool(self._parts)

    def places_of_parts(self) -> list[tuple[str, str]]:
        """Where a history has the parts of the saved state."""
        if not (self._history and self._state):
            return []
        included = (saved.position for step, saved in self._replies.items() if step.kind.in_session)
        return self._history.places_of_parts(each for each in included if each <= self._state.position)

    @property
    def owner(self) -> str:
        """Of its records in the store."""
        return self._owner

    def save_state(self, attempt: Attempt, state: bytes, *, reference: str | None = None) -> list[Change]:
        """Save the session's state between steps. `reference` names the checkpoint in which a server keeps it."""
        self.check(attempt)
        included = [saved.position for step, saved in self._replies.items() if step.kind.in_session]
        if not included:
            return []
        saved = _Saved(max(included), state)
        return self._put_state(saved, saved.to_bytes(), reference)

    def finish(
        self, attempt: Attempt, result: JsonObject, captured: tuple[list[Call], list[str]] | None = None
    ) -> tuple[Outcome, list[Change]]:
        """End with a result, which takes the place of the steps and keeps the tokens of the calls that were used.

        Where a model server holds the tokens, `captured` is its calls and the ids of those to train on.
        """
        self.check(attempt)
        assert not attempt.owes_steps, "a diverged attempt is never scored"
        # A fork's prefix is its parent's to train on.
        inherited = {self._calls[step].id for step in self._prefix if step in self._calls}
        own = [call_id for call_id in attempt.used if call_id not in inherited]
        calls, used = captured or (self.tree.needed_for(own), own)
        stored: JsonObject = {"result": result | {STAMP: self.fork.stamp} if self.fork else result}
        if len(calls) > len(used):
            stored["used"] = used
        body = strict_json.with_attachment(strict_json.dumps(stored), b"".join(call.pack() for call in calls))
        outcome = Outcome.from_bytes(self.rollout_id, body)
        self._live = None
        self._forget_steps()
        head = self._set(Head("finished", self.head.attempts, self.head.resamples))
        turns = self._history.end_at(attempt.turns) if self._history else []
        return outcome, [Delete(self._owner), head, Put(self._owner, OUTCOME, body), *turns]

    def fail(self, attempt: Attempt, failure: Failure, *, max_attempts: int) -> tuple[Outcome | None, list[Change]]:
        """End an attempt that failed. There is no outcome if the rollout should be tried again now."""
        self.check(attempt)
        self._live = None
        self.failures += 1
        in_code = failure.kind in _FAULTS_IN_CODE
        terminal = failure.terminal or failure.kind in _REFUSALS or (in_code and failure.step == self.head.faulty_step)
        head = evolve(self.head, faulty_step=failure.step) if in_code else self.head
        if self.failures < max_attempts and not terminal:
            return None, [self._set(head)]
        outcome, changes = self._failed(head, evolve(failure, terminal=terminal))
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

    def distrust_state(self) -> None:
        """The next attempt starts from the seed."""
        self._diverged = True

    def retire(self) -> None:
        self._live = None

    def check(self, attempt: Attempt) -> None:
        if attempt is not self._live:
            raise StaleAttemptError(f"Attempt {attempt.id.attempt} of rollout {self.rollout_id} has ended.")

    def _failed(self, head: Head, failure: Failure) -> tuple[Outcome, list[Change]]:
        return Outcome(self.rollout_id, failure=failure), [
            self._set(evolve(head, status="failed", terminal=failure.terminal)),
            Put(self._owner, OUTCOME, strict_json.dumps({"failure": asdict(failure)})),
        ]

    def _inherited(self, history: History) -> dict[str, bytes]:
        if not (fork := history.fork):
            return {}
        records = {_STEP + history.kept[each].step.key: _POSITION.pack(each) for each in fork.positions}
        with_state = [each for each in fork.positions if history.kept[each].state is not None]
        if with_state and fork.uses_state:
            records[_STATE] = _POSITION.pack(max(with_state))
        return records | {_INHERITED: b""}

    def _take_up(self, history: History) -> None:
        self._next_position = history.next_position
        if self._state and not self._state.body:  # Otherwise a checkpoint has saved it between steps.
            self._state = self._state._replace(body=history.kept[self._state.position].state or b"")
        for kept in map(history.kept.__getitem__, self.fork.positions if self.fork else ()):
            self._prefix[kept.step] = sha256(strict_json.split_attachment(kept.record)[0])
        history.kept = {}

    def _stored(self, position: int, body: bytes) -> bytes:
        """A history has the body already."""
        return _Saved(position, b"" if self._history else body).to_bytes()

    def _keep(self, step: Step, saved: _Saved, call: Call | None = None) -> None:
        if call:
            self.tree.add(call)
            self._calls[step] = call
        self._replies[step] = saved

    def _save_parts(self, changed: ChangedParts) -> list[Change]:
        """Write them together with the record of the step that changed them. Only their names are kept here."""
        changes: list[Change] = []
        for name, content in changed.items():
            if not is_part(name):
                raise ValueError(f"{name!r:.60} is not the name of a part")
            if content is None:
                self._parts.discard(name)
                changes.append(Delete(self._owner, name))
            else:
                self._parts.add(name)
                changes.append(Put(self._owner, name, content))
        return changes

    def _put_state(self, state: _Saved, record: bytes, reference: str | None) -> list[Change]:
        changes: list[Change] = [Put(self._owner, _STATE, record)]
        if reference:
            changes.append(Put(self._owner, _REFERENCE, reference.encode()))
        else:
            self.unsaved_steps = 0  # Not for a reference, which is good only after a restore.
            if self._reference:
                changes.append(Delete(self._owner, _REFERENCE))
        self._state, self._reference = state, reference
        return changes

    def _drop_calls_that_did_not_fit(self) -> list[Change]:
        """A retry may meet a larger context window."""
        calls = {step: saved.body for step, saved in self._replies.items() if step.kind is StepKind.MODEL}
        unfit = [step for step, reply in calls.items() if did_not_fit(Response(strict_json.loads(reply)))]
        for step in unfit:
            del self._replies[step]
        return [Delete(self._owner, _STEP + step.key) for step in unfit]

    def _drop_cuts(self, step: Step) -> list[Change]:
        return [Delete(self._owner, f"{CUT}{step.key}/{index}") for index in range(len(self._cuts.pop(step, ())))]

    def _forget_steps(self) -> None:
        self._replies, self._calls, self._cuts = {}, {}, {}
        self._state = self._reference = None
        self.tree = CallTree()
        self._parts = set()

    def _set(self, head: Head) -> Put:
        self.head = head
        return Put(self._owner, HEAD, strict_json.dumps(asdict(head)))
