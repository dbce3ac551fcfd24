"""Rewards for turns, seats and components."""

import asyncio
import math
import socket
from typing import ClassVar

import anyio
import httpx
import pytest
import uvicorn
from attrs import evolve
from pydantic import BaseModel

from gym_adapters import Agent, Resources, ResourcesServer, Rollouts, ToolError, tool
from gym_adapters.asgi import resources_app
from gym_adapters.engines import ScriptedEngine
from gym_adapters.formats import nemo_rl_result, padded, verl_fields
from gym_adapters.peer import RESPOND
from gym_core import InputError, items
from support.harness import in_turn, row, run_one, tool_outputs
from support.tokens import ToyEngine, assert_true_to_the_engine, trained_text
from support.world import tool_call

pytestmark = pytest.mark.anyio


class Count(BaseModel):
    moves: int = 0


class Paying(Resources):
    """A move earns its own number, and the third ends the game."""

    checkpoint_mode = "exported"
    state: Count
    played: ClassVar = []
    transient = ("played",)

    @tool
    def pay(self, amount: float):
        self.reward_turn(amount)
        if amount < 0:
            raise ToolError("That costs you.")
        return "Paid."

    def respond(self, message):
        self.played.append(message)
        self.state.moves += 1
        self.reward_turn(self.state.moves)
        return "Next.", self.state.moves == 3

    def verify(self, response):
        return 0.5


def verifying(verdict):
    return type("Judged", (Paying,), {"verify": lambda self, response: verdict(self) if callable(verdict) else verdict})


class TwoSeats(Agent):
    """They take turns in one conversation."""

    checkpoint_mode = "exported"

    async def run(self, episode):
        conversation = episode.input
        for seat in ("x", "o", "x"):
            response = await episode.model(conversation, seat=seat)
            answer, _ = await episode.react(response)
            conversation = conversation + response.output + answer
        return conversation


def rewards_in(training_row):
    return [call.get("reward") for call in training_row.calls]


async def test_tools_and_moves_reward_their_turns_and_the_model_sees_none_of_it():
    twice = [items.function_call("pay", {"amount": amount}) for amount in (2, -0.5)]
    script = in_turn(twice, tool_call("missing"), "a", "b", "c")
    outcome = await run_one(Paying, script)
    [only] = outcome.training_rows()
    assert (rewards_in(only), only.reward) == ([1.5, None, 1, 2, 3], 0.5)
    assert tool_outputs(outcome)[0] == "Paid."

    by_token = padded([only], pad_id=0, arrays="numpy")["turn_rewards"][0]
    assert ([by_token[call["end"] - 1] for call in only.calls], by_token.sum()) == ([1.5, 0, 1, 2, 3], 7.5)
    assert verl_fields(only)["extra_fields"]["turn_scores"] == [1.5, 0, 1, 2, 3]


async def test_trainers_formats_keep_stale_turns_in_place_and_seats_apart():
    verdict = {"reward": 3, "seat_rewards": {"x": 1, "o": -1}, "reward_components": {"form": 1, "sum": 2}}
    async with Rollouts(verifying(verdict), ToyEngine("a", "b", "c"), journal=None, agent=TwoSeats) as rollouts:
        x, _ = (await rollouts.run(row())).training_rows()
    first, last = x.calls
    extra = verl_fields(evolve(x, stale_calls=[first], calls=[last]))["extra_fields"]
    assert (extra["seat"], extra["turn_scores"]) == ("x", [1, 3])
    full = nemo_rl_result(x, arrays="numpy")["full_result"]
    assert (full["reward"], "reward_components" in full) == (1, False)


async def test_rollout_without_them_has_no_trace_of_them():
    class Plain(Resources):
        def verify(self, response):
            return 1

    outcome = await run_one(Plain, in_turn("a"))
    [only] = outcome.training_rows()
    assert not [name for name in outcome.response if name.startswith("_")]
    assert not only.to_json().keys() & {"seat", "advantage", "reward_components"}


