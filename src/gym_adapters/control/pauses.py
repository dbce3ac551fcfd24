"""Tells a run's servers of the trainer's pause and weight version."""

import anyio

from gym_adapters.control.client import ControlClient
from gym_adapters.http import Server, Unreachable
from gym_core import CheckpointError, InputError
from gym_core.checkpoint.pauses import NEEDS_OUR_MODEL_SERVER, PAUSE_PATH, Pause, can_pause, servers_to_tell

_ANSWER_SECONDS = 60.0


class ServerPauses:
    """It does nothing where the rollouts call the model from this process."""

    def __init__(self, client: ControlClient, *, is_served: bool, drives_servers: bool) -> None:
        self._client = client
        self._is_served = is_served
        self._drives_servers = drives_servers
        self._lock = anyio.Lock()

    async def begin(self, version: int | None, *, paused: bool) -> None:
        """At a start or a restore. The run before this one may have died in a pause."""
        if version is not None or paused:
            await self.tell(version, paused=paused)
        elif self._is_served and self._drives_servers:
            await self._tell_all(Pause(), may_lack_the_route=True)

    def check(self) -> None:
        if self._is_served and not can_pause(self._client.controller.statuses):
            raise InputError(NEEDS_OUR_MODEL_SERVER)

    async def tell(self, version: int | None, *, paused: bool) -> None:
        """After a pause, no call is at an engine."""
        self.check()
        if self._is_served:
            await self._tell_all(Pause(paused=paused, version=version))

    async def resume(self, version: int | None) -> None:
        """Where nothing can be paused, there is nothing to resume."""
        if self._is_served and can_pause(self._client.controller.statuses):
            await self._tell_all(Pause(version=version))

    async def _tell_all(self, pause: Pause, *, may_lack_the_route: bool = False) -> None:
        async with self._lock:
            for url in servers_to_tell(self._client.controller.statuses):
                await _tell(self._client.servers[url], pause, may_lack_the_route)


async def _tell(server: Server, pause: Pause, may_lack_the_route: bool) -> None:
    told = f"{server.address} could not be told to {'pause' if pause.paused else 'go on'}."
    try:
        with anyio.fail_after(_ANSWER_SECONDS):
            reply = await server.call("POST", PAUSE_PATH, pause.model_dump(), resend=True)
    except (Unreachable, TimeoutError) as error:
        cause = str(error).rstrip(".") or f"It gave no answer within {_ANSWER_SECONDS:g} s"
        raise CheckpointError(f"{told} {cause}. Check that it is up, and call again.") from None
    if not (reply.is_success or (may_lack_the_route and reply.status_code == 404)):
        raise CheckpointError(f"{told} {server.quote(reply)}")
