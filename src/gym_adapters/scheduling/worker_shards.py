"""Whole rollouts on workers: each has a shard of its own, and the journal stays with its owner.

A worker writes only through the permits of its rollouts, and needs leave for each step. So once its link is broken,
nothing that it still does can count, and the scheduler runs its rollouts elsewhere from their journals.

The owner opens the same parts as the workers, and runs nothing on them. They serve to check rows and settings, and
hold the pause, the version and the counts for the whole run, from which a worker that joins is brought up to date.
"""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio

from gym_adapters.environments.in_workers import Executor
from gym_adapters.environments.parts import Target
from gym_adapters.limits import check_positive
from gym_adapters.runtime.owner import IssuedPermit
from gym_adapters.runtime.services import Settings
from gym_adapters.scheduling.run_shard import RunShard, WorkerShard
from gym_adapters.scheduling.worker import Worker
from gym_adapters.tasks import Signal
from gym_adapters.workers.link import Link
from gym_adapters.workers.packing import portable
from gym_adapters.workers.pool import Pool
from gym_core import InputError, Outcome, SetupError, WorkerLostError
from gym_core.rollout import binding
from gym_core.rollout.job import Job
from gym_core.rollout.outcome import split_rollout_id
from gym_core.strict_json import JsonObject

_REPLY_SECONDS = 0.3
_MOST_PLACINGS = 20
_UNEVENNESS = 1.25  # What is accepted to keep a group on one worker, whose calls share the engine's prefix cache.


class WorkerShards(RunShard):
    """`workers` is a number of processes on this machine, or a `RayExecutor`."""

    def __init__(
        self,
        settings: Settings,
        environments: Mapping[str, Target],
        executor: Executor | None,
        workers: int | Executor,
        stop_timeout: float,
    ) -> None:
        for engine in (settings.engine, *settings.judges.values()):
            if getattr(engine, "holds_its_model", False):
                raise InputError(
                    "Workers cannot share a model that runs in this process. Serve it behind a URL, or leave them out."
                )
        super().__init__(settings, environments, executor)
        if isinstance(self._workers, Pool):
            raise InputError("Give the RayExecutor as workers= or as executor=, not both.")
        self._pool = _pool_of(workers, partial(WorkerShard, settings, environments, executor))
        self._pool.check, self._pool.attend = self._check_same_settings, self._attend
        self._stop_timeout = stop_timeout
        self._joined: list[Worker] = []
        self._changed = Signal()
        self._settings: JsonObject = {}
        self._label = self._engines_label
        self._is_held = self._is_checkpointing = self._model_has_answered = False
        self._last_placed: tuple[str, Worker] | None = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[JsonObject]:
        async with super().opened() as about:
            self._settings = about["settings"]
            async with self._pool.opened():
                yield about

    async def make(self, *args: Any) -> Any:
        permit, job, _ = args
        permit.before_write = self._follow_label
        return _FarRunner(self, permit, job)

    def resize(self, size: int) -> None:
        """Those that are to leave take no more rollouts, and end with the last that they have."""
        check_positive(workers=size)
        self._pool.resize(size)
        self._choose_who_leaves()

    async def worker_for(self, job: Job) -> Worker:
        if not self._open_workers():
            await self._wait_for_a_worker()
        self._follow_label()
        group_id = split_rollout_id(job.rollout_id)[0]
        workers = [each for each in self._open_workers() if not each.is_silent] or self._open_workers()
        chosen = min(workers, key=lambda each: len(each.rollouts))
        if self._last_placed:
            last_group, last = self._last_placed
            is_even_enough = len(last.rollouts) <= _UNEVENNESS * len(chosen.rollouts)
            if last_group == group_id and last in workers and is_even_enough:
                chosen = last
        self._last_placed = group_id, chosen
        return chosen

    # What the owner asks of its shard

    @property
    def parked(self) -> int:
        return sum(each.parked for each in self._joined)

    @property
    def unsaved_steps(self) -> int:
        return sum(each.unsaved_steps for each in self._joined)

    @property
    def workers_busy(self) -> list[float]:
        return [each.busy for each in self._joined]

    def hold_timeouts(self, held: bool) -> None:
        super().hold_timeouts(held)
        self._is_checkpointing = held
        self._tell_all("hold_timeouts", held)

    def hold_for_pause(self, is_held: bool) -> None:
        super().hold_for_pause(is_held)
        self._is_held = is_held
        self._tell_all("hold_for_pause", is_held)

    def halt(self) -> None:
        super().halt()
        self._tell_all("halt")

    async def until_quiet(self) -> None:
        for worker, call in [(each, each.ask_for_quiet()) for each in self._joined]:
            await worker.answer_to(call)

    def release(self, stay_paused: bool) -> None:
        self._follow_label()
        super().release(stay_paused)
        for worker in self._joined:
            worker.release(stay_paused)

    def set_version(self, version: int | None) -> None:
        super().set_version(version)
        self._tell_all("set_version", version)

    def forget_parts(self, owners: list[str] | None) -> None:
        self._tell_all("forget_parts", owners)

    def note_model_has_answered(self) -> None:
        self._model_has_answered = True
        self._tell_all("note_model_has_answered")

    async def explains_delay(self) -> bool:
        calls = [(each, each.far.explains_delay()) for each in self._joined if not each.is_silent]
        return any([await worker.answer_to(call) for worker, call in calls])

    def _tell_all(self, method: str, *args: Any) -> None:
        for worker in self._joined:
            getattr(worker.far, method)(*args)

    def _follow_label(self) -> None:
        """Tokens that a worker sampled before it heard of a change would have the wrong label, so none is saved."""
        if self._label == self._engines_label:
            return
        if any(each.rollouts for each in self._joined) and not self.services.generations.is_paused:
            raise SetupError("Workers have copies of the engine, so set its weight_version between pause and resume.")
        self._label = self._engines_label
        self._tell_all("label_tokens", self._label)

    @property
    def _engines_label(self) -> Any:
        return getattr(self.services.settings.engine, "weight_version", None)

    # A worker's life

    async def _attend(self, link: Link) -> bool:
        worker = Worker(self, link, self._stop_timeout)
        self._bring_up_to_date(worker)
        self._joined.append(worker)
        self._choose_who_leaves()
        try:
            return await worker.watch()
        finally:
            self._joined.remove(worker)
            self.services.waits.note(worker, None)
            self._choose_who_leaves()

    def _check_same_settings(self, about: JsonObject) -> None:
        """Only a trainer that gives versions changes what is behind the model's name on purpose."""
        free = () if self.services.generations.version is None else (binding.MODEL_ROOT,)
        for name in sorted((about["settings"].keys() | self._settings.keys()).difference(free)):
            ours, theirs = self._settings.get(name), about["settings"].get(name)
            if ours != theirs:
                raise SetupError(
                    f"A worker has {theirs!r:.80} as its {name}, and this run has {ours!r:.80}. Give all the same."
                )

    def _bring_up_to_date(self, worker: Worker) -> None:
        far, generations = worker.far, self.services.generations
        far.report_to(worker)
        far.set_version(generations.version)
        far.hold_timeouts(self._is_checkpointing)
        far.hold_for_pause(self._is_held)
        if self._label is not None:
            far.label_tokens(self._label)
        if generations.is_paused:
            far.halt()
        if self._model_has_answered or self.services.turns.new_turns:
            far.note_model_has_answered()

    def _choose_who_leaves(self) -> None:
        by_need = sorted(self._joined, key=lambda each: (each.is_leaving, -len(each.rollouts)))
        for place, worker in enumerate(by_need):
            worker.is_leaving = place >= self._pool.size
        self._changed.notify()

    def _open_workers(self) -> list[Worker]:
        return [each for each in self._joined if not (each.is_leaving or each.link.is_broken)]

    async def _wait_for_a_worker(self) -> None:
        waits, cause = self.services.waits, "a worker to start"
        with waits.waiting() as note, anyio.move_on_after(waits.timeout):
            note(cause)
            await self._changed.until(self._open_workers)
        if not self._open_workers():
            raise waits.outlasted(cause)


