"""The child processes of one session's steps.

A scheduler that stops a job may signal a grader a moment before it signals the run, and the verifier then returns a
false 0. So a step whose child ended badly is believed only after a short wait, in which that signal would arrive.
A child that succeeds may still hide how one of its own children ended, as a pipeline does. So the wait also follows
any child of a verifier, any shell that runs more than plain commands, and any step with a child that took a while.

Python tells nobody of a new child, so the functions that start one are wrapped. Outside a step they only note the time.
"""

import asyncio
import itertools
import math
import os
import re
import resource
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextvars import Token
from functools import cache, wraps
from pathlib import Path
from typing import Any, ClassVar

import anyio
from attrs import define, field

from gym_adapters import processes, signals
from gym_adapters.environments import kills
from gym_adapters.environments.lending import lend_steps_to_threads, step_behind
from gym_core import FailureKind
from gym_core.rollout.excuses import Disturbed
from gym_core.rollout.kills import Kill

_SECONDS_AFTER_A_SIGNAL, _SECONDS_AFTER_A_FAILURE = 2.0, 0.5
_LONG_STEP_SECONDS = 1.0
_SHELLS = {"sh", "bash", "dash", "zsh"}
_HIDING_SYNTAX = re.compile(r"[|;`\n]|\$\(|<\(|\.sh\b")
_BY_A_SIGNAL = {code for number in signals.STOPS for code in (-number, 128 + number)}  # The second is a shell's.
AFTER_A_SIGNAL = "A SIGTERM or SIGINT may have killed the session's child processes, so it must be seeded again."
Child = subprocess.Popen[Any]
_WAITING = (subprocess.Popen.wait.__code__, subprocess.Popen.communicate.__code__)
_numbers = itertools.count(1)


class Spawned:
    _with_children: ClassVar[set["Spawned"]] = set()
    """Those in this process whose running step has started a child."""
    _last_step_with_children: ClassVar[float] = -math.inf
    """When the last such step ended."""
    last_stray_child: ClassVar[float] = -math.inf
    """When the last child was started whose step or exit status cannot be known."""

    def __init__(self, environment: str | None) -> None:
        """Its children are marked as those of the `environment`, unless they are meant to outlive it."""
        _watch_starts()
        kills.watch_kills()
        lend_steps_to_threads()
        self.doubt = 0.0
        """How many seconds to wait for a signal before the last step is believed."""
        self.kills: set[Kill] = set()
        """What something other than this process may have done to its children."""
        self._kills_for_memory: int | None = None
        """The kernel's count, from before the step's first child."""
        self._environment, self._is_in_step = environment, False
        self._children: dict[Child, str] = {}
        """Those that have not been seen to end, with their marks."""
        self._others: list[Child | asyncio.subprocess.Process] = []
        """Those of asyncio and of the step's threads, of which only the end is looked at."""

    def forget_doubts(self) -> None:
        self.doubt, self._kills_for_memory = 0.0, None
        self.kills.clear()

    def step(self, *, gives_reward: bool = False) -> "_InStep":
        return _InStep(self, gives_reward)

    def begin_step(self, gives_reward: bool) -> None:
        self._is_in_step, self._gives_reward = True, gives_reward
        self._began, self._reaped_before = time.monotonic(), _reaped()

    def end_step(self) -> None:
        self.doubt, self._is_in_step = max(self.doubt, self.doubt_so_far()), False
        if self in self._with_children:
            self._with_children.discard(self)
            Spawned._last_step_with_children = time.monotonic()

    def doubt_so_far(self) -> float:
        """Of the running step. Each child's end counts once."""
        if not (self._children or self._others) and _reaped() == self._reaped_before:
            return 0.0
        codes = [(child, _exit_code(child)) for child in list(self._children)]
        for child, code in codes:
            if code is not None:
                del self._children[child]
            self.note_end(child.pid, code)
        for each in [each for each in self._others if each.returncode is not None]:
            self._others.remove(each)
            self.note_end(each.pid, each.returncode)
        seconds = self._seconds_after(codes)
        if seconds and self._kills_for_memory is not None and processes.kills_for_memory() != self._kills_for_memory:
            self.kills.add(Kill.FORCED)  # The kernel does not tell whom it has killed, and a child may hide that.
        return seconds

    def note_start(self) -> None:
        if self._kills_for_memory is None:
            self._kills_for_memory = processes.kills_for_memory()

    def watch(self, child: "Child | asyncio.subprocess.Process") -> None:
        if self._is_in_step:  # A thread may outlast the step that has started it.
            kills.note_started(child.pid)
            self._others.append(child)

    def note_end(self, pid: int | None, code: int | None) -> None:
        if kill := kills.kill_of(pid, code):
            self.kills.add(kill)

    def _seconds_after(self, codes: list[tuple[Child, int | None]]) -> float:
        if any(code in _BY_A_SIGNAL for _, code in codes):
            return _SECONDS_AFTER_A_SIGNAL
        # A child of os.system, multiprocessing or uvloop shows only by having been reaped, and not how it ended.
        may_be_known = self._with_children or self._last_step_with_children > self._began
        may_be_stray = not may_be_known or self.last_stray_child > self._began
        is_unknown = may_be_stray and _reaped() != self._reaped_before
        doubts_any = self._gives_reward or time.monotonic() - self._began > _LONG_STEP_SECONDS
        may_have_failed = any(code or doubts_any or _may_hide_a_failure(child) for child, code in codes)
        return _SECONDS_AFTER_A_FAILURE if is_unknown or may_have_failed else 0.0

    @property
    def has_children(self) -> bool:
        return bool(self._children)

    def end_awaited(self) -> None:
        """Kill the commands that an abandoned step is still waiting for, with their descendants. It blocks.

        Its other children stay: one may be a helper that other sessions use.
        """
        tops = sys._current_frames().values()  # noqa: SLF001  It is documented, despite its name.
        frames = (frame for top in tops for frame, _ in traceback.walk_stack(top))
        awaited = [frame.f_locals["self"] for frame in frames if frame.f_code in _WAITING]
        for child, mark in list(self._children.items()):
            if child in awaited:
                if mark:
                    processes.end_marked(mark)
                child.kill()

    def start_child(self, start: Callable[..., None], child: Child, *args: Any, **options: Any) -> None:
        variables, mark = os.environ if options.get("env") is None else options["env"], ""
        if self._environment and variables.get(processes.MARK) != "":
            mark = f"{processes.mark_for(self._environment, os.getpid())}{next(_numbers)}"
            options["env"] = {**variables, processes.MARK: mark}
        self.note_start()
        start(child, *args, **options)
        kills.note_started(child.pid)
        self._children[child] = mark
        if self._is_in_step:
            self._with_children.add(self)


