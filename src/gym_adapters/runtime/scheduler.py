"""Starts queued rollouts while there is room, and stops those that are cancelled, overdue or stale."""

import heapq
import time
from collections.abc import Callable, Mapping

import anyio
from anyio.abc import TaskGroup

from gym_adapters.environments.watch import WatchedServer
from gym_adapters.runtime.attempt import MODEL_CALL
from gym_adapters.runtime.checkpointer import Checkpointer
from gym_adapters.runtime.dispatch import DispatchRunner, EpisodeServer
from gym_adapters.runtime.runner import Runner
from gym_adapters.runtime.seat import Seat
from gym_adapters.runtime.settings import Settings
from gym_adapters.storage.store import Commit, Store
from gym_adapters.tasks import Signal, is_stray_cancel
from gym_core import Failure, FailureKind, GymError, Outcome, StorageError, wire_ids
from gym_core.records import Change
from gym_core.rollout import groups, journal
from gym_core.rollout.groups import Groups
from gym_core.rollout.job import Job
from gym_core.rollout.journal import Journal
from gym_core.rollout.outcome import split_rollout_id
from gym_core.rollout.weights import Weights
from gym_core.strict_json import JsonObject

_OLDEST_LISTED = 5
_STRAY_CANCEL = (
    "The task of rollout {} was cancelled from outside gym-core. Look in the environment and the agent for "
    "`task.cancel()`, or for an await of a cancelled task. What was saved is safe."
)


