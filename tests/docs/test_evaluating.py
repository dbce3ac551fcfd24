"""The examples of the guides to running an evaluation and to sharing an environment."""

import json
import re
import shlex

import pytest

from gym_adapters import Agent, Resources, Rollouts, tool
from gym_adapters.engines import OpenAIEngine, ScriptedEngine
from gym_core import SetupError
from support.chat_server import completion
from support.docs import example, readme_command, shell
from support.harness import bundled, row, run_one
from support.tokens import END, ToyTokenizer, trained_text

LOCAL_URL = "http://127.0.0.1:8000/v1"


def aimed_at(server, command, url=LOCAL_URL):
    assert url in command
    return command.replace(url, server.url)


def test_tables(gym):
    run, export = example("docs/running.md", "--environment blackjack"), example("docs/running.md", "gym eval export")
    assert shell(gym, run + export) == f"Wrote blackjack.csv, with {len(gym.rows('results/blackjack.jsonl'))} rows.\n"
    timeline = gym.folder / "results/blackjack_timeline.jsonl"
    timeline.write_text(timeline.read_text().splitlines(keepends=True)[0])  # As a kill leaves it.
    assert "The run is unfinished" in gym(*shlex.split(export)[1:], "--overwrite").stderr


def test_further_figures(gym):
    printed = shell(gym, example("docs/running.md", "--prices"))
    assert "which cost" in printed and re.search(r"^highest +Tasks", printed, re.MULTILINE)


@pytest.mark.anyio
async def test_rows(gym):
    shell(gym, example("docs/rows.md", "sums.csv"))
    assert [(each["_ng_task_index"], each["expected_count"]) for each in gym.rows("sums.jsonl")] == [(0, 2), (2, 5)]

    exec(example("docs/rows.md", "def run_all"), names := {})
    async with Rollouts(bundled("guess_number")[0], ScriptedEngine(), journal=None) as rollouts:
        await names["run_all"](rollouts, ({"prompt": "Guess."} for _ in range(2)))
        assert rollouts.progress.finished == 2


@pytest.mark.anyio
async def test_a_row_with_a_whole_request(chat_server):
    task = json.loads(example("docs/rows.md", "responses_create_params"))
    outcome = await run_one(bundled("counter")[0], OpenAIEngine(chat_server.url), task)
    [request] = chat_server.requests
    assert (request["messages"][-1]["content"], request["max_tokens"]) == ("Add 2, then 3.", 64)
    assert (outcome.result["expected_count"], outcome.reward) == (5, 0)


def test_seeing(gym):
    printed = shell(gym, example("docs/seeing.md", "gym eval compare"))
    assert "B is lower" in printed and (gym.folder / "a_report.html").exists()
    assert "with 4 rollouts" in shell(gym, example("docs/seeing.md", "gym eval fork"))


def test_a_served_model(gym, chat_server):
    printed = shell(gym, aimed_at(chat_server, example("docs/engines.md", "8000/v1 --output out.jsonl")))
    assert "8 scored, 0 failed" in printed
    assert {request["model"] for request in chat_server.requests} == {"tiny"}


def test_a_hosted_model(gym, chat_server, monkeypatch):
    chat_server.key, chat_server.models = "the-key", ["another", "gpt-4o-mini"]
    monkeypatch.setenv("GYM_MODEL_API_KEY", chat_server.key)
    command = aimed_at(chat_server, example("docs/engines.md", "hosted.jsonl"), "https://api.openai.com/v1")
    assert "8 scored, 0 failed" in shell(gym, command)
    assert {request["model"] for request in chat_server.requests} == {"gpt-4o-mini"}


@pytest.mark.anyio
async def test_an_image_from_a_tool(chat_server):
    exec(example("docs/engines.md", "def screenshot"), names := {"tool": tool})

    class Browser(Resources):
        screenshot = names["screenshot"]

        def png_base64(self):
            return "AAAA"

        def verify(self, response):
            return 1

    call = {"id": "a", "type": "function", "function": {"name": "screenshot", "arguments": "{}"}}
    chat_server.reply = lambda body: completion("Done." if len(body["messages"]) > 1 else {"tool_calls": [call]})
    await run_one(Browser, OpenAIEngine(chat_server.url))
    *_, result, shown = chat_server.requests[-1]["messages"]
    assert result["role"] == "tool" and "The login page." in result["content"]
    assert (shown["role"], shown["content"][-1]["image_url"]["url"]) == ("user", "data:image/png;base64,AAAA")


