"""Carries out the recovery rule for one attempt: each step is answered from the journal, or run and saved."""

import itertools
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, TypeVar

import anyio
from anyio import lowlevel
from anyio.abc import TaskGroup

from gym_adapters.engines.outages import Outages
from gym_adapters.runtime.job import Owner
from gym_adapters.runtime.settings import Settings
from gym_adapters.storage.store import Commit
from gym_adapters.tasks import Signal, is_stray_cancel
from gym_adapters.timeouts import Timeouts
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_core import (
    Call,
    Conversation,
    EngineError,
    Failure,
    FailureKind,
    SetupError,
    StaleAttemptError,
    StepType,
    StorageError,
    strict_json,
)
from gym_core.capture.draft import Draft
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.deaths import may_have_killed_its_worker
from gym_core.rollout.excuses import Disturbed, Excused
from gym_core.rollout.journal import Journal
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.step import Step, StepKind
from gym_core.strict_json import JsonObject


class Performed(NamedTuple):
    reply: Any
    state: bytes | None = None
    """The session's state after the step, if that can be saved."""
    call: Call | None = None


Perform = Callable[[Step], Awaitable[Performed]]

# How long a saved reply is held for an earlier one that the loop may never ask for.
_ORDER_PATIENCE = 0.25
_HOPS_TO_SETTLE = 8  # Turns of the event loop in which a released reply reaches the code that awaits it.

_T = TypeVar("_T")

_tickets = itertools.count()


class Diverged:
    """The installed state is of no use to this attempt. The next one starts from the seed."""


Interruption = Failure | Excused | Diverged | SetupError | StorageError | StaleAttemptError


