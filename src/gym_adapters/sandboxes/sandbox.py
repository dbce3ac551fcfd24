"""The class that authors of coding and terminal environments extend."""

import io
import os
import posixpath
import tarfile
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from gym_adapters.environments.kept_parts import Hold
from gym_adapters.environments.resources import ResourcesWithParts
from gym_adapters.environments.tools import ToolError, tool
from gym_adapters.sandboxes.backend import SandboxBackend
from gym_adapters.sandboxes.bubblewrap import Bubblewrap
from gym_adapters.sandboxes.live import LiveSandbox, image_at, quoted
from gym_adapters.threads import in_thread
from gym_core import DeclarationError
from gym_core.parts import ChangedParts, Parts
from gym_core.sandbox.commands import Clipped, Completed
from gym_core.strict_json import JsonObject


class Sandbox(ResourcesWithParts):
    """An environment whose commands run confined, on files that are saved with each step. See docs/sandboxes.md.

    It offers the model `bash` and three tools for files. Set one to None to take it away.
    """

    checkpoint_mode = "exported"

    backend: ClassVar[SandboxBackend] = Bubblewrap()
    # Each of these may be a property that depends on the task.
    image: str | os.PathLike[str] | None = None
    """An unpacked root file system. Without one, the base is the host's system folders and this Python."""
    workdir: str = "/sandbox"
    env: Mapping[str, str] = {}
    command_timeout: float = 120.0
    memory_mib: int = 2048
    max_processes: int = 512
    max_output_bytes: int = 16_000
    disk_mib: int = 1024

    async def run(
        self, command: str, *, timeout: float | None = None, env: Mapping[str, str] | None = None
    ) -> Completed:
        """Run a bash command in the working folder. Whatever it does is a result, and raises nothing."""
        return await self.__gym_sandbox__.run(command, env=env, seconds=timeout)

    async def read(self, path: str) -> str | None:
        """A file's text, or None if there is no such file. A model may always have left it out."""
        content = await self.__gym_sandbox__.read(path)
        return None if content is None else content.decode(errors="replace")

    async def write(self, path: str, content: str | bytes, *, executable: bool = False) -> None:
        """Make a file and its folders, in place of whatever is there."""
        target = quoted(path)
        script = f"{_make_parent(path)} && rm -rf {target} && cat > {target}"
        await self.__gym_sandbox__.feed(f"{script} && chmod +x {target}" if executable else script, content, path)

    async def upload(self, source: str | os.PathLike[str], path: str = ".") -> None:
        """Copy a file of the host to `path`, or all that a folder holds into `path`."""
        if not Path(source).is_dir():
            return await self.write(path, Path(source).read_bytes(), executable=os.access(source, os.X_OK))
        archive = await in_thread(_archive_of, Path(source))
        return await self.__gym_sandbox__.feed(f"mkdir -p {quoted(path)} && tar -xf - -C {quoted(path)}", archive, path)

    @tool
    async def bash(self, command: str) -> str:
        """Run a bash command in the working folder. Files last from one command to the next. Processes, variables and `cd` do not. There is no network."""  # noqa: E501
        return (await self.run(command)).for_the_model(self.__gym_sandbox__.limits())

    @tool
    async def view_file(self, path: str, first_line: int = 1, lines: int = 200) -> str:
        """Show lines of a text file, with their numbers."""
        text = (await self.__gym_sandbox__.existing(path)).decode(errors="replace")
        numbered = [f"{number}\t{line}" for number, line in enumerate(io.StringIO(text, newline="\n"), 1)]
        start = max(first_line, 1) - 1
        end = start + max(lines, 1)
        shown = Clipped(self.max_output_bytes)
        shown.add("".join(numbered[start:end]).encode())
        is_whole = numbered and start == 0 and end >= len(numbered)
        return shown.kept().decode(errors="replace") + ("" if is_whole else f"[The file has {len(numbered)} lines.]")

    @tool
    async def write_file(self, path: str, content: str) -> str:
        """Make a file, or replace all that it holds."""
        await self.__gym_sandbox__.feed(f"{_make_parent(path)} && cat > {quoted(path)}", content, path)
        return f"Wrote {path}."

    @tool
    async def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace the text `old`, which must occur exactly once in the file, with `new`."""
        content = await self.__gym_sandbox__.existing(path)
        count = content.count(old.encode()) if old else 0
        if count != 1:
            raise ToolError(f"`old` occurs {count} times in {path}. Give text that occurs exactly once.")
        await self.__gym_sandbox__.feed(f"cat > {quoted(path)}", content.replace(old.encode(), new.encode()), path)
        return f"Edited {path}."

    @cached_property
    def __gym_sandbox__(self) -> LiveSandbox:
        """For our own code, which needs more than authors do."""
        return LiveSandbox(self)

    @classmethod
    def __gym_prepare__(cls) -> None:
        if isinstance(cls.backend, type):
            raise DeclarationError(f"{cls.__name__}.backend is a class. Write {cls.backend.__name__}().")
        if isinstance(cls.image, str | os.PathLike):
            image_at(cls.image)
        cls.backend.prepare()

    async def __gym_check_parts__(self) -> None:
        await self.__gym_sandbox__.check_intact()

    def __gym_changed_parts__(self) -> ChangedParts:
        return self.__gym_sandbox__.take_changes()

    def __gym_edits__(self) -> JsonObject:
        return self.__gym_sandbox__.take_edits()

    def __gym_sharing_parts__(self, keys: Sequence[Hashable]) -> AbstractAsyncContextManager[int]:
        return self.__gym_sandbox__.sharing(keys)

    async def __gym_keep_parts__(self, key: Hashable) -> Hold | None:
        return await self.__gym_sandbox__.keep(key)

    async def __gym_restore_parts__(self, parts: Parts) -> None:
        await self.__gym_sandbox__.restore(parts)

    async def __gym_close__(self) -> None:
        if "__gym_sandbox__" in vars(self):
            await self.__gym_sandbox__.close()


def _make_parent(path: str) -> str:
    return f"mkdir -p {quoted(posixpath.dirname(path))}"


def _archive_of(folder: Path) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for each in sorted(folder.iterdir()):
            tar.add(each, each.name)
    return archive.getvalue()
