"""The step for which a thread works. Graders often run their test cases on threads, which get no context variables."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, wraps
from typing import Any

from gym_adapters import signals

_LENT = "_gym_step"


def step_behind() -> Any:
    """The one that runs here, or that has started this thread or given it its work. It may have ended since."""
    return signals.in_step.get() or getattr(threading.current_thread(), _LENT, None)


@cache
def lend_steps_to_threads() -> None:
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @wraps(start)
    def start_for_step(thread: threading.Thread) -> None:
        if step := step_behind():
            setattr(thread, _LENT, step)
        start(thread)

    @wraps(submit)
    def submit_for_step(pool: ThreadPoolExecutor, work: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if step := step_behind():
            return submit(pool, _run_for, step, work, *args, **options)
        return submit(pool, work, *args, **options)

    threading.Thread.start = start_for_step  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_for_step  # type: ignore[method-assign, assignment]


def _run_for(step: Any, work: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    thread = threading.current_thread()
    setattr(thread, _LENT, step)
    try:
        return work(*args, **options)
    finally:
        setattr(thread, _LENT, None)
