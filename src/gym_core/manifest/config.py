"""A Gym config, resolved offline into its server instances."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import Field, ValidationError

from gym_core.errors import closest, did_you_mean
from gym_core.manifest.documents import Map, child_of, dotted, located, place_of
from gym_core.manifest.faults import Fault, Place, warning
from gym_core.manifest.inheritance import MISSING, Directives, Include, leaves, merged, replaced, with_includes
from gym_core.manifest.model import Count, Open, Text
from gym_core.manifest.reading import explained
from gym_core.manifest.terms import (
    AGENTS,
    DATASET_LICENCES,
    ENVIRONMENT_SERVERS,
    MODELS,
    RESOURCES,
    SERVER_TYPES,
    STOCK_AGENT,
    DatasetType,
    Domain,
)

STAND_IN = "dummy_model"

Interpolate = Callable[[Map, Sequence[tuple[Any, ...]]], list[Any]]
"""The value at each path of a tree with `${...}` filled in, or the exception that says why it has none."""

_STAND_INS = {
    **dict.fromkeys(("policy_base_url", "policy_api_key", "policy_model_name"), ""),
    "policy_model": {MODELS: {STAND_IN: {"entrypoint": "app.py"}}},
}
_REFERENCE_TYPES = {"model_server": MODELS, "resources_server": RESOURCES, "agent_server": AGENTS}
_KEPT_BY_A_SWAP = ("resources_server", "model_server", "datasets")


class _HuggingFace(Open):
    type: Literal["huggingface"]
    repo_id: str


class _GitLab(Open):
    type: Literal["gitlab"]
    dataset_name: str
    version: str
    artifact_fpath: str


class ConfigDataset(Open):
    name: Text
    type: DatasetType
    jsonl_fpath: Text
    prepare_script: Text | None = None
    prepare_dependencies: list[Text] = Field(default_factory=list)
    prompt_config: Text | None = None
    num_repeats: Count = 1
    taskset: Text | None = None
    agent: Text | None = None
    source: Annotated[_HuggingFace | _GitLab, Field(discriminator="type")] | None = None


class Instance(NamedTuple):
    name: str
    type: str
    implementation: str
    settings: Map
    place: Place
    datasets: Sequence[ConfigDataset] = ()

    @property
    def path(self) -> tuple[str, str, str]:
        return self.name, self.type, self.implementation

    def referent(self, key: str) -> Any:
        """The name in the reference under `key`."""
        return child_of(self.settings, key, "name")

    def references(self) -> Iterator[tuple[str, str, Any]]:
        """Each reference's key, type and name."""
        for key, value in self.settings.items():
            if isinstance(value, dict) and value.get("type") in SERVER_TYPES and "name" in value:
                yield key, value["type"], value["name"]

    def fault(self, message: str, *keys: Any) -> Fault:
        place = place_of(self.settings, keys) if keys else self.place
        return Fault(place, message, dotted((self.name, *keys)))


class Config(NamedTuple):
    tree: Map
    as_written: Map
    """The same before `${...}` is filled in."""
    instances: dict[str, Instance]
    faults: list[Fault]

    @property
    def is_sound(self) -> bool:
        return all(fault.is_warning for fault in self.faults)

    def of_type(self, server_type: str) -> list[Instance]:
        return [each for each in self.instances.values() if each.type == server_type]


def blocks_in(tree: Map) -> Iterator[Instance]:
    """All that is shaped like a server, whether or not it is a valid one."""
    for name, block in tree.items():
        for server_type in SERVER_TYPES:
            if isinstance(implementations := child_of(block, server_type), Map):
                for implementation, settings in implementations.items():
                    if isinstance(settings, Map):
                        yield Instance(name, server_type, implementation, settings, place_of(tree, [name]))


def inherited(config: Map, include: Include, faults: list[Fault], overrides: Map | None = None) -> Map:
    """The tree after includes, stand-ins and directives."""
    tree = with_includes(config, include, faults)
    tree = merged(merged(tree, overrides, faults) if overrides else tree, located(_STAND_INS, config.place), faults)
    directives = Directives(tree, faults)
    tree = directives.applied()
    moves = {source[0]: heirs for source, heirs in directives.heirs.items() if len(source) == 1}
    return _following(tree, {old: str(heirs[0][0]) for old, heirs in moves.items() if list(map(len, heirs)) == [1]})


