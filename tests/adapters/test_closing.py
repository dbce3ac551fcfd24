"""A session's `close` has the step timeout to itself."""

import threading

import anyio
import pytest

from gym_adapters import Resources, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.storage.database import Database
from support.clock import LIMIT, Clock
from support.harness import row
from support.in_process import until

pytestmark = pytest.mark.anyio


class Closing:
    """An environment whose `close` waits for leave to end."""

    def __init__(self):
        self.has_begun, self.may_end, self.has_ended = anyio.Event(), anyio.Event(), anyio.Event()

    def rollouts(self):
        closing = self

        class Leasing(Resources):
            async def verify(self, response):
                return 1

            async def close(self):
                closing.has_begun.set()
                await closing.may_end.wait()
                closing.has_ended.set()

        return Rollouts(Leasing, ScriptedEngine(lambda request: "x"), journal=None, step_timeout=LIMIT)


async def pass_the_timeout(clock):
    """Its own timer goes off after that of any step timeout which has begun."""
    with anyio.move_on_after(LIMIT):
        await clock.hang()


async def reward_in(rollouts):
    [group] = await rollouts.take()
    return group.outcomes[0].reward


async def test_a_session_is_closed_however_long_its_result_takes_to_be_saved(clock, monkeypatch):
    is_saving, may_save, commit = threading.Event(), threading.Event(), Database.commit

    def slow_for_a_result(database, batch):
        if any(slot == "outcome" for _, slot, _ in batch.puts):
            is_saving.set()
            may_save.wait()
        commit(database, batch)

    monkeypatch.setattr(Database, "commit", slow_for_a_result)
    closing = Closing()
    closing.may_end.set()
    async with closing.rollouts() as rollouts:
        await rollouts.submit(row())
        await until(is_saving.is_set)
        await anyio.wait_all_tasks_blocked()
        await pass_the_timeout(clock)
        began_too_early = closing.has_begun.is_set()
        may_save.set()
        assert await reward_in(rollouts) == 1
    assert closing.has_ended.is_set() and not began_too_early


async def test_a_suspension_does_not_cut_a_close_short(monkeypatch):
    clock, closing = Clock(monkeypatch, suspends=True), Closing()
    async with closing.rollouts() as rollouts:
        await rollouts.submit(row())
        await closing.has_begun.wait()
        await pass_the_timeout(clock)
        closing.may_end.set()
        assert await reward_in(rollouts) == 1
    assert closing.has_ended.is_set()


async def test_a_close_that_hangs_is_given_up_even_in_a_pause(clock, caplog):
    closing = Closing()
    async with closing.rollouts() as rollouts:
        await rollouts.submit(row())
        await closing.has_begun.wait()
        await rollouts.pause()
        clock.skip()
        await until(lambda: rollouts.progress.finished)
        assert await reward_in(rollouts) == 1
    assert "Closing the session of rollout 0-0 did not finish in time." in caplog.text