def test_script(gym):
    (gym.folder / "script.py").write_text(example("docs/engines.md", "def script"))
    assert gym.json(*readme_command(gym), "--model", "script.py:script")["mean_reward"] == 1


@pytest.mark.anyio
async def test_own_engine():
    exec(example("docs/engines.md", "class Shouting"), names := {})
    task = row("Count to 3.", initial_count=0, expected_count=3)
    outcome = await run_one(bundled("counter")[0], names["Shouting"](), task)
    assert outcome.response.output_text == "COUNT TO 3."


@pytest.mark.anyio
async def test_own_token_engine():
    class Model:
        version = 7

        async def generate(self, prompt_ids, max_tokens):
            for token in [*b"hello", END][:max_tokens]:
                yield token, -1.0, token == END

    names = {"my_model": Model()}
    exec(example("docs/engines.md", "class Mine"), names)
    counter = bundled("counter")[0]
    for limit, said in ((9, "hello¶"), (2, "he")):
        engine, task = names["Mine"](ToyTokenizer()), row(initial_count=0, expected_count=0)
        [only] = (await run_one(counter, engine, task, sampling={"max_output_tokens": limit})).training_rows()
        assert (trained_text(only), only.weight_version_spans[0].version) == (said, 7)


def settings_sent_to(server):
    return [(request["top_k"], request["chat_template_kwargs"]) for request in server.requests]


def test_sampling_flags(gym, chat_server):
    shell(gym, aimed_at(chat_server, example("docs/sampling.md", "--top-k")))
    first, *others = settings_sent_to(chat_server)
    assert first == (20, {"enable_thinking": False}) and all(each == first for each in others)


@pytest.mark.anyio
async def test_both_forms_of_a_row_s_settings(chat_server):
    for line in example("docs/sampling.md", '"metadata"').splitlines():
        task = json.loads(line) | {"initial_count": 0, "expected_count": 0}
        await run_one(bundled("counter")[0], OpenAIEngine(chat_server.url), task)
    assert settings_sent_to(chat_server) == [(20, {"enable_thinking": False})] * 2


def test_a_stopped_run_is_finished_from_its_saved_turns(gym):
    stopped, finishing = example("docs/recovery.md", "--max-tokens-total").splitlines()
    assert gym.json(*shlex.split(stopped)[1:], status=1)["error"]["code"] == "budget"
    printed = shell(gym, finishing)
    assert "8 scored, 0 failed" in printed and re.search(r"^Recovery +spared [1-9]", printed, re.MULTILINE)


def test_onboarding_and_the_example_manifest(gym):
    shell(gym, example("docs/onboarding.md", "gym env init"))
    server = gym.folder / "resources_servers/totals"
    code, found, _ = (server / "app.py").read_text().partition("VERIFIER_FIXTURE =")
    assert found
    (server / "app.py").write_text(code + example("docs/onboarding.md", "VERIFIER_FIXTURE ="))
    with (server / "tests/verifier_cases.jsonl").open("a") as cases:
        cases.write(example("docs/onboarding.md", "in two steps"))
    assert len(gym.json("env", "test", "totals")["cases"]) == 4

    gym("env", "init", "--benchmark", "sums", "--domain", "math")
    sums = gym.folder / "benchmarks/sums"
    (sums / "manifest.yaml").write_text(example("docs/manifests.md", "integration_profile"))
    (sums / "config.yaml").write_text(example("docs/manifests.md", "config_paths"))
    (sums / "data/example.jsonl").rename(sums / "data/test.jsonl")
    assert gym.json("env", "validate", "sums", "--strict")["ok"]


def test_trust(gym):
    printed = shell(gym, example("docs/trust.md", "gym env certify"))
    assert printed.splitlines()[-1].split()[:3] == ["totals", "environment", "validated"]


@pytest.mark.anyio
async def test_an_agent_s_unmet_needs_are_refused_by_name(chat_server):
    exec(example("docs/trust.md", "class Reviewer"), names := {"Agent": Agent})

    class Reviewer(names["Reviewer"]):
        async def run(self, episode):
            await episode.model()

    with pytest.raises(SetupError) as refused:
        await run_one(bundled("counter")[0], OpenAIEngine(chat_server.url), agent=Reviewer)
    assert all(need in str(refused.value) for need in ("tool:bash", "sandbox:docker", "token_ids"))
