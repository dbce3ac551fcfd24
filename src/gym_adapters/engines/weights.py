"""Keeping up with a server's weights.

A server's prefix cache can outlive a weight update, and new tokens then rest on what the old weights computed. So each
request names a part of that cache by a salt, which changes whenever the weights may have: after our own pause, after
the server's, and when the server names another version.
"""

import math
import re
import secrets
from collections import defaultdict, deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import anyio
from attrs import evolve

from gym_adapters.engines.chunks import Chunk
from gym_adapters.http import Server, Unreachable, is_transient, json_of
from gym_core import ModelRequest, chat
from gym_core.capture.call import Version
from gym_core.identity import digest

_ANSWER_SECONDS = 10.0
_HOLD_SECONDS = 0.2  # How long tokens wait for their version, which is also how often a server is asked for it.


class _VersionAnswer(NamedTuple):
    version: Version
    asked_at: float


class WeightTracker:
    """`route` is where the servers give their `weight_version`, if they may have one."""

    def __init__(self, route: str | None = None) -> None:
        self._route = route
        # Random, since after a restore a version's number stands for other weights than it did before.
        self.epoch = secrets.token_hex(8)
        self._versions: dict[Server, Version] = {}
        self._answers: defaultdict[Server, _VersionAnswer] = defaultdict(lambda: _VersionAnswer(None, -math.inf))
        self._asking: defaultdict[Server, anyio.Lock] = defaultdict(anyio.Lock)

    def may_have_changed(self, since: str | None = None) -> None:
        """One pause cuts many calls. Each gives the `epoch` in which it began, so that only the first counts."""
        if since in (None, self.epoch):
            self.epoch = secrets.token_hex(8)

    def salt(self, request: ModelRequest, version: Version = None) -> str:
        own = request.params.get(chat.EXTRA, {}).get("cache_salt")
        return digest(self.epoch, request.draft.version, version, own)[:32]

    async def version_for(self, request: ModelRequest, server: Server) -> Version:
        """Ask before a call, unless a trainer gives the versions and so tells of each update."""
        if request.draft.version is not None or not self._route:
            return None
        return (await self._answer(server, anyio.current_time())).version

    def note_labels(self, server: Server, chunk: Chunk) -> None:
        """A server that cannot be asked may still name versions in its replies."""
        if not self._route and chunk.spans:
            self._note(server, chunk.spans[-1].version)

    async def confirmed(
        self, chunks: AsyncGenerator[Chunk, None], server: Server, version: Version
    ) -> AsyncGenerator[Chunk, None]:
        """The chunks, each once it is known to come from `version`. If the weights change, the reply is cut.

        A server that gives no answer has not said that they changed. Its chunks go on, with no version from here.
        """
        held: deque[tuple[float, Chunk]] = deque()
        async with aclosing(chunks):
            async for chunk in chunks:
                now = anyio.current_time()
                held.append((now, chunk))
                answer = _VersionAnswer(version, now)
                labels = {span.version for span in chunk.spans} or {chunk.version}
                if labels != {version}:
                    answer = await self._answer(server, now if chunk.finish else now - _HOLD_SECONDS)
                if answer.version not in (version, None):
                    yield Chunk([], [], finish="abort")
                    return
                while held and held[0][0] <= answer.asked_at:
                    _, ready = held.popleft()
                    yield evolve(ready, version=answer.version) if ready.version is None else ready

    async def _answer(self, server: Server, not_before: float) -> _VersionAnswer:
        if self._answers[server].asked_at < not_before:
            async with self._asking[server]:
                if self._answers[server].asked_at < not_before:  # Calls that have waited share one answer.
                    asked_at = anyio.current_time()
                    self._answers[server] = _VersionAnswer(await self._ask(server), asked_at)
        return self._answers[server]

    async def _ask(self, server: Server) -> Version:
        if not self._route:
            return None
        with suppress(Unreachable), anyio.move_on_after(_ANSWER_SECONDS):
            response = await server.call("GET", self._route, resend=False, patient=False)
            match json_of(response):
                case {"weight_version": label} if response.is_success:
                    self._note(server, version_from(label))
                    return version_from(label)
            if not is_transient(response.status_code):
                self._route = None
        return None

    def _note(self, server: Server, version: Version) -> None:
        if self._versions.get(server, version) != version:
            self.may_have_changed()
        self._versions[server] = version


def version_from(label: Any, otherwise: Version = None) -> Version:
    """Servers keep versions as strings, and call an unset one "default"."""
    if label in (None, "default"):
        return otherwise
    return int(label) if re.fullmatch(r"0|[1-9][0-9]*", str(label)) else str(label)
