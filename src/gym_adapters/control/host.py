"""Runs a `Participant`: waits where it says wait, and does the work that it hands out."""

import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import anyio

from gym_adapters.control import telemetry
from gym_adapters.storage import checkpoints
from gym_adapters.storage.files import write_durably
from gym_adapters.storage.store import Store
from gym_adapters.tasks import Signal, background_tasks
from gym_adapters.threads import call
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_adapters.waits import Notice
from gym_core import Caller, DeadlineExceededError, Entry, GymError, Hooks, Participant, Request
from gym_core.checkpoint import participant
from gym_core.checkpoint.gate import RunningStep
from gym_core.checkpoint.hooks import Work
from gym_core.checkpoint.messages import EXTENDED
from gym_core.checkpoint.pauses import Pause
from gym_core.records import Change
from gym_core.rollout.stopping import RunState
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)

_LEASE_CHECK_SECONDS = 0.1
_SESSION_CHECK_SECONDS = 60.0
_MOST_HOOKS_AT_ONCE = 256
_CUT_OFF_AT_DEADLINE = ("commit", "restore", "write")  # The others bound their own waits.


class ParticipantHost(Hooks):
    """A server's participant. Subclasses add `export`, `install` and `free`."""

    def __init__(
        self,
        kind: str,
        instance: str,
        *,
        root: Path | None = None,
        requires_ids: bool = True,
        session_timeout: float | None = None,
        **declared: Any,
    ) -> None:
        self._session_timeout = session_timeout
        self.gate = Participant(kind, instance, self, clock=time.time, monotonic=time.monotonic, **declared)
        self.gate.requires_ids = requires_ids
        self.root = root
        self.state = RunState.OPEN
        self.waiting_for, self.stopped_by = Notice(), Notice()
        """The outage that it waits out, and an error that should stop the runs which use it."""
        self._marks_store: Store | None = None
        self._was_open = True
        # Two signals, so that the end of each step does not wake every parked rollout.
        self._operated, self._progressed = Signal(), Signal()

    @asynccontextmanager
    async def hosting(self, marks_store: Store | None = None) -> AsyncIterator[None]:
        self._operated, self._progressed = Signal(), Signal()  # An app may be started again, on another event loop.
        if marks_store and marks_store.is_durable:
            self._marks_store = marks_store
            self.gate.recall(await marks_store.read(participant.OWNER))
        async with background_tasks() as self.tasks:
            self.tasks.start_soon(self._watch_lease)
            if self._session_timeout:
                self.tasks.start_soon(self._watch_sessions, self._session_timeout)
            yield

    def interrupt(self) -> None:
        """A signal has come. It is safe in a signal handler."""
        self.state = RunState.INTERRUPTED

    async def admit(self, request: Request, caller: Caller) -> None:
        await self.until(lambda: self.gate.admits(request, caller))

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for something that only a control operation, or `nudge`, can bring about."""
        await self._operated.until(condition)

    def nudge(self) -> None:
        self._operated.notify()

    @contextmanager
    def step(self, entry: Entry, name: str, step_type: str) -> Iterator[RunningStep]:
        step = self.gate.begin_step(entry, name, step_type)
        try:
            yield step
        finally:
            self.end_step(step)

    def end_step(self, step: RunningStep) -> None:
        self.gate.end_step(step)
        self._progressed.notify()

    async def free_quietly(self, entry: Entry) -> None:
        """For where no caller waits to hear of a failure."""
        try:
            await call(self.free, entry)
        except USER_ERRORS as error:
            _log.warning("Freeing the session of %s raised %s", entry.capture_key, describe(error))

    def on_admission(self, is_open: bool) -> None:
        """Called when a checkpoint opens or ends."""

    async def take_pause(self, pause: Pause) -> None:
        """Called when a trainer pauses or resumes. Tools finish, so resources have nothing to do."""

    async def handle(self, route: str, body: Any, headers: Mapping[str, str] | None = None) -> JsonObject:
        """One control operation. It runs to its end even if the caller hangs up or the deadline passes."""
        if route == "status":
            return self.gate.handle(route)
        done, outcome = anyio.Event(), list[Any]()

        async def operate() -> None:
            try:
                outcome.append(await self._operate(route, body, headers))
            except Exception as error:
                outcome.append(error)
            done.set()

        self.tasks.start_soon(operate)
        deadline = body.get("deadline_ts") if isinstance(body, dict) else None
        is_cut_off = isinstance(deadline, int | float) and route.removeprefix(EXTENDED) in _CUT_OFF_AT_DEADLINE
        with anyio.move_on_after(max(min(deadline or 0, 2**40) - time.time(), 0.5) if is_cut_off else math.inf):
            await done.wait()
        if not outcome:
            raise DeadlineExceededError(f"{self.gate.instance} is still at it. Repeat the call to wait on, or resume.")
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        reply: JsonObject = outcome[0]
        return reply

    def extras(self) -> JsonObject:
        return {"checkpoint_root": self.root and str(self.root.resolve())}

    def locate(self, checkpoint_dir: str, within: str) -> str:
        return str(checkpoints.confined(self.root, checkpoint_dir, within))

    def write(self, folder: str, name: str, content: bytes) -> None:
        write_durably(checkpoints.confined(self.root, folder, name), [content])
        telemetry.count("bytes_total", len(content), operation="commit", participant_kind=self.gate.kind.value)

    def read(self, folder: str, name: str) -> bytes | None:
        path = checkpoints.confined(self.root, folder, name)
        if (content := checkpoints.read(path.parent, path.name)) and self.gate.is_restoring:
            telemetry.count("bytes_total", len(content), operation="restore", participant_kind=self.gate.kind.value)
        return content

    async def remember(self, changes: Sequence[Change]) -> None:
        if self._marks_store:
            await self._marks_store.write(changes)

    async def wait(self, condition: Callable[[], bool], seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self._progressed.until(condition)

    async def _operate(self, route: str, body: Any, headers: Mapping[str, str] | None) -> JsonObject:
        operation, kind = route.removeprefix(EXTENDED), self.gate.kind.value
        with (
            telemetry.span(operation, headers, participant_kind=kind, instance=self.gate.instance) as noted,
            telemetry.timed(operation, kind),
        ):
            try:
                exchange = self.gate.control(route, body)
                noted["id"] = body["checkpoint_id"]
                while exchange.calls:
                    self._notify()
                    exchange.answer(await self._do(exchange.calls))
            finally:
                self._notify()
            self._note(operation, exchange.result, noted)
            return exchange.result

    async def _do(self, round_: list[Work]) -> list[Any]:
        outcomes: list[Any] = [TimeoutError()] * len(round_)
        pending, began = enumerate(round_), anyio.current_time()

        async def do_in_turn() -> None:
            for index, work in pending:
                if (deadline := began + (math.inf if work.seconds is None else work.seconds)) <= anyio.current_time():
                    continue
                with anyio.CancelScope(deadline=deadline):
                    try:
                        outcomes[index] = await call(work.function, *work.args)
                    except GymError as error:
                        outcomes[index] = error
                    except USER_ERRORS as error:
                        outcomes[index] = GymError(describe(error))

        with telemetry.span(f"{round_[0].name}", participant_kind=self.gate.kind.value):
            async with background_tasks(wait=True) as tasks:
                for _ in round_[:_MOST_HOOKS_AT_ONCE]:
                    tasks.start_soon(do_in_turn)
        return outcomes

    def _note(self, operation: str, reply: JsonObject, noted: dict[str, Any]) -> None:
        kind, report = self.gate.kind.value, reply.get("report", {})
        records = reply["manifest"]["record_count"] if "manifest" in reply else None
        records = len(reply["restored"]) if "restored" in reply else records
        noted |= {"phase": reply.get("phase"), "blockers": report.get("blocker_count"), "records": records}
        if records is not None:
            counted = "restore" if operation == "restore" else "commit"
            telemetry.count("records_total", records, operation=counted, participant_kind=kind)
        if report and (report.get("stragglers") or not report["ready"]):
            telemetry.count("events_total", event="prepare_not_ready", participant_kind=kind, phase=reply["phase"])

    def _notify(self) -> None:
        if self._was_open != self.gate.is_open:
            self._was_open = self.gate.is_open
            self.on_admission(self._was_open)
        self._operated.notify()
        self._progressed.notify()

    async def _watch_sessions(self, timeout: float) -> None:
        while True:
            await anyio.sleep(min(timeout / 4, _SESSION_CHECK_SECONDS))
            for entry in self.gate.end_abandoned(timeout):
                _log.warning("The session of %s is closed: nobody has used it for %g s.", entry.capture_key, timeout)
                self.tasks.start_soon(self.free_quietly, entry)

    async def _watch_lease(self) -> None:
        while True:
            await self.until(lambda: not self.gate.is_open)
            await anyio.sleep(_LEASE_CHECK_SECONDS)
            if self.gate.expire():
                with telemetry.span("lease_reopen", participant_kind=self.gate.kind.value, instance=self.gate.instance):
                    _log.warning("%s resumes by itself: its checkpoint's lease has ended.", self.gate.instance)
                telemetry.count("events_total", event="lease_expired", participant_kind=self.gate.kind.value)
            if self.gate.is_open:  # Also if a status call found the lease ended.
                self._notify()
