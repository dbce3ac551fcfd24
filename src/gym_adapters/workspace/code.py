"""Loading users' code by `FILE.py:Name`, and telling when it has changed."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_core import GymError, InputError
from gym_core.errors import did_you_mean
from gym_core.identity import digest

_Class = TypeVar("_Class")


def load(spec: str) -> Any:
    """The object that `FILE.py:Name` names."""
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"{spec!r} does not name code. Write FILE.py:Name.")
    module = load_module(Path(file))
    if not hasattr(module, name):
        raise InputError(f"{file} defines no {name}.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def only_class(module: ModuleType, base: type[_Class]) -> type[_Class]:
    """The module's one subclass of `base` that no other extends. Those that it defines come before imported ones."""
    found = {each for each in vars(module).values() if isinstance(each, type) and issubclass(each, base)} - {base}
    found = {each for each in found if each.__module__ == module.__name__} or found
    leaves = [each for each in found if not any(other is not each and issubclass(other, each) for other in found)]
    if len(leaves) != 1:
        names = ", ".join(sorted(each.__name__ for each in leaves)) or "none"
        raise InputError(f"{module.__file__} must have one {base.__name__} class, and has: {names}. Keep one in it.")
    return leaves[0]


def load_module(path: Path) -> ModuleType:
    """Import a file once. As for a script, the modules beside it can be imported."""
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"{path} is not a Python file. Check the path.")
    whole = path.resolve()
    name = f"_gym_{whole.stem}_{digest(str(whole))[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, whole)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        if str(whole.parent) not in sys.path:
            sys.path.append(str(whole.parent))
        try:
            # Not through the loader: its cache misses an edit of the same size within the same second.
            exec(compile(whole.read_bytes(), whole, "exec", dont_inherit=True), vars(module))
        except USER_ERRORS as error:
            del sys.modules[name]
            if isinstance(error, GymError):
                raise type(error)(f"{path}: {error}") from None
            raise InputError(f"Importing {path} raised {describe(error)}") from None
    return sys.modules[name]


def source_digest(path: Path) -> str:
    """Covers the file and what it imports from its own folder. Line endings and the folder's place do not count."""
    path = path.resolve()
    sources: dict[Path, bytes] = {}
    pending = [path]
    while pending:
        if (file := pending.pop()) not in sources and file.is_file():
            sources[file] = file.read_bytes().replace(b"\r\n", b"\n")
            pending += _imported_files(sources[file], file, path.parent)
    return digest(sorted(hashlib.sha256(source).hexdigest() for source in sources.values()))[:12]


def _imported_files(source: bytes, file: Path, root: Path) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                place = file.joinpath(*[".."] * level).resolve() if level else root
                for part in filter(None, f"{package}.{alias.name}".split(".")):
                    place /= part
                    yield from (place.with_suffix(".py"), place / "__init__.py")
