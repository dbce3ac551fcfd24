"""All outgoing HTTP: addresses, retries and limits.

A request that never left can always be sent again, so a `patient` caller waits for the server to come back. One that
may have arrived is sent again only if the caller says `resend`. Every reply is read under the size limit.
"""

import os
import random
import sys
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import anyio
import httpx
import orjson

from gym_adapters import fast
from gym_adapters.connections import CONNECT_SECONDS, Broken, HttpxConnections, NotSent, Reply
from gym_adapters.direct import DirectConnections
from gym_adapters.limits import max_bytes, too_large, too_many_values
from gym_adapters.waits import Waits
from gym_core import InputError, strict_json
from gym_core.capture.prompt import Prompt
from gym_core.keys import key_headers, run_token_headers

USER_AGENT = "gym-core"
OUTAGE_SECONDS = 30.0
"""How long a server that refuses connections is given to come back."""

_TRIES = 5
_MAX_PAUSE_SECONDS = 30.0
_jitter = random.Random()


class Unreachable(Exception):
    """The server gave no whole reply."""


class Refused(Unreachable):
    """It took no connection, so the request has not arrived."""


def is_transient(status: int) -> bool:
    return status in (408, 425, 429) or status >= 500


class Server:
    """One base URL. Every caller gets a connection at once, so nothing ever queues inside a pool."""

    def __init__(self, url: str, *, api_key: str | None = None, use_proxy: bool = True) -> None:
        self.url = _checked_url(url)
        self.address = str(self.url.copy_with(query=None)).rstrip("/")
        self._api_key = (api_key or "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise InputError("The API key holds a character that a header cannot carry. Copy it again.")
        self._key_headers = key_headers(str(self.url), self._api_key) if self._api_key else {}
        self._key_headers |= run_token_headers(str(self.url), os.environ)
        self._query = f"?{self.url.query.decode()}" if self.url.query else ""
        proxy = _proxy_for(self.url) if use_proxy else None
        is_tls = self.url.scheme == "https"
        self._plain = partial(HttpxConnections, proxy, is_tls=is_tls)
        self._connections = DirectConnections(is_tls=is_tls) if fast.has("httptools") and not proxy else self._plain()
        self.limit = max_bytes()
        self.is_coming_back: Callable[[], bool] = lambda: False
        """While this process is starting the server again, it is given as long as that takes."""
        self.waits: Waits | None = None
        """With these, an outage is waited out, and stops the run if it lasts too long."""
        self._down_since: float | None = None

    async def send(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        headers: Mapping[str, str] | None = None,
        resend: bool,
        patient: bool = True,
    ) -> Reply:
        """Send a request. Its reply is unread, and the caller must close it."""
        refusals = tries = 0
        while True:
            try:
                response = await self._connections.send(*self._request(method, path, body, headers))
            except NotSent as error:
                if not patient:
                    raise Refused(f"Cannot reach {self.address}: {self._cause(error)}") from None
                refusals += 1
                await self.outlast_outage(refusals, error)
                continue
            except Broken as error:
                tries += 1
                if not resend or tries == _TRIES:
                    after = f" after {tries} tries" if tries > 1 else ""
                    raise Unreachable(f"{self.address} dropped the connection{after}: {self._cause(error)}") from None
                await anyio.sleep(_backoff(tries))
                continue
            self.note_reached()
            tries += 1
            response.tries = tries
            if not (resend and is_transient(response.status_code)) or tries == _TRIES:
                return response
            await response.aclose()
            await anyio.sleep(max(_backoff(tries), min(response.retry_after, _MAX_PAUSE_SECONDS)))

    async def call(self, method: str, path: str, body: object = None, **options: Any) -> Reply:
        """Like `send`, and the reply is read and closed."""
        response = await self.send(method, path, body, **options)
        try:
            return await self.read(response)
        finally:
            await response.aclose()

    async def probe(self, path: str, method: str = "GET") -> Reply:
        """One quick request on a connection of its own, for start-up checks."""
        with anyio.move_on_after(CONNECT_SECONDS):
            try:
                async with (
                    aclosing(self._plain()) as connection,
                    aclosing(await connection.send(*self._request(method, path, None, None))) as response,
                ):
                    return await self.read(response)
            except Broken as error:
                raise Unreachable(f"Cannot reach {self.address}: {self._cause(error)}.") from None
        raise Unreachable(f"{self.address} did not answer within {CONNECT_SECONDS:g} s.")

    async def has_route(self, path: str, *, but_not: str) -> bool:
        """Without calling either: a route answers a method that it lacks with 405, and a missing one with 404."""
        with suppress(Unreachable):
            return [(await self.probe(each, "OPTIONS")).status_code for each in (path, but_not)] == [405, 404]
        return False

    async def read(self, response: Reply) -> Reply:
        """The response with its body loaded, up to the size limit."""
        response.content = await self._in_pieces(response) if response.whole is None else response.whole
        if len(response.content) > self.limit:
            raise Unreachable(f"{self.address} sent a reply {too_large(self.limit)}")
        if cause := too_many_values(response.content, self.limit):
            raise Unreachable(f"{self.address} sent a reply {cause}")
        return response

    async def next_chunk(self, response: Reply, gather_seconds: float = 0.0) -> bytes:
        try:
            if gather_seconds and response.gather:
                return await response.gather(gather_seconds)
            return await response.next_chunk()
        except Broken as error:
            raise Unreachable(f"{self.address} broke off its reply: {self._cause(error)}") from None

    def quote(self, response: Reply) -> str:
        """A reply as an error message may show it: short, on one line and without the key."""
        after = f" after {response.tries} tries" if response.tries > 1 else ""
        return f"{self.address} answered {response.status_code}{after}: {self.excerpt(response.text)}"

    def excerpt(self, text: str) -> str:
        for secret in (self._api_key, *self._key_headers.values()):
            text = text.replace(secret, "[key]") if len(secret) > 3 else text
        return " ".join(text[:2000].split())[:300]

    async def aclose(self) -> None:
        await self._connections.aclose()

    async def outlast_outage(self, tries: int, error: Exception) -> None:
        """Pause after a refused connection, or give up. Callers share the clock, so a dead server costs one wait."""
        now = anyio.current_time()
        if self._down_since is None or self.is_coming_back():
            self._down_since = now
        pause = min(_backoff(tries), 1.0)
        if self.waits:
            cause = f"{self.address}, which cannot be reached: {self._cause(error)}"
            if now - self._down_since > self.waits.timeout:
                self._down_since = None
                raise self.waits.outlasted(cause)
            with self.waits.waiting() as note:
                note(cause)
                return await anyio.sleep(pause)
        if now - self._down_since > OUTAGE_SECONDS:
            raise Unreachable(
                f"{self.address} has been unreachable for {now - self._down_since:.0f} s "
                f"({tries} {'try' if tries == 1 else 'tries'} by this call): {self._cause(error)}"
            )
        return await anyio.sleep(pause)

    def note_reached(self) -> None:
        self._down_since = None

    async def _in_pieces(self, response: Reply) -> bytes:
        """It stops once it is past the limit."""
        content = bytearray()
        while len(content) <= self.limit and (chunk := await self.next_chunk(response)):
            content += chunk
        return bytes(content)

    def _request(self, method: str, path: str, body: object, headers: Mapping[str, str] | None) -> tuple[Any, ...]:
        sent = {"user-agent": USER_AGENT, **(headers or {}), **self._key_headers}
        if body is not None:
            sent["content-type"] = "application/json"
        base = self.address
        if path.startswith("/../"):  # A route beside the API's base.
            path = path.removeprefix("/..")
            if self.url.path.strip("/"):
                base = base.rpartition("/")[0]
        return method, base + path + self._query, sent, None if body is None else _encoded(body)

    def _cause(self, error: Exception) -> str:
        return self.excerpt(str(error)).rstrip(".") or type(error).__name__


class Lines:
    """A streamed reply in whole lines. Only a newline ends one: U+2028 may stand inside a string."""

    def __init__(self, server: Server, response: Reply) -> None:
        self._server, self._response = server, response
        self._unended = bytearray()

    async def next(self, gather_seconds: float) -> bytes:
        """Those that arrive within about that time. No bytes at the end."""
        server = self._server
        while chunk := await server.next_chunk(self._response, gather_seconds):
            if len(self._unended) + len(chunk) > server.limit:
                raise Unreachable(f"{server.address} sent an event {too_large(server.limit)}")
            if end := chunk.rfind(b"\n") + 1:
                lines = b"".join((self._unended, chunk[:end])) if self._unended else chunk[:end]
                self._unended = bytearray(chunk[end:])
                return lines
            self._unended += chunk
        return b""


def events_in(lines: bytes) -> list[bytes]:
    """The data of server-sent events."""
    events = (line[5:].strip() for line in lines.split(b"\n") if line.startswith(b"data:"))
    return [event for event in events if event != b"[DONE]"]


def server_root(url: str) -> str:
    """A model server's own URL, from its OpenAI-style base."""
    return url.strip().rstrip("/").removesuffix("/v1")


def json_of(response: Reply) -> Any:
    """The body as JSON, or None if it is not."""
    try:
        return strict_json.loads(response.content)
    except ValueError:
        return None


def _encoded(body: object) -> bytes:
    try:
        return orjson.dumps(body, default=_plain)
    except TypeError:
        return strict_json.dumps_slowly(body, sort_keys=False)


def _plain(value: object) -> object:
    """Through NumPy, which a tokenizer brings, ids are written six times as fast as through a list."""
    if not (isinstance(value, Prompt) and (numpy := sys.modules.get("numpy"))):
        return strict_json.plain(value)
    ids = numpy.frombuffer(value.to_array(), numpy.uint32)
    return orjson.Fragment(orjson.dumps(ids, option=orjson.OPT_SERIALIZE_NUMPY))


def _checked_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.userinfo:
        raise InputError(f"The URL for {url.host} holds a password. Give the key on its own, so that it stays secret.")
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise InputError(
            f"{text.partition('?')[0]!r} is not a URL like http://127.0.0.1:8000. Give the scheme and host."
        )
    return url.copy_with(fragment=None)


def _proxy_for(url: httpx.URL) -> str | None:
    if url.host in ("localhost", "::1") or url.host.startswith("127.") or urllib.request.proxy_bypass(url.host):
        return None
    return urllib.request.getproxies().get(url.scheme)


def _backoff(tries: int) -> float:
    return 0.1 * 2.0 ** min(tries, 8) * _jitter.uniform(0.5, 1.0)
