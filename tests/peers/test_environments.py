"""Real, unmodified environments of other libraries: killed in mid-episode, and compared with playing them directly."""

import itertools
import json
import os
import random
import re
import shlex
import subprocess

import gymnasium
import pytest
import textarena
from websockets.sync.client import connect

from gym_adapters import Agent, Rollouts, load_environment
from gym_adapters.engines import ScriptedEngine
from gym_core import InputError, ModelReply, items
from peers.conftest import PEERS, Peer
from support.command import read_jsonl, wait_for
from support.docs import example

MODEL = """
import os, random, time
from gym_core import items

def script(request):
    rng = random.Random(request.seed)
    turn = sum(items.is_model_output(item) for item in request.conversation)
    if turn == 2 and os.environ.get("HANG"):
        open("hanging", "a").close()
        time.sleep(600)
    with open("calls", "a") as file:
        file.write(".")
    return REPLY
"""
ROW = {"responses_create_params": {"input": []}}


def killed_and_continued(gym, environment, reply, *options, between=lambda: None):
    """The results, once they and their tokens are found to be the unbroken run's."""
    (gym.folder / "model.py").write_text(MODEL.replace("REPLY", reply))
    calls = gym.folder / "calls"
    run = ["eval", "run", "--environment", environment, *options, "--capture-tokens"]
    run += ["--engine", "scripted", "--model", "model.py:script", "-o"]
    gym(*run, "whole.jsonl")
    needed = calls.read_text()
    calls.unlink()

    first = gym.start(*run, "out.jsonl", "--concurrency", 1, env={"HANG": "1"})
    wait_for(lambda: (gym.folder / "hanging").exists() or first.poll() is not None, 120)
    assert first.poll() is None, first.communicate()
    first.kill()
    first.wait()
    between()
    assert "does not repeat itself" not in gym(*run, "out.jsonl").stderr
    assert calls.read_text() == needed

    def tokens(name):
        rows = read_jsonl(next(gym.folder.glob(f"{name}_train*.jsonl")))
        return sorted((row["token_ids"], row["token_mask"], row["reward"]) for row in rows)

    assert tokens("out") == tokens("whole") != []
    assert [row["reward"] for row in gym.rows()] == [row["reward"] for row in gym.rows("whole.jsonl")]
    return gym.rows()


def moves_in(result):
    return [items.text_of(item["content"]) for item in result["response"]["output"] if item.get("role") == "assistant"]


def turn_rewards_in(result):
    return [turn.get("reward") for turn in result["response"]["_gym_turns"]]


@pytest.mark.smoke
def test_gymnasium(gym):
    results = killed_and_continued(gym, "gymnasium:Taxi-v4?max_episode_steps=9", "str(rng.randrange(6))", "--limit", 4)
    assert len({result["seed"] for result in results}) == 4
    for result in results:
        game = gymnasium.make("Taxi-v4")
        game.reset(seed=result["seed"])
        rewards = [game.step(int(move))[1] for move in moves_in(result)]
        assert (result["reward"], turn_rewards_in(result), len(rewards)) == (sum(rewards), rewards, 9)
    replayed = ["eval", "reverify", "--rollouts", "out.jsonl", "--environment", "gymnasium:Taxi-v4?max_episode_steps=9"]
    assert gym.json(*replayed, "-o", "again.jsonl")["rewards_changed"] == 0


def played_directly(name, players, result):
    game = textarena.make(name)
    game.reset(num_players=players, seed=result["seed"])
    for move in moves_in(result):
        game.get_observation()
        is_over, _ = game.step(move)
    assert is_over
    return game.close()[0]


@pytest.mark.smoke
def test_textarena_games_that_draw_from_the_global_generator(gym):
    reply = "f\"[{rng.choice(['up', 'down', 'left', 'right'])}]\""
    for result in killed_and_continued(gym, "textarena:2048-v0-ultra-easy", reply, "--limit", 6):
        assert result["reward"] == played_directly("2048-v0-ultra-easy", 1, result)[0]


