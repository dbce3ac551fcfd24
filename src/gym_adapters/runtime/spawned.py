"""The child processes of one session's steps.

A scheduler that stops a job may signal a grader a moment before it signals the run, and the verifier then returns a
false 0. So a step whose child ended badly is believed only after a short wait, in which that signal would arrive.
Steps whose children succeed, or that have none, do not wait.

Python tells nobody of a new child, so `Popen` is wrapped to do that. Outside a step the wrapper does nothing.
"""

import itertools
import math
import os
import resource
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from typing import Any, ClassVar

from gym_adapters import processes, signals
from gym_core import FailureKind
from gym_core.rollout.excuses import Disturbed

_SECONDS_AFTER_A_SIGNAL, _SECONDS_AFTER_A_FAILURE = 2.0, 0.5
_BY_A_SIGNAL = {code for number in signals.STOPS for code in (-number, 128 + number)}  # The second is a shell's.
AFTER_A_SIGNAL = "A SIGTERM or SIGINT may have killed the session's child processes, so it must be seeded again."
_numbers = itertools.count(1)


class Spawned:
    _with_children: ClassVar[set["Spawned"]] = set()
    """Those in this process whose running step has started a child."""
    _last_step_with_children: ClassVar[float] = -math.inf
    """When the last such step ended."""

    def __init__(self, mark: str | None) -> None:
        """Without a `mark`, its processes are meant to outlive it."""
        _wrap_popen()
        self.doubt = 0.0
        """How many seconds to wait for a signal before the last step is believed."""
        self._mark, self._number, self._is_in_step = mark, 0, False
        self._children: list[subprocess.Popen[Any]] = []
        self._of_this_step: list[subprocess.Popen[Any]] = []

    @contextmanager
    def step(self) -> Iterator[None]:
        self._number, self._of_this_step, self._is_in_step = next(_numbers), [], True
        self._began, self._reaped_before = time.monotonic(), _reaped()
        token = signals.in_step.set(self)
        try:
            yield
        finally:
            signals.in_step.reset(token)
            self.doubt, self._is_in_step = self.doubt_so_far(), False
            if self in self._with_children:
                self._with_children.discard(self)
                Spawned._last_step_with_children = time.monotonic()

    def doubt_so_far(self) -> float:
        """Of the running step. Each child's end counts once."""
        codes = [(child, _exit_code(child)) for child in self._children]
        self._children = [child for child, code in codes if code is None]
        if any(code in _BY_A_SIGNAL for _, code in codes):
            return _SECONDS_AFTER_A_SIGNAL
        # A child of os.system, multiprocessing or uvloop shows only by having been reaped, and not how it ended.
        may_be_known = self._with_children or self._last_step_with_children > self._began
        is_unknown = not may_be_known and _reaped() != self._reaped_before
        return _SECONDS_AFTER_A_FAILURE if is_unknown or any(code for _, code in codes) else 0.0

    @property
    def has_started_any(self) -> bool:
        """In the last step."""
        return bool(self._of_this_step)

    def end_last_step(self) -> None:
        """Kill what an abandoned step has started, so that it cannot touch the next attempt. It blocks."""
        if self._mark:
            processes.end_marked(f"{self._mark}{self._number}")
        for child in self._of_this_step:
            with suppress(OSError):
                child.kill()

    def _add(self, child: "subprocess.Popen[Any]") -> None:
        self._children.append(child)
        self._of_this_step.append(child)
        if self._is_in_step:
            self._with_children.add(self)

    def _environment_for(self, given: Any) -> Any:
        if self._mark is None:
            return given
        return {**(os.environ if given is None else given), processes.MARK: f"{self._mark}{self._number}"}


def _reaped() -> int:
    """Changes whenever this process has waited for a child."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


def _exit_code(child: "subprocess.Popen[Any]") -> int | None:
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


@cache
def _wrap_popen() -> None:
    start = subprocess.Popen.__init__

    @wraps(start)
    def start_in_step(child: "subprocess.Popen[Any]", *args: Any, **options: Any) -> None:
        spawned: Spawned | None = signals.in_step.get()
        if spawned is None:
            return start(child, *args, **options)
        start(child, *args, **options | {"env": spawned._environment_for(options.get("env"))})
        spawned._add(child)
        return None

    subprocess.Popen.__init__ = start_in_step  # type: ignore[method-assign, assignment]


def check_no_signal_since(count: int) -> None:
    """`count` is from when the session began."""
    if signals.count() != count:
        raise Disturbed(FailureKind.SESSION_LOST, AFTER_A_SIGNAL)
