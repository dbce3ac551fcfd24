"""`gym env test --tasks`: a task's own solution must score 1, and doing nothing must score 0."""

from typing import NamedTuple

import anyio

from gym_adapters.environments.local import LocalEnvironment, LocalSession
from gym_adapters.sandboxes.harbor import HarborTasks
from gym_adapters.tasks import background_tasks
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

_AT_ONCE = 4


class TaskCheck(NamedTuple):
    name: str
    solved: float | None = None
    untouched: float | None = None
    fault: str | None = None


async def check_tasks(tasks: type[HarborTasks], rows: list[JsonObject]) -> list[TaskCheck]:
    environment, slots = LocalEnvironment(tasks), anyio.Semaphore(_AT_ONCE)
    found: dict[int, TaskCheck] = {}

    async def check(index: int, row: JsonObject) -> None:
        async with slots:
            try:
                found[index] = await _checked(LocalSession(environment, Task.from_row(row)).instance)
            except USER_ERRORS as error:
                found[index] = TaskCheck(row["task_name"], fault=f"It raised {describe(error)}")

    await environment.open()
    async with background_tasks(wait=True) as checking:
        for index, row in enumerate(rows):
            checking.start_soon(check, index, row)
    return [found[index] for index in sorted(found)]


async def _checked(task: HarborTasks) -> TaskCheck:
    name = task.task.task_name
    if not task.harbor.has_solution:
        return TaskCheck(name, fault="It has no solution/solve.sh. Add one, so that its tests can be checked.")
    async with task.afresh() as sandbox:
        await sandbox.solve()
        verdict, output = await sandbox.run_tests()
    if verdict is None:
        return TaskCheck(name, fault=f"Its tests write no reward to /logs/verifier. Their output ends: {output[-500:]}")
    async with task.afresh() as sandbox:
        without_work, _ = await sandbox.run_tests()
    # As in a run, tests that work on the solution and give no reward here have been stopped by the code under test.
    checked = TaskCheck(name, verdict["reward"], without_work["reward"] if without_work else 0.0)
    if checked.solved != 1:
        return checked._replace(
            fault=f"Its solution scores {checked.solved:g}. The tests' output ends: {output[-500:]}"
        )
    if checked.untouched != 0:
        return checked._replace(fault=f"Doing nothing scores {checked.untouched:g}. Make its tests stricter.")
    return checked
