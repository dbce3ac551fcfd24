"""The owner of a journal, and the permits that it gives to runners.

One process owns a run's journal, its gate and its stop state. A runner may be in another process, so it has none of
these. It has a `Permit`, through which it writes and begins each step. That gives one place for each way to stop:

| To stop | The owner | Then |
|---|---|---|
| one rollout | revokes its permit | it can write nothing, whatever is still running |
| model calls, at a budget | begins no more of them | the run ends once no step is running |
| the run, as planned | is `DRAINING` | no step begins, and the running ones are saved |
| the run, after a signal | is `INTERRUPTED` | no step begins, and only tokens are saved |
"""

import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import anyio
from attrs import define

from gym_adapters.by_reference import ByReference
from gym_adapters.control.host import ParticipantHost
from gym_adapters.environments.local import LocalEnvironment
from gym_adapters.storage import checkpoints
from gym_adapters.storage.store import PendingWrite, Store
from gym_adapters.tasks import DONE
from gym_adapters.threads import call
from gym_adapters.workers.pool import Backend
from gym_adapters.workers.suspects import Gathering, Suspects
from gym_core import Entry, Outcome, StaleAttemptError, StepType, WorkerLostError
from gym_core.checkpoint.gate import RunningStep
from gym_core.parts import Parts, is_part
from gym_core.records import Change, Place
from gym_core.rollout.actions import MODEL_CALL
from gym_core.rollout.budget import UNCOUNTED, Budget
from gym_core.rollout.job import Job
from gym_core.rollout.stopping import MAY_WRITE, RunState, WriteKind
from gym_core.seeing.pace import PLACES, place_of
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)


class Permit(Gathering, Protocol):
    """All that a runner has of its owner. It may be a proxy, so it has only methods, with positional arguments."""

    def write(self, changes: Iterable[Change], kind: WriteKind, /) -> PendingWrite: ...

    async def read(self, places: Sequence[Place], /) -> dict[Place, bytes]: ...

    async def read_parts(self, journal_owner: str, kept_at: Sequence[Place], known: int, /) -> Parts: ...

    def begin_step(self, ticket: int, name: str, step_type: StepType, /) -> Awaitable[None]: ...

    def end_step(self, ticket: int, /) -> None: ...

    def wait_until_open(self) -> Awaitable[None]: ...

    def mark_restart(self) -> None: ...

    def spend(self, tokens: int, /) -> None: ...


@define
class Reached:
    """How far a rollout has come. A server keeps it from one permit to the next."""

    continues: str | None = None
    """The checkpoint from which its servers were restored, until a runner has taken that up."""
    last_step: str = "seed"
    has_acted: bool = False
    """Whether a step has begun that may have changed a session."""


class IssuedPermit(ByReference):
    """A permit as its owner sees it."""

    entry: Entry

    def __init__(self, owner: "Owner", reached: Reached | None = None) -> None:
        self.runner: Any = None
        self.is_revoked = False
        self.has_ended = False
        """Its outcome is written, though its session may still be closing."""
        self.before_write: Callable[[], None] | None = None
        """May refuse a write by raising."""
        self.reached = reached or Reached()
        self._owner = owner
        self._steps: dict[int, RunningStep | None] = {}
        self._suspected: set[int] = set()
        self._was_cut_in_a_call = False

    @property
    def calls_the_model(self) -> bool:
        """Also if it did when it was revoked, since its runner may not have heard of that."""
        running = (step.name for step in self._steps.values() if step)
        return self._was_cut_in_a_call or MODEL_CALL in running

    def may_write(self, kind: WriteKind) -> bool:
        return not self.is_revoked and kind in MAY_WRITE[self._owner.state]

    def write(self, changes: Iterable[Change], kind: WriteKind) -> PendingWrite:
        if not self.may_write(kind):
            raise StaleAttemptError(f"{self.entry.capture_key} was stopped.")
        if self.before_write:
            self.before_write()
        commit = self._owner.store.write(changes)
        if kind is WriteKind.OUTCOME:
            self.has_ended = True
        return commit

    async def read(self, places: Sequence[Place]) -> dict[Place, bytes]:
        """Also once it is revoked: nothing is then written, whatever is read."""
        return await self._owner.store.read_places(places)

    async def read_parts(self, journal_owner: str, kept_at: Sequence[Place], known: int) -> Parts:
        if self.is_revoked:  # Its ancestors' histories may have gone, and its own not yet.
            raise StaleAttemptError(f"{self.entry.capture_key} was stopped.")
        if kept_at:
            return await self._owner.store.read_kept_parts(kept_at, known)
        records = await self._owner.store.read_whole(journal_owner)
        return {slot: body for slot, body in records.items() if is_part(slot)}

    def begin_step(self, ticket: int, name: str, step_type: StepType) -> Awaitable[None]:
        """The boundary before a step. It parks here during a checkpoint, and for good once the run stops."""
        self._steps[ticket] = None  # At once, since over a link `end_step` can overtake the rest.
        self.reached.last_step = name
        if not self._has_waited_enough(name):
            return self._begin_later(ticket, name, step_type)
        self._begin(ticket, name, step_type)
        return DONE

    def end_step(self, ticket: int) -> None:
        if step := self._steps.pop(ticket, None):
            self._owner.end_step(step)

    def begin_suspected(self, ticket: int, is_alone: bool) -> Awaitable[None]:
        if self.is_revoked:
            raise StaleAttemptError(f"{self.entry.capture_key} was stopped.")
        self._suspected.add(ticket)
        return self._owner.suspects.begin_suspected((self, ticket), is_alone)

    def end_suspected(self, ticket: int) -> None:
        self._suspected.discard(ticket)
        self._owner.suspects.end_suspected((self, ticket))

    def wait_until_open(self) -> Awaitable[None]:
        def is_open() -> bool:
            return self.is_revoked or not self._owner.gate.holds_still(self.entry)

        return DONE if is_open() else self._owner.until(is_open)

    def mark_restart(self) -> None:
        self.entry.restart = True

    def spend(self, tokens: int) -> None:
        """Also once it is revoked: they have been paid for."""
        if budget := self._owner.budget:
            self._owner.store.write([budget.spend(tokens)])
            if not tokens and budget.uncounted == 1:
                _log.warning(UNCOUNTED)

    def revoke(self) -> None:
        self.is_revoked, self._was_cut_in_a_call = True, self.calls_the_model
        for ticket in list(self._steps):
            self.end_step(ticket)
        for ticket in list(self._suspected):
            self.end_suspected(ticket)
        if self.runner:
            self.runner.stop(math.inf)
            self._owner.nudge()

    async def snapshot(self, checkpoint_id: str) -> str | None:
        """Save a state that steps do not. Returns the checkpoint that a restored attempt continues, if any."""
        if self.runner is None:
            return self.reached.continues
        with suppress(StaleAttemptError, WorkerLostError):
            continues: str | None = await self.runner.snapshot(checkpoint_id)
            return continues
        return None

    def _has_waited_enough(self, name: str) -> bool:
        owner = self._owner
        if self.is_revoked:
            return True
        return (
            owner.gate.may_go_on(self.entry) and owner.is_running and not (owner.budget and owner.budget.refuses(name))
        )

    async def _begin_later(self, ticket: int, name: str, step_type: StepType) -> None:
        await self._owner.until(lambda: self._has_waited_enough(name))
        self._begin(ticket, name, step_type)

    def _begin(self, ticket: int, name: str, step_type: StepType) -> None:
        if self.is_revoked or ticket not in self._steps:
            raise StaleAttemptError(f"{self.entry.capture_key} was stopped.")
        self._steps[ticket] = self._owner.gate.begin_step(self.entry, name, step_type)
        if step_type is StepType.WAIT:
            self.reached.has_acted = True


