"""The search roots, and the files under them.

Paths in manifests and configs start at a search root. The roots are tried in this order: --search-dir,
$NEMO_GYM_EXTRA_ROOTS, the working directory, the bundled workloads. A `Workspace` parses each file once.
"""

import ast
import json
import os
import re
from collections.abc import Iterable, Sequence
from copy import copy
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, Self

from gym_adapters.limits import max_yaml_mebibytes
from gym_core.errors import InputError, did_you_mean
from gym_core.manifest import config, documents, inheritance
from gym_core.manifest.config import Config, Instance
from gym_core.manifest.documents import MAX_BYTES, Map, child_of, place_of
from gym_core.manifest.faults import Fault, ManifestError, Place
from gym_core.manifest.source import parsed_source
from gym_core.manifest.terms import RESOURCES, SERVER_TYPES

BUNDLED = Path(__file__).resolve().parent.parent / "bundled"
EXTRA_ROOTS = "NEMO_GYM_EXTRA_ROOTS"
CATALOG_FOLDERS = ("environments", "benchmarks")

_MAX_SOURCE_BYTES = 8 * MAX_BYTES
_ALONE = "_gym_text"


def file_error(path: Path, message: str, line: int | None = None) -> ManifestError:
    return ManifestError([Fault(Place(str(path), line), message)])


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    """The default limit is that of a manifest or config."""
    remedy = "" if limit else ", or raise $GYM_MAX_YAML_MIB"
    limit = limit or max_yaml_mebibytes() << 20
    try:
        if not path.exists():
            raise file_error(path, "There is no such file. Check the path.")
        if not path.is_file():
            raise file_error(path, "It is not a regular file. Name a file.")
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise file_error(path, f"It cannot be read: {error.strerror}. Check that.") from None
    if len(content) > limit:
        raise file_error(path, f"It is over the limit of {limit >> 20} MiB. Move data out of it{remedy}.")
    return content


def read_text(path: Path, limit: int | None = None) -> str:
    content = read_bytes(path, limit)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise file_error(path, "It is not valid UTF-8. Save the file as UTF-8.", line) from None


def encoded_like(path: Path, text: str) -> bytes:
    """For an edit of a user's file, which keeps its encoding."""
    return text.encode(json.detect_encoding(read_bytes(path)) if path.exists() else "utf-8")


def config_in(text: str, file: str) -> Map:
    return documents.read_mapping(text, file, is_config=True, mebibytes=max_yaml_mebibytes())


def catalog_folder_of(folder: Path) -> Path | None:
    """For a folder that is `real` already."""
    depths = [at for at, name in enumerate(folder.parts) if name in CATALOG_FOLDERS]
    return Path(*folder.parts[: depths[-1] + 1]) if depths else None


def real(path: Path) -> Path:
    """With links followed. Unlike `resolve`, it takes a loop of links or a zero byte for a path that is not there."""
    return Path(os.path.realpath(str(path).replace("\0", "\\0")))


