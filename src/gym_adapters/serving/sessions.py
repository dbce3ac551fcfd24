"""The sessions of a resources server."""

import asyncio
import logging
import secrets
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote
from weakref import WeakValueDictionary

import anyio
from attrs import define, field

from gym_adapters import signals
from gym_adapters.control.host import ParticipantHost
from gym_adapters.engines.base import Engine
from gym_adapters.environments.driver import SessionDriver, patient_judges
from gym_adapters.environments.in_workers import WorkerEnvironment
from gym_adapters.environments.local import LocalEnvironment
from gym_adapters.environments.parts import judge_parts, open_parts
from gym_adapters.environments.spawned import AFTER_A_SIGNAL
from gym_adapters.limits import max_bytes
from gym_adapters.storage.store import Store
from gym_adapters.tasks import background_tasks
from gym_adapters.timeouts import Clock, Timeouts, time_to_close
from gym_adapters.waits import Waits
from gym_core import (
    Caller,
    CheckpointError,
    Entry,
    FailureKind,
    GymError,
    InputError,
    Request,
    Response,
    SessionLostError,
    StaleAttemptError,
    StepType,
)
from gym_core.checkpoint.declarations import CheckpointMode
from gym_core.checkpoint.marks import ClosedIds
from gym_core.identity import digest
from gym_core.parts import SHARED, ChangedParts, Parts, update
from gym_core.rollout.actions import Action, CallTool, Move, Seed, Verify
from gym_core.rollout.excuses import (
    Disturbed,
    IncompleteState,
    IncompleteStateError,
    NoRoom,
)
from gym_core.rollout.kills import Kill
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.served_session import SessionFacts
from gym_core.rollout.stopping import RunState
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)

_STOP_SECONDS = 5.0


class SessionCookie(NamedTuple):
    """A session cookie's value. With the step count in it, state that was rolled back can be refused."""

    key: str
    secret: str
    steps: int

    def __str__(self) -> str:
        return f"{quote(self.key, safe='')}~{self.secret}~{self.steps}"

    @classmethod
    def read(cls, cookie: str | None) -> Self | None:
        parts = (cookie or "").rsplit("~", 2)
        is_whole = len(parts) == 3 and parts[2].isascii() and parts[2].isdigit() and len(parts[2]) < 20
        return cls(unquote(parts[0]), parts[1], int(parts[2])) if is_whole else None


@define
class _Content:
    """Of a shared part. Sessions hold it by this, since `bytes` takes no weak reference."""

    body: bytes


@define
class ServedSession:
    facts: SessionFacts
    driver: SessionDriver | None = None
    """None once a verify has used the instance up."""
    clock: Clock = field(init=False)
    """That of the running step."""
    lock: asyncio.Lock = field(factory=asyncio.Lock)
    contents: dict[str, _Content] = field(factory=dict)


