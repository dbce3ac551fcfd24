"""An agent server's sessions. An environment seeds one, activates it and closes it; each activation is a rollout."""

import uuid
from collections.abc import Sequence
from itertools import count
from typing import Any

import anyio
from attrs import define, field

from gym_adapters.serving.rollouts import ServedRollout, ServedRollouts
from gym_adapters.serving.typed_flow import COOKIES
from gym_core import Activations, Caller, CheckpointError, Entry, Outcome, Request, SessionLostError, StaleAttemptError
from gym_core.checkpoint.call_sampling import ROW_KEY
from gym_core.checkpoint.marks import ClosedIds
from gym_core.identity import digest
from gym_core.rollout.job import EnvironmentAttempt, Grant
from gym_core.rollout.task import PARAMS, Task
from gym_core.strict_json import JsonObject


@define
class _Ending:
    """Shared by all who wait for one activation."""

    done: anyio.Event = field(factory=anyio.Event)
    outcome: Outcome | Exception | None = None


@define
class AgentSession:
    request_digest: str
    url: str | None
    cookies: dict[str, str]
    headers: dict[str, str]
    activations: Activations = field(factory=Activations)
    rollout: ServedRollout | None = None
    """The latest activation's. Once that has finished, its journal is the saved reply."""
    is_settled: bool = True
    """Whether the latest activation gave its reply."""
    ending: _Ending | None = None
    environment_attempt: EnvironmentAttempt | None = None


