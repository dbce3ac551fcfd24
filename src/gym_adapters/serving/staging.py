"""The model server for NeMo RL: its inference workers stage the tokens, and this keeps a ledger of where."""

import logging
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio

from gym_adapters.control import telemetry
from gym_adapters.engines.openai import OpenAIEngine, chat_completion
from gym_adapters.engines.outages import Outages
from gym_adapters.http import Server, Unreachable, json_of, server_root
from gym_adapters.serving.policy import ModelCall, ModelSettings, PolicyService
from gym_adapters.tasks import background_tasks
from gym_core import Caller, Entry, EpisodeId, InputError, ModelRequest, Request, Response, StepType, StorageError
from gym_core.checkpoint.pauses import Pause
from gym_core.dialects.token_fields import ASKING_A_WORKER, REQUIRED_PREFIX
from gym_core.records import Change
from gym_core.rollout.binding import MODEL_ROOT
from gym_core.rollout.boundary import replacing
from gym_core.rollout.journal import owner_of
from gym_core.staging.filters import filtered
from gym_core.staging.ledger import CUT_PATH, Cut, StagedCall, StagedLedger, cuts_in, inventory_of
from gym_core.staging.lineage import request_items
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)


class StagingService(PolicyService[StagedLedger, StagedCall | None]):
    use = "model server with external staging"

    def __init__(
        self, workers: OpenAIEngine, settings: ModelSettings, instance: str, capture_token: str, **hosting: Any
    ) -> None:
        super().__init__(workers, settings, instance, **hosting)
        self._fleet, self._capture_token = workers.fleet, capture_token
        self._round: tuple[str, anyio.Event] | None = None
        self._cuts: dict[str, dict[StagedCall, Cut]] = {}
        """Those of the open checkpoint, by rollout id."""

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with super().opened():
            self._outages = Outages("the workers", self.engine, self._waits)
            yield

    async def complete(self, asked: ModelCall) -> Response:
        """Each try is a call of its own, since a worker may have staged the one whose reply was lost."""
        if asked.patient:
            self._outages.probe_like(self.settings.applied_to(asked))
            return await self._outages.call(lambda: self._try(asked))
        return await self._try(asked)

    async def _try(self, asked: ModelCall) -> Response:
        caller, params, call_id = asked.caller, self.settings.applied_to(asked), uuid.uuid4().hex
        rollout_id, ledger, call = caller.episode.rollout_id if caller.episode else "", None, None
        await self.admit(Request.GENERATE, caller)
        if caller.episode:
            ledger = await self._writable(caller, caller.episode)
            self._store.write(ledger.admit(caller.episode))
        with self.step(self._entry(caller), "model call", StepType.REPLAY) as running:
            if ledger and caller.episode and asked.wants_capture and asked.segments.is_trained:
                said, agent = request_items(asked.body), asked.segments.agent_instance
                call = ledger.begin(caller.episode, call_id, time.time(), said, params, agent)
            try:
                with self._at_the_engine(rollout_id, call) as clock:
                    request = ModelRequest(asked.conversation, params, rollout_id=rollout_id)
                    reply, completion = await chat_completion(self._fleet, request, _capture_fields(call), once=True)
                    clock.stop()  # A checkpoint may now hold the reply, which is no delay of the engine's.
                    response = Response.of(reply, call_id)
                    await self.until(lambda: self.gate.may_deliver(running))
            except BaseException:
                if ledger and call:
                    with suppress(StorageError):
                        self._store.write(ledger.abandon(call))
                raise
            if ledger and call:
                coordinates = completion.get("ng_commit_coords")
                # There is no completion for a prompt that does not fit, and the agent is told so.
                await self._store.write(
                    ledger.deliver(call, coordinates, response["id"], response.output)
                    if completion
                    else ledger.abandon(call)
                )
        return response

    async def manifest(self, key: str, filters: Mapping[str, str]) -> JsonObject:
        ledger, episode = await self._readable(key)
        return filtered(ledger.manifest(episode), filters, self.gate.instance)

    async def close_admission(self, key: str) -> JsonObject:
        """Returns the manifest, which is then final: calls in flight are stopped, and later ones refused."""
        episode = self._fences.check(key)
        ledger = await self._writable(Caller(episode), episode)
        running = [call for call in self._running.get(episode.rollout_id, {}).values() if call]
        commit = self._store.write(ledger.close_admission(episode, running))
        self._cancel(episode.rollout_id)
        manifest = ledger.manifest(episode)
        await commit
        return manifest

    async def take_pause(self, pause: Pause) -> None:
        if pause != Pause():
            raise InputError("With external staging the workers label the tokens. Pause them, and set their version.")

    async def cut(self, checkpoint_id: str) -> None:
        if not self.settings.checkpoint.generation_cuts:
            return
        if self._round and self._round[0] == checkpoint_id:
            await self._round[1].wait()
            return
        self._round, self._cuts = (checkpoint_id, done := anyio.Event()), {}
        by_worker: dict[str, list[StagedCall]] = {}
        for call in self._calls_of_rollouts():
            if call and call.admission and call.is_continuable:
                by_worker.setdefault(self._fleet.server_of(call.episode.rollout_id).address, []).append(call)
        try:
            async with background_tasks(wait=True) as tasks:
                for url, calls in by_worker.items():
                    tasks.start_soon(self._cut_at, url, checkpoint_id, calls, self._cuts)
        finally:
            done.set()

    def on_admission(self, is_open: bool) -> None:
        self._timeouts.hold(not is_open)  # A trainer may stop its workers while it saves.
        if is_open:
            self._round, self._cuts = None, {}

    async def export(self, entry: Entry, checkpoint_id: str) -> JsonObject | None:
        assert entry.episode
        ledger = self._ledgers.get(entry.key) or StagedLedger(entry.key, await self._store.read(owner_of(entry.key)))
        fields = ledger.exported(entry.episode, self._cuts.get(entry.key, {}))
        if fields and fields["generation_cuts"]:
            telemetry.count("events_total", event="generation_cut", participant_kind="model")
        return fields

    async def install(self, entry: Entry, record: JsonObject) -> None:
        assert entry.episode
        if not self.settings.checkpoint.generation_cuts:
            record = record | {"generation_cuts": []}
        await self._store.write(replacing(owner_of(entry.key), StagedLedger.carried_over(record, entry.episode)))
        entry.value = bool(record["generation_cuts"])

    def _bound_identity(self) -> JsonObject:
        """The trainer changes the workers' weights."""
        return {name: value for name, value in self.identity.items() if name != MODEL_ROOT}

    def _ledger_from(self, rollout_id: str, records: Mapping[str, bytes]) -> StagedLedger:
        return StagedLedger(rollout_id, records)

    def _settled(self, ledger: StagedLedger, episode: EpisodeId, loop: str, used: list[str]) -> list[Change]:
        return ledger.admit(episode) + ledger.settle(used)

    def _cut_outcome(self, call: StagedCall | None) -> str | None:
        if not (call and call.admission):
            return None
        was_cut = call in self._cuts.get(call.episode.rollout_id, ())
        return "cut" if was_cut else "cut_failed" if call.is_continuable else "cut_skipped"

    async def _cut_at(
        self, url: str, checkpoint_id: str, calls: list[StagedCall], made: dict[str, dict[StagedCall, Cut]]
    ) -> None:
        worker = Server(server_root(url), api_key=self._capture_token, use_proxy=False)
        inventory = inventory_of(checkpoint_id, self.gate.instance, calls)
        try:
            answer = await worker.call("POST", CUT_PATH, inventory, resend=False, patient=False)
            if not answer.is_success:
                raise Unreachable(worker.quote(answer))
            for call, cut in cuts_in(json_of(answer), inventory, calls).items():
                made.setdefault(call.episode.rollout_id, {})[call] = cut
        except (Unreachable, InputError) as error:
            _log.warning("%s made no cuts, so a restore generates its calls again. %s", worker.address, error)
        finally:
            with anyio.CancelScope(shield=True):
                await worker.aclose()


def _capture_fields(call: StagedCall | None) -> JsonObject:
    """No seed is sent, since a worker does not cut a seeded generation."""
    if not (call and call.admission):
        return {}
    continuing: JsonObject = {REQUIRED_PREFIX: []} if call.admission["parent_call_id"] else {}
    return {"ng_capture": call.admission, **ASKING_A_WORKER, **continuing}
