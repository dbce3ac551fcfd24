"""The process itself: its limits and its signals."""

import resource
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

_T = TypeVar("_T")
_STOPS = (signal.SIGINT, signal.SIGTERM)


def allow_many_connections() -> None:
    """Each rollout in flight may hold a socket or two, and the usual soft limit is 1,024."""
    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536 if hard == resource.RLIM_INFINITY else hard), hard))


def run_stoppably(function: Callable[..., Awaitable[_T]], *args: Any) -> _T:
    """`anyio.run`, for work that must clean up before a signal ends the process."""
    import anyio

    from gym_adapters.tasks import background_tasks

    async def run() -> None:
        async def cancel_at_a_signal() -> None:
            stops.append(await anext(signals))
            tasks.cancel_scope.cancel()

        with anyio.open_signal_receiver(*_STOPS) as signals:
            async with background_tasks() as tasks:
                tasks.start_soon(cancel_at_a_signal)
                results.append(await function(*args))

    handlers = {number: signal.getsignal(number) for number in _STOPS}
    stops: list[int] = []
    results: list[_T] = []
    try:
        anyio.run(run)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for stop in stops:
            signal.raise_signal(stop)
    return results[0]
