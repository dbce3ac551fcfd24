"""The entry point for trainers: submit groups of rollouts, take them when they end, acknowledge them."""

import inspect
import os
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, get_args

from gym_adapters import signals
from gym_adapters.control.saving import Saving
from gym_adapters.engines.base import GIVES_NO_IDS, Engine, NoEngine, check_takes_tools, checked_engine
from gym_adapters.engines.branching import BranchWarning
from gym_adapters.environments.episode_server import EpisodeServer
from gym_adapters.environments.in_workers import Executor
from gym_adapters.environments.parts import Given, environments_in
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.environments.resources import Resources
from gym_adapters.limits import check_positive
from gym_adapters.runtime.agent import Agent, StockAgent, checked_agent, unmet_needs
from gym_adapters.runtime.checkpointer import Checkpointer
from gym_adapters.runtime.owner import OwnRollouts
from gym_adapters.runtime.services import CATCH_UP_SECONDS, Settings
from gym_adapters.scheduling.loading import Loader, load_fork, load_group, wait_for_group
from gym_adapters.scheduling.monitor import Monitor, Progress
from gym_adapters.scheduling.run_shard import RunShard
from gym_adapters.scheduling.scheduler import Scheduler
from gym_adapters.scheduling.worker_shards import WorkerShards
from gym_adapters.storage import checkpoints
from gym_adapters.storage.places import place_of
from gym_adapters.storage.store import PendingWrite, Store
from gym_adapters.tasks import background_tasks
from gym_core import (
    Checkpoint,
    Group,
    GymError,
    InputError,
    Outcome,
    RestoreResult,
    SetupError,
    strict_json,
)
from gym_core.backoff import OUTAGE_TIMEOUT
from gym_core.capabilities import refuse_mismatches
from gym_core.checkpoint.pauses import NEEDS_OUR_MODEL_SERVER
from gym_core.checkpoint.settings import Switches
from gym_core.rollout import extras, journal
from gym_core.rollout.forks import Fork
from gym_core.rollout.groups import Groups
from gym_core.rollout.journal import RetryFailed
from gym_core.rollout.outcome import may_have_branched, used_calls
from gym_core.rollout.task import Task, checked_settings
from gym_core.rollout.weights import OnStale, Weights
from gym_core.seeing.pace import Pace
from gym_core.strict_json import JsonObject

if TYPE_CHECKING:
    from gym_adapters.scheduling.blocking import BlockingRollouts


