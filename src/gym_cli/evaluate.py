"""`gym eval`: run and prepare."""

import os
import re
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
    resources_url: Annotated[str | None, Option(metavar="URL", help="A NeMo Gym resources server.")] = None,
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
    judge: Annotated[
        list[str] | None, Option(metavar="NAME=[MODEL@]URL", help="A judge model. Its key is $GYM_JUDGE_API_KEY.")
    ] = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    max_output_tokens: options.MaxOutputTokens = None,
    num_repeats: Annotated[int, Option(min=1, metavar="N", help="Rollouts per row.")] = 1,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Run only the first N rows.")] = None,
    concurrency: Annotated[int, Option(min=1, metavar="N", help="Rollouts in flight.")] = 64,
    max_steps: Annotated[int | None, Option(min=1, metavar="N", help="Model calls per rollout.")] = None,
    step_timeout: options.StepTimeout = 600,
    max_attempts: Annotated[int, Option(min=1, metavar="N", help="Tries per rollout in one run.")] = 3,
    retry_failed: Annotated[
        Literal["resume", "resample"] | None,
        Option(help="Also retry terminal failures: from their last step, or with new samples."),
    ] = None,
    seed: options.Seed = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard the earlier run and start again.")] = False,
    allow_changes: Annotated[bool, Option("--allow-changes", help="Continue under changed settings.")] = False,
    resume: Annotated[bool, Option("--resume", help="Continue the earlier run. This is the default.")] = False,
    verbose: options.Verbose = False,
    json: options.Json = False,
) -> int:
    """Run rollouts and score them. Run the same command again to continue after a kill."""
    if sum(choice is not None for choice in (environment, benchmark, resources_url)) != 1:
        raise typer.BadParameter("give exactly one of --environment, --benchmark and --resources-url")
    if overwrite and resume:
        raise typer.BadParameter("give --overwrite or --resume, not both")
    if not results.name:
        raise typer.BadParameter("--output must name a file")
    is_own_code = environment is not None and (":" in environment or environment.endswith(".py"))
    if rows is None and (is_own_code or resources_url is not None):
        raise typer.BadParameter("this environment has no rows of its own; give --input ROWS.jsonl")
    judges = [_parsed_judge(text) for text in judge or []]
    output.reserve_stdout()
    output.set_verbose(verbose)

    from gym_adapters import ResourcesServer
    from gym_adapters.engines import OpenAIEngine
    from gym_adapters.engines.choose import choose_engine
    from gym_adapters.runtime.collection import Collection
    from gym_adapters.storage.outputs import Outputs
    from gym_adapters.workspace.bundled import Workload
    from gym_adapters.workspace.code import load, source_digest
    from gym_cli.watch import run_and_report
    from gym_core import InputError
    from gym_core.model_call import without_nulls

    code, name = environment, None
    if resources_url is None and not is_own_code:
        workload = (
            Workload("environment", environment) if environment is not None else Workload("benchmark", benchmark or "")
        )
        code, name = workload.resources, workload.name
        if rows is None and not (rows := workload.rows).exists():
            raise InputError(f"{rows} is not there yet. Run: gym eval prepare --benchmark {name}")
    assert rows is not None
    resources = load(code) if code else ResourcesServer(resources_url or "")
    settings = {
        "agent": agent and load(agent),
        "judges": {n: OpenAIEngine(url, m, api_key=os.environ.get("GYM_JUDGE_API_KEY")) for n, m, url in judges},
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
        engine=choose_engine(
            engine, model, model_url or [], api_key=model_api_key, tokenizer=tokenizer, needs_ids=capture_tokens
        ),
        input=rows,
        outputs=Outputs(
            results, name or (code.rpartition(":")[2] if code else resources.name), capture_tokens=capture_tokens
        ),
        limit=limit,
        repeats=num_repeats,
        overwrite=overwrite,
        bind={f"{part} source": source_digest(spec) for part, spec in sources.items() if spec and ":" in spec},
        options=without_nulls(settings),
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


def _parsed_judge(text: str) -> tuple[str, str | None, str]:
    parts = re.fullmatch(r"([^=]+)=(?:(.+?)@)??(https?://.+)", text)
    if parts is None:
        raise typer.BadParameter("--judge must look like NAME=URL or NAME=MODEL@URL")
    return parts[1], parts[2], parts[3]