class Owner(ParticipantHost):
    """`shard` is a `Shard`, or a pool of workers that each have one."""

    store: Store
    budget: Budget | None = None

    def __init__(self, kind: str, instance: str, shard: Backend, **hosting: Any) -> None:
        super().__init__(kind, instance, **hosting)
        self.shard = shard
        self.suspects = Suspects()
        self._permits: set[IssuedPermit] = set()

    @property
    def is_running(self) -> bool:
        return self.state is RunState.OPEN

    async def run_job(self, permit: IssuedPermit, job: Job) -> Outcome | None:
        """None if it was stopped. Cancelling does not stop it, so that a planned stop can wait for its steps."""
        self._permits.add(permit)
        try:
            permit.runner = await self.shard.make(permit, job, self.waiting_for)
            if permit.is_revoked or not self.is_running:
                return None
            permit.reached.continues = None
            with anyio.CancelScope(shield=True):
                outcome: Outcome | None = await permit.runner.run()
            return outcome
        except (StaleAttemptError, WorkerLostError):
            if permit.may_write(WriteKind.PROGRESS):
                raise
            return None
        finally:
            self._permits.remove(permit)
            permit.runner = None
            permit.revoke()

    async def drain(self, seconds: float) -> None:
        """Stop as planned. Running `wait` steps get two thirds of `seconds`, and closing the sessions the rest."""
        self.state = max(self.state, RunState.DRAINING)
        deadline = anyio.current_time() + seconds

        def has_drained() -> bool:
            return self.state is RunState.INTERRUPTED or not self.gate.has_wait_steps()

        try:
            with anyio.CancelScope(shield=True):
                await self.wait(has_drained, seconds * 2 / 3)
        finally:
            self.stop_runners(deadline - anyio.current_time())

    def stop_runners(self, close_within: float = math.inf) -> None:
        self.state = max(self.state, RunState.DRAINING)
        for permit in self._permits:
            if permit.runner:
                permit.runner.stop(close_within)

    def on_admission(self, is_open: bool) -> None:
        self.shard.hold_timeouts(not is_open)


class OwnRollouts(Owner):
    """The owner in a `Rollouts`. Its journal is copied whole, so a record only says which checkpoint it continues."""

    def __init__(self, shard: Backend, environments: Iterable[object]) -> None:
        super().__init__("agent", "rollouts", shard)
        classes = dict.fromkeys(each.resources for each in environments if isinstance(each, LocalEnvironment))
        self._releases = [each.release_snapshots for each in classes if hasattr(each, "release_snapshots")]
        self.keeps_external_state = bool(self._releases)
        self.step_seconds = dict.fromkeys(PLACES, 0.0)
        """Of the steps that have ended, by where they were spent."""

    def end_step(self, step: RunningStep) -> None:
        super().end_step(step)
        self.step_seconds[place_of(step.name)] += step.entry.used_at - step.since

    async def export(self, entry: Entry, checkpoint_id: str) -> JsonObject:
        continues = await entry.value.snapshot(checkpoint_id) if isinstance(entry.value, IssuedPermit) else entry.value
        return {"session": {"continues": continues}, "episode": {"journal": checkpoints.JOURNAL}}

    async def install(self, entry: Entry, record: JsonObject) -> None:
        entry.value = record["session"]["continues"]

    async def release(self, kept: Sequence[str]) -> None:
        for release in self._releases:
            await call(release, kept)
