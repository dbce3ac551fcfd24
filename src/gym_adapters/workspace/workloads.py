"""A workload by name, as something to run. It is composed from its config, and never from its manifest's mirrors."""

import ast
import inspect
import re
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from gym_adapters.environments.resources import Resources, with_settings
from gym_adapters.runtime.agent import Agent, StockAgent
from gym_adapters.user_code import load_module, only_class, source_digest
from gym_adapters.workspace.catalog import entry_named, located_manifest
from gym_adapters.workspace.content import WorkloadFiles, provenance_in
from gym_adapters.workspace.dependencies import needs_no_build, python_for, server_folder
from gym_adapters.workspace.readiness import how_to_get
from gym_adapters.workspace.roots import Workspace, filled_in, read_bytes, read_text
from gym_adapters.workspace.unfinished import is_prepared, is_unfinished
from gym_adapters.workspace.validation import prompt_at
from gym_core import InputError, ManifestError, SetupError
from gym_core.capabilities import Component
from gym_core.errors import did_you_mean
from gym_core.identity import digest
from gym_core.manifest import source
from gym_core.manifest.composition import compose
from gym_core.manifest.config import ConfigDataset, Instance
from gym_core.manifest.documents import child_of
from gym_core.manifest.faults import Place, raise_errors
from gym_core.manifest.inheritance import reached_from
from gym_core.manifest.launching import all_called_by, called_by, engine_setting, is_stand_in
from gym_core.manifest.model import MIRRORS, Reward
from gym_core.manifest.prompts import Prompt
from gym_core.manifest.reading import Reading
from gym_core.manifest.terms import GYMNASIUM_AGENT, MANIFEST_FILE, MODELS, SERVE_WEIGHTS, STOCK_AGENT
from gym_core.rollout.rewards import PassRule

_Class = TypeVar("_Class")

_NOT_BEHAVIOUR = ("entrypoint", "domain", "description", "verified", "datasets", "port", "num_workers")
_PROMPTS = (".txt", ".md", ".yaml", ".yml", ".j2", ".jinja")
_CALLS_THE_MODEL = re.compile(r"url_path=.?/v1/(responses|chat/completions)")
_NAMES_ITS_ROLLOUT = re.compile(r"url_path_for_|base_url_for_run|rollout_path_prefix|resolve_model_base_url")


