"""What both kinds of model server have: a ledger for each rollout, behind the gate and the fences."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import anyio
from attrs import define, field

from gym_adapters.control.host import ParticipantHost
from gym_adapters.engines.base import Engine
from gym_adapters.storage.store import Store
from gym_adapters.timeouts import Clock, Deadline, Timeouts
from gym_adapters.waits import Waits
from gym_core import (
    Caller,
    Conversation,
    Delete,
    EngineError,
    Entry,
    EpisodeId,
    FenceStore,
    InvalidPhaseError,
    ModelCheckpointConfig,
    Put,
    Request,
    Response,
    RetiredError,
    StaleAttemptError,
)
from gym_core.backoff import OUTAGE_TIMEOUT
from gym_core.checkpoint import participant, pauses
from gym_core.checkpoint.segments import NO_SEGMENTS, Segments
from gym_core.dialects.token_fields import Carried
from gym_core.fences import FENCE, Removal, episodes_of
from gym_core.model_call import without_nulls
from gym_core.records import Change
from gym_core.rollout import binding, extras
from gym_core.rollout.journal import owner_of
from gym_core.strict_json import JsonObject


class Ledger(Protocol):
    rollout_id: str
    key_attempt: int | None

    @property
    def is_served(self) -> bool: ...

    def remove(self, episode: EpisodeId) -> list[Change]: ...

    def close(self) -> None: ...


_Ledger = TypeVar("_Ledger", bound=Ledger)
_Running = TypeVar("_Running")


@define(kw_only=True)
class ModelSettings:
    path: Path | None
    reuse_replies: bool
    run_id: str
    sampling: JsonObject
    seed: int
    step_timeout: float
    checkpoint: ModelCheckpointConfig
    allow_changes: bool
    outage_timeout: float = OUTAGE_TIMEOUT
    is_judge: bool = False
    """Whether a reply that is no whole verdict is an error."""
    defaults: JsonObject = field(factory=dict)
    """Settings that a request's own replace, as `sampling` replaces those."""
    returns_token_ids: bool = False

    def applied_to(self, asked: "ModelCall") -> JsonObject:
        params = asked.params
        if "reasoning" in params:  # A request that only lets the model reason keeps the default effort.
            params = params | {"reasoning": self.defaults.get("reasoning", {}) | without_nulls(params["reasoning"])}
        params = extras.merged(self.defaults, params)
        if self.sampling:
            params = extras.merged(params, self.sampling)
        of_trainer = asked.segments.sampling
        return of_trainer.applied_to(params) if of_trainer else params


class ModelCall(NamedTuple):
    """One call, as it was sent and as it was understood."""

    caller: Caller
    body: JsonObject
    conversation: Conversation
    params: JsonObject
    idempotency_key: str | None
    wants_capture: bool
    """Whether its path says so, as NeMo Gym's agents do."""
    patient: bool = True
    """Whether it is held through an outage. Our own clients would rather hear of it, and wait at their end."""
    carried: Carried | None = None
    segments: Segments = NO_SEGMENTS
    retries: int = 0
    """How often its client says that it has sent this call before."""


