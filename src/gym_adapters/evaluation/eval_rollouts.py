"""`Rollouts` as `gym eval run` uses it, and the `Collector` that submits its tasks, for a driver or by `run_all`."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup
from attrs import define

from gym_adapters.environments.local import LocalEnvironment
from gym_adapters.scheduling import submitting
from gym_adapters.scheduling.rollouts import Rollouts
from gym_adapters.storage.copies import read_from_copy
from gym_adapters.storage.places import Place
from gym_adapters.storage.scratch import DiskDict
from gym_adapters.storage.store import PendingWrite
from gym_core import Checkpoint, InputError, Outcome, RestoreResult
from gym_core.checkpoint import landmark
from gym_core.checkpoint.landmark import Landmark
from gym_core.rollout import budget
from gym_core.rollout.forks import Fork
from gym_core.rollout.groups import Counts
from gym_core.rollout.results import is_index
from gym_core.rollout.stopping import RunState
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)

_BUDGET_SECONDS = 0.1
_LEAST_TASKS_PER_COMMIT = 32


class EvalRollouts(Rollouts):
    """Tasks go by their index, and no group is ever taken."""

    _is_for_a_trainer = False

    def __init__(self, *args: Any, max_tokens_total: int | None = None, **options: Any) -> None:
        self._max_tokens = max_tokens_total
        super().__init__(*args, **options)

    async def apply_budget(self, in_results: int, tasks: TaskGroup) -> None:
        """Before anything runs. Of a process that had no budget, only the tokens in its results are known."""
        if self._max_tokens is not None:
            counted = int((await self._run.store.read(budget.OWNER)).get(budget.SLOT, 0))
            self._run.owner.budget = budget.Budget(self._max_tokens, max(counted, in_results))
            tasks.start_soon(self._stop_when_spent, self._run.owner.budget)

    async def _stop_when_spent(self, allowed: budget.Budget) -> None:
        """It looks twice, since a rollout that only has its verifier left may be between two steps."""
        quiet_looks = 0
        while quiet_looks < 2:
            await anyio.sleep(_BUDGET_SECONDS)
            is_quiet = allowed.has_refused and not self._run.owner.gate.running_steps()
            quiet_looks = quiet_looks + 1 if is_quiet else 0
        self._run.scheduler.fail(allowed.error)

    @property
    def allowed_changes(self) -> list[JsonObject]:
        return self._run.loader.bound.allowed_changes

    @property
    def concurrency(self) -> int:
        return self._run.scheduler.concurrency

    @property
    def counts(self) -> Counts:
        """Unlike in `progress`, those that were in flight when the run stopped still count as running."""
        return self._run.groups.counts

    def reached(self) -> tuple[int, int]:
        """How many tasks and repeats have been submitted, at most."""
        tasks = repeats = 0
        for _, size in self._run.groups.sizes():
            tasks, repeats = tasks + 1, max(repeats, size)
        return tasks, repeats

    def size_of(self, index: int) -> int:
        return len(self._run.groups.members(str(index)))

    def has_another_row(self, index: int, row: JsonObject) -> bool:
        return bool(self.size_of(index)) and not self._run.groups.holds(str(index), row)

    def changed_or_gone(self, rows: Iterable[tuple[int, JsonObject]]) -> list[str]:
        unchanged = DiskDict()
        for index, row in rows:
            if self._run.groups.holds(str(index), row):
                unchanged[str(index)] = b""
        return [group_id for group_id, _ in self._run.groups.sizes() if group_id not in unchanged]

    def queue(self, index: int, row: Mapping[str, Any], size: int) -> PendingWrite:
        """Like `submit`, without the wait. Its rollouts' own writes come after this one."""
        _, commit = submitting.queue(self._run, row, size, str(index), "", None)
        return commit

    def discard(self, index: int) -> None:
        """Like `cancel`, without the wait."""
        self._run.check_usable()
        self._run.store.write(self._run.scheduler.discard(str(index)))

    async def submit_fork(self, row: JsonObject, size: int, fork: Fork) -> None:
        """Under its parent's task index."""
        groups = self._run.groups
        if not all(groups.is_fork(group_id, fork.parent, fork.turn) for group_id, _ in groups.sizes()):
            raise InputError("This output holds another run or fork. Give a new --output, or add --overwrite.")
        _, commit = submitting.queue(self._run, row, size, fork.session_group, "", None, fork)
        await commit.wait()

    def check_can_write(self, place: Place) -> None:
        self._run.checkpointer.check_can_write(place)

    async def last_landmark(self) -> Landmark | None:
        return Landmark.from_record((await self._run.store.read(landmark.OWNER)).get(landmark.SLOT))

    async def note_landmark(self, checkpoint: str) -> None:
        await self._run.store.write([Landmark(checkpoint, self.progress.finished).record()]).wait()

    @property
    def is_interrupted(self) -> bool:
        return self._run.owner.state is RunState.INTERRUPTED

    @property
    def journal_is_all(self) -> bool:
        return self._run.checkpointer.journal_is_all

    async def save_at(self, place: Place, name: str, timeout: float, *, is_last: bool) -> Checkpoint:
        """The last one is also taken of a run that an error has stopped."""
        if not is_last:
            self._run.check_usable()
        return await self._run.checkpointer.save(place, name, timeout, self.run_id, lambda: None)

    async def release_all_but(self, kept: Sequence[str]) -> None:
        await self._run.checkpointer.release(kept)

    async def go_on_from(self, place: Place, timeout: float) -> RestoreResult:
        """The weights are fixed, so the journal that is further along is kept."""
        own = await self.last_landmark()

        def keeps_journal(copy: Path) -> bool:
            if not self.position:
                return False
            theirs = Landmark.from_record(read_from_copy(copy, landmark.OWNER, landmark.SLOT))
            if is_overtaken := bool(theirs and theirs.has_overtaken(own, self.progress.finished)):
                _log.warning("The run has gone further on another machine, so it continues from %s.", place)
            return not is_overtaken

        return await self._run.restore(str(place), timeout, keeps_journal=keeps_journal)

    async def reset_servers(self) -> None:
        await self._run.checkpointer.reset()

    def distrust_local_steps(self) -> None:
        """The part of `interrupt` that still lets a last checkpoint be taken. No signal of ours reaches a server."""
        if isinstance(self._run.environments[""], LocalEnvironment):
            self._run.owner.interrupt()


