"""What a rollout driver is given. With no driver, `gym eval run` calls `run_all` itself."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gym_adapters.runtime.rollouts import Rollouts
from gym_adapters.tasks import background_tasks
from gym_core import InputError, Outcome
from gym_core.strict_json import JsonObject

_SUBMITTERS = 32  # Their submissions share commits, so a slow disk does not hold back the start of rollouts.


class Collector:
    """All that it runs is journalled and written to the outputs. After a kill the driver starts again from the top."""

    def __init__(self, rollouts: Rollouts, rows: Callable[[], Iterator[tuple[int, JsonObject]]], repeats: int) -> None:
        self._rollouts, self._rows, self._repeats = rollouts, rows, repeats

    def rows(self) -> Iterator[tuple[int, JsonObject]]:
        """Each task's index and row, with its prompt applied."""
        return self._rows()

    async def run(self, index: int, row: Mapping[str, Any], *, repeats: int | None = None) -> list[Outcome]:
        """Run a task, or give back what it gave before. A row of your own needs an index that no other has."""
        if type(index) is not int or index < 0:
            raise InputError(f"A task's index is a whole number from 0, not {index!r:.60}.")
        group_id = await self._rollouts.submit(row, size=repeats or self._repeats, group_id=str(index))
        return list((await self._rollouts._ended(group_id)).outcomes)

    async def run_all(self) -> None:
        """Run every row, as many at once as the concurrency allows."""
        rollouts, submitted = self._rollouts, self._rollouts.submitted()
        rows = ((index, row) for index, row in self.rows() if submitted.get(str(index)) != self._repeats)

        async def submit_in_turn() -> None:
            while True:
                await rollouts.wait_for_room()
                if (entry := next(rows, None)) is None:
                    return
                await rollouts.submit(entry[1], size=self._repeats, group_id=str(entry[0]))

        async with background_tasks(wait=True) as tasks:
            for _ in range(_SUBMITTERS):
                tasks.start_soon(submit_in_turn)
        await rollouts.wait_until_idle()
