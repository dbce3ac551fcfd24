"""`gym serve`."""

import logging
import os
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from gym_cli import options, output
from gym_cli.process import allow_many_connections
from gym_core.errors import InputError, RunChangedError, SetupError, did_you_mean

_AGENT_LIMITS = ("seed", "max_steps", "step_timeout", "max_attempts", "outage_timeout", "show_tool_errors")
_SAMPLING = ("temperature", "top_p", "max_output_tokens", "top_k", "min_p", "reasoning_effort", "keep_reasoning")

app = typer.Typer(
    help="Run a component as a server. With $GYM_CONTROL_TOKEN set it takes checkpoints.", rich_markup_mode=None
)

Port = Annotated[int, Option(min=0, max=65535, metavar="P", help="0 takes any free port.")]
Host = Annotated[str, Option(metavar="ADDRESS", help="Only control routes need a key, so open it with care.")]
Instance = Annotated[str, Option(metavar="NAME", help="Its name in checkpoints.")]
Store = Annotated[Path | None, Option(metavar="FILE", help="Keeps journals and marks across restarts.")]
RunId = Annotated[str, Option(metavar="NAME", help="The run that the store belongs to.")]
Workers = Annotated[int, Option(min=1, max=256, metavar="N", help="Processes that run its code.")]
SessionTimeout = Annotated[
    float, Option(min=0.001, metavar="SECONDS", help="A session that nobody uses for so long is closed.")
]
LeaseGrace = Annotated[
    float, Option(min=0.001, metavar="SECONDS", help="Past a checkpoint's deadline, after which it resumes by itself.")
]


@app.callback(invoke_without_command=True)
def from_config(context: typer.Context) -> int | None:
    """Under NeMo Gym's launcher, the config says which server this is and gives the options' defaults."""
    if not (os.environ.get("NEMO_GYM_CONFIG_PATH") or os.environ.get("NEMO_GYM_CONFIG_DICT")):
        if context.invoked_subcommand is None:
            raise typer.BadParameter("name a kind of server, or set $NEMO_GYM_CONFIG_DICT and $NEMO_GYM_CONFIG_PATH")
        return None

    from gym_adapters.workspace.configured import Configured
    from gym_core.manifest.launching import OWN_KEY, own_options_of, unread_settings

    configured = Configured.read()
    name, kind, own = configured.instance.name, configured.kind, own_options_of(configured.instance)
    if context.invoked_subcommand not in (None, kind):
        raise InputError(f"$NEMO_GYM_CONFIG_PATH names {name}, which is of the kind {kind}. Run `gym serve` alone.")
    command = context.command.commands[kind]  # type: ignore[attr-defined]
    known = [each.name for each in command.params]
    if unknown := next((key for key in own if key not in known), None):
        hint = did_you_mean(unknown, known) or f" See `gym serve {kind} --help`."
        raise InputError(f"{name}: {OWN_KEY}.{unknown} is no option of this server.{hint}")
    configured.set_secrets()
    if unread := unread_settings(configured.instance):
        raise InputError(
            f"{name}: gym-core does not read {', '.join(unread)}, so the results would differ from the config's. "
            f"Take that out. Our own options go under {OWN_KEY}."
        )
    context.default_map = {kind: configured.options() | own}
    context.obj = configured
    if context.invoked_subcommand:
        return None
    with command.make_context(kind, [], parent=context) as inner:
        status: int = command.invoke(inner)
    return status


@app.command()
def resources(
    context: typer.Context,
    environment: Annotated[
        str, Argument(metavar="NAME|FILE.py:Class", help="A workload's name, manifest or config; or a class.")
    ],
    port: Port,
    host: Host = "127.0.0.1",
    instance: Instance = "resources",
    checkpoint_root: options.CheckpointRoot = None,
    store: Store = None,
    workers: Workers = 1,
    judge: options.Judges = None,
    step_timeout: options.StepTimeout = 600,
    outage_timeout: options.OutageTimeout = 1800,
    lease_grace: LeaseGrace = 600,
    session_timeout: SessionTimeout = 21600,
    seed: options.Seed = 0,
    verbose: options.Verbose = False,
) -> int:
    """Serve an environment's tools, state and reward."""
    _join(context, takes_part=True)

    from gym_adapters.asgi.resources import resources_app
    from gym_adapters.engines.choose import judges_from
    from gym_adapters.workspace.served import environment_from

    judges = options.parsed_judges(judge)
    served = environment_from(environment, judges, workers)
    return _serve(context, "The resources server is at {}", resources_app, served, judges=judges_from(judges))


