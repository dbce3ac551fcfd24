"""The files of a new workload, as a plan: each path with its text."""

import json
import keyword
import re
from collections.abc import Iterator, Sequence
from string import Template
from typing import Any, NamedTuple

from gym_core.errors import InputError
from gym_core.manifest import templates
from gym_core.manifest.config import Instance, blocks_in
from gym_core.manifest.documents import Map, child_of, dotted, place_of, written
from gym_core.manifest.faults import Fault, raise_errors
from gym_core.manifest.model import Manifest
from gym_core.manifest.reading import read_manifest
from gym_core.manifest.terms import (
    AGENT_LOOP,
    AGENTS,
    DRIVER,
    ENVIRONMENT_SERVERS,
    EXTERNAL_LOOP,
    MODELS,
    RESOURCES,
    STOCK_AGENT,
    VERIFIER,
)
from gym_core.rollout.task import PARAMS

_MAX_NAME_LENGTH = 64
_QUESTIONS = {False: "What is 6 x 7? Reply with the number alone.", True: "Bring the total to 42 with the add tool."}
_AGENT_WORDS = {
    AGENT_LOOP: {
        "purpose": "Runs its own loop of model and tool calls.",
        "todo": "write the loop, with episode.model and episode.answer.",
    },
    EXTERNAL_LOOP: {
        "purpose": "Hands the episode to an outside harness.",
        "todo": "call it with episode.step, and return its answer.",
    },
}
_TODO = re.compile(r"TODO\b|(?i:todo)\s*($|[:(.,!]|[-\u2013\u2014]\s)")
_IMPORTED_NAMES = ("Task", "State", "Path", "Response", "Resources", "BaseModel", "VerifierFixture")


class Reused(NamedTuple):
    """A resources server whose verifier a new workload takes over."""

    name: str
    config: Map
    sample: dict[str, Any] | None
    """A request that it gives the full reward."""
    reward_range: tuple[float, float]
    higher_is_better: bool


