"""One request and its reply, over httpx. direct.py has a quicker way.

Neither keeps cookies, follows redirects or queues callers, and neither holds on to a request that it has sent.
"""

import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache

import anyio
import httpx

CONNECT_SECONDS = 5.0  # The step's deadline covers the rest.
IDLE_SECONDS = 3  # uvicorn drops a connection after 5. Letting go sooner avoids racing with it.

_TIMEOUTS = {"connect": CONNECT_SECONDS, "read": None, "write": None, "pool": None}


class Broken(Exception):
    """The request may have arrived."""


class NotSent(Broken):
    """It has not."""


class Reply:
    """`content` is empty until `Server.read` has loaded it."""

    content = b""
    tries = 1

    def __init__(
        self,
        status_code: int,
        headers: Sequence[tuple[bytes, bytes]],
        next_chunk: Callable[[], Awaitable[bytes]],
        aclose: Callable[[], Awaitable[None]],
        gather: Callable[[float], Awaitable[bytes]] | None = None,
        whole: bytes | None = None,
    ) -> None:
        """`next_chunk` gives no bytes at the end. `gather` is like it, and may wait some seconds for more to come.

        `whole` is the body, if all of it came with the head.
        """
        self.gather, self.whole = gather, whole
        self.status_code, self.next_chunk, self.aclose = status_code, next_chunk, aclose
        self.is_success = 200 <= status_code < 300
        self.is_redirect = 300 <= status_code < 400
        self._headers = headers

    @cached_property
    def headers(self) -> dict[str, str]:
        """Decoded only when they are wanted, which a model's seldom are."""
        return {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in self._headers}

    @property
    def set_cookies(self) -> list[str]:
        return [value.decode("latin-1") for name, value in self._headers if name.lower() == b"set-cookie"]

    @property
    def retry_after(self) -> float:
        """The seconds that the server asks to be left alone for."""
        seconds = self.headers.get("retry-after", "")
        return float(seconds) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", seconds) else 0.0

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")


@cache
def ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


class HttpxConnections:
    """httpx's pool does work quadratic in its size, so each connection has a pool of its own."""

    def __init__(self, proxy: str | None, *, is_tls: bool) -> None:
        self._proxy, self._is_tls = proxy, is_tls
        self._idle: list[httpx.AsyncHTTPTransport] = []

    async def send(self, method: str, url: str, headers: Mapping[str, str], content: bytes | None) -> Reply:
        sent = [(name.encode(), value.encode()) for name, value in headers.items()]
        if content is not None:
            sent.append((b"content-length", b"%d" % len(content)))
        body = None if content is None else _once([content])
        del content
        request = httpx.Request(method, _parsed(url), headers=sent, content=body, extensions={"timeout": _TIMEOUTS})
        transport = self._idle.pop() if self._idle else self._new_transport()
        try:
            response = await transport.handle_async_request(request)
        except BaseException as error:
            self._idle.append(transport)
            if isinstance(error, httpx.HTTPError):
                is_unsent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                raise (NotSent if is_unsent else Broken)(cause_of(error)) from None
            raise
        chunks: AsyncIterator[bytes] = response.aiter_bytes()

        async def next_chunk() -> bytes:
            try:
                return await anext(chunks, b"")
            except httpx.HTTPError as error:
                raise Broken(cause_of(error)) from None

        async def aclose() -> None:
            if not response.is_closed:
                with anyio.CancelScope(shield=True):
                    await response.aclose()
            self._idle.append(transport)

        return Reply(response.status_code, response.headers.raw, next_chunk, aclose)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def _new_transport(self) -> httpx.AsyncHTTPTransport:
        # Loading the certificates takes longer than all else before a first call. An empty context trusts nobody.
        trusted = ssl_context() if self._is_tls or self._proxy else _no_trust()
        limits = httpx.Limits(max_connections=1, keepalive_expiry=IDLE_SECONDS)
        return httpx.AsyncHTTPTransport(verify=trusted, limits=limits, proxy=self._proxy)


@lru_cache(maxsize=64)
def _parsed(url: str) -> httpx.URL:
    return httpx.URL(url)


async def _once(pieces: list[bytes]) -> AsyncIterator[bytes]:
    """httpx keeps a request until its reply has ended, and this lets the body go."""
    yield pieces.pop()


@cache
def _no_trust() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def cause_of(error: Exception) -> str:
    return str(error) or type(error).__name__
