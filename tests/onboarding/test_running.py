"""Running and serving workloads by name."""

import json
import os
import shlex
import signal
import zipfile
from pathlib import Path

import httpx
import pytest

from support.command import wait_for
from support.files import edit

APP, CONFIG = Path("resources_servers/demo/app.py"), Path("benchmarks/demo/config.yaml")
SCORING = "float(response.output_text.strip() == self.task.expected_answer)"
RUN = ["eval", "run", "--benchmark", "demo", "--engine", "scripted", "--output", "out.jsonl"]


def test_it_composes_from_the_config_and_needs_no_manifest(quick, gym):
    quick("env", "init", "--benchmark", "demo")
    edit(APP, SCORING, "self.settings['bonus']['points']")
    edit(CONFIG, "      datasets:", "      bonus: {points: '${oc.decode:${oc.env:POINTS}}'}\n      datasets:")
    edit(CONFIG, "type: benchmark", "type: benchmark\n        num_repeats: 3")
    edit("benchmarks/demo/manifest.yaml", "resources_server: demo", "resources_server: counter")
    edit("benchmarks/demo/prompt.yaml", "user:", "system: Be {{brief}}.\nuser:")

    summary = gym.json(*RUN, env={"POINTS": "0.25"})
    assert (summary["mean_reward"], summary["scored"]) == (0.25, 3)
    [system, user] = gym.rows()[0]["responses_create_params"]["input"]
    assert (system["content"], user["content"][:14]) == ("Be {brief}.", "What is 6 x 7?")
    assert "POINTS" in gym(*RUN, status=1).stderr
    edit("benchmarks/demo/prompt.yaml", "brief", "long")
    assert "Changed: input" in gym(*RUN, env={"POINTS": "0.25"}, status=1).stderr

    Path("benchmarks/demo/manifest.yaml").unlink()
    assert gym.json(*RUN, "--overwrite", env={"POINTS": "1"})["mean_reward"] == 1


OWN_AGENT = """
from gym_adapters import Agent, Resources

class Harness(Agent):
    async def run(self, episode):
        return await episode.step("harness", lambda task: task["expected_answer"], episode.task)

class OwnScore(Resources):
    def verify(self, response):
        return len(response.output_text) / 10
"""

SECOND_ROUND = """
async def run_rollout_collection(collector, config):
    for index, row in collector.rows():
        [first] = await collector.run(index, row)
        await collector.run(100 + index, row | {"expected_answer": "x" * config["length"], "earlier": first.reward})
"""


def test_an_outside_harness_that_scores_itself_under_a_driver_with_two_rounds(quick, gym):
    quick("env", "init", "--benchmark", "demo", "--profile", "external-agent-loop")
    Path("responses_api_agents/demo_agent/app.py").write_text(OWN_AGENT)
    Path("rounds.py").write_text(SECOND_ROUND)
    dataset = "{name: d, type: benchmark, jsonl_fpath: benchmarks/demo/data/example.jsonl, prepare_script: p.py}"
    CONFIG.write_text(
        f"a: {{responses_api_agents: {{demo_agent: {{entrypoint: app.py, datasets: [{dataset}]}}}}}}\n"
        "rollout_collection_driver: rounds:run_rollout_collection\nlength: 5\n"
    )
    for _ in range(2):
        assert gym.json(*RUN)["rollouts"] == 2
        assert [(row["_ng_task_index"], row["reward"], row.get("earlier")) for row in gym.rows()] == [
            (0, 0.2, None),
            (100, 0.5, 0.2),
        ]
    edit("rounds.py", '"length"', '"width"')
    assert "driver raised KeyError: 'width' (rounds.py, line 5)" in gym(*RUN, "--allow-changes", status=1).stderr


