"""Starts queued rollouts while there is room, and stops those that are cancelled, overdue or stale."""

import time
from collections.abc import Callable, Mapping
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup

from gym_adapters.environments.episode_server import EpisodeServer
from gym_adapters.environments.watch import WatchedServer
from gym_adapters.runtime.checkpointer import Checkpointer
from gym_adapters.runtime.owner import IssuedPermit, Owner
from gym_adapters.runtime.remote_run import RemotePermit
from gym_adapters.scheduling.run_shard import RunShard
from gym_adapters.scheduling.trials import Trials
from gym_adapters.storage.store import Store
from gym_adapters.tasks import Signal, is_stray_cancel
from gym_core import GymError, Outcome, WorkerLostError, wire_ids
from gym_core.records import Change
from gym_core.rollout import groups, history, journal
from gym_core.rollout.deaths import Losses
from gym_core.rollout.groups import Groups
from gym_core.rollout.history import History
from gym_core.rollout.job import Job
from gym_core.rollout.outcome import split_rollout_id
from gym_core.rollout.stopping import WriteKind
from gym_core.rollout.weights import Weights

_STRAY_CANCEL = (
    "The task of rollout {} was cancelled from outside gym-core. Look in the environment and the agent for "
    "`task.cancel()`, or for an await of a cancelled task. What was saved is safe."
)


