"""Runs one rollout to its outcome, attempt by attempt."""

import logging
from collections.abc import Iterable
from contextlib import AsyncExitStack
from functools import partial

import anyio
from attrs import evolve

from gym_adapters import signals
from gym_adapters.by_reference import ByReference
from gym_adapters.environments.local import LocalSession
from gym_adapters.environments.session import Session
from gym_adapters.runtime.attempt import AttemptRun
from gym_adapters.runtime.episode import Episode
from gym_adapters.runtime.job import Owner
from gym_adapters.runtime.settings import Settings
from gym_adapters.runtime.steps import Diverged, Interruption, Steps
from gym_adapters.storage.store import Commit
from gym_adapters.tasks import background_tasks
from gym_adapters.threads import call
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_core import Call, Failure, FailureKind, OutageError, Outcome, Response, StaleAttemptError, StorageError
from gym_core.checkpoint.declarations import CheckpointMode
from gym_core.records import Change
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.deaths import Deaths
from gym_core.rollout.excuses import Excused
from gym_core.rollout.job import Job
from gym_core.rollout.journal import Journal
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)

_RETRY_PAUSE_SECONDS = 0.1


class Runner(ByReference):
    def __init__(self, settings: Settings, owner: Owner) -> None:
        self.outcome: Outcome | None = None
        """Set once it is durable, even if the runner is cancelled afterwards."""
        self.fenced = False
        self._scope = anyio.CancelScope(shield=True)  # Only `stop` ends it, so that a stop can wait for steps.
        self._settings = settings
        self._owner = owner
        self._saves_state = settings.agent.checkpoint_mode == CheckpointMode.EXPORTED
        self._ending: tuple[Outcome, Commit] | None = None
        self._continues: str | None = None
        self._live: tuple[Journal, Attempt, Session, Steps] | None = None

    @property
    def has_ended(self) -> bool:
        """Its outcome is written, though its session may still be closing."""
        return self._ending is not None

    @property
    def unsaved_steps(self) -> int:
        return self._live[0].unsaved_steps if self._live else 0

    def stop(self) -> None:
        self._scope.cancel()

    def fence(self) -> None:
        """Stop the rollout. From now on it writes nothing, whatever is still running."""
        self.fenced = True
        self.stop()

    async def run(self, job: Job) -> Outcome | None:
        self._rollout_id, self._continues = job.rollout_id, job.continues
        try:
            with self._scope:
                await self._run_attempts(job)
        except StaleAttemptError:
            if self._may_write:
                raise
        finally:
            if self._ending:
                with anyio.CancelScope(shield=True):
                    await self._ending[1].wait()
                self.outcome = self._ending[0]
        return self.outcome

    async def snapshot(self, checkpoint_id: str) -> str | None:
        """Save a state that steps do not. Returns the checkpoint that a restored attempt `continues`, if any."""
        if self._live is None:
            return self._continues
        journal, attempt, session, steps = self._live
        if not self._saves_state or steps.interruption:
            return None
        taken = await session.snapshot(checkpoint_id, steps.session_step_type)
        if taken is None or steps.interruption or self._ending or self.fenced or not self._live:
            return None
        reference = checkpoint_id if taken.is_reference else None
        await self._write(journal.save_state(attempt, taken.state, reference=reference), despite_signal=True).wait()
        return reference

    async def _run_attempts(self, job: Job) -> None:
        journal, task = Journal(job.rollout_id, job.records, owner=job.journal_owner), Task.from_row(job.row)
        seeds = Seeds(self._settings.seed, job.run_id, job.rollout_id, job.submission, journal.head.resamples)
        changes = journal.reopen("resume")
        while not self._ending:
            attempt, begun = journal.begin(use_state=self._saves_state, continues=self._continues)
            await self._write(changes + begun).wait()
            interruption = await self._run_attempt(job, journal, attempt, task, seeds)
            changes, self._continues = [], None
            if job.grant:
                job = evolve(job, grant=evolve(job.grant, is_untouched=False))
            if isinstance(interruption, Excused) and interruption.lost_worker:
                if job.grant:  # Only the environment can seed again.
                    raise interruption.lost_worker
                journal.deaths.has_lost_a_worker = True
            match interruption:
                case Diverged():
                    journal.diverge(attempt)
                case Excused() if journal.excuse(attempt):
                    await anyio.sleep(_RETRY_PAUSE_SECONDS * (journal.excuses - 1))
                case Excused(failure) | (Failure() as failure):
                    outcome, failing = journal.fail(attempt, failure, max_attempts=self._settings.max_attempts)
                    commit = self._write(failing)
                    if outcome:
                        self._ending = outcome, commit
                    else:
                        await anyio.sleep(_RETRY_PAUSE_SECONDS * journal.failures)
                case Exception() as error:
                    raise error

    async def _run_attempt(
        self, job: Job, journal: Journal, attempt: Attempt, task: Task, seeds: Seeds
    ) -> Interruption | None:
        session, signals_at_start = self._settings.environment.session(job, task, seeds), signals.begin_counting()
        is_here = isinstance(session, LocalSession)
        try:
            if attempt.state is not None and not await self._restore(
                session,
                attempt.state,
                journal.deaths if is_here and journal.deaths.are_counted(in_this_process=True) else None,
            ):
                return Diverged()
            async with background_tasks() as tasks:
                steps = Steps(
                    self._settings, journal, attempt, self._write, tasks, self._owner, session_is_here=is_here
                )
                self._live, self._continues = (journal, attempt, session, steps), None
                run = AttemptRun(
                    self._settings,
                    job,
                    task,
                    session,
                    steps,
                    seeds,
                    saves_state=self._saves_state,
                    signals_at_start=signals_at_start,
                )
                if response := await self._play(run, steps):
                    await run.verify(response, partial(self._finish, journal, attempt))
            await anyio.lowlevel.checkpoint_if_cancelled()  # A stop or a cancel is no failure of the rollout.
            if isinstance(steps.interruption, Diverged):
                _log.warning(
                    "Rollout %s runs again from its seed: %s did not ask for its saved steps again within %g s.",
                    *(self._rollout_id, self._settings.agent.__name__, self._settings.catch_up_timeout),
                )
            return None if self._ending else steps.interruption
        finally:
            self._live = self._continues = None
            await self._close(session)

    def _finish(
        self,
        journal: Journal,
        attempt: Attempt,
        result: JsonObject,
        captured: tuple[list[Call], list[str]] | None = None,
    ) -> None:
        outcome, changes = journal.finish(attempt, result, captured)
        self._ending = outcome, self._write(changes)

    async def _play(self, run: AttemptRun, steps: Steps) -> Response | None:
        """The response to score, or None if the attempt was interrupted."""
        episode = Episode(run, await run.seed())
        name = f"{self._settings.agent.__name__}.run"
        try:
            with steps.agent_turn() as idle, run.loop_scope:
                ending = await call(self._settings.agent().run, episode)
                if ending is None:
                    raise TypeError("it returned None; return the conversation or the final answer")
                return run.transcript.response(ending)
        except USER_ERRORS as error:
            steps.interrupt(Failure(FailureKind.AGENT_ERROR, f"{name} raised {describe(error)}", step=name))
            return None
        if idle.cancelled_caught:
            message = f"{name} took no step for {self._settings.step_timeout:g} s."
            steps.interrupt(Failure(FailureKind.AGENT_TIMEOUT, message, step=name))
            return None
        assert run.over_limit is not None
        return run.transcript.response(run.over_limit, "max_steps")

    async def _restore(self, session: Session, state: bytes, deaths: Deaths | None) -> bool:
        settings = self._settings
        try:
            async with AsyncExitStack() as stack:
                if deaths:
                    blame = FailureKind.ENVIRONMENT_ERROR
                    await stack.enter_async_context(
                        settings.suspects.running(deaths, self._write, "restore", "It", blame)
                    )
                with settings.work_timeouts.pausable(settings.step_timeout) as deadline:
                    await session.restore(state)
            if deadline.cancelled_caught:
                raise TimeoutError
        except (OutageError, StaleAttemptError, StorageError):
            raise  # They say nothing against the state.
        except USER_ERRORS as error:
            _log.warning("Rollout %s runs again from its seed: restoring raised %s", self._rollout_id, describe(error))
            return False
        return True

    async def _close(self, session: Session) -> None:
        with self._settings.shutdown.cleanup(self._settings.step_timeout) as scope:
            try:
                if self._ending:
                    await self._ending[1].done.wait()  # Until the result is durable, a recovery may need the session.
                if not (self.fenced or self._scope.cancel_called):
                    await self._owner.wait_until_open()  # A checkpoint may be saving the session.
                await session.close()
            except USER_ERRORS as error:
                _log.warning("Closing the session of rollout %s raised %s", self._rollout_id, describe(error))
        if scope.cancelled_caught:
            _log.warning("Closing the session of rollout %s did not finish in time.", self._rollout_id)

    @property
    def _may_write(self) -> bool:
        return not (self.fenced or self._settings.shutdown.interrupted)

    def _write(self, changes: Iterable[Change], *, despite_signal: bool = False) -> Commit:
        """A signal cannot falsify a model's tokens, as it can what an environment returns."""
        if self.fenced if despite_signal else not self._may_write:
            raise StaleAttemptError(f"Rollout {self._rollout_id} was stopped.")
        return self._owner.write(changes)
