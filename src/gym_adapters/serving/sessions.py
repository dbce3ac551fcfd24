"""The sessions of a resources server."""

import logging
import math
import secrets
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

import anyio
from attrs import define, field, frozen

from gym_adapters import signals
from gym_adapters.control.host import ParticipantHost
from gym_adapters.environments.local import LocalEnvironment
from gym_adapters.environments.spawned import AFTER_A_SIGNAL
from gym_adapters.serving.instances import task_of
from gym_adapters.storage.store import Store
from gym_adapters.tasks import background_tasks
from gym_adapters.timeouts import Timeouts
from gym_adapters.workers.pool import Backend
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
    strict_json,
)
from gym_core.checkpoint.declarations import CheckpointMode
from gym_core.checkpoint.files import SIDE
from gym_core.checkpoint.marks import ClosedIds
from gym_core.identity import digest
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.seeds import Seeds
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)

_STOP_SECONDS = 5.0


@frozen
class SessionCookie:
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
class Session:
    row: JsonObject
    seed: int
    group: str
    """Stands for the rollout where random numbers are derived."""
    secret: str = field(factory=lambda: secrets.token_hex(8))
    last: tuple[str, Any] = ("", None)
    """The last step's idempotency key and reply."""
    opening: str | None = None
    state: bytes | None = None
    """As of the last step, so that it can be exported during the next."""
    instance: Any = None
    signals_at_start: int = field(factory=signals.begin_counting)
    deadline: anyio.CancelScope | None = None
    lock: anyio.Lock = field(factory=lambda: anyio.Lock(fast_acquire=True))

    def facts(self) -> JsonObject:
        names = ("row", "seed", "group", "secret", "last", "opening")
        return {name: getattr(self, name) for name in names}


