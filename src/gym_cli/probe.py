"""`gym env probe`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gym_cli import options, output


def probe(
    name: Annotated[str, Argument(metavar="NAME|FILE.py:Class", help="A name that `gym list` shows, or a class.")],
    results: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.jsonl", help="Nothing is left there.")
    ] = None,
    rows: Annotated[Path | None, Option("--input", "-i", metavar="ROWS.jsonl", help="If not the workload's.")] = None,
    dataset: options.Dataset = None,
    kind: options.Kind = None,
    resources_url: options.ResourcesUrl = None,
    model: options.Model = None,
    model_url: options.ModelUrls = None,
    model_api_key: options.ApiKey = None,
    engine: options.EngineName = "auto",
    tokenizer: options.Tokenizer = None,
    capture_tokens: Annotated[bool, Option("--capture-tokens", help="The run will need token ids.")] = False,
    judge: options.Judges = None,
    timeout: options.Timeout = 120,
    search_dir: options.SearchDirs = None,
    verbose: options.Verbose = False,
    json: options.Json = False,
) -> int:
    """Check that a run with these options would start: the model, the judges, one session and the output."""
    from gym_adapters.user_code import is_code

    if is_code(name) and (rows is None or resources_url):
        raise typer.BadParameter("a class needs --input ROWS.jsonl, and takes no --resources-url")
    if results and not results.name:
        raise typer.BadParameter("--output must name a file")
    output.reserve_stdout()
    output.set_verbose(verbose)

    from gym_adapters import EpisodeServer, ResourcesServer
    from gym_adapters.engines.choose import choose_engine, judges_from
    from gym_adapters.environments.parts import environment_of
    from gym_adapters.evaluation.probes import Probed, Probes
    from gym_adapters.runtime.agent import StockAgent
    from gym_adapters.storage.outputs import Outputs
    from gym_adapters.workspace.roots import Workspace
    from gym_adapters.workspace.workloads import Workload
    from gym_cli.process import run_stoppably
    from gym_cli.target import Launch, Target

    target = Target(rows=rows, results=results, environment=ResourcesServer(resources_url) if resources_url else None)
    found: list[Probed] = []
    with ExitStack() as stack:
        launch = Launch.without_a_policy(stack, judge, timeout)
        launch.engine, launch.api_key = options.engine_flags(engine, model, model_url, tokenizer), model_api_key
        if is_code(name):
            target.use_code(name, None)
        else:
            workload = Workload.named(Workspace(search_dir or ()), name, kind, launch.judges)
            if workload.locked:
                swapped = "; ".join(target.swapped_in(workload))
                found.append(Probed("lock", "failed" if swapped else "passed", swapped or "nothing has changed"))
            target.use_rows(workload, dataset)
            if workload.agent_file is None or workload.loads_here(workload.agent_file):
                target.agent = workload.agent()
            else:
                found.append(
                    Probed("agent", "skipped", "it is a server of its own, so only a run checks it and its needs")
                )
            if not resources_url:
                target.use_resources(workload, launch)
        assert target.environment and target.rows
        environment = environment_of(target.environment)
        assert not isinstance(environment, EpisodeServer)
        probes = Probes(
            environment=environment,
            agent=target.agent or StockAgent,
            engine=choose_engine(
                engine, model, model_url or [], needs_ids=capture_tokens, api_key=model_api_key, tokenizer=tokenizer
            ),
            judges=judges_from(launch.judges),
            rows=target.rows,
            render=target.render or (lambda row: row),
            outputs=Outputs(results, "") if results else None,
            needs_token_ids=capture_tokens,
            timeout=timeout,
        )
        found += run_stoppably(probes.run)
    failed = [each.probe for each in found if each.verdict == "failed"]
    lines = output.table(((each.verdict, f"{each.probe}: {each.detail}") for each in found), 9)
    ending = f"{name} is not ready: {', '.join(failed)}." if failed else f"{name} is ready."
    output.result(f"{lines}\n{ending}", {"ok": not failed, "probes": [each._asdict() for each in found]})
    return 1 if failed else 0
