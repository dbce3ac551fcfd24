"""A workload by name, as something to run. It is composed from its config, and never from its manifest's mirrors."""

import ast
import inspect
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from gym_adapters.runtime.agent import Agent, StockAgent
from gym_adapters.runtime.resources import Resources, with_settings
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_adapters.workspace.catalog import entry_named
from gym_adapters.workspace.code import load_module, only_class, source_digest
from gym_adapters.workspace.datasets import prompt_at
from gym_adapters.workspace.manifests import located_manifest
from gym_adapters.workspace.roots import Workspace, filled_in
from gym_core import GymError, InputError, ManifestError, SetupError
from gym_core.errors import did_you_mean
from gym_core.identity import digest
from gym_core.manifest import source
from gym_core.manifest.composition import compose
from gym_core.manifest.config import ConfigDataset, Instance
from gym_core.manifest.documents import child_of
from gym_core.manifest.faults import Place, raise_errors
from gym_core.manifest.inheritance import reached_from
from gym_core.manifest.model import MIRRORS
from gym_core.manifest.prompts import Prompt
from gym_core.manifest.reading import Reading
from gym_core.manifest.terms import MANIFEST_FILE, STOCK_AGENT

_Class = TypeVar("_Class")

_NOT_BEHAVIOUR = ("entrypoint", "domain", "description", "verified", "datasets", "port", "num_workers")
_PREFERRED_TYPES = ("benchmark", "example", "validation", "train")


