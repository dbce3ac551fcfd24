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
from gym_core.errors import GymError, InputError, did_you_mean
from gym_core.identity import digest

_Class = TypeVar("_Class")

loaded_files: dict[Path, Path | None] = {}
"""Each with its root, so that a worker can load the same."""


def is_code(spec: str) -> bool:
    """Whether it names Python code, and no workload."""
    return (":" in spec or spec.endswith(".py")) and not spec.endswith(".yaml")


def load(spec: str) -> Any:
    """The object that `FILE.py:Name` names."""
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"{spec!r} does not name code. Write FILE.py:Name.")
    module = load_module(Path(file))
    if not hasattr(module, name):
        raise InputError(f"{file} defines no {name}.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def only_class(module: ModuleType, base: type[_Class], default: type[_Class] | None = None) -> type[_Class]:
    """The module's one subclass of `base` that no other extends. Those that it defines come before imported ones."""
    found = {each for each in vars(module).values() if isinstance(each, type) and issubclass(each, base)} - {base}
    found = {each for each in found if each.__module__ == module.__name__} or found
    leaves = [each for each in found if not any(other is not each and issubclass(other, each) for other in found)]
    if default and not leaves:
        return default
    if len(leaves) != 1:
        names = ", ".join(sorted(each.__name__ for each in leaves)) or "none"
        raise InputError(f"{module.__file__} must have one {base.__name__} class, and has: {names}. Keep one in it.")
    return leaves[0]


def load_module(path: Path, root: Path | None = None) -> ModuleType:
    """Import a file once. The modules beside it can be imported, as for a script, and relatively under a `root`."""
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"{path} is not a Python file. Check the path.")
    whole = path.resolve()
    package = path.parent.relative_to(root).parts if root else ()
    name = ".".join([*package, f"_gym_{whole.stem}_{digest(str(whole))[:8]}"])
    if name not in sys.modules:
        _check_no_clash(whole)
        spec = importlib.util.spec_from_file_location(name, whole)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        sys.path += [str(each) for each in (root, whole.parent) if each and str(each) not in sys.path]
        try:
            # Not through the loader: its cache misses an edit of the same size within the same second.
            exec(compile(whole.read_bytes(), whole, "exec", dont_inherit=True), vars(module))
        except USER_ERRORS as error:
            del sys.modules[name]
            if isinstance(error, GymError):
                raise type(error)(f"{path}: {error}") from None
            raise InputError(f"Importing {path} raised {describe(error)}") from None
        loaded_files[path.absolute()] = root
    return sys.modules[name]


def import_path() -> list[str]:
    """Python passes over all other entries."""
    return [str(each) for each in sys.path if isinstance(each, str)]


def source_digest(path: Path, root: Path | None = None) -> str:
    """Covers the file and what it imports from its folder and `root`. Line endings and their place do not count."""
    return digest(sorted(hashlib.sha256(source).hexdigest() for source in sources_of(path, root).values()))[:12]


def source_in(file: Path) -> bytes:
    """The same whatever line endings it was saved with."""
    return file.read_bytes().replace(b"\r\n", b"\n")


def sources_of(path: Path, root: Path | None) -> dict[Path, bytes]:
    return _sources(path.resolve(), [path.resolve().parent, *filter(None, [root])])


def _check_no_clash(path: Path) -> None:
    """A process has one module of a name, so the second file would silently get the first one's."""
    folders = {each.resolve().parent for each in loaded_files}
    for helper in _sources(path, [path.parent], relative=False).keys() - {path}:
        name = helper.relative_to(path.parent).parts[0]
        if other := next((each / name for each in folders if each != path.parent and (each / name).exists()), None):
            raise InputError(
                f"{path} imports {path.parent / name}, but {other} has that name in this process. Rename one of them."
            )


def _sources(path: Path, folders: list[Path], *, relative: bool = True) -> dict[Path, bytes]:
    sources: dict[Path, bytes] = {}
    pending = [path]
    while pending:
        if (file := pending.pop()) not in sources and file.is_file():
            sources[file] = source_in(file)
            for level, name in _imports(sources[file]):
                if level and not relative:
                    continue
                for place in [(file / ("../" * level)).resolve()] if level else folders:
                    for part in filter(None, name.split(".")):
                        place /= part
                        pending += (place.with_suffix(".py"), place / "__init__.py")
    return sources


def _imports(source: bytes) -> Iterator[tuple[int, str]]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None) or ""
            yield from ((getattr(node, "level", 0), f"{package}.{alias.name}") for alias in node.names)
