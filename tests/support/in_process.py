"""Our apps on loopback ports, in the test's own event loop."""

from contextlib import asynccontextmanager

import anyio
import httpx

from gym_adapters.asgi.serve import AppServer
from support.cluster import AUTHORIZED


@asynccontextmanager
async def listening(app, port=0):
    """Yields its URL."""
    server = AppServer(app)

    async def listen(task_status):
        await server.listen("127.0.0.1", port, task_status.started)

    async with anyio.create_task_group() as tasks:
        bound = await tasks.start(listen)
        try:
            yield f"http://127.0.0.1:{bound}"
        finally:
            server.should_exit = True


@asynccontextmanager
async def client_of(app):
    """For an app that no other calls, and so needs no port."""
    transport = httpx.ASGITransport(app)
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=transport, base_url="http://app", headers=AUTHORIZED) as client,
    ):
        yield client


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.005)
