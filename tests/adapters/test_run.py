"""`run` waits for one group, from any number of tasks."""

import anyio
import pytest

from gym_adapters import Resources, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_core import GymError, InputError, SetupError
from support.harness import row

pytestmark = pytest.mark.anyio


class Numbered(Resources):
    async def verify(self, response):
        return self.task["number"]


class Held:
    """A model that answers the prompt "wait" only once it is released."""

    def __init__(self):
        self.asked, self.released = anyio.Event(), anyio.Event()

    async def script(self, request):
        if request.messages[0]["content"] == "wait":
            self.asked.set()
            await self.released.wait()
        return "Done."


async def test_each_task_gets_its_own_group_and_take_gets_the_others():
    rewards = {}

    async def run(number):
        group = await rollouts.run(row(number=number), size=2)
        rewards[number] = [outcome.reward for outcome in group.outcomes]
        await rollouts.acknowledge(group)

    async with Rollouts(Numbered, ScriptedEngine(), journal=None, concurrency=8) as rollouts:
        other = await rollouts.submit(row(number=-1))
        async with anyio.create_task_group() as tasks:
            for number in range(100):
                tasks.start_soon(run, number)
            taken = await rollouts.take(2)
        assert [group.id for group in taken] == [other] == list(rollouts.submitted())
    assert rewards == {number: [number] * 2 for number in range(100)}


async def test_it_does_not_wait_for_an_earlier_group_and_a_cancelled_wait_leaves_its_group_to_take():
    model = Held()
    async with Rollouts(Numbered, ScriptedEngine(model.script), journal=None) as rollouts:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: rollouts.run(row("wait", number=1)))
            await model.asked.wait()
            assert (await rollouts.run(row(number=2))).outcomes[0].reward == 2
            tasks.cancel_scope.cancel()
        model.released.set()
        assert [group.outcomes[0].reward for group in await rollouts.take(2)] == [1]


def test_after_a_crash_the_same_id_gives_the_saved_group(tmp_path):
    for new_turns in (1, 0):
        with Rollouts(Numbered, ScriptedEngine(), journal=tmp_path / "journal") as rollouts:
            assert rollouts.run(row(number=3), group_id="a").outcomes[0].reward == 3
            assert rollouts.progress.new_turns == new_turns and not rollouts.take()


@pytest.mark.parametrize(("how", "error"), [("cancel", InputError), ("stop", SetupError), ("close", GymError)])
async def test_the_wait_ends_with_its_group_or_its_run(how, error):
    model = Held()

    async def script(request):
        await model.script(request)
        raise SetupError("The key is wrong.")

    async def run():
        with pytest.raises(error):
            await rollouts.run(row("wait", number=1), group_id="a")
        ended.set()

    ended = anyio.Event()
    async with anyio.create_task_group() as tasks, Rollouts(Numbered, ScriptedEngine(script), journal=None) as rollouts:
        tasks.start_soon(run)
        await model.asked.wait()
        if how == "cancel":
            await rollouts.cancel("a")
        if how == "stop":
            model.released.set()
            await ended.wait()
