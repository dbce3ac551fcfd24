"""`Rollouts` for plain code. It has an event loop on a thread of its own, so it also works inside a running one."""

import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from gym_adapters import signals
from gym_adapters.scheduling.monitor import Progress
from gym_adapters.scheduling.rollouts import Rollouts
from gym_core import Checkpoint, Group, GymError, InputError, Outcome
from gym_core.seeing.pace import Pace

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _blocking(
    method: Callable[Concatenate[Rollouts, _P], Awaitable[_T]],
) -> "Callable[Concatenate[BlockingRollouts, _P], _T]":
    @wraps(method)
    def call(self: "BlockingRollouts", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        result: _T = self._call(partial(method, self._rollouts, *args, **kwargs))
        return result

    return call


class BlockingSaving(NamedTuple):
    wait: Callable[[], Checkpoint]


class BlockingRollouts:
    """The methods of `Rollouts`, without `await`. Rollouts go on between calls."""

    def __init__(self, rollouts: Rollouts, portal: BlockingPortal, closed: threading.Event) -> None:
        self._rollouts = rollouts
        self._portal = portal
        self._closed = closed
        self._opener = threading.current_thread()

    submit = _blocking(Rollouts.submit)
    fork = _blocking(Rollouts.fork)
    take = _blocking(Rollouts.take)
    acknowledge = _blocking(Rollouts.acknowledge)
    cancel = _blocking(Rollouts.cancel)
    pause = _blocking(Rollouts.pause)
    set_version = _blocking(Rollouts.set_version)
    resume = _blocking(Rollouts.resume)
    advance = _blocking(Rollouts.advance)
    checkpoint = _blocking(Rollouts.checkpoint)
    restore = _blocking(Rollouts.restore)
    release = _blocking(Rollouts.release)

    def run(self, row: Mapping[str, Any], **options: Any) -> Group:
        self._check_can_end(1)
        group: Group = self._call(partial(self._rollouts.run, row, **options))
        return group

    def wait_for(self, group_id: str) -> Group:
        self._check_can_end(self.progress.waiting + self.progress.running)
        group: Group = self._call(partial(self._rollouts.wait_for, group_id))
        return group

    def start_checkpoint(self, directory: str | os.PathLike[str], **options: Any) -> "BlockingSaving":
        saving = self._call(partial(self._rollouts.start_checkpoint, directory, **options))
        return BlockingSaving(partial(self._call, saving.wait))

    def wait_for_room(self) -> None:
        self._check_can_end(self.progress.waiting)
        self._call(self._rollouts.wait_for_room)

    def wait_until_idle(self) -> None:
        self._check_can_end(self.progress.waiting + self.progress.running)
        self._call(self._rollouts.wait_until_idle)

    def outcomes(self) -> list[Outcome]:
        async def collect() -> list[Outcome]:
            return [outcome async for outcome in self._rollouts.outcomes()]

        return list(self._call(collect))

    def submitted(self) -> dict[str, int]:
        return dict(self._call(self._rollouts.submitted))

    def set_workers(self, count: int) -> None:
        self._call(partial(self._rollouts.set_workers, count))

    @property
    def pace(self) -> Pace:
        return self._rollouts.pace

    @property
    def progress(self) -> Progress:
        return self._rollouts.progress

    @property
    def position(self) -> int:
        return self._rollouts.position

    @property
    def version(self) -> int | None:
        return self._rollouts.version

    def interrupt(self) -> None:
        self._rollouts.interrupt()

    @property
    def mismatches(self) -> list[str]:
        return self._rollouts.mismatches

    @property
    def run_id(self) -> str:
        return self._rollouts.run_id

    def _check_can_end(self, awaited: int) -> None:
        if awaited and self._rollouts.is_paused and threading.current_thread() is self._opener:
            raise InputError("The rollouts are paused, so this wait would never end. Call resume, or advance.")

    def _call(self, function: Callable[[], Any]) -> Any:
        if self._closed.is_set():
            raise GymError("Rollouts is closed. Open a new one on the same journal to continue.")
        future = self._portal.start_task_soon(function)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, a `take` must not go on and swallow its groups.


@contextmanager
def blocking(rollouts: Rollouts) -> Iterator[BlockingRollouts]:
    with (
        signals.watching_for_another_thread(),
        start_blocking_portal(name="gym-core rollouts") as portal,
        portal.wrap_async_context_manager(rollouts),
    ):
        closed = threading.Event()
        try:
            yield BlockingRollouts(rollouts, portal, closed)
        finally:
            closed.set()
