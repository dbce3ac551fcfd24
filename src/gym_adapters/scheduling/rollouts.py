"""The entry point for trainers: submit groups of rollouts, take them when they end, acknowledge them."""

import inspect
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, get_args

from gym_adapters.control.saving import Saving
from gym_adapters.engines.base import Engine, NoEngine, checked_engine
from gym_adapters.environments.episode_server import EpisodeServer
from gym_adapters.environments.in_workers import Executor
from gym_adapters.environments.parts import Given, environments_in
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.environments.resources import Resources
from gym_adapters.limits import check_positive
from gym_adapters.runtime.agent import Agent, StockAgent, checked_agent
from gym_adapters.runtime.services import CATCH_UP_SECONDS, Settings
from gym_adapters.scheduling import pausing, submitting
from gym_adapters.scheduling.loading import load_group, wait_for_group
from gym_adapters.scheduling.monitor import Progress
from gym_adapters.scheduling.run import Run, RunOptions
from gym_adapters.scheduling.run_shard import RunShard
from gym_adapters.scheduling.worker_shards import WorkerShards
from gym_core import Checkpoint, Group, GymError, InputError, Outcome, RestoreResult
from gym_core.backoff import OUTAGE_TIMEOUT
from gym_core.checkpoint.pauses import NEEDS_OUR_MODEL_SERVER
from gym_core.checkpoint.settings import Switches
from gym_core.rollout import journal
from gym_core.rollout.journal import RetryFailed
from gym_core.rollout.task import checked_settings
from gym_core.rollout.weights import OnStale, Weights
from gym_core.seeing.pace import Pace

if TYPE_CHECKING:
    from gym_adapters.scheduling.blocking import BlockingRollouts


