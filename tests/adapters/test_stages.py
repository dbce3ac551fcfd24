"""Rollouts that are ready together take each stage together, and a stop at a stage loses no reply."""

import asyncio

import pytest

from gym_adapters import stages
from gym_adapters.stages import next_stage

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def new_crowd(monkeypatch):
    monkeypatch.setattr(stages, "_crowd", stages.Crowd())


async def test_ready_tasks_pass_one_stage_before_any_passes_the_next():
    async def work():
        for stage in range(20):
            await next_stage()
            passed.append(stage)

    passed = []
    await asyncio.gather(*(work() for _ in range(5)))
    assert passed == sorted(passed)


async def test_a_lone_task_seldom_waits_for_the_event_loop():
    def count():
        turns.append(asyncio.get_running_loop().call_soon(count))

    turns = []
    count()
    for _ in range(100):
        await next_stage()
    turns[-1].cancel()
    assert len(turns) < 25


class Plain(Resources):
    def verify(self, response):
        return 1.0


@pytest.mark.parametrize("turns_of_the_loop", range(6))
@pytest.mark.parametrize("ending", ["stop", "pause"])
async def test_a_reply_that_has_just_ended_is_not_sampled_again(tmp_path, monkeypatch, ending, turns_of_the_loop):
    async def note(position):
        sampled.append(position)
        if position == len("Hello"):
            has_ended.set()

    monkeypatch.setattr(stages, "_PASSES_WHEN_ALONE", 0)
    engine, sampled, has_ended = ToyEngine("Hello"), [], asyncio.Event()
    engine.before_token = note
    async with Rollouts(Plain, engine, journal=tmp_path / "journal") as rollouts:
        await rollouts.submit(row())
        await has_ended.wait()
        for _ in range(turns_of_the_loop):
            await asyncio.sleep(0)
        if ending == "pause":
            await rollouts.pause()
    async with Rollouts(Plain, engine, journal=tmp_path / "journal") as rollouts:
        [group] = await rollouts.take()
    assert [trained_text(each) for each in group.training_rows()] == ["Hello¶"]
    assert sampled == list(range(6))
