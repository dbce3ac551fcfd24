"""The shard of a `Rollouts`, with all that its owner asks of it. `worker_shards.py` asks the same of several."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, cast
from weakref import WeakSet

from attrs import astuple

from gym_adapters.environments.in_workers import Executor
from gym_adapters.environments.parts import Target, moved_to_workers
from gym_adapters.runtime.runner import Runner
from gym_adapters.runtime.services import Settings
from gym_adapters.runtime.shard import Shard
from gym_core import InputError, SetupError
from gym_core.seeing.pace import Rate


class RunShard(Shard):
    """With an `executor`, the sessions of its environments run in that one's processes."""

    def __init__(self, settings: Settings, environments: Mapping[str, Target], executor: Executor | None) -> None:
        sessions = None
        if executor is not None:
            environments, sessions = moved_to_workers(environments, executor)
        super().__init__(settings, environments, sessions)
        self._runners: WeakSet[Runner] = WeakSet()

    async def make(self, *args: Any) -> Any:
        runner = await super().make(*args)
        self._runners.add(runner)
        return runner

    @property
    def parked(self) -> int:
        """How many rollouts wait for the pause to end."""
        return len(self.services.generations.parked)

    @property
    def unsaved_steps(self) -> int:
        return sum(runner.unsaved_steps for runner in self._runners)

    @property
    def workers_busy(self) -> list[float]:
        return []

    def resize(self, size: int) -> None:
        raise InputError("This run has no workers. Open it with workers=.")

    def hold_for_pause(self, is_held: bool) -> None:
        for timeouts in (self.services.timeouts, self.services.work_timeouts):
            timeouts.hold(is_held, "pause")

    def halt(self) -> None:
        self.services.generations.halt()

    async def until_quiet(self) -> None:
        """After `halt`: until the engine is unused, and all that it has sampled is on its way to the journal."""
        await self.services.generations.until_quiet()

    def release(self, stay_paused: bool) -> None:
        self.services.generations.release(stay_paused=stay_paused)

    def set_version(self, version: int | None) -> None:
        self.services.generations.version = version

    def forget_parts(self, owners: list[str] | None) -> None:
        self.services.kept_parts.forget(owners)

    def note_model_has_answered(self) -> None:
        self.services.generations.outages.note_has_answered()

    async def explains_delay(self) -> bool:
        """Whether a model or a judge turns out to hang."""
        engines = [self.services.generations.outages, *self.services.judges.values()]
        return any([await each.explains_delay() for each in engines])


class Report(NamedTuple):
    turns: tuple[int, ...]
    """The worker's `TurnCounts`."""
    waiting_for: str | None
    parked: int
    releases: int
    """How many the worker has carried out. A count of parked rollouts from before the last one is void."""


class Listener(Protocol):
    """A proxy in the worker. Nobody waits for its replies."""

    def note(self, report: Report, /) -> None: ...

    def stop_run(self, error: SetupError, /) -> None: ...


class Labelled(Protocol):
    """An engine that says which weights it has."""

    weight_version: object


class WorkerShard(RunShard):
    """One in a worker. It tells its owner at once of what that may be waiting for."""

    def report_to(self, listener: Listener) -> None:
        self._listener, self._releases, self._cpu = listener, 0, Rate()
        self.on_error = listener.stop_run
        self.services.generations.on_parked = self.report
        self.services.waits.on_change = lambda cause: self.report()

    def report(self) -> None:
        services = self.services
        self._listener.note(Report(astuple(services.turns), services.waits.cause, self.parked, self._releases))

    def release(self, stay_paused: bool) -> None:
        self._releases += 1
        super().release(stay_paused)

    def label_tokens(self, weight_version: object) -> None:
        cast(Labelled, self.services.settings.engine).weight_version = weight_version

    def check_in(self) -> tuple[float, int]:
        """How busy it is, and its unsaved steps."""
        self.report()
        return self._cpu.after(time.monotonic(), time.thread_time()), self.unsaved_steps
