"""Several replicas of one model server.

A rollout stays on one replica, which has its prompt cached, while that is healthy. A new rollout goes to the least busy
one. A replica that fails gets no work for a few seconds, and the call goes to the next. One that hangs shows that
only by a timeout, which is costly, so it then gets one call at a time until it has answered.
"""

import logging
import math
import os
import re
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from operator import attrgetter
from typing import Any

import anyio
from attrs import define

from gym_adapters.connections import Reply
from gym_adapters.engines.refusals import cards_in, find_model, no_reply, refusal
from gym_adapters.http import Server, Unreachable, is_transient, json_of
from gym_core import InputError, SetupError
from gym_core.errors import ServerFaultError
from gym_core.keys import is_openai, key_for
from gym_core.quirks import NEW_LIMIT_NAME
from gym_core.rollout.binding import MODEL_ROOT
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)

_COOLDOWN_SECONDS = 5.0  # How long a server that has failed is given no new work.
_MOST_ROLLOUTS_REMEMBERED = 100_000


@define(eq=False)
class _Replica:
    server: Server
    calls: int = 0
    rollouts: int = 0
    failed_at: float = -math.inf
    root: str | None = None
    was_down: bool = False
    """It may have been started again, with another model."""
    is_stuck: bool = False

    @property
    def is_healthy(self) -> bool:
        return anyio.current_time() - self.failed_at > _COOLDOWN_SECONDS and not (self.is_stuck and self.calls)

    def note_failed(self, *, may_be_down: bool) -> None:
        self.failed_at = anyio.current_time()
        self.was_down |= may_be_down


@define
class _Answer:
    """A reply that is being read. If it breaks off, that counts against its replica."""

    _replica: _Replica
    _response: Reply

    async def __aenter__(self) -> tuple[Server, Reply]:
        self._replica.calls += 1
        return self._replica.server, self._response

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._replica.calls -= 1
        if error is None or isinstance(error, GeneratorExit):  # A reader leaves a stream so at a stop string.
            self._replica.is_stuck = False
        await self._response.aclose()
        if isinstance(error, Unreachable):
            self._replica.note_failed(may_be_down=True)
            raise no_reply(error) from None


