"""Runs one rollout to its outcome, attempt by attempt.

A program is an async function that takes `Steps` and finishes with a result. It has no recovery code. The runner
runs it from the top for each attempt, and `gym_core.rollout.recovery` decides what follows one that ends early.
"""

import logging
import math
from collections.abc import Awaitable, Callable

import anyio

from gym_adapters.by_reference import ByReference
from gym_adapters.runtime.owner import Permit
from gym_adapters.runtime.services import Services
from gym_adapters.runtime.steps import SavedOutcome, Steps
from gym_adapters.tasks import background_tasks
from gym_adapters.timeouts import time_to_close
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_core import Outcome
from gym_core.rollout.excuses import Excused, NoRoom
from gym_core.rollout.job import Job
from gym_core.rollout.journal import Journal
from gym_core.rollout.recovery import Interruption, believed, decide
from gym_core.rollout.stopping import WriteKind

_log = logging.getLogger(__name__)

Program = Callable[[Steps], Awaitable[None]]


class Runner(ByReference):
    def __init__(self, services: Services, permit: Permit, job: Job, program: Program) -> None:
        self._services = services
        self._settings = services.settings
        self._permit = permit
        self._job = job
        self._program = program
        self._journal = Journal(job.rollout_id, job.records, owner=job.journal_owner, history=job.history)
        self._continues = job.continues
        self._steps: Steps | None = None
        self._is_retry = False
        self._ending: SavedOutcome | None = None
        self._scope = anyio.CancelScope()
        self._closing: anyio.CancelScope | None = None
        self._behind_a_checkpoint: anyio.CancelScope | None = None
        self._close_by = math.inf

    @property
    def unsaved_steps(self) -> int:
        return self._journal.unsaved_steps if self._steps else 0

    async def run(self) -> Outcome | None:
        """Returns once the outcome is durable. There is none if it was stopped first."""
        with self._scope:
            await self._run_attempts()
        if self._ending is None:
            return None
        await self._ending.commit.wait()
        return self._ending.outcome

    def stop(self, close_within: float) -> None:
        self._scope.cancel()
        if self._behind_a_checkpoint:
            self._behind_a_checkpoint.cancel()
        self._close_by = min(self._close_by, anyio.current_time() + close_within)
        if self._closing:
            self._closing.deadline = min(self._closing.deadline, self._close_by)

    async def snapshot(self, checkpoint_id: str) -> str | None:
        """Save a state that steps do not. Returns the checkpoint that a restored attempt continues, if any."""
        steps = self._steps
        if steps is None or steps.session is None:
            return self._continues
        if not self._settings.saves_state or steps.interruption:
            return None
        saved = await steps.session.save(checkpoint_id, steps.session_step_type)
        if saved is None or steps.interruption or steps.ending or self._steps is not steps:
            return None
        reference = checkpoint_id if saved.is_reference else None
        changes = self._journal.save_state(steps.attempt, saved.state, reference=reference)
        await self._permit.write(changes, WriteKind.SIGNAL_PROOF).wait()
        return reference

    async def _run_attempts(self) -> None:
        journal, settings = self._journal, self._settings
        changes = journal.reopen("resume")
        line = self._services.lines[self._job.environment]
        cause: Interruption | None = None
        while not self._ending:
            await line.wait(cause if isinstance(cause, NoRoom) else None)
            attempt, begun = journal.begin(use_state=settings.saves_state, continues=self._continues)
            await self._permit.write(changes + begun, WriteKind.PROGRESS).wait()
            changes = []
            steps = Steps(self._services, self._permit, self._job, journal, attempt, is_retry=self._is_retry)
            cause = await self._run_attempt(steps)
            if self._ending:
                return
            assert cause, "a program ends with a result or with an interruption"
            if places := journal.places_of_put_away():
                with anyio.CancelScope(shield=True):  # A stop must not drop a failure that has already happened.
                    journal.recall(await self._permit.read(places))
            cause = believed(cause, line.room)
            decision = decide(
                journal,
                attempt,
                cause,
                max_attempts=settings.max_attempts,
                can_seed=not self._job.grant,
                describe=steps.unfinished,
            )
            del steps  # The next attempt may wait for long, and this one holds its session.
            if decision.outcome:
                self._ending = SavedOutcome(decision.outcome, self._permit.write(decision.changes, WriteKind.OUTCOME))
            else:
                self._permit.write(decision.changes, WriteKind.PROGRESS)
                await anyio.sleep(decision.pause)

    async def _run_attempt(self, steps: Steps) -> Interruption | None:
        self._steps = steps
        continues = None
        try:
            async with background_tasks() as steps.tasks:
                await self._program(steps)
            await anyio.lowlevel.checkpoint_if_cancelled()  # A stop is no failure of the rollout.
            await steps.look_for_an_excuse()
            continues = await self._keep_granted_session(steps)
            if isinstance(steps.interruption, NoRoom) and not steps.has_a_place:
                continues = self._continues  # Its session is still untouched.
            return steps.interruption
        finally:
            self._steps, self._continues = None, continues
            self._ending = steps.ending
            self._is_retry = True
            await self._clean_up(steps)
            if steps.has_a_place:
                self._services.lines[self._job.environment].note_left()

    async def _keep_granted_session(self, steps: Steps) -> str | None:
        """It cannot be seeded again. If an outage has left it untouched, the next attempt goes on with it.

        The session is saved as a checkpoint would save it. This returns the name that stands for that checkpoint's.
        """
        is_excused = isinstance(steps.interruption, Excused) and steps.was_session_idle
        if not (self._job.grant and is_excused and steps.session and self._settings.saves_state):
            return None
        reference = f"attempt-{steps.attempt.id.attempt}"
        if (saved := await steps.session.save(reference, None)) is None:
            return None
        changes = self._journal.save_state(steps.attempt, saved.state, reference=reference)
        self._permit.write(changes, WriteKind.SIGNAL_PROOF)
        return reference

    async def _clean_up(self, steps: Steps) -> None:
        if not steps.cleanups:
            return
        rollout_id = self._job.rollout_id
        with anyio.CancelScope(shield=True, deadline=self._close_by) as self._closing:
            try:
                await self._wait_for_leave_to_close()
                with time_to_close(self._settings.step_timeout):
                    while steps.cleanups:
                        await steps.cleanups.pop()()
                    return
            except USER_ERRORS as error:
                _log.warning("Closing the session of rollout %s raised %s", rollout_id, describe(error))
                return
        _log.warning("Closing the session of rollout %s did not finish in time.", rollout_id)

    async def _wait_for_leave_to_close(self) -> None:
        """The step timeout does not count here, since a trainer may hold up the owner for long."""
        if self._ending:
            await self._ending.commit.done.wait()  # Until it is durable, a recovery may need the session.
        if not self._scope.cancel_called:
            with anyio.CancelScope() as self._behind_a_checkpoint:
                await self._permit.wait_until_open()  # It may be saving the session. Its lease limits this.
