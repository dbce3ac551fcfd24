"""Makes a tool server that already exists a resources participant."""

import uuid
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from attrs import define, field
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gym_adapters import signals
from gym_adapters.asgi.common import Lifetime, PathLike, answer_control, hosting
from gym_adapters.asgi.resources import seed_headers
from gym_adapters.asgi.wire import doubted_kills, error_response, headers_of, set_cookie, with_cookie_kept
from gym_adapters.control.host import ParticipantHost
from gym_adapters.environments.spawned import Spawned, wait_for_signal
from gym_adapters.limits import check_positive
from gym_adapters.serving.sessions import SessionCookie
from gym_adapters.tasks import Signal
from gym_adapters.threads import call
from gym_core import Caller, DeclarationError, Entry, GymError, Request, SessionLostError, StepType
from gym_core.checkpoint import wire
from gym_core.checkpoint.declarations import CheckpointMode
from gym_core.checkpoint.files import SIDE
from gym_core.checkpoint.messages import CONTROL_PATH
from gym_core.rollout.excuses import Disturbed
from gym_core.rollout.kills import check_kills
from gym_core.strict_json import JsonObject


@define
class _Session:
    requests: int = 0
    is_verifying: bool = False
    spawned: Spawned = field(factory=lambda: Spawned(None))
    signals_at_start: int = field(factory=signals.begin_counting)


class _HookedHost(ParticipantHost):
    def __init__(self, instance: str, hooks: dict[str, Callable[..., Any] | None], **hosted: Any) -> None:
        super().__init__("resources", instance, **hosted)
        self.request_ended = Signal()
        self._hooks = hooks

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with self.hosting():
            with signals.watching():
                yield

    async def export(self, entry: Entry, checkpoint_id: str) -> JsonObject:
        return {"state": await self._call("export", entry.key), SIDE: entry.steps}

    async def install(self, entry: Entry, record: JsonObject) -> None:
        entry.value, entry.steps, entry.has_recovery_point = _Session(), record[SIDE] or 0, False
        await self._call("restore", entry.key, record["state"])

    async def free(self, entry: Entry) -> None:
        await self.request_ended.until(lambda: not (entry.value and entry.value.requests))
        await self._call("retire", entry.key)

    async def claim_in_turn(self, kind: Request, caller: Caller, ticket: SessionCookie | None) -> Entry:
        """A verify runs alone. A tool runs on after its caller has hung up, and would be scored half done."""
        with anyio.move_on_after(self._session_timeout):
            while True:
                entry = self.gate.claim(ticket.key if ticket else None, caller, ticket.steps if ticket else 0)
                must_wait = entry.value.requests if kind is Request.VERIFY else entry.value.is_verifying
                if kind is Request.CLOSE or not must_wait:
                    return entry
                await self.request_ended.wait()
                await self.admit(kind, caller)
        raise SessionLostError(f"Another request has held the session for {self._session_timeout:g} s. Seed a new one.")

    def free_later(self, entry: Entry) -> None:
        """For a request that has failed, and may be cancelled."""
        with suppress(RuntimeError):  # The server is stopping.
            self.tasks.start_soon(self.free_quietly, entry)

    async def _call(self, name: str, *args: Any) -> Any:
        hook = self._hooks[name]
        return hook and await call(hook, *args)


