"""uvicorn's protocol on httptools, made cheaper for a turn's requests in two ways.

A reply's head and body go in one write, since each write is a system call and wakes the client once more. And a
request hears of a hang-up from its connection, so that it needs no task to wait for that.
"""

import asyncio
from functools import partial
from typing import Any, cast

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gym_adapters.asgi.hang_ups import WATCH_CONNECTION


class FastProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(cast(asyncio.Transport, _Joining(cast(asyncio.Transport, transport))))
        self._lost: asyncio.Future[None] = self.loop.create_future()
        self.app_state = self.app_state | {WATCH_CONNECTION: partial(_watched, self.flow, self._lost)}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._lost.set_result(None)


def _watched(flow: FlowControl, lost: "asyncio.Future[None]") -> "asyncio.Future[None]":
    """No method, since the protocol would then refer to itself and wait for the garbage collector."""
    flow.resume_reading()  # A large body has paused it, and only a socket that is read shows its end.
    return lost


class _Joining:
    """A transport that holds a reply's head until the next write, or else for one turn of the event loop."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._loop = transport, asyncio.get_running_loop()
        self._head = b""
        self.is_closing = transport.is_closing  # It is asked for each request, and `__getattr__` is slow.

    def write(self, data: bytes) -> None:
        if self._head or not data.startswith(b"HTTP/"):
            head, self._head = self._head, b""
            self._transport.write(head + data)
        else:
            self._head = data
            self._loop.call_soon(self._send_any_head)

    def close(self) -> None:
        self._send_any_head()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def _send_any_head(self) -> None:
        if self._head and not self.is_closing():
            self.write(b"")