async def test_reward_goes_to_the_turn_that_asked_and_not_to_the_latest():
    class Parallel(Agent):
        async def run(self, episode):
            responses = await asyncio.gather(*(episode.model(seat, seat=seat) for seat in "12"))
            for response in responses:
                await episode.react(response)
            return "Done."

    outcome = await run_one(
        Paying, lambda request: tool_call("pay", amount=int(request.messages[0]["content"])), agent=Parallel
    )
    assert {each.seat: rewards_in(each) for each in outcome.training_rows()} == {"1": [1], "2": [2]}


async def test_seats_and_turn_rewards_survive_a_kill_a_checkpoint_and_a_fork(tmp_path):
    environment = verifying({"reward": 0, "seat_rewards": {"x": 1, "o": -1}})
    engine, stuck = ToyEngine("a", "b", "c"), anyio.Event()

    async def stall(position):
        if len(engine.samplings) == 3:
            stuck.set()
            await anyio.sleep_forever()

    def summary(group):
        return [(each.seat, each.reward, trained_text(each), rewards_in(each)) for each in group.training_rows()]

    engine.before_token, options = stall, {"agent": TwoSeats, "keep_steps": True}
    async with Rollouts(environment, engine, journal=tmp_path / "first", **options) as rollouts:
        await rollouts.submit(row(), group_id="g")
        await stuck.wait()
        await rollouts.checkpoint(tmp_path / "saved")

    for journal in ("first", "restored"):
        Paying.played.clear()
        async with Rollouts(environment, ToyEngine("a", "b", "c"), journal=tmp_path / journal, **options) as rollouts:
            if journal == "restored":
                await rollouts.restore(tmp_path / "saved")
            [group] = await rollouts.take()
            assert Paying.played == ["c"]
            await rollouts.fork("g-0", turn=2)
            [fork] = await rollouts.take()
        assert summary(group) == [("x", 1, "a¶c¶", [1, 3]), ("o", -1, "b¶", [2])]
        assert summary(fork) == [("x", 1, "c¶", [3])]
        for each in group.training_rows():
            assert_true_to_the_engine(each)


async def test_each_seat_and_each_component_has_its_own_baseline():
    verdicts = [
        {"reward": 9, "seat_rewards": {"x": 1, "o": 0.1 + 0.2}, "reward_components": {"form": 0, "sum": 9}},
        {"reward": 0, "seat_rewards": {"x": 3, "o": 0.3}, "reward_components": {"form": 4, "sum": None}},
        {"reward": 0, "seat_rewards": {"x": None, "o": 0.3, "idle": 7}},
        {"reward": 0, "seat_rewards": {"x": 99, "o": 99}, "mask_sample": True},
    ]
    engine = ToyEngine("a", "b", "c")
    environment = verifying(lambda self: verdicts.pop(0))
    async with Rollouts(environment, engine, journal=None, agent=TwoSeats, concurrency=1) as rollouts:
        group = await rollouts.run(row(), size=4, group_id="g")

    rows = group.training_rows()
    assert [(each.rollout_id, each.seat, each.reward, each.advantage) for each in rows] == [
        ("g-0", "x", 1, -1),
        ("g-0", "o", 0.3, 0),
        ("g-1", "x", 3, 1),
        ("g-1", "o", 0.3, 0),
        ("g-2", "o", 0.3, 0),
    ]
    assert group.advantages(seat="x") == group.advantages(component="form") == {"g-0": -1, "g-1": 1}
    assert (group.advantages(component="sum"), rows[2].to_json()["reward_components"]) == ({"g-0": 0}, {"form": 4})
    with pytest.raises(InputError, match="no single advantage"):
        group.advantages()


