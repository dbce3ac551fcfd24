"""The parts of one `Rollouts`, and their life: put together, opened on a journal, saved, restored and closed."""

import os
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from attrs import field, frozen

from gym_adapters import signals
from gym_adapters.control.saving import Saving
from gym_adapters.engines.base import GIVES_NO_IDS, check_takes_tools
from gym_adapters.engines.branching import BranchWarning
from gym_adapters.limits import check_positive
from gym_adapters.runtime.agent import StockAgent, unmet_needs
from gym_adapters.runtime.checkpointer import Checkpointer
from gym_adapters.runtime.owner import OwnRollouts
from gym_adapters.scheduling.loading import Loader
from gym_adapters.scheduling.monitor import Monitor
from gym_adapters.scheduling.run_shard import RunShard
from gym_adapters.scheduling.scheduler import Scheduler
from gym_adapters.storage import checkpoints
from gym_adapters.storage.places import place_of
from gym_adapters.storage.store import Store
from gym_adapters.tasks import background_tasks
from gym_core import Checkpoint, GymError, InputError, Outcome, RestoreResult, SetupError
from gym_core.capabilities import refuse_mismatches
from gym_core.rollout import extras
from gym_core.rollout.groups import Groups
from gym_core.rollout.journal import RetryFailed
from gym_core.rollout.outcome import may_have_branched, used_calls
from gym_core.rollout.weights import Weights
from gym_core.strict_json import JsonObject


@frozen(kw_only=True)
class RunOptions:
    """The arguments of `Rollouts` that stay with the journal's owner. `Settings` has those that shards need."""

    journal: Path | None
    concurrency: int
    stop_timeout: float
    retry_failed: RetryFailed | None
    bind: JsonObject
    allow_changes: bool
    allow_mismatch: bool
    overwrite: bool
    on_outcome: Callable[[Outcome], None] | None
    participants: Sequence[str]
    control_token: str | None = field(repr=False)
    weights: Weights
    keep_steps: bool
    captures_tokens: bool
    is_served: bool
    offers_groups: bool


