"""Gymnasium's environments. tests/peers kills them, and has the other libraries."""

import itertools
import random
import sys
import threading
import traceback
from typing import ClassVar

import anyio
import gymnasium
import numpy
import pytest
from gymnasium import spaces

from gym_adapters import ProcessExecutor, Rollouts, load_environment
from gym_adapters.engines import ScriptedEngine
from gym_core import InputError, ModelReply, RunChangedError, items
from support.clock import LIMIT
from support.in_process import until

ROW = {"responses_create_params": {"input": []}}
LAKE = "gymnasium:FrozenLake-v1?is_slippery=False"
TO_THE_GOAL = ["1", "1", "2", "1", "2", "2"]


def saying(*replies, before=lambda turn: None):
    def script(request):
        turn = sum(map(items.is_model_output, request.conversation))
        before(turn)
        return replies[min(turn, len(replies) - 1)]

    return ScriptedEngine(script)


def play(environment, engine, row=ROW, **options):
    environment = load_environment(environment) if isinstance(environment, str) else environment
    with Rollouts(environment, engine, journal=None, **options) as rollouts:
        return rollouts.run(row).outcomes[0]


def seen_in(outcome):
    return [items.text_of(item["content"]) for item in outcome.result["response"]["output"] if item["role"] == "user"]


class Toy(gymnasium.Env):
    """Shows what `act` makes of each action."""

    observation_space = spaces.Text(200, min_length=0)

    def __init__(self, space=None, act=repr):
        self.action_space, self._act = space or spaces.Discrete(2), act

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return str(options), {}

    def step(self, action):
        return self._act(action), 1.0, False, False, {}


class Camera(Toy):
    observation_space: ClassVar = spaces.Dict({"view": spaces.Box(0, 255, (84, 84, 3), numpy.uint8)})


gymnasium.register("Toy-v0", Toy, max_episode_steps=3, disable_env_checker=True)
gymnasium.register("Camera-v0", Camera, disable_env_checker=True)


@pytest.mark.parametrize(
    "form",
    [
        "{}",
        " {}\n",
        "I go on.\n\n{}",
        "So:\n**Action: {}**",
        "**Answer:** {}.",
        "[{}]",
        "$\\boxed{{{}}}$",
        "A\n```json\n{}\n```",
    ],
)
def test_an_action_is_read_as_models_write_it(form):
    outcome = play(LAKE, saying(*map(form.format, TO_THE_GOAL)))
    assert (outcome.reward, outcome.result["steps"], outcome.result["terminated"]) == (1, 6, True)
    assert "[red:S]FFF" in seen_in(outcome)[0] and "0: Move left" in seen_in(outcome)[0]


@pytest.mark.parametrize("reply", ["?", "Not 0, I think", "4", "-1", "1.5", "true", '"1"', "[1, 2]", "1" * 30, "null"])
def test_an_action_that_cannot_be_read_goes_back_and_moves_nothing(reply):
    outcome = play(LAKE, saying(reply, reply, *TO_THE_GOAL))
    assert (outcome.reward, outcome.result["steps"]) == (1, 6)
    assert seen_in(outcome)[1].startswith("That is no action") and "from 0 to 3" in seen_in(outcome)[1]


@pytest.mark.parametrize(
    ("space", "good", "bad", "taken"),
    [
        (spaces.Box(-1, 1, (1,)), "0.5", "2", "array([0.5], dtype=float32)"),
        (spaces.Box(0, 9, (1,), numpy.uint8), "[3]", "[259]", "array([3], dtype=uint8)"),
        (spaces.MultiDiscrete([2, 3]), "[1, 2]", "[1, [2]]", "array([1, 2])"),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=-1)]), "[1, -1]", "[1]", "(1, -1)"),
        (spaces.Dict({"a": spaces.Discrete(2)}), 'So\n{\n"a": 1\n}', '{"b": 1}', "{'a': 1}"),
        (spaces.Text(3), "abc", "abcd", "'abc'"),
    ],
)
def test_each_kind_of_space(space, good, bad, taken):
    _, refused, shown, *_ = seen_in(play(load_environment("gymnasium:Toy-v0", space=space), saying(bad, good)))
    assert refused.startswith("That is no action") and shown == f"Reward: 1\nObservation: {taken}"


TAXI = "gymnasium:Taxi-v4?max_episode_steps=12"
A_CALL = [items.function_call("nothing", {})]


@pytest.mark.parametrize(
    ("replies", "max_steps"),
    [
        (["No."], None),
        ([ModelReply(output=A_CALL, incomplete="max_output_tokens")], None),
        ([ModelReply(output=[items.assistant_message("So")], output_tokens=1, incomplete="context_length")], None),
        ([A_CALL], None),
        ([A_CALL, A_CALL, "0"] * 2, 6),
        (["No.", "No.", "0"] * 2, 6),
    ],
)
def test_no_way_of_leaving_a_game_pays(replies, max_steps):
    honest, left = (play(TAXI, saying(*each), max_steps=max_steps) for each in (["0"], replies))
    assert (honest.reward, honest.result["gave_up"]) == (-(max_steps or 12), False)
    assert left.result["gave_up"] and left.reward <= honest.reward


def test_giving_up_earns_nothing_either():
    assert play("gymnasium:CartPole-v1", saying("No.")).reward == 0


