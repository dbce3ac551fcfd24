"""What an environment's author can count on."""

import json
import math
import sys
import threading
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field

from gym_adapters import Agent, Resources, Rollouts, ToolError, tool
from gym_adapters.engines import ScriptedEngine
from gym_core import DeclarationError, EngineError, ModelReply
from support.clock import LIMIT
from support.harness import in_turn, row, run_one, tool_outputs
from support.world import tool_call

pytestmark = pytest.mark.anyio


class Scored(Resources):
    def verify(self, response):
        return 1


def failing_once_at(turn, *replies):
    """Forces a recovery in the middle of the episode."""
    script, failed = in_turn(*replies), []

    async def flaky(request):
        if sum(message["role"] == "assistant" for message in request.messages) == turn and not failed:
            failed.append(True)
            raise EngineError("down")
        return await script(request)

    return flaky


@pytest.mark.parametrize(
    ("base", "body", "said"),
    [
        (Resources, {"checkpoint_mode": "exproted"}, "Did you mean 'exported'?"),
        (Resources, {"checkpoint_verify": "Replay"}, "Did you mean 'replay'?"),
        (Resources, {"checkpoint_mod": "exported"}, "Did you mean 'checkpoint_mode'?"),
        (Resources, {"verify": tool(lambda self: 1)}, "cannot be a tool"),
        (Resources, {"f": tool(lambda self, *values: 1)}, "by name"),
        (Agent, {"checkpoint_mode": "stateless"}, "'restart_only', 'exported'"),
        (Agent, {"run": lambda self, episode: ""}, "async def"),
    ],
)
def test_wrong_declaration_fails_when_the_class_is_defined(base, body, said):
    with pytest.raises(DeclarationError) as error:
        type("Wrong", (base,), body)
    assert said in str(error.value)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"checkpoint_mode": "exported"}, "nothing to save"),
        ({"checkpoint_mode": "stateless", "__annotations__": {"state": BaseModel}}, "would lose"),
        ({"__annotations__": {"state": dict}}, "pydantic model"),
        ({"export_state": lambda self: 1}, "both export_state and restore_state"),
    ],
)
def test_incomplete_class_is_refused_when_it_is_used(body, said):
    with pytest.raises(DeclarationError, match=said):
        Rollouts(type("Incomplete", (Scored,), body), ScriptedEngine(), journal=None)


async def test_tool_schema_comes_from_the_signature_and_mistakes_go_back_to_the_model():
    class Shop(Scored):
        @tool
        def buy(self, item: Literal["tea", "jam"], json: int = 1):
            """Buy something."""
            if json > 5:
                raise ToolError("Out of stock.")
            return {"item": item, "count": json}

        @tool
        async def greet(self):
            return 'say "hi"'

    unparseable = {"tool_calls": [{"function": {"name": "buy", "arguments": "{oops"}}]}
    calls = [tool_call("buy", item="tea"), tool_call("buy", item="tea", json=9), tool_call("buy", item="gin")]
    script = in_turn(*calls, tool_call("verify"), unparseable, tool_call("greet"), "Bye.")

    outputs = tool_outputs(await run_one(Shop, script))

    assert outputs[:2] == ['{"item":"tea","count":1}', '{"error":"Out of stock."}']
    assert "Invalid tool call arguments: item" in outputs[2]
    assert "Unknown tool 'verify'" in outputs[3]
    assert "Invalid tool call arguments" in outputs[4]
    assert outputs[5] == 'say "hi"'
    schema = script.requests[0].params["tools"][0]
    assert (schema["name"], schema["description"], schema["parameters"]["required"]) == (
        "buy",
        "Buy something.",
        ["item"],
    )
    assert schema["parameters"]["properties"]["item"]["enum"] == ["tea", "jam"]


@pytest.mark.parametrize(
    ("reply", "truncated"),
    [
        (ModelReply.from_message(tool_call("f"), incomplete="max_output_tokens"), "max_output_tokens"),
        (ModelReply.from_message("So", incomplete="context_length"), "context_length"),
        (ModelReply(), "empty_output"),
        (ModelReply.from_message({"reasoning_content": "Hmm."}), "incomplete_reasoning"),
    ],
)
async def test_stock_agent_stops_early_and_is_still_scored(reply, truncated):
    outcome = await run_one(Scored, in_turn(reply))
    assert (outcome.reward, outcome.response["status"], outcome.response.truncated) == (1, "incomplete", truncated)
    assert tool_outputs(outcome) == []


