"""Checks a row or a fork, and queues its group."""

from collections.abc import Mapping
from typing import Any

from gym_adapters.environments.session import forks_can_share_state
from gym_adapters.limits import check_positive
from gym_adapters.scheduling.loading import load_fork
from gym_adapters.scheduling.run import Run
from gym_adapters.storage.store import PendingWrite
from gym_core import InputError, strict_json
from gym_core.rollout.forks import Fork
from gym_core.rollout.task import Task


def queue(
    run: Run,
    row: Mapping[str, Any],
    size: int,
    group_id: str | None,
    environment: str,
    timeout: float | None,
    fork: Fork | None = None,
) -> tuple[str, PendingWrite]:
    """Returns the group's id, and the write that makes it durable."""
    run.check_usable()
    try:
        stored = strict_json.loads(strict_json.dumps(row))
    except (TypeError, ValueError) as error:
        raise InputError(f"A row must hold only JSON values: {error}.") from None
    check_positive(timeout=1 if timeout is None else timeout)
    if environment not in run.environments:
        names = ", ".join(filter(None, run.environments))
        remedy = f"Give environment= as one of: {names}." if names else "This run has one, so leave it out."
        raise InputError(f"There is no environment {environment!r:.60}. {remedy}" if environment else remedy)
    if fork and (max_steps := run.shard.services.settings.max_steps) and fork.turn >= max_steps:
        raise InputError(f"Max steps is {max_steps}, and counts the prefix too. Raise it to fork at turn {fork.turn}.")
    task = Task.from_row(stored)
    run.environments[environment].check(task)
    run.check_tools(task.params.get("tools"))
    group_id, changes = run.groups.submit(
        stored, size, group_id, environment, timeout, keeps_steps=run.options.keep_steps, fork=fork
    )
    commit = run.store.write(changes)
    run.scheduler.dispatch()
    return group_id, commit


async def queue_fork(
    run: Run, rollout_id: str, turn: int, size: int, group_id: str | None, timeout: float | None
) -> tuple[str, PendingWrite]:
    def copies_state(environment: str) -> bool:
        return forks_can_share_state(run.environments[environment])

    run.check_usable()
    row, environment, fork = await load_fork(run.scheduler, rollout_id, turn, group_id, copies_state)
    return queue(run, row, size, group_id, environment, timeout, fork)