class Sessions(ParticipantHost):
    def __init__(
        self,
        environment: LocalEnvironment,
        judges: Mapping[str, Engine],
        instance: str,
        store: Path | None,
        *,
        seed: int,
        step_timeout: float,
        outage_timeout: float,
        **hosting: Any,
    ) -> None:
        super().__init__("resources", instance, mode=environment.mode, verify=environment.verify_step_type, **hosting)
        self.environment = environment
        self.default_seed = seed
        self.keeps_external_state = hasattr(environment.resources, "release_snapshots")
        self._path = store
        self._step_timeout = step_timeout
        self._most_bytes_of_parts = max_bytes() // 2  # Base64 and names take the rest.
        self._closed = ClosedIds()
        self._contents: WeakValueDictionary[str, _Content] = WeakValueDictionary()
        self._timeouts = Timeouts()
        waits = Waits(self._timeouts, timeout=outage_timeout)  # A step that waits for its judge is not stuck.
        waits.on_change = self.waiting_for.give
        self._judge_engines = judges
        self._judges = patient_judges(judges, waits)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            store = await stack.enter_async_context(Store.open(self._path))
            if isinstance(self.environment, WorkerEnvironment):
                await stack.enter_async_context(self.environment.workers.opened())
            await open_parts(stack, [("", self.environment), *judge_parts(self._judge_engines)])
            await stack.enter_async_context(self.hosting(store))
            with signals.watching():
                yield
            with anyio.move_on_after(_STOP_SECONDS):
                async with background_tasks(wait=True) as tasks:
                    for entry in list(self.gate.entries.values()):
                        tasks.start_soon(self._end, entry)

    async def start(
        self,
        caller: Caller,
        row: JsonObject,
        *,
        name: str | None = None,
        is_typed: bool = False,
        seed: int | None = None,
        forked_from: str = "",
        idempotency_key: str = "",
        doubted: tuple[Kill, ...] = (),
        saved: str | None = None,
        parts: Parts | None = None,
    ) -> Entry:
        """Seed a session, or install a `saved` state. A typed seed is idempotent; another replaces its namesake."""
        self.environment.check(Task.without_prompt(row))
        key = name or uuid.uuid4().hex
        while True:
            await self.admit(Request.SEED, caller)
            self._closed.check(key)
            if (old := self.gate.entries.get(key)) is None:
                break
            if is_typed and not self.gate.superseded(key, caller):
                async with self.gate.claim(key, caller).value.lock:
                    if old.value.facts.row != row:
                        raise CheckpointError(f"The session {key!r} has another task. Seed under a new id.")
                    if self.gate.entries.get(key) is old:
                        return old
            else:
                await self._end(self.gate.superseded(key, caller) or self.gate.claim(key, caller))
        entry = self.gate.start(key, caller)
        group = caller.episode.rollout_id if caller.episode else digest(row)
        group = f"{forked_from}-0" if forked_from else group
        facts = SessionFacts(row, self.default_seed if seed is None else seed, group, secrets.token_hex(8))
        entry.value = ServedSession(facts)
        entry.has_recovery_point = False
        async with self._running(entry, "seed", StepType.WAIT):
            if saved is not None:
                steps, _, state = saved.partition(" ")
                entry.steps, facts.state = int(steps), state.encode()
                facts.parts = dict(parts or {})
            await self._open_instance(entry)
            if saved is None:
                facts.use_key(idempotency_key, Seed())
                facts.opening = await self._step(entry, Seed(), idempotency_key, doubted)
            entry.has_recovery_point = not self.environment.has_snapshots
        return entry

    async def call(
        self,
        caller: Caller,
        cookie: SessionCookie | None,
        idempotency_key: str,
        action: CallTool | Move,
        doubted: tuple[Kill, ...],
    ) -> tuple[Entry, Any]:
        await self.admit(Request.TOOL, caller)
        entry = self._claim(caller, cookie)
        async with self._running(entry, action.label, StepType.WAIT):
            if not (refusal := entry.value.facts.use_key(idempotency_key, action)):
                saved = entry.value.facts.saved_result(idempotency_key)
                reply = saved.reply if saved else await self._step(entry, action, idempotency_key, doubted)
        if refusal:  # Only here, since an error within a step ends the session.
            raise refusal
        return entry, reply

    async def verify(
        self,
        caller: Caller,
        cookie: SessionCookie | None,
        idempotency_key: str,
        body: JsonObject,
        doubted: tuple[Kill, ...],
        *,
        close_follows: bool,
    ) -> JsonObject:
        response = body.get("response")
        if not (isinstance(response, dict) and isinstance(response.get("output"), list)):
            raise InputError("response: must be a Responses API response, with an 'output' list.")
        if cookie is None and self.gate.mode is CheckpointMode.STATELESS:  # The row is all that it needs.
            row = {key: value for key, value in body.items() if key != "response"}
            cookie, close_follows = cookie_of(await self.start(caller, row)), False
        await self.admit(Request.VERIFY, caller)
        entry = self._claim(caller, cookie)
        async with self._running(entry, "verify", self.gate.verify):
            verdict: JsonObject = await self._step(entry, Verify(Response(response)), idempotency_key, doubted)
            # The caller may still be saved before this reply, and then needs the state from before it.
            if not (close_follows and self.gate.verify is StepType.REPLAY):
                self.gate.end(entry)
            await self._close_instance(entry)
        return verdict

    async def close(self, caller: Caller, cookie: SessionCookie | None, session_id: str) -> None:
        await self.admit(Request.CLOSE, caller)
        self.gate.check(Caller(None, caller.epoch))
        by_cookie = self.gate.entries.get(cookie.key) if cookie else None
        is_own = by_cookie and cookie and by_cookie.value.facts.secret == cookie.secret
        entry = self.gate.entries.get(session_id) or (by_cookie if is_own else None)
        if entry and caller.episode not in (None, entry.episode) and entry.episode:
            raise StaleAttemptError(f"This session belongs to {entry.capture_key}. Close it under that key.")
        self._closed.add(session_id)
        if entry:
            with self.step(entry, "close", StepType.WAIT):
                await self._end(entry)

    async def judges_hang(self) -> bool:
        """A caller asks this after a timeout, to learn whether its rollout is to blame."""
        return any([await judge.explains_timeout() for judge in self._judges.values()])

    async def export(self, entry: Entry, checkpoint_id: str) -> JsonObject | None:
        session: ServedSession = entry.value
        state = session.facts.state
        if self.environment.has_snapshots:
            async with session.lock:
                if session.driver is None:
                    return None
                saved = await session.driver.session.save(checkpoint_id, None)
            if saved is None:
                raise SessionLostError("The worker process that held its session has died.")
            state = saved.state
        assert state is not None
        return session.facts.to_record(state, entry.steps)

    async def install(self, entry: Entry, record: JsonObject) -> None:
        facts, entry.steps = SessionFacts.from_record(record)
        entry.value = ServedSession(facts)
        entry.has_recovery_point = not self.environment.has_snapshots
        await self._open_instance(entry)

    async def free(self, entry: Entry) -> None:
        await self._end(entry)

    async def discard(self, rollout_ids: Sequence[str] | None) -> None:
        if rollout_ids is None:  # The restored sessions were closed by a run that no longer counts.
            self._closed.clear()

    def release(self, kept: Sequence[str]) -> Any:
        hook = getattr(self.environment.resources, "release_snapshots", None)
        return hook and hook(kept)

    def _claim(self, caller: Caller, cookie: SessionCookie | None) -> Entry:
        entry = self.gate.entries.get(cookie.key) if cookie else None
        if entry and cookie and entry.value.facts.secret != cookie.secret:
            raise SessionLostError("The session was seeded again since this cookie was set. Use the new one.")
        return self.gate.claim(cookie.key if cookie else None, caller, cookie.steps if cookie else 0)

    @asynccontextmanager
    async def _running(self, entry: Entry, name: str, step_type: StepType) -> AsyncIterator[None]:
        """A step that fails or times out ends its session, because the state is then unknown."""
        with self.step(entry, name, step_type):
            async with entry.value.lock:
                if self.gate.entries.get(entry.key) is not entry:
                    raise SessionLostError("The session ended while this request waited. Seed a new one.")
                try:
                    with self._timeouts.pausable(self._step_timeout) as deadline:
                        entry.value.clock = deadline
                        yield
                    if deadline.cancelled_caught:
                        message = f"{name} did not finish within the step timeout of {self._step_timeout:g} s."
                        if entry.value.driver and entry.value.driver.awaited_judge:
                            raise StepFailed(FailureKind.JUDGE_FAILED, f"{message} It was waiting for a judge.")
                        raise StepFailed(FailureKind.ENVIRONMENT_TIMEOUT, message)
                except BaseException:
                    self.gate.end(entry)
                    await self._close_instance(entry)
                    raise

    async def _open_instance(self, entry: Entry) -> SessionDriver:
        """With the state that its facts hold, if any."""
        facts = entry.value.facts
        instance = self.environment.session(Task.without_prompt(facts.row), facts.seeds, Caller(entry.episode))
        driver = SessionDriver(instance, self._judges, pins_judges=False)  # A server outlives its judge's weights.
        entry.value.driver = driver
        if facts.state is not None:
            update(facts.parts, self._held_once(entry.value, facts.parts))
            try:
                await instance.restore(facts.state, facts.parts)
            except IncompleteState as incomplete:
                raise IncompleteStateError(str(incomplete)) from None
        return driver

    async def _step(self, entry: Entry, action: Action, idempotency_key: str, doubted: tuple[Kill, ...]) -> Any:
        session: ServedSession = entry.value
        if session.driver is None and session.facts.state is None:
            raise SessionLostError("This session was already scored. Seed a new one.")
        driver = session.driver or await self._open_instance(entry)
        context = session.facts.context_of(action, entry.key, entry.steps, idempotency_key, doubted)
        try:
            result = await driver.step(action, context, session.clock)
        except NoRoom:
            raise
        except Disturbed as disturbed:
            raise disturbed.for_the_caller() from None
        if self.state is RunState.INTERRUPTED:
            raise SessionLostError(AFTER_A_SIGNAL)
        if not isinstance(action, Verify):
            entry.steps += 1
            if result.parts:
                result = result._replace(parts=self._held_once(session, result.parts))
            session.facts.note(idempotency_key, result, self._most_bytes_of_parts)
        return result.reply

    def _held_once(self, session: ServedSession, changed: ChangedParts) -> ChangedParts:
        """The same, with the very bytes that other sessions hold of equal content."""
        held = dict(changed)
        for name, content in changed.items():
            if content is None:
                session.contents.pop(name, None)
            elif name.startswith(SHARED):
                session.contents[name] = self._contents.setdefault(name, _Content(content))
                held[name] = session.contents[name].body
        return held

    async def _end(self, entry: Entry) -> None:
        if entry.value:
            async with entry.value.lock:
                self.gate.end(entry)
                await self._close_instance(entry)

    async def _close_instance(self, entry: Entry) -> None:
        driver, entry.value.driver = entry.value.driver, None
        if not driver:
            return
        try:
            with anyio.CancelScope(shield=True), time_to_close(self._step_timeout) as limit:
                await driver.session.close()
            if limit.cancelled_caught:
                _log.warning("Closing the session of %s did not finish in time.", entry.capture_key)
        except (StepFailed, GymError) as error:
            _log.warning("Closing the session of %s failed: %s", entry.capture_key, error)


def cookie_of(entry: Entry) -> SessionCookie:
    return SessionCookie(entry.key, entry.value.facts.secret, entry.steps)


def saved_state_of(entry: Entry) -> str | None:
    """What `start` takes back."""
    state = entry.value.facts.state
    if entry.value.facts.has_outgrown_replies:
        return None
    return None if state is None else f"{entry.steps} {state.decode()}"
