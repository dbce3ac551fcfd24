"""The class that authors of coding and terminal environments extend."""

import io
import math
import os
import posixpath
import shlex
import socket
import tarfile
import tempfile
import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import anyio
from attrs import evolve

from gym_adapters.environments.resources import ResourcesWithParts
from gym_adapters.environments.tools import ToolError, tool
from gym_adapters.limits import check_positive
from gym_adapters.sandboxes.backend import Box, Command, SandboxBackend
from gym_adapters.sandboxes.bubblewrap import Bubblewrap
from gym_adapters.threads import in_thread
from gym_core import DeclarationError, SetupError, strict_json
from gym_core.parts import OWN, ChangedParts, Parts
from gym_core.rollout.actions import Verify
from gym_core.sandbox.commands import FLOOD_BYTES, MIB, Clipped, CommandLimits, Completed
from gym_core.sandbox.tree import FileTree

_LAYOUT = OWN + "layout"
_LONGEST_SCRIPT = 120_000  # Linux takes 128 KiB as one argument.


class SandboxError(ToolError):
    """A command or a file that the sandbox cannot take. In a tool it goes to the model."""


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
        return await self._gym_sandbox.run(command, env=env, seconds=timeout)

    async def read(self, path: str) -> str | None:
        """A file's text, or None if there is no such file. A model may always have left it out."""
        content = await self._gym_sandbox.read(path)
        return None if content is None else content.decode(errors="replace")

    async def write(self, path: str, content: str | bytes, *, executable: bool = False) -> None:
        """Make a file and its folders, in place of whatever is there."""
        quoted = _quoted(path)
        script = f"{_make_parent(path)} && rm -rf {quoted} && cat > {quoted}"
        await self._gym_sandbox.feed(f"{script} && chmod +x {quoted}" if executable else script, content, path)

    async def upload(self, source: str | os.PathLike[str], path: str = ".") -> None:
        """Copy a file of the host to `path`, or all that a folder holds into `path`."""
        if not Path(source).is_dir():
            return await self.write(path, Path(source).read_bytes(), executable=os.access(source, os.X_OK))
        archive = await in_thread(_archive_of, Path(source))
        return await self._gym_sandbox.feed(f"mkdir -p {_quoted(path)} && tar -xf - -C {_quoted(path)}", archive, path)

    @tool
    async def bash(self, command: str) -> str:
        """Run a bash command in the working folder. Files last from one command to the next. Processes, variables and `cd` do not. There is no network."""  # noqa: E501
        return (await self.run(command)).for_the_model(self._gym_sandbox.limits())

    @tool
    async def view_file(self, path: str, first_line: int = 1, lines: int = 200) -> str:
        """Show lines of a text file, with their numbers."""
        text = (await self._gym_sandbox.existing(path)).decode(errors="replace")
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
        await self._gym_sandbox.feed(f"{_make_parent(path)} && cat > {_quoted(path)}", content, path)
        return f"Wrote {path}."

    @tool
    async def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace the text `old`, which must occur exactly once in the file, with `new`."""
        content = await self._gym_sandbox.existing(path)
        count = content.count(old.encode()) if old else 0
        if count != 1:
            raise ToolError(f"`old` occurs {count} times in {path}. Give text that occurs exactly once.")
        await self._gym_sandbox.feed(f"cat > {_quoted(path)}", content.replace(old.encode(), new.encode()), path)
        return f"Edited {path}."

    @cached_property
    def _gym_sandbox(self) -> "LiveSandbox":
        return LiveSandbox(self)

    @classmethod
    def __gym_prepare__(cls) -> None:
        if isinstance(cls.backend, type):
            raise DeclarationError(f"{cls.__name__}.backend is a class. Write {cls.backend.__name__}().")
        if isinstance(cls.image, str | os.PathLike):
            _image_at(cls.image)
        cls.backend.prepare()

    def __gym_changed_parts__(self) -> ChangedParts:
        return self._gym_sandbox.take_changes()

    async def __gym_restore_parts__(self, parts: Parts) -> None:
        await self._gym_sandbox.restore(parts)

    async def __gym_close__(self) -> None:
        if "_gym_sandbox" in vars(self):
            await self._gym_sandbox.close()


def live_sandbox_of(sandbox: Sandbox) -> "LiveSandbox":
    """For our own code, which needs more than authors do."""
    return sandbox._gym_sandbox  # noqa: SLF001  The underscore only keeps it clear of authors' names.


class LiveSandbox:
    """One session's box. It is opened by its first command, when the task's settings are known."""

    def __init__(self, settings: Sandbox) -> None:
        self._settings = settings
        self._tree = FileTree()
        self._box: Box | None = None
        self._is_closed = False
        self._wrecked: Completed | None = None
        """What each command gives, once the model's doing has kept a verifier from writing its tests."""
        self._new_layout: ChangedParts = {}
        self._one_at_a_time = threading.Lock()

    @property
    def _is_verifying(self) -> bool:
        step = self._settings.__gym_step__
        return step is not None and isinstance(step.action, Verify)

    def limits(self) -> CommandLimits:
        given = self._settings
        check_positive(command_timeout=given.command_timeout, memory_mib=given.memory_mib, disk_mib=given.disk_mib)
        check_positive(max_processes=given.max_processes, max_output_bytes=given.max_output_bytes)
        disk_mib = given.disk_mib
        if self._is_verifying:
            disk_mib += math.ceil(self._tree.room / MIB)  # A model that fills the disk must not stop its tests.
        return CommandLimits(
            seconds=given.command_timeout,
            memory_mib=given.memory_mib,
            processes=given.max_processes,
            output_bytes=given.max_output_bytes,
            disk_mib=disk_mib,
        )

    async def run(
        self,
        script: str,
        *,
        env: Mapping[str, str] | None = None,
        seconds: float | None = None,
        output_bytes: int | None = None,
        stdin: BinaryIO | None = None,
        programs: tuple[Path, ...] = (),
        on_listener: Callable[[socket.socket], None] | None = None,
    ) -> Completed:
        if "\0" in script or len(script.encode()) > _LONGEST_SCRIPT:
            raise SandboxError(f"A command may have {_LONGEST_SCRIPT} bytes, and no NUL. Write long text to a file.")
        if self._wrecked:
            return self._wrecked
        limits = self.limits()
        limits = evolve(limits, seconds=seconds or limits.seconds, output_bytes=output_bytes or limits.output_bytes)
        variables = {**self._settings.env, **(env or {})}
        command = Command(
            script=script, limits=limits, env=variables, stdin=stdin, programs=programs, on_listener=on_listener
        )
        if step := self._settings.__gym_step__:
            step.driver.allow(limits.seconds)  # A command that hangs is a result, and no timeout of its step.
        try:
            return await in_thread(self._run, command)
        except anyio.get_cancelled_exc_class():
            command.stop.set()
            with anyio.CancelScope(shield=True):  # What it has changed so far belongs to this step.
                await in_thread(self._wait_until_unused)
            raise

    async def read(self, path: str) -> bytes | None:
        script = f"test -f {_quoted(path)} && head -c {FLOOD_BYTES + 1} {_quoted(path)}"
        done = await self.run(f"{{ {script}; }} 2>/dev/null", output_bytes=FLOOD_BYTES)
        return None if done.code else done.raw_output

    async def existing(self, path: str) -> bytes:
        if (content := await self.read(path)) is None:
            raise SandboxError(f"{path} is not a file, or is larger than {FLOOD_BYTES // MIB} MiB.")
        return content

    async def feed(self, script: str, content: str | bytes, path: str) -> None:
        """Run a command that writes `path` from its stdin.

        A verifier's write that works on fresh files was stopped by the model. Raising would spare it its score.
        """
        done = await self.run_on(script, content)
        if not done.code or self._wrecked:
            return
        cause = self.limits().note_on(done.limit) if done.limit else done.output.strip()
        if not (self._is_verifying and await self._works_afresh(script, content)):
            raise SandboxError(f"Cannot write {path}: {cause}")
        self._wrecked = Completed(127, f"What the model has left keeps {path} from being written: {cause}".encode())

    async def run_on(self, script: str, content: str | bytes) -> Completed:
        with tempfile.TemporaryFile() as stdin:
            await in_thread(stdin.write, content.encode() if isinstance(content, str) else content)
            stdin.seek(0)
            return await self.run(script, stdin=stdin)

    async def _works_afresh(self, script: str, content: str | bytes) -> bool:
        fresh = LiveSandbox(self._settings)
        try:
            return not (await fresh.run_on(script, content)).code
        finally:
            await fresh.close()

    def take_changes(self) -> ChangedParts:
        layout, self._new_layout = self._new_layout, {}
        return {**layout, **self._tree.take_changes()}

    async def restore(self, parts: Parts) -> None:
        if not parts:
            return
        if parts[_LAYOUT] != self._layout():
            raise LookupError("its files were saved with another backend, image or working folder")
        await in_thread(self._restore, parts)

    async def close(self) -> None:
        await in_thread(self._close)

    def _layout(self) -> bytes:
        """What the saved files are relative to. An image goes by its name, since it may be elsewhere next time."""
        given = self._settings
        return strict_json.dumps([type(given.backend).__name__, given.image and Path(given.image).name, given.workdir])

    def _open(self, contents: Parts) -> Box:
        given = self._settings
        if self._is_closed:
            raise SandboxError("The session has ended.")
        if not posixpath.isabs(given.workdir) or ".." in given.workdir.split("/"):
            raise DeclarationError(f"{type(given).__name__}.workdir is {given.workdir!r}. Give an absolute path.")
        self._box = given.backend.open(_image_at(given.image), given.workdir, self._tree, contents)
        return self._box

    def _restore(self, parts: Parts) -> None:
        with self._one_at_a_time:
            self._tree = FileTree.from_parts(parts)
            self._open(parts)

    def _run(self, command: Command) -> Completed:
        with self._one_at_a_time:
            if self._box is None:
                self._new_layout = {_LAYOUT: self._layout()}
            return (self._box or self._open({})).run(command)

    def _wait_until_unused(self) -> None:
        with self._one_at_a_time:
            return

    def _close(self) -> None:
        with self._one_at_a_time:
            box, self._box, self._is_closed = self._box, None, True
            if box:
                box.close()


def _image_at(image: str | os.PathLike[str] | None) -> Path | None:
    if image is None:
        return None
    folder = Path(image).resolve()
    if folder == folder.parent:
        raise SetupError("The image is this machine's own root. For its system folders, set `image = None`.")
    if not os.path.lexists(folder / "bin/sh") and not (folder / "bin").is_symlink():
        raise SetupError(f"The image {image} has no bin/sh. Give the folder of an unpacked root file system.")
    return folder


def _quoted(path: Any) -> str:
    """A name that begins with a dash stays a name."""
    return shlex.quote(posixpath.join(".", path))


def _make_parent(path: str) -> str:
    return f"mkdir -p {_quoted(posixpath.dirname(path))}"


def _archive_of(folder: Path) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for each in sorted(folder.iterdir()):
            tar.add(each, each.name)
    return archive.getvalue()
