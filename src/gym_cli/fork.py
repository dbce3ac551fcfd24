"""`gym eval fork`: `gym eval run`, on one recorded rollout from one of its turns."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from typer import Argument, Option

from gym_core.errors import InputError

if TYPE_CHECKING:
    from gym_core.rollout.forks import Fork

PASSES_OPTIONS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
DEFAULT_SIZE = 4
_ENVIRONMENT = "_ng_environment_server"


class ForkedRun(NamedTuple):
    """What takes the place of a run's input."""

    source: Path
    row: dict[str, Any]
    fork: "Fork"
    seed: int
    environment: str


def fork(
    context: typer.Context,
    results: Annotated[Path, Argument(metavar="OUT.jsonl", help="The results of a run.")],
    rollout_id: Annotated[str, Argument(metavar="ID", help="A task's index and a rollout's, as in 3-0.")],
    turn: Annotated[int, Option(min=0, metavar="N", help="The model call to make afresh, from 0.")],
) -> Any:
    """Run a rollout again from one of its turns, 4 times or --num-repeats.

    After OUT.jsonl and ID, give the options of `gym eval run` for its environment and a model, and a new --output.
    """
    commands: Any = context.parent
    run = commands.command.commands["run"]
    forked = _forked_run(results, rollout_id, turn)
    with run.make_context("fork", context.args, parent=context.parent, obj=forked) as inner:
        return run.invoke(inner)


def _forked_run(results: Path, rollout_id: str, turn: int) -> ForkedRun:
    from gym_adapters.rows import read_results
    from gym_core.rollout.forks import Fork
    from gym_core.rollout.outcome import rollout_id_of
    from gym_core.rollout.results import indices_in, is_index, seed_of, task_of

    for line, result in read_results(results):
        if not (isinstance(result, dict) and is_index(result.get("_ng_task_index")) and _ENVIRONMENT in result):
            raise InputError(
                f"{results}, line {line}: it does not say its task's index and its environment, so a fork could face "
                "another problem. Give the results of `gym eval run`."
            )
        if rollout_id_of(*indices_in(result, 0)) == rollout_id:
            task = task_of(result)
            row = {name: value for name, value in task.row.items() if not name.startswith("_ng_")}
            beginning = Fork.of_result(rollout_id, task.input, result["response"]["output"], turn)
            return ForkedRun(results, row, beginning, seed_of(result, 0), result[_ENVIRONMENT])
    raise InputError(
        f"{results} has no result {rollout_id!r:.60}. Give its _ng_task_index and _ng_rollout_index, as in 3-0. "
        "A rollout that failed has no result to fork."
    )
