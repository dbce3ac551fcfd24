"""A worker imports its code anew, perhaps hours later or on another machine. It must find what the run began with.

Otherwise one run would mix two reward functions after a `git pull`. Installed libraries are not compared, unless the
environment or the agent is in one. Nor is a module that only the owner has, such as the trainer's own code.
"""

import hashlib
import site
import sys
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from gym_adapters.user_code import load_module, loaded_files, source_digest
from gym_core import SetupError


class _File(NamedTuple):
    """Its digest covers what it imports from its folder, also in a function that has not run yet."""

    path: Path
    root: Path | None
    digest: str
    is_loaded_by_path: bool


class Code(NamedTuple):
    files: list[_File]
    modules: dict[str, str]
    """A digest of each module's own file, by its name."""

    @classmethod
    def of_this_process(cls, classes: Collection[type]) -> Self:
        """`classes` are those of environments and agents."""
        homes = {each.__module__ for each in classes}
        packages = {name.partition(".")[0] for name in homes}
        libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
        files = [_File(path, root, source_digest(path, root), True) for path, root in loaded_files.items()]
        modules = {}
        for name, file in _imported():
            package, is_installed = name.partition(".")[0], file.startswith(libraries)
            if package in packages or not is_installed:
                modules[name] = _digest_of(file)
            if name in homes and not (is_installed or package == "gym_adapters"):
                root = Path(file).parents[name.count(".") + file.endswith("__init__.py")]
                files.append(_File(Path(file), root, source_digest(Path(file), root), False))
        return cls(files, modules)

    def load(self) -> None:
        """In a worker, before it imports the rest."""
        for path, root, digest, is_loaded_by_path in self.files:
            if path.exists():
                if source_digest(path, root) != digest:
                    raise _other_code(f"{path} or its imports")
                if is_loaded_by_path:
                    load_module(path, root)

    def check_imported(self) -> None:
        for name, file in _imported():
            if name in self.modules and _digest_of(file) != self.modules[name]:
                raise _other_code(file)


def _imported() -> Iterator[tuple[str, str]]:
    """Names and source files. The main script's classes travel whole, and files that we load have their own digests."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # A lazy module may act on any other access.
        is_left_out = name in ("__main__", "__mp_main__") or name.rpartition(".")[2].startswith("_gym_")
        if isinstance(file, str) and file.endswith(".py") and not is_left_out and Path(file).is_file():
            yield name, file


def _digest_of(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def _other_code(place: str) -> SetupError:
    return SetupError(f"A worker has other code in {place} than this run began with. Put it back, or start again.")
