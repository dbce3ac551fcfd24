"""`gym env start`."""

import shlex
import signal
from pathlib import Path
from types import FrameType
from typing import Annotated

import typer
from typer import Argument, Option

from gym_cli import options, output


def start(
    name: Annotated[str | None, Argument(help="A name that `gym list` shows.")] = None,
    environment: Annotated[str | None, Option(metavar="NAME", help="In place of NAME and --kind.")] = None,
    benchmark: Annotated[str | None, Option(metavar="NAME", help="In place of NAME and --kind.")] = None,
    kind: options.Kind = None,
    port: Annotated[int | None, Option(min=0, max=65535, metavar="P", help="Of the server that takes /run.")] = None,
    model: options.Model = None,
    model_url: options.ModelUrls = None,
    model_api_key: options.ApiKey = None,
    engine: options.EngineName = "auto",
    tokenizer: options.Tokenizer = None,
    judge: options.Judges = None,
    checkpoint_root: Annotated[Path | None, Option(metavar="DIR", help="Checkpoints may be only under it.")] = None,
    seed: options.Seed = 0,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> int:
    """Serve a workload's model, resources, agent and environment server, until this command ends."""
    named = [(each, of) for each, of in ((name, kind), (environment, "environment"), (benchmark, "benchmark")) if each]
    if len(named) != 1:
        raise typer.BadParameter("give exactly one of NAME, --environment and --benchmark")

    from gym_adapters.workspace.dependencies import python_for, server_folder
    from gym_adapters.workspace.roots import Workspace
    from gym_adapters.workspace.workloads import Workload
    from gym_cli.launch import Servers
    from gym_core import SetupError
    from gym_core.manifest.config import Instance

    workload = Workload.named(Workspace(search_dir or ()), named[0][0] or "", named[0][1])
    parts, front = workload.composition, workload.composition.environment_server
    resources_python = python_for(server_folder(workload.resources_file))
    agent_python = python_for(server_folder(workload.agent_file)) if workload.agent_file else None

    def common(instance: Instance | None, chosen_port: int | None = None) -> list[object]:
        configured = instance.settings.get("port", 0) if instance else 0
        listening = {
            "--port": configured if chosen_port is None else chosen_port,
            "--instance": instance and instance.name,
        }
        return options.as_flags(listening | {"--seed": seed, "--checkpoint-root": checkpoint_root})

    def on_signal(number: int, frame: FrameType | None) -> None:
        raise typer.Exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    with Servers(workload.workspace.roots) as servers:
        chosen = {"--engine": engine, "--model": model, "--model-url": model_url, "--tokenizer": tokenizer}
        secrets = {"GYM_MODEL_API_KEY": model_api_key} if model_api_key else {}
        policy = servers.start("model", *common(parts.model), *options.as_flags(chosen), python=None, **secrets) + "/v1"
        judges = options.as_flags({"--judge": judge})
        tools = servers.start("resources", workload.path, *common(parts.resources), *judges, python=resources_python)
        loop = {
            "--agent": workload.path,
            "--model-url": policy,
            "--resources-url": tools,
            "--max-steps": parts.max_steps(),
        }
        agent = servers.start("agent", *common(parts.agent), *options.as_flags(loop), python=agent_python)
        is_typed = front is not None and front.referent("resources_server") is not None
        flow = {"--agent-url": agent, "--resources-url": tools if is_typed else None}
        run_url = servers.start("environment", *common(front, port), *options.as_flags(flow))

        urls = {"--environment-url": run_url, "--agent-url": agent, "--resources-url": tools, "--model-url": policy}
        words = options.as_flags({f"--{workload.kind}": workload.name, "--search-dir": search_dir} | urls)
        command = shlex.join(["gym", "eval", "run", *map(str, words), "--output", "results.jsonl"])
        rows = [*((kind.title(), url) for kind, url in servers.urls.items()), ("Run", command)]
        pids = {kind: process.pid for kind, process in servers.processes.items()}
        output.result(
            output.table(rows), {"name": workload.name, "urls": servers.urls, "pids": pids, "command": command}
        )
        raise SetupError(
            f"The {servers.first_to_end()} server has ended, so the others were stopped. Start them again."
        )