async def test_max_steps_stops_after_the_tools_ran_and_usage_is_summed():
    script = in_turn(*[ModelReply.from_message(tool_call("f"), input_tokens=10, output_tokens=3)] * 5)
    outcome = await run_one(Scored, script, max_steps=2)
    assert (len(script.requests), len(tool_outputs(outcome)), outcome.response.truncated) == (2, 2, "max_steps")
    assert outcome.response["usage"]["total_tokens"] == 26


async def test_text_game_gets_an_opening_and_plays_replies_that_were_cut_short():
    class Echo(Scored):
        def seed(self):
            return "Your move."

        def respond(self, message):
            return message.upper(), message == "b"

    script = in_turn(*(ModelReply.from_message(text, incomplete="max_output_tokens") for text in "ab"))
    outcome = await run_one(Echo, script)
    assert [message["content"] for message in script.requests[1].messages] == ["Go.", "Your move.", "a", "A"]
    assert (outcome.response.output[-1]["content"], outcome.response.truncated) == ("B", None)


async def test_group_shares_its_random_numbers_and_the_next_group_does_not():
    class Dice(Resources):
        def verify(self, response):
            return self.rng.random()

    async with Rollouts(Dice, ScriptedEngine(), journal=None) as rollouts:
        for _ in range(2):
            await rollouts.submit(row(), size=3)
        first, second = ({outcome.reward for outcome in group.outcomes} for group in await rollouts.take(2))
    assert len(first) == len(second) == 1
    assert first != second


async def test_repeated_step_gets_the_same_key_and_numbers_on_a_new_instance():
    seen = []

    class Flaky(Scored):
        @tool
        def act(self):
            seen.append((self.idempotency_key, self.rng.random(), self))
            if len(seen) == 1:
                raise ConnectionError

    await run_one(Flaky, in_turn(tool_call("act"), tool_call("act"), "."))
    (key, number, instance), again, following = seen
    assert again[:2] == (key, number)
    assert again[2] is not instance
    assert following[0] != key
    assert following[1] != number


class Rich(BaseModel):
    best: float = -math.inf
    odd: float = math.nan
    large: int = Field(default=2**80, alias="Large")
    cells: dict[int, tuple[int, int]] = {}
    seen: set[str] = set()
    loose: Any = None


async def test_state_comes_back_exactly():
    class Board(Resources):
        checkpoint_mode = "exported"
        state: "Rich"

        @tool
        def place(self):
            self.state.cells[len(self.state.cells)] = (1, 2)
            self.state.seen.add("é\u2028")
            self.state.large += 1

        def verify(self, response):
            return {"reward": True, "state": repr(self.state)}

    replies = (tool_call("place"), tool_call("place"), ".")
    recovered, unbroken = await run_one(Board, failing_once_at(1, *replies)), await run_one(Board, in_turn(*replies))
    assert recovered.result == unbroken.result
    assert "best=-inf" in recovered.result["state"]


async def test_state_that_would_come_back_changed_is_refused_by_field():
    class Lossy(Scored):
        checkpoint_mode = "exported"
        state: Rich

        def seed(self):
            self.state.loose = {1: (2, 3)}

    assert "state.loose is {1: (2, 3)}" in (await run_one(Lossy, in_turn("."))).failure.message


@pytest.mark.parametrize("snapshots_survive", [True, False])
async def test_outside_state_uses_the_hooks_and_a_lost_snapshot_means_a_new_seed(snapshots_survive):
    snapshots, events = [], []

    class Sandbox(Resources):
        checkpoint_mode = "exported"

        def seed(self):
            events.append("seed")
            self.files = []

        @tool
        def write(self):
            self.files.append("file")

        def export_state(self):
            snapshots.append(list(self.files))
            return {"snapshot": len(snapshots) - 1}

        async def restore_state(self, saved):
            self.files = list((snapshots if snapshots_survive else [])[saved["snapshot"]])

        def verify(self, response):
            return len(self.files)

        def close(self):
            events.append("close")

    assert (await run_one(Sandbox, failing_once_at(1, tool_call("write"), tool_call("write"), "."))).reward == 2
    assert events == (["seed", "close", "close"] if snapshots_survive else ["seed", "close", "close", "seed", "close"])


