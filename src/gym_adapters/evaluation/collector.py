"""What a rollout driver is given. With no driver, `gym eval run` calls `run_all` itself."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gym_adapters.evaluation.eval_rollouts import EvalRollouts
from gym_adapters.tasks import background_tasks
from gym_core import InputError, Outcome
from gym_core.rollout.results import is_index
from gym_core.strict_json import JsonObject

_SUBMITTERS = 32  # At least. They share commits, so a slow disk does not hold back the start of rollouts.


class Collector:
    """All that it runs is journalled and written to the outputs. After a kill the driver starts again from the top."""

    def __init__(
        self,
        rollouts: EvalRollouts,
        rows: Callable[[], Iterator[tuple[int, JsonObject]]],
        repeats: int,
        may_replace: bool,
    ) -> None:
        self._may_replace = may_replace
        self._rollouts, self._rows, self._repeats = rollouts, rows, repeats

    def rows(self) -> Iterator[tuple[int, JsonObject]]:
        """Each task's index and row, with its prompt applied."""
        return self._rows()

    async def run(self, index: int, row: Mapping[str, Any], *, repeats: int | None = None) -> list[Outcome]:
        """Run a task, or give back what it gave before. A row of your own needs an index that no other has."""
        if not is_index(index):
            raise InputError(f"A task's index is a whole number from 0 and below 2**63, not {index!r:.60}.")
        group_id = await self._submit(index, row, repeats or self._repeats)
        return list((await self._rollouts.ended(group_id)).outcomes)

    async def run_all(self) -> None:
        """Run every row, as many at once as the concurrency allows."""
        rollouts = self._rollouts
        rows = (
            (index, row) for index, row in self.rows() if self._may_replace or rollouts.size_of(index) != self._repeats
        )

        async def submit_in_turn() -> None:
            while True:
                await rollouts.wait_for_room()
                if (entry := next(rows, None)) is None:
                    return
                await self._submit(*entry, self._repeats)

        async with background_tasks(wait=True) as tasks:
            for _ in range(max(_SUBMITTERS, rollouts.concurrency // 8)):
                tasks.start_soon(submit_in_turn)
        await rollouts.wait_until_idle()

    async def _submit(self, index: int, row: Mapping[str, Any], size: int) -> str:
        if self._may_replace and self._rollouts.has_another_row(index, dict(row)):
            await self._rollouts.cancel(str(index))
        return await self._rollouts.submit(row, size=size, group_id=str(index))
