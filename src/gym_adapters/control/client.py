"""Carries a `Controller`'s calls over HTTP, on connections of their own."""

import logging
import os
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import anyio

from gym_adapters.connections import Reply
from gym_adapters.control import telemetry
from gym_adapters.control.host import ParticipantHost
from gym_adapters.http import Server, Unreachable, is_transient, json_of, server_root
from gym_adapters.peer import error_in
from gym_adapters.storage.checkpoints import confined
from gym_adapters.storage.places import InDirectory, Place
from gym_adapters.tasks import background_tasks
from gym_core import (
    CheckpointError,
    ConflictError,
    ControlCall,
    Controller,
    Exchange,
    GymError,
    InputError,
    InvalidStateError,
    SetupError,
    UnauthorizedError,
)
from gym_core.checkpoint.errors import NoAnswerError
from gym_core.checkpoint.messages import CONTROL_PATH, EXTENDED
from gym_core.checkpoint.replies import EXTENSION, Status

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

_PAST_DEADLINE_SECONDS = 5.0
_DISCOVERY_SECONDS = 60.0
_WAITS_OUT_AN_OUTAGE = ("retire", "forget")  # A checkpoint must rather fail at once, so that the others go on.


def token_from(given: str | None) -> str:
    token = (os.environ.get("GYM_CONTROL_TOKEN", "") if given is None else given).strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError("The control token holds a character that a header cannot carry. Use printable ASCII.")
    return token


async def takes_checkpoints(url: str) -> bool:
    """Asks without the token, which only participants may see."""
    with suppress(Unreachable):
        return _wants_the_token(await _status_without_token(url))
    return True  # Whoever calls it next will say that it is down.


async def _status_without_token(url: str) -> Reply:
    return await Server(url, use_proxy=False).probe(f"{CONTROL_PATH}/status")


def _wants_the_token(reply: Reply) -> bool:
    """A 401 alone shows nothing: a provider answers any path with one."""
    return reply.status_code == 401 and error_in(reply).get("code") == UnauthorizedError.code


async def _check_is_participant(model_url: str) -> None:
    """A model's base URL may as well be an engine's or a provider's, which must not see the token."""
    try:
        reply = await _status_without_token(model_url)
    except Unreachable as error:
        raise SetupError(f"{error} Check that it is up.") from None
    if is_transient(reply.status_code):
        raise SetupError(f"{model_url} answered {reply.status_code}. Check that it is up.")
    if not _wants_the_token(reply):
        raise SetupError(
            f"{model_url} has no control routes, so the control token was not sent to it. Name a model server that "
            "was started with $GYM_CONTROL_TOKEN and with checkpoint.policy on (--policy)."
        )


async def _participants_at(url: str) -> list[str]:
    """The server itself. A head server stands for those of its servers that take checkpoints."""
    listed = None
    with suppress(Unreachable):
        listed = json_of(await Server(url, use_proxy=False).probe("/server_instances"))
    if not isinstance(listed, list):
        return [url]
    named = {str(each["url"]): each.get("name") for each in listed if isinstance(each, dict) and each.get("url")}
    try:
        taking = [each for each in named if _wants_the_token(await _status_without_token(each))]
    except Unreachable as error:
        raise SetupError(f"{error} The head server {url} lists it. Check that it is up.") from None
    if not taking:
        cause = "none of its servers takes checkpoints" if named else "it lists no server yet"
        raise SetupError(f"{url} is a head server, but {cause}. Wait for them, and set checkpoint.enabled.")
    if others := [str(name) for each, name in named.items() if each not in taking]:
        _log.warning("These servers take no checkpoints, and are left out: %s.", ", ".join(others))
    return taking


