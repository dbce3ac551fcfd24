"""The loops that an agent or environment server runs, with their journals.

A journal is named by its rollout and its request, and not by an attempt. So a later attempt with the same request
goes on from it, whether the earlier one was retired, restored or lost with its process.
"""

import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from attrs import define, field

from gym_adapters import signals
from gym_adapters.control.host import ParticipantHost
from gym_adapters.engines.policy import FORGETS_ATTEMPTS
from gym_adapters.runtime.seat import Seat
from gym_adapters.storage.store import Store
from gym_adapters.workers.pool import Backend
from gym_core import Caller, Delete, Entry, Outcome, Put, Request, StaleAttemptError, WorkerLostError
from gym_core.checkpoint import participant
from gym_core.checkpoint.declarations import Kind
from gym_core.identity import digest
from gym_core.rollout import binding, journal, served
from gym_core.rollout.boundary import boundary_of, records_in, replacing
from gym_core.rollout.job import Grant, Job
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

_JOURNALS = "journals/"  # By rollout id. Each slot is a journal's name, and holds its run id.


@define(eq=False)
class ServedRollout:
    rollout_id: str
    name: str
    run_id: str = ""
    continues: str | None = None
    last_step: str = "seed"
    has_acted: bool = False
    seat: Seat | None = None
    runner: Any = None
    is_stopped: bool = False
    done: anyio.Event | None = field(default=None, repr=False)

    @property
    def owner(self) -> str:
        return journal.owner_of(self.name)


