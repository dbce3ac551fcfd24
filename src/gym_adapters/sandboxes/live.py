"""One session of a `Sandbox`: its box, and the files that it has yet to save."""

import errno
import math
import os
import posixpath
import shlex
import socket
import tempfile
import threading
from collections.abc import AsyncIterator, Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import anyio
from attrs import evolve

from gym_adapters.environments.kept_parts import Hold
from gym_adapters.environments.tools import ToolError
from gym_adapters.limits import check_positive
from gym_adapters.sandboxes.backend import Box, Command, Processes
from gym_adapters.sandboxes.bubblewrap import Bubblewrap, Overlay
from gym_adapters.sandboxes.scratch import full_disk_error
from gym_adapters.sandboxes.shared import SharedLayer
from gym_adapters.sandboxes.unconfined import Unconfined
from gym_adapters.threads import in_thread
from gym_core import DeclarationError, SetupError, strict_json
from gym_core.parts import OWN, ChangedParts, Parts
from gym_core.rollout.actions import CallTool, Move, Verify
from gym_core.rollout.excuses import Disturbed
from gym_core.sandbox.commands import FLOOD_BYTES, MIB, CommandLimits, Completed
from gym_core.sandbox.edits import record_of
from gym_core.sandbox.tree import FileTree
from gym_core.strict_json import JsonObject

if TYPE_CHECKING:
    from gym_adapters.sandboxes.sandbox import Sandbox

_LAYOUT = OWN + "layout"
_NOT_FOUND = 127
_LONGEST_SCRIPT = 120_000  # Linux takes 128 KiB as one argument.


class SandboxError(ToolError):
    """A command or a file that the sandbox cannot take. In a tool it goes to the model."""


