"""Stopping the work of a caller that has hung up."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from gym_adapters.tasks import backend

_T = TypeVar("_T")

WATCH_CONNECTION = "gym_core.watch_connection"
"""In a scope's state, where our own protocol serves: a function that gives a future for the connection's end.

Any other server tells of that only through `receive`, which takes a task for each request.
"""


async def while_connected(request: Request, work: Awaitable[_T]) -> _T:
    """Cancel `work` if the caller hangs up. The body must have been read."""
    watch = request.scope.get("state", {}).get(WATCH_CONNECTION)
    hung_up: asyncio.Future[None] = watch() if watch else asyncio.ensure_future(_until_disconnect(request.receive))
    with backend().create_cancel_scope() as scope:

        def cancel(_: object) -> None:
            scope.cancel()

        hung_up.add_done_callback(cancel)
        try:
            return await work
        finally:
            hung_up.remove_done_callback(cancel)
            if not watch:
                hung_up.cancel()
    hung_up.result()
    raise ClientDisconnect


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