def resolve(
    config: Map, include: Include, interpolate: Interpolate, overrides: Map | None = None, judges: Iterable[str] = ()
) -> Config:
    """A run adds its `overrides`, and the names of the `judges` that it serves in place of the config's."""
    faults: list[Fault] = []
    tree = _without_stand_ins(_with_agent_swapped(inherited(config, include, faults, overrides), faults), faults)
    for name in (name for name in judges if name not in tree or child_of(tree, name, MODELS)):
        tree = merged(replaced(tree, [name], None), located({name: _STAND_INS["policy_model"]}, config.place), faults)
    as_written, unfilled = tree, []
    for path, value in leaves(tree):
        if value == MISSING:
            faults.append(_left_open(tree, path, "It is still ???. Give it a value in this config."))
        elif isinstance(value, str) and "${" in value and _is_read_offline(path):
            unfilled.append(path)
    for path, value in zip(unfilled, interpolate(tree, unfilled) if unfilled else (), strict=True):
        if isinstance(value, Exception):
            message = f"{value} Define it in this config, or read it with a default: ${{oc.env:NAME,default}}."
            if overrides is not None:
                message += " A run also reads values from env.yaml."
            faults.append(_left_open(tree, path, message))
        else:
            tree = replaced(tree, path, located(value, place_of(tree, path)))
    instances = _instances_in(tree, faults)
    for instance in instances.values():
        faults += _bad_references(instance, tree, instances)
    if overrides is None:  # A run shows no warnings.
        faults += _misspelt(tree, instances)
    fronted = {
        str(name) for each in instances.values() if each.type == ENVIRONMENT_SERVERS for *_, name in each.references()
    }
    for agent in (each for each in instances.values() if each.type == AGENTS and each.name not in fronted):
        message = "No environment server refers to this agent, so it gets a legacy_agent relay. Add one to say so."
        faults.append(warning(agent.place, message, agent.name))
    return Config(tree, as_written, instances, faults)


def _left_open(tree: Map, path: tuple[Any, ...], message: str) -> Fault:
    """A dataset's value is needed even to prepare it, so that one is a plain fault."""
    return Fault(place_of(tree, path), message, dotted(path), left_open="" if "datasets" in path else dotted(path))


def _is_read_offline(path: tuple[Any, ...]) -> bool:
    """Deeper settings are the server's own to fill in, where its secrets are."""
    if len(path) < 4 or path[1] not in SERVER_TYPES:
        return len(path) == 1 or (len(path) == 2 and isinstance(path[1], int))
    key, rest = path[3], path[4:]
    if key == "datasets" and len(rest) == 2:
        return rest[1] in ConfigDataset.model_fields
    return not rest or (len(rest) == 1 and (isinstance(rest[0], int) or rest[0] in ("name", "type")))


def _following(tree: Map, renamed: dict[str, str]) -> Map:
    """Environment servers follow an agent to its new name."""
    for server in (each for each in list(blocks_in(tree)) if each.type == ENVIRONMENT_SERVERS):
        for key, server_type, name in server.references():
            new = str(name)
            for _ in renamed:  # A longer chain would be a cycle.
                if server_type == AGENTS and new in renamed and new not in tree:
                    new = renamed[new]
            if new != str(name):
                tree = replaced(tree, (*server.path, key, "name"), new)
    return tree


def _with_agent_swapped(tree: Map, faults: list[Fault]) -> Map:
    """An agent whose resources server is `???` is a template, which takes the place of the others."""
    agents = [each for each in blocks_in(tree) if each.type == AGENTS and "resources_server" in each.settings]
    templates = [each for each in agents if each.referent("resources_server") == MISSING]
    targets = [each for each in agents if each not in templates]
    if not templates:
        return tree
    if len(templates) > 1 or not targets:
        cause = "Another agent does so too" if templates[1:] else "There is no agent for it to replace"
        message = f"With ??? here, this agent replaces the others. {cause}. Name its resources server."
        faults.append(templates[-1].fault(message, "resources_server", "name"))
        return tree
    [template], renamed = templates, {}
    swapped: Map = replaced(tree, [template.name], None)
    del swapped[template.name]
    for target in targets:
        settings = template.settings
        for key in (key for key in _KEPT_BY_A_SWAP if key in target.settings):
            settings = replaced(settings, [key], target.settings[key])
        stem = target.name.removesuffix(target.implementation).rstrip("_")
        name = renamed[target.name] = f"{stem}_{template.implementation}".lstrip("_")
        del swapped[target.name]
        block = located({AGENTS: {}}, target.place)
        block[AGENTS][template.implementation] = settings
        swapped[name], swapped.places[name] = block, target.place
    return _following(swapped, renamed)


def _without_stand_ins(tree: Map, faults: list[Fault]) -> Map:
    for name, block in list(tree.items()):
        models = child_of(block, MODELS)
        if isinstance(models, Map) and len(models) == 2 and isinstance(models.get(STAND_IN), Map):
            [real] = models.keys() - {STAND_IN}
            if isinstance(models[real], Map):
                only = Map({real: merged(models[STAND_IN], models[real], faults)}).at(models.place)
                tree = replaced(tree, (name, MODELS), only)
    return tree