class LiveSandbox:
    """One session's box. It is opened by its first command, when the task's settings are known."""

    def __init__(self, settings: "Sandbox") -> None:
        self._settings = settings
        self._tree = FileTree()
        self._box: Box | None = None
        self._taken: list[SharedLayer] = []
        """Those that it has to release."""
        self._shared: SharedLayer | None = None
        """Where a fork's member begins."""
        self._below: SharedLayer | None = None
        """What that is to be laid out on."""
        self._lacks_its_tree = False
        self._is_closed = False
        self._wrecked: Completed | None = None
        """What each command gives, once the model's doing has kept a verifier from writing its tests."""
        self._disturbance: Disturbed | None = None
        """It is raised again, since nobody hears of it from a command that was cancelled."""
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
        on_listener: Callable[[socket.socket, Processes], None] | None = None,
    ) -> Completed:
        if "\0" in script or len(script.encode()) > _LONGEST_SCRIPT:
            raise SandboxError(f"A command may have {_LONGEST_SCRIPT} bytes, and no NUL. Write long text to a file.")
        if self._wrecked:
            return self._wrecked
        if self._shared and self._lacks_its_tree:
            self._tree, self._lacks_its_tree = self._shared.new_tree(), False
        limits = self.limits()
        limits = evolve(limits, seconds=seconds or limits.seconds, output_bytes=output_bytes or limits.output_bytes)
        variables = {**self._settings.env, **(env or {})}
        step = self._settings.__gym_step__
        command = Command(
            script=script,
            limits=limits,
            env=variables,
            stdin=stdin,
            programs=programs,
            on_listener=on_listener,
            is_scoring=self._is_verifying,
            step_key=step.context.idempotency_key(step.action) if step else "",
        )
        if step:
            # A command that hangs is a result, and no timeout of its step. A backend may run it twice.
            step.driver.allow(2 * limits.seconds)
        try:
            return await in_thread(self._run, command)
        except anyio.get_cancelled_exc_class():
            command.stop.set()
            with anyio.CancelScope(shield=True):  # What it has changed so far belongs to this step.
                await in_thread(self._wait_until_unused)
            raise

    async def read(self, path: str) -> bytes | None:
        script = f"test -f {quoted(path)} && head -c {FLOOD_BYTES + 1} {quoted(path)}"
        done = await self.run(f"{{ {script}; }} 2>/dev/null", output_bytes=FLOOD_BYTES)
        # The model may have removed the program. If it was never there, a verifier would score each file as missing.
        if done.code == _NOT_FOUND and not await self._works_afresh("command -v head", ""):
            raise SetupError(
                "The sandbox has no `head`, with which files are read. Put it in the image and on the PATH."
            )
        return None if done.code else done.raw_output

    async def existing(self, path: str) -> bytes:
        if (content := await self.read(path)) is None:
            raise SandboxError(f"{path} is not a file, or is larger than {FLOOD_BYTES // MIB} MiB.")
        return content

    async def feed(self, script: str, content: str | bytes, path: str) -> None:
        """Run a command that writes `path` from its stdin.

        A verifier's write that fails, works on fresh files, and fails again was stopped by the model. Raising would
        spare it its score.
        """
        done = await self.run_on(script, content)
        if not done.code or self._wrecked:
            return
        cause = self.limits().note_on(done.limit) if done.limit else done.output.strip()
        if not (self._is_verifying and await self._works_afresh(script, content)):
            raise SandboxError(f"Cannot write {path}: {cause}")
        if (await self.run_on(script, content)).code:
            said = f"What the model has left keeps {path} from being written: {cause}"
            self._wrecked = Completed(_NOT_FOUND, said.encode())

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

    async def check_intact(self) -> None:
        await in_thread(self._check_intact)

    def take_changes(self) -> ChangedParts:
        layout, self._new_layout = self._new_layout, {}
        return {**layout, **self._tree.take_changes()}

    def take_edits(self) -> JsonObject:
        """What a tool or a move did to the files. A seed's and a verifier's doings are the author's own."""
        given, earlier = self._settings, self._tree.take_earlier_nodes()
        if not (earlier and given.__gym_step__ and isinstance(given.__gym_step__.action, CallTool | Move)):
            return {}
        root = given.workdir if isinstance(given.backend, Unconfined) else "/"
        return record_of(earlier, self._tree.nodes, root, given.workdir)

    @asynccontextmanager
    async def sharing(self, keys: Sequence[Hashable]) -> AsyncIterator[int]:
        """Around `restore`. Says of how many steps the files are laid out already."""
        if not isinstance(self._settings.backend, Bubblewrap):
            yield 0
            return
        self._shared = shared = SharedLayer.take(keys[-1])
        self._taken.append(shared)
        async with shared.turn:
            yield len(keys) if shared.is_laid_out else self._take_latest_of(keys[:-1])

    async def restore(self, parts: Parts) -> None:
        if parts or self._below:
            # A layer at hand is of this run and task, and so of this layout.
            if not self._below and parts[_LAYOUT] != self._layout():
                raise LookupError("its files were saved with another backend, image or working folder")
            try:
                await in_thread(self._restore, parts)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise full_disk_error() from None
        self._lacks_its_tree = self._shared is not None and self._shared.is_laid_out

    async def keep(self, key: Hashable) -> Hold | None:
        """Offer the files to forks, as the last `take_changes` has left them."""
        layer = await in_thread(self._seal)
        await anyio.lowlevel.checkpoint_if_cancelled()  # Its rollout may have been discarded meanwhile.
        if layer is None:
            return None
        layer.retained().offer_as(key)
        return Hold({each.folder: each.room for each in layer.stack}, layer.release)

    async def close(self) -> None:
        await in_thread(self._close)

    def _take_latest_of(self, keys: Sequence[Hashable]) -> int:
        for steps in range(len(keys), 0, -1):
            if below := SharedLayer.take_to_build_on(keys[steps - 1]):
                self._below = below
                self._taken.append(below)
                return steps
        return 0

    def _seal(self) -> SharedLayer | None:
        """A harness's command is no step. It may be running, or have changed the files since."""
        if not self._one_at_a_time.acquire(blocking=False):
            return None
        try:
            is_as_saved = self._tree.is_saved and not self._disturbance
            layer = self._box.seal() if is_as_saved and isinstance(self._box, Overlay) else None
            if layer:
                self._taken.append(layer)
            return layer
        finally:
            self._one_at_a_time.release()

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
        image = image_at(given.image)
        if self._shared and self._shared.is_laid_out and isinstance(given.backend, Bubblewrap):
            self._box = given.backend.open(image, given.workdir, self._tree, self._shared)
        else:
            self._box = given.backend.open(image, given.workdir, self._tree, contents)
        return self._box

    def _restore(self, parts: Parts) -> None:
        with self._one_at_a_time:
            if self._shared:
                self._shared.lay_out(parts, self._below)
            else:
                self._tree = FileTree.from_parts(parts)
                self._open(parts)

    def _run(self, command: Command) -> Completed:
        with self._one_at_a_time:
            if self._disturbance:
                raise self._disturbance
            if self._box is None:
                self._new_layout = {_LAYOUT: self._layout()}
            try:
                return (self._box or self._open({})).run(command)
            except Disturbed as disturbance:
                self._disturbance = disturbance
                raise

    def _check_intact(self) -> None:
        with self._one_at_a_time:
            if self._disturbance:
                raise self._disturbance
            if check := getattr(self._box, "check_intact", None):
                check()

    def _wait_until_unused(self) -> None:
        with self._one_at_a_time:
            return

    def _close(self) -> None:
        with self._one_at_a_time:
            box, self._box, self._is_closed = self._box, None, True
            taken, self._taken, self._shared = self._taken, [], None
            with ExitStack() as stack:
                for layer in taken:
                    stack.callback(layer.release)
                if box:
                    box.close()


def image_at(image: str | os.PathLike[str] | None) -> Path | None:
    if image is None:
        return None
    folder = Path(image).resolve()
    if folder == folder.parent:
        raise SetupError("The image is this machine's own root. For its system folders, set `image = None`.")
    if not os.path.lexists(folder / "bin/sh") and not (folder / "bin").is_symlink():
        raise SetupError(f"The image {image} has no bin/sh. Give the folder of an unpacked root file system.")
    return folder


def quoted(path: Any) -> str:
    """A name that begins with a dash stays a name."""
    return shlex.quote(posixpath.join(".", path))
