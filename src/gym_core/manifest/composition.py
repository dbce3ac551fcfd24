"""Which of a config's instances make up the workload, and what the manifest must mirror of them."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gym_core.errors import did_you_mean
from gym_core.manifest.config import STAND_IN, Config, ConfigDataset, Instance
from gym_core.manifest.documents import child_of, place_of
from gym_core.manifest.faults import Fault, ManifestError, Place
from gym_core.manifest.model import Dataset
from gym_core.manifest.terms import AGENTS, ENVIRONMENT_SERVERS, GYMNASIUM_AGENT, RESOURCES

DRIVER_KEY = "rollout_collection_driver"

_GYMNASIUM_STEPS = 10
_PREFERRED_TYPES = ("benchmark", "example", "validation", "train")
_PATHS = ("jsonl_fpath", "prepare_script", "prompt_config")


class Composition(NamedTuple):
    config: Config
    owner: Instance
    """The instance whose datasets are used."""
    agent: Instance
    resources: Instance | None
    model: Instance | None

    @property
    def driver(self) -> str | None:
        named = self.config.tree.get(DRIVER_KEY)
        return None if named is None else str(named)

    @property
    def environment_server(self) -> Instance | None:
        servers = self.config.of_type(ENVIRONMENT_SERVERS)
        return next((each for each in servers if each.referent("agent_server") == self.agent.name), None)

    def dataset(self, name: str | None = None) -> ConfigDataset | None:
        """By its name or type. The default is a benchmark's own, and otherwise the examples."""
        datasets = self.owner.datasets
        named = [each for each in datasets if each.name == name]
        typed = [each for wanted in ([name] if name else _PREFERRED_TYPES) for each in datasets if each.type == wanted]
        return next(iter(named + typed), None)

    def max_steps(self) -> int | None:
        """An environment variable gives it as text."""
        if (steps := self.agent.settings.get("max_steps")) is None:
            return _GYMNASIUM_STEPS if self.agent.implementation == GYMNASIUM_AGENT else None
        if not re.fullmatch("[1-9][0-9]{0,17}", str(steps)):
            raise ManifestError([self.agent.fault(f"It is {steps!r:.60}. Give a whole number from 1.", "max_steps")])
        return int(steps)

    def components(self) -> list[dict[str, Any]]:
        roles = {"resources_server": self.resources, "agent_server": self.agent, "model_server": self.model}
        return [
            {
                "role": role,
                "name": each.name,
                "implementation": "runtime-selected" if each.implementation == STAND_IN else each.implementation,
                "boundary": each.type,
                "entrypoint": None if each.implementation == STAND_IN else each.settings["entrypoint"],
            }
            for role, each in roles.items()
            if each
        ]

    def mirrors(self, *, as_written: bool = True) -> dict[str, Any]:
        """`as_written` leaves `${...}` in dataset paths, so that no machine's own path gets into a manifest."""
        mode = self.resources and self.resources.settings.get("grading_mode")
        written = child_of(self.config.as_written, *self.owner.path, "datasets") if as_written else None
        datasets = []
        for index, dataset in enumerate(self.owner.datasets):
            fields = {name: getattr(dataset, name) for name in Dataset.model_fields}
            for name in (name for name in _PATHS if fields[name]):
                path = str(child_of(written, index, name) or fields[name]).strip()
                fields[name] = posixpath.normpath(path) if dataset.type == "benchmark" and ".." not in path else path
            datasets.append(fields)
        return {
            "resources_server": self.resources and self.resources.implementation,
            "agent_server": self.agent.implementation,
            "datasets": datasets,
            "model_server": self.agent.referent("model_server"),
            "rollout_driver": self.driver,
            "grading_mode": None if mode is None else str(mode),
        }

    def drift(self, field: str, mirrored: Any) -> list[tuple[tuple[Any, ...], str]]:
        """Where one of a manifest's mirrors differs from the config, and how."""
        if mirrored == self.mirrors(as_written=False)[field]:
            return []
        return list(_differences((field,), mirrored, self.mirrors()[field]))


