"""A workload's servers, ours and NeMo Gym's, as commands."""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import anyio
import yaml
from attrs import define, field

from gym_adapters.children import HOST, Child, Children
from gym_adapters.engines.choose import Judges, keys_of
from gym_adapters.http import Server, Unreachable
from gym_adapters.integrations import nemo_gym_child
from gym_adapters.workspace.dependencies import cache_folder, foreign_environment, python_for, server_folder
from gym_adapters.workspace.roots import EXTRA_ROOTS
from gym_adapters.workspace.workloads import Workload
from gym_cli import options, output
from gym_core.errors import SetupError
from gym_core.keys import MODEL_KEY
from gym_core.manifest import launching
from gym_core.manifest.config import Instance
from gym_core.manifest.terms import AGENTS, INSTANCE_VARIABLE, MODELS, TREE_VARIABLE

_log = logging.getLogger("gym_adapters.children")

_UNCAPTURED = "policy, as a judge"


@define
class Servers:
    """Each starts at once. Wait for them through `children`."""

    workload: Workload
    children: Children
    engine: Mapping[str, Any]
    """The flags that choose the policy's engine."""
    api_key: str | None = field(repr=False)
    judges: Judges
    _ports: dict[str, int] = field(factory=dict, init=False)

    def ours(
        self, kind: str, flags: Mapping[str, Any], *words: object, name: str = "", python: Path | None = None
    ) -> Child:
        port = self.children.reserve(flags.get("--port") or 0)
        command = [python or sys.executable, "-m", "gym_cli", "serve", kind, *words]
        withheld = (TREE_VARIABLE, INSTANCE_VARIABLE, MODEL_KEY)
        environment = {key: value for key, value in os.environ.items() if key not in withheld}
        environment[EXTRA_ROOTS] = os.pathsep.join(map(str, self.workload.workspace.roots))
        if kind == "model":
            # Only a key that was given for it. The child decides by its own URLs where $OPENAI_API_KEY goes.
            key = keys_of(self.judges)[name] if name in self.judges else self.api_key
            environment[MODEL_KEY] = key or ""
        given = options.as_flags({**flags, "--port": port})
        return self.children.start(Child(name or kind, port, [*command, *given], environment, output.note))

    def resources(self, flags: Mapping[str, Any]) -> Child:
        instance, file = self.workload.composition.resources, self.workload.resources_file
        if instance and self.workload.is_foreign(file):
            return self._start_foreign(instance, "resources", flags.get("--port") or 0, {})
        child = self.ours("resources", flags, self.workload.path, python=python_for(server_folder(file)))
        if instance:
            self._ports[instance.name] = child.port
        return child

    def foreign_agent(self, policy: Child, port: int = 0) -> Child:
        model = self.workload.composition.model
        return self._start_foreign(
            self.workload.composition.agent, "agent", port, {model.name: policy.port} if model else {}
        )

    def all_of_them(self, shared: dict[str, Any], judge: list[str] | None, port: int | None) -> dict[str, str | None]:
        """Start each once those that it calls are ready. Returns their URLs, by the flags of `gym eval run`."""

        def common(instance: Instance | None) -> dict[str, Any]:
            return {
                "--port": instance and instance.settings.get("port"),
                "--instance": instance and instance.name,
            } | shared

        workload, parts = self.workload, self.workload.composition
        policy = self.ours("model", {**common(parts.model), **self.engine})
        has_resources = parts.resources or not workload.has_foreign_agent
        tools = self.resources(common(parts.resources) | {"--judge": judge}).url if has_resources else None
        urls = {"--resources-url": tools, "--model-url": f"{policy.url}/v1"}
        self.children.wait_until_ready()
        if workload.has_foreign_agent:
            agent = self.foreign_agent(policy, common(parts.agent)["--port"] or 0)
        else:
            loop = {"--agent": workload.path, "--max-steps": parts.max_steps(), "--judge": judge}
            python = python_for(server_folder(workload.agent_file)) if workload.agent_file else None
            agent = self.ours("agent", common(parts.agent) | loop | urls, python=python)
        self.children.wait_until_ready()
        front = parts.environment_server
        is_typed = front is not None and front.referent("resources_server") is not None
        flow = {"--agent-url": agent.url, "--resources-url": tools if is_typed else None}
        run_url = self.ours("environment", common(front) | flow | ({} if port is None else {"--port": port})).url
        self.children.wait_until_ready()
        return {"--environment-url": run_url, "--agent-url": agent.url} | urls

    def supervise(self, *called: str) -> tuple[Callable[[], bool], list[str]]:
        """Keep all of them up. Returns whether one is coming back, and the URLs of all but the `called` ones."""
        self.children.wait_until_ready()
        self.children.keep_running()
        return self.children.is_restarting, [child.url for child in self.children.all if child.url not in called]

    def _start_foreign(self, instance: Instance, name: str, port: int, served: dict[str, int]) -> Child:
        config = self.workload.composition.config
        python = self.workload.python_of(instance)
        port = self._ports[instance.name] = self.children.reserve(port)
        called = [each for each in launching.called_by(config, instance) if each.name not in served]
        ports = {each.name: self._port_of(each) for each in called} | served
        defaults: dict[str, Any] = {
            "head_server": {"host": HOST, "port": self.children.reserve()},  # Required, and never called.
            "cache_dir": str(cache_folder() / "nemo-gym"),
            "results_dir": str(Path.cwd() / "results"),
            "policy_api_key": "unused",
            "policy_model_name": self.engine.get("--model") or "policy",
        }
        if launching.reads_policy_url(config, instance):
            policy_port = next(iter(served.values()), 0) or self._uncaptured_policy()
            defaults["policy_base_url"] = f"http://{HOST}:{policy_port}/v1"
        if instance.type == MODELS and (engine := self.workload.engine_url_of(instance)):
            try:  # NeMo Gym's model servers try a dead address without end, and say nothing.
                anyio.run(Server(engine).probe, "/models")
            except Unreachable as error:
                remedy = f"Start it, or give --judge {instance.name}=URL."
                raise SetupError(f"{error} It is the model behind {instance.name}. {remedy}") from None
        if instance.type == AGENTS and self.workload.agent_names_no_rollout():
            defaults["observability_enabled"] = True  # NeMo Gym's client then adds the prefix for it.
        tree = launching.tree_for(config, instance, HOST, self._ports | ports, defaults)
        entrypoint = self.workload.workspace.entrypoint_of(instance)
        folder = server_folder(entrypoint)
        environment = foreign_environment(folder.parents[1], python, entrypoint.parent, folder)
        environment |= {TREE_VARIABLE: yaml.safe_dump(tree, sort_keys=False), INSTANCE_VARIABLE: instance.name}
        # -P, since the script's own folder has a nemo_gym.py and a ray.py.
        command = [python, "-P", nemo_gym_child.__file__, entrypoint]
        return self.children.start(Child(name, port, command, environment, _log.debug, folder))

    def _port_of(self, instance: Instance) -> int:
        if instance.name in self._ports:
            return self._ports[instance.name]
        if instance.type == MODELS and instance.name in self.judges:
            model, url = self.judges[instance.name]
            flags = {"--engine": "openai", "--model": model, "--model-url": url}
            self._ports[instance.name] = self.ours("model", flags, "--judging", name=instance.name).port
            return self._ports[instance.name]
        if self.workload.is_policy(instance):
            return self._uncaptured_policy()
        return self._start_foreign(instance, instance.name, 0, {}).port

    def _uncaptured_policy(self) -> int:
        if not self.engine:
            raise SetupError(f"{self.workload.name} asks the policy as a judge. Give --judge policy_model=URL.")
        if _UNCAPTURED not in self._ports:
            self._ports[_UNCAPTURED] = self.ours("model", self.engine, name=_UNCAPTURED).port
        return self._ports[_UNCAPTURED]