class ControlClient:
    def __init__(
        self,
        urls: Iterable[str],
        token: str | None,
        hosts: Mapping[str, ParticipantHost] | None = None,
        needs_model: bool = False,
    ) -> None:
        """`hosts` are participants in this process, by name."""
        urls, token = list(urls), token_from(token)
        if urls and not token:
            raise SetupError("Participants need the control token. Set $GYM_CONTROL_TOKEN to the one that they have.")
        self._token, self._hosts = token, dict(hosts or {})
        self.controller = Controller([], needs_model=needs_model)
        self.servers: dict[str, Server] = {}
        self._name(map(server_root, urls))
        self._models = [server_root(url) for url in urls if url.strip().rstrip("/").endswith("/v1")]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for server in self.servers.values():
            await server.aclose()

    async def discover(self, optional: Collection[str] = ()) -> dict[str, Status]:
        for url in self._models:
            await _check_is_participant(url)
        self._name([each for url in self.servers for each in await _participants_at(url)])
        return await self.run("discover", self.controller.discover(optional=optional))

    async def run(self, operation: str, exchange: Exchange[ControlCall, _T]) -> _T:
        about: dict[str, Any] = {"participant_kind": "controller", "instance": "coordination"}
        with (
            telemetry.span(f"coordinate.{operation}", participants=len(self.controller.servers), **about),
            telemetry.timed(operation, "controller"),
        ):
            used: dict[str, None] = {}
            while exchange.calls:
                first = exchange.calls[0]
                used |= {first.body["checkpoint_id"]: None} if first.body else {}
                stage = first.route.removeprefix(EXTENDED)
                if stage == "prepare":
                    stage += f".{self.controller.statuses[first.server].kind}"
                with telemetry.span(f"coordinate.{stage}", id=(first.body or {}).get("checkpoint_id"), **about):
                    try:
                        replies = await self._send_all(exchange.calls)
                    except anyio.get_cancelled_exc_class():
                        await self._abort(operation, list(used))
                        raise
                exchange.answer(replies)
        return exchange.result

    def check_can_write(self, place: Place) -> None:
        """So that a wrong root shows at the start, and not at a preemption."""
        if isinstance(place, InDirectory):
            self._check_is_under_each_root(place.path)
        else:
            self.shared_root()
        for server, kind in self.controller.unnamed():
            _log.warning("The %s server that %s calls was not named, and so is not saved.", kind, server)

    def shared_root(self) -> Path | None:
        """Servers know no buckets. Their files pass through this folder. None if no server names a root."""
        roots = {server: root for server, root in self._roots().items() if root}
        if not roots:
            return None
        server, deepest = max(roots.items(), key=lambda each: len(each[1].parts))
        for other, root in roots.items():
            if not deepest.is_relative_to(root):
                raise SetupError(
                    f"{server} writes checkpoints under {deepest}, and {other} under {root}. For a checkpoint in a "
                    "bucket, start them with one --checkpoint-root, on a disk that this process shares."
                )
        return deepest

    def _check_is_under_each_root(self, directory: Path) -> None:
        for server, root in self._roots().items():
            try:
                confined(root, str(directory))
            except InvalidStateError as error:
                raise SetupError(f"{server} cannot write checkpoints. {error}") from None

    def _roots(self) -> dict[str, Path | None]:
        """Only our own servers say where they may write."""
        return {
            server: Path(status.checkpoint_root) if status.checkpoint_root else None
            for server, status in self.controller.statuses.items()
            if server in self.servers and EXTENSION in status.features
        }

    def _name(self, urls: Iterable[str]) -> None:
        servers = (Server(url, api_key=self._token, use_proxy=False) for url in urls)
        self.servers = {server.address: self.servers.get(server.address, server) for server in servers}
        self.controller.servers = [*self._hosts, *self.servers]

    async def _abort(self, operation: str, checkpoint_ids: list[str]) -> None:
        """Or the servers would stay closed until their leases end."""
        with anyio.move_on_after(_PAST_DEADLINE_SECONDS, shield=True):
            for each in checkpoint_ids[::-1] if operation in ("save", "restore", "conform") else ():
                resume = self.controller.resume(each, now=time.time(), timeout=_PAST_DEADLINE_SECONDS)
                with suppress(CheckpointError):
                    await self.run("resume", resume)

    async def resume_open_checkpoints(self) -> list[str]:
        """Those that a dead controller has left. Returns their ids."""
        left_open = sorted({each.checkpoint_id for each in self.controller.statuses.values() if each.checkpoint_id})
        for checkpoint_id in left_open:
            with suppress(ConflictError):  # A server with another one open gets its turn.
                await self.run(
                    "resume", self.controller.resume(checkpoint_id, now=time.time(), timeout=_DISCOVERY_SECONDS)
                )
        return left_open

    async def _send_all(self, calls: list[ControlCall]) -> list[Any]:
        replies: list[Any] = [None] * len(calls)

        async def send(index: int, call: ControlCall) -> None:
            try:
                replies[index] = await self._send(call)
            except GymError as error:
                replies[index] = error
            except Unreachable as error:
                replies[index] = NoAnswerError(f"{str(error).rstrip('.')}. Check that it is up.")

        async with background_tasks(wait=True) as tasks:
            for index, call in enumerate(calls):
                tasks.start_soon(send, index, call)
        return replies

    async def _send(self, call: ControlCall) -> Any:
        if call.server in self._hosts:
            return await self._hosts[call.server].handle(call.route, call.body)
        server, patient = self.servers[call.server], call.route.endswith(_WAITS_OUT_AN_OUTAGE)
        left = _DISCOVERY_SECONDS if call.deadline_ts is None else max(call.deadline_ts - time.time(), 0)
        headers = telemetry.trace_headers()
        with anyio.move_on_after(left + _PAST_DEADLINE_SECONDS):
            response = await server.call(
                call.method, call.path, call.body, headers=headers, resend=True, patient=patient
            )
            body = json_of(response)
            return call.reply_from(response.status_code, server.excerpt(response.text) if body is None else body)
        raise Unreachable(f"It gave no answer within {left + _PAST_DEADLINE_SECONDS:.0f} s")