@define
class _InStep:
    """A class, because every step has one and a generator costs more."""

    _spawned: Spawned
    _gives_reward: bool
    _token: Token[Any] = field(init=False)

    def __enter__(self) -> None:
        self._spawned.begin_step(self._gives_reward)
        self._token = signals.in_step.set(self._spawned)

    def __exit__(self, *raised: object) -> None:
        signals.in_step.reset(self._token)
        self._spawned.end_step()


def _may_hide_a_failure(child: Child) -> bool:
    """Whether it is a shell script, or a command line in which one command's status can replace another's."""
    match child.args:
        case [shell, flags, line, *_] if Path(os.fsdecode(shell)).name in _SHELLS and str(flags).endswith("c"):
            return bool(_HIDING_SYNTAX.search(os.fsdecode(line)))
        case [program, *_]:
            return Path(os.fsdecode(program)).name in _SHELLS or os.fsdecode(program).endswith(".sh")
        case line:
            return bool(_HIDING_SYNTAX.search(str(line)))


def _reaped() -> int:
    """Changes whenever this process has waited for a child."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


def _exit_code(child: Child) -> int | None:
    """Without reaping it, which is its owner's job."""
    if child.returncode is not None or not hasattr(os, "waitid"):
        return child.returncode
    try:
        ended = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return child.returncode or 0
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _note_stray_child() -> None:
    Spawned.last_stray_child = time.monotonic()
    if spawned := step_behind():
        spawned.note_start()


def _noting_stray_child(start: Callable[..., int]) -> Callable[..., int]:
    @wraps(start)
    def noting(*args: Any, **options: Any) -> int:
        _note_stray_child()
        return start(*args, **options)

    return noting


def _noting_the_status(system: Callable[..., int]) -> Callable[..., int]:
    @wraps(system)
    def noting(*args: Any, **options: Any) -> int:
        status = system(*args, **options)
        if status > 0 and (spawned := step_behind()):
            spawned.note_end(None, os.waitstatus_to_exitcode(status))
        return status

    return noting


def _noting_the_process(start: Callable[..., None]) -> Callable[..., None]:
    @wraps(start)
    def noting(child: asyncio.subprocess.Process, *args: Any, **options: Any) -> None:
        start(child, *args, **options)
        if spawned := step_behind():
            spawned.note_start()
            spawned.watch(child)

    return noting


@cache
def _watch_starts() -> None:
    os.register_at_fork(before=_note_stray_child)
    for name in ("system", "posix_spawn", "posix_spawnp"):
        kills.wrap_in_os(name, _noting_stray_child)
    kills.wrap_in_os("system", _noting_the_status)
    of_asyncio: Any = asyncio.subprocess.Process
    of_asyncio.__init__ = _noting_the_process(of_asyncio.__init__)
    start = subprocess.Popen.__init__

    @wraps(start)
    def start_in_step(child: Child, *args: Any, **options: Any) -> None:
        spawned: Spawned | None = signals.in_step.get()
        if spawned is None:  # Perhaps on a thread that a step has started.
            _note_stray_child()
            start(child, *args, **options)
            if lender := step_behind():
                lender.watch(child)
        else:
            spawned.start_child(start, child, *args, **options)

    subprocess.Popen.__init__ = start_in_step  # type: ignore[method-assign, assignment]


async def wait_for_signal(seconds: float, count_at_start: int) -> None:
    """Ends the attempt if a signal may have killed a child process that it depends on."""
    if seconds:
        await anyio.sleep(seconds)
    if signals.count() != count_at_start:
        raise Disturbed(FailureKind.SESSION_LOST, AFTER_A_SIGNAL)