def hang(clock):
    clock.skip()
    threading.Event().wait(30)


@pytest.mark.parametrize(
    ("verify", "kind"),
    [
        (lambda *_: 1 / 0, "environment_error"),
        (lambda *_: sys.exit(3), "environment_error"),
        (hang, "environment_timeout"),
        *((lambda *_, value=value: value, "invalid_reward") for value in (None, math.nan, math.inf, "1", [1], {})),
    ],
)
async def test_bad_verifier_fails_one_rollout_with_no_reward_and_closes_it(verify, kind, clock):
    closed, script = [], in_turn(".")

    class Fragile(Resources):
        def verify(self, response):
            return verify(clock) if self.task["bad"] else 1.0

        def close(self):
            closed.append(self.task["bad"])

    async with Rollouts(Fragile, ScriptedEngine(script), journal=None, concurrency=1, step_timeout=LIMIT) as rollouts:
        for bad in (True, False):
            await rollouts.submit(row(bad=bad))
        bad, good = (group.outcomes[0] for group in await rollouts.take(2))
    assert (good.reward, bad.reward, bad.failure.kind, bad.failure.terminal) == (1.0, None, kind, True)
    assert len(script.requests) == 2
    assert sorted(closed) == [False, True, True]


async def test_hung_tool_is_abandoned_and_its_state_is_never_saved(clock):
    class Count(BaseModel):
        value: int = 0

    calls = []

    class Slow(Resources):
        checkpoint_mode = "exported"
        state: Count

        @tool
        async def add(self):
            self.state.value += 1
            calls.append(self.state.value)
            if len(calls) == 1:
                await clock.hang()

        def verify(self, response):
            return self.state.value

    assert (await run_one(Slow, in_turn(tool_call("add"), "."), step_timeout=LIMIT)).reward == 1
    assert calls == [1, 1]


async def test_judge_that_fails_is_never_a_reward_even_if_the_verifier_catches_it(tmp_path):
    class Judged(Resources):
        async def verify(self, response):
            try:
                return json.loads(await self.judge("grader", response.output_text))
            except Exception:
                return 0.0

    async def down(request):
        raise EngineError("500")

    script, options = in_turn("An answer."), {"journal": tmp_path / "j", "allow_changes": True}
    failure = (await run_one(Judged, script, judges={"grader": ScriptedEngine(down)}, **options)).failure
    assert (failure.kind, failure.terminal) == ("judge_failed", False)
    assert (await run_one(Judged, script, judges={"grader": ScriptedEngine(in_turn("0.5"))}, **options)).reward == 0.5
    assert len(script.requests) == 1


async def test_timeout_is_never_a_reward_and_a_slow_judge_is_not_the_environments_fault(clock):
    class Careless(Resources):
        async def verify(self, response):
            try:
                await (self.judge("grader", "?") if self.task["judged"] else clock.hang())
            except BaseException:
                return 0.0

    async def slow(request):
        await clock.hang()

    options = {"judges": {"grader": ScriptedEngine(slow)}, "step_timeout": LIMIT, "max_attempts": 1}
    for judged, kind in ((False, "environment_timeout"), (True, "judge_failed")):
        assert (await run_one(Careless, in_turn("."), row(judged=judged), **options)).failure.kind == kind


async def test_attribute_that_a_recovery_would_lose_is_warned_of(caplog):
    class Leaky(Scored):
        checkpoint_mode = "stateless"

        def seed(self):
            self.won = True

    await run_one(Leaky, in_turn("."))
    [warning] = caplog.messages
    assert warning.startswith("Leaky changes self.won")


@pytest.mark.parametrize(("said", "kind"), [("judge_failed", "judge_failed"), ("sandbox_lost", "resources_error")])
async def test_a_verdict_that_names_a_failure_in_nemo_gym_s_way_is_not_scored(said, kind):
    class Ported(Resources):
        def verify(self, response):
            return {"reward": 0, "_ng_failure_class": said, "failure_reason": "No answer."}

    async with Rollouts(Ported, ScriptedEngine(in_turn(".")), journal=None, max_attempts=1) as rollouts:
        [outcome] = (await rollouts.run(row())).outcomes
    assert (outcome.reward, outcome.failure.kind) == (None, kind)
    assert f"reported {said}: No answer." in outcome.failure.message
