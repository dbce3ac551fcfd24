"""A command's limits and its result. Running into a limit is the model's own doing, so it is a result too."""

import re
from enum import StrEnum

from attrs import define, frozen

from gym_core.model_call import Response
from gym_core.rollout.excuses import Disturbed
from gym_core.rollout.journal import Journal
from gym_core.rollout.outcome import FailureKind, StepFailed

MIB = 1 << 20
FLOOD_BYTES = 64 * MIB
"""A command that has printed this much is stopped."""

STARTED, LEFT_PROCESSES, ENDED = "started", "left processes", "ended"
"""The lines with which a sandbox's first process reports."""

_LONGEST_STALL = 0.5
_KILLED = 137
_SIGNALLED = (129, 130, _KILLED, 143)  # SIGHUP, SIGINT, SIGKILL and SIGTERM, as a shell reports them.
_NOTICE_OF_A_KILL = re.compile(rb"(?:^|[0-9] +)(?:Killed|Terminated|Hangup)(?:$|  )|\.SIG(?:KILL|TERM): ", re.MULTILINE)


class Limit(StrEnum):
    TIME = "time"
    MEMORY = "memory"
    PROCESSES = "processes"
    OUTPUT = "output"
    DISK = "disk"


@frozen(kw_only=True)
class CommandLimits:
    seconds: float
    memory_mib: int
    processes: int
    output_bytes: int
    """How much of the output is kept."""
    disk_mib: int
    """For all the files that differ from the base."""

    def note_on(self, limit: Limit) -> str:
        return {
            Limit.TIME: f"The command was stopped after {self.seconds:g} s.",
            Limit.MEMORY: f"The command was stopped: it used more than {self.memory_mib} MiB of memory.",
            Limit.PROCESSES: f"The command was stopped: it ran more than {self.processes} processes.",
            Limit.OUTPUT: f"The command was stopped: it printed more than {FLOOD_BYTES // MIB} MiB.",
            Limit.DISK: f"The files would take more than {self.disk_mib} MiB, or their paths are too long. "
            "All of this command's changes to files were undone.",
        }[limit]


@define
class TimeLimit:
    """While the run is suspended, its command may be suspended too, or wait for its output to be read, or run on.

    So a command is over its limit only if it is without that time, and within its limit only if it is with it.
    """

    seconds: float
    _passed: float = 0.0
    _suspended: float = 0.0

    def note(self, passed: float, busy: float) -> None:
        """`passed` is the time between two looks at the command, and `busy` the CPU time that looking took."""
        self._passed += passed
        if passed - busy > _LONGEST_STALL:
            self._suspended += passed - busy - _LONGEST_STALL / 2  # So a limit is reached even if all looks are late.

    @property
    def is_over(self) -> bool:
        return self._passed - self._suspended > self.seconds

    def check_ended_in_time(self) -> None:
        if self._suspended and self._passed > self.seconds:
            raise Disturbed(FailureKind.SESSION_LOST, "The run was suspended past the time limit of a command.")


class Clipped:
    """Keeps the head and the tail of a stream."""

    def __init__(self, most: int) -> None:
        self.total = 0
        self._most = most
        self._head, self._tail = bytearray(), bytearray()

    def add(self, data: bytes) -> None:
        self.total += len(data)
        room = self._most // 2 - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: max(0, len(self._head) + len(self._tail) - self._most)]

    def kept(self) -> bytes:
        left_out = self.total - len(self._head) - len(self._tail)
        gap = b"\n[... %d bytes left out ...]\n" % left_out if left_out else b""
        return bytes(self._head + gap + self._tail)


@frozen
class Completed:
    """How a command ended."""

    code: int
    """Its exit code. It is 124 if it ran out of time, and 137 at any other limit."""
    raw_output: bytes
    limit: Limit | None = None
    """The limit that it ran into: `"time"`, `"memory"`, `"processes"`, `"output"` or `"disk"`."""
    left_processes: bool = False
    """Whether it left processes in the background. They were stopped."""
    signals: frozenset[int] = frozenset()
    """Those that were seen to end one of its processes."""

    @classmethod
    def at(cls, limit: Limit, raw_output: bytes) -> "Completed":
        return cls(124 if limit is Limit.TIME else 137, raw_output, limit)

    @property
    def output(self) -> str:
        """Its stdout and stderr together. A long one has lost its middle."""
        return self.raw_output.decode(errors="replace")

    @property
    def shows_a_kill(self) -> bool:
        """Whether a signal seems to have ended one of its processes, also by what shells and Python say."""
        codes = {self.code, *(128 + each for each in self.signals)}
        is_told = _NOTICE_OF_A_KILL.search(self.raw_output) is not None
        return not self.limit and (is_told or not codes.isdisjoint(_SIGNALLED))

    def for_the_model(self, limits: CommandLimits) -> str:
        lines = [self.output.removesuffix("\n")] if self.raw_output else []
        if self.limit:
            lines.append(f"[{limits.note_on(self.limit)}]")
        if self.left_processes:
            lines.append("[Its background processes were stopped. Only files last from one command to the next.]")
        return "\n".join([*lines, f"[exit code {self.code}]"])


def result_of(code: int, report: str, output: bytes, limit: Limit | None, *, has_run: bool) -> Completed:
    """What the model has done is a result, and anything else is raised.

    `code` and `report` are bwrap's exit code and stderr. `has_run` says that an earlier command could have done harm.
    """
    lines = report.splitlines()
    is_set_up = not any(line.startswith("bwrap: ") and not line.startswith("bwrap: execvp") for line in lines)
    if not limit and (code < 0 or (code == _KILLED and ENDED not in lines)):
        raise Disturbed(FailureKind.SESSION_LOST, "A signal from outside ended its sandbox.")
    if STARTED not in lines and not (is_set_up and has_run):
        raise StepFailed(FailureKind.ENVIRONMENT_ERROR, f"The sandbox did not start: {report[-1000:]}")
    if limit:
        return Completed.at(limit, output)
    if STARTED not in lines:
        return Completed(127, b"The shell cannot start. An earlier command has broken it.\n")
    return Completed(code, output, left_processes=LEFT_PROCESSES in lines)


def harness_is_scored(
    done: Completed, last: Response, journal: Journal, *, has_its_reply: bool, has_called_tools: bool
) -> bool:
    """It is if it ended by itself or by the model's doing, and not if it broke down. `last` is its last reply.

    Nothing tells who has killed a harness, or stalled it until we did. But a command of the model's does it again, and
    the host does not.
    """
    if done.limit or last.truncated:
        return True
    if has_called_tools and done.code in _SIGNALLED:
        if not journal.was_harness_killed:
            journal.was_harness_killed = True
            raise Disturbed(FailureKind.SESSION_LOST, "The harness was killed, or had stalled.")
        return True
    return done.code == 0 and has_its_reply


def code_and_output_in(shown: str) -> tuple[int, str]:
    """The inverse of `for_the_model`, for a harness that words the result itself."""
    output, _, last = shown.rpartition("[exit code ")
    code = last.removesuffix("]")
    return (int(code), output) if code.isdecimal() else (-1, shown)
