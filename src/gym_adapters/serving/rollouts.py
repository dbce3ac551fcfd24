"""The rollouts that an agent or environment server runs, with their journals.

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
from gym_adapters.engines.policy import FORGETS_ATTEMPTS
from gym_adapters.runtime.owner import IssuedPermit, Owner, Reached
from gym_adapters.storage.store import Store
from gym_adapters.tasks import background_tasks
from gym_adapters.workers.pool import Backend
from gym_core import Caller, Delete, Entry, Outcome, Put, Request, StaleAttemptError, wire_ids
from gym_core.checkpoint import participant
from gym_core.checkpoint.declarations import Kind
from gym_core.checkpoint.files import SHARED_PARTS
from gym_core.checkpoint.pauses import Pause
from gym_core.identity import digest
from gym_core.parts import Parts, own_and_shared
from gym_core.rollout import binding, journal, served
from gym_core.rollout.boundary import boundary_of, records_in, replacing
from gym_core.rollout.job import Grant, Job
from gym_core.rollout.stopping import RunState
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

_STOP_SECONDS = 5.0
_JOURNALS = "journals/"  # By rollout id. Each slot is a journal's name, and holds its run id.


@define(eq=False)
class ServedRollout:
    rollout_id: str
    name: str
    run_id: str = ""
    reached: Reached = field(factory=Reached)
    permit: IssuedPermit | None = None
    """While it runs."""
    is_retired: bool = False
    done: anyio.Event | None = field(default=None, repr=False)

    @property
    def owner(self) -> str:
        return journal.owner_of(self.name)


class ServedRollouts(Owner):
    def __init__(
        self, kind: str, instance: str, shard: Backend, store: Path | None, run_id: str, **hosting: Any
    ) -> None:
        super().__init__(kind, instance, shard, **hosting)
        self.settings: JsonObject = {}
        self._path = store
        self._run_id = run_id
        self._calls: list[str] = []
        self._is_paused = False

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        self.state = RunState.OPEN  # An app may be started again.
        async with AsyncExitStack() as stack:
            self.store = await stack.enter_async_context(Store.open(self._path))
            about = await stack.enter_async_context(self.shard.opened())
            self.settings, self._calls = about["settings"], about["calls"]
            await self.store.bind({"use": f"{self.gate.kind} server", "run id": self._run_id, **self.settings})
            stack.enter_context(signals.watching())
            await stack.enter_async_context(self.hosting(self.store))
            stack.push_async_callback(self.drain, _STOP_SECONDS)
            yield

    async def run(self, caller: Caller, row: JsonObject, task_digest: str) -> Outcome:
        """One `/run`. Cancelling it stops the rollout."""
        Task.from_row(row)
        rollout_id = caller.episode.rollout_id if caller.episode else uuid.uuid4().hex
        key = self.gate.run_key(rollout_id)
        self.gate.admits(Request.RUN, caller)
        if earlier := self.gate.superseded(key, caller):
            await self.free(earlier)
            self.gate.end(earlier)
            self.gate.admits(Request.RUN, caller)
        entry = self.gate.start(key, caller, task_digest)
        if entry.value is None:  # Otherwise it was restored.
            entry.value = ServedRollout(rollout_id, digest(self.lineage_of(caller) or rollout_id, task_digest))
        rollout = entry.value
        has_delivered = False
        try:
            outcome = await self.play(entry, rollout, caller, row, None)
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
                self.drop(rollout)

    def lineage_of(self, caller: Caller) -> str | None:
        return served.lineage_of(caller.episode, policy_forgets_attempts=bool(self.settings.get(FORGETS_ATTEMPTS)))

    async def play(
        self, entry: Entry, rollout: ServedRollout, caller: Caller, row: JsonObject, grant: Grant | None
    ) -> Outcome:
        """Run it from its journal to its outcome."""
        permit = rollout.permit = IssuedPermit(self, rollout.reached)
        permit.entry = entry
        done = rollout.done = anyio.Event()
        try:
            is_new = not rollout.run_id
            if is_new:
                known = (await self.store.read(_JOURNALS + rollout.rollout_id)).get(rollout.name)
                own = wire_ids.run_id_for(rollout.rollout_id, uuid.uuid4().hex)
                given = grant.environment_attempt.run_id if grant and grant.environment_attempt else own
                rollout.run_id = known.decode() if known else given
            records = await self.store.read(rollout.owner)
            if rollout.is_retired:
                raise StaleAttemptError(f"{entry.capture_key} was stopped.")
            self.store.write([Put(_JOURNALS + rollout.rollout_id, rollout.name, rollout.run_id.encode())])
            if served.has_finished(records):
                if served.outcome_stands(caller, is_activation=bool(grant), is_same_session=not is_new):
                    return Outcome.from_bytes(rollout.rollout_id, records[journal.OUTCOME])
                records = {}
                self.store.write([Delete(rollout.owner)])
            job = Job(
                rollout_id=rollout.rollout_id,
                row=row,
                records=records,
                run_id=rollout.run_id,
                journal_owner=rollout.owner,
                caller=caller,
                continues=rollout.reached.continues,
                grant=grant,
            )
            outcome = await self._run_until_cancelled(permit, job)
            if outcome is None:
                raise StaleAttemptError(f"{entry.capture_key} was retired or replaced while it ran.")
            return outcome
        finally:
            rollout.permit = None
            done.set()

    def drop(self, rollout: ServedRollout) -> None:
        if not self.store.error:
            self.store.write([Delete(rollout.owner), Delete(_JOURNALS + rollout.rollout_id, rollout.name)])

    async def saved(self, rollout: ServedRollout | None, checkpoint_id: str) -> tuple[JsonObject | None, Parts]:
        """The rollout's boundary, and the shared parts that go beside it."""
        if rollout is None:
            return None, {}
        reached = rollout.reached
        continues = await rollout.permit.snapshot(checkpoint_id) if rollout.permit else reached.continues
        known = {"name": rollout.name, "run_id": rollout.run_id, "continues": continues, "has_acted": reached.has_acted}
        records, shared = own_and_shared(await self.store.read_whole(rollout.owner))
        return boundary_of(records, reached.last_step) | known, shared

    async def restored(self, entry: Entry, boundary: JsonObject, record: JsonObject) -> ServedRollout:
        assert entry.episode
        records = records_in(boundary["journal"]) | record.get(SHARED_PARTS, {})
        reached = Reached(boundary["continues"], boundary["next"], boundary["has_acted"])
        rollout = ServedRollout(entry.episode.rollout_id, boundary["name"], boundary["run_id"], reached)
        named = [Put(_JOURNALS + rollout.rollout_id, rollout.name, rollout.run_id.encode())] if rollout.run_id else []
        await self.store.write([*named, *replacing(rollout.owner, records)])
        return rollout

    async def export(self, entry: Entry, checkpoint_id: str) -> JsonObject | None:
        boundary, shared = await self.saved(entry.value, checkpoint_id)
        if self.gate.kind is Kind.ENVIRONMENT:
            return {"task_digest": entry.task_digest, "boundary": boundary, SHARED_PARTS: shared}
        return {"session": {"task_digest": entry.task_digest}, "episode": boundary, SHARED_PARTS: shared}

    async def install(self, entry: Entry, record: JsonObject) -> None:
        is_environment = self.gate.kind is Kind.ENVIRONMENT
        entry.task_digest = (record if is_environment else record["session"])["task_digest"]
        if boundary := record["boundary" if is_environment else "episode"]:
            entry.value = await self.restored(entry, boundary, record)

    async def free(self, entry: Entry) -> None:
        if rollout := self.rollout_of(entry):
            rollout.is_retired = True
            if rollout.permit and rollout.done:
                rollout.permit.revoke()
                await rollout.done.wait()

    async def discard(self, rollout_ids: Sequence[str] | None) -> None:
        if rollout_ids is None:
            return await self.store.clear(keep=(binding.OWNER, participant.OWNER))
        names = [
            name
            for records in await self.store.read_all([_JOURNALS + each for each in rollout_ids])
            for name in records
        ]
        owners = [*map(journal.owner_of, names), *(_JOURNALS + each for each in rollout_ids)]
        return await self.store.write(map(Delete, owners))

    async def take_pause(self, pause: Pause) -> None:
        self._is_paused = pause.paused
        self.on_admission(self.gate.is_open)

    def on_admission(self, is_open: bool) -> None:
        self.shard.hold_timeouts(self._is_paused or not is_open)

    def extras(self) -> JsonObject:
        return super().extras() | {"calls": self._calls}

    def rollout_of(self, entry: Entry) -> ServedRollout | None:
        return entry.value if isinstance(entry.value, ServedRollout) else None

    async def _run_until_cancelled(self, permit: IssuedPermit, job: Job) -> Outcome | None:
        """If the caller is cancelled, the runner is stopped and still gets to close its session."""

        async def revoke_at_the_end() -> None:
            try:
                await anyio.sleep_forever()
            finally:
                permit.revoke()

        async with background_tasks() as tasks:
            tasks.start_soon(revoke_at_the_end)
            return await self.run_job(permit, job)
