import json
import re

import pytest

from gym_adapters import Rollouts
from gym_adapters.engines import ScriptedEngine
from support.command import read_jsonl
from support.harness import bundled, in_turn, row, run_one, tool_outputs
from support.world import tool_call

pytestmark = pytest.mark.anyio


async def rewards(name, script, repeats=1):
    resources, rows = bundled(name)
    async with Rollouts(resources, ScriptedEngine(script), journal=None) as rollouts:
        for task in read_jsonl(rows) * repeats:
            await rollouts.submit(task)
        return [group.outcomes[0].reward for group in await rollouts.take(1000)]


async def test_counter_rewards_following_the_instructions():
    async def obey(request):
        amounts = re.findall(r"\d+", request.messages[0]["content"])[len(request.messages) // 2 :]
        return tool_call("increment_counter", count=int(amounts[0])) if amounts else "Done."

    assert set(await rewards("counter", obey)) == {1}
    assert set(await rewards("counter", in_turn("Done."))) == {0}


async def test_guess_number_is_always_won_by_bisection():
    async def bisect(request):
        low, high = 1, 10
        for message in request.messages[4:]:
            guess = (low + high) // 2
            low, high = (
                guess + 1 if "low" in message["content"] else low,
                guess - 1 if "high" in message["content"] else high,
            )
        return f"I guess {(low + high) // 2}."

    assert set(await rewards("guess_number", bisect, repeats=4)) == {1}
    assert set(await rewards("guess_number", lambda request: "No idea.")) == {0}


async def test_blackjack_has_wins_draws_and_losses_and_always_hitting_busts():
    assert set(await rewards("blackjack", lambda request: "Stand.", repeats=20)) == {-1, 0, 1}
    assert set(await rewards("blackjack", lambda request: "Hit!")) == {-1}


GSM8K = bundled("gsm8k")[0]


@pytest.mark.parametrize(
    ("said", "reward"),
    [("3 + 4... #### $1,250.00 in 2 days", 1), ("First 7, so 2000-1250.", 1), ("-1250", 0), ("#### 12500", 0), ("", 0)],
)
async def test_gsm8k_reads_the_final_number(said, reward):
    assert (await run_one(GSM8K, in_turn(said), row(expected_answer="1250"))).reward == reward


async def test_calculator_does_arithmetic_and_nothing_else():
    expressions = ["(16 - 3) * 2", "0.1 + 0.2", "1/0", "9**9**9", "(-1)**.5", "__import__('os')", "(" * 5000]
    script = in_turn(*(tool_call("calculator", expression=expression) for expression in expressions), "0")
    outputs = tool_outputs(await run_one(GSM8K, script, row(expected_answer=0)))
    assert outputs[:2] == ["26", "0.3"]
    assert all("error" in json.loads(output) for output in outputs[2:])