@app.command()
def agent(
    context: typer.Context,
    port: Port,
    host: Host = "127.0.0.1",
    agent: Annotated[
        str | None, Option(metavar="FILE.py:Class", help="Your agent, in place of the stock loop.")
    ] = None,
    resources_url: Annotated[str | None, Option(metavar="URL", help="The resources server for its own /run.")] = None,
    environment: Annotated[
        str | None, Option(metavar="NAME|FILE.py:Class", help="Resources in this server, in place of a URL.")
    ] = None,
    model: options.Model = None,
    model_url: options.ModelUrls = None,
    model_api_key: options.ApiKey = None,
    engine: options.EngineName = "auto",
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    judge: options.Judges = None,
    instance: Instance = "agent",
    checkpoint_root: options.CheckpointRoot = None,
    store: Store = None,
    run_id: RunId = "",
    workers: Workers = 1,
    max_steps: options.MaxSteps = None,
    show_tool_errors: options.ShowToolErrors = False,
    step_timeout: options.StepTimeout = 600,
    outage_timeout: options.OutageTimeout = 1800,
    max_attempts: options.MaxAttempts = 3,
    lease_grace: LeaseGrace = 600,
    session_timeout: SessionTimeout = 21600,
    seed: options.Seed = 0,
    verbose: options.Verbose = False,
) -> int:
    """Serve the loop between a model and resources."""
    if resources_url is not None and environment is not None:
        raise typer.BadParameter("give --resources-url or --environment, not both")
    _join(context, takes_part=True)

    from gym_adapters.asgi.agent import agent_app
    from gym_adapters.workers.pool import backend_of
    from gym_adapters.workspace.served import agent_from, resources_from, shard_from

    judges = options.parsed_judges(judge)
    chosen = _engine_options(context, engine) | {"must_be_gated": checkpoint_root is not None}
    limits = {name: context.params[name] for name in _AGENT_LIMITS}
    loop = agent_from(agent, judges)
    if environment is not None:
        resources_from(environment, judges)  # Workers are held to the code that is loaded here.
    shards = backend_of(partial(shard_from, chosen, environment, resources_url, agent, judges, limits), workers)
    ready = "The agent server is at {}"
    return _serve(context, ready, agent_app, shards, resources_url, agent=loop)


@app.command()
def environment(
    context: typer.Context,
    port: Port,
    agent_url: Annotated[str, Option(metavar="URL", help="The agent server.")],
    resources_url: Annotated[
        str | None, Option(metavar="URL", help="The resources server. Without it, /run is relayed to the agent.")
    ] = None,
    host: Host = "127.0.0.1",
    instance: Instance = "environment",
    checkpoint_mode: Annotated[Literal["exported", "restart_only"], Option(help="Whether episodes are saved.")] = (
        "exported"
    ),
    participant_kind: Annotated[
        Literal["environment", "agent"], Option(help="What it is to a controller. NeMo RL takes only agent.")
    ] = "environment",
    checkpoint_root: options.CheckpointRoot = None,
    store: Store = None,
    run_id: RunId = "",
    workers: Workers = 1,
    step_timeout: Annotated[
        float, Option(min=0.001, metavar="SECONDS", help="For each call. The agent's whole part is one.")
    ] = 21600,
    max_attempts: options.MaxAttempts = 3,
    lease_grace: LeaseGrace = 600,
    seed: options.Seed = 0,
    verbose: options.Verbose = False,
) -> int:
    """Serve whole episodes: seed, let an agent play, verify."""
    _join(context, takes_part=resources_url is not None)

    from gym_adapters.asgi.environment import environment_app

    return _serve(context, "The environment server is at {}", environment_app, agent_url, resources_url)


