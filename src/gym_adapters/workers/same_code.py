"""A worker imports its code anew, perhaps hours later or on another machine. It must find what the run began with.

Otherwise one run would mix two reward functions after a `git pull`. Installed libraries are not compared, unless the
environment or the agent is in one. Nor is a module that only the owner has imported, such as the trainer's own code.
"""

import site
import sys
import sysconfig
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from gym_adapters.user_code import load_module, loaded_files, source_in, sources_of
from gym_core import SetupError
from gym_core.identity import sha256

_not_imported_yet: dict[Path, str] = {}
"""In a worker."""


class Code(NamedTuple):
    loaded: dict[Path, Path | None]
    """The files that were loaded by their paths, with their roots."""
    modules: dict[str, str]
    """The digest of each imported module's file, by its name."""
    nearby: dict[Path, str]
    """The same for all that an environment's or agent's file imports from its folder, even in a function."""

    @classmethod
    def of_this_process(cls, classes: Collection[type]) -> Self:
        """`classes` are those of environments and agents."""
        homes = {each.__module__ for each in classes}
        packages = {name.partition(".")[0] for name in homes}
        libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
        own_files, modules = dict(loaded_files), {}
        for name, file in _imported():
            package, is_installed = name.partition(".")[0], str(file).startswith(libraries)
            if package in packages or not is_installed:
                modules[name] = _digest_of(file)
            if name in homes and not (is_installed or package == "gym_adapters"):
                own_files[file] = None
        nearby = {file: _digest_of(file) for path, root in own_files.items() for file in sources_of(path, root)}
        return cls(dict(loaded_files), modules, nearby)

    def load(self) -> None:
        """In a worker, before it imports the rest."""
        _check(self.nearby)
        for path, root in self.loaded.items():
            if path.exists():
                load_module(path, root)

    def check_imported(self) -> None:
        imported = dict(_imported())
        _check({file: self.modules[name] for name, file in imported.items() if name in self.modules})
        in_memory = {file.resolve() for file in (*imported.values(), *self.loaded)}
        _not_imported_yet.update({file: digest for file, digest in self.nearby.items() if file not in in_memory})


def check_late_imports() -> None:
    """Before each isolated session, which makes those anew."""
    _check(_not_imported_yet)


def _check(digests: dict[Path, str]) -> None:
    for file, digest in digests.items():
        if file.exists() and _digest_of(file) != digest:
            raise SetupError(f"A worker has other code in {file} than this run began with. Put it back.")


def _imported() -> Iterator[tuple[str, Path]]:
    """Names and source files. The main script's classes travel whole, and files that we load go by their paths."""
    for name, module in list(sys.modules.items()):
        file = None
        with suppress(AttributeError):  # A lazy module would act on any usual access.
            file = object.__getattribute__(module, "__dict__").get("__file__")
        is_left_out = name in ("__main__", "__mp_main__") or name.rpartition(".")[2].startswith("_gym_")
        if isinstance(file, str) and file.endswith(".py") and not is_left_out and Path(file).is_file():
            yield name, Path(file)


def _digest_of(file: Path) -> str:
    return sha256(source_in(file))
