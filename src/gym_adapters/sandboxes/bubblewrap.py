"""The default backend: each command in new namespaces of its own, on an overlay.

A shell of ours is the first process there. It runs the command and then ends, whereupon the kernel kills all the rest.
bwrap's stderr is that shell's alone, so a command's output cannot pass for a fault of the sandbox, nor the reverse.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from attrs import evolve

from gym_adapters.environments import kills
from gym_adapters.processes import kills_for_memory
from gym_adapters.sandboxes import host_base, listening, scratch
from gym_adapters.sandboxes.backend import PORT, VARIABLES, Command
from gym_adapters.sandboxes.endings import Endings
from gym_adapters.sandboxes.host_base import Mounts
from gym_adapters.sandboxes.layers import Layers
from gym_adapters.sandboxes.shared import SharedLayer
from gym_adapters.sandboxes.supervising import SHELL, check_the_host, read_until_done
from gym_adapters.sandboxes.watching import ConfinedProcesses, Usage
from gym_core import FailureKind, SetupError
from gym_core.parts import Parts
from gym_core.rollout.excuses import Disturbed
from gym_core.rollout.outcome import StepFailed
from gym_core.sandbox.commands import ENDED, LEFT_PROCESSES, MIB, STARTED, CommandLimits, Completed, Limit, result_of
from gym_core.sandbox.tree import FileTree

PROGRAM_VARIABLE = "GYM_BWRAP"

_CONFINED = (
    *("--unshare-all", "--unshare-user", "--disable-userns", "--uid", "0", "--gid", "0", "--hostname", "sandbox"),
    # As for root in a container, a file's mode does not lock the command out. This holds only for its own files.
    *("--cap-drop", "ALL", "--cap-add", "CAP_DAC_OVERRIDE"),
    *("--die-with-parent", "--new-session", "--as-pid-1", "--clearenv"),
)
_START_SECONDS = 60.0
# If this process has died meanwhile, the first line fails. From then on the kernel ends the shell along with it.
_FIRST_PROCESS = f"""
echo {STARTED} >&2 || exit
ulimit -c 0; ulimit -f "$3"; umask 022
cd "$2" 2>/dev/null || {{ rm -f "$2"; mkdir -p "$2"; cd "$2"; }} 2>/dev/null
{SHELL} 2>&1
code=$?
kill -0 -1 2>/dev/null && echo {LEFT_PROCESSES} >&2
echo {ENDED} >&2
exit $code
"""
_PROBE = CommandLimits(seconds=60, memory_mib=256, processes=16, output_bytes=1024, disk_mib=1)
_HOW_TO_GET_IT = (
    "Sandboxes need Linux 5.11 and bubblewrap 0.11 or later, with user namespaces allowed. Install it with "
    f"`conda install -c conda-forge bubblewrap` or from your distribution, and put it on the PATH or in "
    f"${PROGRAM_VARIABLE}. In a container, set ${scratch.ROOT_VARIABLE} to a folder on a volume. To run commands with "
    "no confinement at all, set `backend = Unconfined()` in the class."
)


class Bubblewrap:
    """Confines commands with bubblewrap: the `program`, or `$GYM_BWRAP`, or `bwrap` on the PATH."""

    def __init__(self, program: str | os.PathLike[str] | None = None) -> None:
        self._program = program

    def prepare(self) -> None:
        box = self.open(None, "/gym-probe", FileTree(), {})
        try:
            # On some file systems an overlay mounts, but cannot mark what is deleted or made anew.
            done = box.run(Command(script="rmdir /gym-probe && mkdir /gym-probe", limits=_PROBE))
            fault = done.output if done.code else ""
        except (StepFailed, OSError) as error:
            fault = str(error)
        finally:
            box.close()
        if fault:
            raise SetupError(f"Commands cannot be confined here. {fault.strip()} {_HOW_TO_GET_IT}")

    def open(self, image: Path | None, workdir: str, tree: FileTree, contents: Parts | SharedLayer) -> "Overlay":
        wanted = self._program or os.environ.get(PROGRAM_VARIABLE) or "bwrap"
        if (program := shutil.which(wanted)) is None:
            raise SetupError(f"Commands cannot be confined here: there is no {wanted}. {_HOW_TO_GET_IT}")
        return Overlay(program, image, workdir, tree, contents)


class Overlay:
    def __init__(
        self, program: str, image: Path | None, workdir: str, tree: FileTree, contents: Parts | SharedLayer
    ) -> None:
        self._program = program
        self._image = image
        self._workdir = workdir
        self._has_run = bool(tree.nodes)
        if not image and host_base.is_read_only(workdir):
            raise SetupError(f"The working folder {workdir} is read-only without an image. Choose another `workdir`.")
        self._folder = scratch.new_folder()
        bases = [*filter(None, [image]), host_base.mounts_for(with_host=not image, workdir=workdir).skeleton]
        self._layers = Layers(self._folder, bases, tree, contents)

    def run(self, command: Command) -> Completed:
        kills_before = kills_for_memory()
        self._layers.set_bait()
        try:
            done = self._run_past_a_kill(command)
        except StepFailed:
            self._layers.check_intact()  # A shared layer that has gone would fail each new attempt too.
            raise
        self._has_run = True
        self._layers.check_bait()
        # After each command, so that no reply is saved that was made from harmed files.
        self._layers.check_intact(quickly=not (done.code or command.is_scoring))
        check_the_host(self._folder, command, done, kills_before)
        if done.limit is not Limit.DISK and self._layers.keep_fresh(command.limits.disk_mib * MIB):
            return done
        self._layers.drop_fresh()
        return Completed.at(Limit.DISK, done.raw_output)

    def check_intact(self) -> None:
        self._layers.check_intact()

    def seal(self) -> SharedLayer | None:
        return self._layers.seal()

    def close(self) -> None:
        self._layers.close()

    def _run_past_a_kill(self, command: Command) -> Completed:
        """Nothing tells who sent a signal. But the command's own comes again, and one from the host does not."""
        done = self._run(command)
        if not done.shows_a_kill or command.on_listener:
            return done
        self._layers.drop_fresh()
        if command.stdin:
            command.stdin.seek(0)
        return self._run(command)

    def _run(self, command: Command) -> Completed:
        mounts = host_base.mounts_for(with_host=not self._image, workdir=self._workdir, programs=command.programs)
        with ExitStack() as stack:
            process, first_pid = self._start(command, mounts, stack)
            assert process.stdout and process.stderr
            usage = Usage(first_pid, command.limits, self._layers.fresh_room)
            endings = stack.enter_context(closing(Endings(first_pid)))

            def look() -> Limit | None:
                endings.look()
                return usage.over_limit()

            try:
                ended = os.pidfd_open(process.pid)
                stack.callback(os.close, ended)
                output, limit = read_until_done(command, process.stdout.fileno(), ended, look)
            finally:
                _kill(process, first_pid)
            if not mounts.is_intact():  # The next command gets a new one, and the files from before this one are sound.
                raise Disturbed(FailureKind.SESSION_LOST, f"Something outside the sandbox changed {mounts.skeleton}.")
            report = process.stderr.read().decode(errors="replace")
            done = result_of(process.returncode, report, output, limit, has_run=self._has_run)
            return evolve(done, signals=endings.signals(left_processes=done.left_processes))

    def _start(self, command: Command, mounts: Mounts, stack: ExitStack) -> tuple["subprocess.Popen[bytes]", int]:
        """Returns bwrap, and the host's id of the first process inside."""
        # One socket serves twice: bwrap says the id on it, and then waits for a byte before it goes on.
        ours, theirs = socket.socketpair()
        with ours, theirs, theirs.dup() as waiting:
            options = ["--info-fd", str(theirs.fileno()), "--block-fd", str(waiting.fileno())]
            starting = scratch.starting_lock(scratch.own_folder())
            options += ["--args", str(starting)]  # bwrap reads nothing there, and closes it.
            process = subprocess.Popen(
                [self._program, *options, *self._arguments(command, mounts)],
                stdin=command.stdin or subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={scratch.MARK: str(scratch.own_folder())},
                pass_fds=[theirs.fileno(), waiting.fileno(), starting],
                start_new_session=True,
            )
            stack.enter_context(process)
            kills.note_own(process.pid)  # `_run_past_a_kill` judges its end, and need not repeat a whole step.
            theirs.close()
            waiting.close()
            info = b""
            ours.settimeout(_START_SECONDS)
            try:
                while not info.rstrip().endswith(b"}") and (more := ours.recv(4096)):
                    info += more
            except TimeoutError:
                process.kill()
                raise
            first_pid = json.loads(info)["child-pid"] if info else 0
            _offer_to_oom_killers(process.pid)  # Only now, or the processes inside would inherit it.
            if command.on_listener and first_pid:
                try:
                    command.on_listener(_listener_in(first_pid), ConfinedProcesses(first_pid))
                except BaseException:
                    _kill(process, first_pid)
                    raise
            with suppress(OSError):  # It may have failed by now, which its stderr tells.
                ours.send(b"\0")
        return process, first_pid

    def _arguments(self, command: Command, mounts: Mounts) -> list[str]:
        image, layers, limits = self._image, self._layers, command.limits
        arguments = list(_CONFINED)
        for lower in filter(None, (image, mounts.skeleton, *layers.lower)):
            arguments += ["--overlay-src", str(lower)]
        arguments += ["--overlay", str(layers.fresh), str(layers.work), "/", *mounts.arguments, "--proc", "/proc"]
        arguments += ["--dev", "/dev", "--size", str(limits.memory_mib * MIB // 2), "--tmpfs", "/dev/shm"]
        arguments += host_base.own_devices()
        # Run by root, a command could otherwise change the host's kernel settings.
        arguments += ["--remount-ro", "/dev", "--remount-ro", "/proc", "--chdir", "/"]
        env = {
            "PATH": host_base.search_path(with_host=not image),
            "HOME": "/root" if image else host_base.HOME,
            **VARIABLES,
            "TAR_OPTIONS": "--no-same-owner",  # There is only one user.
        }
        for name, value in {**env, **command.env}.items():
            arguments += ["--setenv", name, value]
        largest_file = (limits.disk_mib + 1) * MIB // 512
        return [*arguments, "/bin/sh", "-c", _FIRST_PROCESS, "sh", command.script, self._workdir, str(largest_file)]


def _offer_to_oom_killers(pid: int) -> None:
    """They then choose bwrap before any process inside. That frees as much, and cannot pass for the command's doing."""
    with suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")


def _kill(process: "subprocess.Popen[bytes]", first_pid: int) -> None:
    """bwrap ends only once every process inside has."""
    if first_pid and process.poll() is None:
        with suppress(ProcessLookupError):
            os.kill(first_pid, signal.SIGKILL)
    process.wait()


def _listener_in(pid: int) -> socket.socket:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        helper = [sys.executable, "-I", "-S", listening.__file__, str(pid), str(PORT), str(theirs.fileno())]
        done = subprocess.run(
            helper, pass_fds=[theirs.fileno()], capture_output=True, text=True, timeout=_START_SECONDS, check=False
        )
        if done.returncode:
            raise StepFailed(FailureKind.ENVIRONMENT_ERROR, f"Cannot listen inside the sandbox: {done.stderr[-500:]}")
        return socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
