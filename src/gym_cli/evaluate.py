"""`gym eval`: run and prepare."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from gym_cli import options, output

app = typer.Typer(help="Run rollouts and prepare benchmarks.", rich_markup_mode=None)

_STOP_SECONDS = 1.3  # Leaves time to close the journal within the 2 s that a signal allows.


@app.command()
def run(
    results: Annotated[
        Path, Option("--output", "-o", metavar="OUT.jsonl", help="Results. The journal goes beside it.")
    ],
    environment: Annotated[
        str | None, Option(metavar="NAME|FILE.py:Class", help="A bundled environment, or yours.")
    ] = None,
    benchmark: Annotated[str | None, Option(metavar="NAME", help="A bundled benchmark.")] = None,
    resources_url: Annotated[str | None, Option(metavar="URL", help="A resources server, ours or NeMo Gym's.")] = None,
    agent_url: Annotated[str | None, Option(metavar="URL", help="An agent server, which runs the rollouts.")] = None,
    environment_url: Annotated[
        str | None, Option(metavar="URL", help="An environment server, which runs the rollouts.")
    ] = None,
    rows: Annotated[
        Path | None, Option("--input", "-i", metavar="ROWS.jsonl", help="Tasks, if not the bundled ones.")
    ] = None,
    agent: Annotated[
        str | None, Option(metavar="FILE.py:Class", help="Your agent, in place of the stock loop.")
    ] = None,
    model: options.Model = None,
    model_url: options.ModelUrls = None,
    model_api_key: options.ApiKey = None,
    engine: options.EngineName = "auto",
    tokenizer: options.Tokenizer = None,
    capture_tokens: Annotated[bool, Option("--capture-tokens", help="Write training rows beside the results.")] = False,
    judge: options.Judges = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    max_output_tokens: options.MaxOutputTokens = None,
    num_repeats: Annotated[int, Option(min=1, metavar="N", help="Rollouts per row.")] = 1,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Run only the first N rows.")] = None,
    concurrency: Annotated[int, Option(min=1, metavar="N", help="Rollouts in flight.")] = 64,
    max_steps: options.MaxSteps = None,
    step_timeout: options.StepTimeout = 600,
    max_attempts: options.MaxAttempts = 3,
    retry_failed: Annotated[
        Literal["resume", "resample"] | None,
        Option(help="Also retry terminal failures: from their last step, or with new samples."),
    ] = None,
    seed: options.Seed = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard the earlier run and start again.")] = False,
    allow_changes: Annotated[bool, Option("--allow-changes", help="Continue under changed settings.")] = False,
    resume: Annotated[bool, Option("--resume", help="Continue the earlier run. This is the default.")] = False,
    checkpoint_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Checkpoints of the run and its servers. SIGUSR1 and SIGTERM save one.")
    ] = None,
    checkpoint_every: Annotated[
        float | None, Option(min=0.001, metavar="SECONDS", help="Also save this often.")
    ] = None,
    checkpoint_timeout: Annotated[
        float, Option(min=0.001, max=86400, metavar="SECONDS", help="For one save or restore.")
    ] = 60,
    participant: Annotated[
        list[str] | None, Option(metavar="URL", help="A further server to checkpoint. The token is $GYM_CONTROL_TOKEN.")
    ] = None,
    verbose: options.Verbose = False,
    json: options.Json = False,
) -> int:
    """Run rollouts and score them. Run the same command again to continue after a kill."""
    run_url = agent_url if environment_url is None else environment_url
    if run_url is not None:
        own = {
            "--environment": environment,
            "--benchmark": benchmark,
            "--agent": agent,
            "--model": model,
            "--tokenizer": tokenizer,
            "--judge": judge,
            "--max-steps": max_steps,
        }
        if given := [flag for flag, value in own.items() if value] + ["--engine"] * (engine != "auto"):
            raise typer.BadParameter(f"the servers run the rollouts, so give {given[0]} to them and not here")
    elif sum(choice is not None for choice in (environment, benchmark, resources_url)) != 1:
        raise typer.BadParameter(
            "give exactly one of --environment, --benchmark and --resources-url, or --agent-url or --environment-url"
        )
    if checkpoint_dir is None and (checkpoint_every or participant):
        raise typer.BadParameter("--checkpoint-every and --participant need --checkpoint-dir")
    if overwrite and resume:
        raise typer.BadParameter("give --overwrite or --resume, not both")
    if not results.name:
        raise typer.BadParameter("--output must name a file")
    is_own_code = environment is not None and (":" in environment or environment.endswith(".py"))
    is_served = resources_url is not None or run_url is not None
    if rows is None and (is_own_code or is_served):
        raise typer.BadParameter("this environment has no rows of its own; give --input ROWS.jsonl")
    judges = options.parsed_judges(judge)
    output.reserve_stdout()
    output.set_verbose(verbose)

    from gym_adapters import EpisodeServer, ResourcesServer
    from gym_adapters.control.series import Series
    from gym_adapters.engines.choose import choose_engine, judges_from
    from gym_adapters.http import server_root
    from gym_adapters.runtime.collection import Collection
    from gym_adapters.storage.outputs import Outputs
    from gym_adapters.workspace.bundled import Workload
    from gym_adapters.workspace.code import load, source_digest
    from gym_cli.watch import run_and_report
    from gym_core import InputError
    from gym_core.model_call import without_nulls

    code, name = environment, None
    if not (is_served or is_own_code):
        workload = (
            Workload("environment", environment) if environment is not None else Workload("benchmark", benchmark or "")
        )
        code, name = workload.resources, workload.name
        if rows is None and not (rows := workload.rows).exists():
            raise InputError(f"{rows} is not there yet. Run: gym eval prepare --benchmark {name}")
    assert rows is not None
    participants = participant or []
    if run_url is None:
        resources = load(code) if code else ResourcesServer(resources_url or "")
        policy = choose_engine(
            engine, model, model_url or [], api_key=model_api_key, tokenizer=tokenizer, needs_ids=capture_tokens
        )
        may_take_part = resources_url
    else:
        resources, policy, may_take_part = EpisodeServer(run_url), None, environment_url
        participants += map(server_root, model_url or [])
        participants += [url for url in (agent_url, resources_url) if url and checkpoint_dir]
        if capture_tokens and not model_url:
            raise typer.BadParameter("--capture-tokens needs --model-url, the policy server that holds the tokens")
    settings = {
        "agent": agent and load(agent),
        "judges": judges_from(judges),
        "sampling": options.sampling_of(temperature, top_p, max_output_tokens),
        "capture_tokens": capture_tokens,
        "seed": seed,
        "concurrency": concurrency,
        "max_steps": max_steps,
        "step_timeout": step_timeout,
        "stop_timeout": _STOP_SECONDS,
        "max_attempts": max_attempts,
        "retry_failed": retry_failed,
        "allow_changes": allow_changes,
    }
    sources = {"environment": code, "agent": agent, "model": model if engine == "scripted" else None}
    collection = Collection(
        environment=resources,
        engine=policy,
        input=rows,
        outputs=Outputs(
            results, name or (code.rpartition(":")[2] if code else resources.name), capture_tokens=capture_tokens
        ),
        limit=limit,
        repeats=num_repeats,
        overwrite=overwrite,
        bind={f"{part} source": source_digest(spec) for part, spec in sources.items() if spec and ":" in spec},
        options=without_nulls(settings),
        series=Series(checkpoint_dir.absolute(), checkpoint_every, checkpoint_timeout) if checkpoint_dir else None,
        participants=participants,
        may_take_part=may_take_part,
    )
    return run_and_report(collection)


@app.command()
def prepare(
    benchmark: Annotated[str, Option(metavar="NAME", help="A bundled benchmark.")],
    source: Annotated[str | None, Option(metavar="FILE|URL", help="A copy of the public data, to use instead.")] = None,
    json: options.Json = False,
) -> None:
    """Download a benchmark's data and write its rows under ./benchmarks."""
    from gym_adapters.workspace.bundled import Workload
    from gym_adapters.workspace.rows import read_rows

    path = Workload("benchmark", benchmark).prepare(source)
    count = sum(1 for _ in read_rows(path))
    output.result(f"Wrote {count} rows to {path}.", {"path": str(path), "rows": count})