def compose(config: Config, dataset_owner: str | None, named_at: Place) -> Composition:
    owner = _owner(config, dataset_owner, named_at)
    agents = {agent.name: agent for agent in _agents_of(config, owner)}
    if len(agents) > 1:
        message = f"Its datasets lead to several agents: {', '.join(agents)}. Pin them all to one, with `agent:`."
        raise ManifestError([owner.fault(message, "datasets")])
    [agent] = agents.values()
    resources = owner if owner.type == RESOURCES else config.instances.get(str(agent.referent("resources_server")))
    return Composition(config, owner, agent, resources, config.instances.get(str(agent.referent("model_server"))))


def _owner(config: Config, named: str | None, named_at: Place) -> Instance:
    by_type = {
        kind: {each.name: each for each in config.of_type(kind) if each.datasets} for kind in (RESOURCES, AGENTS)
    }
    if named is not None:
        if named in (holders := by_type[RESOURCES] | by_type[AGENTS]):
            return holders[named]
        hint = did_you_mean(named, holders) or f" These have: {', '.join(holders) or 'none'}."
        raise ManifestError(
            [Fault(named_at, f"No resources server or agent {named!r} has datasets.{hint}", "dataset_owner")]
        )
    holders = by_type[RESOURCES] or by_type[AGENTS]
    if len(holders) == 1:
        return next(iter(holders.values()))
    if holders:
        message = f"Several instances have datasets: {', '.join(holders)}. Name one as the manifest's dataset_owner."
    else:
        message = "No resources server or agent has datasets. List some under its `datasets`."
    raise ManifestError([Fault(place_of(config.tree), message)])


def _agents_of(config: Config, owner: Instance) -> Iterator[Instance]:
    users = [each for each in config.of_type(AGENTS) if each.referent("resources_server") == owner.name]
    candidates = {each.name: each for each in ([owner] if owner.type == AGENTS else users)}
    pin = next((dataset.agent for dataset in owner.datasets if dataset.agent), None)
    for index, dataset in enumerate(owner.datasets):
        name, where = dataset.agent or pin, ("datasets", index)
        if dataset.taskset is not None:
            if dataset.agent:
                raise ManifestError([owner.fault("A dataset with a taskset has no pin. Remove it.", *where, "agent")])
            yield _routed_agent(config, owner, dataset.taskset, (*where, "taskset"))
        elif name in candidates:
            yield candidates[name]
        elif name is None and len(candidates) == 1:
            yield from candidates.values()
        else:
            choices = f"Pin one of {', '.join(candidates)} with `agent:`." if candidates else "Add one that does."
            cause = (
                f"{name!r} is no agent of {owner.name}" if name else f"{len(candidates)} agents refer to {owner.name}"
            )
            raise ManifestError([owner.fault(f"{cause}. {choices}", *where, "agent")])


def _routed_agent(config: Config, owner: Instance, taskset: str, where: tuple[Any, ...]) -> Instance:
    server = config.instances.get(str(child_of(config.tree, "environment_server_routes", taskset)))
    if server is None or server.type != ENVIRONMENT_SERVERS:
        message = f"environment_server_routes.{taskset} names no environment server. Add that route."
        raise ManifestError([owner.fault(message, *where)])
    agents = list(dict.fromkeys(str(name) for _, kind, name in server.references() if kind == AGENTS))
    if owner.type == AGENTS:
        chosen, fits = owner.name, owner.name in agents
    else:
        chosen = str(server.referent("agent_server") or (agents[0] if len(agents) == 1 else ""))
        fits = server.referent("resources_server") == owner.name
    if not fits or chosen not in config.instances:
        message = (
            f"It is routed to {server.name}, which must refer to {owner.name} and have one agent_server. Mend that."
        )
        raise ManifestError([owner.fault(message, *where)])
    return config.instances[chosen]


def _differences(path: tuple[Any, ...], mirrored: Any, actual: Any) -> Iterator[tuple[tuple[Any, ...], str]]:
    if isinstance(mirrored, list) and _names(mirrored) == _names(actual):
        for index, (ours, theirs) in enumerate(zip(mirrored, actual, strict=True)):
            for key in theirs:
                yield from _differences((*path, index, key), ours[key], theirs[key])
    elif mirrored != actual:
        ours, theirs = ("nothing" if each is None else repr(_names(each)) for each in (mirrored, actual))
        yield path, f"The manifest has {ours}, but the config has {theirs}. Mend the config, or copy it with --sync."


def _names(value: Any) -> Any:
    return [each["name"] for each in value if isinstance(each, Mapping)] if isinstance(value, list) else value