@pytest.mark.slow
def test_a_server_s_own_dependencies_are_built_once_and_used_by_test_and_run(quick, gym, tmp_path_factory):
    quick("env", "init", "--benchmark", "demo")
    with zipfile.ZipFile(APP.with_name("only_here-1.0-py3-none-any.whl"), "w") as wheel:
        wheel.writestr("only_here.py", "def same(a, b): return float(a == b)")
        wheel.writestr("only_here-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: only-here\nVersion: 1.0\n")
        wheel.writestr(
            "only_here-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("only_here-1.0.dist-info/RECORD", "")
    cache = tmp_path_factory.mktemp("cache")
    env, needs = {"XDG_CACHE_HOME": str(cache), "UV_OFFLINE": "1"}, APP.with_name("requirements.txt")
    needs.write_text("gym-core[local]\npydantic>=2  # here already\nabsent; python_version < '3'\n")
    gym("env", "test", "demo", env=env)
    assert not any(cache.iterdir())

    edit(APP, SCORING, "__import__('only_here').same(response.output_text, self.task.expected_answer)")
    needs.write_text("./only_here-1.0-py3-none-any.whl\n")
    assert ["Building" in gym("env", "test", "demo", env=env).stderr for _ in range(2)] == [True, False]
    assert gym.json(*RUN, env=env)["scored"] == 1
    needs.write_text("./no-such-0.1-py3-none-any.whl\n")
    assert "cannot be installed" in gym("env", "test", "demo", env=env, status=1).stderr


def is_up(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


@pytest.mark.parametrize(
    ("flow", "ending"), [("legacy", signal.SIGTERM), ("typed", signal.SIGKILL), ("typed", "a server dies")]
)
def test_start_serves_the_same_composition_and_stops_it_all(quick, gym, flow, ending):
    quick("env", "init", "--benchmark", "demo", "--stateful", "--profile", "custom-gym-agent-loop")
    edit(
        "responses_api_agents/demo_agent/app.py",
        "return await",
        "await episode.call_tool('add', {'amount': 42})\n        return 'Done.'\n        await",
    )
    if flow == "typed":
        edit(
            CONFIG,
            "    legacy_agent:\n",
            "    single_agent_turn:\n      resources_server: {type: resources_servers, name: demo_resources_server}\n",
        )
    process = gym.start("env", "start", "demo", "--engine", "scripted", "--json")
    started = json.loads(process.stdout.readline() or process.stderr.read())
    assert gym.json(*shlex.split(started["command"])[1:])["mean_reward"] == 1

    if ending == "a server dies":
        os.kill(started["pids"]["agent"], signal.SIGKILL)
        assert "The agent server has ended" in gym.finish(process, 1).stderr
    else:
        process.send_signal(ending)
        assert process.wait(60) == (143 if ending == signal.SIGTERM else -9)
    wait_for(lambda: not any(map(is_up, started["urls"].values())))


def test_a_continued_run_notices_settings_and_helpers_that_are_reached_indirectly(quick, gym):
    quick("env", "init", "--benchmark", "demo")
    APP.with_name("near.py").write_text("NEAR = 1")
    APP.with_name("far.py").write_text("FAR = 1")
    edit(APP, "import Path", "import Path\nfrom .near import NEAR\nfrom resources_servers.demo.far import FAR")
    edit(APP, SCORING, "self.settings['value'] * NEAR * FAR")
    edit(CONFIG, "      datasets:", "      value: ${points}\n      datasets:")
    CONFIG.write_text(CONFIG.read_text() + "points: 5\n")

    assert gym.json(*RUN)["mean_reward"] == 5
    assert "5" in quick("env", "test", "demo", status=1).stderr
    edit(CONFIG, "points: 5", "points: 7")
    APP.with_name("far.py").write_text("FAR = 2")
    refusal = gym(*RUN, status=1).stderr
    assert "environment settings" in refusal and "environment source" in refusal


def test_helpers_of_one_name_are_refused_and_not_mixed_up(quick, gym):
    quick("env", "init", "--benchmark", "demo", "--profile", "custom-gym-agent-loop")
    for app in (APP, Path("responses_api_agents/demo_agent/app.py")):
        app.with_name("utils.py").write_text("")
        app.write_text(app.read_text() + "\nimport utils\n")
    assert "Rename one of them" in gym(*RUN, status=1).stderr


def test_a_driver_s_own_rollouts_outlast_allowed_changes(quick, gym):
    quick("env", "init", "--benchmark", "demo", "--profile", "external-rollout-driver")
    Path("benchmarks/demo/rollout_driver.py").write_text(SECOND_ROUND)
    CONFIG.write_text(CONFIG.read_text() + "base: 2\nlength: ${base}\n")
    gym(*RUN)
    edit("benchmarks/demo/rollout_driver.py", '"x"', '"y"')
    assert "driver source" in gym(*RUN, status=1).stderr
    assert gym.json(*RUN, "--allow-changes")["scored"] == 2
    assert [row["expected_answer"] for row in gym.rows()] == ["42", "yy"]
    assert "dropped" not in gym(*RUN).stderr


@pytest.mark.parametrize(
    ("file", "old", "new", "command", "said"),
    [
        (
            CONFIG,
            "type: responses_api_models",
            "type: responses_api_model",
            "validate",
            "Write `type: responses_api_models`",
        ),
        (CONFIG, "      model_server:", "      max_steps: 0\n      model_server:", "validate", "a whole number from 1"),
        (APP, "VERIFIER_FIXTURE =", "class Strict(Demo): ...\nVERIFIER_FIXTURE =", "test", "a run uses Strict"),
    ],
    ids=range(3),
)
def test_what_cannot_run_as_written_does_not_pass(quick, file, old, new, command, said):
    quick("env", "init", "--benchmark", "demo")
    Path("benchmarks/alias").symlink_to("demo")
    edit(file, old, new)
    assert said in quick("env", command, "demo", status=1).stderr


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("prompt.yaml", None, "user: Question #1 is {question}", "as a comment"),
        ("prompt.yaml", None, 'user: "{question} in \\boxed{{}}"', "control character"),
        ("prompt.yaml", None, "user: Say {{question}}", "uses no field"),
        ("config.yaml", "type: benchmark", "type: benchmark\n        num_repeat: 3", "Did you mean 'num_repeats'"),
        ("config.yaml", "config_paths", "config_path", "Did you mean 'config_paths'"),
        ("config.yaml", "demo/prepare.py", "first/prepare.py", "demo/prepare.py is not used"),
    ],
    ids=range(6),
)
def test_slips_that_would_change_a_run_in_silence_fail_a_strict_validation(quick, file, old, new, said):
    for name in ("first", "demo"):
        quick("env", "init", "--benchmark", name)
    path = Path("benchmarks/demo", file)
    edit(path, old or path.read_text(), new)
    assert said in quick("env", "validate", "demo", "--strict", status=1).stderr
