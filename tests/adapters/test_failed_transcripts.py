"""What a failure keeps: its task, and the steps that its last attempt really took."""

import json

import anyio
import pytest

from gym_adapters import Agent, Resources, Rollouts, tool
from gym_adapters.engines import ScriptedEngine
from gym_core import EngineError, Outcome, items
from gym_core.rollout.results import output_row
from support.harness import in_turn, row, run_one

pytestmark = pytest.mark.anyio


class Adder(Resources):
    @tool
    def add(self, count: int) -> str:
        return f"added {10 // count}"

    def verify(self, response):
        raise KeyError("answer")


def call(count):
    return items.function_call("add", {"count": count})


def line_of(outcome):
    return output_row(Outcome("0-0", failure=outcome.failure, unfinished=outcome.unfinished), "Adder")


def said_in(outcome):
    output = line_of(outcome)["_gym_transcript"]["output"]
    return [each.get("arguments") or each.get("output") or items.text_of(each.get("content")) for each in output]


async def test_a_failure_has_its_task_and_its_steps_and_nothing_of_a_result(tmp_path):
    task = row("Add.", reward=1.0, response="a field of the task")
    script = in_turn([call(1)], [call(2), call(2), call(0), call(5)])
    outcome = await run_one(Adder, script, task, journal=tmp_path / "journal")

    one, two = '{"count":1}', '{"count":2}'
    assert said_in(outcome) == [one, "added 10", two, two, '{"count":0}', '{"count":5}', "added 5", "added 5"]
    line = line_of(outcome)
    output = line["_gym_transcript"]["output"]
    assert [each["call_id"] for each in output[6:]] == [each["call_id"] for each in output[2:4]]
    assert (line["_gym_task"]["reward"], line["_gym_task"]["responses_create_params"]["tools"][0]["name"]) == (1, "add")
    assert not {"reward", "response", "responses_create_params"} & line.keys()
    assert (outcome.result, outcome.reward, outcome.training_rows()) == (None, None, [])
    assert line_of(await run_one(Adder, script, task, journal=tmp_path / "journal")) == line


async def test_the_steps_of_an_earlier_attempt_are_not_shown():
    replies = iter(["first", "second"])

    class Varying(Adder):
        @tool
        def add(self, count: int) -> str:
            return next(replies)

    def script(request):
        last = request.conversation[-1]
        return f"I read {last['output']}." if "output" in last else [call(1)]

    outcome = await run_one(Varying, script)
    assert (outcome.failure.stage, said_in(outcome)) == ("verification", ['{"count":1}', "second", "I read second."])


@pytest.mark.parametrize("is_durable", [True, False])
async def test_a_loop_that_changes_a_reply_does_not_change_the_saved_one(tmp_path, is_durable):
    class Changing(Agent):
        async def run(self, episode):
            response = await episode.model(episode.input)
            seen.append(response.output_text)
            response.output[0]["content"][0]["text"] = "changed"
            raise RuntimeError("after the change")

    seen, script = [], in_turn("As it was sampled.")
    outcome = await run_one(Adder, script, agent=Changing, journal=tmp_path / "journal" if is_durable else None)
    assert (seen, len(script.requests)) == (["As it was sampled."] * 2, 1)
    assert said_in(outcome)[0] == "As it was sampled."


async def test_what_an_agent_does_and_adds_itself_is_shown():
    class Hinting(Agent):
        async def run(self, episode):
            await episode.model("On the side.")
            await episode.call_tool("add", {"count": 5})
            conversation = episode.input + "A hint."
            conversation += (await episode.model(conversation)).output
            await episode.model(conversation + "Again.")

    def script(request):
        asked = items.text_of(request.conversation[-1]["content"])
        if asked == "Again.":
            raise EngineError("no")
        return f"Heard: {asked}"

    outcome = await run_one(Adder, script, agent=Hinting, max_attempts=1)
    assert said_in(outcome) == ["Heard: On the side.", '{"count":5}', "added 2", "A hint.", "Heard: A hint.", "Again."]


async def test_the_answer_that_a_verifier_failed_on_is_shown_even_if_the_agent_made_it():
    class Shouting(Agent):
        async def run(self, episode):
            return (await episode.model(episode.input)).output_text.upper()

    assert said_in(await run_one(Adder, in_turn("four"), agent=Shouting)) == ["four", "FOUR"]


async def test_a_game_keeps_its_opening_its_observations_and_the_rewards_of_its_turns():
    class Game(Resources):
        def seed(self):
            return "Begin."

        def respond(self, message):
            self.reward_turn(1 / int(message))
            return "Go on.", False

        def verify(self, response):
            return 0

    outcome = await run_one(Game, in_turn("2", "4", "0"))
    assert said_in(outcome) == ["Begin.", "2", "Go on.", "4", "Go on.", "0"]
    assert [turn.get("reward") for turn in line_of(outcome)["_gym_transcript"]["_gym_turns"]] == [0.5, 0.25, None]


async def test_a_failed_seed_leaves_only_the_task():
    class Unseeded(Adder):
        def seed(self):
            raise OSError("no")

    assert (await run_one(Unseeded, in_turn(), row(n=1))).unfinished == {"_gym_task": row(n=1)}


def test_a_failure_that_an_earlier_release_stored_still_has_its_line():
    stored = json.dumps({"failure": {"kind": "model_error", "message": "No."}}).encode()
    line = output_row(Outcome.from_bytes("3-1", stored), "Adder")
    assert line["_ng_failure_message"] == "No." and not any(name.startswith("_gym_") for name in line)


async def test_a_failure_is_kept_if_the_run_is_left_while_its_session_closes():
    class SlowToClose(Adder):
        async def close(self):
            is_closing.set()
            await is_leaving.wait()
            await anyio.wait_all_tasks_blocked()

    is_closing, is_leaving, ended = anyio.Event(), anyio.Event(), []
    engine = ScriptedEngine(in_turn([call(1)], "Done."))
    async with Rollouts(SlowToClose, engine, journal=None, max_attempts=1, on_outcome=ended.append) as rollouts:
        await rollouts.submit(row())
        await is_closing.wait()
        is_leaving.set()
    assert list(map(said_in, ended)) == [['{"count":1}', "added 10", "Done."]]
