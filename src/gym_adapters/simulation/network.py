"""HTTP as calls to ASGI apps. A request that has left arrives even if its caller has gone, unless it is lost."""

import asyncio
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from starlette.types import ASGIApp, Message, Scope

from gym_adapters.connections import Broken, NotSent, Reply
from gym_adapters.simulation.observer import current_observer
from gym_adapters.simulation.world import Party, World, current_party, settle


class Network:
    def __init__(self, world: World) -> None:
        self.servers: dict[str, Party] = {}
        self.apps: dict[str, ASGIApp] = {}
        self._world = world

    async def send(self, method: str, url: str, headers: Mapping[str, str], body: bytes | None) -> Reply:
        world, address = self._world, urlsplit(url)
        server, path = self.servers[address.netloc.removesuffix(".invalid")], unquote(address.path)
        if not (current_party.get().is_alive and server.is_alive):
            await asyncio.sleep(0.001)
            raise NotSent("Connection refused")
        pairs = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        scope = {"type": "http", "method": method, "path": path, "headers": pairs, "query_string": b""}

        def deliver(reply: asyncio.Future[Reply]) -> None:
            if not server.is_alive or world.strikes("lost", path):
                return settle(reply, Broken("Connection reset"))
            handling = world.spawn(server, self._handle(self.apps[server.name], dict(scope), body or b"", reply))
            return handling.add_done_callback(lambda _: self._send_back(handling, server, path, reply))

        # No adapter sends a seed, a tool call or a `/run` twice.
        if ("/ng-control/" in path or "/v1/responses" in path) and world.strikes("repeated", path):
            world.call_later(world.rng.choice([0.0, 0.05, 1.0]), deliver, world.create_future())
        reply: asyncio.Future[Reply] = world.create_future()
        world.call_later(self._latency(path), deliver, reply)
        return await reply

    async def aclose(self) -> None:
        return

    def _latency(self, what: str) -> float:
        world = self._world
        return world.rng.uniform(0, world.rng.choice([1.0, 1.0, 12.0]) if world.strikes("delayed", what) else 0.005)

    def _send_back(self, handling: asyncio.Task[Reply], server: Party, path: str, reply: asyncio.Future[Reply]) -> None:
        error = None if handling.cancelled() else handling.exception()
        current_observer.get().require(not (error and server.is_alive), 1, f"{path} raised {error!r}")
        is_answered = server.is_alive and not handling.cancelled() and not error
        arrives = is_answered and not self._world.strikes("lost", f"reply to {path}")
        outcome = handling.result() if arrives else Broken("Connection reset")
        self._world.call_later(self._latency(f"reply to {path}"), settle, reply, outcome)

    async def _handle(self, app: ASGIApp, scope: Scope, body: bytes, reply: asyncio.Future[Reply]) -> Reply:
        unread, sent = [{"type": "http.request", "body": body}], list[Message]()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await asyncio.wait([reply])  # It is cancelled when the caller hangs up.
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            sent.append(message)

        with current_observer.get().serving(scope["path"], dict(scope["headers"]), body, sent):
            await app(scope, receive, send)
        content = [b"".join(message.get("body", b"") for message in sent)]

        async def next_chunk() -> bytes:
            return content.pop() if content else b""

        return Reply(sent[0]["status"], sent[0].get("headers", ()), next_chunk, self.aclose)
