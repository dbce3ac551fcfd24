"""From the words of `gym eval run` to what it runs."""

import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from attrs import define, field

from gym_adapters import Agent, EpisodeServer, Resources, ResourcesServer
from gym_adapters.workspace.code import load, source_digest
from gym_cli import options, output
from gym_cli.launch import Servers
from gym_core import SetupError


@define(kw_only=True)
class Target:
    """What the flags leave open, a workload fills in from its config."""

    name: str = ""
    environment: type[Resources] | ResourcesServer | EpisodeServer | None = None
    agent: type[Agent] | None = None
    rows: Path | None = None
    repeats: int | None = None
    max_steps: int | None = None
    render: Callable[[Any], Any] | None = None
    driver: Callable[[Any], Any] | None = None
    bind: dict[str, str] = field(factory=dict)
    started_url: str | None = None
    """Of a resources server that was started for this run."""

    def use_code(self, environment: str | None, agent: str | None) -> None:
        if environment is not None:
            self.environment, self.name = load(environment), environment.rpartition(":")[2]
        if agent is not None:
            self.agent = load(agent)
        specs = {"environment source": environment, "agent source": agent}
        self.bind |= {name: source_digest(Path(spec.rpartition(":")[0])) for name, spec in specs.items() if spec}

    def use_workload(
        self,
        name: str,
        kind: str,
        dataset_name: str | None,
        search_dirs: list[Path],
        stack: ExitStack,
        serving: dict[str, Any],
    ) -> None:
        """`serving` holds the options of a resources server, in case it cannot run in this process."""
        from gym_adapters.workspace import dependencies
        from gym_adapters.workspace.roots import Workspace
        from gym_adapters.workspace.workloads import Workload
        from gym_core.manifest.prompts import has_input

        workload = Workload.named(Workspace(search_dirs), name, kind)
        dataset = workload.dataset(dataset_name)
        if self.rows is None and not dataset_name and len(workload.composition.owner.datasets) > 1:
            output.note(f"Running the dataset {dataset.name}; --dataset chooses another.")
        self.repeats = self.repeats or (1 if self.rows else dataset.num_repeats)
        if prompt := workload.prompt(dataset):  # Rows from --input may have been rendered already.
            self.render = (
                (lambda row: row if has_input(row) else prompt.applied_to(row)) if self.rows else prompt.applied_to
            )
        self.name, self.rows, self.driver = name, self.rows or workload.rows(dataset), workload.driver()
        if workload.driver_file:
            self.bind["driver source"] = workload.digest_of(workload.driver_file)
        if isinstance(self.environment, EpisodeServer):
            return
        if self.agent is None and (file := workload.agent_file):
            if not dependencies.needs_no_build(dependencies.server_folder(file)):
                raise SetupError(
                    f"{file.parent} needs packages that are not here. Install them, or use `gym env start`."
                )
            self.agent, self.bind["agent source"] = workload.agent(), workload.digest_of(file)
        self.max_steps = self.max_steps or workload.composition.max_steps()
        if self.environment is not None:
            return
        self.bind |= workload.sources()
        if dependencies.needs_no_build(folder := dependencies.server_folder(workload.resources_file)):
            self.environment = workload.resources()
            return
        os.environ["GYM_CONTROL_TOKEN"] = os.environ.get("GYM_CONTROL_TOKEN") or secrets.token_hex()  # For its state.
        servers, python = (
            stack.enter_context(Servers(workload.workspace.roots)),
            dependencies.python_for(folder),
        )
        self.started_url = servers.start(
            "resources", workload.path, "--port", 0, *options.as_flags(serving), python=python
        )
        self.environment = ResourcesServer(self.started_url)