class ServedRollouts(ParticipantHost):
    def __init__(
        self, kind: str, instance: str, backend: Backend, store: Path | None, run_id: str, **hosting: Any
    ) -> None:
        super().__init__(kind, instance, **hosting)
        self._backend, self._path, self._run_id = backend, store, run_id
        self.settings: JsonObject = {}
        self._calls: list[str] = []

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            self._store = await stack.enter_async_context(Store.open(self._path))
            about = await stack.enter_async_context(self._backend.opened())
            self.settings, self._calls = about["settings"], about["calls"]
            await self._store.bind({"use": f"{self.gate.kind} server", "run id": self._run_id, **self.settings})
            stack.enter_context(signals.watching())
            await stack.enter_async_context(self.hosting(self._store))
            stack.callback(self._stop_all)
            yield

    async def run(self, caller: Caller, row: JsonObject, task_digest: str) -> Outcome:
        """One `/run`. Cancelling it stops the loop."""
        Task.from_row(row)
        rollout_id = caller.episode.rollout_id if caller.episode else uuid.uuid4().hex
        key = self.gate.run_key(rollout_id)
        self.gate.admits(Request.RUN, caller)
        if earlier := self.gate.superseded(key, caller):
            await self.free(earlier)
            self.gate.end(earlier)
            self.gate.admits(Request.RUN, caller)
        entry = self.gate.start(key, caller, task_digest)
        loop = entry.value = entry.value or ServedRollout(
            rollout_id, digest(self.lineage_of(caller) or rollout_id, task_digest)
        )
        has_delivered = False
        try:
            outcome = await self.play(entry, loop, caller, row, None)
            await self.until(lambda: self.gate.may_go_on(entry))
            has_delivered = outcome.result is not None
            return outcome
        finally:
            self.gate.end(entry)
            if not served.keeps_journal(
                caller.episode,
                has_delivered=has_delivered,
                requires_ids=self.gate.requires_ids,
                is_durable=bool(self._path),
            ):
                self.drop(loop)

    def lineage_of(self, caller: Caller) -> str | None:
        return served.lineage_of(caller.episode, policy_forgets_attempts=bool(self.settings.get(FORGETS_ATTEMPTS)))

    async def play(
        self, entry: Entry, loop: ServedRollout, caller: Caller, row: JsonObject, grant: Grant | None
    ) -> Outcome:
        """Run a loop from its journal to its outcome."""
        loop.done, seat = anyio.Event(), Seat(self, self._store)
        seat.entry, seat.last_step, seat.has_acted = entry, loop.last_step, loop.has_acted
        try:
            is_new = not loop.run_id
            if is_new:
                known = (await self._store.read(_JOURNALS + loop.rollout_id)).get(loop.name)
                loop.run_id = known.decode() if known else uuid.uuid4().hex
            records = await self._store.read(loop.owner)
            if loop.is_stopped:
                raise StaleAttemptError(f"{entry.capture_key} was stopped.")
            self._store.write([Put(_JOURNALS + loop.rollout_id, loop.name, loop.run_id.encode())])
            if served.has_finished(records):
                if served.outcome_stands(is_activation=bool(grant), is_same_session=not is_new):
                    return Outcome.from_bytes(loop.rollout_id, records[journal.OUTCOME])
                records = {}
                self._store.write([Delete(loop.owner)])
            job = Job(
                rollout_id=loop.rollout_id,
                row=row,
                records=records,
                run_id=loop.run_id,
                journal_owner=loop.owner,
                caller=caller,
                continues=loop.continues,
                grant=grant,
            )
            runner = await self._backend.make(seat, job, self.waiting_for)
            loop.seat, loop.runner = seat, runner
            outcome: Outcome | None = None if loop.is_stopped else await self._run_to_its_end(loop, job)
            if outcome is None:
                raise StaleAttemptError(f"{entry.capture_key} was retired or replaced while it ran.")
            return outcome
        finally:
            seat.vacate()
            loop.continues = None if loop.runner else loop.continues
            loop.last_step, loop.has_acted, loop.seat, loop.runner = seat.last_step, seat.has_acted, None, None
            loop.done.set()

    async def stop(self, loop: ServedRollout) -> None:
        self._stop(loop)
        if loop.done:
            await loop.done.wait()

    def drop(self, loop: ServedRollout) -> None:
        if not self._store.error:
            self._store.write([Delete(loop.owner), Delete(_JOURNALS + loop.rollout_id, loop.name)])

    async def saved(self, loop: ServedRollout, checkpoint_id: str) -> JsonObject:
        """The loop's boundary."""
        continues = await loop.runner.snapshot(checkpoint_id) if loop.runner else loop.continues
        now = loop.seat or loop
        known = {"name": loop.name, "run_id": loop.run_id, "continues": continues, "has_acted": now.has_acted}
        return boundary_of(await self._store.read(loop.owner), now.last_step) | known

    async def restored(self, entry: Entry, boundary: JsonObject) -> ServedRollout:
        assert entry.episode
        records, rollout_id = records_in(boundary["journal"]), entry.episode.rollout_id
        loop = ServedRollout(rollout_id, boundary["name"], boundary["run_id"], boundary["continues"], boundary["next"])
        loop.has_acted = boundary["has_acted"]
        named = [Put(_JOURNALS + rollout_id, loop.name, loop.run_id.encode())] if loop.run_id else []
        await self._store.write([*named, *replacing(loop.owner, records)])
        return loop

    async def export(self, entry: Entry, checkpoint_id: str) -> JsonObject | None:
        boundary = await self.saved(entry.value, checkpoint_id) if entry.value else None
        if self.gate.kind is Kind.ENVIRONMENT:
            return {"task_digest": entry.task_digest, "boundary": boundary}
        return {"session": {"task_digest": entry.task_digest}, "episode": boundary}

    async def install(self, entry: Entry, record: JsonObject) -> None:
        is_environment = self.gate.kind is Kind.ENVIRONMENT
        entry.task_digest = (record if is_environment else record["session"])["task_digest"]
        if boundary := record["boundary" if is_environment else "episode"]:
            entry.value = await self.restored(entry, boundary)

    async def free(self, entry: Entry) -> None:
        if loop := self.loop_of(entry):
            await self.stop(loop)

    async def discard(self, rollout_ids: Sequence[str] | None) -> None:
        if rollout_ids is None:
            return await self._store.clear(keep=(binding.OWNER, participant.OWNER))
        names = [
            name
            for records in await self._store.read_all([_JOURNALS + each for each in rollout_ids])
            for name in records
        ]
        owners = [*map(journal.owner_of, names), *(_JOURNALS + each for each in rollout_ids)]
        return await self._store.write(map(Delete, owners))

    def extras(self) -> JsonObject:
        return super().extras() | {"calls": self._calls}

    def on_admission(self, is_open: bool) -> None:
        self._backend.hold_timeouts(not is_open)

    def loop_of(self, entry: Entry) -> ServedRollout | None:
        return entry.value if isinstance(entry.value, ServedRollout) else None

    async def _run_to_its_end(self, loop: ServedRollout, job: Job) -> Outcome | None:
        """If the caller is cancelled, the runner is stopped and still gets to close its session."""

        async def stop_when_cancelled() -> None:
            try:
                await ended.wait()
            finally:
                if not ended.is_set():
                    self._stop(loop)

        ended, outcome, fault = anyio.Event(), None, None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stop_when_cancelled)
            with anyio.CancelScope(shield=True):
                try:
                    outcome = await loop.runner.run(job)
                except Exception as error:
                    fault = error
            ended.set()
        if fault and not (loop.is_stopped and isinstance(fault, StaleAttemptError | WorkerLostError)):
            raise fault
        return outcome

    def _stop(self, loop: ServedRollout) -> None:
        loop.is_stopped = True
        if loop.seat:
            loop.runner.fence()
            loop.seat.vacate()
        self.nudge()

    def _stop_all(self) -> None:
        for entry in self.gate.entries.values():
            if loop := self.loop_of(entry):
                self._stop(loop)
