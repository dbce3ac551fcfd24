"""`gym env`: test, publish and schema, and the list of its commands."""

import json as json_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from gym_cli import init, options, output, probe, replay, start, trust, validate

app = typer.Typer(
    help="Make, validate, test and publish environments.",
    epilog=options.PROFILES,
    rich_markup_mode=None,
)
app.command(epilog=options.PROFILES)(init.init)
app.command(epilog=options.PROFILES)(validate.validate)


@app.command()
def test(
    name: options.OptionalWorkload = None,
    resources_server: Annotated[str | None, Option(metavar="NAME", help="A server alone, with no manifest.")] = None,
    task_folder: options.Tasks = None,
    images: options.Images = None,
    kind: options.Kind = None,
    update_expected: Annotated[
        bool, Option("--update-expected", help="Write the observed rewards into the cases.")
    ] = False,
    rollouts: Annotated[
        Path | None, Option("--replay", metavar="ROLLOUTS.jsonl", help="Play these results instead, and show changes.")
    ] = None,
    tasks: options.RecordedTasks = None,
    judge: options.Judges = None,
    seed: options.RecordedSeed = 0,
    timeout: options.Timeout = 120,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> int:
    """Validate, run the verifier on its cases, and check that they give the same when they are interrupted."""
    if sum(each is not None for each in (name, resources_server, task_folder)) != 1:
        raise typer.BadParameter("give one of NAME, --resources-server and --tasks")
    if name and not kind and Path("tasks", name, "task.toml").is_file():
        task_folder = Path("tasks", name)
    if task_folder:
        if rollouts or update_expected or tasks or judge or seed:
            raise typer.BadParameter("a task in Harbor's format is checked with no other option but --images")
        return _test_tasks(task_folder, images)
    if (rollouts and update_expected) or (not rollouts and (tasks or judge or seed)):
        raise typer.BadParameter("--input, --judge and --seed go with --replay, and --update-expected does not")
    if rollouts:
        name = name or f"resources_servers/{resources_server}"
        source = replay.ReplayOptions(name, kind, search_dir, judge, seed, timeout, tasks)
        return replay.report(source.compared_with(rollouts))

    from gym_adapters.workspace import onboarding

    if name is None:
        workspace = options.workspace_of(search_dir)
        report = onboarding.test_server(workspace, resources_server or "", update=update_expected, timeout=timeout)
    else:
        validation = validate.validated(name, kind, search_dir)
        report = onboarding.test_workload(validation, update=update_expected, timeout=timeout)
    lines = [
        *map(_case_line, report["cases"]),
        f"{'sentinel':<16}{report['sentinel']['verdict']}: {report['sentinel']['detail']}",
        f"The verifier of {report['name']} passes its {len(report['cases'])} cases.",
    ]
    output.result("\n".join(lines), report)
    return 0


@app.command()
def publish(
    name: options.Workload,
    kind: options.Kind = None,
    timeout: options.Timeout = 120,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> None:
    """Validate, test, refuse placeholders, and confirm that the catalog finds it. Nothing is written or sent."""
    from gym_adapters.workspace import onboarding
    from gym_adapters.workspace.catalog import manifest_named
    from gym_adapters.workspace.validation import validate_manifest

    workspace = options.workspace_of(search_dir)
    validation = validate_manifest(workspace, manifest_named(workspace, name, kind))
    try:
        report = onboarding.publish(workspace, validation, timeout=timeout)
    finally:
        validate.warn(validation)
    status = f" as {report['status']}" if report["status"] else ""
    output.result(f"{name} {report['version']} is in the catalog{status}. Commit its files to share it.", report)


app.command()(trust.certify)
app.command()(trust.lock)
app.command()(trust.release)
app.command()(trust.index)
app.command()(validate.backfill)
app.command()(start.install)
app.command()(probe.probe)
app.command()(start.start)


@app.command()
def schema(json: options.Json = False) -> None:
    """Print the JSON Schema of manifest.yaml, for editors."""
    from gym_core.manifest.model import json_schema

    document = json_schema()
    output.result(json_module.dumps(document, indent=1), document)


def _test_tasks(folder: Path, images: Path | None) -> int:
    import anyio

    from gym_adapters.evaluation.task_check import check_tasks
    from gym_adapters.sandboxes.harbor import harbor_tasks

    checks = anyio.run(check_tasks, *harbor_tasks(folder, images=images))
    lines = [f"{each.name}: {each.fault or 'its solution scores 1, and doing nothing scores 0.'}" for each in checks]
    passed = sum(each.fault is None for each in checks)
    lines.append(f"{passed} of {output.counted(len(checks), 'task')} passed.")
    output.result("\n".join(lines), {"passed": passed, "tasks": [each._asdict() for each in checks]})
    return int(passed < len(checks))


def _case_line(case: dict[str, Any]) -> str:
    found = ", ".join(map(str, case["observed_rewards"])) or ("refused" if case["kind"] == "malformed" else "skipped")
    updated = f" (updated from {case['updated_from']})" if "updated_from" in case else ""
    return f"{case['kind']:<16}{case['name']}: {found}{updated}"