class AgentSessions(ServedRollouts):
    def __init__(self, *args: Any, **hosting: Any) -> None:
        super().__init__("agent", *args, **hosting)
        self._closed = ClosedIds()
        self._names_in_use: set[str] = set()

    async def seed(self, caller: Caller, session_id: str, session: AgentSession) -> None:
        await self.admit(Request.SEED, caller)
        self._closed.check(session_id)
        if session_id not in self.gate.entries:
            self.gate.start(session_id, caller).value = session
        elif self._claim(session_id, caller).value.request_digest != session.request_digest:
            raise CheckpointError(f"The session {session_id!r} was seeded with another body. Use a new id.")

    async def activate(
        self,
        caller: Caller,
        session_id: str,
        index: int,
        asked: JsonObject,
        resources_url: str | None,
        attempt: EnvironmentAttempt | None,
    ) -> Outcome:
        """It runs on if the caller hangs up, so that the same index can be sent again."""
        self.gate.admits(Request.ACTIVATE, caller)
        row = Task.from_row(asked).row
        is_restored = session_id in self.gate.entries and self.gate.entries[session_id].unclaimed
        entry = self._claim(session_id, caller)
        session, activations = entry.value, entry.value.activations
        session.environment_attempt = attempt
        if is_restored and session.url and resources_url:
            session.url = resources_url
        if activations.answered_from_saved_reply(index):
            return await self.play(entry, session.rollout, caller, row, self._grant(session))
        if activations.begin(index):
            if session.rollout is None or session.is_settled:
                self._begin_rollout(entry, index, asked if ROW_KEY in asked else asked[PARAMS])
            session.ending, session.is_settled = _Ending(), False
            self.tasks.start_soon(self._activate, entry, caller, row, session.ending)
        ending = session.ending
        await ending.done.wait()
        if isinstance(ending.outcome, Exception):
            raise ending.outcome
        outcome: Outcome = ending.outcome
        return outcome

    async def answer_alone(self, caller: Caller, session: AgentSession, asked: JsonObject) -> Outcome:
        """A call outside any session. No checkpoint could continue it, so it is a restart."""
        self.gate.admits(Request.ACTIVATE, caller)
        row, name = Task.from_row(asked).row, uuid.uuid4().hex
        entry = self.gate.start(name, caller)
        entry.restart, entry.value = True, ServedRollout(caller.episode.rollout_id if caller.episode else name, name)
        try:
            return await self.play(entry, entry.value, caller, row, self._grant(session))
        finally:
            self.gate.end(entry)
            self.drop(entry.value)

    async def close(self, caller: Caller, session_id: str) -> dict[str, str] | None:
        """The cookies with which the environment goes on. A repeat gets the same."""
        await self.admit(Request.CLOSE, caller)
        self.gate.check(Caller(None, caller.epoch))
        if (entry := self.gate.entries.get(session_id)) and isinstance(session := entry.value, AgentSession):
            if entry.episode != caller.episode:
                raise StaleAttemptError(f"This session belongs to {entry.capture_key}. Close it as that episode.")
            with self.step(entry, "close", "wait"):
                await self.free(entry)
                self._closed.add(session_id, session.cookies)
                self.gate.end(entry)
            # An unfinished journal spares the environment's next try its model calls.
            if session.rollout and (session.is_settled or not self.gate.requires_ids):
                self.drop(session.rollout)
        cookies: dict[str, str] | None = self._closed.get(session_id)
        self._closed.add(session_id, cookies)
        return cookies

    async def export(self, entry: Entry, checkpoint_id: str) -> JsonObject | None:
        if not isinstance(session := entry.value, AgentSession):
            return await super().export(entry, checkpoint_id)
        described = {
            **{name: getattr(session, name) for name in ("request_digest", "url", "cookies", "headers", "is_settled")},
            "completed_activation": session.activations.completed,
            "has_saved_reply": session.activations.has_saved_reply,
        }
        boundary, _ = await self.saved(session.rollout, checkpoint_id)  # A granted session has no parts here.
        return {"session": described, "boundary": boundary}

    async def install(self, entry: Entry, record: JsonObject) -> None:
        if "task_digest" in record["session"]:
            return await super().install(entry, record)
        saved = dict(record["session"])
        activations = Activations(saved.pop("completed_activation"), None, saved.pop("has_saved_reply"))
        entry.value = session = AgentSession(**saved, activations=activations)
        if record["boundary"]:
            session.rollout = await self.restored(entry, record["boundary"], record)
            self._names_in_use.add(session.rollout.name)
        return None

    async def free(self, entry: Entry) -> None:
        await super().free(entry)
        if rollout := self.rollout_of(entry):
            self._names_in_use.discard(rollout.name)

    async def free_quietly(self, entry: Entry) -> None:
        await super().free_quietly(entry)
        if rollout := self.rollout_of(entry):  # Its caller is gone, so no next try will ask for the journal.
            self.drop(rollout)

    async def discard(self, rollout_ids: Sequence[str] | None) -> None:
        if rollout_ids is None:  # The restored sessions were closed by a run that no longer counts.
            self._closed.clear()
        await super().discard(rollout_ids)

    def rollout_of(self, entry: Entry) -> ServedRollout | None:
        return entry.value.rollout if isinstance(entry.value, AgentSession) else super().rollout_of(entry)

    def _claim(self, session_id: str, caller: Caller) -> Entry:
        if (entry := self.gate.entries.get(session_id)) and not isinstance(entry.value, AgentSession):
            raise SessionLostError(f"{session_id!r} is not a session. Seed one under another id.")
        return self.gate.claim(session_id, caller)

    def _begin_rollout(self, entry: Entry, index: int, asked: JsonObject) -> None:
        session, rollout_id = entry.value, entry.episode.rollout_id if entry.episode else uuid.uuid4().hex
        if session.rollout:
            self._names_in_use.discard(session.rollout.name)
            self.drop(session.rollout)
        # Two sessions of one rollout may be sent the same request at once.
        names = (digest(self.lineage_of(Caller(entry.episode)) or rollout_id, index, asked, twin) for twin in count())
        session.rollout = ServedRollout(rollout_id, next(name for name in names if name not in self._names_in_use))
        self._names_in_use.add(session.rollout.name)

    async def _activate(self, entry: Entry, caller: Caller, row: JsonObject, ending: _Ending) -> None:
        session, result = entry.value, None
        try:
            ending.outcome = await self.play(entry, session.rollout, caller, row, self._grant(session))
            if result := ending.outcome.result:
                session.cookies, session.is_settled = result[COOKIES], True
        except Exception as error:
            ending.outcome = error
        finally:
            session.activations.end(replied=result is not None)
            ending.done.set()

    def _grant(self, session: AgentSession) -> Grant:
        is_untouched = not (session.rollout and session.rollout.reached.has_acted)
        return Grant(session.url, session.cookies, session.headers, is_untouched, session.environment_attempt)
