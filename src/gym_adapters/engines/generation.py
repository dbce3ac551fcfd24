"""The model calls that are running on one engine.

Each call's tokens collect in its draft, and that prefix is saved at short intervals. A pause cancels every call at the
engine and parks it. On release each is sent again, under the new weight version, and continues its prefix.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

from gym_adapters.engines.base import Engine
from gym_adapters.engines.outages import Outages
from gym_adapters.tasks import Signal, backend
from gym_adapters.threads import call
from gym_adapters.timeouts import Clock
from gym_adapters.waits import Waits
from gym_core import Call, InputError, ModelRequest, Response, StaleAttemptError, StorageError
from gym_core.identity import digest

_CUT_SECONDS = 0.4  # With the engine's own delay and the commit, a saved prefix is under a second behind.


class _Running:
    """One call, through all its tries at the engine."""

    __slots__ = ("_clock", "_engine", "_noted_length", "_request", "_save_cut", "is_due")

    def __init__(self, engine: Engine, request: ModelRequest, save_cut: Callable[[], None], clock: Clock) -> None:
        self._engine, self._request, self._save_cut, self._clock = engine, request, save_cut, clock
        self._noted_length = len(request.draft.generated)
        self.is_due = False

    def progress(self) -> int:
        return len(self._request.draft.generated)

    async def ask(self) -> Any:
        try:
            return await call(self._engine.generate, self._request)
        except BaseException:
            self.save_prefix()
            self._request.draft.interrupt()
            raise

    def save_prefix(self) -> None:
        if self._request.draft.scale is None:  # It has no tokens, and a text engine's never will.
            return
        with suppress(StaleAttemptError, StorageError):  # The call meets the same error when it ends.
            self._save_cut()
        self.note_growth()

    def note_growth(self) -> None:
        if self._noted_length != self.progress():
            self._noted_length = self.progress()
            self._clock.allow()


class Generations:
    def __init__(self, engine: Engine, waits: Waits, *, can_be_paused: bool) -> None:
        """Where no trainer can pause them, calls are spared the cost of a cancel scope."""
        self._can_be_paused = can_be_paused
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
        self._engine = engine
        self._running: dict[_Running, None] = {}

    async def generate(
        self, request: ModelRequest, save_cut: Callable[[], None], clock: Clock, *, patient: bool = True
    ) -> tuple[Response, Call | None]:
        """A generation that is still growing is not stuck, so its `clock` starts again at each cut that has more.

        An outage is waited out if `patient`, and otherwise left to the caller.
        """
        draft = request.draft
        draft.is_required |= self.needs_ids
        self.outages.probe_like(request.params)
        running = _Running(self._engine, request, save_cut, clock)
        self._running[running] = None
        ask = partial(self._through_outages, running) if patient else running.ask
        try:
            if self._can_be_paused or self.is_paused:
                reply = await self._through_pauses(ask, request, clock)
            else:
                draft.version = self.version
                reply = await ask()
        finally:
            del self._running[running]
        response = Response.of(reply, digest(request.seed))
        return response, draft.seal(response["id"], request.conversation, request.params, response["output"])

    async def pause(self) -> None:
        """Returns once no call is at the engine."""
        self.halt()
        await self.until_quiet()

    async def until_quiet(self) -> None:
        await self._call_ended.until(lambda: not self._calls)
        if wait_until_quiet := getattr(self._engine, "wait_until_quiet", None):
            await wait_until_quiet()

    def halt(self) -> None:
        if self._running and not self._can_be_paused:
            raise InputError("These model calls cannot be paused. Use `Rollouts`, or a model server with a policy.")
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

    async def _through_pauses(self, ask: Callable[[], Awaitable[Any]], request: ModelRequest, clock: Clock) -> Any:
        while True:
            with backend().create_cancel_scope() as scope:  # A pause cancels it, and the call is then made again.
                if self.is_paused and not await self._gets_a_turn(request.rollout_id, clock):
                    continue
                request.draft.version = self.version
                self._calls.add(scope)
                try:
                    return await ask()
                finally:
                    self._calls.discard(scope)
                    self._call_ended.notify()

    def _through_outages(self, running: _Running) -> Awaitable[Any]:
        pins_model = self.pins_model and self.version is None
        return self.outages.call(running.ask, pins_model=pins_model, progress=running.progress)

    async def _gets_a_turn(self, rollout_id: str, clock: Clock) -> bool:
        """Wait out a pause. False if it was paused again before this call woke."""
        clock.stop()
        await self._park(rollout_id)
        clock.allow()
        return self._is_one_round or not self.is_paused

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
        for running in self._running:
            running.save_prefix()

    async def cut_regularly(self) -> None:
        """A call is left out the first time. It has little to lose yet, and a short one then needs no cut at all."""
        while True:
            await anyio.sleep(_CUT_SECONDS)
            for running in self._running:
                if running.is_due:
                    running.save_prefix()
                else:
                    running.note_growth()
                running.is_due = True
