"""Calls to one engine, which wait out its outages.

An engine that says it is unavailable is simply waited for. One that breaks down on a call leaves open whether it is
down or cannot take that request, so it is asked for a few tokens of something else. If that works, the call fails.
"""

import logging
import math
import random
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import anyio
from attrs import define

from gym_adapters.engines.base import Engine
from gym_adapters.engines.fleet import fleet_of
from gym_adapters.engines.policy import PolicyEngine, policy_server_of
from gym_adapters.tasks import Signal, backend, background_tasks
from gym_adapters.waits import RENEW_SECONDS, Waits
from gym_core import Conversation, EngineError, ModelRequest, UnavailableError
from gym_core.backoff import Backoff
from gym_core.errors import GatewayError, ServerFaultError
from gym_core.strict_json import JsonObject
from gym_core.wire_ids import own_id

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_TRIES = 5
_PROBE_SECONDS = 30.0
_PROMPT_SECONDS = 5.0  # A server that is up answers somebody within this time.
_LONGEST_OWN_PAUSE = 30.0
# A server that has never answered is more likely set up wrongly than down, so its first failures are reported.
_FAILURES_BEFORE_ANY_ANSWER = 16
_jitter = random.Random()


@define
class _Tries:
    """Of one call."""

    sent_in: int = 0
    """The round of the latest."""
    was_up: bool = True
    """Whether the server was, before the latest."""
    faults: int = 0
    outages_begun: int = 0
    """How often the server was up until this call, and then was not."""


