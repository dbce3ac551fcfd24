"""Writing new files, all or none: the scaffolds of `gym env init`, and the manifests of `gym env backfill`."""

import ast
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from gym_adapters.rows import read_rows
from gym_adapters.storage.files import reporting
from gym_adapters.workspace.roots import Workspace, real
from gym_core.errors import GymError, InputError
from gym_core.manifest import source
from gym_core.manifest.backfill import draft_manifest
from gym_core.manifest.catalog import CatalogEntry
from gym_core.manifest.composition import compose
from gym_core.manifest.documents import written
from gym_core.manifest.faults import Place, raise_errors
from gym_core.manifest.scaffold import Reused, reusable_parts
from gym_core.manifest.terms import CONFIG_FILE, MANIFEST_FILE, RESOURCES
from gym_core.strict_json import JsonObject

_ROWS_SAMPLED = 20


def reused(workspace: Workspace, name: str, reward_range: tuple[float, float], higher_is_better: bool) -> Reused:
    workspace = workspace.around(Path.cwd() / RESOURCES / name)
    workspace.resources_server(name, " to reuse")
    config = workspace.config(workspace.find(f"{RESOURCES}/{name}/configs/{name}.yaml"))
    server, _, _ = reusable_parts(name, config)
    entrypoint = workspace.find(f"{RESOURCES}/{name}/{server.settings.get('entrypoint')}")
    module = workspace.source(entrypoint)
    if not (isinstance(module, ast.Module) and source.exports_fixture(module)):
        raise InputError(f"{entrypoint} exports no {source.FIXTURE}, so its rewards cannot be tested. Add one.")
    return Reused(name, config, _sample_request(entrypoint.parent), reward_range, higher_is_better)


def write_all(root: Path, files: Mapping[str, str], *, dry_run: bool = False) -> tuple[list[str], list[str]]:
    """The paths that are new, and those that were already there with the same text."""
    conflicts = dict.fromkeys(_conflict(root, name, text) for name, text in files.items())
    if listed := "".join(f"\n  {each}" for each in conflicts if each):
        raise InputError(f"Nothing was written. Choose another name, or move these away:{listed}")
    new = [name for name in files if not (root / name).exists()]
    made: list[Path] = []
    try:
        for name in [] if dry_run else new:
            with reporting(path := root / name):
                for folder in (each for each in reversed(path.parents) if not each.exists()):
                    folder.mkdir()
                    made.append(folder)
                with path.open("xb") as file:
                    made.append(path)
                    file.write(files[name].encode())
    except BaseException:
        for path in reversed(made):
            with suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()
        raise
    return new, [name for name in files if name not in new]


def _conflict(root: Path, name: str, text: str) -> str | None:
    for part in (*reversed(Path(name).parents[:-1]), Path(name)):
        path = root / part
        is_the_file = part == Path(name)
        with reporting(path):
            if path.is_symlink():
                return f"{part} is a symbolic link"
            if not os.path.lexists(path):
                return None
            if not (path.is_file() if is_the_file else path.is_dir()):
                return f"{part} is not a {'regular file' if is_the_file else 'folder'}"
    with reporting(root / name):
        content = (root / name).read_bytes().replace(b"\r\n", b"\n")
    return None if content == text.encode() else f"{name} has other content"


def _sample_request(folder: Path) -> dict[str, Any] | None:
    with suppress(InputError):
        for path in sorted(folder.glob("tests/*verifier_cases.jsonl")):
            for _, row in read_rows(path):
                match row:
                    case {"kind": "full_reward", "request": dict(request)}:
                        return request
    return None


def backfill(
    workspace: Workspace, entries: Sequence[CatalogEntry], catalog: Sequence[CatalogEntry], *, dry_run: bool
) -> Iterator[dict[str, Any]]:
    """For each entry, the files that were written or the reason why none was. No code is imported."""
    claims = Counter((each.kind, _name_for(each)) for each in catalog)
    for entry in entries:
        report: JsonObject = {"name": entry.name, "kind": entry.kind, "files": [], "placeholders": [], "reason": None}
        try:
            if entry.manifest_path:
                raise InputError(f"It has a manifest already: {entry.manifest_path}.")
            name = _name_for(entry)
            own_claims = 1 if entry in catalog else 0
            if name != entry.name and claims[entry.kind, name] > own_claims:
                raise InputError(f"Its name would be {name}, which another workload claims too. Rename its config.")
            yield report | _write_manifest(workspace, entry._replace(name=name), dry_run)
        except GymError as error:
            yield report | {"reason": str(error)}


def _name_for(entry: CatalogEntry) -> str:
    """A manifest can lie only in the catalog's two folders, where a server's config goes by its stem."""
    return entry.name.rpartition("/")[2] if entry.name.startswith(f"{RESOURCES}/") else entry.name


def _write_manifest(workspace: Workspace, entry: CatalogEntry, dry_run: bool) -> dict[str, Any]:
    path = Path(entry.config_path or "")
    workspace = workspace.around(path)
    root = workspace.root_of(path) or workspace.roots[0]
    folder = f"{entry.kind}s/{entry.name}"
    config = workspace.resolve(path)
    raise_errors(config.faults)
    parts = compose(config, None, Place(str(path)))
    entrypoint = workspace.entrypoint_of(parts.agent)
    parsed = workspace.source(entrypoint) if entrypoint.is_file() else None
    agent = parsed if isinstance(parsed, ast.Module) else None
    inference = source.infer_profile(parts.driver, parts.agent.implementation, agent)

    files = {}
    config_path = os.path.relpath(path, root / folder)
    if not real(path).is_relative_to(real(root / f"{entry.kind}s")):
        files[f"{folder}/{CONFIG_FILE}"] = written({"config_paths": [path.relative_to(root).as_posix()]})
        config_path = CONFIG_FILE
    datasets = [workspace.find(each.jsonl_fpath) for each in parts.owner.datasets]
    rows = [row for each in datasets for row in _sample(each)]
    recorded = [row for each in datasets for row in _sample(each.with_name("example_rollouts.jsonl"))]
    rewards = [float(row["reward"]) for row in recorded if type(row.get("reward")) in (int, float)]
    draft = draft_manifest(entry, config_path, parts, inference.profile, rows, rewards)
    files[f"{folder}/{MANIFEST_FILE}"] = draft.text
    write_all(root, files, dry_run=dry_run)
    return {"files": [str(root / name) for name in files], "placeholders": draft.placeholders}


def _sample(path: Path) -> list[dict[str, Any]]:
    with suppress(InputError):
        return [row for _, row in islice(read_rows(path), _ROWS_SAMPLED) if isinstance(row, dict)]
    return []