class Steps:
    def __init__(
        self,
        settings: Settings,
        journal: Journal,
        attempt: Attempt,
        write: Callable[..., Commit],
        tasks: TaskGroup,
        owner: Owner,
        *,
        session_is_here: bool,
    ) -> None:
        self.interruption: Interruption | None = None
        """What ended the attempt early. The first cause stands."""
        self.awaited_judge: Outages | None = None
        """The judge that the running session step is waiting for."""
        self._settings = settings
        self._journal = journal
        self._attempt = attempt
        self._write = write
        self._tasks = tasks
        self._session_is_here = session_is_here
        self.owner = owner
        self.session_step_type: StepType | None = None
        """The type of the session step that is under way."""
        self._session_lock = anyio.Lock(fast_acquire=True)
        self._released = Signal()
        self._running = 0
        self.deadlines: dict[Step, anyio.CancelScope] = {}
        self._timeouts_by_step: dict[Step, Timeouts] = {}
        self._idle: anyio.CancelScope | None = None

    @property
    def session_steps(self) -> int:
        return self._attempt.session_steps

    def interrupt(self, cause: Interruption) -> None:
        self.interruption = self.interruption or cause
        self._tasks.cancel_scope.cancel()

    @contextmanager
    def agent_turn(self) -> Iterator[anyio.CancelScope]:
        """Runs the agent's loop, which has `step_timeout` between one step and the next."""
        with self._settings.work_timeouts.pausable(self._settings.step_timeout) as self._idle:
            try:
                yield self._idle
            finally:
                self._idle = None

    async def take(
        self,
        kind: StepKind,
        digest_of: Callable[[], str],
        label: str,
        perform: Perform,
        step_type: StepType | None = None,
    ) -> tuple[Any, bool]:
        """The step's reply, and whether it was a saved one. Either way it has been through JSON."""
        await self._check_live()
        step = self._attempt.ask(kind, self._attempt.saved_spelling(kind, digest_of))
        self._count(1)
        try:
            if was_saved := self._attempt.has_saved_reply(step):
                reply: bytes | None = await self._in_journal_order(step)
            else:
                await self._catch_up(step)
                run = self._run_to_the_end if kind.in_session else self._run
                reply = await run(step, label, step_type or kind.step_type, perform)
        finally:
            self._count(-1)
        await self._check_live()
        assert reply is not None
        self._journal.use(self._attempt, step)
        return strict_json.loads(reply), was_saved

    async def wait_untimed(self, step: Step, seconds: float) -> None:
        """Within a running step, for a cause that is not its own."""
        deadline, timeouts = self.deadlines[step], self._timeouts_by_step[step]
        timeouts.renew(deadline, math.inf)
        await anyio.sleep(seconds)
        timeouts.renew(deadline, self._settings.step_timeout)

    def draft(self, step: Step, conversation: Conversation, params: JsonObject) -> Draft:
        return self._journal.draft(self._attempt, step, conversation, params)

    def save_cut(self, step: Step, draft: Draft) -> None:
        if changes := self._journal.save_cut(self._attempt, step, draft):
            self._write(changes, despite_signal=True)

    async def last(self, label: str, step_type: StepType, perform: Callable[[Step], Awaitable[None]]) -> None:
        """Run the verify step. It has no saved reply: the rollout's result takes that place."""
        await self._check_live()
        if self._attempt.owes_steps:
            return self.interrupt(Diverged())
        step = self._attempt.ask(StepKind.VERIFY, "")
        async with self._session_lock:
            return await self._guarded(step, label, step_type, lambda _: perform(step))

    def _run(self, step: Step, label: str, step_type: StepType, perform: Perform) -> Awaitable[bytes | None]:
        async def perform_and_save(deadline: anyio.CancelScope) -> bytes:
            value, state, call = await perform(step)
            reply = strict_json.dumps(value)
            self._timeouts_of(step_type).renew(deadline, math.inf)
            changes = self._journal.record(self._attempt, step, reply, state, call)
            await self._write(changes, despite_signal=step.kind is StepKind.MODEL).wait()
            return reply

        return self._guarded(step, label, step_type, perform_and_save)

    async def _run_to_the_end(self, step: Step, label: str, step_type: StepType, perform: Perform) -> bytes | None:
        """An agent may stop waiting for a session step, but not stop it: the state would be unknown.

        A task of its own also keeps what a step does to its task, such as a late cancel, from the steps after it.
        """
        done, reply = anyio.Event(), None

        async def run() -> None:
            nonlocal reply
            try:
                async with self._session_lock:
                    reply = await self._run(step, label, step_type, perform)
            except StaleAttemptError as error:
                self.interrupt(error)
            except anyio.get_cancelled_exc_class():
                if not is_stray_cancel():
                    raise
                self.interrupt(step.failure(step.kind.blame(timed_out=False), f"{label} cancelled its own task."))
            finally:
                done.set()

        self._tasks.start_soon(run)
        await done.wait()
        return reply

    async def _guarded(
        self, step: Step, label: str, step_type: StepType, work: Callable[[anyio.CancelScope], Awaitable[_T]]
    ) -> _T | None:
        """Runs a step, and turns whatever goes wrong into an interruption."""
        runs_here = self._session_is_here if step.kind.in_session else step.kind is StepKind.AGENT
        deaths = self._journal.deaths
        try:
            if step.kind is StepKind.MODEL or not deaths.are_counted(in_this_process=runs_here):
                return await self._admitted(step, label, step_type, work)
            blame = step.kind.blame(timed_out=False) if runs_here else FailureKind.SESSION_LOST
            async with self._settings.suspects.running(
                deaths, self._write, step.key, label, blame, lambda: may_have_killed_its_worker(self.interruption)
            ):
                return await self._admitted(step, label, step_type, work)
        except USER_ERRORS as error:
            self.interrupt(_interruption_by(error, step, label))
        return None

    async def _admitted(
        self, step: Step, label: str, step_type: StepType, work: Callable[[anyio.CancelScope], Awaitable[_T]]
    ) -> _T | None:
        ticket, timeouts = next(_tickets), self._timeouts_of(step_type)
        try:
            await self._admit(ticket, label, step_type)
            if step.kind.in_session:
                self.session_step_type = step_type
            self._settings.shutdown.count(step_type, 1)
            try:
                with timeouts.pausable(self._settings.step_timeout) as deadline:
                    self.deadlines[step], self._timeouts_by_step[step] = deadline, timeouts
                    return await work(deadline)
            except USER_ERRORS as error:  # Before the step ends, so that no checkpoint saves its session.
                self.interrupt(_interruption_by(error, step, label))
            else:
                self.interrupt(await self._timed_out(step, label))
            finally:
                del self.deadlines[step], self._timeouts_by_step[step]
                self._settings.shutdown.count(step_type, -1)
        finally:
            if step.kind.in_session:
                self.session_step_type = None
            self.owner.end_step(ticket)
        return None

    async def _timed_out(self, step: Step, label: str) -> Failure | Excused:
        settings, awaited = self._settings, None
        if step.kind is StepKind.MODEL:
            kind, awaited = FailureKind.MODEL_TIMEOUT, settings.generations.outages
        elif not step.kind.in_session:
            kind = FailureKind.AGENT_TIMEOUT
        elif awaited := self.awaited_judge:
            kind = FailureKind.JUDGE_FAILED
        else:
            kind = settings.environment.timeout_kind
        failure = step.failure(kind, f"{label} did not finish within the step timeout of {settings.step_timeout:g} s.")
        return Excused(failure) if awaited and await awaited.explains_timeout() else failure

    def _timeouts_of(self, step_type: StepType) -> Timeouts:
        return self._settings.timeouts if step_type is StepType.REPLAY else self._settings.work_timeouts

    def _count(self, more: int) -> None:
        self._running += more
        if self._idle:
            self._settings.work_timeouts.renew(self._idle, math.inf if self._running else self._settings.step_timeout)

    async def _in_journal_order(self, step: Step) -> bytes:
        try:
            await lowlevel.checkpoint()  # Calls started together all get to ask before one is answered.
            contended = self._attempt.awaited > 1
            await self._catch_up(step)
            while not self._attempt.may_release(step):
                contended = True
                if await self._stalls(_ORDER_PATIENCE) and not self._session_lock.locked():
                    self._attempt.pass_unasked()
            if contended:
                await _settle()
            return self._attempt.release(step)
        finally:
            self._attempt.abandon(step)
            self._released.notify()

    async def _catch_up(self, step: Step) -> None:
        """Hold a step back until the loop has been given the included steps that come before it."""
        while self._attempt.is_premature(step):
            if await self._stalls(self._settings.catch_up_timeout):
                self.interrupt(Diverged())
                await self._refuse()

    async def _stalls(self, seconds: float) -> bool:
        """Wait for the next saved reply to be released, and say if none was."""
        before = self._attempt.released
        with self._settings.work_timeouts.pausable(seconds):
            await self._released.until(lambda: self._attempt.released != before)
            return False
        await _settle()  # On a busy event loop the timer can overtake a task that is ready to ask.
        return self._attempt.released == before

    async def _admit(self, ticket: int, label: str, step_type: StepType) -> None:
        """The boundary before a step. The loop parks here during a checkpoint, and for good after a stop."""
        try:
            await self.owner.begin_step(ticket, label, step_type)
        except StaleAttemptError as error:
            self.interrupt(error)
        if self._settings.shutdown.is_stopping:
            self.owner.end_step(ticket)
            await anyio.sleep_forever()
        await self._check_live()

    async def _check_live(self) -> None:
        if self._tasks.cancel_scope.cancel_called:
            await self._refuse()

    async def _refuse(self) -> NoReturn:
        await lowlevel.checkpoint()  # Raises in the attempt's own tasks. Only a stray one gets further.
        raise StaleAttemptError(f"Attempt {self._attempt.id.attempt} of {self._attempt.id.rollout_id} has ended.")


def _interruption_by(error: BaseException, step: Step, label: str) -> Interruption:
    match error:
        case SetupError() | StorageError() | StaleAttemptError():
            return error
        case Disturbed():
            return Excused(step.failure(error.kind, str(error)), error.lost_worker)
        case StepFailed():
            return step.failure(error.kind, str(error), error.terminal)
        case EngineError():
            return step.failure(FailureKind.MODEL_ERROR if error.retryable else FailureKind.MODEL_REJECTED, str(error))
    return step.failure(step.kind.blame(timed_out=False), f"{label} raised {describe(error)}")


async def _settle() -> None:
    for _ in range(_HOPS_TO_SETTLE):
        await lowlevel.checkpoint()
