"""Finds the step that kills the process on every resume, by the rule in `gym_core.rollout.deaths`."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from typing import Any, Protocol

from gym_adapters.tasks import Signal
from gym_core import FailureKind, StaleAttemptError, StorageError
from gym_core.records import Change
from gym_core.rollout.deaths import MOST_DEATHS, Deaths
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.stopping import WriteKind

_tickets = itertools.count()


class Gathering(Protocol):
    """All the suspected steps that can kill one process."""

    def begin_suspected(self, ticket: int, is_alone: bool, /) -> Awaitable[None]: ...

    def end_suspected(self, ticket: int, /) -> None: ...


class Suspects:
    """Lets a step run while no other suspect does. A shard has one for its own process, and an owner for servers."""

    def __init__(self) -> None:
        self._waiting: set[Hashable] = set()
        self._running: set[Hashable] = set()
        self._is_one_alone = False
        self._ended = Signal()

    def begin_suspected(self, ticket: Hashable, is_alone: bool) -> Awaitable[None]:
        self._waiting.add(ticket)  # At once, since over a link `end_suspected` can overtake the rest.
        return self._admit(ticket, is_alone)

    def end_suspected(self, ticket: Hashable) -> None:
        self._waiting.discard(ticket)
        if ticket in self._running:
            self._running.remove(ticket)
            self._is_one_alone = False
        self._ended.notify()

    async def _admit(self, ticket: Hashable, is_alone: bool) -> None:
        def must_wait() -> bool:
            return ticket in self._waiting and (self._is_one_alone or (is_alone and bool(self._running)))

        await self._ended.until(lambda: not must_wait())
        if ticket in self._waiting:
            self._waiting.remove(ticket)
            self._running.add(ticket)
            self._is_one_alone = is_alone


@asynccontextmanager
async def suspected(
    among: Gathering,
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
    ticket = next(_tickets)
    try:
        await among.begin_suspected(ticket, deaths.must_run_alone(step))
        try:
            await write(deaths.begin(step), WriteKind.PROGRESS).wait()
            yield
        finally:
            if not has_died():
                with suppress(StaleAttemptError, StorageError):
                    write(deaths.survived(step), WriteKind.SIGNAL_PROOF)
    finally:
        among.end_suspected(ticket)
