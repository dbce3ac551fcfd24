"""`gym env install` and `gym env start`."""

import os
import shlex
import signal
from types import FrameType
from typing import Annotated

import typer
from typer import Argument, Option

from gym_cli import options, output
from gym_core.errors import SetupError


def install(
    names: Annotated[list[str], Argument(metavar="NAME...", help="Names that `gym list` shows.")],
    kind: options.Kind = None,
    judge: options.Judges = None,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> None:
    """Install the dependencies of workloads' servers now, so that a run needs no network."""
    from gym_adapters.workspace.workloads import Workload

    workspace = options.workspace_of(search_dir)
    judges = options.parsed_judges(judge)
    workloads = [Workload.named(workspace, name, kind, judges) for name in names]
    pythons = {name: str(python) for workload in workloads for name, python in workload.install().items()}
    output.result(output.table(pythons.items(), max(map(len, pythons), default=0) + 2), {"pythons": pythons})


def start(
    name: options.OptionalWorkload = None,
    environment: Annotated[str | None, Option(metavar="NAME", help="In place of NAME and --kind.")] = None,
    benchmark: Annotated[str | None, Option(metavar="NAME", help="In place of NAME and --kind.")] = None,
    kind: options.Kind = None,
    port: Annotated[int | None, Option(min=0, max=65535, metavar="P", help="Of the server that takes /run.")] = None,
    model: options.Model = None,
    model_url: options.ModelUrls = None,
    model_api_key: options.ApiKey = None,
    engine: options.EngineName = "auto",
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
    judge: options.Judges = None,
    checkpoint_root: options.CheckpointRoot = None,
    seed: options.Seed = 0,
    allow_mismatch: options.AllowMismatch = False,
    search_dir: options.SearchDirs = None,
    verbose: options.Verbose = False,
    json: options.Json = False,
) -> int:
    """Serve a workload's model, resources, agent and environment server, until this command ends."""
    named = [(each, of) for each, of in ((name, kind), (environment, "environment"), (benchmark, "benchmark")) if each]
    if len(named) != 1:
        raise typer.BadParameter("give exactly one of NAME, --environment and --benchmark")
    output.set_verbose(verbose)

    from gym_adapters.asgi.common import checkpoint_root_of
    from gym_adapters.children import Children
    from gym_adapters.control.client import token_from
    from gym_adapters.peer import CONTENT
    from gym_adapters.workspace.workloads import Workload
    from gym_cli.launch import Servers
    from gym_core.capabilities import refuse_mismatches

    judges = options.parsed_judges(judge)
    workload = Workload.named(options.workspace_of(search_dir), *named[0], judges)
    found = workload.differences_from_lock()
    refuse_mismatches(found, is_allowed=allow_mismatch, cause=f"{workload.name} differs from its lock")
    os.environ[CONTENT] = workload.locked.digest if workload.locked and not found else ""
    workload.install()
    checkpoint_root = checkpoint_root_of(token_from(None), checkpoint_root)  # Given to all, so the policy takes part.

    def on_signal(number: int, frame: FrameType | None) -> None:
        raise typer.Exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    with Children() as children:
        chosen = options.engine_flags(engine, model, model_url, tokenizer, chat_template)
        servers = Servers(workload, children, chosen, model_api_key, judges)
        urls = servers.all_of_them({"--seed": seed, "--checkpoint-root": checkpoint_root}, judge, port)
        chooses = {f"--{workload.kind}": workload.name, "--search-dir": search_dir, "--judge": judge}
        words = options.as_flags(chooses | urls)
        results = f"results/{workload.name.replace('/', '_')}.jsonl"
        command = shlex.join(["gym", "eval", "run", *map(str, words), "--output", results])
        started = {child.name: child.url for child in children.all}
        pids = {child.name: child.process.pid for child in children.all}
        rows = [(name[:1].upper() + name[1:], url) for name, url in started.items()]
        rows += [("Checkpoints", f"under {checkpoint_root}" if checkpoint_root else ""), ("Run", command)]
        document = {"name": workload.name, "urls": started, "pids": pids, "command": command}
        output.result(output.table(rows, max(11, *map(len, started)) + 2), document)
        ended = children.first_to_end()
        raise SetupError(f"The {ended.name} server has ended, so the others were stopped. Start them again.")