class Workload:
    def __init__(self, workspace: Workspace, path: Path, name: str = "", kind: str = "environment") -> None:
        """`path` is its manifest, or its config if it has none."""
        self.path, self.name, self.kind, self.workspace = path, name, kind, workspace.around(path)
        self._reading: Reading | None
        self._reading, config_path = located_manifest(path) if path.name == MANIFEST_FILE else (None, path)
        if self._reading:
            raise_errors(fault for fault in self._reading.faults if fault.field.partition(".")[0] not in MIRRORS)
        assert config_path
        config = self.workspace.resolve(config_path)
        raise_errors(config.faults)
        self.composition = compose(config, self._declared("dataset_owner"), Place(str(path)))

    @classmethod
    def named(cls, workspace: Workspace, name: str, kind: str | None) -> Self:
        entry = entry_named(workspace, name, kind)
        return cls(workspace, Path(entry.manifest_path or entry.config_path or ""), name, entry.kind)

    @cached_property
    def resources_file(self) -> Path:
        """An agent with no resources server scores with a `Resources` class in its own file."""
        if self.composition.resources is None and self.agent_file is None:
            raise SetupError(f"Nothing scores {self.name}: its {STOCK_AGENT} has no resources_server. Give it one.")
        return self._entrypoint(self.composition.resources or self.composition.agent)

    @cached_property
    def agent_file(self) -> Path | None:
        agent = self.composition.agent
        return None if agent.implementation == STOCK_AGENT else self._entrypoint(agent)

    def resources(self) -> type[Resources]:
        found = self._class_in(self.resources_file, Resources)
        server = self.composition.resources or self.composition.agent
        return with_settings(found, filled_in(self.composition.config.tree, server.path, strict=True))

    def agent(self) -> type[Agent]:
        return self._class_in(self.agent_file, Agent) if self.agent_file else StockAgent

    @cached_property
    def driver_file(self) -> Path | None:
        named = self.composition.driver
        return None if named is None else self._written_for_us(self.workspace.module_file(named.partition(":")[0]))

    def driver(self) -> Callable[[Any], Any] | None:
        if (path := self.driver_file) is None:
            return None
        name = str(self.composition.driver).partition(":")[2]
        if not callable(function := getattr(self._module(path), name, None)):
            raise InputError(f"{path} has no function {name!r}, which the config names as its driver. Add it.")
        if not inspect.iscoroutinefunction(function):
            raise InputError(f"{name} in {path} must be an `async def`, since it awaits its collector.")
        return lambda collector: function(collector, filled_in(self.composition.config.tree))

    def digest_of(self, file: Path) -> str:
        return source_digest(file, self._root_of(file))

    def sources(self) -> dict[str, str]:
        """Digests of what a run must not change. Settings count as written, so a key from the environment may."""
        digests = {"environment source": self.digest_of(self.resources_file)}
        server, written = self.composition.resources or self.composition.agent, self.composition.config.as_written
        if own := {key: value for key, value in child_of(written, *server.path).items() if key not in _NOT_BEHAVIOUR}:
            named = reached_from(written, [(*server.path, key) for key in own])
            digests["environment settings"] = digest(named | {server.name: own})[:12]
        return digests

    def dataset(self, name: str | None = None) -> ConfigDataset:
        """By its name or type. The default is a benchmark's own, and otherwise the examples."""
        datasets = self.composition.owner.datasets
        for wanted in [name] if name else _PREFERRED_TYPES:
            if found := [d for d in datasets if d.name == name] or [d for d in datasets if d.type == wanted]:
                return found[0]
        names = [each.name for each in datasets]
        raise InputError(
            f"{self.name} has no dataset {name!r}. It has: {', '.join(names)}.{did_you_mean(name or '', names)}"
        )

    def rows(self, dataset: ConfigDataset) -> Path:
        if not (path := self.workspace.find(dataset.jsonl_fpath)).exists():
            command = f"Run: gym eval prepare --{self.kind} {self.name} --dataset {dataset.name}"
            raise InputError(f"{path} is not there yet. {command if dataset.prepare_script else 'Put the rows there.'}")
        return path

    def prompt(self, dataset: ConfigDataset) -> Prompt | None:
        path = dataset.prompt_config or self._declared("standard_prompt_config")
        if dataset.type != "benchmark" or not path or self._declared("prompt_source") not in (None, "template"):
            return None
        return prompt_at(self.workspace, path, Place(str(self.path)), "prompt_config")

    def prepare(self, dataset_name: str | None, origin: str | None) -> Path:
        scripted = [each for each in self.composition.owner.datasets if each.prepare_script]
        dataset = self.dataset(dataset_name) if dataset_name or not scripted else scripted[0]
        if dataset.prepare_script is None:
            raise InputError(
                f"The dataset {dataset.name} has no prepare_script. Put its rows at {dataset.jsonl_fpath}."
            )
        script = self.workspace.find(dataset.prepare_script)
        if not callable(function := getattr(self._module(script), "prepare", None)):
            raise InputError(f"{script} has no `def prepare`. Add one.")
        if origin and "source" not in inspect.signature(function).parameters:
            raise InputError(f"prepare in {script} takes no `source`. Leave out --source.")
        try:
            returned = function(source=origin if "://" in origin else Path(origin)) if origin else function()
        except GymError:
            raise
        except USER_ERRORS as error:
            raise InputError(f"prepare in {script} raised {describe(error)}") from None
        path = self.workspace.find(dataset.jsonl_fpath)
        if not path.exists() or (isinstance(returned, Path) and returned.is_file() and not returned.samefile(path)):
            raise InputError(f"{script} wrote {returned}, but the config names {dataset.jsonl_fpath}. Make them agree.")
        return path

    def _declared(self, field: str) -> Any:
        return self._reading.value(field) if self._reading else None

    def _entrypoint(self, instance: Instance) -> Path:
        if not (path := self.workspace.entrypoint_of(instance)).is_file():
            raise ManifestError(
                [instance.fault(f"There is no file {path}. Put it back, or name another.", "entrypoint")]
            )
        return self._written_for_us(path)

    def _written_for_us(self, path: Path) -> Path:
        module = self.workspace.source(path)
        if isinstance(module, ast.Module) and source.imports(module, "nemo_gym"):
            raise SetupError(
                f"{path} is written for NeMo Gym's own runtime. Start its servers with NeMo Gym, and give "
                "--resources-url or --agent-url."
            )
        return path

    def _root_of(self, path: Path) -> Path | None:
        roots = [root for root in self.workspace.roots if path.is_relative_to(root)]
        return max(roots, key=lambda root: len(root.parts), default=None)

    def _module(self, path: Path) -> Any:
        return load_module(path, self._root_of(path))

    def _class_in(self, path: Path, base: type[_Class]) -> type[_Class]:
        return only_class(self._module(path), base)
