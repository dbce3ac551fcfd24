"""`Rollouts` as `gym eval run` uses it: tasks go by their index, and no group is ever taken."""

from collections.abc import Iterable
from pathlib import Path

from gym_adapters.environments.local import LocalEnvironment
from gym_adapters.runtime.rollouts import Rollouts
from gym_core import Group, RestoreResult
from gym_core.rollout.stopping import RunState
from gym_core.strict_json import JsonObject


class EvalRollouts(Rollouts):
    _offers_groups = False

    @property
    def allowed_changes(self) -> list[JsonObject]:
        return self._loader.bound.allowed_changes

    @property
    def concurrency(self) -> int:
        return self._scheduler.concurrency

    def reached(self) -> tuple[int, int]:
        """How many tasks and repeats have been submitted, at most."""
        tasks = repeats = 0
        for group_id, size in self._groups.sizes():
            tasks, repeats = max(tasks, int(group_id) + 1), max(repeats, size)
        return tasks, repeats

    def size_of(self, index: int) -> int:
        return len(self._groups.members(str(index)))

    def has_another_row(self, index: int, row: JsonObject) -> bool:
        return bool(self.size_of(index)) and not self._groups.holds(str(index), row)

    def changed_or_gone(self, rows: Iterable[tuple[int, JsonObject]]) -> list[str]:
        changed, count = [], 0
        for count, (index, row) in enumerate(rows, 1):  # noqa: B007
            if self.has_another_row(index, row):
                changed.append(str(index))
        return changed + [group_id for group_id, _ in self._groups.sizes() if int(group_id) >= count]

    async def ended(self, group_id: str) -> Group:
        while True:
            await self._wait_until(lambda: self._groups.has_ended(group_id))
            if group := await self._load(group_id):
                return group

    def check_can_write(self, directory: Path) -> None:
        self._checkpointer.check_can_write(directory)

    async def go_on_from(self, directory: Path, timeout: float) -> RestoreResult:
        """The weights are fixed, so a journal that has anything is ahead of the checkpoint's, and is kept."""
        return await self._restore(directory, timeout, keep_journal=bool(self.position))

    async def reset_servers(self) -> None:
        await self._checkpointer.reset()

    def distrust_local_steps(self) -> None:
        """The part of `interrupt` that still lets a last checkpoint be taken. No signal of ours reaches a server."""
        if isinstance(self._environments[""], LocalEnvironment):
            self._owner.state = RunState.INTERRUPTED