class Sessions(ParticipantHost):
    def __init__(
        self,
        environment: LocalEnvironment,
        backend: Backend,
        instance: str,
        store: Path | None,
        seed: int,
        step_timeout: float,
        **hosting: Any,
    ) -> None:
        super().__init__("resources", instance, mode=environment.mode, verify=environment.verify_step_type, **hosting)
        self.environment, self.default_seed = environment, seed
        self.keeps_external_state = hasattr(environment.resources, "release_snapshots")
        self._backend, self._path, self._step_timeout = backend, store, step_timeout
        self._closed = ClosedIds()
        self._timeouts = Timeouts()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with Store.open(self._path) as store, self._backend.opened(), self.hosting(store):
            self.tasks.start_soon(self._hold_timeouts_in_outages)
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
        idempotency_key: str = "",
        saved: str | None = None,
    ) -> Entry:
        """Seed a session, or install a `saved` state. A typed seed is idempotent; another replaces its namesake."""
        self.environment.check(task_of(row))
        key = name or uuid.uuid4().hex
        while True:
            await self.admit(Request.SEED, caller)
            self._closed.check(key)
            if (old := self.gate.entries.get(key)) is None:
                break
            if is_typed and not self.gate.superseded(key, caller):
                async with self.gate.claim(key, caller).value.lock:
                    if old.value.row != row:
                        raise CheckpointError(f"The session {key!r} has another task. Seed under a new id.")
                    if self.gate.entries.get(key) is old:
                        return old
            else:
                await self._end(self.gate.superseded(key, caller) or self.gate.claim(key, caller))
        entry = self.gate.start(key, caller)
        group = caller.episode.rollout_id if caller.episode else digest(row)
        entry.value = session = Session(row, self.default_seed if seed is None else seed, group)
        entry.has_recovery_point = False
        async with self._running(entry, "seed", StepType.WAIT):
            session.instance = await self._backend.make(row, self.waiting_for)
            if saved is None:
                session.opening = await self._step(entry, "seed", idempotency_key)
            else:
                steps, _, state = saved.partition(" ")
                entry.steps, session.state = int(steps), state.encode()
                await session.instance.restore(session.state)
            entry.has_recovery_point = not self.environment.has_snapshots
        return entry

    async def call(
        self, caller: Caller, ticket: SessionCookie | None, idempotency_key: str, method: str, *args: Any
    ) -> tuple[Entry, Any]:
        """A tool call or a move."""
        await self.admit(Request.TOOL, caller)
        entry = self._claim(caller, ticket)
        async with self._running(entry, f"The tool {args[0]}" if method == "call_tool" else method, StepType.WAIT):
            last_key, reply = entry.value.last
            if not idempotency_key or idempotency_key != last_key:
                reply = await self._step(entry, method, idempotency_key, *args)
        return entry, reply

    async def verify(
        self,
        caller: Caller,
        ticket: SessionCookie | None,
        idempotency_key: str,
        body: JsonObject,
        *,
        close_follows: bool,
    ) -> JsonObject:
        response = body.get("response")
        if not (isinstance(response, dict) and isinstance(response.get("output"), list)):
            raise InputError("response: must be a Responses API response, with an 'output' list.")
        if ticket is None and self.gate.mode is CheckpointMode.STATELESS:  # The row is all that it needs.
            row = {key: value for key, value in body.items() if key != "response"}
            ticket, close_follows = cookie_of(await self.start(caller, row)), False
        await self.admit(Request.VERIFY, caller)
        entry = self._claim(caller, ticket)
        async with self._running(entry, "verify", self.gate.verify):
            verdict: JsonObject = await self._step(entry, "verify", idempotency_key, Response(response))
            # The caller may still be saved before this reply, and then needs the state from before it.
            if not (close_follows and self.gate.verify is StepType.REPLAY):
                self.gate.end(entry)
            await self._close_instance(entry)
        return verdict

    async def close(self, caller: Caller, ticket: SessionCookie | None, session_id: str) -> None:
        await self.admit(Request.CLOSE, caller)
        self.gate.check(Caller(None, caller.epoch))
        by_cookie = self.gate.entries.get(ticket.key) if ticket else None
        is_own = by_cookie and ticket and by_cookie.value.secret == ticket.secret
        entry = self.gate.entries.get(session_id) or (by_cookie if is_own else None)
        if entry and caller.episode not in (None, entry.episode) and entry.episode:
            raise StaleAttemptError(f"This session belongs to {entry.capture_key}. Close it under that key.")
        self._closed.add(session_id)
        if entry:
            with self.step(entry, "close", StepType.WAIT):
                await self._end(entry)

    async def export(self, entry: Entry, checkpoint_id: str) -> JsonObject | None:
        session = entry.value
        if self.environment.has_snapshots:
            async with session.lock:
                if session.instance is None:
                    return None
                state = await session.instance.snapshot(checkpoint_id)
        else:
            state = session.state
        facts = session.facts() | {"steps": entry.steps}
        try:
            return {"state": strict_json.loads(state), SIDE: facts}
        except ValueError:  # It holds NaN or an infinity, which a record must not.
            return {"state": state.decode(), SIDE: facts | {"is_text": True}}

    async def install(self, entry: Entry, record: JsonObject) -> None:
        if not record[SIDE]:
            raise InputError("its task is in the index, which is missing")
        facts = dict(record[SIDE])
        entry.steps = facts.pop("steps")
        state = record["state"].encode() if facts.pop("is_text", False) else strict_json.dumps(record["state"])
        entry.value = session = Session(**facts, state=state)
        entry.has_recovery_point = not self.environment.has_snapshots
        session.instance = await self._backend.make(session.row, self.waiting_for)
        await session.instance.restore(state)

    async def free(self, entry: Entry) -> None:
        await self._end(entry)

    async def discard(self, rollout_ids: Sequence[str] | None) -> None:
        if rollout_ids is None:  # The restored sessions were closed by a run that no longer counts.
            self._closed.clear()

    def release(self, kept: Sequence[str]) -> Any:
        hook = getattr(self.environment.resources, "release_snapshots", None)
        return hook and hook(kept)

    async def _hold_timeouts_in_outages(self) -> None:
        """A step that waits for its judge is not stuck."""
        while True:
            await anyio.sleep(min(self._step_timeout / 4, 1.0))
            self._timeouts.hold(self.waiting_for.text is not None, "outage")

    def _claim(self, caller: Caller, ticket: SessionCookie | None) -> Entry:
        entry = self.gate.entries.get(ticket.key) if ticket else None
        if entry and ticket and entry.value.secret != ticket.secret:
            raise SessionLostError("The session was seeded again since this cookie was set. Use the new one.")
        return self.gate.claim(ticket.key if ticket else None, caller, ticket.steps if ticket else 0)

    @asynccontextmanager
    async def _running(self, entry: Entry, name: str, step_type: StepType) -> AsyncIterator[None]:
        """A step that fails or times out ends its session, because the state is then unknown."""
        with self.step(entry, name, step_type):
            async with entry.value.lock:
                if self.gate.entries.get(entry.key) is not entry:
                    raise SessionLostError("The session ended while this request waited. Seed a new one.")
                try:
                    with self._timeouts.pausable(self._step_timeout) as deadline:
                        entry.value.deadline = deadline
                        yield
                    if deadline.cancelled_caught:
                        message = f"{name} did not finish within the step timeout of {self._step_timeout:g} s."
                        raise StepFailed(FailureKind.ENVIRONMENT_TIMEOUT, message)
                except BaseException:
                    self.gate.end(entry)
                    await self._close_instance(entry)
                    raise

    async def _step(self, entry: Entry, method: str, idempotency_key: str, *args: Any) -> Any:
        session = entry.value
        if session.instance is None:  # A verify has used it up.
            if session.state is None:
                raise SessionLostError("This session was already scored. Seed a new one.")
            session.instance = await self._backend.make(session.row, self.waiting_for)
            await session.instance.restore(session.state)
        seeds = Seeds(session.seed, "", session.group)
        key = idempotency_key or digest(entry.key, entry.steps, *args)
        reply, state, doubt = await session.instance.step(method, seeds, entry.steps, key, *args)
        self._timeouts.renew(session.deadline, math.inf)
        if doubt:
            await anyio.sleep(doubt)
        if self.is_interrupted or signals.count() != session.signals_at_start:
            raise SessionLostError(AFTER_A_SIGNAL)
        if method != "verify":
            entry.steps, session.state, session.last = entry.steps + 1, state, (idempotency_key, reply)
        return reply

    async def _end(self, entry: Entry) -> None:
        if entry.value:
            async with entry.value.lock:
                self.gate.end(entry)
                await self._close_instance(entry)

    async def _close_instance(self, entry: Entry) -> None:
        instance, entry.value.instance = entry.value.instance, None
        try:
            with anyio.move_on_after(self._step_timeout, shield=True):
                if instance is not None:
                    await instance.close()
        except (StepFailed, GymError) as error:
            _log.warning("Closing the session of %s failed: %s", entry.capture_key, error)


def cookie_of(entry: Entry) -> SessionCookie:
    return SessionCookie(entry.key, entry.value.secret, entry.steps)


def saved_state_of(entry: Entry) -> str | None:
    """What `start` takes back."""
    return None if entry.value.state is None else f"{entry.steps} {entry.value.state.decode()}"