class Scheduler:
    tasks: TaskGroup

    def __init__(
        self,
        owner: Owner,
        shard: RunShard,
        checkpointer: Checkpointer,
        concurrency: int,
        on_outcome: Callable[[Outcome], None],
    ) -> None:
        self.groups = Groups()
        self.weights = Weights()
        self.run_id = ""
        self.concurrency = concurrency
        self.unmarked = 0
        """The groups up to this submission go by their bare ids."""
        self.changed = Signal()
        self.error: Exception | None = None
        """What stopped all rollouts."""
        self.busy = 0
        """Running rollouts, and stopped ones that are still closing their sessions."""
        self.stale_restarts = self.stale_tokens = 0
        self.is_held = False
        """No rollout starts."""
        self.holds_outcomes = False
        """Until they are taken. Not where `on_outcome` may change them."""
        self._owner = owner
        self._shard, self._services = shard, shard.services
        self._checkpointer = checkpointer
        self._on_outcome = on_outcome
        self._permits: dict[str, IssuedPermit] = {}
        self._group_changed: WeakValueDictionary[str, Signal] = WeakValueDictionary()
        """One for each group that is waited for, so that an end does not wake thousands of tasks."""
        self._deadlines: dict[str, anyio.CancelScope] = {}
        self._trials = Trials(shard.services.timeouts, self.changed.notify)
        self._uses_servers = any(isinstance(each, WatchedServer) for each in shard.environments.values())
        self._is_served = any(isinstance(each, EpisodeServer) for each in shard.environments.values())
        shard.on_error = self.fail
        shard.services.generations.on_parked = self.changed.notify
        shard.services.waits.on_change = lambda cause: self.dispatch()

    @property
    def store(self) -> Store:
        return self._owner.store

    @property
    def all_are_parked(self) -> bool:
        return self._shard.parked + self._trials.waiting == self.busy == len(self._permits)

    def dispatch(self) -> None:
        if self.error or self.is_held or self._services.waits.cause or not self._owner.is_running:
            return
        while self.groups.may_start_next(self.busy, self.concurrency):
            rollout_id = self.groups.start_next()
            permit = RemotePermit(self._owner, self._checkpointer) if self._is_served else IssuedPermit(self._owner)
            self._permits[rollout_id] = permit
            self.busy += 1
            self.tasks.start_soon(self._run, rollout_id, permit)
            self._start_deadline(split_rollout_id(rollout_id)[0])
            self.changed.notify()

    def discard(self, group_id: str) -> list[Change]:
        for rollout_id in self.groups.members(group_id):
            self._revoke(rollout_id)
        self._note_over(group_id)
        changes = self.groups.discard(group_id)
        if owners := history.parts_owners_in(changes):
            self._shard.forget_parts(owners)
        return changes

    async def adopt(self, weights: Weights) -> None:
        """Take up a weight version, while no rollout can start."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        with anyio.CancelScope(shield=True):  # What it has stopped must get back into the queue.
            heads = await self._stop_for_heads(lambda: self.groups.stale_under(weights))
        self.weights = weights
        self._shard.set_version(weights.version)
        stale, changes = self.groups.restart_stale(weights, heads)
        self.stale_restarts += len(stale)
        await self.store.write(changes)

    def fail(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
            self._owner.stop_runners()
        self.wake_all()

    def wake_all(self) -> None:
        for signal in (self.changed, *self._group_changed.values()):
            signal.notify()

    async def until_group(self, group_id: str, condition: Callable[[], object]) -> None:
        """Wait for something that the group's end brings about, or for the run to stop."""
        await self._group_changed.setdefault(group_id, Signal()).until(lambda: self.error or condition())

    # One rollout

    async def _run(self, rollout_id: str, permit: IssuedPermit) -> None:
        try:
            try:
                outcome = await self._run_admitted(rollout_id, permit)
            except WorkerLostError:
                permit, outcome = await self._run_on_other_workers(rollout_id, permit)
            if self._permits.get(rollout_id) is permit:  # Otherwise it was cancelled, restarted or overdue.
                del self._permits[rollout_id]
                if outcome:
                    self._end(outcome)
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

    async def _run_on_other_workers(self, rollout_id: str, lost: IssuedPermit) -> tuple[IssuedPermit, Outcome | None]:
        """From its journal, as after a kill. Each try has a permit of its own, and this returns the last."""
        owner = journal.owner_of(rollout_id)
        losses, seconds_lived, was_on_trial = Losses(owner), 0.0, False
        while self._permits.get(rollout_id) is lost:
            permit = self._permits[rollout_id] = IssuedPermit(self._owner)
            permit.entry, permit.has_ended = lost.entry, lost.has_ended
            group, records = await self.store.read_all([groups.row_owner_of(rollout_id), owner])
            if not permit.may_write(WriteKind.OUTCOME):
                return permit, None
            if permit.has_ended:  # It died while it closed the session.
                return permit, Outcome.from_bytes(rollout_id, records[journal.OUTCOME])
            permit.write(losses.note(records, seconds_lived, was_on_trial=was_on_trial), WriteKind.PROGRESS)
            if failure := losses.failure:
                head = {journal.HEAD: records.get(journal.HEAD, b"{}")}
                row, _ = groups.read_group(group)
                outcome, changes = journal.Journal(rollout_id, head).give_up(failure, row)
                await permit.write(changes, WriteKind.OUTCOME)
                return permit, outcome
            async with self._trials.held(losses.trial_seconds) as is_on_trial:
                began = time.monotonic()
                try:
                    return permit, await self._run_admitted(rollout_id, permit)
                except WorkerLostError:
                    lost, seconds_lived, was_on_trial = permit, time.monotonic() - began, is_on_trial()
        return lost, None

    async def _run_admitted(self, rollout_id: str, permit: IssuedPermit) -> Outcome | None:
        group, records = await self.store.read_all([groups.row_owner_of(rollout_id), journal.owner_of(rollout_id)])
        kept = None if permit.is_revoked else await self._history_of(rollout_id, group)
        if permit.is_revoked:
            return None
        if self.weights.restarts:
            self.store.write(self.groups.note_begun(rollout_id, self.weights.version or 0))
        row, submission = groups.read_group(group)
        environment = self.groups.entry_of(split_rollout_id(rollout_id)[0]).environment
        head = journal.Head.from_bytes(records.get(journal.HEAD, b"{}"))
        key = self._key_of(rollout_id, head.resamples)
        permit.entry, caller, permit.reached.continues = await self._checkpointer.admit(key, head.attempts)
        permit.entry.value = permit
        job = Job(
            rollout_id=rollout_id,
            row=row,
            environment=environment,
            submission=submission,
            records=records,
            run_id=self.run_id,
            caller=caller,
            continues=permit.reached.continues,
            history=kept,
        )
        outcome = None
        try:
            outcome = await self._owner.run_job(permit, job)
        finally:
            permit.entry.value = permit.reached.continues
            has_result = bool(outcome and outcome.result)
            is_over = has_result or self._permits.get(rollout_id) is not permit
            self._checkpointer.dismiss(key, permit.entry, has_result=has_result, is_over=is_over)
        return outcome

    async def _history_of(self, rollout_id: str, group: Mapping[str, bytes]) -> History | None:
        entry = self.groups.entry_of(split_rollout_id(rollout_id)[0])
        if not entry.keeps_steps:
            return None
        name, fork = history.name_of(entry.submission, rollout_id), groups.fork_in(group)
        return History.load(name, fork, await self.store.read_all(history.owners_for(name, fork)))

    def _end(self, outcome: Outcome) -> None:
        self.groups.end(outcome)
        if self.holds_outcomes:
            self.groups.untaken.hold(outcome)
        if self.groups.has_ended(outcome.group_id):
            self._note_over(outcome.group_id)
        self._on_outcome(outcome)

    def _note_over(self, group_id: str) -> None:
        """The group has ended, or is about to be discarded."""
        if deadline := self._deadlines.pop(group_id, None):
            deadline.cancel()
        if signal := self._group_changed.get(group_id):
            signal.notify()
        self.changed.notify()

    def _revoke(self, rollout_id: str) -> None:
        if permit := self._permits.pop(rollout_id, None):
            permit.revoke()
        else:
            self._checkpointer.dismiss(self._key_of(rollout_id), None, has_result=False, is_over=True)

    def _key_of(self, rollout_id: str, resamples: int = 0) -> str:
        submission = self.groups.entry_of(split_rollout_id(rollout_id)[0]).submission
        if self._uses_servers and submission > self.unmarked:
            return wire_ids.key_of(rollout_id, self.run_id, submission, resamples)
        return rollout_id

    async def _stop_for_heads(self, chosen: Callable[[], list[str]]) -> dict[str, bytes]:
        """Stop these rollouts, and any that join them meanwhile. Only then are their heads final."""
        stopped: set[str] = set()
        heads: dict[str, bytes] = {}
        while live := [each for each in chosen() if each in self._permits or each not in stopped]:
            for rollout_id in live:
                self._revoke(rollout_id)
            stopped.update(live)
            heads |= await self.store.read_slot([journal.owner_of(each) for each in live], journal.HEAD)
        return heads

    # A group's deadline

    def _start_deadline(self, group_id: str) -> None:
        seconds = self.groups.entry_of(group_id).timeout
        if seconds and group_id not in self._deadlines:
            self._deadlines[group_id] = anyio.CancelScope()
            self.tasks.start_soon(self._end_when_overdue, group_id, seconds, self._deadlines[group_id])

    async def _end_when_overdue(self, group_id: str, seconds: float, scope: anyio.CancelScope) -> None:
        def overdue() -> list[str]:
            ending = {rollout_id for rollout_id, permit in self._permits.items() if permit.has_ended}
            return [each for each in self.groups.unended(group_id) if each not in ending]

        try:
            with scope:
                await self._wait_for_deadline(seconds)
                if not self._owner.is_running:
                    return
                heads = await self._stop_for_heads(overdue)
            if scope.cancel_called:
                return
            outcomes, changes = self.groups.end_overdue(overdue(), heads, seconds)
            commit = self.store.write(changes)  # `take` reads the outcomes back, which waits for this.
            self._note_over(group_id)
            await commit
            for outcome in outcomes:
                self._on_outcome(outcome)
        except Exception as error:
            self.fail(error)

    async def _wait_for_deadline(self, seconds: float) -> None:
        """It begins again if a model or a judge turns out to hang, since nobody knows for how long that has been."""
        while True:
            with self._services.timeouts.pausable(seconds):
                await anyio.sleep_forever()
            if not await self._shard.explains_delay():
                return
