"""Plays a recording against an environment, with no model and no journal."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio

from gym_adapters.engines.base import Engine
from gym_adapters.environments.driver import SessionDriver, StepClock, patient_judges
from gym_adapters.environments.session import Environment
from gym_adapters.timeouts import Timeouts
from gym_adapters.waits import Waits
from gym_core import Caller, EpisodeId, parts
from gym_core.identity import digest
from gym_core.rollout.actions import StepContext
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.recording import Recording
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.wire_ids import key_of


class Player:
    """One session. `recording` takes on each answer that it gives."""

    def __init__(
        self, environment: Environment, recording: Recording, seeds: Seeds, judges: Mapping[str, Engine], timeout: float
    ) -> None:
        task = Task.from_row(recording.row)
        environment.check(task)
        self.recording = recording
        self.session = environment.session(task, seeds, Caller(EpisodeId(key_of(seeds.rollout_id, seeds.run_id))))
        self.state: bytes | None = None
        """After the last step, if that asked for it."""
        self.parts: dict[str, bytes] = {}
        self._seeds = seeds
        self._timeout = timeout
        self._timeout_kind = environment.timeout_kind
        self._timeouts = Timeouts()
        self._driver = SessionDriver(self.session, patient_judges(judges, Waits(self._timeouts)))
        self._is_over = False

    @asynccontextmanager
    async def closing(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            with anyio.move_on_after(self._timeout, shield=True) as deadline:
                await self.session.close()
        if deadline.cancelled_caught:
            raise StepFailed(self._timeout_kind, f"close took over {self._timeout:g} s.")

    async def play(self, *, only_verify: bool = False) -> Recording:
        """With `only_verify`, the recorded answers stand."""
        recorded = self.recording
        async with self.closing():
            for number in range(1 if only_verify else len(recorded.actions)):
                await self.take(number)
            self.recording = recorded if only_verify else self.recording
            await self.take(len(recorded.actions))
        return self.recording

    def idempotency_key(self, number: int) -> str:
        return digest(self._seeds.session_name, number)

    async def take(self, number: int, *, saves_state: bool = False) -> Any:
        """Returns the answer. A game that has ended early gives none to the moves that are left."""
        recording, answer = self.recording, None
        is_verify = number == len(recording.actions)
        if is_verify or not self._is_over:
            so_far = sum(each.answer is not None for each in recording.actions[:number])
            context = StepContext(self._seeds, so_far, self.idempotency_key(number), saves_state)
            with self._timeouts.pausable(self._timeout) as deadline:
                clock = StepClock(deadline, self._timeouts, self._timeout)
                result = await self._driver.step(recording.action(number), context, clock)
            if deadline.cancelled_caught:
                raise StepFailed(self._timeout_kind, f"{recording.label(number)} took over {self._timeout:g} s.")
            self.state = result.state
            parts.update(self.parts, result.parts)
            answer, self._is_over = (result.reply, True) if is_verify else recording.actions[number].read(result.reply)
        self.recording = recording.with_answer(number, answer)
        return answer