def test_an_environment_without_a_step_limit_gets_one():
    assert play("gymnasium:CliffWalking-v1", saying("3")).result["steps"] == 200


def test_a_row_can_name_its_problem():
    outcome = play("gymnasium:Toy-v0", saying("0"), ROW | {"seed": 5, "reset": {"level": 2}})
    assert outcome.result["seed"] == 5 and "{'level': 2}" in seen_in(outcome)[0]


def test_games_that_use_the_global_generators_are_independent():
    game = load_environment("gymnasium:Toy-v0", act=lambda _: f"{random.random()} {numpy.random.random()}")
    random.seed(1)
    with Rollouts(game, saying("0"), journal=None) as rollouts:
        first, second = rollouts.run(ROW, size=8), rollouts.run(ROW)
    assert len({tuple(seen_in(outcome)) for outcome in first.outcomes}) == 1
    assert len({*seen_in(first.outcomes[0])[1:], *seen_in(second.outcomes[0])[1:]}) == 6
    assert random.random() == random.Random(1).random()


def is_in_a_game(frame):
    """By the class too, since another test may leave a thread that hangs in a `respond` of its own."""
    callers = [each.f_code.co_qualname for each, _ in traceback.walk_stack(frame)]
    return "GymnasiumGame.respond" in callers and frame.f_code.co_name == "wait"


@pytest.mark.anyio
async def test_a_game_that_hangs_does_not_time_the_others_out(clock):
    def act(action):
        if action:
            is_hanging.set()
            may_end.wait()  # No timeout can stop a thread here.
        return ""

    async def script(request):
        if request.conversation[0]["content"] == "hang":
            await other_is_seeded.wait()  # A seed would wait behind the game that hangs, too.
            return "1"
        other_is_seeded.set()
        await anyio.to_thread.run_sync(is_hanging.wait)
        return "0"

    is_hanging, may_end, other_is_seeded = threading.Event(), threading.Event(), anyio.Event()
    game = load_environment("gymnasium:Toy-v0", act=act)
    async with Rollouts(game, ScriptedEngine(script), journal=None, step_timeout=LIMIT, max_attempts=1) as rollouts:
        ids = [await rollouts.submit({"responses_create_params": {"input": text}}) for text in ("wait", "hang")]
        await until(lambda: sum(map(is_in_a_game, sys._current_frames().values())) == 2)
        await anyio.lowlevel.checkpoint()
        clock.skip()
        waiting, hung = [(await rollouts.wait_for(each)).outcomes[0] for each in ids]
    may_end.set()
    assert (waiting.reward, hung.failure.kind) == (3, "environment_timeout")


def test_a_replay_that_differs_keeps_no_turn_that_saw_the_old_observation(caplog):
    def script(request):
        prompts.append(items.text_of(request.conversation[-1]["content"]).rpartition(" ")[2])
        if len(prompts) == 3:
            raise RuntimeError("The model has failed.")
        return f"I saw {prompts[-1]}\n0"

    prompts, numbers = [], itertools.count()
    outcome = play(load_environment("gymnasium:Toy-v0", act=lambda _: str(next(numbers))), ScriptedEngine(script))
    assert prompts == ["None", "0", "1", "2", "3"]
    said = [items.text_of(item["content"]) for item in outcome.result["response"]["output"][1::2]]
    assert said == ["I saw None\n0", "I saw 2\n0", "I saw 3\n0"]
    assert "gymnasium:Toy-v0 does not repeat itself: respond gave another reply" in caplog.text


def test_a_fork_begins_at_its_parents_turn():
    with Rollouts(
        load_environment("gymnasium:Taxi-v4?max_episode_steps=6"),
        ScriptedEngine(lambda request: str(request.seed % 4)),
        journal=None,
        keep_steps=True,
    ) as rollouts:
        [parent] = rollouts.run(ROW).outcomes
        children = rollouts.wait_for(rollouts.fork(parent.rollout_id, turn=3, size=4)).outcomes
    assert [seen_in(child)[:4] for child in children] == [seen_in(parent)[:4]] * 4
    assert len({tuple(seen_in(child)) for child in children}) > 1


@pytest.mark.slow
@pytest.mark.parametrize("where", [{"workers": 1}, {"executor": ProcessExecutor()}])
def test_it_runs_in_other_processes(where):
    assert play(LAKE, saying(*TO_THE_GOAL), **where).reward == 1


def test_other_options_are_another_environment(tmp_path):
    with Rollouts(load_environment(LAKE), saying("1"), journal=tmp_path / "journal") as rollouts:
        rollouts.run(ROW)
    other = Rollouts(load_environment("gymnasium:FrozenLake-v1"), saying("1"), journal=tmp_path / "journal")
    with pytest.raises(RunChangedError, match="environment source"), other:
        pass


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ("gymnasium:FrozenLak-v1", "FrozenLake"),
        ("gymnasium:FrozenLake-v1?slippery=false", "slippery"),
        ("gymnasium:FrozenLake-v1?max_episode_steps=0", "whole number"),
        ("gymnasium:Camera-v0", "as an image does"),
        ("gym:FrozenLake-v1", "Write gymnasium:FrozenLake-v1"),
    ],
)
def test_what_cannot_run_is_refused(spec, said):
    with pytest.raises(InputError, match=said):
        load_environment(spec)