class PolicyService(ParticipantHost, Generic[_Ledger, _Running]):
    use = "model server"
    """A store serves one use for good."""

    def __init__(self, engine: Engine, settings: ModelSettings, instance: str, **hosting: Any) -> None:
        super().__init__("model", instance, **hosting)
        self.engine, self.settings, self.identity = engine, settings, JsonObject()
        self._ledgers: dict[str, _Ledger] = {}
        self._running: dict[str, dict[Deadline, _Running]] = {}
        """By rollout id. Calls of no rollout are under the empty one."""

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            self._store = await stack.enter_async_context(Store.open(self.settings.path))
            stack.push_async_callback(self.engine.aclose)
            self.identity = dict(await self.engine.open() or {})
            settings = {"use": self.use, "run id": self.settings.run_id, "seed": self.settings.seed}
            settings |= self._bound_identity() | extras.by_name(self.settings.sampling)
            settings |= {f"default {name}": value for name, value in extras.by_name(self.settings.defaults).items()}
            self._store_id = (await self._store.bind(settings, allow_changes=self.settings.allow_changes)).run_id
            self._set_fences([Put(owner, FENCE, body) async for owner, body in self._store.scan(FENCE)])
            self._timeouts, self._loading, self._ledgers = Timeouts(), anyio.Lock(), {}
            self._waits = Waits(self._timeouts, timeout=self.settings.outage_timeout)
            self._waits.on_change = self.waiting_for.give
            await stack.enter_async_context(self.hosting(self._store))
            yield

    @property
    def model(self) -> str:
        return str(self.identity.get("model", "model"))

    async def complete(self, asked: ModelCall) -> Response:
        raise NotImplementedError

    async def settle(self, caller: Caller, loop: str, used: list[str]) -> None:
        """One of our agents says which calls its finishing attempt used, by their responses' ids."""
        await self.admit(Request.GENERATE, caller)
        if caller.episode:
            changes = self._settled(await self._writable(caller, caller.episode), caller.episode, loop, used)
            self._entry(caller)
            if caller.wants_tokens:
                await self._store.write(changes)
            else:
                self._store.write_with_the_next(changes)  # In case this is cancelled before they are discarded.
                self.gate.entries.pop(caller.episode.rollout_id, None)
                await self.discard([caller.episode.rollout_id])

    async def remove(self, keys: list[str], *, keep_fences: bool) -> Removal:
        async with self._loading:
            ledgers = [await self._load(episode.rollout_id) for episode in episodes_of(keys)]
            if not self.gate.is_open:
                raise InvalidPhaseError("A checkpoint is open, and may need these ledgers. Try again after the resume.")
            self._ledgers.update((ledger.rollout_id, ledger) for ledger in ledgers)
            removal = (self._fences.retire if keep_fences else self._fences.delete)(keys)
            commit = self._store.write(removal.changes)
            self._evict_unserved(ledgers)
        await commit.wait()
        return removal

    async def free(self, entry: Entry) -> None:
        """The ledger stays in the store until `forget`, so that the next attempt can go on from it."""
        if (ledger := self._ledgers.get(entry.key)) and entry.episode and ledger.key_attempt == entry.episode.attempt:
            self._drop(entry.key)

    async def discard(self, rollout_ids: Sequence[str] | None) -> None:
        async with self._loading:
            for rollout_id in list(self._ledgers) if rollout_ids is None else rollout_ids:
                self._drop(rollout_id)
            if rollout_ids is None:
                await self._store.clear(keep=(binding.OWNER, participant.OWNER, pauses.OWNER))
                self._set_fences([])
            else:
                await self._store.write(Delete(owner_of(rollout_id)) for rollout_id in rollout_ids)

    def extras(self) -> JsonObject:
        counts = {"cut": 0, "cut_failed": 0, "cut_skipped": 0}
        if self.settings.checkpoint.generation_cuts and not self.gate.is_open:
            for call in self._calls_of_rollouts():
                if outcome := self._cut_outcome(call):
                    counts[outcome] += 1
        with_cuts = sorted(entry.capture_key for entry in self.gate.entries.values() if entry.unclaimed and entry.value)
        return super().extras() | {"counts": counts, "restored_generation_cuts": with_cuts}

    def _bound_identity(self) -> JsonObject:
        return self.identity

    def _ledger_from(self, rollout_id: str, records: Mapping[str, bytes]) -> _Ledger:
        raise NotImplementedError

    def _settled(self, ledger: _Ledger, episode: EpisodeId, loop: str, used: list[str]) -> list[Change]:
        raise NotImplementedError

    def _cut_outcome(self, call: _Running) -> str | None:
        raise NotImplementedError

    def _calls_of_rollouts(self) -> list[_Running]:
        return [call for rollout_id, calls in self._running.items() if rollout_id for call in calls.values()]

    async def _readable(self, key: str) -> tuple[_Ledger, EpisodeId]:
        if (episode := self._fences.check(key)) in self.gate.marks:
            raise RetiredError(f"{key} was retired. Ask under the attempt that replaced it.")
        ledger = await self._ledger(episode)
        self._evict_unserved([ledger])
        return ledger, self._fences.check(key)

    async def _writable(self, caller: Caller, episode: EpisodeId) -> _Ledger:
        """Admit the attempt to it at once: the calls of an earlier one have been cancelled."""
        ledger = await self._ledger(self._fences.check(episode))
        while not self.gate.admits(Request.GENERATE, caller):  # A restore may have begun during the read.
            await self.admit(Request.GENERATE, caller)
            ledger = await self._ledger(self._fences.check(episode))
        self._fences.check(episode)
        if ledger.key_attempt is not None and ledger.key_attempt < episode.attempt:
            self._cancel(episode.rollout_id)
        return ledger

    def _entry(self, caller: Caller) -> Entry:
        if caller.episode is None:
            return Entry("", None)
        if earlier := self.gate.superseded(rollout_id := caller.episode.rollout_id, caller):
            self.gate.end(earlier)
        return (self.gate.claim if rollout_id in self.gate.entries else self.gate.start)(rollout_id, caller)

    @contextmanager
    def _at_the_engine(self, rollout_id: str, call: _Running) -> Iterator[Clock]:
        """The call ends early if its attempt is replaced, or if its clock runs out."""
        calls = self._running.setdefault(rollout_id, {})
        with self._timeouts.pausable(seconds := self.settings.step_timeout) as deadline:
            calls[deadline] = call
            try:
                yield deadline
            finally:
                del calls[deadline]
                if not calls:
                    self._running.pop(rollout_id, None)
        if deadline.cancelled_caught and deadline.was_cut_short:
            raise StaleAttemptError(f"This attempt at {rollout_id} was replaced or retired during the call.")
        if deadline.cancelled_caught:
            raise EngineError(f"The engine gave nothing for {seconds:g} s, which is the step timeout.")

    def _cancel(self, rollout_id: str) -> None:
        for deadline in self._running.get(rollout_id, ()):
            deadline.cut_short()

    def _drop(self, rollout_id: str) -> None:
        """End a rollout's calls and take it out of memory."""
        if ledger := self._ledgers.pop(rollout_id, None):
            self._cancel(rollout_id)
            ledger.close()

    def _set_fences(self, records: list[Put]) -> None:
        self._fences = FenceStore(records)
        self._fences.guard(self._remove)

    def _remove(self, episode: EpisodeId) -> list[Change]:
        if changes := self._ledgers[episode.rollout_id].remove(episode):
            self._cancel(episode.rollout_id)
            self.gate.entries.pop(episode.rollout_id, None)
        return changes

    async def _ledger(self, episode: EpisodeId) -> _Ledger:
        if ledger := self._ledgers.get(episode.rollout_id):
            return ledger
        async with self._loading:  # Otherwise a removal could fall between the read and its use.
            return await self._load(episode.rollout_id)

    async def _load(self, rollout_id: str) -> _Ledger:
        if rollout_id not in self._ledgers:
            self._ledgers[rollout_id] = self._ledger_from(rollout_id, await self._store.read(owner_of(rollout_id)))
        return self._ledgers[rollout_id]

    def _evict_unserved(self, ledgers: Iterable[_Ledger]) -> None:
        """Memory holds only rollouts that this process has served. The rest can be read again."""
        for ledger in ledgers:
            if not ledger.is_served:
                self._ledgers.pop(ledger.rollout_id, None)