@define(eq=False, slots=False)
class Collector:
    """All that it runs is journalled and written to the outputs. After a kill the driver starts again from the top."""

    _rollouts: EvalRollouts
    _rows: Callable[[], Iterator[tuple[int, JsonObject]]]
    _repeats: int
    _may_replace: bool

    def rows(self) -> Iterator[tuple[int, JsonObject]]:
        """Each task's index and row, with its prompt applied."""
        return self._rows()

    async def run(self, index: int, row: Mapping[str, Any], *, repeats: int | None = None) -> list[Outcome]:
        """Run a task, or give back what it gave before. A row of your own needs an index that no other has."""
        if not is_index(index):
            raise InputError(f"A task's index is a whole number from 0 and below 2**63, not {index!r:.60}.")
        await self._queue(index, row, repeats or self._repeats).wait()
        return list((await self._rollouts.wait_for(str(index))).outcomes)

    async def run_all(self) -> None:
        """Run every row, as many at once as the concurrency allows."""
        rollouts = self._rollouts
        rows = (
            (index, row) for index, row in self.rows() if self._may_replace or rollouts.size_of(index) != self._repeats
        )

        # They share a commit, so a slow disk does not hold back their start. Many more would all end at one moment, and
        # so all hold their results at once.
        per_commit = max(_LEAST_TASKS_PER_COMMIT, rollouts.concurrency // 8)
        for count, (index, row) in enumerate(rows, 1):
            await rollouts.wait_for_room()
            commit = self._queue(index, row, self._repeats)
            if count % per_commit == 0:
                await commit
        await rollouts.wait_until_idle()

    def _queue(self, index: int, row: Mapping[str, Any], size: int) -> PendingWrite:
        if self._may_replace and self._rollouts.has_another_row(index, dict(row)):
            self._rollouts.discard(index)
        return self._rollouts.queue(index, row, size)
