"""Model calls for agents that run elsewhere: what the model server does, apart from HTTP."""

import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from attrs import define

from gym_adapters.control import telemetry
from gym_adapters.control.host import Host
from gym_adapters.engines.base import Engine
from gym_adapters.runtime.generation import Generations
from gym_adapters.runtime.timeouts import Timeouts
from gym_adapters.storage.store import Store
from gym_core import (
    Call,
    Caller,
    Conversation,
    Delete,
    EngineError,
    Entry,
    EpisodeId,
    FenceStore,
    InvalidPhaseError,
    ModelCheckpointConfig,
    ModelRequest,
    Put,
    Request,
    Response,
    RetiredError,
    StaleAttemptError,
    StepType,
    StorageError,
    strict_json,
)
from gym_core.capture.draft import cut_regenerate_reason
from gym_core.checkpoint import participant
from gym_core.fences import FENCE, Removal, episodes_of
from gym_core.identity import digest
from gym_core.rollout import binding
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.boundary import ledger_of, records_in, replacing
from gym_core.rollout.harness import HarnessRollout
from gym_core.rollout.journal import owner_of
from gym_core.rollout.records import Change
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.step import Step
from gym_core.strict_json import JsonObject


@define(kw_only=True)
class ModelSettings:
    path: Path | None
    reuse_replies: bool
    run_id: str
    sampling: JsonObject
    seed: int
    step_timeout: float
    checkpoint: ModelCheckpointConfig


