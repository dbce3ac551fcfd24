"""Carries out the recovery rule for one attempt: each step is answered from the journal, or run and saved.

A step that runs goes through four stages, one method each:

1. `_as_suspected` notes it, if it is suspected of killing its process.
2. `_admitted` waits at the owner's gate, starts its clock, and turns an error into an interruption.
3. The caller's `perform` does the work.
4. `_run` saves the reply, with the state or the tokens, and waits until that is durable.

A clock that runs out interrupts too, in `_time_out`. An interruption cancels the whole attempt, so a program never sees
a step fail.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import anyio
from anyio import lowlevel
from anyio.abc import TaskGroup

from gym_adapters.environments.driver import SessionDriver
from gym_adapters.environments.session import Environment, Session, forks_can_share_state
from gym_adapters.runtime.owner import Permit
from gym_adapters.runtime.restoring import keep_parts, restore
from gym_adapters.runtime.services import Services
from gym_adapters.storage.store import PendingWrite
from gym_adapters.tasks import Signal, backend, is_stray_cancel
from gym_adapters.timeouts import Clock, Deadline
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_adapters.workers.suspects import suspected
from gym_core import (
    Call,
    Failure,
    FailureKind,
    OutageError,
    Outcome,
    StaleAttemptError,
    StepType,
    StorageError,
    strict_json,
)
from gym_core.identity import digest
from gym_core.rollout.actions import Action, StepContext, StepResult, Verify, request_of
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.deaths import may_have_killed_its_worker
from gym_core.rollout.excuses import Excused, NoRoom
from gym_core.rollout.figures import tokens_in
from gym_core.rollout.job import Job
from gym_core.rollout.journal import Journal
from gym_core.rollout.kills import Kill
from gym_core.rollout.recovery import Diverged, Interruption, NotRestored, interruption_by
from gym_core.rollout.results import TASK
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.step import Step, StepKind
from gym_core.rollout.stopping import WriteKind
from gym_core.rollout.task import Task
from gym_core.rollout.transcript import Transcript
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)

# How long a saved reply is held for an earlier one that the loop may never ask for.
_ORDER_PATIENCE = 0.25
_HOPS_TO_SETTLE = 8  # Turns of the event loop in which a released reply reaches the code that awaits it.

_T = TypeVar("_T")

_tickets = itertools.count()


class SavedOutcome(NamedTuple):
    outcome: Outcome
    commit: PendingWrite


class _Timeout(NamedTuple):
    step: Step
    label: str
    failure: Failure
    explain: Callable[[], Awaitable[bool]]


Perform = Callable[[Step, Clock], Awaitable[_T]]


class Steps:
    tasks: TaskGroup
    """Everything that the attempt runs."""
    _driver: SessionDriver
    _environment: Environment

    def __init__(
        self, services: Services, permit: Permit, job: Job, journal: Journal, attempt: Attempt, *, is_retry: bool
    ) -> None:
        self.services = services
        self.settings = services.settings
        self.permit = permit
        self.job = job
        self.journal = journal
        self.attempt = attempt
        self.is_retry = is_retry
        """Whether the same runner has made an attempt before."""
        self.task = Task.from_row(job.row)
        seed = self.settings.seed if job.seed is None else job.seed
        of_fork = (journal.fork.session_group, journal.fork.salt) if journal.fork else ()
        self.seeds = Seeds(seed, job.run_id, job.rollout_id, job.submission, journal.head.resamples, *of_fork)
        self.session: Session | None = None
        """Set once it has its saved state."""
        self.transcript: Transcript | None = None
        """Set once the session is seeded, where the agent runs here."""
        self.has_a_place = False
        """Whether the environment has taken the session."""
        self.session_step_type: StepType | None = None
        """The type of the session step that is under way."""
        self.cleanups: list[Callable[[], Awaitable[None]]] = []
        """The runner calls them after the attempt, the last first."""
        self.interruption: Interruption | None = None
        """What ended the attempt early. The first cause stands, though a timeout may be excused afterwards."""
        self.was_session_idle = False
        """Whether no session step was under way then, so that the session is as the journal has it."""
        self.ending: SavedOutcome | None = None
        self._session_lock = asyncio.Lock()
        self._released = Signal()
        self._running = 0
        self._idle: Deadline | None = None
        self._timeout: _Timeout | None = None
        self._awaits_each_step = vars(self.settings.agent).get("__gym_awaits_each_step__", False)

    @property
    def signals_at_start(self) -> int:
        return self._driver.signals_at_start

    @property
    def _saves_state_for_forks(self) -> bool:
        """A fork's agent must repeat its prefix whatever it declares, so it can use the state."""
        if not (self.job.history and self.settings.agent.__gym_acts_only_by_steps__):
            return False
        return forks_can_share_state(self._environment)

    async def open(self, session: Session, environment: Environment) -> None:
        """Make `session` the attempt's own, and give it the saved state."""
        self._driver = SessionDriver(session, self.services.judges)
        self._environment = environment
        self.cleanups.append(session.close)
        if self.attempt.state is not None:
            try:
                runs_here = environment.runs_in_this_process
                await restore(
                    session, self.attempt.state, self.journal, self.services, self.permit, runs_here=runs_here
                )
            except (OutageError, StaleAttemptError, StorageError):
                raise  # They say nothing against the state.
            except NoRoom as refusal:
                self._interrupt(refusal)
                await self._refuse()
            except USER_ERRORS as error:
                self._lose_state(NotRestored(f"restoring raised {describe(error)}", error))
                await self._refuse()
            self._note_admitted()
        self.session = session

    def act(self, action: Action) -> Awaitable[Any]:
        """A session's step. Returns its reply."""
        return self.take(action.kind, partial(digest, *request_of(action)), action.label, partial(self.drive, action))

    async def drive(self, action: Action, step: Step, clock: Clock) -> StepResult:
        saves_state = (self.settings.saves_state or self._saves_state_for_forks) and not isinstance(action, Verify)
        context = StepContext(self.seeds, self.attempt.session_steps, step, saves_state, self.doubted_kills(step))
        result = await self._driver.step(action, context, clock)
        self._note_admitted()
        if self._driver.session.is_restart:
            self.permit.mark_restart()
        return result

    def doubted_kills(self, step: Step) -> tuple[Kill, ...]:
        if self.job.grant:  # Another server would begin the episode anew, and not know of the repeat.
            return ()
        would_replay_tools = self.journal.unsaved_steps > 0 and self.attempt.session_steps > 1
        loop_may_stray = self.attempt.turns > 0 and not self.settings.saves_state
        return self.journal.repeats.doubted_in(step.kind, may_sample_anew=would_replay_tools or loop_may_stray)

    async def take(
        self,
        kind: StepKind,
        digest_of: Callable[[], str],
        label: str,
        perform: Perform[StepResult],
        step_type: StepType | None = None,
    ) -> Any:
        """The step's reply, which has been through JSON. `perform` is not called if it has a saved one."""
        if self._is_over:
            await self._refuse()
        step = self.attempt.ask(kind, self.attempt.saved_spelling(kind, digest_of))
        if kind is StepKind.MODEL and self.job.history:
            await self._note_turn(step, label)
        self._count(1)
        try:
            if self.attempt.has_saved_reply(step):
                reply = strict_json.loads(await self._in_journal_order(step), any_depth=True)
            else:
                if self.attempt.owes_steps:
                    await self._catch_up(step)
                run = self._run_in_session if kind.in_session else self._run
                reply = await run(step, label, step_type or kind.step_type, perform)
        finally:
            self._count(-1)
        if self._is_over:
            await self._refuse()
        self.journal.use(self.attempt, step)
        self.journal.put_away(step)
        return reply

    async def take_unsaved(self, kind: StepKind, label: str, step_type: StepType, perform: Perform[object]) -> None:
        """A step at the end of a rollout. It has no saved reply: the result takes that place."""
        if self._is_over:
            await self._refuse()
        if self.attempt.owes_steps:
            self._diverge(f"{self.settings.agent.__name__} ended before it had asked for its saved steps again")
            return
        step = self.attempt.ask(kind, "")
        async with self._session_lock:
            await self._guarded(step, label, step_type, perform)

    def finish(self, result: JsonObject, captured: tuple[list[Call], list[str]] | None = None) -> None:
        """Call it within the last step, so that a checkpoint finds either the step running or the result saved."""
        outcome, changes = self.journal.finish(self.attempt, result, captured)
        self.ending = SavedOutcome(outcome, self.permit.write(changes, WriteKind.OUTCOME))

    def spend(self, response: object) -> None:
        if self.settings.has_budget:
            self.permit.spend(sum(tokens_in(response)))

    def unfinished(self) -> JsonObject:
        """What a failure keeps of this attempt."""
        if self.transcript is None:
            return {TASK: self.task.row}
        return self.transcript.so_far(self.journal.replies_given(self.attempt))

    async def fail(self, failure: Failure | Excused) -> NoReturn:
        self._interrupt(failure)
        await self._refuse()

    async def look_for_an_excuse(self) -> None:
        """After the attempt. If a timeout has ended it, its server may turn out to answer nobody."""
        if self._timeout and not self.ending:
            step, label, failure, explain = self._timeout
            try:
                self.interruption = Excused(failure) if await explain() else failure
            except USER_ERRORS as error:
                self.interruption = _cause_in(error, step, label)

    @contextmanager
    def agent_turn(self) -> Iterator[Deadline]:
        """Runs the agent's loop, which has `step_timeout` between one step and the next."""
        with self.services.work_timeouts.pausable(self.settings.step_timeout) as self._idle:
            try:
                yield self._idle
            finally:
                self._idle = None

    @contextmanager
    def own_limit(self, seconds: float) -> Iterator[Deadline]:
        """For work of the agent's loop that is no step. Its time does not count as the loop's idle time."""
        self._count(1)
        try:
            with self.services.work_timeouts.pausable(seconds) as deadline:
                yield deadline
        finally:
            self._count(-1)

    # Running a step

    def _run(self, step: Step, label: str, step_type: StepType, perform: Perform[StepResult]) -> Awaitable[Any]:
        async def perform_and_save(step: Step, clock: Clock) -> Any:
            value, state, call, parts = await perform(step, clock)
            text, reply = strict_json.dumps_and_copy(value)
            clock.stop()
            changes = self.journal.record(self.attempt, step, text, state, call, parts)
            if self.journal.differs_from_before(step, text):
                self._warn_of_other_reply(label)
            kind = WriteKind.SIGNAL_PROOF if step.kind is StepKind.MODEL else WriteKind.PROGRESS
            await self.permit.write(changes, kind).wait()
            if parts and self.job.history:
                await keep_parts(self.session, self.journal, self.services)
            return reply

        return self._guarded(step, label, step_type, perform_and_save)

    def _run_in_session(
        self, step: Step, label: str, step_type: StepType, perform: Perform[StepResult]
    ) -> Awaitable[Any]:
        """An agent may stop waiting for a session step, but not stop it: the state would be unknown."""
        run = self._run_alone if self._awaits_each_step else self._run_in_a_task
        return run(step, label, step_type, perform)

    async def _run_in_a_task(self, step: Step, label: str, step_type: StepType, perform: Perform[StepResult]) -> Any:
        done, reply = asyncio.Event(), None

        async def run() -> None:
            nonlocal reply
            try:
                reply = await self._run_alone(step, label, step_type, perform)
            except anyio.get_cancelled_exc_class():
                if not is_stray_cancel():
                    raise
                self._interrupt(step.failure(step.kind.blame(timed_out=False), f"{label} cancelled its own task."))
            finally:
                done.set()

        self.tasks.start_soon(run)
        await done.wait()
        return reply

    async def _run_alone(self, step: Step, label: str, step_type: StepType, perform: Perform[StepResult]) -> Any:
        await self._session_lock.acquire()
        try:
            return await self._run(step, label, step_type, perform)
        finally:
            self._session_lock.release()

    def _guarded(self, step: Step, label: str, step_type: StepType, perform: Perform[_T]) -> Awaitable[_T | None]:
        runs_here = self._environment.runs_in_this_process if step.kind.in_session else step.kind is StepKind.AGENT
        if step.kind is not StepKind.MODEL and self.journal.deaths.are_counted(in_this_process=runs_here):
            return self._as_suspected(step, label, step_type, perform, runs_here=runs_here)
        return self._admitted(step, label, step_type, perform)

    async def _as_suspected(
        self, step: Step, label: str, step_type: StepType, perform: Perform[_T], *, runs_here: bool
    ) -> _T | None:
        blame = step.kind.blame(timed_out=False) if runs_here else FailureKind.SESSION_LOST
        among = self.services.suspects if runs_here else self.permit  # Other workers use the same server.
        try:
            async with suspected(
                among,
                self.journal.deaths,
                self.permit.write,
                step.key,
                label,
                blame,
                lambda: may_have_killed_its_worker(self.interruption),
            ):
                return await self._admitted(step, label, step_type, perform)
        except USER_ERRORS as error:
            self._interrupt_by(error, step, label)
        return None

    async def _admitted(self, step: Step, label: str, step_type: StepType, perform: Perform[_T]) -> _T | None:
        ticket, in_session = next(_tickets), step.kind.in_session
        try:
            await self.permit.begin_step(ticket, label, step_type)
            if self._is_over:
                await self._refuse()
            if in_session:
                self.session_step_type = step_type
            # Another loop may take the step in a task or a shield of its own, which the attempt's end does not reach.
            scope = None if self._awaits_each_step else backend().create_cancel_scope()
            timeouts = self.services.timeouts_of(step_type)
            clock = Clock(timeouts, self.settings.step_timeout, partial(self._time_out, step, label, scope))
            timeouts.add(clock)
            try:
                if scope is None:  # A `nullcontext` would cost each turn half a percent.
                    return await perform(step, clock)
                with scope:
                    return await perform(step, clock)
            finally:
                clock.end()
        except USER_ERRORS as error:  # Before the step ends, so that no checkpoint saves its session.
            self._interrupt_by(error, step, label)
        finally:
            if in_session:
                self.session_step_type = None
            self.permit.end_step(ticket)
        return None

    async def _note_turn(self, step: Step, label: str) -> None:
        try:
            if changes := self.journal.note_turn(self.attempt, step):
                self.permit.write(changes, WriteKind.SIGNAL_PROOF)
        except USER_ERRORS as error:
            self._interrupt_by(error, step, label)
            await self._refuse()

    def _note_admitted(self) -> None:
        if not self.has_a_place:
            self.has_a_place = True
            self.services.lines[self.job.environment].note_admitted()

    def _warn_of_other_reply(self, label: str) -> None:
        name = self._environment.name
        if name not in self.services.known_to_vary:
            self.services.known_to_vary.add(name)
            _log.warning(
                "%s does not repeat itself: %s gave another reply when rollout %s was played again from its seed. "
                "Such a rollout goes on from the new reply, and each turn that has a new prompt is sampled again.",
                *(name, label[0].lower() + label[1:], self.job.rollout_id),
            )

    def _count(self, more: int) -> None:
        self._running += more
        if self._idle and self._running:
            self._idle.stop()
        elif self._idle:
            self._idle.allow()

    # Answering a step from the journal

    async def _in_journal_order(self, step: Step) -> bytes:
        try:
            await lowlevel.checkpoint()  # Calls started together all get to ask before one is answered.
            contended = self.attempt.awaited > 1
            await self._catch_up(step)
            while not self.attempt.may_release(step):
                contended = True
                if await self._stalls(_ORDER_PATIENCE) and not self._session_lock.locked():
                    self.attempt.pass_unasked()
            if contended:
                await _settle()
            return self.attempt.release(step)
        finally:
            self.attempt.abandon(step)
            self._released.notify()

    async def _catch_up(self, step: Step) -> None:
        """Hold a step back until the loop has been given the included steps that come before it."""
        agent, seconds = self.settings.agent.__name__, self.settings.catch_up_timeout
        while self.attempt.is_premature(step):
            if await self._stalls(seconds):
                self._diverge(f"{agent} did not ask for its saved steps again within {seconds:g} s")
                await self._refuse()

    async def _stalls(self, seconds: float) -> bool:
        """Wait for the next saved reply to be released, and say if none was."""
        before = self.attempt.released
        with self.services.work_timeouts.pausable(seconds):
            await self._released.until(lambda: self.attempt.released != before)
            return False
        await _settle()  # On a busy event loop the timer can overtake a task that is ready to ask.
        return self.attempt.released == before

    # Ending early

    def _interrupt(self, cause: Interruption) -> None:
        if not self.interruption:
            self.interruption, self.was_session_idle = cause, not self._session_lock.locked()
        self.tasks.cancel_scope.cancel()

    def _time_out(self, step: Step, label: str, scope: anyio.CancelScope | None) -> None:
        seconds = self.settings.step_timeout
        explain: Callable[[], Awaitable[bool]] | None = None
        if step.kind is StepKind.MODEL:
            kind = FailureKind.MODEL_TIMEOUT
            explain = partial(self.services.generations.outages.explains_timeout, seconds, self.job.rollout_id)
        elif not step.kind.in_session:
            kind = FailureKind.AGENT_TIMEOUT
        elif judge := self._driver.awaited_judge:
            kind, explain = FailureKind.JUDGE_FAILED, partial(judge.explains_timeout, seconds, self.job.rollout_id)
        else:
            kind, explain = self._environment.timeout_kind, self._environment.explains_timeout
        failure = step.failure(kind, f"{label} did not finish within the step timeout of {seconds:g} s.")
        if explain and not self.interruption:
            self._timeout = _Timeout(step, label, failure, explain)
        self._interrupt(failure)
        if scope:
            scope.cancel()

    def _interrupt_by(self, error: BaseException, step: Step, label: str) -> None:
        self._interrupt(_cause_in(error, step, label))

    def _diverge(self, reason: str) -> None:
        self._lose_state(Diverged(reason))

    def _lose_state(self, cause: Diverged | NotRestored) -> None:
        if not self.interruption:
            what = "could not use its saved state in this attempt" if self.journal.fork else "runs again from its seed"
            _log.warning("Rollout %s %s: %s.", self.job.rollout_id, what, cause.reason)
        self._interrupt(cause)

    @property
    def _is_over(self) -> bool:
        return self.tasks.cancel_scope.cancel_called

    async def _refuse(self) -> NoReturn:
        await lowlevel.checkpoint()  # Raises in the attempt's own tasks. Only a stray one gets further.
        raise StaleAttemptError(f"Attempt {self.attempt.id.attempt} of {self.attempt.id.rollout_id} has ended.")


def _cause_in(error: BaseException, step: Step, label: str) -> Interruption:
    cause = interruption_by(error, step)
    return cause or step.failure(step.kind.blame(timed_out=False), f"{label} raised {describe(error)}")


async def _settle() -> None:
    for _ in range(_HOPS_TO_SETTLE):
        await lowlevel.checkpoint()
