"""Requests over asyncio's own transports, with replies parsed by httptools: what the `fast` extra sends with.

A general client wakes its caller for each piece of a reply, and a model server sends a piece for each token. Here the
pieces collect in a list with no Python between them, and a socket can be left to fill: see `_Exchange.gather`.

It speaks HTTP/1.1, one request at a time on each connection, and knows no proxies.
"""

import asyncio
import math
import os
import re
import socket
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from typing import Any, cast
from urllib.parse import quote, urlsplit

import anyio

from gym_adapters.connections import CONNECT_SECONDS, IDLE_SECONDS, Broken, NotSent, Reply, cause_of, ssl_context
from gym_adapters.stages import next_stage

_MOST_FRAMING_BYTES = 2**17  # Of headers, and of whatever else a server sends between two pieces of a body.
_MOST_UNREAD_BYTES = 2**18
_TRICKLE_BYTES = 2**15  # After a larger read, more is likely to be waiting.
_LEAST_REST, _MOST_REST, _REST_SHARE = 0.0125, 0.05, 0.2

_HOST_AND_TARGET = re.compile(r"^\w+://([^/?]+)/?(.*)", re.DOTALL)
_NOT_IN_A_TARGET = re.compile(r"[^!-~]")


class DirectConnections:
    def __init__(self, *, is_tls: bool) -> None:
        self._is_tls = is_tls
        self._idle: defaultdict[str, deque[_Connection]] = defaultdict(deque)
        """By host and port, the longest idle first."""

    async def send(self, method: str, url: str, headers: Mapping[str, str], content: bytes | None) -> Reply:
        await next_stage()
        host, target = _host_and_target(url)
        head = _head_of(method, host, target, headers, content)
        connection = self._take_idle(host) or await self._connect(host)
        exchange = connection.begin(head + content if content else head)
        del content  # The reply may take minutes.

        async def aclose() -> None:
            if connection.end(exchange):
                self._idle[host].append(connection)

        try:
            await exchange.wait_for_head()
        except BaseException:
            connection.abort()
            raise
        return Reply(exchange.status, exchange.headers, exchange.next_chunk, aclose, exchange.gather, exchange.whole())

    async def aclose(self) -> None:
        while self._idle:
            for connection in self._idle.popitem()[1]:
                connection.abort()

    def _take_idle(self, host: str) -> "_Connection | None":
        idle, loop = self._idle[host], asyncio.get_running_loop()
        while len(idle) > 1 and not idle[0].is_fresh(loop):
            idle.popleft().abort()
        while idle:
            if (connection := idle.pop()).is_fresh(loop):
                return connection
            connection.abort()
        return None

    async def _connect(self, host: str) -> "_Connection":
        url, loop = urlsplit(f"//{host}"), asyncio.get_running_loop()
        name, port = url.hostname or "", url.port or (443 if self._is_tls else 80)
        tls: dict[str, Any] = {"ssl": ssl_context(), "server_hostname": name} if self._is_tls else {}
        try:
            with anyio.fail_after(CONNECT_SECONDS):
                *first, last = await _addresses_of(name, port)
                for address in first:  # A dead one must leave some time to the next.
                    with suppress(OSError), anyio.move_on_after(CONNECT_SECONDS / 2):
                        return (await loop.create_connection(_Connection, address, port, **tls))[1]
                return (await loop.create_connection(_Connection, last, port, **tls))[1]
        except (OSError, UnicodeError) as error:
            raise NotSent(cause_of(error)) from None


async def _addresses_of(name: str, port: int) -> list[str]:
    """IPv4 comes first, since many machines have an IPv6 route that leads nowhere."""
    with suppress(ValueError):
        return [str(ip_address(name))]
    found = await asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM)
    return sorted(dict.fromkeys(str(each[4][0]) for each in found), key=lambda address: ":" in address)


@lru_cache(maxsize=1024)
def _host_and_target(url: str) -> tuple[str, str]:
    host, target = _HOST_AND_TARGET.findall(url)[0]
    return host, _NOT_IN_A_TARGET.sub(lambda found: quote(found[0]), target)


def _head_of(method: str, host: str, target: str, headers: Mapping[str, str], content: bytes | None) -> bytes:
    lines = [f"{method} /{target} HTTP/1.1", f"host: {host}", "accept-encoding: identity"]
    lines += map(": ".join, headers.items())
    if content is not None or method == "POST":
        lines.append(f"content-length: {len(content or b'')}")
    whole = "".join(lines)
    if "\r" in whole or "\n" in whole or "\0" in whole:
        raise Broken("A header holds a line break")
    return "\r\n".join([*lines, "", ""]).encode()


def _next_beat(now: float, seconds: float) -> float:
    """All replies wait for the same moments. One wake of the process then serves many, while its caches are warm."""
    return (math.floor(now / seconds + 0.1) + 1) * seconds  # A timer may go off a little before its beat.


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._exchange: _Exchange | None = None
        self._fresh_until = 0.0

    def is_fresh(self, loop: asyncio.AbstractEventLoop) -> bool:
        return self._loop is loop and not self._transport.is_closing() and loop.time() < self._fresh_until

    def begin(self, request: bytes) -> "_Exchange":
        self._exchange = _Exchange(self._transport, self._loop)
        if self._transport.is_closing():
            self._exchange.connection_lost(None)
        else:
            self._transport.write(request)
        return self._exchange

    def end(self, exchange: "_Exchange") -> bool:
        """Whether the connection can take another request. Closing it tells a model server to stop generating."""
        if self._exchange is not exchange:
            return False
        # A server may answer before it has read the whole request.
        if not exchange.keeps_alive or self._transport.is_closing() or self._transport.get_write_buffer_size():
            self.abort()
            return False
        exchange.close()
        self._exchange, self._fresh_until = None, self._loop.time() + IDLE_SECONDS
        return True

    def abort(self) -> None:
        if not self._loop.is_closed():
            self._transport.abort()
        if self._exchange:
            self._exchange.close()
            self._exchange = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._exchange:
            self._exchange.receive(data)
        else:
            self.abort()  # Nobody asked, so it would be taken for the next reply.

    def connection_lost(self, error: Exception | None) -> None:
        if self._exchange:
            self._exchange.connection_lost(error)


