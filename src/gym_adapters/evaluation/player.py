"""Plays a recording against an environment, with no model and no journal."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio

from gym_adapters.engines.base import Engine
from gym_adapters.environments.gymnasium import GymnasiumSession
from gym_adapters.environments.judging import Judging, patient_judges
from gym_adapters.environments.session import Environment, SessionStep
from gym_adapters.timeouts import Timeouts
from gym_adapters.waits import Waits
from gym_core import Caller, EpisodeId, items, tool_results
from gym_core.answers import last_answer
from gym_core.identity import derive_seed, digest
from gym_core.rollout.job import Job
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.recording import Action, Recording
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.wire_ids import key_of


class Player:
    """One session. `recording` takes on each answer that it gives."""

    def __init__(
        self, environment: Environment, recording: Recording, seeds: Seeds, judges: Mapping[str, Engine], timeout: float
    ) -> None:
        environment.check(task := Task.from_row(recording.row))
        caller = Caller(EpisodeId(key_of(seeds.rollout_id, seeds.run_id)))
        job = Job(rollout_id=seeds.rollout_id, row=task.row, records={}, run_id=seeds.run_id, caller=caller)
        self.recording, self.session = recording, environment.session(job, task, seeds)
        self._seeds, self._timeout, self._timeouts = seeds, timeout, Timeouts()
        self._judges = patient_judges(judges, Waits(self._timeouts))
        self._timeout_kind, self._is_over = environment.timeout_kind, False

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

    async def take(self, number: int) -> Any:
        actions, seeds = self.recording.actions, self._seeds
        judging = Judging(self._judges, seeds.rollout_id, lambda: derive_seed(seeds.run_seed, seeds.rollout_id, number))
        so_far = sum(each.answer is not None for each in actions[:number])
        step = SessionStep(partial(seeds.for_session, so_far), partial(self.idempotency_key, number), judging.ask)
        with self._timeouts.pausable(self._timeout) as deadline, judging.watched():
            if number < len(actions):
                answer: Any = None if self._is_over else await self._act(step, actions[number])
            else:
                answer = await self.session.verify(step, self.recording.response())
        if deadline.cancelled_caught:
            raise StepFailed(self._timeout_kind, f"{self.recording.label(number)} took over {self._timeout:g} s.")
        if self.session.doubt:
            await anyio.sleep(self.session.doubt)  # The signal that killed its child would stop this command too.
        self.recording = self.recording.with_answer(number, answer)
        return answer

    async def _act(self, step: SessionStep, action: Action) -> list[items.Item]:
        if call := action.call:
            arguments: Any = items.parsed_arguments(call["arguments"])
            output = await self.session.call_tool(step, call["name"], arguments)
            return [items.function_call_output(call["call_id"], tool_results.output_of(output))]
        if action.kind == "turn":
            assert isinstance(self.session, GymnasiumSession)
            answer, self._is_over = await self.session.react(step, self.recording.ending | {"output": action.said})
            return answer
        if action.kind == "move":
            text, self._is_over = await self.session.respond(step, last_answer(action.said))
        else:
            text = await self.session.seed(step) or ""
        return [items.user_message(text)] if text else []
