"""Hearing from our own servers that they are waiting out an outage, so that a slow reply is not taken for a hang."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from gym_adapters.environments.watch import WatchedServer
from gym_adapters.http import Server, Unreachable, json_of
from gym_adapters.peer import NOTICES
from gym_adapters.waits import Waits
from gym_core import SetupError

_ASK_SECONDS = 1.0


def share_outages(
    tasks: TaskGroup,
    environments: Iterable[object],
    waits: Waits,
    stop: Callable[[SetupError], None] = lambda error: None,
) -> None:
    """`stop` gets an outage that lasts too long, and what a model server cannot pass on through another's agent."""
    for environment in environments:
        if isinstance(environment, WatchedServer):
            environment.wait_out_outages(waits)
            for server in environment.ours:
                tasks.start_soon(_follow, server, waits, stop)


async def _follow(server: Server, waits: Waits, stop: Callable[[SetupError], None]) -> None:
    last_was_well = anyio.current_time()
    while True:
        await anyio.sleep(_ASK_SECONDS)
        said = None
        with suppress(Unreachable):
            said = json_of(await server.probe(NOTICES))
        notices = said if isinstance(said, dict) else {}
        waits.note(server, cause := notices.get("waiting_for"))
        if cause is None:
            last_was_well = anyio.current_time()
        elif anyio.current_time() - last_was_well > waits.timeout:
            stop(waits.outlasted(cause))
        if error := notices.get("stopped_by"):
            stop(SetupError(f"{server.address}: {error}"))