class _Exchange:
    """One reply as it arrives. The parser calls the methods that begin with `on_`."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        import httptools

        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.keeps_alive = False
        self._transport, self._loop = transport, loop
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser: Any = httptools.HttpResponseParser(self)
        self._is_over = False
        self._fault: str | None = None
        self._unread = self._framing = 0
        self._began = loop.time()
        self._is_gathering = self._is_paused = False
        self._waiter: asyncio.Future[None] | None = None
        self._rest: asyncio.TimerHandle | None = None

    async def wait_for_head(self) -> None:
        while not (self.status or self._is_over):
            await self._wait()
        if not self.status:
            raise Broken(self._fault)

    def whole(self) -> bytes | None:
        return b"".join(self._pieces) if self._is_over and not self._fault else None

    async def next_chunk(self) -> bytes:
        while not (self._pieces or self._is_over):
            await self._wait()
        if self._fault and not self._pieces:
            raise Broken(self._fault)
        chunk = b"".join(self._pieces)
        self._pieces.clear()
        self._unread = 0
        if not self._rest:
            self._resume()
        return chunk

    async def gather(self, seconds: float) -> bytes:
        """What arrives within `seconds`, or by the end of the reply if that is sooner.

        Meanwhile the socket rests after each read. A rest is also how late the end can be seen, so it is shorter while
        the reply is young.
        """
        if not self._is_over and self._unread < _MOST_UNREAD_BYTES:
            until = max(_next_beat(self._loop.time(), seconds), self._began + seconds)  # A short reply comes whole.
            timer = self._loop.call_at(until, self._wake)
            self._is_gathering = True
            try:
                await self._wait()
            finally:
                self._is_gathering = False
                timer.cancel()
        return await self.next_chunk()

    def receive(self, data: bytes) -> None:
        if self._is_over:
            self.keeps_alive = False
            return
        pieces_before = len(self._pieces)
        try:
            self._parser.feed_data(data)
        except Exception as error:  # httptools' errors have no common base.
            self.keeps_alive = False
            self._end(f"The reply is not valid HTTP ({cause_of(error)})")
        self._unread += len(data)
        self._framing = 0 if len(self._pieces) > pieces_before else self._framing + len(data)
        if self._framing > _MOST_FRAMING_BYTES:
            self._end("The reply's headers are too long")
        if self._is_over:
            return
        if self._unread >= _MOST_UNREAD_BYTES and self._pieces:
            self._pause()
            self._wake()
        elif self._is_gathering and len(data) < _TRICKLE_BYTES:
            self._rest_for_a_while()
        else:
            self._resume()
            if not self._is_gathering:
                self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        names = {name.lower() for name, _ in self.headers}
        ends_by_closing = self.status and not names & {b"content-length", b"transfer-encoding"}
        if error:
            self._end(cause_of(error))
        else:
            self._end(None if ends_by_closing else "The server closed the connection")

    def close(self) -> None:
        self._end("The reply was closed")
        self._parser = None  # It refers back to this, and a cycle would wait for the garbage collector.
        if self._rest:
            self._rest.cancel()
        self._resume()  # An idle connection must see that the server has closed it.

    def on_message_begin(self) -> None:
        if self._is_over:
            raise ValueError("a second reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers.append((name, value.strip()))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
        else:
            self.headers.clear()  # The real reply follows.

    def on_message_complete(self) -> None:
        if self.status:
            self.keeps_alive = self._parser.should_keep_alive()
            self._end(None)

    def _end(self, fault: str | None) -> None:
        if not self._is_over:
            self._is_over, self._fault = True, fault
            self._wake()

    def _wait(self) -> "asyncio.Future[None]":
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _rest_for_a_while(self) -> None:
        now = self._loop.time()
        seconds = _MOST_REST
        while seconds > max((now - self._began) * _REST_SHARE, _LEAST_REST):
            seconds /= 2  # Its beats still fall on those of the longer rests.
        self._pause()
        self._rest = self._loop.call_at(_next_beat(now, seconds), self._read_after_rest)

    def _read_after_rest(self) -> None:
        """Straight from the socket: to have the event loop watch it for one read costs more than the read does."""
        self._rest, transport, data = None, self._transport, b""
        if not (transport.is_closing() or transport.get_extra_info("ssl_object")):
            try:
                data = os.read(transport.get_extra_info("socket").fileno(), 2 * _TRICKLE_BYTES)
            except BlockingIOError:
                pass
            except OSError as error:  # The socket reports it only once.
                self.connection_lost(error)
        if data:
            self.receive(data)
        else:
            self._resume()  # The event loop sees the next bytes, or the end.

    def _pause(self) -> None:
        if not self._is_paused:
            self._is_paused = True
            self._transport.pause_reading()

    def _resume(self) -> None:
        self._rest = None
        if self._is_paused and not (self._transport.is_closing() or self._loop.is_closed()):
            self._is_paused = False
            self._transport.resume_reading()