class Outages:
    def __init__(self, name: str, engine: Engine, waits: Waits) -> None:
        """`name` stands in messages, as in "the model"."""
        self.engine = engine
        self._name, self._waits = name, waits
        self._backoff = Backoff(waits.timeout)
        self._cause = ""
        self._calls = 0
        self._failures_to_report = _FAILURES_BEFORE_ANY_ANSWER
        self._answered = Signal()
        self._is_hanging = False
        """Calls then end by their timeouts, and the outage goes on between them."""
        self._hung_until = -math.inf
        self._probe_params: JsonObject = {"max_output_tokens": 16}

    async def call(
        self, ask: Callable[[], Awaitable[_T]], *, pins_model: bool = False, progress: Callable[[], int] = lambda: 0
    ) -> _T:
        """Call `ask` until it answers, or fails for a reason of its own.

        With `pins_model`, a server that comes back with other weights stops the run. `progress` counts what the call
        has got so far: a server that adds to it between two pauses was up.
        """
        backoff, tries = self._backoff, _Tries()
        self._calls += 1
        try:
            while True:
                if seconds := backoff.wait(backend().current_time()):
                    await self._wait_for_turn(seconds)
                tries.sent_in, tries.was_up = backoff.round, backoff.down_since is None
                got_before = progress()
                try:
                    if pins_model and (fleet := fleet_of(self.engine)) and fleet.may_have_another_model:
                        await fleet.check_same_model()
                    reply = await ask()
                except (UnavailableError, ServerFaultError) as error:
                    await self._after_a_failure(error, tries, progress() > got_before)
                else:
                    self._note_up(tries.sent_in)
                    return reply
        finally:
            self._calls -= 1
            if not self._calls and not self._is_hanging:
                self._backoff.nobody_waits()

    def probe_like(self, params: Mapping[str, Any]) -> None:
        """NeMo RL's workers fail any request that does not have the trainer's own temperature and top_p."""
        for name in ("temperature", "top_p"):
            if name in params:
                self._probe_params[name] = params[name]

    def note_has_answered(self) -> None:
        """In this process or before a resume."""
        self._failures_to_report = 0

    @property
    def _is_remote(self) -> bool:
        return isinstance(self.engine, PolicyEngine) or bool(fleet_of(self.engine) or policy_server_of(self.engine))

    async def explains_timeout(self, seconds: float = 0.0, rollout_id: str = "") -> bool:
        """After a call has timed out in `seconds`: whether the server answered nobody, so the call is not to blame."""
        began = anyio.current_time() - seconds
        is_its_replica_stuck = await self._hangs_for(rollout_id)
        sent_in = self._backoff.round
        if not is_its_replica_stuck and (not self._is_remote or self._must_report()):
            return False
        error = await self._probe()
        if error is None:
            return is_its_replica_stuck or self._hung_until >= began
        self._is_hanging = True
        await self._note_down(error, sent_in)
        return True

    async def _hangs_for(self, rollout_id: str) -> bool:
        """Whether the rollout's own replica does. Nobody else waits for this probe, since the others may be well."""

        async def is_silent() -> bool:
            with anyio.move_on_after(_PROBE_SECONDS) as waiting:
                await self._ping(own_id(rollout_id))
            return waiting.cancelled_caught

        fleet = fleet_of(self.engine)
        return fleet is not None and await fleet.marks_as_stuck(own_id(rollout_id), is_silent)

    async def explains_delay(self) -> bool:
        """Whether calls are waiting for a server that answers nobody, though none of them has timed out yet."""
        if not (self._calls and self._is_remote):
            return False
        with anyio.move_on_after(_PROMPT_SECONDS):
            async with background_tasks() as tasks:
                tasks.start_soon(self._ping)
                await self._answered.wait()
            return False
        await self.explains_timeout()  # It waits for longer, with every deadline held.
        return True

    async def _after_a_failure(
        self, error: UnavailableError | ServerFaultError, tries: _Tries, has_grown: bool
    ) -> None:
        """Pause before the next try, or raise if there is to be none."""
        cause: EngineError | None = error
        if not isinstance(error, UnavailableError):
            cause = await self._outage_behind(error, tries)
        elif has_grown:
            self._note_up(tries.sent_in)
            tries.outages_begun = 0
        if cause is None:
            await _pause(tries.faults)
            return
        is_first = self._backoff.down_since is None
        await self._note_down(cause, tries.sent_in)
        tries.faults = 0
        if is_first:  # A request that alone is refused, each time, must not keep pausing the others.
            await _pause(tries.outages_begun)
            tries.outages_begun += 1

    async def _outage_behind(self, error: ServerFaultError, tries: _Tries) -> EngineError | None:
        tries.faults += 1
        faults = tries.faults
        if faults == _TRIES and not isinstance(error, GatewayError) and self._must_report():
            raise _after(faults, error) from None
        may_be_down = self._is_remote and (faults >= _TRIES or not tries.was_up)
        cause = await self._probe() if may_be_down else None
        # It has failed between two answers to the probe, or the server keeps dying of it.
        if (cause is None and faults > _TRIES) or (tries.was_up and tries.outages_begun > _TRIES):
            raise _after(faults, error) from None
        return cause

    async def _wait_for_turn(self, seconds: float) -> None:
        with self._waits.waiting() as note:
            while seconds:
                note(self._cause)
                with anyio.move_on_after(min(seconds, RENEW_SECONDS)):
                    await self._answered.wait()
                seconds = self._backoff.wait(anyio.current_time())

    async def _probe(self) -> EngineError | None:
        """What is wrong with the server, if it does not answer the simplest call."""
        with self._waits.waiting() as note, anyio.move_on_after(_PROBE_SECONDS):
            note(f"{self._name}, which has failed a call and may be down")
            return await self._ping()
        return ServerFaultError(f"It gave no answer within {_PROBE_SECONDS:g} s.")

    async def _ping(self, rollout_id: str = "") -> EngineError | None:
        sent_in = self._backoff.round
        try:
            await self.engine.generate(ModelRequest(Conversation("Hi."), self._probe_params, rollout_id=rollout_id))
        except (UnavailableError, ServerFaultError) as error:
            return error
        except EngineError:
            pass  # To refuse a call is to be up.
        self._note_up(sent_in)
        return None

    def _must_report(self) -> bool:
        self._failures_to_report -= 1
        return self._failures_to_report >= 0

    def _note_up(self, sent_in: int) -> None:
        self._failures_to_report = 0
        if self._is_hanging:
            self._is_hanging, self._hung_until = False, anyio.current_time()
        self._backoff.succeeded(sent_in)
        if sent_in == self._backoff.round:
            self._answered.notify()

    async def _note_down(self, error: EngineError, sent_in: int) -> None:
        retry_after = error.retry_after if isinstance(error, UnavailableError) else 0.0
        self._cause = f"{self._name}: {str(error).rstrip('.')}"
        _log.debug("Waiting for %s.", self._cause)
        if self._backoff.failed(sent_in, anyio.current_time(), retry_after):
            if self._is_remote and not await self._probe():
                raise EngineError(f"This request alone was refused for {self._waits.timeout:g} s. {error}")
            raise self._waits.outlasted(self._cause)


def _after(tries: int, error: EngineError) -> EngineError:
    return EngineError(f"{str(error).rstrip('.')} (try {tries}).")


async def _pause(number: int) -> None:
    await anyio.sleep(min(0.1 * 2.0 ** min(number, 10), _LONGEST_OWN_PAUSE) * _jitter.uniform(0.5, 1.0))