class Run:
    store: Store

    def __init__(self, shard: RunShard, options: RunOptions) -> None:
        self.shard, self.options = shard, options
        self._settings = shard.services.settings
        environments = self.environments = shard.environments
        self.owner = OwnRollouts(shard, environments.values())
        self.checkpointer = Checkpointer(
            self.owner, environments.values(), options.participants, options.control_token, self._settings.switches
        )
        self.scheduler = Scheduler(self.owner, shard, self.checkpointer, options.concurrency, self._report)
        self.scheduler.holds_outcomes = options.offers_groups and not options.on_outcome
        self.loader = Loader(
            self.scheduler,
            environments,
            options.weights,
            options.retry_failed,
            options.allow_changes,
            options.offers_groups,
        )
        self.monitor = Monitor(self.scheduler, self.owner, shard, is_served=options.is_served)
        self.run_id = ""
        self.mismatches: list[str] = []
        self._branch_warning = BranchWarning() if options.captures_tokens else None
        self.scheduler.error = GymError("Rollouts is not open. Use it as `async with Rollouts(...) as rollouts`.")
        self._savings: list[Saving] = []
        self._error_seen = False

    @property
    def version(self) -> int | None:
        return self.scheduler.weights.version

    @property
    def is_paused(self) -> bool:
        return self.shard.services.generations.is_paused

    @property
    def groups(self) -> Groups:
        return self.scheduler.groups

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.enter_context(signals.watching())
            # The journal comes first, so that a second process is refused before it loads a model.
            self.store = await stack.enter_async_context(
                Store.open(self.options.journal, replace_damaged=self.options.overwrite)
            )
            self.owner.store = self.store
            await self.loader.take_up(await self._open_parts(stack), overwrite=self.options.overwrite)
            self.run_id, is_new = self.scheduler.run_id, not any(self.groups.sizes())
            await stack.enter_async_context(self.checkpointer.opened(is_new=is_new))
            await self.checkpointer.pauses.begin(self.version, paused=False)
            if self.groups.counts.finished:
                self.shard.note_model_has_answered()
            self.scheduler.error, self._error_seen = None, False
            try:
                async with background_tasks() as self._tasks:
                    self.scheduler.tasks = self._tasks
                    self._tasks.start_soon(self.monitor.publish_regularly)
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
                        await self.owner.drain(self.options.stop_timeout)
                if self.scheduler.error and not self._error_seen:
                    raise self.scheduler.error
            finally:
                self.scheduler.error = GymError("Rollouts is closed. Open a new one on the same journal to continue.")
                self.scheduler.wake_all()

    def interrupt(self) -> None:
        self.owner.interrupt()
        self.scheduler.error = self.scheduler.error or GymError("Rollouts was interrupted.")
        self._error_seen = True

    async def save(
        self, directory: str | os.PathLike[str], checkpoint_id: str | None, timeout: float, on_fixed: Callable[[], None]
    ) -> Checkpoint:
        check_positive(timeout=timeout)
        self.check_usable()
        name = f"checkpoint-{uuid.uuid4().hex}" if checkpoint_id is None else checkpoint_id
        return await self.checkpointer.save(place_of(directory, timeout), name, timeout, self.run_id, on_fixed)

    async def start_saving(
        self, directory: str | os.PathLike[str], checkpoint_id: str | None, timeout: float
    ) -> Saving:
        self.check_usable()
        saving = Saving()
        self._savings = [each for each in self._savings if not each.is_settled] + [saving]
        self._tasks.start_soon(saving.run, partial(self.save, directory, checkpoint_id, timeout))
        await saving.fixed()
        return saving

    async def restore(
        self, given: str | os.PathLike[str], timeout: float, *, keeps_journal: Callable[[Path], bool]
    ) -> RestoreResult:
        self._check_open()
        if self.scheduler.busy:
            raise InputError("Rollouts are running. Call restore before the first submit or take.")
        async with self.checkpointer.reading(place_of(given, timeout)) as (directory, checkpoint):
            if not keeps_journal(directory / checkpoints.JOURNAL):
                self.shard.forget_parts(None)
                await self.loader.go_back_to(directory / checkpoints.JOURNAL)
                self.run_id = self.scheduler.run_id
                await self.checkpointer.pauses.begin(self.version, paused=self.is_paused)
            return await self.checkpointer.restore(directory, checkpoint, self.groups.waiting, timeout)

    async def wait_until(self, condition: Callable[[], object]) -> None:
        self.check_usable()
        self.scheduler.dispatch()
        await self.scheduler.changed.until(lambda: self.scheduler.error or condition())
        self.check_usable()

    def check_usable(self) -> None:
        self._check_open()
        if self.loader.needs_restore:
            raise self.loader.needs_restore

    def check_tools(self, tools: object) -> None:
        if tools and self._settings.agent is StockAgent:  # Another agent may never offer them to the model.
            check_takes_tools(self._settings.engine, needs_ids=self._settings.needs_token_ids)

    def _check_open(self) -> None:
        if self.scheduler.error:
            self._error_seen = True
            raise self.scheduler.error

    async def _open_parts(self, stack: AsyncExitStack) -> JsonObject:
        """Open the environment and the engines, and return all that the journal is bound to."""
        settings = self._settings
        about = await stack.enter_async_context(self.shard.opened())
        bound: JsonObject = about["settings"]
        for each in () if self.options.is_served else self.environments.values():
            self.mismatches += unmet_needs(each.component, settings.agent, settings.engine, bound.get("model"))
        refuse_mismatches(self.mismatches, is_allowed=self.options.allow_mismatch)
        if settings.needs_token_ids and not getattr(settings.engine, "gives_token_ids", False):
            raise SetupError(GIVES_NO_IDS)
        has_tools = any(getattr(each, "tools", None) for each in self.environments.values())
        self.check_tools(settings.sampling.get("tools") or has_tools)
        return bound | extras.by_name(settings.sampling) | self.options.bind

    def _report(self, outcome: Outcome) -> None:
        if self._branch_warning and may_have_branched(outcome):
            self._branch_warning.give_if_due(outcome.rollout_id, used_calls(outcome))
        if self.options.on_outcome:
            self.options.on_outcome(outcome)