class ModelService(Host):
    def __init__(self, engine: Engine, settings: ModelSettings, instance: str, **hosting: Any) -> None:
        super().__init__("model", instance, **hosting)
        self.engine, self.settings, self.model = engine, settings, ""
        self._rollouts: dict[str, HarnessRollout] = {}
        self._running: dict[Attempt | None, dict[anyio.CancelScope, ModelRequest]] = {}
        self._cut_for: str | None = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            self._store = await stack.enter_async_context(Store.open(self.settings.path))
            stack.push_async_callback(self.engine.aclose)
            identity = await self.engine.open() or {}
            settings = {
                "use": "model server",
                "run id": self.settings.run_id,
                "seed": self.settings.seed,
                **identity,
                **self.settings.sampling,
            }
            self._store_id = (await self._store.bind(settings)).run_id
            self.model = str(identity.get("model", "model"))
            self._fences = FenceStore([Put(owner, FENCE, body) async for owner, body in self._store.scan(FENCE)])
            self._fences.guard(self._remove)
            self._timeouts = Timeouts()
            self._generations = Generations(self.engine, self._timeouts, self.settings.step_timeout)
            self._loading, self._rollouts = anyio.Lock(), {}
            stack.callback(self._generations.cut)
            await stack.enter_async_context(self.hosting(self._store))
            self.tasks.start_soon(self._generations.cut_regularly)
            yield

    async def complete(
        self, caller: Caller, conversation: Conversation, params: JsonObject, idempotency_key: str | None
    ) -> Response:
        """Answer one call. Cancelling it keeps its prefix for a retry."""
        params = params | self.settings.sampling
        await self.admit(Request.GENERATE, caller)
        if caller.episode is None:
            with self.step(Entry("", None), "model call", StepType.REPLAY) as running:
                request = ModelRequest(conversation, params, secrets.randbits(63))
                response, _ = await self._generate(None, request, lambda: None)
                await self.until(lambda: self.gate.may_deliver(running))
                return response
        rollout, attempt, changes = await self._attempt_of(caller, caller.episode)
        step, reply, asked = rollout.ask(digest(conversation.digest, digest(params)), idempotency_key)
        self._store.write(changes + asked)
        try:
            with self.step(self._entry(caller, caller.episode.rollout_id), "model call", StepType.REPLAY) as running:
                if reply is None:
                    reply = await self._sample(rollout, attempt, step, conversation, params)
                await self.until(lambda: self.gate.may_deliver(running))
                await self._store.write(rollout.deliver(attempt, step)).wait()
        except BaseException:
            with suppress(StorageError):
                self._store.write(rollout.withdraw(attempt, step))
            raise
        return Response(strict_json.loads(reply))

    async def settle(self, caller: Caller, loop: str, idempotency_keys: list[str]) -> None:
        await self.admit(Request.GENERATE, caller)
        if caller.episode:
            rollout, _, changes = await self._attempt_of(caller, caller.episode)
            self._entry(caller, caller.episode.rollout_id)
            await self._store.write(changes + rollout.settle(loop, idempotency_keys))

    async def captured(self, key: str) -> tuple[list[Call], list[str]] | None:
        if (episode := self._fences.check(key)) in self.gate.marks:
            raise RetiredError(f"{key} was retired. Ask under the attempt that replaced it.")
        rollout = await self._rollout(episode)
        self._evict_unserved([rollout])
        return rollout.captured(self._fences.check(key))

    async def remove(self, keys: list[str], *, keep_fences: bool) -> Removal:
        async with self._loading:
            rollouts = [await self._load(episode.rollout_id) for episode in episodes_of(keys)]
            if not self.gate.is_open:
                raise InvalidPhaseError("A checkpoint is open, and may need these ledgers. Try again after the resume.")
            self._rollouts.update((rollout.journal.rollout_id, rollout) for rollout in rollouts)
            removal = (self._fences.retire if keep_fences else self._fences.delete)(keys)
            commit = self._store.write(removal.changes)
            self._evict_unserved(rollouts)
        await commit.wait()
        return removal

    async def export(self, entry: Entry, checkpoint_id: str) -> JsonObject | None:
        assert entry.episode
        if self._cut_for != checkpoint_id:
            self._cut_for = checkpoint_id
            self._generations.cut()
        records = await self._store.read(owner_of(entry.key))
        rollout = self._rollouts.get(entry.key) or HarnessRollout(entry.key, records, reuse_replies=False)
        if rollout.key_attempt is None or rollout.key_attempt > entry.episode.attempt:
            return None
        fields = ledger_of(records | rollout.held(), with_cuts=self.settings.checkpoint.generation_cuts)
        if cuts := len(fields["generation_cuts"]):
            telemetry.count("events_total", cuts, event="generation_cut", participant_kind="model")
        return fields

    async def install(self, entry: Entry, record: JsonObject) -> None:
        assert entry.episode
        records = records_in(*record["rows"], *(cut["continuation"] for cut in record["generation_cuts"]))
        await self._store.write(replacing(owner_of(entry.key), HarnessRollout.carried_over(records, entry.episode)))
        entry.value = bool(record["generation_cuts"])

    async def free(self, entry: Entry) -> None:
        """The ledger stays until `forget`, so that the next attempt can go on from it."""
        if (
            (rollout := self._rollouts.get(entry.key))
            and entry.episode
            and rollout.key_attempt == entry.episode.attempt
        ):
            self._drop(entry.key)

    async def discard(self, rollout_ids: Sequence[str] | None) -> None:
        async with self._loading:
            for rollout_id in list(self._rollouts) if rollout_ids is None else rollout_ids:
                self._drop(rollout_id)
            if rollout_ids is None:
                await self._store.clear(keep=(binding.OWNER, participant.OWNER))
                self._fences = FenceStore()
                self._fences.guard(self._remove)
            else:
                await self._store.write(Delete(owner_of(rollout_id)) for rollout_id in rollout_ids)

    def extras(self) -> JsonObject:
        counts = {"cut": 0, "cut_failed": 0, "cut_skipped": 0}
        if self.settings.checkpoint.generation_cuts and not self.gate.is_open:
            for request in (each for attempt, calls in self._running.items() if attempt for each in calls.values()):
                is_skipped = cut_regenerate_reason(request.params)
                counts["cut_skipped" if is_skipped else "cut" if request.draft.generated else "cut_failed"] += 1
        with_cuts = sorted(entry.capture_key for entry in self.gate.entries.values() if entry.unclaimed and entry.value)
        return super().extras() | {"counts": counts, "restored_generation_cuts": with_cuts}

    async def _attempt_of(self, caller: Caller, episode: EpisodeId) -> tuple[HarnessRollout, Attempt, list[Change]]:
        key = episode.capture_key
        rollout = await self._rollout(self._fences.check(key))
        while not self.gate.admits(Request.GENERATE, caller):  # A restore may have begun during the read.
            await self.admit(Request.GENERATE, caller)
            rollout = await self._rollout(self._fences.check(key))
        self._fences.check(key)
        replaced = rollout.attempt
        if replaced in self._running and episode.attempt != rollout.key_attempt:
            self._generations.cut()  # Once it is replaced, it can save nothing.
        attempt, changes = rollout.admit(episode)
        if replaced not in (None, attempt):
            self._cancel(replaced)
        return rollout, attempt, changes

    def _entry(self, caller: Caller, rollout_id: str) -> Entry:
        if earlier := self.gate.superseded(rollout_id, caller):
            self.gate.end(earlier)
        return (self.gate.claim if rollout_id in self.gate.entries else self.gate.start)(rollout_id, caller)

    def _drop(self, rollout_id: str) -> None:
        """End a rollout's calls and take it out of memory."""
        if rollout := self._rollouts.pop(rollout_id, None):
            if rollout.attempt and rollout.attempt in self._running:
                self._generations.cut()
                self._cancel(rollout.attempt)
            rollout.journal.retire()
            rollout.attempt = None

    async def _sample(
        self, rollout: HarnessRollout, attempt: Attempt, step: Step, conversation: Conversation, params: JsonObject
    ) -> bytes:
        journal, draft = rollout.journal, rollout.draft(attempt, step, conversation, params)
        seeds = Seeds(self.settings.seed, self._store_id, journal.rollout_id)
        request = ModelRequest(
            conversation, params, seeds.for_sampling(step), journal.rollout_id, seeds.idempotency_key(step), draft
        )

        def save_cut() -> None:
            if changes := journal.save_cut(attempt, step, draft):
                self._store.write(changes)

        response, call = await self._generate(attempt, request, save_cut)
        reply = strict_json.dumps(response)
        self._store.write(journal.record(attempt, step, reply, call=call))
        return reply

    async def _generate(
        self, attempt: Attempt | None, request: ModelRequest, save_cut: Callable[[], None]
    ) -> tuple[Response, Call | None]:
        scopes = self._running.setdefault(attempt, {})
        with anyio.CancelScope() as replaced:
            scopes[replaced] = request
            try:
                with self._timeouts.pausable(self.settings.step_timeout) as deadline:
                    return await self._generations.generate(request, save_cut, deadline)
            finally:
                del scopes[replaced]
                if not scopes:
                    self._running.pop(attempt, None)
            raise EngineError(
                f"The engine gave nothing for {self.settings.step_timeout:g} s, which is the step timeout."
            )
        raise StaleAttemptError(f"This attempt at {request.rollout_id} was replaced or retired during the call.")

    def _remove(self, episode: EpisodeId) -> list[Change]:
        rollout = self._rollouts[episode.rollout_id]
        attempt, changes = rollout.attempt, rollout.remove(episode)
        if changes and attempt:
            self._cancel(attempt)
        if changes:
            self.gate.entries.pop(episode.rollout_id, None)
        return changes

    def _cancel(self, attempt: Attempt | None) -> None:
        for scope in self._running.get(attempt, ()):
            scope.cancel()

    async def _rollout(self, episode: EpisodeId) -> HarnessRollout:
        if rollout := self._rollouts.get(episode.rollout_id):
            return rollout
        async with self._loading:  # Otherwise a removal could fall between the read and its use.
            return await self._load(episode.rollout_id)

    async def _load(self, rollout_id: str) -> HarnessRollout:
        if rollout_id not in self._rollouts:
            records = await self._store.read(owner_of(rollout_id))
            self._rollouts[rollout_id] = HarnessRollout(rollout_id, records, reuse_replies=self.settings.reuse_replies)
        return self._rollouts[rollout_id]

    def _evict_unserved(self, rollouts: Iterable[HarnessRollout]) -> None:
        """Memory holds only rollouts that this process has served. The rest can be read again."""
        for rollout in rollouts:
            if rollout.attempt is None:
                self._rollouts.pop(rollout.journal.rollout_id, None)
