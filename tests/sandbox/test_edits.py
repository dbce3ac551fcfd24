"""The record of what each step did to the files."""

import pytest

from gym_adapters import Bubblewrap, Rollouts, Sandbox, Unconfined
from gym_adapters.engines import ScriptedEngine
from gym_core.seeing.rollout_view import view_of
from support.harness import row, run_one
from support.sandboxed import commands

pytestmark = pytest.mark.anyio


class Plain(Sandbox):
    async def seed(self):
        await self.run("mkdir -p old/deep && touch old/deep/file kept")

    async def verify(self, response):
        await self.write("test", "")
        return 1


@pytest.mark.parametrize("chosen", [Bubblewrap(), Unconfined()])
async def test_a_result_says_what_each_step_changed_and_the_model_is_not_told(chosen):
    class Chosen(Plain):
        backend = chosen

    prompts = []
    script = commands("mkdir a; echo hi > a/new; rm -r old", "touch kept; cat a/new", "touch $(seq 100 124)")
    outcome = await run_one(Chosen, lambda request: prompts.append(request.messages) or script(request))

    first, many = outcome.response["_gym_files"]
    assert (first["tool"], first["written"], first["removed"]) == ("bash", {"a/new": 3}, ["old"])
    assert (len(many["written"]), many["more"]) == (20, 5)
    assert "written" not in str(prompts) and "_gym" not in str(prompts)
    entries = view_of(outcome.result, "0-0", 0, 0).entries.listed
    assert [entry.kind for entry in entries[1:7]] == ["call", "output", "files", "call", "output", "call"]
    assert entries[3].parts == ["wrote    a/new  (3 B)\nremoved  old"]


async def test_a_temporary_name_does_not_keep_a_step_from_being_taken_again_in_a_fork(tmp_path):
    class Restarting(Plain):
        checkpoint_mode = "restart_only"

    engine = ScriptedEngine(commands("mktemp -p . > /dev/null"))
    async with Rollouts(Restarting, engine, journal=tmp_path / "journal", keep_steps=True) as rollouts:
        [parent] = (await rollouts.run(row())).outcomes
        [member] = (await rollouts.wait_for(await rollouts.fork(parent.rollout_id, turn=1))).outcomes
    assert member.reward == 1
    assert member.response["_gym_files"][0]["written"] != parent.response["_gym_files"][0]["written"]
