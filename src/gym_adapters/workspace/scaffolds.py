"""Writing a scaffold: all of it, or none."""

import ast
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gym_adapters.rows import read_rows
from gym_adapters.storage.files import reporting
from gym_adapters.workspace.roots import Workspace
from gym_core.errors import InputError
from gym_core.manifest import source
from gym_core.manifest.scaffold import Reused, reusable_parts
from gym_core.manifest.terms import RESOURCES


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