class Workspace:
    def __init__(self, search_dirs: Iterable[str | os.PathLike[str]] = ()) -> None:
        named = [Path(each).expanduser() for each in search_dirs]
        for folder in named:
            if not folder.is_dir():
                raise InputError(f"The search directory {folder} is not a directory. Check the path.")
        extra = [Path(each) for each in os.environ.get(EXTRA_ROOTS, "").split(os.pathsep) if each]
        self.roots = list(dict.fromkeys(map(real, (*named, *extra, Path.cwd(), BUNDLED))))
        self._configs: dict[Path, Map] = {}
        self._filled: dict[str, Any] = {}
        self._sources: dict[Path, ast.Module | SyntaxError] = {}

    def around(self, file: Path) -> Self:
        """The same, with the root that holds `file` first."""
        servers = (each for each in real(file).parents if each.name == RESOURCES)
        nearer = copy(self)
        if folder := catalog_folder_of(real(file.parent)) or next(servers, None):
            nearer.roots = list(dict.fromkeys([folder.parent, *self.roots]))
        return nearer

    def find(self, path: str) -> Path:
        """Under the first root that has it, or else under the first that a user can write to."""
        places = [root / path.replace("\0", "\\0") for root in self.roots]
        default = next((root / path for root in self.roots if root != BUNDLED), places[0])
        return next(filter(os.path.exists, places), default)

    def root_of(self, path: Path) -> Path | None:
        """Roots may lie within each other. The one in whose own folders the path lies comes first."""
        holding = [root for root in self.roots if root in path.parents]
        laid_out = (root for root in holding if path.relative_to(root).parts[0] in (*CATALOG_FOLDERS, *SERVER_TYPES))
        return next(laid_out, holding[0] if holding else None)

    def absence_of(self, path: str, named_in: str) -> str:
        """Why `path` was not found, with the likely slip."""
        beside = Path(named_in).parent / path
        tidied = path.strip().replace("\\", "/")
        found = self.find(tidied)
        siblings = os.listdir(found.parent) if os.path.isdir(found.parent) else []
        if os.path.exists(found):
            hint = f" Write it as {tidied}."
        elif os.path.exists(beside) and real(beside).is_relative_to(self.roots[0]):
            hint = f" Paths start at a search root, not at this file: write {real(beside).relative_to(self.roots[0])}."
        else:
            hint = did_you_mean(found.name, siblings) or " Check the path, or add its root with --search-dir."
        return f"{path} is under no search root.{hint}"

    def module_file(self, dotted: str) -> Path:
        stem = dotted.replace(".", "/")
        plain, package = self.find(f"{stem}.py"), self.find(f"{stem}/__init__.py")
        return package if os.path.isfile(package) and not os.path.isfile(plain) else plain

    def entrypoint_of(self, instance: Instance) -> Path:
        return self.find(f"{instance.type}/{instance.implementation}/{instance.settings['entrypoint']}")

    def implementations(self, server_type: str) -> dict[str, Path]:
        folders = (each for root in reversed(self.roots) for each in (root / server_type).glob("*/"))
        return {folder.name: folder for folder in folders if folder.name[0] not in "._" and folder.is_dir()}

    def resources_server(self, name: str, purpose: str = "") -> Path:
        """Its folder. `purpose` ends the refusal, as in " to reuse"."""
        known = self.implementations(RESOURCES)
        if name not in known:
            hint = did_you_mean(name, known) or " `gym list resources-servers` shows those that there are."
            raise InputError(f"There is no resources server {name!r:.100}{purpose}.{hint}")
        return known[name]

    def config(self, path: Path) -> Map:
        """One file as it is written."""
        if path not in self._configs:
            self._configs[path] = config_in(read_text(path), str(path))
        return self._configs[path]

    def source(self, path: Path) -> ast.Module | SyntaxError:
        if path not in self._sources:
            self._sources[path] = parsed_source(read_bytes(path, _MAX_SOURCE_BYTES))
        return self._sources[path]

    def include(self, entry: str, named_at: Place) -> Map:
        if not os.path.exists(path := self.find(entry)):
            raise ManifestError([Fault(named_at, self.absence_of(entry, named_at.file), "config_paths")])
        return self.config(real(path))

    def resolve(self, path: Path) -> Config:
        return config.resolve(self.config(real(path)), self.include, interpolated)

    def resolve_for_a_run(self, path: Path, judges: Iterable[str]) -> Config:
        """With the `env.yaml` in which NeMo Gym's users keep their URLs and keys."""
        own = self.find("env.yaml")
        overrides = self.config(real(own)) if os.path.isfile(own) else Map()
        return config.resolve(self.config(real(path)), self.include, self._interpolated, overrides, judges)

    def _interpolated(self, tree: Map, paths: Sequence[tuple[Any, ...]]) -> list[Any]:
        """A catalog's configs repeat a few simple texts, and filling one in takes milliseconds."""
        values = []
        for path in paths:
            text = child_of(tree, *path)
            if (named := inheritance.simple_values_in(text, tree)) is None:
                return interpolated(tree, paths)
            if (key := repr((text, named))) not in self._filled:
                [self._filled[key]] = interpolated(documents.located(named | {_ALONE: text}, tree.place), [(_ALONE,)])
            values.append(self._filled[key])
        return values


def filled_in(tree: Map, within: tuple[Any, ...] = (), *, strict: bool = False) -> dict[str, Any]:
    """A part of a config with its `${...}` filled in. Unless `strict`, what has no value stays as it is written."""
    found = inheritance.leaves(child_of(tree, *within), within)
    paths = [path for path, text in found if isinstance(text, str) and "${" in text and path[3:4] != ("datasets",)]
    for path, value in zip(paths, interpolated(tree, paths) if paths else (), strict=True):
        if not isinstance(value, Exception):
            tree = inheritance.replaced(tree, path, value)
        elif strict:
            message = f"{value} Define it in the config."
            raise ManifestError([Fault(place_of(tree, path), message, ".".join(map(str, path)))])
    return {key: value for key, value in child_of(tree, *within).items() if not within or key != "datasets"}


def interpolated(tree: Map, paths: Sequence[tuple[Any, ...]]) -> list[Any]:
    from omegaconf import OmegaConf  # Slow to import, and many configs have nothing to fill in.

    def explained(error: Exception) -> InputError:
        message = re.sub(r"^\w+ raised while resolving interpolation: ", "", str(error).partition("\n")[0])
        return InputError(message.strip('".') + ".")

    def value_at(path: tuple[Any, ...]) -> Any:
        try:
            node = reduce(getitem, path, built)
            return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
        except Exception as error:
            return explained(error)

    try:
        built: Any = OmegaConf.create(inheritance.reached_from(tree, paths))
    except ManifestError:
        raise
    except Exception as error:
        return [explained(error) for _ in paths]
    return list(map(value_at, paths))


def files_under(tree: Path, suffix: str = "") -> list[str]:
    """Their paths from `tree`. A linked folder is looked into once, unless it leads back up."""
    found: list[str] = []
    seen = {os.stat(above)[1:3] for above in real(tree).parents if os.path.exists(above)}  # Inodes and devices.
    for folder, children, names in os.walk(tree, followlinks=True):
        if (identity := os.stat(folder)[1:3]) in seen:
            children.clear()
            continue
        seen.add(identity)
        children[:] = sorted(name for name in children if name[0] != "." and name != "__pycache__")
        # A link to another folder of the tree must not hide that folder.
        links = (name for name in children if Path(folder, name).is_symlink())
        aliases = [name for name in links if real(Path(folder, name)).is_relative_to(real(tree))]
        children[:] = [name for name in children if name not in aliases]
        within = folder[len(str(tree)) + 1 :]
        found += (f"{within}/{name}".lstrip("/") for name in sorted(names + aliases) if name.endswith(suffix))
    return found