def _instances_in(tree: Map, faults: list[Fault]) -> dict[str, Instance]:
    instances: dict[str, Instance] = {}
    for block in blocks_in(tree):
        if not isinstance(block.settings.get("entrypoint"), str):
            fault = block.fault("It has no entrypoint, so it is no server. Add `entrypoint: app.py`, or remove it.")
            faults.append(fault._replace(is_warning="entrypoint" not in block.settings))
            continue
        if block.name in instances or len(tree[block.name][block.type]) > 1:
            others = ", ".join(each.implementation for each in blocks_in(tree) if each.name == block.name)
            faults.append(block.fault(f"An instance has one implementation, and this has: {others}. Keep one."))
        domain, domains = block.settings.get("domain"), get_args(Domain)
        if (block.type == RESOURCES or domain is not None) and domain not in domains:
            message = f"It must be one of {', '.join(domains)}.{did_you_mean(str(domain), domains)}"
            faults.append(block.fault(message, "domain"))
        instances[block.name] = block._replace(datasets=list(_datasets_of(block, faults)))
    return instances


def _datasets_of(block: Instance, faults: list[Fault]) -> Iterator[ConfigDataset]:
    listed = block.settings.get("datasets") or []
    if not (isinstance(listed, list) and all(isinstance(each, Map) for each in listed)):
        faults.append(block.fault("It must be a list of mappings. Start each dataset with `- name:`.", "datasets"))
        return
    for index, given in enumerate(listed):
        try:
            dataset = ConfigDataset.model_validate(given)
        except ValidationError as error:
            faults += explained(error, ConfigDataset, given, f"{block.name}.datasets.{index}.")
            continue
        licence = given.get("license")
        if dataset.type == "benchmark" and dataset.prepare_script is None:
            faults.append(block.fault("A benchmark dataset needs it. Add it.", "datasets", index, "prepare_script"))
        needs_licence = dataset.type in ("train", "validation") or (dataset.type == "example" and licence is not None)
        if needs_licence and str(licence) not in DATASET_LICENCES:
            hint = did_you_mean(str(licence), DATASET_LICENCES) or f" They are: {'; '.join(DATASET_LICENCES)}."
            message = f"A config's dataset needs one of NeMo Gym's licence names, which are not SPDX.{hint}"
            faults.append(block.fault(message, "datasets", index, "license"))
        yield dataset if dataset.type == "benchmark" else dataset.model_copy(update={"prompt_config": None})


def _misspelt(tree: Map, instances: dict[str, Instance]) -> Iterator[Fault]:
    """A config may hold any key, so only near misses are named."""
    blocks: list[tuple[Any, Sequence[str]]] = [(tree, ("config_paths", "rollout_collection_driver"))]
    blocks += [(block, ("_inherit_from", "_delete_key")) for block in tree.values()]
    for each in instances.values():
        if each.implementation == STOCK_AGENT:
            blocks.append((each.settings, ("max_steps", "model_server", "resources_server", "datasets")))
        if each.datasets:
            blocks += [(dataset, list(ConfigDataset.model_fields)) for dataset in each.settings["datasets"]]
            if "num_repeats" in each.settings:
                message = "It has no effect here. Indent it under a dataset."
                yield each.fault(message, "num_repeats")._replace(is_warning=True)
    for block, known in blocks:
        for key in block if isinstance(block, Map) else ():
            if key not in known and (meant := closest(str(key), known, cutoff=0.9)):
                yield warning(place_of(block, [key]), f"It is ignored. Did you mean {meant!r}?", str(key))


def _bad_references(instance: Instance, tree: Map, instances: dict[str, Instance]) -> Iterator[Fault]:
    for key, wanted in _REFERENCE_TYPES.items():
        if isinstance(given := instance.settings.get(key), Map) and given.get("type") != wanted:
            yield instance.fault(f"It refers to the type {given.get('type')!r:.60}. Write `type: {wanted}`.", key)
    for key, server_type, name in instance.references():
        fitting = [each.name for each in instances.values() if each.type == server_type]
        if name in fitting or name == MISSING:
            continue
        left_open = ""
        if isinstance(name, str) and child_of(tree, name, server_type):
            message = (
                f"{name!r} has no entrypoint, so it is no server. Add `entrypoint: app.py` at {place_of(tree, [name])}."
            )
        else:
            hint = did_you_mean(str(name), fitting) or f" There are: {', '.join(fitting) or 'none'}."
            message = f"No instance under {server_type} is named {name!r:.100} (`_inherit_from` renames one).{hint}"
            if server_type == MODELS and key != "model_server" and isinstance(name, str):
                message += f" A run can also be given it, with --judge {name:.100}=URL."
                left_open = f"{name}.{MODELS}"
        yield instance.fault(message, key, "name")._replace(left_open=left_open)
