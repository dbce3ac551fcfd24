"""Runs one rollout to its outcome, attempt by attempt."""

import logging
from collections.abc import Iterable

import anyio

from gym_adapters.runtime.agent import Agent
from gym_adapters.runtime.attempt import AttemptRun
from gym_adapters.runtime.episode import Episode
from gym_adapters.runtime.session import Session
from gym_adapters.runtime.settings import Settings
from gym_adapters.runtime.steps import Diverged, Interruption, Steps
from gym_adapters.storage.store import Commit, Store
from gym_adapters.tasks import background_tasks
from gym_adapters.threads import call
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_core import Failure, FailureKind, Outcome, Response, StaleAttemptError
from gym_core.checkpoint.declarations import CheckpointMode
from gym_core.rollout import groups
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.journal import Journal, owner_of
from gym_core.rollout.records import Change
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)

_RETRY_PAUSE_SECONDS = 0.1


class Runner:
    def __init__(
        self, settings: Settings, store: Store, rollout_id: str, agent: type[Agent], max_attempts: int
    ) -> None:
        self.outcome: Outcome | None = None
        """Set once it is durable, even if the runner is cancelled afterwards."""
        self.fenced = False
        self._scope = anyio.CancelScope(shield=True)  # Only `stop` ends it, so that a stop can wait for steps.
        self._settings = settings
        self._store = store
        self._rollout_id = rollout_id
        self._agent = agent
        self._max_attempts = max_attempts
        self._saves_state = agent.checkpoint_mode == CheckpointMode.EXPORTED
        self._ending: tuple[Outcome, Commit] | None = None

    def stop(self) -> None:
        self._scope.cancel()

    def fence(self) -> None:
        """Stop the rollout. From now on it writes nothing, whatever is still running."""
        self.fenced = True
        self.stop()

    async def run(self) -> None:
        try:
            with self._scope:
                await self._run_attempts()
        except StaleAttemptError:
            if self._may_write:
                raise
        finally:
            if self._ending:
                with anyio.CancelScope(shield=True):
                    await self._ending[1].wait()
                self.outcome = self._ending[0]

    async def _run_attempts(self) -> None:
        group = await self._store.read(groups.row_owner_of(self._rollout_id))
        journal = Journal(self._rollout_id, await self._store.read(owner_of(self._rollout_id)))
        self._write(())
        row, submission = groups.read_group(group)
        task = Task.from_row(row)
        seeds = Seeds(self._settings.seed, self._settings.run_id, self._rollout_id, submission, journal.head.resamples)
        while not self._ending:
            attempt, changes = journal.begin(use_state=self._saves_state)
            await self._write(changes).wait()
            match await self._run_attempt(journal, attempt, task, seeds):
                case Diverged():
                    journal.diverge(attempt)
                case Failure() as failure:
                    outcome, changes = journal.fail(attempt, failure, max_attempts=self._max_attempts)
                    commit = self._write(changes)
                    if outcome:
                        self._ending = outcome, commit
                    else:
                        await anyio.sleep(_RETRY_PAUSE_SECONDS * journal.failures)
                case Exception() as error:
                    raise error

    async def _run_attempt(self, journal: Journal, attempt: Attempt, task: Task, seeds: Seeds) -> Interruption | None:
        def finish(result: JsonObject) -> None:
            outcome, changes = journal.finish(attempt, result)
            self._ending = outcome, self._write(changes)

        session = self._settings.environment.session(attempt.id, task)
        try:
            if attempt.state is not None and not await self._restore(session, attempt.state):
                return Diverged()
            async with background_tasks() as tasks:
                steps = Steps(self._settings, journal, attempt, self._write, tasks)
                run = AttemptRun(self._settings, attempt.id, task, session, steps, seeds, saves_state=self._saves_state)
                if response := await self._play(run, steps):
                    await run.verify(response, finish)
            await anyio.lowlevel.checkpoint_if_cancelled()  # A stop or a cancel is no failure of the rollout.
            if isinstance(steps.interruption, Diverged):
                _log.warning(
                    "Rollout %s runs again from its seed: %s did not ask for its saved steps again within %g s.",
                    *(self._rollout_id, self._agent.__name__, self._settings.catch_up_timeout),
                )
            return None if self._ending else steps.interruption
        finally:
            await self._close(session)

    async def _play(self, run: AttemptRun, steps: Steps) -> Response | None:
        """The response to score, or None if the attempt was interrupted."""
        episode = Episode(run, await run.seed())
        name = f"{self._agent.__name__}.run"
        try:
            with steps.agent_turn() as idle, run.loop_scope:
                ending = await call(self._agent().run, episode)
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

    async def _restore(self, session: Session, state: bytes) -> bool:
        try:
            with anyio.fail_after(self._settings.step_timeout):
                await session.restore(state)
        except USER_ERRORS as error:
            _log.warning("Rollout %s runs again from its seed: restoring raised %s", self._rollout_id, describe(error))
            return False
        return True

    async def _close(self, session: Session) -> None:
        with self._settings.shutdown.cleanup(self._settings.step_timeout) as scope:
            try:
                if self._ending:
                    await self._ending[1].done.wait()  # Until the result is durable, a recovery may need the session.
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
        return self._store.write(changes)
