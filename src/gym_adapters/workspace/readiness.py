"""Which workloads can run on this machine, and what the others lack. It runs none of their code."""

import os
import shlex
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from gym_adapters.workspace.dependencies import is_built, server_folder
from gym_adapters.workspace.roots import BUNDLED, Workspace
from gym_adapters.workspace.unfinished import is_prepared
from gym_core.errors import InputError
from gym_core.manifest import lacks
from gym_core.manifest.catalog import CatalogEntry
from gym_core.manifest.composition import Composition, compose
from gym_core.manifest.config import ConfigDataset, Instance
from gym_core.manifest.faults import ManifestError, Place
from gym_core.manifest.lacks import Lack
from gym_core.manifest.model import MIRRORS
from gym_core.manifest.terms import MODELS


def how_to_get(dataset: ConfigDataset, workspace: Workspace, file: Path, kind: str, name: str) -> str:
    """`file` is the workload's manifest or config."""
    if not dataset.prepare_script:
        origin = f", from {' '.join(dataset.source.model_dump().values())}" if dataset.source else ""
        return f"Put the rows there{origin}."
    root = workspace.root_of(file)
    where = f" --search-dir {shlex.quote(str(root))}" if root not in (None, Path.cwd(), BUNDLED) else ""
    return f"Run: gym eval prepare --{kind} {name} --dataset {dataset.name}{where}"


class Readiness:
    """Many workloads share a server, so each is looked at once."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._of_server = cache(self._lacks_of_server)
        self._text_of = cache(_text_of)

    def lacks_of(self, entry: CatalogEntry) -> list[Lack]:
        try:
            found = list(self._of_workload(entry))
        except ManifestError as error:
            found = list(lacks.in_faults(error.faults))
        except (InputError, OSError) as error:
            found = [Lack("repair", str(error))]
        return sorted(dict.fromkeys(found), key=lambda lack: lacks.KINDS.index(lack.kind))

    def _of_workload(self, entry: CatalogEntry) -> Iterator[Lack]:
        yield from lacks.in_faults(each for each in entry.faults if each.field.partition(".")[0] not in MIRRORS)
        if entry.config_path is None:
            return
        path = Path(entry.manifest_path or entry.config_path)
        workspace = self._workspace.around(path)
        config = workspace.resolve_for_a_run(Path(entry.config_path), ())
        yield from lacks.in_faults(config.faults, config)
        parts = compose(config, entry.manifest.dataset_owner if entry.manifest else None, Place(str(path)))
        if (dataset := parts.dataset()) and not is_prepared(rows := workspace.find(dataset.jsonl_fpath)):
            remedy = how_to_get(dataset, workspace, path, entry.kind, entry.name)
            yield Lack("data", f"{rows} is not there yet. {remedy}")
        for server in lacks.servers_of(parts):
            yield from lacks.in_settings(config, server)
            if server.type != MODELS:
                yield from self._of_server(entrypoint := workspace.entrypoint_of(server))
                yield from lacks.keys_left_out(server, self._text_of(entrypoint) if os.path.isfile(entrypoint) else "")
                yield from _absent_files(workspace, server)
        yield from _of_driver(workspace, parts)

    def _lacks_of_server(self, entrypoint: Path) -> list[Lack]:
        if not os.path.isfile(entrypoint):
            return [Lack("repair", f"There is no file {entrypoint}. Put it back, or name another.")]
        folder, code = server_folder(entrypoint), self._text_of(entrypoint)
        found = []
        if not is_built(folder):
            found.append(Lack("packages", f"Those of {folder.name} are not installed. A run installs them, with uv."))
        if "gym_adapters" not in code:
            has_ray = bool(os.environ.get("RAY_ADDRESS"))
            found += lacks.in_code(folder.name, self._texts_from(entrypoint), has_ray, shutil.which)
        elif "(Sandbox)" in code and "backend" not in code and not shutil.which(os.environ.get("GYM_BWRAP") or "bwrap"):
            found.append(Lack("sandbox", f"{folder.name} needs bubblewrap. Put it on the PATH or in $GYM_BWRAP."))
        return found

    def _texts_from(self, entrypoint: Path) -> list[str]:
        """With its set-up modules, and the servers that it extends."""
        files, texts = [entrypoint, *sorted(entrypoint.parent.glob("setup_*.py"))], []
        for file in files:
            texts.append(code := self._text_of(file))
            extended = (self._workspace.find(f"{folder}/app.py") for folder in lacks.servers_imported_by(code))
            files += [each for each in extended if each not in files and os.path.isfile(each)]
        return texts


def _absent_files(workspace: Workspace, server: Instance) -> Iterator[Lack]:
    for name, file in lacks.files_read_by(server).items():
        places = (file, f"{server.type}/{server.implementation}/{file}")
        if not any(os.path.exists(workspace.find(each)) for each in places):
            yield Lack("data", f"{server.name}.{name} names {file}. Prepare it, or get it as the server's README says.")


def _of_driver(workspace: Workspace, parts: Composition) -> Iterator[Lack]:
    if parts.driver is None:
        return
    file = workspace.module_file(parts.driver.partition(":")[0])
    if not os.path.isfile(file):
        yield Lack("repair", f"There is no file {file}, which the config names as its driver. Put it back.")
    elif "\nfrom nemo_gym" in (code := _text_of(file)) or "\nimport nemo_gym" in code:
        yield Lack("repair", f"{file} is a driver for NeMo Gym. Collect with that, or write it for a Collector.")


def _text_of(file: Path) -> str:
    return "\n" + file.read_text(errors="replace")
