"""From the words of `gym eval run` to what it runs."""

import os
import secrets
import shlex
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
from attrs import define, field

from gym_adapters import Agent, EpisodeServer, ResourcesServer, peer
from gym_adapters.engines.choose import Judges
from gym_adapters.engines.openai import OpenAIEngine
from gym_adapters.environments.mcp_config import servers_in, with_variables
from gym_adapters.environments.parts import Given
from gym_adapters.environments.resources import with_mcp_servers
from gym_adapters.foreign.loading import is_foreign, load_environment
from gym_adapters.http import Server
from gym_adapters.user_code import load, source_digest
from gym_cli import options, output
from gym_core import InputError, SetupError, strict_json
from gym_core.capabilities import Component, refuse_mismatches, unmet
from gym_core.identity import digest
from gym_core.rollout.rewards import PassRule

if TYPE_CHECKING:
    from gym_adapters.workspace.workloads import Workload
    from gym_cli.fork import ForkedRun
    from gym_cli.launch import Servers

# The run's own journal refuses a change, and in the words of `gym eval run`.
_OF_THE_POLICY = ("--reuse-replies", "--policy", "--allow-changes")


@define(kw_only=True)
class Launch:
    """What a run tells the servers that it has to start."""

    stack: ExitStack
    engine: dict[str, Any]
    api_key: str | None = field(repr=False)
    judges: Judges
    resources_flags: dict[str, Any]
    policy_flags: dict[str, Any]

    @classmethod
    def without_a_policy(cls, stack: ExitStack, judge: list[str] | None, timeout: float) -> "Launch":
        flags = {"--judge": judge, "--step-timeout": timeout}
        judges = options.parsed_judges(judge)
        return cls(stack=stack, engine={}, api_key=None, judges=judges, resources_flags=flags, policy_flags={})

    def servers(self, workload: "Workload") -> "Servers":
        from gym_adapters.children import Children
        from gym_cli.launch import Servers

        os.environ["GYM_CONTROL_TOKEN"] = os.environ.get("GYM_CONTROL_TOKEN") or secrets.token_hex()
        return Servers(workload, self.stack.enter_context(Children()), self.engine, self.api_key, self.judges)


