"""A fork's members begin where their parent was, and go their own ways."""

import itertools
import json
import random
import re
import sqlite3
from contextlib import closing
from typing import ClassVar

import anyio
import pytest

from gym_adapters import Agent, ProcessExecutor, Resources, ResourcesServer, Rollouts, tool
from gym_adapters.environments.local import LocalSession
from gym_core import FailureKind, InputError
from gym_core.rollout.excuses import Disturbed
from support import forking
from support.cases import seeds_in_batches
from support.command import TOKEN
from support.forking import TURNS, Notes, Trial, Writer
from support.harness import row, tool_outputs

pytestmark = pytest.mark.anyio


class Replayed(Notes):
    checkpoint_mode = "restart_only"


async def parent_of(rollouts):
    return (await rollouts.run(row())).outcomes[0]


def owners_in(journal):
    with closing(sqlite3.connect(journal)) as database:
        return {owner.partition("/")[0] for (owner,) in database.execute("SELECT owner FROM records")}


@seeds_in_batches(4, 100, size=12)
@pytest.mark.parametrize("environment", [Notes, Replayed])
async def test_forks_at_random_turns_with_kills_and_restores_between(tmp_path, environment, seeds):
    trials = [Trial(environment, tmp_path / str(seed), random.Random(seed)) for seed in seeds]
    assert sum([await trial.run(lives=4) for trial in trials]) > 3 * len(seeds)


@pytest.mark.parametrize(("environment", "calls_again"), [(Notes, 0), (Replayed, 2)])
async def test_the_prefix_costs_no_model_call_and_is_trained_on_once(monkeypatch, environment, calls_again):
    monkeypatch.setattr(Notes, "calls", calls := [])
    async with Rollouts(environment, engine := Writer(), journal=None, keep_steps=True) as rollouts:
        parent = await parent_of(rollouts)
        calls.clear()
        engine.samplings.clear()
        await rollouts.fork(parent.rollout_id, turn=2, size=3)
        [group] = await rollouts.take()

    assert len(engine.samplings) == 3 * (TURNS + 1 - 2) and len(calls) == 3 * (TURNS - 2 + calls_again)
    [whole] = parent.training_rows()
    start = whole.calls[2]["start"]
    for each in group.training_rows():
        assert (
            each.token_ids[:start] == whole.token_ids[:start] and each.token_mask.index(1) == each.prompt_len == start
        )
        assert each.forked_from == each.to_json()["forked_from"] == {"rollout_id": parent.rollout_id, "turn": 2}
    assert len({tuple(each.token_ids) for each in (whole, *group.training_rows())}) == 4


async def test_a_fork_outlives_its_parent_and_the_last_one_frees_the_history(tmp_path):
    def opened():
        return Rollouts(Notes, Writer(), journal=tmp_path / "journal", keep_steps=True)

    async with opened() as rollouts:
        parent = await parent_of(rollouts)
        await rollouts.pause()
        for name in ("a", "b"):
            await rollouts.fork(parent.rollout_id, turn=3, group_id=name)
        await rollouts.acknowledge(parent.group_id)
        await rollouts.cancel("b")
    async with opened() as rollouts:
        assert await rollouts.fork(parent.rollout_id, turn=3, size=2, group_id="a") == "a"
        await rollouts.submit(row("Another task."), group_id=parent.group_id)
        with pytest.raises(InputError, match="an earlier 0-0"):
            await rollouts.fork(parent.rollout_id, turn=3, group_id="a")
        groups = {group.id: group for group in await rollouts.take(2)}
        assert [tool_outputs(each)[:3] for each in groups["a"].outcomes] == [tool_outputs(parent)[:3]] * 2
        await rollouts.acknowledge(*groups.values())
    assert owners_in(tmp_path / "journal") == {"run"}


async def test_a_stale_fork_starts_again_from_its_prefix():
    options = {"version": 0, "max_staleness": 0, "on_stale": "restart"}
    async with Rollouts(Notes, Writer(), journal=None, keep_steps=True, **options) as rollouts:
        parent = await parent_of(rollouts)
        await rollouts.pause()
        await rollouts.fork(parent.rollout_id, turn=2)
        await rollouts.advance()
        await rollouts.set_version(1)
        with pytest.raises(InputError, match="has not reached turn 2"):
            await rollouts.fork("1-0", turn=2)
        await rollouts.resume()
        [group] = await rollouts.take()
    [trained] = group.training_rows()
    assert tool_outputs(group.outcomes[0])[:2] == tool_outputs(parent)[:2] and rollouts.progress.stale_restarts == 1
    assert {span.version for span in trained.weight_version_spans} == {1} and not trained.stale_tokens