class CheckpointMiddleware:
    """Gives each session an id, as `request.state.session_id`, and calls the hooks with it. See docs/serving.md."""

    def __init__(
        self,
        app: ASGIApp,
        *,
        export: Callable[[str], Any] | None = None,
        restore: Callable[[str, Any], Any] | None = None,
        retire: Callable[[str], Any] | None = None,
        checkpoint_mode: str | None = None,
        checkpoint_verify: str = "wait",
        session_starts: Collection[str] = ("/seed_session",),
        instance: str = "resources",
        control_token: str | None = None,
        checkpoint_root: PathLike | None = None,
        lease_grace: float = 600.0,
        session_timeout: float = 21600.0,
    ) -> None:
        check_positive(session_timeout=session_timeout)
        mode = checkpoint_mode or ("exported" if export or restore else "restart_only")
        self._token, hosted = hosting(control_token, checkpoint_root, lease_grace)
        hooks: dict[str, Callable[..., Any] | None] = {"export": export, "restore": restore, "retire": retire}
        self._host = _HookedHost(
            instance, hooks, mode=mode, verify=checkpoint_verify, session_timeout=session_timeout, **hosted
        )
        if (callable(export), callable(restore)) != (self._host.gate.mode is CheckpointMode.EXPORTED,) * 2:
            raise DeclarationError('Give both export= and restore= for "exported", and neither for another mode.')
        if isinstance(session_starts, str) or not all(str(path).startswith("/") for path in session_starts):
            raise DeclarationError(f"session_starts is {session_starts!r}. Give a list of paths, each from '/'.")
        self._app, self._starts, self._cookie = app, tuple(session_starts), f"gym-resources-{instance}"
        self._lifetime = Lifetime(self._host.opened)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        key, path = wire.split_prefix(scope["path"])
        scope = {**scope, "path": path, "raw_path": None} if path != scope["path"] else dict(scope)
        request = HttpRequest(scope, receive)
        await self._lifetime.ensure_open()
        try:
            if self._token and (route := path.partition(CONTROL_PATH + "/")[2]):
                response = await answer_control(self._host, self._token, route, request)
                return await response(scope, receive, send)
            ticket, kind = SessionCookie.read(request.cookies.get(self._cookie)), self._kind_of(path)
            is_read = request.method in ("GET", "HEAD", "OPTIONS")
            if kind is not Request.SEED and (is_read or (kind is Request.TOOL and key is None and ticket is None)):
                entry = None
            else:
                entry = await self._admit(kind, Caller.of(key, headers_of(request)), ticket)
        except ClientDisconnect:
            return None
        except GymError as error:
            return await with_cookie_kept(request, self._cookie, error_response(error, "POST"))(scope, receive, send)
        if entry is None:
            scope["state"] = {**scope.get("state", {}), "session_id": ticket and ticket.key}
            return await self._app(scope, receive, send)
        return await self._serve(entry, kind, request, send)

    def _kind_of(self, path: str) -> Request:
        endings = {self._starts: Request.SEED, ("/verify",): Request.VERIFY, ("/close_session",): Request.CLOSE}
        return next((kind for ends, kind in endings.items() if path.endswith(ends)), Request.TOOL)

    async def _admit(self, kind: Request, caller: Caller, ticket: SessionCookie | None) -> Entry | None:
        await self._host.admit(kind, caller)
        gate = self._host.gate
        if kind is Request.SEED:
            entry = gate.start(uuid.uuid4().hex, caller)
            entry.value, entry.has_recovery_point = _Session(), False
            return entry
        if kind is Request.CLOSE and (ticket is None or ticket.key not in gate.entries):
            return None  # Closing twice is no fault.
        return await self._host.claim_in_turn(kind, caller, ticket)

    async def _serve(self, entry: Entry, kind: Request, request: HttpRequest, send: Send) -> None:
        gate, session = self._host.gate, entry.value
        is_replay = kind is Request.VERIFY and gate.verify is StepType.REPLAY
        has_ended = kind in (Request.SEED, Request.CLOSE)  # A seed's session stands only once that has gone well.
        is_refused = is_answered = has_returned = False

        def end_session() -> None:
            nonlocal has_ended
            has_ended = True
            gate.end(entry)

        async def send_with_cookie(message: Message) -> None:
            nonlocal has_ended, is_refused, is_answered
            is_answered = message["type"] != "http.response.start" and not message.get("more_body")
            if message["type"] == "http.response.start":
                try:
                    await _check_children(entry, request)
                except Disturbed as cause:
                    is_refused = True
                    end_session()
                    await error_response(cause.for_the_caller(), "POST")(scope, request.receive, send)
            if is_refused:
                return
            if message["type"] == "http.response.start":
                went_well, added = 200 <= message["status"] < 300, Response()
                stays_for_close = is_replay and headers_of(request).get(wire.CLOSE_FOLLOWS_HEADER) == "1"
                if kind is Request.SEED and went_well:
                    has_ended = False
                    added.headers.update(seed_headers(gate))
                if has_ended or (kind is Request.VERIFY and went_well and not stays_for_close):
                    end_session()
                entry.steps += kind is Request.TOOL
                set_cookie(added, self._cookie, SessionCookie(entry.key, "", entry.steps))
                ours = [header for header in added.raw_headers if header[0] != b"content-length"]
                message = {**message, "headers": [*message.get("headers", ()), *ours]}
            await send(message)

        scope = request.scope
        scope["state"] = {**scope.get("state", {}), "session_id": entry.key, "end_session": end_session}
        with self._host.step(entry, scope["path"], StepType.REPLAY if is_replay else StepType.WAIT):
            session.requests += 1
            if kind is Request.VERIFY:
                session.is_verifying = True
            try:
                with session.spawned.step():
                    await self._app(scope, request.receive, send_with_cookie)
                has_returned = True
            finally:
                session.requests -= 1
                if kind is Request.VERIFY:
                    session.is_verifying = False
                self._host.request_ended.notify()
                # A request that broke off may have left the state half changed. A replay verify changes none.
                if has_ended or not (is_replay or (has_returned and is_answered)):
                    gate.end(entry)
                    if has_returned:
                        await self._host.free_quietly(entry)
                    else:
                        self._host.free_later(entry)


async def _check_children(entry: Entry, request: HttpRequest) -> None:
    """Raises `Disturbed` if the answer may come from a child process that something else has killed."""
    spawned = entry.value.spawned
    await wait_for_signal(spawned.doubt_so_far(), entry.value.signals_at_start)
    check_kills(spawned.kills, doubted_kills(request))
    spawned.forget_doubts()
