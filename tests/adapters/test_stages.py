"""Rollouts that are ready together take each stage together, and a stop at a stage loses no reply."""

import asyncio

import pytest

from gym_adapters import Resources, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.stages import next_stage
from support.harness import row

pytestmark = pytest.mark.anyio


async def test_ready_tasks_pass_one_stage_before_any_passes_the_next():
    async def work():
        for stage in range(20):
            await next_stage()
            passed.append(stage)

    passed = []
    await asyncio.gather(*(work() for _ in range(5)))
    assert passed == sorted(passed)


class Plain(Resources):
    def verify(self, response):
        return 1.0


@pytest.mark.parametrize("turns_of_the_loop", range(4))
@pytest.mark.parametrize("ending", ["stop", "pause"])
async def test_a_reply_that_has_just_ended_is_not_sampled_again(tmp_path, ending, turns_of_the_loop):
    async def answer(request):
        calls.append(request)
        has_ended.set()
        return "Hello"

    calls, has_ended = [], asyncio.Event()
    async with Rollouts(Plain, ScriptedEngine(answer), journal=tmp_path / "journal") as rollouts:
        await rollouts.submit(row())
        await has_ended.wait()
        for _ in range(turns_of_the_loop):
            await asyncio.sleep(0)
        if ending == "pause":
            await rollouts.pause()
    async with Rollouts(Plain, ScriptedEngine(answer), journal=tmp_path / "journal") as rollouts:
        [group] = await rollouts.take()
    assert group.outcomes[0].response.output_text == "Hello"
    assert len(calls) == 1