class Workload:
    def __init__(
        self,
        workspace: Workspace,
        path: Path,
        name: str = "",
        kind: str = "environment",
        judges: Collection[str] = (),
        *,
        will_run: bool = True,
    ) -> None:
        """`path` is its manifest, or its config if it has none. `judges` are the models that flags have named.

        Unless it `will_run`, it may lack a judge or a value that its config leaves open.
        """
        self.path, self.name, self.kind = path, name, kind
        self.workspace = workspace.around(path)
        self._reading: Reading | None
        self._reading, config_path = located_manifest(path) if path.name == MANIFEST_FILE else (None, path)
        if self._reading:
            raise_errors(fault for fault in self._reading.faults if fault.field.partition(".")[0] not in MIRRORS)
        assert config_path
        config = self.workspace.resolve_for_a_run(config_path, judges)
        raise_errors(fault for fault in config.faults if will_run or not fault.left_open)
        self.composition = compose(config, self._declared("dataset_owner"), Place(str(path)))

    @classmethod
    def named(
        cls, workspace: Workspace, name: str, kind: str | None, judges: Collection[str] = (), *, will_run: bool = True
    ) -> Self:
        entry = entry_named(workspace, name, kind)
        path = Path(entry.manifest_path or entry.config_path or "")
        return cls(workspace, path, name, entry.kind, judges, will_run=will_run)

    @cached_property
    def resources_file(self) -> Path:
        """An agent with no resources server scores with a `Resources` class in its own file."""
        if self.composition.resources is None and self.agent_file is None:
            raise SetupError(f"Nothing scores {self.name}: its {STOCK_AGENT} has no resources_server. Give it one.")
        return self._entrypoint(self.composition.resources or self.composition.agent)

    @cached_property
    def agent_file(self) -> Path | None:
        """None for the stock loop, which also stands for NeMo Gym's two."""
        agent = self.composition.agent
        return None if agent.implementation in (STOCK_AGENT, GYMNASIUM_AGENT) else self._entrypoint(agent)

    @property
    def has_foreign_agent(self) -> bool:
        return self.agent_file is not None and self.is_foreign(self.agent_file)

    @property
    def pass_rule(self) -> PassRule:
        if (declared := self._declared("reward")) is None:
            return PassRule()
        reward = Reward.model_validate(declared)  # It is still plain data if a mirror has a fault.
        return PassRule.of_scale(*reward.range, reward.higher_is_better)

    def is_foreign(self, file: Path) -> bool:
        """Whether it is written for NeMo Gym, and so runs only as a process of its own."""
        module = self.workspace.source(file)
        return isinstance(module, ast.Module) and source.is_for_nemo_gym(module)

    def loads_here(self, file: Path) -> bool:
        return not self.is_foreign(file) and needs_no_build(server_folder(file))

    def is_policy(self, instance: Instance) -> bool:
        return instance == self.composition.model or is_stand_in(instance)

    def engine_url_of(self, model: Instance) -> str | None:
        url = engine_setting(filled_in(self.composition.config.tree, model.path), "base_url")
        return url if isinstance(url, str) and url.startswith("http") else None

    def agent_names_no_rollout(self) -> bool:
        code = read_text(self.agent_file) if self.agent_file else ""
        return bool(_CALLS_THE_MODEL.search(code)) and not _NAMES_ITS_ROLLOUT.search(code)

    def python_of(self, instance: Instance) -> Path:
        """The Python of one of NeMo Gym's servers, which is built if need be."""
        if not self.is_foreign(file := self._entrypoint(instance)):
            raise SetupError(f"A NeMo Gym server refers to {instance.name}, which is not one. Serve it with NeMo Gym.")
        if instance.type == MODELS and instance.implementation.startswith(SERVE_WEIGHTS):
            raise SetupError(
                f"{instance.name} would load its weights through Ray and vLLM. Serve that model yourself, and give "
                f"--judge {instance.name}=URL."
            )
        return python_for(server_folder(file))

    def install(self) -> dict[str, Path]:
        """Build what a run would. Returns the Python of each server that has code of its own."""
        parts = self.composition
        pythons: dict[str, Path] = {}
        pending = [each for each in (parts.resources, self.agent_file and parts.agent) if each]
        for instance in pending:
            if instance.name in pythons or self.is_policy(instance):
                continue
            if self.is_foreign(file := self._entrypoint(instance)):
                pythons[instance.name] = self.python_of(instance)
                pending += called_by(parts.config, instance)
            else:
                pythons[instance.name] = python_for(server_folder(file))
        return pythons

    def resources(self) -> type[Resources]:
        found = self._class_in(self.resources_file, Resources)
        server = self.composition.resources or self.composition.agent
        return with_settings(found, filled_in(self.composition.config.tree, server.path, strict=True))

    def agent(self) -> type[Agent]:
        found = self._class_in(self.agent_file, Agent) if self.agent_file else StockAgent
        server = self.composition.agent
        if not server.settings.keys() & {"provides", "needs"}:
            return found
        declared = self.declared_by("agent", server).declaring(found)
        return type(found.__name__, (found,), {"provides": declared.provides, "needs": declared.needs})

    def declared_by(self, role: str, server: Instance) -> Component:
        return Component(role, server.name).declaring(server.settings)

    @cached_property
    def locked(self) -> WorkloadFiles | None:
        """Its files, if it has a lock."""
        has_lock = self.path.name == MANIFEST_FILE and provenance_in(self.path.parent).lock
        return WorkloadFiles(self.workspace, self.path) if has_lock else None

    def differences_from_lock(self) -> list[str]:
        return self.locked.differences_from_lock(self.composition) if self.locked else []

    @cached_property
    def driver_file(self) -> Path | None:
        named = self.composition.driver
        if named is None:
            return None
        remedy = "Collect with NeMo Gym, which can use our servers, or write the driver for a Collector."
        return self._written_for_us(self.workspace.module_file(named.partition(":")[0]), remedy)

    def driver(self) -> Callable[[Any], Any] | None:
        if (path := self.driver_file) is None:
            return None
        name = str(self.composition.driver).partition(":")[2]
        function = getattr(self._module(path), name, None)
        if not callable(function):
            raise InputError(f"{path} has no function {name!r}, which the config names as its driver. Add it.")
        if not inspect.iscoroutinefunction(function):
            raise InputError(f"{name} in {path} must be an `async def`, since it awaits its collector.")
        return lambda collector: function(collector, filled_in(self.composition.config.tree))

    def digest_of(self, file: Path) -> str:
        return source_digest(file, self.workspace.root_of(file))

    def sources(self) -> dict[str, str]:
        """Digests of what a run must not change. Settings count as written, so a key from the environment may."""
        return self.sources_of("environment", self.composition.resources or self.composition.agent, self.resources_file)

    def sources_of(self, role: str, server: Instance, file: Path) -> dict[str, str]:
        """With the other servers that it calls. A model's address and key may change."""
        digests = {f"{role} source": self.digest_of(file)} | self._settings_digest(role, server, _NOT_BEHAVIOUR)
        if not self.is_foreign(file):
            return digests
        if prompts := sorted(each for each in server_folder(file).glob("*prompt*/**/*.*") if each.suffix in _PROMPTS):
            contents = [read_bytes(each).replace(b"\r\n", b"\n").hex() for each in prompts]
            digests[f"{role} prompts"] = digest(contents)[:12]
        for each in all_called_by(self.composition.config, server):
            if not (self.is_policy(each) or each == self.composition.resources):
                free = [key for key in each.settings if str(key).endswith(("_url", "_key"))]
                digests |= self._settings_digest(each.name, each, [*_NOT_BEHAVIOUR, *free])
                digests[f"{each.name} source"] = self.digest_of(self._entrypoint(each))
        return digests

    def _settings_digest(self, role: str, server: Instance, free: Collection[str]) -> dict[str, str]:
        written = self.composition.config.as_written
        own = {key: value for key, value in child_of(written, *server.path).items() if key not in free}
        named = reached_from(written, [(*server.path, key) for key in own])
        return {f"{role} settings": digest(named | {server.name: own})[:12]} if own else {}

    def dataset(self, name: str | None = None) -> ConfigDataset:
        """By its name or type. The default is a benchmark's own, and otherwise the examples."""
        if found := self.composition.dataset(name):
            return found
        names = [each.name for each in self.composition.owner.datasets]
        raise InputError(
            f"{self.name} has no dataset {name!r}. It has: {', '.join(names)}.{did_you_mean(name or '', names)}"
        )

    def rows(self, dataset: ConfigDataset) -> Path:
        path = self.workspace.find(dataset.jsonl_fpath)
        if is_prepared(path):
            return path
        state = "is being prepared, or that was stopped" if is_unfinished(path) else "is not there yet"
        raise InputError(f"{path} {state}. {how_to_get(dataset, self.workspace, self.path, self.kind, self.name)}")

    def prompt(self, dataset: ConfigDataset) -> Prompt | None:
        path = dataset.prompt_config or self._declared("standard_prompt_config")
        if dataset.type != "benchmark" or not path or self._declared("prompt_source") not in (None, "template"):
            return None
        return prompt_at(self.workspace, path, Place(str(self.path)), "prompt_config")

    def _declared(self, field: str) -> Any:
        return self._reading.value(field) if self._reading else None

    def _entrypoint(self, instance: Instance) -> Path:
        if not (path := self.workspace.entrypoint_of(instance)).is_file():
            message = f"There is no file {path}. Put it back, or name another."
            raise ManifestError([instance.fault(message, "entrypoint")])
        return path

    def _written_for_us(self, path: Path, remedy: str) -> Path:
        if path.is_file() and self.is_foreign(path):
            raise SetupError(f"{path} is written for NeMo Gym, and cannot be loaded here. {remedy}")
        return path

    def _module(self, path: Path) -> Any:
        return load_module(path, self.workspace.root_of(path))

    def _class_in(self, path: Path, base: type[_Class]) -> type[_Class]:
        return only_class(self._module(self._written_for_us(path, "`gym eval run` and `gym env start` run it.")), base)