@define(kw_only=True)
class Target:
    """What the flags leave open, a workload fills in from its config."""

    name: str = ""
    environment: Given | None = None
    agent: type[Agent] | None = None
    harness: str | None = None
    rows: Path | None = None
    repeats: int | None = None
    max_steps: int | None = None
    render: Callable[[Any], Any] | None = None
    driver: Callable[[Any], Any] | None = None
    bind: dict[str, Any] = field(factory=dict)
    resources_url: str | None = None
    policy_url: str | None = None
    """Of a model server that was started for an agent's process."""
    results: Path | None = None
    allow_mismatch: bool = False
    mismatches: list[str] = field(factory=list)
    """What `allow_mismatch` has let pass."""
    pass_rule: PassRule = field(factory=PassRule)

    def use_code(self, environment: str | None, agent: str | None) -> None:
        if environment is not None and is_foreign(environment):
            self.environment = load_environment(environment)
            self.name, environment = self.environment.__name__, None  # The class knows its own source.
        if environment is not None:
            self.environment, self.name = load_environment(environment), environment.rpartition(":")[2]
        if agent is not None:
            self.agent = load(agent)
        specs = {"environment source": environment, "agent source": agent}
        self.bind |= {name: source_digest(Path(spec.rpartition(":")[0])) for name, spec in specs.items() if spec}

    def use_mcp(self, file: Path) -> None:
        if not isinstance(self.environment, type):
            raise InputError("--mcp adds tools to an environment that runs here, and this one runs as a server.")
        servers = servers_in(file)
        self.environment = with_mcp_servers(self.environment, with_variables(servers, file))
        # Not their addresses, variables and headers, which may change between runs and hold keys.
        programs = {name: [each.get("command"), each.get("args")] for name, each in servers.items()}
        self.bind["MCP servers"] = digest(programs)[:12]

    def use_verifiers(self, config: str, limit: int | None) -> None:
        from gym_adapters.integrations.verifiers import VerifiersAgent, VerifiersEnvironment

        environment = VerifiersEnvironment(config)
        self.environment, self.agent, self.name = environment, VerifiersAgent, environment.name
        if self.rows is None:  # All of them where there is an end, so that --limit can grow.
            self._use_rows(list(environment.rows(None if environment.has_an_end else limit)))

    def use_tasks(self, folder: Path, images: Path | None) -> None:
        from gym_adapters.sandboxes.harbor import harbor_tasks

        self.environment, rows = harbor_tasks(folder, images=images)
        self.name = folder.resolve().name
        if self.results and self.results.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{self.results} is among the tasks, which would change them. Write it elsewhere.")
        self._use_rows(rows)

    def use_fork(self, forked: "ForkedRun", size: int, *, allow_changes: bool) -> None:
        if forked.environment != self.name and not allow_changes:
            raise InputError(
                f"The rollout was played on {forked.environment}, not on {self.name}. Name that environment, "
                "or add --allow-changes if they are the same."
            )
        if isinstance(self.environment, EpisodeServer):
            raise InputError("This workload's agent runs in a server of its own, so its rollouts cannot be forked.")
        self.render = self.driver = None  # The row has its prompt.
        self.repeats = size
        self.bind["fork"] = digest(forked.fork.stamp, forked.fork.requests)[:12]
        self._use_rows([forked.row])

    def _use_rows(self, rows: list[dict[str, Any]]) -> None:
        from gym_adapters.sandboxes import scratch

        self.rows = scratch.new_folder() / "tasks.jsonl"
        self.rows.write_bytes(b"".join(strict_json.dumps(row) + b"\n" for row in rows))

    def use_harness(self, harness: str) -> None:
        from gym_adapters.integrations.harness import Codex, Harness, found_program

        self.bind["harness"] = self.harness = harness
        if harness == "mini-swe-agent":
            from gym_adapters.integrations.mini_swe_agent import MiniSweAgent

            self.agent = MiniSweAgent
        elif harness == "codex":
            found_program("codex")
            self.agent = Codex
        else:  # Its first word that is no assignment names its program, which may be in the image instead.
            first = next((word for word in harness.split() if "=" not in word), "")
            programs = [found_program(first)] if shutil.which(first) else []
            command = harness.replace(first, shlex.quote(str(programs[0])), 1) if programs and "/" in first else harness
            own = {"command": command, "programs": programs}
            self.agent = type("Harness", (Harness,), own)

    def check_harness(self, *, is_in_this_process: bool) -> None:
        if self.harness is None:
            return
        from gym_adapters.integrations.harness import NEEDS_A_LOCAL_SANDBOX, Harness
        from gym_adapters.sandboxes.sandbox import Sandbox

        is_a_sandbox = isinstance(self.environment, type) and issubclass(self.environment, Sandbox)
        if self.agent and issubclass(self.agent, Harness) and not (is_a_sandbox and is_in_this_process):
            raise InputError(NEEDS_A_LOCAL_SANDBOX)
        if isinstance(self.environment, type) and not is_a_sandbox:
            raise InputError(f"{self.name} is no Sandbox, so a harness has nowhere to run commands. Use --tasks DIR.")

    def use_workload(
        self, name: str, kind: str, dataset_name: str | None, search_dirs: list[Path], launch: Launch
    ) -> None:
        from gym_adapters.workspace.roots import Workspace
        from gym_adapters.workspace.workloads import Workload

        workload = Workload.named(Workspace(search_dirs), name, kind, launch.judges)
        self.note_mismatches(self.swapped_in(workload), f"{name} differs from its lock, which `gym env lock` renews")
        self.use_rows(workload, dataset_name)
        self.pass_rule = workload.pass_rule
        self.driver = workload.driver()
        if workload.driver_file:
            self.bind["driver source"] = workload.digest_of(workload.driver_file)
        if isinstance(self.environment, EpisodeServer):
            return
        if self.agent is None and workload.has_foreign_agent:
            self._start_agent(workload, launch)
            return
        if self.agent is None and (file := workload.agent_file):
            if not workload.loads_here(file):
                raise SetupError(
                    f"{file.parent} needs packages that are not here. Install them, or use `gym env start`."
                )
            self.agent, self.bind["agent source"] = workload.agent(), workload.digest_of(file)
        self.agent = self.agent or workload.agent()
        self.max_steps = self.max_steps or workload.composition.max_steps()
        if self.environment is not None:
            return
        self.bind |= workload.sources()
        self.use_resources(workload, launch)

    def swapped_in(self, workload: "Workload") -> list[str]:
        """How this run would differ from the workload's lock."""
        if not (workload.locked and (lock := workload.locked.recorded.lock)):
            return []
        if self.results and not set(workload.locked.folders).isdisjoint(self.results.resolve().parents):
            raise InputError(
                f"{self.results} is in a folder that is locked, so it would break the lock. Write elsewhere."
            )
        found = workload.differences_from_lock() + ["--agent replaces its agent"] * (self.agent is not None)
        if isinstance(self.environment, ResourcesServer | EpisodeServer):
            about = _about(server := self.environment.server)
            if about.get("content") != lock.digest:
                found.append(f"{server.address} is not `gym env start` on the locked files")
        return found

    def note_mismatches(self, found: list[str], cause: str = "A need is not met") -> None:
        refuse_mismatches(found, is_allowed=self.allow_mismatch, cause=cause)
        self.mismatches += found

    def use_resources(self, workload: "Workload", launch: Launch) -> None:
        if workload.loads_here(workload.resources_file):
            self.environment = workload.resources()
            return
        servers = launch.servers(workload)
        self.resources_url = servers.resources(launch.resources_flags).url
        self.environment = ResourcesServer(self.resources_url).supervised(*servers.supervise(self.resources_url))
        if server := workload.composition.resources:
            self.environment.component = workload.declared_by("resources", server)

    def use_rows(self, workload: "Workload", dataset_name: str | None) -> None:
        from gym_core.manifest.prompts import has_input

        dataset = workload.dataset(dataset_name)
        if self.rows is None and not dataset_name and len(workload.composition.owner.datasets) > 1:
            output.note(f"Running the dataset {dataset.name}; --dataset chooses another.")
        self.repeats = self.repeats or (1 if self.rows else dataset.num_repeats)
        if prompt := workload.prompt(dataset):  # Rows from --input may have been rendered already.
            self.render = (
                (lambda row: row if has_input(row) else prompt.applied_to(row)) if self.rows else prompt.applied_to
            )
        self.name, self.rows = workload.name, self.rows or workload.rows(dataset)

    def _start_agent(self, workload: "Workload", launch: Launch) -> None:
        """Its loop cannot be saved, so a policy server of ours answers the next attempt from the saved replies."""
        agent = workload.composition.agent
        unusable = {
            "--max-steps": self.max_steps,
            "--resources-url": self.environment,
            "--checkpoint-dir": launch.resources_flags.get("--checkpoint-root"),
        }
        if flag := next((flag for flag, value in unusable.items() if value), None):
            raise InputError(
                f"{workload.name} runs NeMo Gym's {agent.implementation} from its config, so {flag} has no effect on "
                "it. Leave that out; the run still continues after a kill."
            )
        assert workload.agent_file
        self.bind |= workload.sources() | workload.sources_of("agent", agent, workload.agent_file)
        self.bind |= {f"judge {name} model": model for name, (model, _) in launch.judges.items()}
        servers = launch.servers(workload)
        policy = servers.ours("model", launch.engine | launch.policy_flags, *_OF_THE_POLICY)
        if workload.composition.resources:
            self.resources_url = servers.resources(launch.resources_flags).url
        url = servers.foreign_agent(policy).url
        self.environment, self.policy_url = (
            EpisodeServer(url).supervised(*servers.supervise(url, policy.url)),
            policy.url,
        )
        named = (("agent", agent), ("resources", workload.composition.resources))
        has_ids = _about(Server(policy.url, use_proxy=False))["keeps_tokens"]
        model = Component.model("policy", has_ids).declaring({} if has_ids else OpenAIEngine)
        components = [workload.declared_by(role, each) for role, each in named if each]
        self.note_mismatches(unmet([*components, model]))


def _about(server: Server) -> dict[str, Any]:
    return anyio.run(partial(peer.about, server, "resources or agent or environment or model", patient=False)) or {}
