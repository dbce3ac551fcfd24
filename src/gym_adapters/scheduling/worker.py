"""What the owner knows of one worker, and what it does when that one is silent.

A worker whose event loop is held by a long step looks like one that is frozen. So it is first only passed by, which
costs nothing if it comes back, and is given up as late as others can afford.

| Silent for | Then |
|---|---|
| two checks | It gets no new rollouts. Deadlines, and rollouts that were stopped, do not wait for it |
| `stop_timeout` | A saved outcome no longer waits for it to close the session |
| `stop_timeout` of a pause | It is given up if it may have a call at the engine, which the new weights would continue |
| `step_timeout` | It is given up |

Checks are counted, and not seconds, since a trainer may block the owner's own loop.
"""

import logging
from contextlib import suppress
from typing import Any

import anyio
from attrs import fields

from gym_adapters.by_reference import ByReference
from gym_adapters.runtime.owner import IssuedPermit
from gym_adapters.runtime.services import TurnCounts
from gym_adapters.scheduling.run_shard import Report, RunShard
from gym_adapters.workers.link import Link, Pending
from gym_core import SetupError, WorkerLostError

_log = logging.getLogger(__name__)

CHECK_IN_SECONDS = 1.0
_CHECKS_UNTIL_SILENT = 2
_LEAST_CHECKS_TO_GIVE_UP = 10
_COUNTS = [each.name for each in fields(TurnCounts)]


class Worker(ByReference):
    """The worker itself calls `note` and `stop_run`."""

    def __init__(self, shards: RunShard, link: Link, stop_timeout: float) -> None:
        self.link, self.far = link, link.other
        self.rollouts: dict[IssuedPermit, anyio.CancelScope] = {}
        """With the scope in which each waits for this worker."""
        self._parked = self.unsaved_steps = 0
        self.busy = 0.0
        self.is_leaving = False
        self._shards, self._stop_timeout = shards, stop_timeout
        self._turns = (0,) * len(_COUNTS)
        self._releases = self._missed_checks = self._missed_in_the_pause = 0
        self._abandoned_calls = 0
        """Model calls of rollouts that were stopped without its knowing. They may be at the engine still."""
        self._owed_quiet: Pending | None = None

    @property
    def is_silent(self) -> bool:
        return self._missed_checks >= _CHECKS_UNTIL_SILENT

    @property
    def parked(self) -> int:
        """Its own count is void while that may include rollouts that were stopped without its knowing."""
        return 0 if self._abandoned_calls else self._parked

    def note(self, report: Report) -> None:
        services = self._shards.services
        for name, was, now in zip(_COUNTS, self._turns, report.turns, strict=True):
            setattr(services.turns, name, getattr(services.turns, name) + now - was)
        self._turns = report.turns
        services.waits.note(self, report.waiting_for)
        if report.releases == self._releases and report.parked != self._parked:
            self._parked = report.parked
            services.generations.on_parked()

    def stop_run(self, error: SetupError) -> None:
        self._shards.on_error(error)

    def release(self, stay_paused: bool) -> None:
        self._parked, self._releases, self._owed_quiet = 0, self._releases + 1, None
        self.far.release(stay_paused)

    def ask_for_quiet(self) -> Pending:
        """After `halt`. It hears of that before any further leave for a step, so only calls that have begun matter."""
        answer: Pending = self.far.until_quiet()
        may_use_engine = any(permit.calls_the_model for permit in self.rollouts)
        if (may_use_engine or self._abandoned_calls) and not self._holds_up_a_pause:
            self._owed_quiet, self._missed_in_the_pause = answer, 0
        return answer

    async def answer_to(self, call: Pending) -> Any:
        """None if it is lost, or is silent and can be passed by."""
        while not call.done.is_set():
            if self.is_silent and not self._holds_up_a_pause:
                return None
            with anyio.move_on_after(CHECK_IN_SECONDS / 10):
                await call.done.wait()
        with suppress(WorkerLostError):
            return await call.wait()
        return None

    async def watch(self) -> bool:
        """Returns true when it may leave in good order, and false when it is given up."""
        while self.rollouts or not self.is_leaving:
            if not await self._checks_in():
                return False
            await anyio.sleep(CHECK_IN_SECONDS)
        return True

    @property
    def _holds_up_a_pause(self) -> bool:
        return self._owed_quiet is not None and not self._owed_quiet.done.is_set()

    async def _checks_in(self) -> bool:
        answer = self.far.check_in()
        told_of = self._abandoned_calls  # It answers this check before it hears of any later stop.
        while True:
            reads = self.link.reads
            with anyio.move_on_after(CHECK_IN_SECONDS), suppress(WorkerLostError):
                self.busy, self.unsaved_steps = await answer.wait()
            if answer.done.is_set():
                self._missed_checks = self._missed_in_the_pause = 0
                if told_of:
                    self._abandoned_calls -= told_of
                    self._shards.services.generations.on_parked()
                return True
            if self.link.reads != reads:  # It is working through a backlog.
                self._missed_checks = self._missed_in_the_pause = 0
                continue
            self._missed_checks += 1
            self._missed_in_the_pause += 1
            if reason := self._reason_to_give_up():
                _log.warning("A worker %s. Another takes its place.", reason)
                return False
            if self.is_silent:
                self._pass_by()

    def _reason_to_give_up(self) -> str | None:
        if self._holds_up_a_pause and _outlasts(self._missed_in_the_pause, self._stop_timeout):
            return f"has held up a pause for {self._missed_in_the_pause * CHECK_IN_SECONDS:g} s without a word"
        if _outlasts(self._missed_checks, self._shards.services.settings.step_timeout):
            return f"has been silent for {self._missed_checks * CHECK_IN_SECONDS:g} s"
        return None

    def _pass_by(self) -> None:
        self._shards.services.waits.note(self, None)  # An outage that it last spoke of would hold every deadline.
        is_late_to_close = _outlasts(self._missed_checks, self._stop_timeout)
        for permit, waiting in self.rollouts.items():
            if permit.is_revoked or (permit.has_ended and is_late_to_close):
                self._abandoned_calls += permit.calls_the_model
                waiting.cancel()


def _outlasts(checks: int, seconds: float) -> bool:
    return checks >= _LEAST_CHECKS_TO_GIVE_UP and checks * CHECK_IN_SECONDS >= seconds