class Rollouts:
    """Runs rollouts in this process and saves every step. Use it with `async with`, or `with` in plain code.

    Opened on an existing journal, it continues what was unfinished and offers again what was not acknowledged.
    Nothing runs before the first `submit`, `take` or wait. docs/rollouts.md describes the arguments.
    """

    run_id: str
    """Random, and kept by the journal and its checkpoints."""
    mismatches: list[str]
    """The needs that no component meets, which `allow_mismatch` has let pass."""
    _offers_groups = True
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
        self._settings = Settings(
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
        )
        given = self._settings, environments_in(environment), executor
        self._shard = RunShard(*given) if workers is None else WorkerShards(*given, workers, stop_timeout)
        environments = self._environments = self._shard.environments
        self._owner = OwnRollouts(self._shard, environments.values())
        self._checkpointer = Checkpointer(self._owner, environments.values(), participants, control_token, switches)
        self._scheduler = Scheduler(self._owner, self._shard, self._checkpointer, concurrency, self._report)
        self._loader = Loader(self._scheduler, environments, said, retry_failed, allow_changes, self._offers_groups)
        self._monitor = Monitor(self._scheduler, self._owner, self._shard, is_served=is_served)
        self.run_id = ""
        self.mismatches = []
        self._path = None if journal is None else Path(journal)
        self._is_served = is_served
        self._on_outcome = on_outcome
        self._stop_timeout = stop_timeout
        self._allow_mismatch = allow_mismatch
        self._bind = dict(bind or {})
        self._overwrite, self._keep_steps = overwrite, keep_steps
        self._branch_warning = BranchWarning() if captures_tokens else None
        self._changed = self._scheduler.changed
        self._scheduler.error = GymError("Rollouts is not open. Use it as `async with Rollouts(...) as rollouts`.")
        self._savings: list[Saving] = []
        self._error_seen = False
        self._context = self._opened()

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
        group_id, commit = self._queue(row, size, group_id, environment, timeout)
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
        group_id, _ = self._queue(row, size, group_id, environment, timeout)
        return await self.wait_for(group_id)

    async def fork(
        self, rollout_id: str, *, turn: int, size: int = 1, group_id: str | None = None, timeout: float | None = None
    ) -> str:
        """Queue a group whose members go on from just before that rollout's model call number `turn`, from 0.

        It returns the group's id, like `submit`. The parent has kept its steps, and is not acknowledged yet.
        """
        self._check_usable()
        row, environment, fork = await load_fork(self._scheduler, rollout_id, turn, group_id, self._copies_state)
        group_id, commit = self._queue(row, size, group_id, environment, timeout, fork)
        await commit.wait()
        return group_id

    async def wait_for(self, group_id: str) -> Group:
        """Wait for one group that was submitted or forked, as `run` does."""
        self._check_usable()
        self._scheduler.dispatch()
        group = await wait_for_group(self._scheduler, group_id)
        self._check_usable()
        if group is None:
            raise InputError(f"Group {group_id!r} was cancelled or acknowledged while it was being waited for.")
        return group

    async def take(self, count: int = 1) -> list[Group]:
        """Wait for `count` groups to end. Fewer come back, or none, only when idle or paused."""
        check_positive(count=count)
        await self._wait_until(lambda: self._groups.ready >= count or self._groups.idle or self.is_paused)
        group_ids = self._groups.take(count)
        try:
            taken = [await load_group(self._scheduler, group_id) for group_id in group_ids]
        except BaseException:
            self._groups.offer_again(group_ids)
            self._changed.notify()
            raise
        return [group for group in taken if group]

    async def acknowledge(self, *taken: Group | str) -> None:
        """Discard groups that were used. Until then they are offered again each time the journal is opened."""
        taken = tuple(each for each in taken if not isinstance(each, Group) or self._groups.is_still(each))
        for group in taken:
            self._groups.check_ended(_id_of(group))
        await self.cancel(*taken)

    async def cancel(self, *unwanted: Group | str) -> None:
        """Stop groups and discard what they saved. Their sessions are closed."""
        self._check_usable()
        changes = [change for each in list(map(_id_of, unwanted)) for change in self._scheduler.discard(each)]
        await self._store.write(changes).wait()

    async def pause(self) -> None:
        """Cut the running generations, and return once the engine is unused. Tools finish; timeouts stand still."""
        self._check_usable()
        self._checkpointer.pauses.check()
        self._hold(True)
        try:
            await self._checkpointer.pauses.tell(self.version, paused=True)
        except BaseException:
            self._hold(self.is_paused)  # So a wait still ends, by its timeouts if some servers have paused.
            raise
        self._shard.halt()
        await self._shard.until_quiet()
        self._changed.notify()

    async def set_version(self, version: int) -> None:
        """Say which weights the engine has from now on, and apply the staleness limit."""
        self._check_usable()
        if not self.is_paused:
            raise InputError("Tokens would get the wrong version. Call pause before you change the weights.")
        await self._scheduler.adopt(self._scheduler.weights.advanced(version))

    async def resume(self) -> None:
        """Continue the generations from their prefixes."""
        self._check_usable()
        await self._checkpointer.pauses.resume(self.version)
        self._hold(False)
        self._shard.release(False)
        self._scheduler.dispatch()

    async def advance(self) -> None:
        """In a pause, let each rollout make one model call and run up to its next. Timing then decides nothing."""
        self._check_usable()
        if self._is_served:
            raise InputError("An EpisodeServer takes the steps itself, so it cannot go turn by turn. Call resume.")
        if not self.is_paused:
            raise InputError("The rollouts are advancing by themselves. Call pause first.")
        self._hold(False)
        try:
            await self._wait_until(lambda: self._scheduler.all_are_parked)
            self._shard.release(True)
            await self._wait_until(lambda: self._scheduler.all_are_parked)
        except BaseException:
            self._shard.halt()
            raise
        finally:
            self._hold(self.is_paused)

    async def wait_for_room(self) -> None:
        """Wait until no rollout is queued. Call it before each `submit` to stream a long list of tasks."""
        await self._wait_until(lambda: not self._groups.counts.waiting)

    async def wait_until_idle(self) -> None:
        """Wait until every submitted rollout has ended."""
        await self._wait_until(lambda: self._groups.idle)

    async def outcomes(self) -> AsyncIterator[Outcome]:
        """Every ended rollout that was not acknowledged, whether or not its group has ended."""
        self._check_usable()
        async for owner, body in self._store.scan(journal.OUTCOME):
            yield Outcome.from_bytes(journal.rollout_of(owner), body, self._scheduler.weights.oldest)

    def submitted(self) -> dict[str, int]:
        """The id and size of each group that was neither acknowledged nor cancelled."""
        return dict(self._groups.sizes())

    async def checkpoint(
        self, directory: str | os.PathLike[str], *, checkpoint_id: str | None = None, timeout: float = 60.0
    ) -> Checkpoint:
        """Copy all unacknowledged rollouts, and what the participants hold of them, into a new directory or address."""
        return await self._save(directory, checkpoint_id, timeout, lambda: None)

    async def start_checkpoint(
        self, directory: str | os.PathLike[str], *, checkpoint_id: str | None = None, timeout: float = 60.0
    ) -> Saving:
        """Like `checkpoint`, but it returns once the content is fixed. Await the result before you publish weights."""
        self._check_usable()
        saving = Saving()
        self._savings = [each for each in self._savings if not each.is_settled] + [saving]
        self._tasks.start_soon(saving.run, partial(self._save, directory, checkpoint_id, timeout))
        await saving.fixed()
        return saving

    async def restore(self, directory: str | os.PathLike[str], *, timeout: float = 60.0) -> RestoreResult:
        """Go back to a checkpoint, before anything runs. All that was journalled after it is discarded."""
        check_positive(timeout=timeout)
        return await self._restore(directory, timeout, keeps_journal=lambda copy: False)

    async def release(self, kept: Sequence[str]) -> None:
        """Delete the outside snapshots of all checkpoints but those with these ids, of which the newest is last."""
        self._check_usable()
        await self._checkpointer.release(list(kept))

    def set_workers(self, count: int) -> None:
        """Let workers join or leave. One that leaves takes no more rollouts, and ends with the last that it has."""
        self._check_usable()
        self._shard.resize(count)

    def interrupt(self) -> None:
        """Save nothing that ends from now on, and fail the next call. It is safe in a signal handler."""
        self._owner.interrupt()
        self._scheduler.error = self._scheduler.error or GymError("Rollouts was interrupted.")
        self._error_seen = True

    @property
    def progress(self) -> Progress:
        return self._monitor.progress

    @property
    def pace(self) -> Pace:
        """Tokens a second, where the time goes, and whether this process is the limit. It is renewed each second."""
        return self._monitor.pace

    @property
    def position(self) -> int:
        """How many groups were ever submitted: the place in your stream of tasks. A restore puts it back."""
        return self._groups.position

    @property
    def version(self) -> int | None:
        return self._scheduler.weights.version

    @property
    def is_paused(self) -> bool:
        return self._shard.services.generations.is_paused

    @property
    def _groups(self) -> Groups:
        return self._scheduler.groups

    def _queue(
        self,
        row: Mapping[str, Any],
        size: int,
        group_id: str | None,
        environment: str,
        timeout: float | None,
        fork: Fork | None = None,
    ) -> tuple[str, PendingWrite]:
        self._check_usable()
        try:
            stored = strict_json.loads(strict_json.dumps(row))
        except (TypeError, ValueError) as error:
            raise InputError(f"A row must hold only JSON values: {error}.") from None
        check_positive(timeout=1 if timeout is None else timeout)
        if environment not in self._environments:
            names = ", ".join(filter(None, self._environments))
            remedy = f"Give environment= as one of: {names}." if names else "This run has one, so leave it out."
            raise InputError(f"There is no environment {environment!r:.60}. {remedy}" if environment else remedy)
        task = Task.from_row(stored)
        self._environments[environment].check(task)
        self._check_tools(task.params.get("tools"))
        group_id, changes = self._groups.submit(
            stored, size, group_id, environment, timeout, keeps_steps=self._keep_steps, fork=fork
        )
        commit = self._store.write(changes)
        self._scheduler.dispatch()
        return group_id, commit

    def _copies_state(self, environment: str) -> bool:
        """What `export_state` gives may only name a sandbox, which a fork would then share with its parent."""
        return not getattr(self._environments[environment], "has_state_hooks", False)

    def _report(self, outcome: Outcome) -> None:
        if self._branch_warning and may_have_branched(outcome):
            self._branch_warning.give_if_due(outcome.rollout_id, used_calls(outcome))
        if self._on_outcome:
            self._on_outcome(outcome)

    def _hold(self, is_held: bool) -> None:
        self._scheduler.is_held = is_held
        self._shard.hold_for_pause(is_held)

    async def _save(
        self, directory: str | os.PathLike[str], checkpoint_id: str | None, timeout: float, on_fixed: Callable[[], None]
    ) -> Checkpoint:
        check_positive(timeout=timeout)
        self._check_usable()
        name = f"checkpoint-{uuid.uuid4().hex}" if checkpoint_id is None else checkpoint_id
        return await self._checkpointer.save(place_of(directory, timeout), name, timeout, self.run_id, on_fixed)

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.enter_context(signals.watching())
            # The journal comes first, so that a second process is refused before it loads a model.
            self._store = await stack.enter_async_context(Store.open(self._path, replace_damaged=self._overwrite))
            self._owner.store = self._store
            await self._loader.take_up(await self._open_parts(stack), overwrite=self._overwrite)
            self.run_id, is_new = self._scheduler.run_id, not any(self._groups.sizes())
            await stack.enter_async_context(self._checkpointer.opened(is_new=is_new))
            await self._checkpointer.pauses.begin(self.version, paused=False)
            if self._groups.counts.finished:
                self._shard.note_model_has_answered()
            self._scheduler.error, self._error_seen = None, False
            try:
                async with background_tasks() as self._tasks:
                    self._scheduler.tasks = self._tasks
                    self._tasks.start_soon(self._monitor.publish_regularly)
                    try:
                        yield
                        for saving in self._savings:
                            if not saving.is_settled:
                                await saving.wait()
                    except BaseException as error:
                        if not isinstance(error, Exception):  # Ctrl-C arrives as a cancellation.
                            self.interrupt()
                        raise
                    finally:
                        await self._owner.drain(self._stop_timeout)
                if self._scheduler.error and not self._error_seen:
                    raise self._scheduler.error
            finally:
                self._scheduler.error = GymError("Rollouts is closed. Open a new one on the same journal to continue.")
                self._scheduler.wake_all()

    async def _open_parts(self, stack: AsyncExitStack) -> JsonObject:
        """Open the environment and the engines, and return all that the journal is bound to."""
        settings = self._settings
        about = await stack.enter_async_context(self._shard.opened())
        bound: JsonObject = about["settings"]
        for each in () if self._is_served else self._environments.values():
            self.mismatches += unmet_needs(each.component, settings.agent, settings.engine, bound.get("model"))
        refuse_mismatches(self.mismatches, is_allowed=self._allow_mismatch)
        if settings.needs_token_ids and not getattr(settings.engine, "gives_token_ids", False):
            raise SetupError(GIVES_NO_IDS)
        has_tools = any(getattr(each, "tools", None) for each in self._environments.values())
        self._check_tools(settings.sampling.get("tools") or has_tools)
        return bound | extras.by_name(settings.sampling) | self._bind

    def _check_tools(self, tools: object) -> None:
        if tools and self._settings.agent is StockAgent:  # Another agent may never offer them to the model.
            check_takes_tools(self._settings.engine, needs_ids=self._settings.needs_token_ids)

    async def _restore(
        self, given: str | os.PathLike[str], timeout: float, *, keeps_journal: Callable[[Path], bool]
    ) -> RestoreResult:
        self._check_open()
        if self._scheduler.busy:
            raise InputError("Rollouts are running. Call restore before the first submit or take.")
        async with self._checkpointer.reading(place_of(given, timeout)) as (directory, checkpoint):
            if not keeps_journal(directory / checkpoints.JOURNAL):
                await self._loader.go_back_to(directory / checkpoints.JOURNAL)
                self.run_id = self._scheduler.run_id
                await self._checkpointer.pauses.begin(self.version, paused=self.is_paused)
            return await self._checkpointer.restore(directory, checkpoint, self._groups.waiting, timeout)

    async def _wait_until(self, condition: Callable[[], object]) -> None:
        self._check_usable()
        self._scheduler.dispatch()
        await self._changed.until(lambda: self._scheduler.error or condition())
        self._check_usable()

    def _check_usable(self) -> None:
        self._check_open()
        if self._loader.needs_restore:
            raise self._loader.needs_restore

    def _check_open(self) -> None:
        if self._scheduler.error:
            self._error_seen = True
            raise self._scheduler.error


def _id_of(group: Group | str) -> str:
    if not isinstance(group, Group | str):
        raise InputError(f"Expected a Group or its id as a string, not {group!r:.60}. For a list, write *groups.")
    return group if isinstance(group, str) else group.id
