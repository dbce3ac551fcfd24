"""The model server that keeps replies and tokens itself, apart from HTTP."""

import logging
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import cast

import anyio

from gym_adapters.control import telemetry
from gym_adapters.engines.branching import OmissionWarning
from gym_adapters.engines.generation import Generations
from gym_adapters.serving.policy import ModelCall, PolicyService
from gym_core import (
    Call,
    Caller,
    Entry,
    EpisodeId,
    ModelRequest,
    Request,
    Response,
    StepType,
    StorageError,
    strict_json,
)
from gym_core.capture.draft import Draft, cut_regenerate_reason
from gym_core.capture.tree import CallTree
from gym_core.checkpoint import pauses
from gym_core.checkpoint.pauses import Pause
from gym_core.dialects import token_fields
from gym_core.identity import digest
from gym_core.items import Item
from gym_core.model_call import check_verdict, did_not_fit
from gym_core.records import Change
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.boundary import ledger_of, records_in, replacing
from gym_core.rollout.harness import HarnessRollout
from gym_core.rollout.journal import Journal, owner_of
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.step import Step, StepKind
from gym_core.signature_memory import SignatureMemory
from gym_core.strict_json import JsonObject
from gym_core.wire_ids import own_id

_log = logging.getLogger(__name__)


class ModelService(PolicyService[HarnessRollout, ModelRequest]):
    _cut_for: str | None = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with super().opened():
            self._generations = Generations(self.engine, self._waits, can_be_paused=self.settings.checkpoint.policy)
            self._signatures, self._omission_warning = SignatureMemory(), OmissionWarning()
            self._recent = token_fields.RecentReplies()
            self._pausing = anyio.Lock()
            await self._adopt(Pause.from_record((await self._store.read(pauses.OWNER)).get(pauses.SLOT)))
            if self._generations.is_paused:
                _log.warning("A trainer has paused this server. Calls wait until it resumes, or opens Rollouts again.")
            self.tasks.start_soon(self._generations.cut_regularly)
            try:
                yield
            finally:
                self._generations.cut()

    async def complete(self, asked: ModelCall) -> Response:
        """Answer one call. Cancelling it keeps its prefix for a retry."""
        rollout_id = asked.caller.episode.rollout_id if asked.caller.episode else ""
        conversation = self._signatures.restored(rollout_id, asked.conversation)
        carried, params = asked.carried, self.settings.applied_to(asked)
        if carried and self._recent.is_edited(carried, asked.conversation, params):
            carried = None
        is_as_asked = conversation is asked.conversation and carried is asked.carried
        mended = asked if is_as_asked else asked._replace(conversation=conversation, carried=carried)
        response = await self._answer(mended, params)
        if self.settings.returns_token_ids:
            self._recent.note(response, asked.conversation, params)
        self._signatures.note(rollout_id, conversation, response.output)
        return response

    async def _answer(self, asked: ModelCall, params: JsonObject) -> Response:
        caller, conversation = asked.caller, asked.conversation
        await self.admit(Request.GENERATE, caller)
        if caller.episode is None or not asked.segments.is_trained:
            return await self._answer_and_forget(asked, params)
        rollout = await self._writable(caller, caller.episode)
        attempt, changes = rollout.admit(caller.episode)
        request_digest = _request_digest(conversation.digest, params)
        step, saved, named = rollout.ask(request_digest, asked.idempotency_key, retries=asked.retries)
        if changes:
            self._store.write(changes)
        self._store.write_with_the_next(named)  # It is of use only once the call has a cut or a reply.
        try:
            with self.step(self._entry(caller), "model call", StepType.REPLAY) as running:
                reply = strict_json.loads(saved) if saved else await self._sample(rollout, attempt, step, asked, params)
                response = self._as_delivered(Response(reply), rollout.journal.tree, asked)
                await self.until(lambda: self.gate.may_deliver(running))
                await self._store.write(rollout.deliver(attempt, step)).wait()
        except BaseException:
            with suppress(StorageError):
                self._store.write(rollout.withdraw(attempt, step))
            raise
        return response

    async def _answer_and_forget(self, asked: ModelCall, params: JsonObject) -> Response:
        tree, draft = asked.carried.new_draft(asked.conversation) if asked.carried else (CallTree(), Draft())
        request = ModelRequest(asked.conversation, params, secrets.randbits(63), draft=draft)
        with self.step(self._entry(Caller()), "model call", StepType.REPLAY) as running:
            response, call = await self._generate("", request, lambda: None, asked)
            await self.until(lambda: self.gate.may_deliver(running))
        if call:
            tree.add(call)
        return self._as_delivered(response, tree, asked)

    def _as_delivered(self, response: Response, tree: CallTree, asked: ModelCall) -> Response:
        """The ids are added last, so that a saved reply does not hold them a second time."""
        return token_fields.attached(response, tree, asked.carried) if self.settings.returns_token_ids else response

    async def take_pause(self, pause: Pause) -> None:
        """It is stored, so that a restart in the middle of a weight update samples nothing."""
        async with self._pausing:
            await self._store.write([pause.record()])
            await self._adopt(pause)

    async def _adopt(self, pause: Pause) -> None:
        generations = self._generations
        if pause.paused or pause.version != generations.version:  # A running call would keep the old label.
            await generations.pause()
        generations.version = pause.version
        self._timeouts.hold(pause.paused, "pause")
        if not pause.paused:
            generations.release()

    def extras(self) -> JsonObject:
        return super().extras() | {"stores_pauses": self._store.is_durable}

    async def captured(self, key: str) -> tuple[list[Call], list[str]] | None:
        rollout, episode = await self._readable(key)
        return rollout.captured(episode)

    async def export(self, entry: Entry, checkpoint_id: str) -> JsonObject | None:
        assert entry.episode
        if self._cut_for != checkpoint_id:
            self._cut_for = checkpoint_id
            self._generations.cut()
        records = await self._store.read(owner_of(entry.key))
        rollout = self._ledgers.get(entry.key) or self._ledger_from(entry.key, records)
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

    def _ledger_from(self, rollout_id: str, records: Mapping[str, bytes]) -> HarnessRollout:
        return HarnessRollout(rollout_id, records, reuse_replies=self.settings.reuse_replies)

    def _settled(self, ledger: HarnessRollout, episode: EpisodeId, loop: str, used: list[str]) -> list[Change]:
        return ledger.admit(episode)[1] + ledger.settle(loop, used)

    def _cut_outcome(self, call: ModelRequest) -> str:
        return "cut_skipped" if cut_regenerate_reason(call.params) else "cut" if call.draft.generated else "cut_failed"

    def _cancel(self, rollout_id: str) -> None:
        if rollout_id in self._running:
            self._generations.cut()  # Once it is replaced, it can save nothing.
        super()._cancel(rollout_id)

    async def _sample(
        self, rollout: HarnessRollout, attempt: Attempt, step: Step, asked: ModelCall, params: JsonObject
    ) -> JsonObject:
        """The reply as it is saved."""
        conversation = asked.conversation
        journal, draft = rollout.journal, rollout.draft(attempt, step, conversation, params)
        if asked.carried and not draft.generated:  # They name the parent even where a client has changed its text.
            draft.parent = asked.carried.parent_in(journal.tree, conversation) or draft.parent
        draft.is_required = asked.caller.wants_tokens
        if draft.is_required and getattr(self.engine, "gives_token_ids", False):
            self._omission_warning.give_if_due(
                journal.rollout_id, conversation, partial(_saved_output, journal, params)
            )
        seeds = Seeds(self.settings.seed, self._store_id, journal.rollout_id)
        request = ModelRequest(
            conversation,
            params,
            seeds.for_sampling(step),
            own_id(journal.rollout_id),
            seeds.idempotency_key(step),
            draft,
        )

        def save_cut() -> None:
            if changes := journal.save_cut(attempt, step, draft):
                self._store.write(changes)

        response, call = await self._generate(journal.rollout_id, request, save_cut, asked)
        text, reply = strict_json.dumps_and_copy(response)
        if not did_not_fit(response):  # A retry may meet a larger context window.
            self._store.write(journal.record(attempt, step, text, call=call))
        return cast(JsonObject, reply)

    async def _generate(
        self, key: str, request: ModelRequest, save_cut: Callable[[], None], asked: ModelCall
    ) -> tuple[Response, Call | None]:
        with self._at_the_engine(key, request) as deadline:
            response, call = await self._generations.generate(request, save_cut, deadline, patient=asked.patient)
        if self.settings.is_judge:
            check_verdict(response)
        return response, call


def _request_digest(conversation_digest: str, params: JsonObject) -> str:
    return digest(conversation_digest, digest(params))


def _saved_output(journal: Journal, params: JsonObject, conversation_digest: str) -> list[Item]:
    reply = journal.reply(Step(StepKind.MODEL, _request_digest(conversation_digest, params), 0))
    return Response(strict_json.loads(reply)).output if reply else []
