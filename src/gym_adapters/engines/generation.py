"""The model calls that are running on one engine.

Each call's tokens collect in its draft, and that prefix is saved at short intervals. A pause cancels every call at the
engine and parks it. On release each is sent again, under the new weight version, and continues its prefix.
"""

import math
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import anyio

from gym_adapters.engines.base import Engine
from gym_adapters.engines.outages import Outages
from gym_adapters.tasks import Signal
from gym_adapters.threads import call
from gym_adapters.timeouts import Timeouts
from gym_adapters.waits import Waits
from gym_core import Call, ModelRequest, Response, StaleAttemptError, StorageError
from gym_core.identity import digest

_CUT = object()
_CUT_SECONDS = 0.4  # With the engine's own delay and the commit, a saved prefix is under a second behind.


class Generations:
    def __init__(self, engine: Engine, timeouts: Timeouts, step_timeout: float, waits: Waits) -> None:
        self.outages = Outages("the model", engine, waits)
        self.pins_model = False
        """Whether the model must stay the same while it has no version. A server outlives its weights."""
        self.version: int | None = None
        self.needs_ids = False
        self.is_paused = False
        self.parked: Counter[str] = Counter()
        """How many calls of each rollout wait for the pause to end."""
        self.on_parked: Callable[[], None] = lambda: None
        self._is_one_round = False
        self._release = Signal()
        self._calls: set[anyio.CancelScope] = set()
        self._call_ended = Signal()
        self._timeouts = timeouts
        self._step_timeout = step_timeout
        self._engine = engine
        self._savers: set[Callable[[], None]] = set()

    async def generate(
        self, request: ModelRequest, save_cut: Callable[[], None], deadline: anyio.CancelScope, *, patient: bool = True
    ) -> tuple[Response, Call | None]:
        """A generation that is still growing is not stuck, so its `deadline` moves with it.

        An outage is waited out if `patient`, and otherwise left to the caller.
        """
        request.draft.is_required |= self.needs_ids
        self.outages.probe_like(request.params)
        length = len(request.draft.generated)

        def save_prefix() -> None:
            nonlocal length
            if request.draft.scale is None:  # It has no tokens, and a text engine's never will.
                return
            with suppress(StaleAttemptError, StorageError):  # The call meets the same error when it ends.
                save_cut()
            if length != len(request.draft.generated):
                length = len(request.draft.generated)
                self._timeouts.renew(deadline, self._step_timeout)

        async def ask() -> Any:
            try:
                return await call(self._engine.generate, request)
            except BaseException:
                save_prefix()
                request.draft.interrupt()
                raise

        def ask_through_outages() -> Awaitable[Any]:
            pins_model = self.pins_model and self.version is None
            return self.outages.call(ask, pins_model=pins_model, progress=lambda: len(request.draft.generated))

        self._savers.add(save_prefix)
        try:
            reply: Any = _CUT
            while reply is _CUT:
                reply = await self._until_cut(request, deadline, ask_through_outages if patient else ask)
        finally:
            self._savers.discard(save_prefix)
        response = Response.of(reply, digest(request.seed))
        return response, request.draft.seal(response["id"], request.conversation, request.params, response.output)

    async def pause(self) -> None:
        """Returns once no call is at the engine."""
        self.halt()
        await self.until_quiet()

    async def until_quiet(self) -> None:
        await self._call_ended.until(lambda: not self._calls)
        if wait_until_quiet := getattr(self._engine, "wait_until_quiet", None):
            await wait_until_quiet()

    def halt(self) -> None:
        self.is_paused = True
        self._is_one_round = False
        for scope in self._calls:
            scope.cancel()

    def release(self, *, stay_paused: bool = False) -> None:
        # Between rounds a version tells of an update, and the engine's cache is worth keeping.
        may_have_changed = self.is_paused and (not stay_paused or self.version is None)
        if may_have_changed and (tell := getattr(self._engine, "weights_may_have_changed", None)):
            tell()
        self.is_paused = self._is_one_round = stay_paused
        self.parked = Counter()
        self._release.notify()

    async def _until_cut(
        self, request: ModelRequest, deadline: anyio.CancelScope, ask: Callable[[], Awaitable[Any]]
    ) -> Any:
        with anyio.CancelScope() as scope:
            if self.is_paused:
                self._timeouts.renew(deadline, math.inf)
                await self._park(request.rollout_id)
                self._timeouts.renew(deadline, self._step_timeout)
            if self.is_paused and not self._is_one_round:  # It was paused again before this call woke.
                return _CUT
            request.draft.version = self.version
            self._calls.add(scope)
            try:
                return await ask()
            finally:
                self._calls.discard(scope)
                self._call_ended.notify()
        return _CUT

    async def _park(self, rollout_id: str) -> None:
        parked = self.parked  # `release` replaces it before this call wakes.
        parked[rollout_id] += 1
        self.on_parked()
        try:
            await self._release.wait()
        finally:
            parked[rollout_id] -= 1
            if not parked[rollout_id]:
                del parked[rollout_id]

    def cut(self) -> None:
        """Save every running call's prefix now."""
        for save_prefix in self._savers:
            save_prefix()

    async def cut_regularly(self) -> None:
        while True:
            await anyio.sleep(_CUT_SECONDS)
            self.cut()
