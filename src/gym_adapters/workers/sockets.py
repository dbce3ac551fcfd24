"""A link's socket as a stream of bytes."""

import asyncio
import socket
from collections import deque
from typing import Self, cast

import anyio
from anyio.abc import ByteStream

from gym_adapters.tasks import Latch


class SocketStream(ByteStream, asyncio.Protocol):
    """All that a run saves comes through here, so each read is passed on as it is.

    asyncio's own streams would copy it twice, and anyio's tell the event loop of their socket anew for each read.
    """

    def __init__(self) -> None:
        self._unread: deque[bytes] = deque()
        self._is_lost = False
        self._news, self._has_room = Latch(), Latch()
        self._has_room.set()

    @classmethod
    async def of(cls, end: socket.socket) -> Self:
        _, stream = await asyncio.get_running_loop().create_unix_connection(cls, sock=end)
        return stream

    async def receive(self, max_bytes: int = 65536) -> bytes:
        """One whole read, whatever its size."""
        while not self._unread:
            if self._is_lost:
                raise anyio.EndOfStream
            self._news = Latch()
            await self._news.wait()
        return self._unread.popleft()

    async def send(self, item: bytes) -> None:
        if self._transport.is_closing():
            raise anyio.BrokenResourceError
        self._transport.write(item)
        await self._has_room.wait()  # Behind a full socket, a link's further calls join in one batch.

    async def send_eof(self) -> None:
        self._transport.write_eof()

    async def aclose(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._unread.append(data)
        self._news.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._is_lost = True
        self._news.set()
        self._has_room.set()

    def pause_writing(self) -> None:
        self._has_room = Latch()

    def resume_writing(self) -> None:
        self._has_room.set()

    def eof_received(self) -> None:
        self._transport.abort()  # asyncio would first wait to send the rest, which nobody may read.