class Fleet:
    def __init__(self, urls: str | Sequence[str], model: str | None, api_key: str | None) -> None:
        urls = [urls] if isinstance(urls, str) else urls
        self._replicas = [_Replica(Server(_base_of(url), api_key=key_for(url, api_key, os.environ))) for url in urls]
        if not self._replicas:
            raise InputError("An engine needs at least one URL.")
        self.first = self._replicas[0].server
        self.card: JsonObject = {"id": model}
        """The first server's entry for the model."""
        self.quirks: set[str] = {NEW_LIMIT_NAME} if is_openai(self.first.address) else set()
        """What is known of how the chat route wants its requests."""
        self._assigned: OrderedDict[str, _Replica] = OrderedDict()

    def __len__(self) -> int:
        return len(self._replicas)

    @property
    def model(self) -> str:
        return str(self.card["id"])

    async def open(self) -> None:
        self.card = await find_model(self.first, self.card["id"])
        self._replicas[0].root = await _root_of(self.first, self.card)
        for replica in self._replicas[1:]:
            card = await find_model(replica.server, self.model)
            if card.get("owned_by") != self.card.get("owned_by"):
                raise SetupError(f"{replica.server.address} is another kind of engine than {self.first.address}.")
            replica.root = await _root_of(replica.server, card)
            self._keep_the_smaller_window(card, replica.server)

    def _keep_the_smaller_window(self, card: JsonObject, server: Server) -> None:
        """Or a rollout's length, and so its reward, would depend on where it runs."""
        ours, theirs = self.card.get("max_model_len"), card.get("max_model_len")
        if isinstance(ours, int) and isinstance(theirs, int) and ours != theirs:
            self.card = self.card | {"max_model_len": min(ours, theirs)}
            _log.warning(
                "%s has a window of %d, and another of %d. Token calls keep to the smaller.",
                server.address,
                theirs,
                ours,
            )

    @property
    def identity(self) -> JsonObject:
        """The model's name, and what the server has loaded under it, if it tells."""
        root = self._replicas[0].root
        return {"model": self.model} | ({MODEL_ROOT: root} if root else {})

    @property
    def may_have_another_model(self) -> bool:
        return any(map(attrgetter("was_down"), self._replicas))

    async def check_same_model(self) -> None:
        """Stop the run if a server has come back with another model under the same name."""
        suspects = [replica for replica in self._replicas if replica.was_down and replica.root]
        if suspects and any(replica.is_healthy for replica in self._replicas):
            suspects = [replica for replica in suspects if replica.is_healthy]  # The others get no call yet.
        for replica in suspects:
            root = await self.current_root(replica.server)
            if root == replica.root:
                replica.was_down = False
            elif root is not None:
                raise SetupError(
                    f"{replica.server.address} came back with {root} in place of {replica.root}. Start it as before, "
                    "or run again with --allow-changes to go on with this one."
                )

    async def current_root(self, server: Server | None = None) -> str | None:
        server = server or self.first
        with suppress(Unreachable):
            return await _root_of(server, cards_in(await server.probe("/models")).get(self.model, {}))
        return None

    async def aclose(self) -> None:
        for replica in self._replicas:
            await replica.server.aclose()

    async def post(
        self,
        rollout_id: str,
        path: str,
        body: JsonObject,
        headers: Mapping[str, str] | None = None,
        *,
        once: bool = False,
    ) -> _Answer:
        """To the rollout's server, or to another if that fails. Read the successful reply in an `async with`.

        Each server is tried once, since `Outages` does the waiting. With `once`, no other is tried.
        """
        tried: set[_Replica] = set()
        while True:
            replica = self._replica_for(rollout_id, tried)
            tried.add(replica)
            server = replica.server
            replica.calls += 1
            try:
                response = await server.send("POST", path, body, headers=headers, resend=False, patient=False)
                if response.is_success:
                    return _Answer(replica, response)
                async with aclosing(response):
                    if is_transient(response.status_code):
                        replica.note_failed(may_be_down=response.status_code != 429)
                    if once or not (is_transient(response.status_code) and self._has_healthy_beside(tried)):
                        raise refusal(server, await server.read(response))
            except Unreachable as error:
                replica.note_failed(may_be_down=True)
                if once or not self._has_healthy_beside(tried):
                    raise no_reply(error) from None
            finally:
                replica.calls -= 1

    async def ask(self, rollout_id: str, path: str, body: JsonObject) -> Any:
        """The reply as a JSON object."""
        async with await self.post(rollout_id, path, body) as (server, response):
            await server.read(response)
        if not isinstance(reply := json_of(response), dict):
            raise ServerFaultError(f"The reply is not a JSON object. {server.quote(response)}")
        return reply

    async def marks_as_stuck(self, rollout_id: str, is_silent: Callable[[], Awaitable[bool]]) -> bool:
        """After a timeout: whether the rollout's replica hangs. `is_silent` makes a call under the same id."""
        if (replica := self._assigned.get(rollout_id)) is None:
            return False
        if not replica.is_stuck:
            if not await is_silent() or self._assigned.get(rollout_id) is not replica:
                return False
            if not replica.is_stuck:  # Another rollout's probe may have found that meanwhile.
                _log.warning("%s hangs, so it gets one call at a time until it answers.", replica.server.address)
        replica.is_stuck = True
        replica.note_failed(may_be_down=False)  # Asking it for its model would hold up the calls to the others.
        return True

    def server_of(self, rollout_id: str) -> Server:
        """Where the rollout's latest call went."""
        return self._assigned.get(rollout_id, self._replicas[0]).server

    def _has_healthy_beside(self, tried: set[_Replica]) -> bool:
        return any(replica.is_healthy for replica in self._replicas if replica not in tried)

    def _replica_for(self, rollout_id: str, tried: set[_Replica]) -> _Replica:
        if len(self._replicas) == 1:
            return self._replicas[0]
        chosen = self._assigned.pop(rollout_id, None)
        if chosen is None or chosen in tried or not chosen.is_healthy:
            left = [replica for replica in self._replicas if replica not in tried]
            if not rollout_id:  # Such as a probe, which must not take one stuck replica for an outage.
                left = [replica for replica in left if not replica.is_stuck] or left
            if healthy := [replica for replica in left if replica.is_healthy]:
                chosen = min(healthy, key=lambda replica: (replica.calls, replica.rollouts))
            else:
                chosen = min(left, key=lambda replica: (replica.is_stuck, replica.failed_at))
            chosen.rollouts += 1
        if rollout_id:
            self._assigned[rollout_id] = chosen
        if len(self._assigned) > _MOST_ROLLOUTS_REMEMBERED:
            self._assigned.popitem(last=False)
        return chosen


def _base_of(url: str) -> str:
    """Providers' consoles show the URL of the chat route itself."""
    return re.sub(r"/chat/completions/?(?=\?|$)", "", url.strip(), count=1)


async def _root_of(server: Server, card: JsonObject) -> str | None:
    """What is loaded under a served name: a path, or for llama.cpp the size of its weights."""
    match card:
        case {"owned_by": "sglang"}:
            with suppress(Unreachable, KeyError, TypeError):
                return str(json_of(await server.probe("/../model_info"))["model_path"])
        case {"root": str(root)}:
            return root
        case {"meta": {"n_params": parameters, "size": size}}:
            return f"{parameters} parameters in {size} bytes"
    return None


def fleet_of(engine: object) -> Fleet | None:
    """The servers behind an open engine, if it is one of ours."""
    fleet = getattr(engine, "fleet", None)
    return fleet if isinstance(fleet, Fleet) else None
