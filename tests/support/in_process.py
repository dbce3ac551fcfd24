"""Our apps on loopback ports, in the test's own event loop."""

from contextlib import asynccontextmanager

import anyio

from gym_adapters.asgi.serve import AppServer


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


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.005)