class Rollouts:
    """Runs rollouts in this process and saves every step. Use it with `async with`, or `with` in plain code.

    Opened on an existing journal, it continues what was unfinished and offers again what was not acknowledged.
    Nothing runs before the first `submit`, `take` or wait. docs/rollouts.md describes the arguments.
    """

    _is_for_a_trainer = True
    """Only a trainer takes groups, and pauses."""
    _max_tokens: int | None = None

    def __init__(
        self,
        environment: Given | Mapping[str, type[Resources] | ResourcesServer],
        engine: Engine | None = None,
        *,
        journal: str | os.PathLike[str] | None,
        agent: type[Agent] = StockAgent,
        judges: Mapping[str, Engine] | None = None,
        sampling: Mapping[str, Any] | None = None,
        capture_tokens: bool = False,
        seed: int = 0,
        concurrency: int = 64,
        max_steps: int | None = None,
        step_timeout: float = 600.0,
        stop_timeout: float = 15.0,
        catch_up_timeout: float = CATCH_UP_SECONDS,
        outage_timeout: float = OUTAGE_TIMEOUT,
        max_attempts: int = 3,
        retry_failed: RetryFailed | None = None,
        bind: Mapping[str, Any] | None = None,
        allow_changes: bool = False,
        allow_mismatch: bool = False,
        overwrite: bool = False,
        on_outcome: Callable[[Outcome], None] | None = None,
        participants: Sequence[str] = (),
        settings: Switches | None = None,
        control_token: str | None = None,
        version: int | None = None,
        max_staleness: int | None = None,
        on_stale: OnStale | None = None,
        executor: Executor | None = None,
        keep_steps: bool = False,
        workers: int | Executor | None = None,
    ) -> None:
        check_positive(concurrency=concurrency, stop_timeout=stop_timeout)
        if inspect.iscoroutinefunction(on_outcome):
            raise InputError("on_outcome is called, not awaited. Make it a plain function.")
        if retry_failed not in (None, *get_args(RetryFailed)):
            raise InputError(f"retry_failed is {retry_failed!r}; it must be 'resume', 'resample' or None.")
        is_served = isinstance(environment, EpisodeServer)
        if is_served and (engine or judges or max_steps or agent is not StockAgent):
            raise InputError("An EpisodeServer has its own engine, agent, judges and max_steps. Leave them out here.")
        if is_served and keep_steps:
            raise InputError("An EpisodeServer takes the steps itself, so they cannot be kept or forked here.")
        said = Weights(version, max_staleness, on_stale)
        if is_served and said != Weights() and not participants:
            raise InputError(NEEDS_OUR_MODEL_SERVER)
        if isinstance(participants, str):
            raise InputError(f"participants is a list of URLs. Write [{participants!r}].")
        if is_served and workers is not None:
            raise InputError("An EpisodeServer runs the rollouts itself. Give the workers to that server.")
        switches = settings or Switches(token_capture=capture_tokens, participant_checkpointing=bool(participants))
        captures_tokens = capture_tokens or switches.token_capture
        of_shards = Settings(
            agent=checked_agent(agent),
            engine=NoEngine() if is_served else checked_engine(engine),
            judges=dict(judges or {}),
            sampling=checked_settings(sampling or {}),
            seed=seed,
            max_steps=max_steps,
            max_attempts=max_attempts,
            step_timeout=step_timeout,
            catch_up_timeout=catch_up_timeout,
            outage_timeout=outage_timeout,
            switches=switches,
            has_participants=bool(participants),
            needs_token_ids=captures_tokens and not is_served,
            has_budget=self._max_tokens is not None,
            pins_model=True,
            can_be_paused=self._is_for_a_trainer,
        )
        given = of_shards, environments_in(environment), executor
        shard = RunShard(*given) if workers is None else WorkerShards(*given, workers, stop_timeout)
        options = RunOptions(
            journal=None if journal is None else Path(journal),
            concurrency=concurrency,
            stop_timeout=stop_timeout,
            retry_failed=retry_failed,
            bind=dict(bind or {}),
            allow_changes=allow_changes,
            allow_mismatch=allow_mismatch,
            overwrite=overwrite,
            on_outcome=on_outcome,
            participants=participants,
            control_token=control_token,
            weights=said,
            keep_steps=keep_steps,
            captures_tokens=captures_tokens,
            is_served=is_served,
            offers_groups=self._is_for_a_trainer,
        )
        self._run = Run(shard, options)
        self._context = self._run.opened()

    async def __aenter__(self) -> Self:
        if self.run_id:
            raise GymError("A Rollouts opens once. Make a new one on the same journal to continue.")
        await self._context.__aenter__()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return await self._context.__aexit__(kind, error, traceback)

    def __enter__(self) -> "BlockingRollouts":
        from gym_adapters.scheduling.blocking import blocking

        self._blocking = blocking(self)
        return self._blocking.__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return self._blocking.__exit__(kind, error, traceback)

    async def submit(
        self,
        row: Mapping[str, Any],
        *,
        size: int = 1,
        group_id: str | None = None,
        environment: str = "",
        timeout: float | None = None,
    ) -> str:
        """Queue `size` rollouts of one task, and return the group's id once that is durable.

        Submitting the same row under the same `group_id` again adds nothing, so it is safe after a crash.
        """
        group_id, commit = submitting.queue(self._run, row, size, group_id, environment, timeout)
        await commit.wait()
        return group_id

    async def run(
        self,
        row: Mapping[str, Any],
        *,
        size: int = 1,
        group_id: str | None = None,
        environment: str = "",
        timeout: float | None = None,
    ) -> Group:
        """Submit a group and wait for it alone, also through a pause. Any number of tasks may do so at once.

        `take` does not offer that group, unless the wait is cancelled. Acknowledge it like any other.
        """
        group_id, _ = submitting.queue(self._run, row, size, group_id, environment, timeout)
        return await self.wait_for(group_id)

    async def fork(
        self, rollout_id: str, *, turn: int, size: int = 1, group_id: str | None = None, timeout: float | None = None
    ) -> str:
        """Queue a group whose members go on from just before that rollout's model call number `turn`, from 0.

        It returns the group's id, like `submit`. The parent has kept its steps, and is not acknowledged yet.
        """
        group_id, commit = await submitting.queue_fork(self._run, rollout_id, turn, size, group_id, timeout)
        await commit.wait()
        return group_id

    async def wait_for(self, group_id: str) -> Group:
        """Wait for one group that was submitted or forked, as `run` does."""
        self._run.check_usable()
        self._run.scheduler.dispatch()
        group = await wait_for_group(self._run.scheduler, group_id)
        self._run.check_usable()
        if group is None:
            raise InputError(f"Group {group_id!r} was cancelled or acknowledged while it was being waited for.")
        return group

    async def take(self, count: int = 1) -> list[Group]:
        """Wait for `count` groups to end. Fewer come back, or none, only when idle or paused."""
        check_positive(count=count)
        await self._run.wait_until(lambda: self._run.groups.ready >= count or self._run.groups.idle or self.is_paused)
        group_ids = self._run.groups.take(count)
        try:
            taken = [await load_group(self._run.scheduler, group_id) for group_id in group_ids]
        except BaseException:
            self._run.groups.offer_again(group_ids)
            self._run.scheduler.changed.notify()
            raise
        return [group for group in taken if group]

    async def acknowledge(self, *taken: Group | str) -> None:
        """Discard groups that were used. Until then they are offered again each time the journal is opened."""
        taken = tuple(each for each in taken if not isinstance(each, Group) or self._run.groups.is_still(each))
        for group in taken:
            self._run.groups.check_ended(_id_of(group))
        await self.cancel(*taken)

    async def cancel(self, *unwanted: Group | str) -> None:
        """Stop groups and discard what they saved. Their sessions are closed."""
        self._run.check_usable()
        changes = [change for each in list(map(_id_of, unwanted)) for change in self._run.scheduler.discard(each)]
        await self._run.store.write(changes).wait()

    async def pause(self) -> None:
        """Cut the running generations, and return once the engine is unused. Tools finish; timeouts stand still."""
        await pausing.pause(self._run)

    async def set_version(self, version: int) -> None:
        """Say which weights the engine has from now on, and apply the staleness limit."""
        await pausing.set_version(self._run, version)

    async def resume(self) -> None:
        """Continue the generations from their prefixes."""
        await pausing.resume(self._run)

    async def advance(self) -> None:
        """In a pause, let each rollout make one model call and run up to its next. Timing then decides nothing."""
        await pausing.advance(self._run)

    async def wait_for_room(self) -> None:
        """Wait until no rollout is queued. Call it before each `submit` to stream a long list of tasks."""
        await self._run.wait_until(lambda: not self._run.groups.counts.waiting)

    async def wait_until_idle(self) -> None:
        """Wait until every submitted rollout has ended."""
        await self._run.wait_until(lambda: self._run.groups.idle)

    async def outcomes(self) -> AsyncIterator[Outcome]:
        """Every ended rollout that was not acknowledged, whether or not its group has ended."""
        self._run.check_usable()
        async for owner, body in self._run.store.scan(journal.OUTCOME):
            yield Outcome.from_bytes(journal.rollout_of(owner), body).masked_before(self._run.scheduler.weights.oldest)

    def submitted(self) -> dict[str, int]:
        """The id and size of each group that was neither acknowledged nor cancelled."""
        return dict(self._run.groups.sizes())

    async def checkpoint(
        self, directory: str | os.PathLike[str], *, checkpoint_id: str | None = None, timeout: float = 60.0
    ) -> Checkpoint:
        """Copy all unacknowledged rollouts, and what the participants hold of them, into a new directory or address."""
        return await self._run.save(directory, checkpoint_id, timeout, lambda: None)

    async def start_checkpoint(
        self, directory: str | os.PathLike[str], *, checkpoint_id: str | None = None, timeout: float = 60.0
    ) -> Saving:
        """Like `checkpoint`, but it returns once the content is fixed. Await the result before you publish weights."""
        return await self._run.start_saving(directory, checkpoint_id, timeout)

    async def restore(self, directory: str | os.PathLike[str], *, timeout: float = 60.0) -> RestoreResult:
        """Go back to a checkpoint, before anything runs. All that was journalled after it is discarded."""
        check_positive(timeout=timeout)
        return await self._run.restore(directory, timeout, keeps_journal=lambda copy: False)

    async def release(self, kept: Sequence[str]) -> None:
        """Delete the outside snapshots of all checkpoints but those with these ids, of which the newest is last."""
        self._run.check_usable()
        await self._run.checkpointer.release(list(kept))

    def set_workers(self, count: int) -> None:
        """Let workers join or leave. One that leaves takes no more rollouts, and ends with the last that it has."""
        self._run.check_usable()
        self._run.shard.resize(count)

    def interrupt(self) -> None:
        """Save nothing that ends from now on, and fail the next call. It is safe in a signal handler."""
        self._run.interrupt()

    @property
    def progress(self) -> Progress:
        return self._run.monitor.progress

    @property
    def pace(self) -> Pace:
        """Tokens a second, where the time goes, and whether this process is the limit. It is renewed each second."""
        return self._run.monitor.pace

    @property
    def position(self) -> int:
        """How many groups were ever submitted: the place in your stream of tasks. A restore puts it back."""
        return self._run.groups.position

    @property
    def version(self) -> int | None:
        return self._run.version

    @property
    def is_paused(self) -> bool:
        return self._run.is_paused

    @property
    def run_id(self) -> str:
        """Random, and kept by the journal and its checkpoints."""
        return self._run.run_id

    @property
    def mismatches(self) -> list[str]:
        """The needs that no component meets, which `allow_mismatch` has let pass."""
        return self._run.mismatches


def _id_of(group: Group | str) -> str:
    if not isinstance(group, Group | str):
        raise InputError(f"Expected a Group or its id as a string, not {group!r:.60}. For a list, write *groups.")
    return group if isinstance(group, str) else group.id