class _FarRunner:
    """Stands for a `Runner` in a worker, from before one is chosen."""

    def __init__(self, shards: WorkerShards, permit: IssuedPermit, job: Job) -> None:
        self._shards, self._permit = shards, permit
        self._job: Job | None = job
        self._continues = job.continues
        self._far: Any = None
        self._scope = anyio.CancelScope()

    async def run(self) -> Outcome | None:
        with self._scope:
            # A lost node's workers are noticed one by one. One that never got the job says nothing against it.
            for tries_left in reversed(range(_MOST_PLACINGS)):
                try:
                    return await self._run_on_a_worker()
                except WorkerLostError:
                    if self._far or not tries_left:
                        raise
        return None

    async def _run_on_a_worker(self) -> Outcome | None:
        assert self._job
        worker = await self._shards.worker_for(self._job)
        waiting = worker.rollouts[self._permit] = anyio.CancelScope()
        try:
            with waiting:
                self._far = await worker.far.make(self._permit, self._job, None)
                self._job = None
                outcome: Outcome | None = await self._far.run()
                with suppress(WorkerLostError):
                    await worker.far.report()  # So the counts are whole by the time that the outcome is seen.
                return outcome
        finally:
            del worker.rollouts[self._permit]
        raise WorkerLostError("Its worker is silent, and the journal has all that counts.")

    def stop(self, close_within: float) -> None:
        if self._far is None:
            self._scope.cancel()
            return
        self._far.stop(close_within)
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + max(close_within, 0) + _REPLY_SECONDS)

    async def snapshot(self, checkpoint_id: str) -> str | None:
        return self._continues if self._far is None else await self._far.snapshot(checkpoint_id)


def _pool_of(workers: int | Executor, build: "partial[WorkerShard]") -> Pool:
    if type(workers) is int:
        check_positive(workers=workers)
        return Pool(portable(build), workers)
    pool = workers.backend(build) if hasattr(workers, "backend") else None
    if not isinstance(pool, Pool):
        raise InputError(f"workers is {workers!r:.60}. Give a whole number of processes, or a RayExecutor.")
    return pool
