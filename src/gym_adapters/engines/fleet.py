"""Several servers of one model. A rollout stays on one, which has its prompt cached, while that is healthy."""

import math
from collections import OrderedDict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio
from attrs import define

from gym_adapters.connections import Reply
from gym_adapters.engines.refusals import find_model, refusal
from gym_adapters.http import Server, Unreachable, is_transient, json_of
from gym_core import EngineError, InputError, SetupError
from gym_core.strict_json import JsonObject

_REST_SECONDS = 5.0  # How long a server that has failed is given no new work.
_MOST_ROLLOUTS_REMEMBERED = 100_000


@define(eq=False)
class _Member:
    server: Server
    calls: int = 0
    rollouts: int = 0
    failed_at: float = -math.inf

    @property
    def is_healthy(self) -> bool:
        return anyio.current_time() - self.failed_at > _REST_SECONDS


class Fleet:
    def __init__(self, urls: str | Sequence[str], model: str | None, api_key: str | None) -> None:
        self._members = [_Member(Server(url, api_key=api_key)) for url in ([urls] if isinstance(urls, str) else urls)]
        if not self._members:
            raise InputError("An engine needs at least one URL.")
        self.first = self._members[0].server
        self.card: JsonObject = {"id": model}
        """The first server's entry for the model."""
        self._homes: OrderedDict[str, _Member] = OrderedDict()

    def __len__(self) -> int:
        return len(self._members)

    @property
    def model(self) -> str:
        return str(self.card["id"])

    async def open(self) -> None:
        self.card = await find_model(self.first, self.card["id"])
        for member in self._members[1:]:
            if (await find_model(member.server, self.model)).get("owned_by") != self.card.get("owned_by"):
                raise SetupError(f"{member.server.address} is another kind of engine than {self.first.address}.")

    async def aclose(self) -> None:
        for member in self._members:
            await member.server.aclose()

    @asynccontextmanager
    async def stream(
        self,
        rollout_id: str,
        path: str,
        body: JsonObject,
        headers: Mapping[str, str] | None = None,
        *,
        once: bool = False,
    ) -> AsyncIterator[tuple[Server, Reply]]:
        """POST to the rollout's server, or to another if that fails, and yield a successful reply unread.

        With `once`, a request that may have arrived is not sent again.
        """
        tried: set[_Member] = set()
        while True:
            member = self._home_of(rollout_id, tried)
            tried.add(member)
            # With another server to turn to, there is no point in waiting for this one.
            is_last = not any(other.is_healthy for other in self._members if other not in tried)
            server, has_yielded = member.server, False
            member.calls += 1
            try:
                resend = is_last and not once
                async with server.stream(
                    "POST", path, body, headers=headers, resend=resend, patient=is_last
                ) as response:
                    if response.is_success:
                        has_yielded = True
                        yield server, response
                        return
                    if is_transient(response.status_code):
                        member.failed_at = anyio.current_time()
                    if once or is_last or not is_transient(response.status_code):
                        raise refusal(server, await server.read(response))
            except Unreachable as error:
                member.failed_at = anyio.current_time()
                if once or is_last or has_yielded:
                    raise EngineError(str(error)) from None
            finally:
                member.calls -= 1

    async def call(
        self,
        rollout_id: str,
        path: str,
        body: JsonObject,
        headers: Mapping[str, str] | None = None,
        *,
        once: bool = False,
    ) -> tuple[Server, Reply]:
        async with self.stream(rollout_id, path, body, headers, once=once) as (server, response):
            return server, await server.read(response)

    async def ask(self, rollout_id: str, path: str, body: JsonObject) -> Any:
        """The reply as a JSON object."""
        server, response = await self.call(rollout_id, path, body)
        if not isinstance(reply := json_of(response), dict):
            raise EngineError(f"The reply is not a JSON object. {server.quote(response)}")
        return reply

    def server_of(self, rollout_id: str) -> Server:
        """Where the rollout's latest call went."""
        return self._homes.get(rollout_id, self._members[0]).server

    def _home_of(self, rollout_id: str, tried: set[_Member]) -> _Member:
        if len(self._members) == 1:
            return self._members[0]
        home = self._homes.pop(rollout_id, None)
        if home is None or home in tried or not home.is_healthy:
            left = [member for member in self._members if member not in tried]
            healthy = [member for member in left if member.is_healthy]
            home = (
                min(healthy, key=lambda m: (m.calls, m.rollouts)) if healthy else min(left, key=lambda m: m.failed_at)
            )
            home.rollouts += 1
        if rollout_id:
            self._homes[rollout_id] = home
        if len(self._homes) > _MOST_ROLLOUTS_REMEMBERED:
            self._homes.popitem(last=False)
        return home