async def test_a_step_that_the_agent_stopped_waiting_for_is_in_the_prefix():
    class Impatient(Agent):
        checkpoint_mode = "exported"

        async def run(self, episode):
            with anyio.CancelScope() as Slow.waiting:
                await episode.call_tool("first", {})
            return await super().run(episode)

    class Slow(Notes):
        waiting, transient = None, ("calls", "waiting")

        @tool
        async def first(self):
            self.waiting.cancel()
            return await self.note("first")

    async with Rollouts(Slow, Writer(), journal=None, keep_steps=True, agent=Impatient) as rollouts:
        parent = await parent_of(rollouts)
        [child] = (await rollouts.wait_for(await rollouts.fork(parent.rollout_id, turn=2))).outcomes
    draws = [[output.split()[0] for output in tool_outputs(each)] for each in (parent, child)]
    assert draws[0] == draws[1] and child.result["words"][0] == "first"


@pytest.mark.parametrize(("what", "turn"), [("environment", 1), ("agent", 1), ("agent", 0)])
async def test_a_replay_that_diverges_is_refused(what, turn):
    counter = itertools.count()

    class Drifting(Replayed):
        @tool
        async def note(self, word: str) -> str:
            return f"{word} {next(counter) if what == 'environment' else ''}"

    class Restless(Agent):
        async def run(self, episode):
            episode.input += f"It is {next(counter) if what == 'agent' else ''} o'clock."
            return await super().run(episode)

    async with Rollouts(Drifting, Writer(), journal=None, keep_steps=True, agent=Restless) as rollouts:
        await rollouts.fork((await parent_of(rollouts)).rollout_id, turn=turn)
        [outcome] = (await rollouts.take())[0].outcomes
    assert outcome.failure.terminal and f"cannot be forked from 0-0 at turn {turn}" in outcome.failure.message


@pytest.mark.parametrize(
    ("faults", "max_attempts", "goes_on"),
    [
        ([OSError("no room")] * 4, 5, True),
        ([OSError("no room")] * 4, 4, False),
        ([Disturbed(FailureKind.SESSION_LOST, "The server is away.")] * 4, 1, True),
    ],
)
async def test_a_member_that_cannot_install_its_state_never_replays(monkeypatch, faults, max_attempts, goes_on):
    pending, restore = list(faults), LocalSession.restore

    async def restore_after_faults(*args):
        if pending:
            raise pending.pop()
        await restore(*args)

    monkeypatch.setattr(LocalSession, "restore", restore_after_faults)
    monkeypatch.setattr("gym_core.rollout.recovery._RETRY_PAUSE_SECONDS", 0)
    monkeypatch.setattr(Notes, "calls", calls := [])
    async with Rollouts(Notes, Writer(), journal=None, keep_steps=True, max_attempts=max_attempts) as rollouts:
        parent = await parent_of(rollouts)
        calls.clear()
        [member] = (await rollouts.wait_for(await rollouts.fork(parent.rollout_id, turn=2))).outcomes
    if goes_on:
        assert member.result["words"][:2] == parent.result["words"][:2] and len(calls) == TURNS - 2
    else:
        assert "cannot take over the state of 0-0 at turn 2" in member.failure.message and not calls


@pytest.mark.parametrize("where", ["here", "in a process", "served"])
async def test_a_member_replays_where_the_state_is_incomplete(gym, where):
    environment, options = forking.WithTable, {}
    if where == "in a process":
        options = {"executor": ProcessExecutor()}
    if where == "served":
        named = f"{forking.__file__}:WithTable"
        server = gym.start("serve", "resources", named, "--port", 0, env={"GYM_CONTROL_TOKEN": TOKEN})
        environment = ResourcesServer(re.search(r"http\S+", server.stderr.readline())[0], control_token=TOKEN)
    async with Rollouts(environment, Writer(), journal=None, keep_steps=True, max_attempts=1, **options) as rollouts:
        parent = await parent_of(rollouts)
        [member] = (await rollouts.wait_for(await rollouts.fork(parent.rollout_id, turn=2))).outcomes
    assert member.result["words"][:2] == parent.result["words"][:2]


async def test_a_state_that_only_names_something_outside_is_not_shared():
    boxes = []

    class Boxed(Resources):
        checkpoint_mode = "exported"

        async def seed(self):
            self.box = len(boxes)
            boxes.append([])

        @tool
        async def note(self, word: str) -> str:
            boxes[self.box].append(word)
            return " ".join(boxes[self.box])

        async def export_state(self):
            return self.box

        async def restore_state(self, saved):
            self.box = saved

        async def verify(self, response):
            return len(boxes[self.box])

    async with Rollouts(Boxed, Writer(), journal=None, keep_steps=True) as rollouts:
        await rollouts.fork((await parent_of(rollouts)).rollout_id, turn=2, size=2)
        assert [each.reward for each in (await rollouts.take())[0].outcomes] == [TURNS] * 2