@pytest.mark.smoke
def test_textarena_self_play(gym):
    results = killed_and_continued(gym, "textarena:TicTacToe-v0", "f'[{rng.randrange(9)}]'", "--limit", 4)
    for result in results:
        rewards = played_directly("TicTacToe-v0", 2, result)
        assert result["seat_rewards"] == {"0": rewards[0], "1": rewards[1]}
    rows = read_jsonl(next(gym.folder.glob("out_train*.jsonl")))
    assert sorted(row["seat"] for row in rows) == ["0"] * 4 + ["1"] * 4
    same = ["--environment", "textarena:TicTacToe-v0", "-o"]
    assert gym.json("eval", "reverify", "--rollouts", "out.jsonl", *same, "again.jsonl")["rewards_changed"] == 0
    gym("eval", "fork", "out.jsonl", "0-0", "--turn", 2, *same, "forks.jsonl", "--engine", "scripted")
    assert [moves_in(each)[:2] for each in gym.rows("forks.jsonl")] == [moves_in(results[0])[:2]] * 4


def test_a_seat_sees_neither_the_cards_nor_the_reasoning_of_another():
    def script(request):
        seat = re.search(r"You are Player (\d)", items.text_of(request.conversation[0]["content"]))[1]
        prompts.append((seat, json.dumps(list(request.conversation))))
        return f"<think>secret of {seat}</think>[check]"

    prompts, state = [], random.getstate()
    with Rollouts(load_environment("textarena:KuhnPoker-v0"), ScriptedEngine(script), journal=None) as rollouts:
        [outcome] = rollouts.run(ROW).outcomes
    assert outcome.result["terminated"] and {seat for seat, _ in prompts} == {"0", "1"}
    for seat, prompt in prompts:
        assert f"secret of {1 - int(seat)}" not in prompt and f"You are Player {1 - int(seat)}" not in prompt
    assert random.getstate() == state


class OneConversation(Agent):
    async def run(self, episode):
        conversation, done = episode.input, False
        while not done:
            response = await episode.model(conversation)
            answer, done = await episode.react(response)
            conversation = conversation + response.output + answer
        return conversation


def tic_tac_toe(*replies, **options):
    said, game = iter(replies), load_environment("textarena:TicTacToe-v0")
    with Rollouts(game, ScriptedEngine(lambda _: next(said)), journal=None, capture_tokens=True, **options) as rollouts:
        return rollouts.run(ROW).outcomes[0].training_rows()


def test_an_agent_that_knows_no_seats_still_trains_each_on_its_own_reward():
    rows = tic_tac_toe("[0]", "[3]", "[1]", "[4]", "[2]", agent=OneConversation)
    assert sorted((row.seat, row.reward, len(row.calls)) for row in rows) == [("0", 1, 3), ("1", -1, 2)]


def test_a_game_that_ends_on_empty_replies_is_played_again_whole(gym):
    (gym.folder / "model.py").write_text(
        "def script(request): return '' if 'Player 1' in str(request.messages)[:90] else '[0]'"
    )
    game = ["--environment", "textarena:TicTacToe-v0", "-o"]
    gym("eval", "run", *game, "out.jsonl", "--limit", 1, "--engine", "scripted", "--model", "model.py:script")
    again = gym.json("eval", "reverify", "--rollouts", "out.jsonl", *game, "again.jsonl")
    assert (gym.rows()[0]["reward"], again["mean_reward"]) == (1, 1)


def test_a_seat_that_is_losing_cannot_force_a_draw():
    cut_off = ModelReply(output=[items.function_call("nothing", {})], incomplete="max_output_tokens")
    rows = tic_tac_toe("[0]", "[3]", "[1]", cut_off)
    assert rows and all(row.untrainable for row in rows)


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ("textarena:TicTacToe", "Did you mean 'TicTacToe-v0'"),
        ("textarena:TicTacToe-v0?players=3", "has to be 2"),
        ("textarena:TicTacToe-v0?size=3", "size"),
    ],
)
def test_a_game_that_cannot_start_is_refused(spec, said):
    with pytest.raises(InputError, match=said):
        load_environment(spec)


