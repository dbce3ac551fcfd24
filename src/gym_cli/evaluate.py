"""`gym eval`: run, and the list of its commands."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from gym_cli import export, fork, options, output, prepare, replay, seeing

app = typer.Typer(help="Run rollouts, look at them, score them again, and prepare benchmarks.", rich_markup_mode=None)

_STOP_SECONDS = 1.3  # Leaves time to close the journal within the 2 s that a signal allows.


@app.command()
def run(
    context: typer.Context,
    results: Annotated[
        Path, Option("--output", "-o", metavar="OUT.jsonl", help="Results. The journal goes beside it.")
    ],
    environment: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE.py:Class",
            help="An environment that `gym list` shows, a class, gymnasium:ID, textarena:ID or openenv:URL.",
        ),
    ] = None,
    benchmark: Annotated[str | None, Option(metavar="NAME", help="A benchmark that `gym list` shows.")] = None,
    mcp: options.Mcp = None,
    tasks: options.Tasks = None,
    images: options.Images = None,
    resources_url: options.ResourcesUrl = None,
    agent_url: Annotated[str | None, Option(metavar="URL", help="An agent server, which runs the rollouts.")] = None,
    environment_url: Annotated[
        str | None, Option(metavar="URL", help="An environment server, which runs the rollouts.")
    ] = None,
    rows: Annotated[
        Path | None,
        Option(
            "--input",
            "-i",
            metavar="FILE|DIR|hf:NAME",
            help="Tasks, if not the workload's own: JSON Lines, Parquet, CSV, TSV or a Hugging Face dataset.",
        ),
    ] = None,
    input_config: Annotated[str | None, Option(metavar="NAME", help="Of a Hugging Face dataset.")] = None,
    input_split: Annotated[str | None, Option(metavar="NAME", help="Of a Hugging Face dataset.")] = None,
    prompt_field: Annotated[
        str | None, Option(metavar="NAME", help="The field that holds the prompt, if not `prompt` or `messages`.")
    ] = None,
    dataset: options.Dataset = None,
    search_dir: options.SearchDirs = None,
    agent: Annotated[
        str | None, Option(metavar="FILE.py:Class", help="Your agent, in place of the stock loop.")
    ] = None,
    harness: Annotated[
        str | None,
        Option(metavar="NAME|COMMAND", help="For a sandbox: mini-swe-agent, codex, or a command to run there."),
    ] = None,
    model: options.Model = None,
    model_url: options.ModelUrls = None,
    model_api_key: options.ApiKey = None,
    engine: options.EngineName = "auto",
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    capture_tokens: Annotated[bool, Option("--capture-tokens", help="Write training rows beside the results.")] = False,
    judge: options.Judges = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    max_output_tokens: options.MaxOutputTokens = None,
    top_k: options.TopK = None,
    min_p: options.MinP = None,
    stop: options.Stop = None,
    stop_token_id: options.StopTokenIds = None,
    reasoning_effort: options.ReasoningEffort = None,
    keep_reasoning: options.KeepReasoning = False,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    extra_body: options.ExtraBody = None,
    num_repeats: Annotated[
        int | None, Option(min=1, metavar="N", help="Rollouts per row: the dataset's, or 1.")
    ] = None,
    shuffle: Annotated[bool, Option("--shuffle", help="Order the rows by --seed, before --limit.")] = False,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Run only the first N rows.")] = None,
    concurrency: Annotated[int, Option(min=1, metavar="N", help="Rollouts in flight.")] = 64,
    executor: Annotated[
        Literal["local", "ray"], Option(help="Where the workers run: on this machine, or on Ray.")
    ] = "local",
    workers: Annotated[int | None, Option(min=1, metavar="N", help="Processes that run whole rollouts.")] = None,
    isolate: Annotated[bool, Option("--isolate", help="Run each session in a process of its own.")] = False,
    isolate_memory: Annotated[int | None, Option(min=1, metavar="MIB", help="The most that each may use.")] = None,
    max_steps: options.MaxSteps = None,
    step_timeout: options.StepTimeout = 600,
    outage_timeout: options.OutageTimeout = 1800,
    show_tool_errors: options.ShowToolErrors = False,
    max_attempts: options.MaxAttempts = 3,
    retry_failed: Annotated[
        Literal["resume", "resample"] | None,
        Option(help="Also retry terminal failures: from their last step, or with new samples."),
    ] = None,
    seed: options.Seed = 0,
    pass_threshold: seeing.PassThreshold = None,
    by: seeing.By = None,
    prices: seeing.TokenPrices = None,
    max_tokens_total: Annotated[
        int | None, Option(min=1, metavar="N", help="Stop, resumably, once the model has read and written so many.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard the earlier run and start again.")] = False,
    allow_changes: Annotated[bool, Option("--allow-changes", help="Continue under changed settings.")] = False,
    allow_mismatch: options.AllowMismatch = False,
    resume: Annotated[bool, Option("--resume", help="Continue the earlier run. This is the default.")] = False,
    checkpoint_dir: Annotated[
        Path | None,
        Option(metavar="DIR", help="Checkpoints, also at s3://, gs:// or az://. SIGUSR1 and SIGTERM save one."),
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
    from gym_adapters.foreign.loading import is_foreign
    from gym_adapters.user_code import is_code

    forked: fork.ForkedRun | None = context.obj
    run_url = agent_url if environment_url is None else environment_url
    if forked and (rows or dataset or limit or run_url or seed not in (0, forked.seed)):
        raise typer.BadParameter(
            "a fork has its parent's task and seed, and runs here: "
            "leave out --input, --dataset, --limit, --seed and an agent's URL"
        )
    if forked and (shuffle or prompt_field):
        raise typer.BadParameter("a fork has its parent's row: leave out --shuffle and --prompt-field")
    if forked and results.resolve() == forked.source.resolve():
        raise typer.BadParameter("--output names the results that are forked; give a new file")
    seed = forked.seed if forked else seed
    is_served = run_url or resources_url
    code = environment if environment is not None and is_code(environment) else None
    name = benchmark if environment is None or code else environment
    sources = [each for each in (environment, benchmark, tasks) if each is not None]
    if len(sources) > 1 or ((code or tasks) and is_served) or not (sources or is_served):
        raise typer.BadParameter(
            "give exactly one of --environment, --benchmark and --tasks, or a server's URL, such as --resources-url"
        )
    if (tasks and (rows or dataset)) or (images and not tasks):
        raise typer.BadParameter("--images goes with --tasks, and --input and --dataset do not")
    if harness is not None and (agent or run_url or not harness.strip()):
        raise typer.BadParameter("--harness takes a name or a command, in place of --agent or an agent's URL")
    own = {"--agent": agent, "--model": model, "--tokenizer": tokenizer, "--max-steps": max_steps}
    own |= {"--show-tool-errors": show_tool_errors, "--chat-template": chat_template is not None}
    own["--judge"] = None if name else len(judge or ())  # A workload's config may be incomplete without one.
    own["--engine"] = engine != "auto"
    given = [flag for flag, value in own.items() if value]
    if run_url and given:
        raise typer.BadParameter(f"the servers run the rollouts, so give {given[0]} to them and not here")
    if run_url and capture_tokens and not model_url:
        raise typer.BadParameter("--capture-tokens needs --model-url, the policy server that holds the tokens")
    if checkpoint_dir is None and (checkpoint_every or participant):
        raise typer.BadParameter("--checkpoint-every and --participant need --checkpoint-dir")
    if executor == "ray" and workers is None:
        raise typer.BadParameter("--executor ray needs --workers N")
    if isolate_memory and not isolate:
        raise typer.BadParameter("--isolate-memory needs --isolate")
    if overwrite and resume:
        raise typer.BadParameter("give --overwrite or --resume, not both")
    if not results.name:
        raise typer.BadParameter("--output must name a file")
    verifiers = code.removeprefix("verifiers:") if code and code.startswith("verifiers:") else None
    if verifiers is not None and (agent or harness or max_steps or isolate or dataset):
        raise typer.BadParameter(
            "verifiers runs its own loop on its own tasks: leave out --agent, --harness, --max-steps, --isolate "
            "and --dataset"
        )
    makes_problems = bool(code and is_foreign(code) and not (rows or dataset or forked))
    if makes_problems and (limit is None or shuffle):
        raise typer.BadParameter("this environment makes its problems from --seed; give --limit N, and no --shuffle")
    if (
        name is None
        and tasks is None
        and not (forked or makes_problems or verifiers is not None)
        and (rows is None or dataset)
    ):
        raise typer.BadParameter("this environment has no rows of its own; give --input ROWS.jsonl")
    judges, token_prices = options.parsed_judges(judge), seeing.parsed_prices(prices)
    sampling = options.sampling_of(
        temperature=temperature,
        top_p=top_p,
        max_output_tokens=max_output_tokens,
        top_k=top_k,
        min_p=min_p,
        stop=stop,
        stop_token_ids=stop_token_id,
        reasoning_effort=reasoning_effort,
        keep_reasoning=keep_reasoning,
        chat_template_kwargs=chat_template_kwargs,
        extra_body=extra_body,
    )
    template = options.template_in(chat_template)
    output.reserve_stdout()
    output.set_verbose(verbose)

    from gym_adapters import EpisodeServer, ProcessExecutor, ResourcesServer
    from gym_adapters.engines.choose import choose_engine, judges_from
    from gym_adapters.evaluation.collection import Collection
    from gym_adapters.evaluation.series import Series
    from gym_adapters.rows import GeneratedRows
    from gym_adapters.rows.choose import choose_rows
    from gym_adapters.storage.outputs import Outputs, RunFiles
    from gym_adapters.user_code import source_digest
    from gym_cli.target import Launch, Target
    from gym_cli.watch import run_and_report
    from gym_core.identity import digest
    from gym_core.model_call import without_nulls
    from gym_core.rollout.metrics import Tally
    from gym_core.rollout.task import PARAMS

    target = Target(rows=rows, results=results, repeats=num_repeats, max_steps=max_steps, allow_mismatch=allow_mismatch)
    series = Series(checkpoint_dir, checkpoint_every, checkpoint_timeout) if checkpoint_dir else None
    checkpoint_root = series and series.root_for_servers(results.parent)
    participants = list(participant or ())
    policy = None
    if run_url:
        target.environment = EpisodeServer(run_url, resources_url=resources_url)
        target.name = target.environment.name
    elif resources_url:
        target.environment = ResourcesServer(resources_url)
        target.name = target.environment.name
    if verifiers is None:
        target.use_code(code, agent)
    else:
        target.use_verifiers(verifiers, 1 if forked else limit)

    timeouts = {"--step-timeout": step_timeout, "--outage-timeout": outage_timeout}
    policy_flags = {"--store": RunFiles(results).policy_store, "--seed": seed, **timeouts}
    with ExitStack() as stack:
        if tasks:
            target.use_tasks(tasks, images)
        if harness:
            target.use_harness(harness)
        if name is not None:
            launch = Launch(
                stack=stack,
                engine=options.engine_flags(engine, model, model_url, tokenizer, chat_template),
                api_key=model_api_key,
                judges=judges,
                resources_flags={"--judge": judge, "--checkpoint-root": checkpoint_root, **timeouts},
                policy_flags=policy_flags | options.sampling_flags(sampling),
            )
            kind = "benchmark" if environment is None else "environment"
            target.use_workload(name, kind, dataset, search_dir or [], launch)
        if mcp:
            target.use_mcp(mcp)
        if forked:
            target.use_fork(forked, num_repeats or fork.DEFAULT_SIZE, allow_changes=allow_changes)
        if show_tool_errors:
            if not isinstance(target.environment, ResourcesServer):
                raise typer.BadParameter("--show-tool-errors is for a resources server whose tools this run calls")
            target.environment.show_tool_errors = True
            target.bind["show tool errors"] = True
        if target.policy_url:
            participants.append(target.policy_url)
            judges = {}
            if template:  # That server takes any change, and leaves it to this run's journal to refuse one.
                target.bind["chat template"] = digest(template)[:12]
        elif run_url:
            participants += [*(model_url or []), *(url for url in (agent_url, resources_url) if url and checkpoint_dir)]
            judges = {}
        else:
            policy = choose_engine(
                engine,
                model,
                model_url or [],
                api_key=model_api_key,
                tokenizer=tokenizer,
                needs_ids=capture_tokens,
                chat_template=template,
            )
        if engine == "scripted" and model and ":" in model:
            target.bind["model source"] = source_digest(Path(model.rpartition(":")[0]))
        settings: dict[str, object] = {
            "agent": target.agent,
            "judges": judges_from(judges),
            "sampling": sampling,
            "capture_tokens": capture_tokens,
            "seed": seed,
            "concurrency": concurrency,
            "max_steps": target.max_steps,
            "step_timeout": step_timeout,
            "outage_timeout": outage_timeout,
            "stop_timeout": _STOP_SECONDS,
            "max_attempts": max_attempts,
            "max_tokens_total": max_tokens_total,
            "retry_failed": retry_failed,
            "allow_changes": allow_changes,
            "allow_mismatch": allow_mismatch,
        }
        if isolate:
            settings["executor"] = ProcessExecutor(memory_mib=isolate_memory)
        settings["workers"] = workers
        if workers and executor == "ray":
            from gym_adapters.integrations.ray import RayExecutor

            # A model in this process stays here with the agents' loops, and only the sessions go to the cluster.
            keeps_loops = getattr(policy, "holds_its_model", False) and not isolate
            settings |= {"workers": None, "executor" if keeps_loops else "workers": RayExecutor(workers)}
        target.check_harness(is_in_this_process="executor" not in settings)
        given_rows = target.rows or GeneratedRows("problems", lambda number: {PARAMS: {"input": []}, "problem": number})
        assert target.environment
        outputs = Outputs(results, target.name, capture_tokens=capture_tokens, seed=seed)
        outputs.mismatches += target.mismatches
        pass_rule = target.pass_rule.with_threshold(pass_threshold)
        outputs.tally = Tally(pass_rule=pass_rule, prices=token_prices, by=by or ())
        collection = Collection(
            environment=target.environment,
            engine=policy,
            input=choose_rows(given_rows, config=input_config, split=input_split, prompt_field=prompt_field),
            prompt_field=prompt_field,
            render=target.render,
            driver=target.driver,
            fork=forked.fork if forked else None,
            outputs=outputs,
            shuffle=shuffle,
            limit=limit,
            repeats=target.repeats or 1,
            overwrite=overwrite,
            bind=target.bind | ({"mismatches": target.mismatches} if target.mismatches else {}),
            options=without_nulls(settings),
            series=series,
            participants=participants,
            own_policy=target.policy_url,
            may_take_part=environment_url if run_url else resources_url or target.resources_url,
        )
        return run_and_report(collection)


for command in (
    prepare.prepare,
    seeing.status,
    seeing.report,
    seeing.show,
    seeing.compare,
    export.export,
    replay.reverify,
):
    app.command()(command)
app.command(context_settings=fork.PASSES_OPTIONS_ON)(fork.fork)
