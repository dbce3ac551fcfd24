"""The files that make up a workload, their digest, and its provenance.json. No workload code is imported.

The content is every file in the folders of the workload and its servers, and the configs, prompts, datasets and modules
that those name. A lock, a release and a certificate each record the digest of that content.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

from gym_adapters.storage.files import replacing
from gym_adapters.user_code import sources_of
from gym_adapters.workspace.catalog import located_manifest
from gym_adapters.workspace.roots import BUNDLED, Workspace, file_error, files_under, read_text, real
from gym_core.errors import GymError, InputError
from gym_core.identity import digest
from gym_core.manifest import provenance
from gym_core.manifest.catalog import CatalogEntry
from gym_core.manifest.composition import Composition, compose
from gym_core.manifest.config import STAND_IN, Instance
from gym_core.manifest.documents import Map, child_of
from gym_core.manifest.faults import Place, raise_errors
from gym_core.manifest.inheritance import with_includes
from gym_core.manifest.launching import all_called_by
from gym_core.manifest.provenance import Content, Lock, Part, Pin, Provenance, is_pinned
from gym_core.manifest.terms import GYMNASIUM_AGENT, MANIFEST_FILE, MODELS, PROVENANCE_FILE, STOCK_AGENT

_CHUNK_BYTES = 2**20
_MOST_PROVENANCE_BYTES = 2**28


def provenance_in(folder: Path) -> Provenance:
    if not os.path.lexists(path := folder / PROVENANCE_FILE):
        return Provenance()
    return Provenance.read(read_text(path, _MOST_PROVENANCE_BYTES), str(path))


def with_certificates(workspace: Workspace, entries: Iterable[CatalogEntry]) -> list[CatalogEntry]:
    """It reads every file of each workload that has a certificate."""

    def certified(entry: CatalogEntry) -> CatalogEntry:
        with suppress(GymError):
            if entry.manifest_path and provenance_in(Path(entry.manifest_path).parent).certificate:
                files = WorkloadFiles(workspace, Path(entry.manifest_path))
                if files.recorded.certifies(files.digest):
                    return entry._replace(certificate=files.recorded.certificate)
        return entry

    return list(map(certified, entries))


def servers_of(parts: Composition) -> dict[str, Instance]:
    """By role. Models are left out, since a run chooses them."""
    own = {role: each for role, each in (("resources", parts.resources), ("agent", parts.agent)) if each}
    called = (each for server in own.values() for each in all_called_by(parts.config, server))
    return own | {f"server {each.name}": each for each in called if each.type != MODELS and each not in own.values()}


class WorkloadFiles:
    def __init__(self, workspace: Workspace, manifest_path: Path) -> None:
        self.workspace = workspace.around(manifest_path)
        self.folder = real(manifest_path.parent)
        reading, config_path = located_manifest(manifest_path)
        raise_errors(reading.faults)
        assert reading.manifest and config_path
        self.manifest, self._config_path = reading.manifest, config_path
        config = self.workspace.resolve(config_path)
        raise_errors(config.faults)
        self.composition = compose(config, self.manifest.dataset_owner, Place(str(manifest_path)))
        self.recorded = provenance_in(self.folder)

    @property
    def folders(self) -> list[Path]:
        return [self.folder, *filter(None, map(self.folder_of, servers_of(self.composition).values()))]

    @cached_property
    def paths(self) -> dict[Path, Part]:
        """Those that are there."""
        find, datasets = self.workspace.find, self.composition.owner.datasets
        prompts = [self.manifest.standard_prompt_config, *(each.prompt_config for each in datasets)]
        own, *servers = map(_files_in, self.folders)
        nested = {each.parent for each in own if each.name == MANIFEST_FILE} - {self.folder}  # Other workloads.
        loose = chain((each for each in own if nested.isdisjoint(each.parents)), *servers)
        found: dict[Path, Part] = {path: provenance.part_of(self.name_of(path)) for path in loose}
        found |= dict.fromkeys(self._configs(), "config")
        found |= dict.fromkeys(self._code(), "code")
        found |= dict.fromkeys(map(find, filter(None, prompts)), "prompts")
        found |= dict.fromkeys((find(each.jsonl_fpath) for each in datasets), "data")
        return {path: part for path, part in found.items() if path.is_file() or path.is_symlink()}

    @cached_property
    def prepared(self) -> dict[str, Path]:
        """The datasets that are fetched or built, and so may be absent from a checkout."""
        datasets = (each for each in self.composition.owner.datasets if each.prepare_script or each.source)
        return {self.name_of(path): path for path in (self.workspace.find(each.jsonl_fpath) for each in datasets)}

    @cached_property
    def content(self) -> Content:
        content: Content = {"code": {}, "config": {}, "prompts": {}, "data": {}}
        content["data"] |= {name: each for name, each in self.recorded.prepared.items() if name in self.prepared}
        for path, part in self.paths.items():
            content[part][self.name_of(path)] = _digest_of(path)
        return {part: dict(sorted(files.items())) for part, files in content.items()}

    @property
    def digest(self) -> str:
        return provenance.digest_of(self.content)

    @property
    def unpinned(self) -> list[str]:
        return [name for name in self.prepared if name not in self.content["data"]]

    def folder_of(self, server: Instance) -> Path | None:
        """None for the agents that gym-core's own loop stands for."""
        if server.implementation in (STOCK_AGENT, GYMNASIUM_AGENT, STAND_IN):
            return None
        depth = len(Path(server.settings["entrypoint"]).parts)
        return self.workspace.entrypoint_of(server).parents[depth - 1]

    def name_of(self, path: Path) -> str:
        path = Path(os.path.normpath(path))
        if root := self.workspace.root_of(path):
            return path.relative_to(root).as_posix()
        for dataset in self.composition.owner.datasets:
            if Path(os.path.normpath(dataset.jsonl_fpath)) == path:
                return f"(the dataset {dataset.name})"
        return path.as_posix()

    def check_writable(self) -> None:
        if self.folder.is_relative_to(BUNDLED) and real(Path.cwd()) != BUNDLED:
            raise InputError(f"{self.manifest.name} is part of gym-core. Copy its folder, and use the copy.")

    def record(self, **changes: Any) -> None:
        self.check_writable()
        prepared = {name: each for name, each in self.content["data"].items() if name in self.prepared}
        self.recorded = provenance_in(self.folder).model_copy(update=changes | {"prepared": prepared})
        with replacing(self.folder / PROVENANCE_FILE) as file:
            file.write(self.recorded.to_bytes())

    def lock(self) -> None:
        self.record(lock=Lock(digest=self.digest, components=self._pins(self.composition), content=self.content))

    def differences_from_lock(self, running: Composition) -> list[str]:
        """`running` may differ from the files' own, since a run also reads `env.yaml`."""
        return self.recorded.lock.differences(self.content, self._pins(running)) if self.recorded.lock else []

    def _pins(self, parts: Composition) -> dict[str, Pin]:
        from gym_adapters.workspace.dependencies import package_versions  # `gym list` has no need of it.

        pins = {}
        for role, server in servers_of(parts).items():
            written = child_of(parts.config.as_written, *server.path)
            folder = self.folder_of(server)
            prefix = f"{server.type}/{server.implementation}/"
            own = {
                name: each for part in self.content.values() for name, each in part.items() if name.startswith(prefix)
            }
            pins[role] = Pin(
                implementation=server.implementation,
                version=digest(own)[:12] if folder else f"gym-core {metadata.version('gym-core')}",
                settings={str(key): digest(value)[:12] for key, value in written.items() if is_pinned(str(key))},
                packages=package_versions(folder) if folder else {},
            )
        return pins

    def _configs(self) -> list[Path]:
        def include(entry: str, named_at: Place) -> Map:
            found.append(self.workspace.find(entry))
            return self.workspace.include(entry, named_at)

        found = [self._config_path]
        with_includes(self.workspace.config(self._config_path), include, [])
        return found

    def _code(self) -> Iterator[Path]:
        parts, workspace = self.composition, self.workspace
        starts = [workspace.entrypoint_of(each) for each in servers_of(parts).values() if self.folder_of(each)]
        starts += (workspace.find(each.prepare_script) for each in parts.owner.datasets if each.prepare_script)
        if parts.driver:
            starts.append(workspace.module_file(parts.driver.partition(":")[0]))
        for start in starts:
            root = workspace.root_of(start)
            # NeMo Gym's own package lies in its checkout, and is pinned as a package.
            yield from (
                each for each in sources_of(start, root) if not (root and each.is_relative_to(root / "nemo_gym"))
            )


def _files_in(folder: Path) -> list[Path]:
    return [folder / name for name in files_under(folder) if provenance.is_content(name.split("/"))]


def _digest_of(path: Path) -> str:
    try:
        if not path.is_file():  # A link to nothing, or to a folder whose files count under their own names.
            return provenance.file_digest([os.fsencode(path.readlink())])
        with path.open("rb") as file:
            return provenance.file_digest(iter(partial(file.read, _CHUNK_BYTES), b""))
    except OSError as error:
        raise file_error(path, f"It cannot be read: {error.strerror}. Check that.") from None
