"""Plays a recording against an environment. It is a program of the usual runner, with no model and no store."""

import uuid
from collections.abc import Iterable, Sequence
from typing import Literal

import anyio

from gym_adapters.environments.session import Environment
from gym_adapters.runtime.runner import Runner
from gym_adapters.runtime.services import Services
from gym_adapters.runtime.steps import Steps
from gym_adapters.storage.store import PendingWrite
from gym_adapters.timeouts import Clock
from gym_core import Caller, EpisodeId, Failure, StepType
from gym_core.parts import Parts
from gym_core.records import Batch, Change, Place
from gym_core.rollout.actions import Verify
from gym_core.rollout.job import Job
from gym_core.rollout.recording import Recording
from gym_core.rollout.step import Step, StepKind
from gym_core.rollout.stopping import WriteKind
from gym_core.rollout.task import Task
from gym_core.wire_ids import key_of

Extent = Literal["all", "seed and verify", "seed"]
"""Which steps are taken. The recorded answers of the others stand."""


async def play_again(
    services: Services,
    environment: Environment,
    recording: Recording,
    *,
    extent: Extent = "all",
    rollout_id: str = "0-0",
    seed: int = 0,
    must_close: bool = False,
) -> Recording | Failure:
    """The recording with the answers that a new session gives. `rollout_id` and `seed` decide its random numbers.

    A `close` that fails is only warned of, as in a run, unless it `must_close`.
    """
    environment.check(Task.from_row(recording.row))
    run_id = uuid.uuid4().hex
    caller = Caller(EpisodeId(key_of(rollout_id, run_id)))
    job = Job(rollout_id=rollout_id, row=recording.row, records={}, run_id=run_id, caller=caller, seed=seed)
    player = _Player(environment, recording, extent, must_close)
    outcome = await Runner(services, _Unowned(), job, player.play).run()
    assert outcome
    return outcome.failure or player.played


class _Player:
    def __init__(self, environment: Environment, recording: Recording, extent: Extent, must_close: bool) -> None:
        self.played = recording
        self._environment = environment
        self._recording = recording
        self._extent, self._must_close = extent, must_close

    async def play(self, steps: Steps) -> None:
        async def verify(step: Step, clock: Clock) -> None:
            verdict = await steps.drive(Verify(self.played.response()), step, clock)
            self.played = self.played._replace(verdict=verdict.reply)

        async def close(step: Step, clock: Clock) -> None:
            if self._must_close:
                await steps.cleanups.pop()()
            steps.finish({})

        session = self._environment.session(steps.task, steps.seeds, steps.job.caller)
        await steps.open(session, self._environment)
        if self._extent == "all":
            await self._take_actions(steps)
        else:
            await steps.act(self._recording.action(0))
            steps.attempt.session_steps = len(self._recording.actions)  # So that `verify` draws the same numbers.
        if self._extent != "seed":
            await steps.take_unsaved(StepKind.VERIFY, Verify.label, StepType.WAIT, verify)
        await steps.take_unsaved(StepKind.VERIFY, "close", StepType.WAIT, close)

    async def _take_actions(self, steps: Steps) -> None:
        """A game that ends early gives no answer to the moves that are left."""
        self.played, is_over = self._recording, False
        for number, recorded in enumerate(self._recording.actions):
            answer = None
            if not is_over:
                answer, is_over = recorded.read(await steps.act(self._recording.action(number)))
            self.played = self.played.with_answer(number, answer)


class _Unowned:
    """The permit of a rollout that no owner keeps: its records are in memory, and no checkpoint waits for it."""

    def __init__(self) -> None:
        self._written = Batch()

    def write(self, changes: Iterable[Change], kind: WriteKind) -> PendingWrite:
        self._written.add(changes)
        written = PendingWrite()
        written.end()
        return written

    async def read(self, places: Sequence[Place]) -> dict[Place, bytes]:
        return {(owner, slot): body for owner, slot, body in self._written.puts if (owner, slot) in places}

    async def read_parts(self, journal_owner: str, kept_at: Sequence[Place], known: int) -> Parts:
        return {}

    async def begin_step(self, ticket: int, name: str, step_type: StepType) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()

    def end_step(self, ticket: int) -> None:
        return

    async def begin_suspected(self, ticket: int, is_alone: bool) -> None:
        return

    def end_suspected(self, ticket: int) -> None:
        return

    async def wait_until_open(self) -> None:
        return

    def mark_restart(self) -> None:
        return

    def spend(self, tokens: int) -> None:
        return
