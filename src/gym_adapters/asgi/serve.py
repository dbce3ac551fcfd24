"""Running an app as a process of its own."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterator
from typing import Literal

import uvicorn
from starlette.applications import Starlette

from gym_adapters import fast
from gym_core import SetupError


class AppServer(uvicorn.Server):
    """Signals are the caller's to handle."""

    def __init__(self, app: Starlette) -> None:
        # Clients drop an idle connection first, so that they never write to one that we are closing.
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                http=_protocol(),
                proxy_headers=False,
                server_header=False,
                log_config=None,
                access_log=False,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=1,
            )
        )
        self._app = app

    def interrupt(self) -> None:
        """Stop. It is safe in a signal handler."""
        self.should_exit = True
        if (host := self._app.state.host) and host.gate.kind != "model":  # A signal cannot falsify tokens.
            host.interrupt()

    async def listen(self, host: str, port: int, on_ready: Callable[[int], None]) -> None:
        """The lifespan runs here and not in uvicorn, so that a wrong set-up is an error and not a logged traceback."""
        try:
            listener = socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
            )
        except OSError as error:
            raise SetupError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
            ) from None
        with listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with self._app.router.lifespan_context(self._app):
                on_ready(listener.getsockname()[1])
                await self.serve([listener])

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _protocol() -> type[asyncio.Protocol] | Literal["h11"]:
    if not fast.has("httptools"):
        return "h11"
    from gym_adapters.asgi.protocol import FastProtocol

    return FastProtocol
