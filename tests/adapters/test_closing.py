"""A session's `close` has the step timeout to itself."""

import threading
import time
from functools import partial

import anyio
import httpx
import pytest

from gym_adapters import Resources, Rollouts
from gym_adapters.asgi import resources_app
from gym_adapters.engines import ScriptedEngine
from gym_adapters.storage.database import Database
from gym_adapters.timeouts import time_to_close
from support.clock import LIMIT, Clock
from support.harness import row
from support.in_process import until

pytestmark = pytest.mark.anyio


class Closing:
    """An environment whose `close` waits for leave to end."""

    def __init__(self):
        self.has_begun, self.may_end, self.has_ended = anyio.Event(), anyio.Event(), anyio.Event()

    def resources(self):
        closing = self

        class Leasing(Resources):
            checkpoint_mode, checkpoint_verify = "stateless", "replay"

            async def verify(self, response):
                await closing.before_verdict()
                return 1

            async def close(self):
                closing.has_begun.set()
                await closing.may_end.wait()
                closing.has_ended.set()

        return Leasing

    def rollouts(self):
        return Rollouts(self.resources(), ScriptedEngine(lambda request: "x"), journal=None, step_timeout=LIMIT)

    async def before_verdict(self):
        pass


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


@pytest.mark.parametrize("ending", ["resume", "stop"])
async def test_a_session_that_ends_during_a_checkpoint_is_closed_afterwards(clock, ending):
    async def control(route):
        await rollouts._run.owner.handle(route, {"checkpoint_id": "c", "deadline_ts": time.time() + 10 * LIMIT})

    closing = Closing()
    closing.may_end.set()
    closing.before_verdict = partial(control, "prepare")
    async with closing.rollouts() as rollouts:
        await rollouts.submit(row())
        while not [each async for each in rollouts.outcomes()]:
            await anyio.lowlevel.checkpoint()
        await anyio.wait_all_tasks_blocked()
        await pass_the_timeout(clock)
        assert not closing.has_begun.is_set()
        if ending == "resume":
            await control("resume")
            assert await reward_in(rollouts) == 1
    assert closing.has_ended.is_set()


@pytest.mark.parametrize("is_suspended", [True, False])
async def test_a_server_s_close_is_cut_short_only_by_time_in_which_it_could_run(monkeypatch, caplog, is_suspended):
    clock, closing = Clock(monkeypatch, suspends=is_suspended), Closing()
    app = resources_app(closing.resources(), step_timeout=LIMIT)
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://resources") as client,
        anyio.create_task_group() as tasks,
    ):
        await client.post("/seed_session", json=row())
        tasks.start_soon(partial(client.post, "/verify", json=row() | {"response": {"output": []}}))
        await closing.has_begun.wait()
        await pass_the_timeout(clock)
        closing.may_end.set()
    assert closing.has_ended.is_set() is is_suspended
    assert ("did not finish in time" in caplog.text) is not is_suspended


@pytest.mark.parametrize("seconds", [1, 2])
async def test_a_short_limit_for_closing_leaves_out_a_suspension_too(monkeypatch, seconds):
    clock = Clock(monkeypatch, suspends=True)
    with time_to_close(seconds) as limit:
        await pass_the_timeout(clock)
        await anyio.lowlevel.checkpoint()
    assert not limit.cancelled_caught