@app.command()
def model(
    context: typer.Context,
    port: Port,
    host: Host = "127.0.0.1",
    store: Annotated[Path | None, Option(metavar="FILE", help="Keeps replies and tokens across restarts.")] = None,
    reuse_replies: Annotated[bool, Option("--reuse-replies", help="Answer a new attempt from saved replies.")] = False,
    external_staging: Annotated[
        bool, Option("--external-staging", help="For NeMo RL: the workers at --model-url stage the tokens.")
    ] = False,
    return_token_ids: Annotated[
        bool, Option("--return-token-ids", help="For NeMo RL: each reply carries its token ids and logprobs.")
    ] = False,
    judging: Annotated[
        bool, Option("--judging", help="It serves a judge: a reply that is empty or cut off is an error.")
    ] = False,
    run_id: RunId = "",
    allow_changes: Annotated[bool, Option("--allow-changes", help="Go on with a store of other settings.")] = False,
    model: options.Model = None,
    model_url: options.ModelUrls = None,
    model_api_key: options.ApiKey = None,
    engine: options.EngineName = "auto",
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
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
    instance: Instance = "model",
    checkpoint_root: options.CheckpointRoot = None,
    policy: Annotated[
        bool | None, Option(help="checkpoint.policy: take part in checkpoints. On with --checkpoint-root.")
    ] = None,
    generation_cuts: Annotated[
        bool | None, Option(help="checkpoint.generation_cuts: save running generations. On with the policy.")
    ] = None,
    workers: Annotated[int, Option(min=1, metavar="N", help="Only 1: repeat --model-url to spread the load.")] = 1,
    step_timeout: options.StepTimeout = 600,
    outage_timeout: options.OutageTimeout = 1800,
    lease_grace: LeaseGrace = 600,
    seed: options.Seed = 0,
    verbose: options.Verbose = False,
) -> int:
    """Serve a model to agents, capturing calls under /ng-rollout/KEY/."""
    if workers > 1:
        raise typer.BadParameter("a model server is one process, in front of engines; repeat --model-url to add some")
    plain = {name: context.params[name] for name in _SAMPLING}
    sampling = options.sampling_of(
        **plain,
        stop=stop,
        stop_token_ids=stop_token_id,
        chat_template_kwargs=chat_template_kwargs,
        extra_body=extra_body,
    )
    chosen = _engine_options(context, "openai" if external_staging and engine == "auto" else engine)
    policy = checkpoint_root is not None if policy is None else policy
    _join(context, takes_part=policy)
    if context.obj and (external_staging or return_token_ids):
        context.obj.wait_for_workers(chosen["urls"])

    from gym_adapters.asgi import model_app
    from gym_adapters.engines.choose import choose_engine
    from gym_core.manifest import launching

    defaults, overrides = launching.sampling_of(context.obj.instance) if context.obj else ({}, {})
    captured = "/training-token-capture" if external_staging else ""
    return _serve(
        context,
        f"An agent's base URL is {{}}/ng-rollout/KEY{captured}/v1",
        model_app,
        choose_engine(**chosen),
        sampling=overrides | sampling,
        sampling_defaults=defaults,
        checkpoint={"policy": policy, "generation_cuts": policy if generation_cuts is None else generation_cuts},
    )


def _engine_options(context: typer.Context, engine: str) -> dict[str, Any]:
    """The arguments of `choose_engine`."""
    given = context.params
    chosen = {"name": engine, "model": given["model"], "urls": list(given["model_url"] or ()), "needs_ids": False}
    chosen |= {"api_key": given["model_api_key"], "tokenizer": given["tokenizer"]}
    template = given["chat_template"]  # Older versions of Typer leave it a string here.
    return chosen | {"chat_template": options.template_in(Path(template) if template else None)}


def _join(context: typer.Context, *, takes_part: bool) -> None:
    """Under NeMo Gym's launcher. It comes after the flags are read, since they stand above the config."""
    if configured := context.obj:
        configured.check_checkpoints(takes_part=takes_part, has_root=context.params["checkpoint_root"] is not None)
        configured.wait_for_peers()


def _serve(context: typer.Context, ready: str, make_app: Callable[..., Any], *parts: Any, **settings: Any) -> int:
    """Besides `settings`, the app gets every option for which it has a keyword of the same name."""
    import anyio

    from gym_adapters import fast
    from gym_adapters.asgi.serve import AppServer
    from gym_adapters.children import TIED_TO_STDIN, end_with_parent

    given = context.params
    host, store, verbose = given["host"], given["store"], given["verbose"]
    built = make_app(
        *parts, **{name: given[name] for name in make_app.__kwdefaults__ or () if name in given} | settings
    )
    is_started_by_a_command = TIED_TO_STDIN in os.environ  # Which has chosen its options.
    end_with_parent()
    output.set_verbose(verbose)
    logging.getLogger("uvicorn").setLevel(logging.DEBUG if verbose else logging.ERROR)
    server, status = AppServer(built), 0

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal status
        if status:
            output.leave(status)
        status = 128 + number
        logging.getLogger("uvicorn").setLevel(logging.CRITICAL)  # It reports each request that it cancels.
        server.interrupt()

    def on_ready(bound_port: int) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)
        output.note("Ready. " + ready.format(f"http://{host}:{bound_port}"))
        root = built.state.host and built.state.host.root
        if root and given["checkpoint_root"] is None and not is_started_by_a_command:
            output.note(f"Checkpoints may be only under {root}. --checkpoint-root changes that.")

    allow_many_connections()
    try:
        anyio.run(server.listen, host, given["port"], on_ready, backend_options=fast.loop_options())
    except RunChangedError as error:
        raise SetupError(f"{store} belongs to another run. {error} Put that back, or name another --store.") from None
    return status
