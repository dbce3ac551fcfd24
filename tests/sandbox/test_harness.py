"""A harness that takes only a base URL. tests/peers has the real ones."""

import shlex

import pytest

from gym_adapters import ProcessExecutor, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.integrations.harness import Harness
from gym_core import EngineError
from support.harness import row, run_one, tool_outputs
from support.sandboxed import Described, bash, commands, turn_of

pytestmark = pytest.mark.anyio

LOOP = """
import json, os, subprocess, urllib.request
messages = [{"role": "user", "content": os.environ["TASK"]}]
tools = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
while True:
    body = json.dumps({"messages": messages, "tools": tools, "temperature": 0, **SETTINGS}).encode()
    message = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))["choices"][0]["message"]
    messages.append(message)
    if not message.get("tool_calls"):
        break
    for call in message["tool_calls"]:
        output = subprocess.getoutput(json.loads(call["function"]["arguments"])["command"])
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
"""  # noqa: E501


def harness(after="", **settings):
    return type("Loop", (Harness,), {"command": f"python -c {shlex.quote(f'SETTINGS = {settings}{LOOP}')} {after}"})


async def test_its_calls_are_steps_that_a_new_attempt_reuses():
    asked, script = [], commands("echo x >> log; cat log", "echo y >> log")

    def model(request):
        asked.append(request)
        if len(asked) == 3:
            raise EngineError("once")
        return script(request)

    task = row("Mind $(this) 'text'.")
    outcome = await run_one(Described, model, task, agent=harness(), sampling={"temperature": 0.5}, capture_tokens=True)

    assert outcome.result["files"].endswith("seeded\nx\ny\n")
    assert [turn_of(each) for each in asked] == [0, 1, 2, 2]
    assert asked[0].messages[0]["content"] == "Mind $(this) 'text'."
    assert asked[0].params["temperature"] == 0.5 and len(asked[0].params["tools"]) == 1
    [trained] = outcome.training_rows()
    assert trained.untrainable is None and any(trained.token_mask)


async def test_max_steps_ends_it_and_its_files_are_scored():
    outcome = await run_one(Described, commands(*["echo x >> log"] * 9), agent=harness(), max_steps=2)
    assert outcome.result["files"].endswith("seeded\nx\nx\n") and outcome.response.truncated == "max_steps"


@pytest.mark.parametrize(
    ("agent", "said"),
    [
        (type("Idle", (Harness,), {"command": "echo no key"}), "made no model call. Its output ends: no key"),
        (harness("; exit 3"), "ended with code 3"),
        (harness("; exit 134"), "ended with code 134"),
        (harness("; true", logprobs=True), "was refused: logprobs"),
    ],
)
async def test_a_harness_that_breaks_down_is_not_scored(agent, said):
    outcome = await run_one(Described, commands(), agent=agent)
    assert outcome.reward is None and said in outcome.failure.message


async def test_a_command_that_hangs_is_stopped_and_the_episode_goes_on():
    class Impatient(Described):
        async def seed(self):
            await super().seed()
            self.command_timeout = 0.5

        async def verify(self, response):
            self.command_timeout = 60
            return await super().verify(response)

        transient = ("command_timeout",)

    outcome = await run_one(Impatient, commands(bash("exec sleep 600") * 2), agent=harness(), max_attempts=1)
    assert outcome.reward is not None and tool_outputs(outcome) == [""] * 2
    assert outcome.response.output_text == "Done."


async def test_a_killed_harness_is_scored_only_if_it_is_killed_again():
    failures, script = [EngineError("once")], commands("kill -9 -1")

    def model(request):
        if failures:
            raise failures.pop()
        return script(request)

    async with Rollouts(Described, ScriptedEngine(model), journal=None, agent=harness()) as rollouts:
        assert (await rollouts.run(row())).outcomes[0].reward is not None
        assert (rollouts.progress.new_turns, rollouts.progress.reused_turns) == (1, 1)


async def test_it_needs_the_session_in_this_process():
    outcome = await run_one(Described, commands(), agent=harness(), executor=ProcessExecutor())
    assert "leave out --isolate" in outcome.failure.message


async def test_it_runs_in_a_worker():
    here, there = [await run_one(Described, commands(), agent=harness(), workers=each) for each in (None, 1)]
    assert there.reward == here.reward is not None
