"""Finding the workloads under the search roots, and reading their manifests. No fault in one hides another."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from gym_adapters.limits import max_yaml_mebibytes
from gym_adapters.workspace.roots import Workspace, catalog_folder_of, files_under, read_text, real
from gym_core.errors import InputError, did_you_mean
from gym_core.manifest import catalog
from gym_core.manifest.catalog import CatalogEntry
from gym_core.manifest.config import inherited
from gym_core.manifest.documents import place_of
from gym_core.manifest.faults import Fault, ManifestError, raise_errors
from gym_core.manifest.model import Manifest
from gym_core.manifest.reading import Reading, read_manifest
from gym_core.manifest.terms import CONFIG_FILE, KINDS, MANIFEST_FILE, RESOURCES

_TOMBSTONE = ".nemo_gym_tombstone"


def load_manifest(path: str | os.PathLike[str]) -> Manifest:
    """Read one `manifest.yaml`. A `ManifestError` lists all its faults. No other file is looked at."""
    reading = read_manifest(read_text(Path(path)), str(path), max_yaml_mebibytes())
    raise_errors(reading.faults)
    assert reading.manifest
    return reading.manifest


def located_manifest(path: Path, text: str | None = None) -> tuple[Reading, Path | None]:
    """The reading, with the faults of its place added, and its config if that is there."""
    reading = read_manifest(read_text(path) if text is None else text, str(path), max_yaml_mebibytes())
    faults = []
    folder = real(path.parent)
    tree = catalog_folder_of(folder)

    def refuse(field: str, message: str) -> None:
        faults.append(Fault(place_of(reading.document, [field]), message, field))

    name, kind, named = reading.value("name"), reading.value("kind"), reading.value("config_path")
    expected = folder.relative_to(tree).as_posix() if tree else folder.name
    if expected == ".":
        refuse("name", f"The manifest lies directly in {folder.name}/. Move it into a folder of its own.")
    elif name not in (None, expected):
        refuse("name", f"It is {name!r}, but its folder is {expected!r}. Rename one of them.")
    if tree and kind and f"{kind}s" != tree.name:
        refuse("kind", f"It is {kind}, but the manifest lies under {tree.name}/. Change it, or move the folder.")
    config = real(folder / named) if named else None
    if config and not config.is_relative_to(tree or folder):
        refuse("config_path", f"{named} leads out of {tree or folder}. Keep the config inside it.")
    elif config and not os.path.isfile(config):
        refuse("config_path", f"There is no file {config}. Create it, or name the config here.")
    is_usable = not any(fault.field == "config_path" for fault in faults)
    return reading._replace(faults=reading.faults + faults), config if is_usable else None


def entries_in(workspace: Workspace, name: str | None = None) -> list[CatalogEntry]:
    """All, or those with this name. The first root to claim a kind and name has it."""
    found: dict[tuple[str, str], CatalogEntry] = {}
    for root in workspace.roots:
        for kind in KINDS:
            for entry in _of_tree(workspace, root / f"{kind}s", kind, name):
                found.setdefault((kind, entry.name), entry)
        for entry in _of_servers(workspace, root, name):
            if name or (entry.kind, entry.name.rpartition("/")[2]) not in found:  # Its own name always finds it.
                found.setdefault((entry.kind, entry.name), entry)
    return sorted(found.values(), key=lambda entry: (entry.name.casefold(), entry.name, entry.kind))


def shadowed_in(workspace: Workspace) -> Iterator[CatalogEntry]:
    """Those that no command finds, because an earlier root has claimed their kind and name."""
    claimed: dict[tuple[str, str], Path] = {}
    for root in workspace.roots:
        of_trees = [entry for kind in KINDS for entry in _of_tree(workspace, root / f"{kind}s", kind, None)]
        for entry in (*of_trees, *_of_servers(workspace, root, None)):
            file = real(Path(entry.manifest_path or entry.config_path or ""))
            if claimed.setdefault((entry.kind, entry.name), file) != file:
                yield entry


def entry_named(workspace: Workspace, name: str, kind: str | None) -> CatalogEntry:
    named = entries_in(workspace, name)
    if not any(kind in (None, entry.kind) for entry in named):
        named = [*named, *entries_in(workspace, f"{RESOURCES}/{name}")]
    matches = [entry for entry in named if kind in (None, entry.kind)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise InputError(f"Both an environment and a benchmark are named {name!r}. Choose one with --kind.")
    if named:
        raise InputError(f"There is no {kind} named {name!r}. It is of another kind. Use --{named[0].kind} {name}.")
    known = [entry.name for entry in entries_in(workspace) if kind in (None, entry.kind)]
    listing = f" There are: {', '.join(known)}." if len(known) < 12 else " `gym list` shows what there is."
    hint = did_you_mean(name, [each.removeprefix(f"{RESOURCES}/") for each in known])
    raise InputError(
        f"There is no {kind or 'workload'} named {name!r}.{listing}{hint or ' Add its root with --search-dir.'}"
    )


def manifest_named(workspace: Workspace, name: str, kind: str | None) -> Path:
    if name.endswith((".yaml", ".yml")) and Path(name).exists():
        raise InputError(f"{name} is a file, not a name. Check it with `gym env validate --manifest` or `--config`.")
    entry = entry_named(workspace, name.rstrip("/"), kind)
    if entry.manifest_path is None:
        raise InputError(
            f"{name} has no manifest.yaml. Write one with `gym env backfill {name}`, or check its parts with "
            f"`gym env validate --config {entry.config_path}` and `gym env test --resources-server`."
        )
    return Path(entry.manifest_path)


def components_in(workspace: Workspace, server_type: str) -> Iterator[CatalogEntry]:
    for name, folder in sorted(workspace.implementations(server_type).items()):
        configs = [*folder.glob(f"configs/{name}.yaml"), *sorted(folder.glob("configs/*.yaml"))]
        yield _described(workspace, server_type, name, configs[0]) if configs else CatalogEntry(server_type, name, None)


def _of_tree(workspace: Workspace, tree: Path, kind: str, wanted: str | None) -> Iterator[CatalogEntry]:
    files = files_under(tree, ".yaml")
    if kind == "environment":
        files = [file for file in files if not (tree / file.partition("/")[0] / _TOMBSTONE).is_file()]
    manifests = {posixpath.dirname(file) or ".": file for file in files if posixpath.basename(file) == MANIFEST_FILE}

    @cache
    def entry_of(name: str) -> CatalogEntry:
        return _with_manifest(tree / manifests[name], kind, name)

    @cache
    def pointed_to() -> set[str | None]:
        return {entry_of(name).config_path for name in manifests}

    yield from (entry_of(name) for name in manifests if wanted in (None, name))
    for file in files:
        folder, _, rest = file.partition("/")
        name = folder if rest == CONFIG_FILE else file.removesuffix(".yaml")
        path = tree / file
        could_be_one = rest == CONFIG_FILE if kind == "environment" else path.name != MANIFEST_FILE
        is_wanted = could_be_one and wanted in (None, name) and name not in manifests
        if is_wanted and pointed_to().isdisjoint({str(path), str(real(path))}):
            try:
                is_one = kind == "environment" or catalog.is_benchmark_config(workspace.config(path))
            except ManifestError as error:
                is_one = "mapping" not in error.faults[-1].message or "YAML" in error.faults[-1].message
            if is_one:
                yield _described(workspace, kind, name, path)


def _with_manifest(path: Path, kind: str, name: str) -> CatalogEntry:
    try:
        reading, config = located_manifest(path)
    except ManifestError as error:
        return CatalogEntry(kind, name, None, str(path), faults=error.faults)
    faults = [fault for fault in reading.faults if not fault.is_warning]
    described = reading.value("domain"), reading.value("description")
    return CatalogEntry(kind, name, str(config) if config else None, str(path), reading.manifest, faults, *described)


def _of_servers(workspace: Workspace, root: Path, wanted: str | None) -> Iterator[CatalogEntry]:
    if wanted is not None and not wanted.startswith(f"{RESOURCES}/"):
        return
    for path in sorted(root.glob(f"{RESOURCES}/*/configs/*.yaml")):
        server = path.parents[1].name
        name = f"{RESOURCES}/{server}" + ("" if path.stem == server else f"/{path.stem}")
        with suppress(ManifestError):
            if wanted in (None, name) and (kind := catalog.kind_of_server_config(workspace.config(path))):
                yield CatalogEntry(kind, name, str(path))._replace(**catalog.described_by(workspace.config(path)))


def _described(workspace: Workspace, kind: str, name: str, path: Path) -> CatalogEntry:
    described: dict[str, Any] = {}
    with suppress(ManifestError):
        config = workspace.config(path)
        described = catalog.described_by(config)
        if len(described) < 2 and "config_paths" in config:
            described = catalog.described_by(inherited(config, workspace.around(path).include, [])) | described
    return CatalogEntry(kind, name, str(path))._replace(**described)