class OpenEnv(Peer):
    def __init__(self, folder, app):
        super().__init__(folder)
        self._app = app

    def start(self):
        command = [PEERS / "openenv/bin/python", "-m", "uvicorn", self._app, "--port", self.port]
        self.launch(command, {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"})

    def rewards_of(self, actions):
        with connect(f"ws://127.0.0.1:{self.port}/ws", proxy=None) as socket:
            replies = []
            for message in ({"type": "reset", "data": {}}, *({"type": "step", "data": each} for each in actions)):
                socket.send(json.dumps(message))
                replies.append(json.loads(socket.recv())["data"]["reward"])
            socket.send('{"type": "close"}')
            assert list(socket) == []
        return replies[1:]


def play_on_openenv(gym, server, reply, options=""):
    """It has room for one session, and it is killed together with the run."""

    def restart():
        server.kill()
        server.start()

    with server:
        results = killed_and_continued(gym, f"openenv:{server.url}{options}", reply, "--limit", 5, between=restart)
        for result in results:
            rewards = server.rewards_of(map(json.loads, moves_in(result)))
            assert (result["reward"], turn_rewards_in(result)) == (pytest.approx(sum(rewards)), rewards)
    return results


def scaffolded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openenv")
    subprocess.run(
        [PEERS / "openenv/bin/openenv", "init", "echo"], cwd=folder, env={"HOME": str(folder), "PATH": ""}, check=True
    )
    return OpenEnv(folder, "echo.server.app:app")


@pytest.mark.smoke
def test_openenv_as_its_own_command_makes_it(gym, tmp_path_factory):
    reply = """'{"message": "%s"}' % ("x" * rng.randrange(12))"""
    results = play_on_openenv(gym, scaffolded(tmp_path_factory), reply, "?max_episode_steps=4")
    assert {result["steps"] for result in results} == {4}


def test_a_bad_action_is_the_models_and_a_bad_observation_the_servers(tmp_path_factory):
    server = scaffolded(tmp_path_factory)
    [source] = server._folder.glob("echo/server/*_environment.py")
    source.write_text(source.read_text().replace("echoed_message=message", "echoed_message=length"))
    said = itertools.chain(['{"message": 7}', '{"text": "a"}'], itertools.repeat('{"message": "a"}'))
    seen = []

    def script(request):
        seen.append(items.text_of(request.conversation[-1]["content"]))
        return next(said)

    def play(script, options=""):
        with Rollouts(load_environment(f"openenv:{server.url}{options}"), ScriptedEngine(script), journal=None) as run:
            return run.run(ROW).outcomes[0]

    with server:
        outcome = play(script)
        unknown, charged = (play(lambda _: "No.", options).result for options in ("", "?give_up_reward=-5"))
    assert (unknown["mask_sample"], charged["mask_sample"], charged["reward"]) == (True, False, -5)
    assert "message: Input should be a valid string" in seen[1] and "message: Field required" in seen[2]
    assert outcome.failure.kind == "resources_error" and "echoed_message" in outcome.failure.message


needs_its_repository = pytest.mark.skipif("OPENENV_DIR" not in os.environ, reason="its wheel has no environments")


@needs_its_repository
def test_openenv_connect4(gym, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['OPENENV_DIR']}/envs")
    reply = """'{"column": %d}' % rng.randrange(7)"""
    results = play_on_openenv(gym, OpenEnv(tmp_path, "connect4_env.server.app:app"), reply)
    assert all(result["terminated"] for result in results)


@needs_its_repository
def test_openenv_tools(gym, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['OPENENV_DIR']}/envs")
    reply = "[items.function_call('echo_message', {'message': ['a', 7, 'c'][turn]})] if turn < 3 else 'Done.'"
    with OpenEnv(tmp_path, "echo_env.server.app:app") as server:
        [result] = killed_and_continued(gym, f"openenv:{server.url}", reply, "--limit", 1)
    outputs = [item["output"] for item in result["response"]["output"] if item["type"] == "function_call_output"]
    assert outputs[::2] == ["a", "c"] and "7 is not of type 'string'" in outputs[1]


REPOSITORY = """
import os, shutil, subprocess
from pathlib import Path
from gym_adapters import Resources

class Branches(Resources):
    def git(self, *words):
        return subprocess.run(["git", "-C", self.folder, *words], check=True, capture_output=True, text=True).stdout

    def seed(self):
        self.folder = Path("repositories", self.idempotency_key)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        self.git("init", "-b", "main")
        self.git("-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "--allow-empty", "-m", "First")

    @property
    def mcp_servers(self):
        return {"git": {"command": os.environ["MCP_GIT"], "cwd": self.folder}}

    def verify(self, response):
        return len(self.git("branch").splitlines())
"""


@pytest.mark.smoke
def test_mcp_server_git(gym, monkeypatch):
    monkeypatch.setenv("MCP_GIT", str(PEERS / "mcp-servers/bin/mcp-server-git"))
    (gym.folder / "branches.py").write_text(REPOSITORY)
    (gym.folder / "rows.jsonl").write_text('{"responses_create_params": {"input": "Make branches."}}\n')
    call = "items.function_call('git_create_branch', {'repo_path': '.', 'branch_name': 'abca'[turn], **MORE})"
    call = call.replace("MORE", "({'base_branch': 'absent'} if turn == 1 else {})")
    options = ["--input", "rows.jsonl", "--num-repeats", 2]
    for result in killed_and_continued(gym, "branches.py:Branches", f"[{call}] if turn < 4 else 'Done.'", *options):
        outputs = [item["output"] for item in result["response"]["output"] if item["type"] == "function_call_output"]
        assert "Created branch 'a'" in outputs[0] and "error" in json.loads(outputs[1])
        assert result["reward"] == len({"main", "a", "c"})


@pytest.mark.smoke
def test_the_page_about_them(gym, tmp_path_factory, monkeypatch):
    commands = [
        example("docs/bring-your-environment.md", "lake.jsonl"),
        example("docs/bring-your-environment.md", "textarena:"),
        example("docs/bring-your-environment.md", "openenv:"),
        example("docs/bring-your-environment.md", "--mcp"),
    ]
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{PEERS}/mcp-servers/bin")
    monkeypatch.chdir(gym.folder)
    (gym.folder / "mcp.json").write_text(example("docs/bring-your-environment.md", "mcpServers"))
    with scaffolded(tmp_path_factory) as server:
        for line in "".join(commands).replace("http://127.0.0.1:8000", server.url).splitlines():
            summary = gym.json(*shlex.split(line)[1:])
            assert summary["scored"] and not summary["failed"]
    assert "git_status" in [each["name"] for each in gym.rows("with_git.jsonl")[0]["responses_create_params"]["tools"]]
    exec(example("docs/bring-your-environment.md", "load_environment"), names := {})
    assert [outcome.reward in (0, 1) for outcome in names["group"].outcomes] == [True] * 4
    exec(example("docs/bring-your-environment.md", "class MakeABranch"), names)

    def reward_of(environment, name, arguments, **task):
        def script(request):
            return "Done." if len(request.conversation) > 1 else [items.function_call(name, arguments)]

        with Rollouts(names[environment], ScriptedEngine(script), journal=None) as rollouts:
            return rollouts.run({"prompt": "Go.", **task}).outcomes[0].reward

    subprocess.run("git init -q r && git -C r -c user.name=a -c user.email=a@b commit -qm a --allow-empty", shell=True)
    made = {"repo_path": ".", "branch_name": "fix"}
    assert reward_of("MakeABranch", "git_create_branch", made, repository="r", branch="fix") == 1
