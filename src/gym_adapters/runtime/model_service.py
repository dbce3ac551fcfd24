"""Model calls for agents that run elsewhere: what the model server does, apart from HTTP."""

import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import anyio
from attrs import define, field

from gym_adapters.engines.base import Engine
from gym_adapters.runtime.generation import Generations
from gym_adapters.storage.store import Store
from gym_adapters.tasks import background_tasks
from gym_core import (
    Call,
    Conversation,
    EngineError,
    EpisodeId,
    FenceStore,
    ModelRequest,
    Put,
    Response,
    StaleAttemptError,
    StorageError,
    TrainingRow,
    strict_json,
)
from gym_core.fences import FENCE, Removal, episodes_of
from gym_core.identity import digest
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.harness import HarnessRollout
from gym_core.rollout.journal import owner_of
from gym_core.rollout.records import Change
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.step import Step
from gym_core.strict_json import JsonObject


@define(kw_only=True)
class ModelService:
    engine: Engine
    path: Path | None
    reuse_replies: bool
    run_id: str
    sampling: JsonObject
    seed: int
    step_timeout: float

    model: str = field(default="", init=False)
    _store: Store = field(init=False)
    _fences: FenceStore = field(init=False)
    _generations: Generations = field(init=False)
    _store_id: str = field(init=False)
    _loading: anyio.Lock = field(init=False)
    _rollouts: dict[str, HarnessRollout] = field(factory=dict, init=False)
    _running: dict[Attempt | None, set[anyio.CancelScope]] = field(factory=dict, init=False)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            self._store = await stack.enter_async_context(Store.open(self.path))
            stack.push_async_callback(self.engine.aclose)
            identity = await self.engine.open() or {}
            settings = {"use": "model server", "run id": self.run_id, "seed": self.seed, **identity, **self.sampling}
            self._store_id = (await self._store.bind(settings)).run_id
            self.model = str(identity.get("model", "model"))
            self._fences = FenceStore([Put(owner, FENCE, body) async for owner, body in self._store.scan(FENCE)])
            self._fences.guard(self._remove)
            self._generations = Generations(self.engine, self.step_timeout)
            self._loading, self._rollouts = anyio.Lock(), {}
            stack.callback(self._generations.cut)
            (await stack.enter_async_context(background_tasks())).start_soon(self._generations.cut_regularly)
            yield

    async def complete(self, key: str | None, conversation: Conversation, params: JsonObject) -> Response:
        """Answer one call. Cancelling it keeps its prefix for a retry."""
        params = params | self.sampling
        if key is None:
            request = ModelRequest(conversation, params, secrets.randbits(63))
            return (await self._generate(None, request, lambda: None))[0]
        rollout = await self._rollout(self._fences.check(key))
        episode, replaced = self._fences.check(key), rollout.attempt
        if replaced in self._running and episode.attempt != rollout.key_attempt:
            self._generations.cut()  # Once it is replaced, it can save nothing.
        attempt, changes = rollout.admit(episode)
        self._store.write(changes)
        if replaced not in (None, attempt):
            self._cancel(replaced)
        step, reply = rollout.ask(digest(conversation.digest, digest(params)))
        try:
            if reply is None:
                reply = await self._sample(rollout, attempt, step, conversation, params)
            await self._store.write(rollout.deliver(attempt, step)).wait()
        except BaseException:
            with suppress(StorageError):
                self._store.write(rollout.withdraw(attempt, step))
            raise
        return Response(strict_json.loads(reply))

    async def rows(self, key: str, reward: float | None) -> list[TrainingRow] | None:
        rollout = await self._rollout(self._fences.check(key))
        self._evict_unserved([rollout])
        return rollout.rows(self._fences.check(key), reward)

    async def remove(self, keys: list[str], *, keep_fences: bool) -> Removal:
        async with self._loading:
            rollouts = [await self._load(episode.rollout_id) for episode in episodes_of(keys)]
            self._rollouts.update((rollout.journal.rollout_id, rollout) for rollout in rollouts)
            removal = (self._fences.retire if keep_fences else self._fences.delete)(keys)
            commit = self._store.write(removal.changes)
            self._evict_unserved(rollouts)
        await commit.wait()
        return removal

    async def _sample(
        self, rollout: HarnessRollout, attempt: Attempt, step: Step, conversation: Conversation, params: JsonObject
    ) -> bytes:
        journal, draft = rollout.journal, rollout.draft(attempt, step, conversation, params)
        seeds = Seeds(self.seed, self._store_id, journal.rollout_id)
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
        scopes = self._running.setdefault(attempt, set())
        with anyio.CancelScope() as replaced:
            scopes.add(replaced)
            try:
                with anyio.move_on_after(self.step_timeout) as deadline:
                    return await self._generations.generate(request, save_cut, deadline)
            finally:
                scopes.discard(replaced)
                if not scopes:
                    self._running.pop(attempt, None)
            raise EngineError(f"The engine gave nothing for {self.step_timeout:g} s, which is the step timeout.")
        raise StaleAttemptError(f"This attempt at {request.rollout_id} was replaced or retired during the call.")

    def _remove(self, episode: EpisodeId) -> list[Change]:
        rollout = self._rollouts[episode.rollout_id]
        attempt, changes = rollout.attempt, rollout.remove(episode)
        if changes and attempt:
            self._cancel(attempt)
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
            self._rollouts[rollout_id] = HarnessRollout(rollout_id, records, reuse_replies=self.reuse_replies)
        return self._rollouts[rollout_id]

    def _evict_unserved(self, rollouts: Iterable[HarnessRollout]) -> None:
        """Memory holds only rollouts that this process has served. The rest can be read again."""
        for rollout in rollouts:
            if rollout.attempt is None:
                self._rollouts.pop(rollout.journal.rollout_id, None)
