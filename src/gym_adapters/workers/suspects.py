"""Finds the step that kills the process on every resume, by the rule in `gym_core.rollout.deaths`."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from gym_adapters.tasks import Signal
from gym_core import FailureKind, StaleAttemptError, StorageError
from gym_core.records import Change
from gym_core.rollout.deaths import MOST_DEATHS, Deaths
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.stopping import WriteKind


class Suspects:
    """The running steps of resumed rollouts."""

    def __init__(self) -> None:
        self._running = 0
        self._is_one_alone = False
        self._ended = Signal()

    @asynccontextmanager
    async def running(
        self,
        deaths: Deaths,
        write: Callable[[list[Change], WriteKind], Any],
        step: str,
        label: str,
        blame: FailureKind,
        has_died: Callable[[], bool] = lambda: False,
    ) -> AsyncIterator[None]:
        """`has_died` says afterwards whether the step's worker did."""
        if deaths.is_fatal(step):
            write(deaths.survived(step), WriteKind.SIGNAL_PROOF)  # So that --retry-failed gives it new tries.
            raise StepFailed(
                blame,
                f"{label} was running each of the last {MOST_DEATHS} times that the process died, so it is taken for "
                "the cause. Look into it with --isolate, and run it again with --retry-failed resume.",
                terminal=True,
            )
        is_alone = deaths.must_run_alone(step)
        await self._ended.until(lambda: not (self._is_one_alone or (is_alone and self._running)))
        self._running, self._is_one_alone = self._running + 1, is_alone
        try:
            await write(deaths.begin(step), WriteKind.PROGRESS).wait()
            yield
        finally:
            self._running, self._is_one_alone = self._running - 1, False
            self._ended.notify()
            if not has_died():
                with suppress(StaleAttemptError, StorageError):
                    write(deaths.survived(step), WriteKind.SIGNAL_PROOF)
