"""The catalog's entries, and finding some among them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from gym_core.manifest.config import blocks_in
from gym_core.manifest.documents import Map, child_of
from gym_core.manifest.faults import Fault
from gym_core.manifest.inheritance import leaves
from gym_core.manifest.model import Manifest
from gym_core.manifest.terms import AGENTS, RESOURCES, WorkloadKind

if TYPE_CHECKING:
    from gym_core.manifest.lacks import Lack
    from gym_core.manifest.provenance import Certificate

NO_MANIFEST, BROKEN, EXPERIMENTAL, VALIDATED = "no-manifest", "broken", "experimental", "validated"

_OF_THE_MANIFEST = ("version", "integration_profile", "modality", "licensing", "lifecycle")
_CLOSE_ENOUGH = 0.7


class CatalogEntry(NamedTuple):
    kind: str
    name: str
    config_path: str | None
    manifest_path: str | None = None
    manifest: Manifest | None = None
    faults: Sequence[Fault] = ()
    domain: str | None = None
    description: str | None = None
    certificate: "Certificate | None" = None
    """Only one that matches its content."""
    indexed: Mapping[str, Any] | None = None
    """What an index says of it, where it is not on this disk."""
    lacks: "Sequence[Lack] | None" = None
    """Before it can run on this machine. None where nobody has looked."""

    @property
    def status(self) -> str | None:
        if self.certificate:
            return VALIDATED
        if self.manifest_path is None:
            return NO_MANIFEST
        if self.faults:
            return BROKEN
        return EXPERIMENTAL if self.manifest and self.manifest.experimental else None

    def listed(self) -> dict[str, Any]:
        if self.indexed:
            return dict(self.indexed)
        return {
            "name": self.name,
            "kind": self.kind,
            **({"status": self.status} if self.status else {}),
            "domain": self.domain,
            "description": self.description,
            **{name: getattr(self.manifest, name, None) for name in _OF_THE_MANIFEST},
            **({"errors": list(map(str, self.faults))} if self.faults else {}),
            **({} if self.lacks is None else {"lacks": [lack._asdict() for lack in self.lacks]}),
        }

    def inspected(self, config: Map | None) -> dict[str, Any]:
        blocks = list(blocks_in(config)) if config else []
        listed = self.listed()
        agents = [each for each in blocks if each.type == AGENTS]
        datasets = [child_of(each, "name") for agent in agents for each in _datasets_in(agent.settings)]
        details = {
            "config": self.config_path,
            "status": self.status,
            "manifest": self.manifest_path,
            "certificate": self.certificate and self.certificate.summary(),
            **{name.removeprefix("integration_"): listed[name] for name in _OF_THE_MANIFEST},
            "resources servers": ", ".join(each.implementation for each in blocks if each.type == RESOURCES),
            "agent": agents[0].implementation if agents else None,
            "datasets": ", ".join(str(name) for name in datasets if name),
            "errors": "\n".join(listed.get("errors", ())),
        }
        return {
            "name": self.name,
            "type": self.kind,
            "domain": self.domain,
            "description": self.description,
            "details": {key: value for key, value in details.items() if value},
        }


def described_by(config: Map) -> dict[str, Any]:
    """The first domain and description in any server's settings."""
    found: dict[str, str] = {}
    for block in blocks_in(config):
        for key in ("domain", "description"):
            if block.settings.get(key):
                found.setdefault(key, str(block.settings[key]))
    return found


def is_benchmark_config(config: Map) -> bool:
    return sum(path[-1] == "type" and value == "benchmark" for path, value in leaves(config)) == 1


def kind_of_server_config(config: Map) -> WorkloadKind | None:
    """A resources server's config is a workload if an agent in it has datasets."""
    blocks = list(blocks_in(config))
    datasets = [each for block in blocks if block.type == AGENTS for each in _datasets_in(block.settings)]
    if not (datasets and any(block.type == RESOURCES for block in blocks)):
        return None
    return "benchmark" if any(each.get("type") == "benchmark" for each in datasets) else "environment"


def filtered(entries: Iterable[CatalogEntry], wanted: Mapping[str, str]) -> tuple[list[CatalogEntry], int]:
    """The entries with all these values, and how many more were left out only because they lack a field."""
    kept, lacking = [], 0
    for entry in entries:
        values = [(entry.listed().get(name), value) for name, value in wanted.items()]
        if all(found is None or found.casefold() == value.strip().casefold() for found, value in values):
            if all(found is not None for found, _ in values):
                kept.append(entry)
            else:
                lacking += 1
    return kept, lacking


def ranked(entries: Iterable[CatalogEntry], query: str) -> list[CatalogEntry]:
    """Best first. Every word must match, and a name counts for more than a domain, and that than a description."""
    phrase = query.strip().lower()
    scored = [(_relevance(phrase, entry), entry) for entry in entries]
    scored.sort(key=lambda pair: (-pair[0], len(pair[1].name)))
    return [entry for relevance, entry in scored if relevance]


def _relevance(phrase: str, entry: CatalogEntry) -> float:
    fields = [(text or "").lower() for text in (entry.name, entry.domain, entry.description)]

    def score(term: str) -> float:
        return max(weight * _likeness(term, text) for weight, text in zip((2, 1.2, 1), fields, strict=True))

    by_word = [score(word) for word in phrase.split()] or [0]
    of_words = 0.9 * sum(by_word) / len(by_word) if all(by_word) else 0
    return max(score(phrase), of_words)


def _likeness(term: str, text: str) -> float:
    if not term:
        return 0
    words = re.split(r"[\s_/.,:;()-]+", text)
    if term not in text:
        return max(_ratio(term, word) for word in (text, *words))
    if term == text:
        return 8
    if term in words:
        return 6
    return 4 if any(word.startswith(term) for word in words) else 2


@cache
def _ratio(term: str, word: str) -> float:
    if 2 * min(len(term), len(word)) < _CLOSE_ENOUGH * (len(term) + len(word)):
        return 0
    ratio = SequenceMatcher(None, term, word).ratio()
    return ratio if ratio >= _CLOSE_ENOUGH else 0


def _datasets_in(settings: Map) -> list[Map]:
    listed = settings.get("datasets")
    return [each for each in listed if isinstance(each, Map)] if isinstance(listed, list) else []
