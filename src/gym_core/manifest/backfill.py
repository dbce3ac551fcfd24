"""A manifest for a workload that has only a config, and the list of those that may still go without."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gym_core.manifest.catalog import CatalogEntry
from gym_core.manifest.composition import Composition
from gym_core.manifest.documents import written
from gym_core.manifest.faults import raise_errors
from gym_core.manifest.reading import read_manifest
from gym_core.manifest.source import UNKNOWN
from gym_core.manifest.terms import AGENT_LOOP, DATASET_LICENCES, EXTERNAL_LOOP, VERIFIER
from gym_core.model_call import without_nulls

_MEDIA = re.compile(r"""['"]input_(image|audio|video)['"]""")


class ManifestDraft(NamedTuple):
    text: str
    placeholders: list[str]
    """The fields that nothing shows. Each has a TODO."""


def draft_manifest(
    entry: CatalogEntry,
    config_path: str,
    parts: Composition,
    profile: str,
    rows: Sequence[Any],
    rewards: Sequence[float],
) -> ManifestDraft:
    """`rows` are some of its tasks, and `rewards` those of its recorded rollouts."""
    mirrors = parts.mirrors()
    server = parts.resources or parts.agent
    benchmarks = [each for each in mirrors["datasets"] if each["type"] == "benchmark"]
    prompt = next(filter(None, (each["prompt_config"] for each in benchmarks)), None)
    media = sorted(set(_MEDIA.findall(repr(rows))))
    can_loop = mirrors["model_server"] and (profile != VERIFIER or mirrors["resources_server"])
    is_profile_known = profile != UNKNOWN and (can_loop or profile not in (VERIFIER, AGENT_LOOP))
    inferred: dict[str, Any] = {
        "name": entry.name,
        "version": "0.1.0",
        "kind": entry.kind,
        "integration_profile": profile if is_profile_known else None,
        "domain": server.settings.get("domain") or entry.domain,
        "description": server.settings.get("description") or entry.description,
        "modality": "+".join(["text", *media]) if rows or prompt else None,
        "licensing": _licensing(each.get("license") for each in parts.owner.settings["datasets"]),
        "authors": None,
        "reward": None,
        **({"canonical_split": None} if entry.kind == "benchmark" else {}),
    }
    guesses = {
        "integration_profile": AGENT_LOOP if mirrors["model_server"] else EXTERNAL_LOOP,
        "domain": "other",
        "description": f"TODO: say what {entry.name} tests.",
        "modality": "text",
        "licensing": "unknown",
        "authors": ["TODO"],
        "reward": {"range": [min([0.0, *rewards]), max([1.0, *rewards])], "higher_is_better": True},
        "canonical_split": "TODO",
    }
    placeholders = [name for name, value in inferred.items() if value is None]
    fields = inferred | {name: guesses[name] for name in placeholders} | {"config_path": config_path}
    fields |= {name: value for name, value in mirrors.items() if value is not None or name == "resources_server"}
    fields["datasets"] = list(map(without_nulls, mirrors["datasets"]))
    if prompt:
        fields["standard_prompt_config"] = prompt
    elif benchmarks:
        fields["prompt_source"] = "prepared"
    text = ""
    for name, value in fields.items():
        if name in placeholders:
            text += "# TODO: nothing in the config or the code shows this.\n"
        text += written({name: value})
    raise_errors(read_manifest(text, f"the manifest of {entry.name}").faults)
    return ManifestDraft(text, placeholders)


def baseline_of(entries: Iterable[CatalogEntry]) -> str:
    lines = (f"{entry.kind} {entry.name}\n" for entry in entries if entry.manifest_path is None)
    return "# The workloads that need no manifest yet.\n" + "".join(lines)


def is_baseline(text: str) -> bool:
    return all(re.match(r"\s*($|#|environment\s|benchmark\s)", line) for line in text.splitlines())


def against_baseline(entries: Iterable[CatalogEntry], text: str) -> tuple[list[CatalogEntry], list[str]]:
    """The entries that need a manifest, and the lines that no longer excuse any."""
    known = dict.fromkeys(" ".join(line.split(None, 1)).strip() for line in text.splitlines())
    legacy = {f"{entry.kind} {entry.name}": entry for entry in entries if entry.manifest_path is None}
    spare = [line for line in known if line[:1] not in ("", "#") and line not in legacy]
    return [entry for line, entry in legacy.items() if line not in known], spare


def _licensing(names: Iterable[Any]) -> str | None:
    """All its datasets' licences, if each that is stated has an SPDX name."""
    found = {DATASET_LICENCES.get(str(name), "") for name in names if name is not None}
    if "internal" in found:
        return "internal"
    return " AND ".join(sorted(found)) if found and all(found) else None