class Scaffold(NamedTuple):
    kind: str
    """`environment`, `benchmark`, or `resources_server` for a server alone."""
    name: str
    profile: str = VERIFIER
    is_stateful: bool = False
    reused: Reused | None = None
    authors: Sequence[str] = ()
    licensing: str | None = None
    domain: str | None = None
    description: str | None = None

    @property
    def folder(self) -> str:
        return f"{self.kind}s/{self.name}"

    def files(self) -> dict[str, str]:
        self._check_name()
        if self.kind == "resources_server":
            self._replace(kind="environment").manifest({})  # The options are checked alike.
            return self._server_files()
        config, selectors = self._config()
        files = self._workload_files(config, self.manifest(selectors))
        return files | ({} if self.reused else self._server_files()) | self._agent_files()

    def _check_name(self) -> None:
        name = self.name
        if self.profile in _AGENT_WORDS and self._agent_implementation == STOCK_AGENT:
            raise InputError(f"Its agent would be named {STOCK_AGENT}, which is the stock one. Choose another name.")
        is_imported = not (self.reused and self.profile == VERIFIER)
        pattern = r"[a-z][a-z0-9_]*" if is_imported else r"[a-z0-9][a-z0-9._-]*"
        if re.fullmatch(pattern, name) and not keyword.iskeyword(name) and len(name) <= _MAX_NAME_LENGTH:
            return
        rule = "letters, digits and '_', from a letter" if is_imported else "letters, digits, '.', '_' and '-'"
        meant = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[: _MAX_NAME_LENGTH - 4]
        meant = meant if meant.isidentifier() and not keyword.iskeyword(meant) else f"env_{meant}".rstrip("_")
        raise InputError(
            f"{name!r:.100} cannot be a name. Use up to {_MAX_NAME_LENGTH} lower-case {rule}, and no Python keyword: "
            f"{meant}, for example."
        )

    def _workload_files(self, config: dict[str, Any], manifest: Manifest) -> dict[str, str]:
        question, row = self._example()
        files = {
            "__init__.py": "",
            "manifest.yaml": manifest.to_yaml(),
            "config.yaml": written(config),
            "README.md": self._filled(templates.WORKLOAD_README),
            "data/example.jsonl": _lines([row]),
        }
        if self.kind == "benchmark":
            params = {key: value for key, value in row[PARAMS].items() if key != "input"}
            fields = {key: value for key, value in row.items() if key != PARAMS} | ({PARAMS: params} if params else {})
            rows = _lines([fields | {"question": question}])
            files |= {"data/example.jsonl": rows, "data/source.jsonl": rows}
            files |= {"prompt.yaml": templates.PROMPT, "prepare.py": templates.PREPARE}
        if self.profile == DRIVER:
            files["rollout_driver.py"] = templates.DRIVER
        return {f"{self.folder}/{name}": text for name, text in files.items()}

    def _server_files(self) -> dict[str, str]:
        folder = f"{RESOURCES}/{self.name}"
        server = f"{self.name}_resources_server"
        row = self._example()[1]
        settings = {"entrypoint": "app.py", "domain": self.domain or "other", "verified": False}
        if self.description:
            settings["description"] = self.description.replace("${", "\\${")
        config = {server: {RESOURCES: {self.name: settings}}}
        if self.kind == "resources_server":
            dataset = {"name": "example", "type": "example", "jsonl_fpath": f"{folder}/example.jsonl"}
            agent = f"{self.name}_{STOCK_AGENT}"
            config[agent] = {AGENTS: {STOCK_AGENT: _agent_settings(server) | {"datasets": [dataset]}}}
            config[f"{self.name}_environment_server"] = _relay_to(agent)
        files = {
            "__init__.py": "",
            "README.md": self._filled(templates.SERVER_README),
            "app.py": self._filled(templates.STATEFUL_SCORER if self.is_stateful else templates.SCORER),
            "requirements.txt": templates.REQUIREMENTS,
            "example.jsonl": _lines([row]),
            f"configs/{self.name}.yaml": written(config),
            "tests/__init__.py": "",
            "tests/test_app.py": templates.SCORER_TEST,
            "tests/verifier_cases.jsonl": _lines(self._cases(row)),
        }
        return {f"{folder}/{name}": text for name, text in files.items()}

    def _agent_files(self) -> dict[str, str]:
        if self.profile not in _AGENT_WORDS:
            return {}
        files = {"__init__.py": "", "README.md": templates.AGENT_README, "app.py": templates.AGENT}
        files["requirements.txt"] = templates.REQUIREMENTS
        return {f"{AGENTS}/{self._agent_implementation}/{name}": self._filled(text) for name, text in files.items()}

    def _cases(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        def case(name: str, kind: str, number: int) -> dict[str, Any]:
            played = {"tool_calls": [{"name": "add", "arguments": {"amount": each}} for each in (40, number - 40)]}
            request = row | {"response": "Done." if self.is_stateful else str(number)}
            expected = {"expected_reward": float(number == 42)}
            return {"name": name, "kind": kind, "request": request, **(played if self.is_stateful else {}), **expected}

        [field] = row.keys() - {PARAMS}
        request = {PARAMS: row[PARAMS], "response": "42"}
        malformed = {"name": f"no {field}", "kind": "malformed", "request": request, "expected_error": field}
        return [case("right", "full_reward", 42), case("wrong", "zero_reward", 41), malformed]

    def _example(self) -> tuple[str, dict[str, Any]]:
        question = _QUESTIONS[self.is_stateful]
        row: dict[str, Any] = {PARAMS: {"input": [{"role": "user", "content": question}]}}
        sample = self.reused and self.reused.sample
        if not (sample and isinstance(sample.get(PARAMS), dict)):
            return question, row | ({"expected_total": 42} if self.is_stateful else {"expected_answer": "42"})
        given = sample[PARAMS].get("input")
        last = given if not isinstance(given, list) else child_of(given[-1:], 0, "content")
        return last if isinstance(last, str) else question, {k: v for k, v in sample.items() if k != "response"}

    def _dataset(self) -> dict[str, Any]:
        dataset = {"name": self.name, "type": "example", "jsonl_fpath": f"{self.folder}/data/example.jsonl"}
        if self.kind == "benchmark":
            dataset |= {"type": "benchmark", "prepare_script": f"{self.folder}/prepare.py"}
            dataset["prompt_config"] = f"{self.folder}/prompt.yaml"
        return dataset

    def _config(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The config, and what the manifest needs in order to select from it."""
        source = self.reused.name if self.reused else self.name
        config: dict[str, Any] = {"config_paths": [f"{RESOURCES}/{source}/configs/{source}.yaml"]}
        datasets = {"datasets": [self._dataset()]}
        selectors = dict[str, Any]()
        if self.reused:
            instances, selectors = self._reusing(self.reused, datasets)
            config |= instances
        else:
            server, agent = f"{self.name}_resources_server", f"{self.name}_agent"
            config[server] = {RESOURCES: {self.name: datasets}}
            config[agent] = {AGENTS: {self._agent_implementation: _agent_settings(server)}}
            config[f"{self.name}_environment_server"] = _relay_to(agent)
        return config | ({"rollout_collection_driver": self._driver} if self._driver else {}), selectors

    def _reusing(self, reused: Reused, datasets: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        server, old_agent, old_front = reusable_parts(reused.name, reused.config)
        stem = self.name.replace(".", "_")  # A dot would part the path of a directive.
        agent, front = (
            f"{stem}_catalog_{role}" if f"{stem}_{role}" in reused.config else f"{stem}_{role}"
            for role in ("agent", "environment_server")
        )
        moves = old_agent is not None and self._agent_implementation == STOCK_AGENT
        instances = {
            agent: {AGENTS: {self._agent_implementation: _agent_settings(server.name) | datasets}},
            front: _relay_to(agent),
        }
        if old_agent and moves:
            instances[agent] = {"_inherit_from": old_agent.name, AGENTS: {STOCK_AGENT: datasets}}
        if old_front and moves:
            routed = {old_front.implementation: {"agent_server": {"name": agent}}}
            instances[front] = {"_inherit_from": old_front.name, ENVIRONMENT_SERVERS: routed}
        has_rival = server.settings.get("datasets") or (old_agent and not moves and old_agent.settings.get("datasets"))
        mode = server.settings.get("grading_mode")
        selectors = {"dataset_owner": agent if has_rival else None, "grading_mode": None if mode is None else str(mode)}
        selectors["domain"] = self.domain or server.settings.get("domain") or "other"
        if old_agent and moves:
            selectors["model_server"] = old_agent.referent("model_server")
        return instances, selectors

    def manifest(self, selectors: dict[str, Any]) -> Manifest:
        reused, is_benchmark = self.reused, self.kind == "benchmark"
        fields = {
            "name": self.name,
            "version": "0.1.0",
            "kind": self.kind,
            "integration_profile": self.profile,
            "domain": self.domain or "other",
            "description": f"TODO: say what {self.name} tests." if self.description is None else self.description,
            "modality": "text",
            "licensing": self.licensing or "unknown",
            "authors": list(self.authors) or ["TODO"],
            "reward": {
                "range": list(reused.reward_range) if reused else [0.0, 1.0],
                "higher_is_better": reused.higher_is_better if reused else True,
            },
            "resources_server": reused.name if reused else self.name,
            "agent_server": self._agent_implementation,
            "datasets": [self._dataset()],
            "model_server": "policy_model",
            "rollout_driver": self._driver,
            "state": "per_session" if self.is_stateful else None,
            "canonical_split": "TODO" if is_benchmark else None,
            "standard_prompt_config": f"{self.folder}/prompt.yaml" if is_benchmark else None,
        }
        reading = read_manifest(written(fields | selectors), "")
        if reading.manifest is None:
            raise InputError(" ".join(f"{fault.field}: {fault.message}" for fault in reading.faults))
        return reading.manifest

    @property
    def _agent_implementation(self) -> str:
        return f"{self.name}_agent" if self.profile in _AGENT_WORDS else STOCK_AGENT

    @property
    def _driver(self) -> str | None:
        return f"{self.kind}s.{self.name}.rollout_driver:run_rollout_collection" if self.profile == DRIVER else None

    def _filled(self, template: str) -> str:
        class_name = self.name.title().replace("_", "")
        if not class_name or class_name in _IMPORTED_NAMES or keyword.iskeyword(class_name):
            class_name += "Environment"
        words = {"name": self.name, "kind": self.kind, "Class": class_name, **_AGENT_WORDS.get(self.profile, {})}
        return Template(template).substitute(words)


def reusable_parts(name: str, config: Map) -> tuple[Instance, Instance | None, Instance | None]:
    """A server config's resources server, its agent, and the environment server before that."""
    blocks = list(blocks_in(config))
    servers, agents, models, fronts = (
        [each for each in blocks if each.type == kind] for kind in (RESOURCES, AGENTS, MODELS, ENVIRONMENT_SERVERS)
    )
    fronts = [each for each in fronts if agents and each.referent("agent_server") == agents[0].name]
    routes = config.get("environment_server_routes")
    is_derived = any({"_inherit_from", "_copy"} & config[each.name].keys() for each in fronts)
    is_routed = isinstance(routes, dict) and any(each.name in routes.values() for each in fronts)
    is_one_server = [each.implementation for each in servers] == [name]
    found_agents = [(each.implementation, each.referent("resources_server")) for each in agents]
    is_stock = not agents or found_agents == [(STOCK_AGENT, server.name) for server in servers[:1]]
    is_plain_front = len(fronts) <= 1 and not (is_derived or is_routed)
    needs = {
        f"exactly one resources server, of the implementation {name}": is_one_server,
        "no model server": not models,
        f"at most one agent, a {STOCK_AGENT} of that server": is_stock,
        "at most one environment server, which no route names and which is no heir": is_plain_front,
    }
    raise_errors(
        Fault(place_of(config), f"To be reused, this config must have {need}. Compose it by hand instead.")
        for need, is_met in needs.items()
        if not is_met
    )
    return servers[0], next(iter(agents), None), next(iter(fronts), None)


def placeholders_in(manifest: Manifest, document: Map) -> Iterator[Fault]:
    """What `init` left for the author. A description that begins "Todo list" is not one."""
    texts: dict[tuple[Any, ...], str | None] = {("authors", at): each for at, each in enumerate(manifest.authors)}
    names = ["description", *(("canonical_split", "standard_prompt_config") if manifest.kind == "benchmark" else ())]
    for path, text in (texts | {(name,): getattr(manifest, name) for name in names}).items():
        if text and (_TODO.match(text) if path == ("description",) else re.match(r"(?i)todo\b", text)):
            yield Fault(place_of(document, path), f"{text!r:.60} is a placeholder. Replace it.", dotted(path))
    if manifest.licensing == "unknown":
        message = "It is unknown. Give an SPDX expression, a LicenseRef-NAME, internal or proprietary."
        yield Fault(place_of(document, ["licensing"]), message, "licensing")


def is_example_row(row: Any) -> bool:
    return any(question in json.dumps(row) for question in _QUESTIONS.values())


def _agent_settings(server: str) -> dict[str, Any]:
    return {
        "entrypoint": "app.py",
        "resources_server": {"type": RESOURCES, "name": server},
        "model_server": {"type": MODELS, "name": "policy_model"},
    }


def _relay_to(agent: str) -> dict[str, Any]:
    settings = {"entrypoint": "app.py", "agent_server": {"type": AGENTS, "name": agent}}
    return {ENVIRONMENT_SERVERS: {"legacy_agent": settings}}


def _lines(rows: Sequence[Any]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