class Scheduler:
    store: Store
    tasks: TaskGroup

    def __init__(
        self,
        by_environment: Mapping[str, Settings],
        deployment: Checkpointer,
        concurrency: int,
        on_outcome: Callable[[Outcome], None] | None,
    ) -> None:
        self.groups, self.weights, self.run_id = Groups(), Weights(), ""
        self.unmarked = 0
        """The groups up to this submission go by their bare ids."""
        self.changed = Signal()
        self.error: Exception | None = None
        """What stopped all rollouts."""
        self.busy = 0
        """Runners, including stopped ones that are still closing their sessions."""
        self.stale_restarts = 0
        self.is_held = False
        """No rollout starts."""
        self._by_environment, self._shared = by_environment, next(iter(by_environment.values()))
        self._deployment, self.concurrency, self._on_outcome = deployment, concurrency, on_outcome
        self._runners: dict[str, Runner] = {}
        self._deadlines: dict[str, anyio.CancelScope] = {}
        self._shared.generations.on_parked = self.changed.notify
        self._shared.waits.on_change = self._on_outage
        self._uses_servers = any(isinstance(each.environment, WatchedServer) for each in by_environment.values())

    @property
    def all_are_parked(self) -> bool:
        return len(self._shared.generations.parked) == self.busy == len(self._runners)

    def in_flight(self) -> JsonObject:
        """For the status file."""
        steps, now = self._deployment.host.gate.running_steps(), time.monotonic()
        calls, runners = sum(step.name == MODEL_CALL for step in steps), self._runners.values()
        repeated = {
            "generations" if getattr(self._shared.engine, "gives_token_ids", False) else "model_calls": calls,
            "other_steps": len(steps) - calls,
            "unsaved_steps": sum(runner.unsaved_steps for runner in runners),
        }
        oldest = [
            {
                "rollout_id": wire_ids.own_id(step.entry.episode.rollout_id),
                "step": step.name,
                "seconds": round(now - step.since, 3),
            }
            for step in heapq.nsmallest(_OLDEST_LISTED, steps, key=lambda step: step.since)
            if step.entry.episode
        ]
        is_served = isinstance(self._shared.environment, EpisodeServer)
        return {
            "oldest_steps": oldest,
            "kill_would_repeat": {"served_rollouts": len(runners)} if is_served else repeated,
        }

    def dispatch(self) -> None:
        while self.groups.counts.waiting and self.busy < self.concurrency:
            if self.error or self.is_held or self._shared.shutdown.is_stopping or self._shared.waits.cause:
                return
            rollout_id = self.groups.start_next()
            group_id, seat = split_rollout_id(rollout_id)[0], Seat(self._deployment.host, self.store)
            settings = self._by_environment[self.groups.environment_of(group_id)]
            is_served = isinstance(settings.environment, EpisodeServer)
            runner = DispatchRunner(settings, seat, self._deployment) if is_served else Runner(settings, seat)
            self._runners[rollout_id] = runner
            self.busy += 1
            self.tasks.start_soon(self._run, rollout_id, runner, seat)
            if (seconds := self.groups.timeout_of(group_id)) and group_id not in self._deadlines:
                self._deadlines[group_id] = anyio.CancelScope()
                self.tasks.start_soon(self._end_when_overdue, group_id, seconds, self._deadlines[group_id])
            self.changed.notify()

    def discard(self, group_id: str) -> list[Change]:
        for rollout_id in self.groups.members(group_id):
            self._fence(rollout_id)
        self._drop_deadline(group_id)
        self.changed.notify()
        return self.groups.discard(group_id)

    async def adopt(self, weights: Weights) -> None:
        """Take up a weight version, while no rollout can start."""
        oldest = weights.oldest if weights.restarts else None
        suspects = [] if oldest is None else self.groups.older_than(oldest)
        # Read first: from the first change to the write, nothing may come between.
        saved = dict(zip(suspects, await self.store.read_all(list(map(journal.owner_of, suspects))), strict=True))
        self.weights, self._shared.generations.version = weights, weights.version
        stale, changes = ([], []) if oldest is None else self.groups.restart_older_than(oldest)
        for rollout_id in stale:
            self._fence(rollout_id)
            changes += Journal(rollout_id, saved.get(rollout_id, {})).start_over()
        self.stale_restarts += len(stale)
        await self.store.write([weights.record(), *changes])

    def stop_all(self) -> None:
        for runner in self._runners.values():
            runner.stop()

    def _fence(self, rollout_id: str) -> None:
        if runner := self._runners.pop(rollout_id, None):
            runner.fence()
        else:
            self._deployment.dismiss(self._key_of(rollout_id), None, has_result=False, is_over=True)

    def _key_of(self, rollout_id: str, resamples: int = 0) -> str:
        submission = self.groups.submission_of(split_rollout_id(rollout_id)[0])
        if self._uses_servers and submission > self.unmarked:
            return wire_ids.key_of(rollout_id, self.run_id, submission, resamples)
        return rollout_id

    def _on_outage(self, cause: str | None) -> None:
        if cause is None:
            self.dispatch()

    def _drop_deadline(self, group_id: str) -> None:
        if scope := self._deadlines.pop(group_id, None):
            scope.cancel()

    async def _end_when_overdue(self, group_id: str, seconds: float, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                await self._wait_for_deadline(seconds)
        except GymError as error:  # An outage has lasted too long.
            self.fail(error)
        if scope.cancel_called or self.error or self._shared.shutdown.is_stopping:
            return
        failure = Failure(FailureKind.GROUP_TIMEOUT, f"Its group did not end within {seconds:g} s.")
        try:
            overdue = self.groups.unended(group_id)
            # Read first: from the first change to the last write, nothing may come between.
            heads = await self.store.read_slot(list(map(journal.owner_of, overdue)), journal.HEAD)
            if scope.cancel_called:
                return
            for rollout_id in self.groups.unended(group_id):
                if (runner := self._runners.get(rollout_id)) and runner.has_ended:
                    continue
                self._fence(rollout_id)
                head = heads.get(journal.owner_of(rollout_id), b"{}")
                outcome, changes = Journal(rollout_id, {journal.HEAD: head}).give_up(failure)
                commit = self.store.write(changes)  # `take` reads the outcome back, which waits for this.
                self.groups.end(outcome)
                self.tasks.start_soon(self._report_when_durable, commit, outcome)
        except StorageError as error:
            self.fail(error)
        self._drop_deadline(group_id)
        self.changed.notify()

    async def _wait_for_deadline(self, seconds: float) -> None:
        """It begins again if a model or a judge turns out to hang, since nobody knows for how long that has been."""
        engines = [self._shared.generations.outages, *self._shared.patient_judges.values()]
        while True:
            with self._shared.timeouts.pausable(seconds):
                await anyio.sleep_forever()
            if not any([await each.explains_delay() for each in engines]):
                return

    async def _report_when_durable(self, commit: Commit, outcome: Outcome) -> None:
        try:
            await commit
            if self._on_outcome:
                self._on_outcome(outcome)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.stop_all()
        self.changed.notify()

    async def _run(self, rollout_id: str, runner: Runner, seat: Seat) -> None:
        try:
            try:
                await self._run_seated(rollout_id, runner, seat)
            finally:
                if not runner.fenced:
                    del self._runners[rollout_id]
                    if runner.outcome:
                        self._end(runner.outcome)
        except Exception as error:
            self.fail(error)
        except anyio.get_cancelled_exc_class():
            if not is_stray_cancel():
                raise
            # Passed on, it would end the caller's block as if all had gone well.
            self.fail(GymError(_STRAY_CANCEL.format(rollout_id)))
        finally:
            self.busy -= 1
            self.dispatch()
            self.changed.notify()

    def _end(self, outcome: Outcome) -> None:
        self.groups.end(outcome)
        if self.groups.has_ended(outcome.group_id):
            self._drop_deadline(outcome.group_id)
        if self._on_outcome:
            self._on_outcome(outcome)

    async def _run_seated(self, rollout_id: str, runner: Runner, seat: Seat) -> None:
        group, records = await self.store.read_all([groups.row_owner_of(rollout_id), journal.owner_of(rollout_id)])
        if runner.fenced:
            return
        if self.weights.restarts:
            self.store.write(self.groups.note_begun(rollout_id, self.weights.version or 0))
        head = journal.Head.from_bytes(records.get(journal.HEAD, b"{}"))
        key = self._key_of(rollout_id, head.resamples)
        seat.entry, caller, continues = await self._deployment.admit(key, head.attempts)
        seat.entry.value, (row, submission) = runner, groups.read_group(group)
        try:
            await runner.run(
                Job(
                    rollout_id=rollout_id,
                    row=row,
                    submission=submission,
                    records=records,
                    run_id=self.run_id,
                    caller=caller,
                    continues=continues,
                )
            )
        finally:
            seat.vacate()
            if runner.outcome:
                seat.entry.value = None  # A cycle, which would keep the outcome until a full collection.
            has_result = bool(runner.outcome and runner.outcome.result)
            self._deployment.dismiss(key, seat.entry, has_result=has_result, is_over=has_result or runner.fenced)
