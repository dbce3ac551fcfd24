"""`gym eval reverify`, and what `gym env test --replay` shares with it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from typer import Option

from gym_cli import options, output, seeing
from gym_cli.process import run_stoppably

if TYPE_CHECKING:
    from gym_adapters.evaluation.replay import Replay
    from gym_core.rollout.rewards import PassRule

_MOST_SHOWN = 20


class ReplayOptions(NamedTuple):
    """The flags that say what to play against."""

    name: str | None
    kind: str | None
    search_dirs: list[Path] | None
    judge: list[str] | None
    seed: int
    timeout: float
    tasks: Path | None = None
    url: str | None = None
    task_folder: Path | None = None
    images: Path | None = None
    mcp: Path | None = None

    def compared_with(self, rollouts: Path) -> dict[str, Any]:
        with self.replaying(rollouts) as (replay, _):
            return run_stoppably(replay.compare)

    @contextmanager
    def replaying(self, rollouts: Path) -> Iterator[tuple["Replay", "PassRule"]]:
        """Also gives what the manifest, if there is one, counts as a pass."""
        output.reserve_stdout()

        from gym_adapters.engines.choose import judges_from
        from gym_adapters.environments.local import LocalEnvironment
        from gym_adapters.environments.remote import ResourcesServer
        from gym_adapters.evaluation.replay import Replay, tasks_for
        from gym_adapters.user_code import is_code
        from gym_adapters.workspace.workloads import Workload
        from gym_cli.target import Launch, Target

        target = Target(environment=ResourcesServer(self.url) if self.url else None)
        workload = None
        with ExitStack() as stack:
            launch = Launch.without_a_policy(stack, self.judge, self.timeout)
            if self.task_folder:
                target.use_tasks(self.task_folder, self.images)
            elif self.name and is_code(self.name):
                target.use_code(self.name, None)
            elif self.name:
                workload = Workload.named(options.workspace_of(self.search_dirs), self.name, self.kind, launch.judges)
            tasks = tasks_for(rollouts, self.tasks, workload)
            if workload and not self.url:
                target.use_resources(workload, launch)
            if self.mcp:
                target.use_mcp(self.mcp)
            given: Any = target.environment
            replay = Replay(
                environment=given if isinstance(given, ResourcesServer) else LocalEnvironment(given),
                rollouts=rollouts,
                tasks=tasks,
                judges={} if isinstance(given, ResourcesServer) else judges_from(launch.judges),
                seed=self.seed,
                timeout=self.timeout,
                has_own_agent=bool(workload and workload.agent_file),
            )
            yield replay, workload.pass_rule if workload else target.pass_rule


def report(found: dict[str, Any]) -> int:
    different, path = found["different"], found["rollouts_path"]
    lines = [f"{path}:{each['line']}: {each['summary']}" for each in different[:_MOST_SHOWN]]
    if len(different) > _MOST_SHOWN:
        lines.append("--json lists them all.")
    count = found["rollouts"]
    ending = f"{count - len(different)} of {count} rollouts give their recorded observations and reward."
    output.result("\n".join([*lines, ending]), {"ok": not different, **found})
    return 1 if different else 0


def reverify(
    rollouts: Annotated[
        Path, Option(metavar="ROLLOUTS.jsonl", help="Results, ours or NeMo Gym's. They stay as they are.")
    ],
    results: Annotated[Path, Option("--output", "-o", metavar="OUT.jsonl", help="A new file for the new scores.")],
    environment: Annotated[str | None, Option(metavar="NAME|FILE.py:Class", help="What scores them now.")] = None,
    benchmark: Annotated[str | None, Option(metavar="NAME", help="Or a benchmark.")] = None,
    resources_url: options.ResourcesUrl = None,
    task_folder: options.Tasks = None,
    images: options.Images = None,
    mcp: options.Mcp = None,
    tasks: options.RecordedTasks = None,
    judge: options.Judges = None,
    seed: options.RecordedSeed = 0,
    pass_threshold: seeing.PassThreshold = None,
    concurrency: Annotated[int, Option(min=1, metavar="N", help="Rollouts in flight.")] = 16,
    step_timeout: options.StepTimeout = 600,
    force: Annotated[bool, Option("--force", help="Score a session even if it may not be the recorded one.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output of an earlier reverify.")] = False,
    search_dir: options.SearchDirs = None,
    verbose: options.Verbose = False,
    json: options.Json = False,
) -> int:
    """Score recorded rollouts with today's verifier. One that has state gets the tool calls played first."""
    from gym_adapters.user_code import is_code

    name, kind = (environment, "environment") if benchmark is None else (benchmark, "benchmark")
    has_one_source = bool(task_folder) != bool(name or resources_url) and not (environment and benchmark)
    if not has_one_source or (resources_url and is_code(name or "")):
        raise typer.BadParameter("give one of --environment, --benchmark, --tasks and --resources-url")
    if not results.name:
        raise typer.BadParameter("--output must name a file")
    output.set_verbose(verbose)

    from attrs import asdict

    from gym_adapters.storage.outputs import Outputs
    from gym_cli.summary import score_rows

    label = task_folder.resolve().name if task_folder else (name or "resources_server").rpartition(":")[2]
    outputs = Outputs(results, label)
    outputs.check_are_new([rollouts, *filter(None, [tasks])], overwrite=overwrite)
    source = ReplayOptions(
        name, kind, search_dir, judge, seed, step_timeout, tasks, resources_url, task_folder, images, mcp
    )
    with source.replaying(rollouts) as (replay, pass_rule):
        outputs.tally.pass_rule = pass_rule.with_threshold(pass_threshold)
        replay.concurrency = concurrency
        found = run_stoppably(partial(replay.reverify, outputs, force=force))
    summary = outputs.tally.summary()
    paths = {key: str(path) for key, path in outputs.paths.items() if path.exists()}
    how = "stateless" if found["reverify_mode"] == "stateless" else "not stateless, so its steps were played first"
    rows = [
        *score_rows(summary),
        ("Changed", f"{found['rewards_changed']} rewards"),
        ("Forced", found["forced"] and f"{found['forced']} were scored although their observations have changed"),
        ("Verifier", how),
        ("Results", paths["results"] + (f"; failures in {paths['failures']}" if summary.failed else "")),
    ]
    output.result(output.table(rows), asdict(summary) | found | {"paths": paths})
    return 1 if summary.failed else 0