async def test_seats_without_rewards_of_their_own_share_the_rollout_s():
    rewards = [0, 2]
    environment = verifying(lambda self: rewards.pop(0))
    async with Rollouts(environment, ToyEngine("a"), journal=None, agent=TwoSeats, concurrency=1) as rollouts:
        group = await rollouts.run(row(), size=2, group_id="g")
    assert group.advantages() == {"g-0": -1, "g-1": 1}
    assert [(each.reward, each.advantage) for each in group.training_rows()] == [(0, -1), (0, -1), (2, 1), (2, 1)]


async def test_verifier_has_the_last_word_on_a_turn():
    outcome = await run_one(verifying({"reward": 0, "turn_rewards": [7, None, 0]}), ToyEngine("a"))
    assert rewards_in(*outcome.training_rows()) == [7, 2, 0]


@pytest.mark.parametrize(
    ("verdict", "cause"),
    [
        ({"seat_rewards": {"x": 1, "O": -1}}, "The seat 'o' played"),
        ({"seat_rewards": {"x": 1, "o": math.nan}}, "a dict of finite numbers"),
        ({"seat_rewards": [1, -1]}, "a dict of finite numbers"),
        ({"turn_rewards": [1, 2]}, "2 turn_rewards for 3 known turns"),
        ({"turn_rewards": [1, "2", 3]}, "a list of finite numbers"),
    ],
)
async def test_rewards_that_do_not_fit_the_rollout_fail_it(verdict, cause):
    outcome = await run_one(verifying({"reward": 0} | verdict), ToyEngine("a"), agent=TwoSeats, max_attempts=1)
    assert (outcome.failure.kind, cause in outcome.failure.message) == ("invalid_reward", True)


async def test_turn_reward_must_be_finite_and_come_from_a_tool_or_a_move():
    class Infinite(Paying):
        def respond(self, message):
            self.reward_turn(math.inf)

    assert (await run_one(Infinite, in_turn("a"), max_attempts=1)).failure.kind == "invalid_reward"
    late = await run_one(verifying(lambda self: self.reward_turn(1)), ScriptedEngine(lambda _: "a"), max_attempts=1)
    assert "From verify, return 'turn_rewards'" in late.failure.message


async def test_served_environment_rewards_turns_as_a_local_one_does():
    server = uvicorn.Server(uvicorn.Config(resources_app(Paying, control_token=""), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        serving = asyncio.create_task(server.serve([listening]))
        served = ResourcesServer(f"http://127.0.0.1:{listening.getsockname()[1]}")
        try:
            outcome = await run_one(served, in_turn(tool_call("pay", amount=5), "a", "b", "c"))
        finally:
            server.should_exit = True
            await serving
    assert (rewards_in(*outcome.training_rows()), tool_outputs(outcome)) == ([5, 1, 2, 3], ["Paid."])


async def test_another_agent_s_calls_to_our_server_get_plain_replies():
    app = resources_app(Paying, control_token="")
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://resources")
    async with app.router.lifespan_context(app), client:
        await client.post("/seed_session", json=row())
        assert (await client.post("/pay", json={"amount": 1})).text == "Paid."
        move = await client.post(RESPOND, json={"message": "a"})
    assert move.json() == {"observation": "Next.", "done": False}


async def test_turn_rewards_go_by_the_order_of_asking_and_a_tasks_fields_are_no_rewards():
    second_has_answered = anyio.Event()

    async def script(request):
        if request.messages[0]["content"] == "first":
            await second_has_answered.wait()
        return request.messages[0]["content"]

    class Graded(Resources):
        def verify(self, response):
            return {"reward": 0, "turn_rewards": [1, -1]}

    class Both(Agent):
        async def run(self, episode):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(lambda: episode.model("first", seat="x"))
                await anyio.wait_all_tasks_blocked()
                await episode.model("second", seat="o")
                second_has_answered.set()
            return "Done."

    task = row(seat_rewards={"x": 9}, reward_components={"format": 0.3})
    rows = (await run_one(Graded, script, task, agent=Both)).training_rows()
    assert {each.seat: (each.calls[0]["reward"], each.reward) for each in rows} == {"x": (1, 0), "o": (-1, 0)}
    assert not any(each.reward_components for each in rows)