@pytest.mark.parametrize("token", [TOKEN, ""], ids=["with its state", "by replay"])
async def test_a_served_session_goes_on_with_its_parents_random_numbers(gym, token):
    server = gym.start("serve", "resources", f"{forking.__file__}:Notes", "--port", 0, env={"GYM_CONTROL_TOKEN": TOKEN})
    environment = ResourcesServer(re.search(r"http\S+", server.stderr.readline())[0], control_token=token)
    async with Rollouts(environment, Writer(), journal=None, keep_steps=True) as rollouts:
        parent = await parent_of(rollouts)
        await rollouts.fork(parent.rollout_id, turn=2)
        [child] = (await rollouts.take())[0].outcomes
    draws = [[output.split()[0] for output in tool_outputs(each)] for each in (parent, child)]
    assert draws[0] == draws[1] and tool_outputs(child)[:2] == tool_outputs(parent)[:2]


@pytest.mark.parametrize(
    ("keep_steps", "arguments", "said"),
    [
        (False, {}, "keep_steps=True"),
        (True, {"rollout_id": "0"}, "no rollout '0'"),
        (True, {"rollout_id": "0-1"}, "no rollout '0-1'"),
        (True, {"turn": TURNS + 1}, f"from 0 to {TURNS}"),
        (True, {"turn": -1}, "whole number from 0"),
        (True, {"size": 0}, "size"),
        (True, {"group_id": "0"}, "begins somewhere else"),
    ],
)
async def test_a_wrong_fork_is_refused_and_changes_nothing(keep_steps, arguments, said):
    async with Rollouts(Notes, Writer(), journal=None, keep_steps=keep_steps) as rollouts:
        await parent_of(rollouts)
        with pytest.raises(InputError, match=said):
            await rollouts.fork(**{"rollout_id": "0-0", "turn": 1, **arguments})
        assert rollouts.submitted() == {"0": 1}


def test_a_finished_run_is_forked_from_the_command_line(gym):
    workload = ("--environment", "guess_number", "--engine", "scripted")
    gym("eval", "run", *workload, "--output", "out.jsonl", "--seed", 5, "--num-repeats", 2)
    parent = max(gym.rows(), key=lambda each: (len(each["response"]["output"]), each["_ng_task_index"]))
    name = f"{parent['_ng_task_index']}-{parent['_ng_rollout_index']}"
    forking = ("eval", "fork", "out.jsonl", name, "--turn", 2, *workload, "--output")

    gym(*forking, "forks.jsonl")
    forks = gym.rows("forks.jsonl")
    assert [each["_gym_fork"] for each in forks] == [{"rollout_id": name, "turn": 2}] * 4
    assert all(each["response"]["output"][:4] == parent["response"]["output"][:4] for each in forks)
    assert len({each["response"]["output"][4]["id"] for each in (parent, *forks)}) == 5
    twice = f"{parent['_ng_task_index']}-0"
    gym("eval", "fork", "forks.jsonl", twice, "--turn", 2, *workload, "--output", "twice.jsonl")
    assert len({each["response"]["output"][4]["id"] for each in (*forks, *gym.rows("twice.jsonl"))}) == 8
    gym("eval", "reverify", "--environment", "guess_number", "--rollouts", "forks.jsonl", "--output", "again.jsonl")

    assert "give a new file" in gym(*forking, "out.jsonl", status=2).stderr
    assert "Max steps is 2" in gym(*forking, "short.jsonl", "--max-steps", 2, status=1).stderr
    assert "a new --output" in gym(*forking, "forks.jsonl", "--turn", 1, "--allow-changes", status=1).stderr
    assert "played on guess_number" in gym(*forking, "other.jsonl", "--environment", "counter", status=1).stderr
    parent["response"]["output"][1]["content"] = "Another hint."
    (gym.folder / "out.jsonl").write_text(json.dumps(parent))
    assert "model call 1 is not the one" in gym(*forking, "refused.jsonl", status=1).stdout


class FailsOnce(Notes):
    failed: ClassVar = set()
    transient = ("calls", "failed")

    async def verify(self, response):
        if self.idempotency_key not in self.failed:
            self.failed.add(self.idempotency_key)
            raise RuntimeError("not this time")
        return await super().verify(response)


async def test_a_second_attempt_is_given_the_replies_of_its_ancestors_and_its_own_again():
    async with Rollouts(FailsOnce, engine := Writer(), journal=None, keep_steps=True) as rollouts:
        line = [await parent_of(rollouts)]
        for turn in (1, 3):
            group = await rollouts.wait_for(await rollouts.fork(line[-1].rollout_id, turn=turn))
            line += group.outcomes
    parent, child, grandchild = (each.result["words"] for each in line)
    assert (child[:1], grandchild[:3]) == (parent[:1], child[:3]) and len({parent[3], child[3], grandchild[3]}) == 3
    assert len(engine.samplings) == 3 * (TURNS + 1) - 1 - 3
