"""Finding the tasks of recorded rollouts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gym_adapters.rows import check_rows, read_rows
from gym_adapters.workspace.workloads import Workload
from gym_core.manifest.prompts import Prompt, has_input
from gym_core.rollout.results import Tasks
from gym_core.rollout.task import Task


def tasks_for(rollouts: Path, given: Path | None, workload: Workload | None) -> Tasks | None:
    """Our results hold their whole task. NeMo Gym's need its file of inputs, or else the workload's own rows."""
    beside = rollouts.parent / f"{rollouts.stem}_materialized_inputs.jsonl"
    prompt = workload.prompt(workload.dataset()) if workload else None
    if named := given or (beside if beside.is_file() else None):
        return Tasks([_rows(named, prompt)], are_all=True)
    if not (workload and workload.is_foreign(workload.resources_file)):
        return None
    paths = ((workload.workspace.find(each.jsonl_fpath), each) for each in workload.composition.owner.datasets)
    return Tasks(_rows(path, workload.prompt(each)) for path, each in paths if path.is_file())


def _rows(path: Path, prompt: Prompt | None) -> Iterator[Any]:
    def rendered(row: Any) -> Any:
        return prompt.applied_to(row) if prompt and not has_input(row) else row

    check_rows(path, lambda row: Task.from_row(rendered(row)))
    return (rendered(row) for _, row in read_rows(path))
