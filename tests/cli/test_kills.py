"""Real processes, killed at seeded points."""

import itertools
import json
import os
import random
import signal
import threading
import time
from collections import defaultdict

import pytest

from support import world
from support.cases import thorough
from support.chat_server import completion
from support.command import PATIENT, WORLD, wait_for, write_jsonl
from support.forks import FRESH
from support.harness import row

TASKS, CONCURRENCY, KILLS = 24, 4, 10
REPLIES_PER_KILL = 13  # So few that no run can end before its kill, however late that comes.


@pytest.fixture
def walk(gym, chat_server):
    """Builds the command for a run against an HTTP engine that keeps its own log."""

    def reply(body):
        messages = body["messages"]
        turn = sum(message["role"] == "tool" for message in messages)
        world.log("model", messages[0]["content"], turn, path=gym.events)
        return completion(world.walk(messages))

    chat_server.reply = reply
    write_jsonl(gym.folder / "rows.jsonl", [row(f"task-{n}", name=f"task-{n}") for n in range(TASKS)])
    return lambda environment, *more, output="out.jsonl": [
        *("eval", "run", "--environment", f"{WORLD}:{environment}", "--input", "rows.jsonl", "--output", output),
        *("--model-url", chat_server.url, "--concurrency", CONCURRENCY, *more),
    ]


def rationed(reply, killed):
    answered = itertools.count()

    def answer(body):
        whole = reply(body)
        if next(answered) >= REPLIES_PER_KILL:
            killed.wait()
        return whole

    return answer


def kill_again_and_again(gym, chat_server, command, seed):
    """Kills while the journal opens, while saved steps are replayed, and in the thick of the run."""
    rng, reply = random.Random(seed), chat_server.reply
    status = gym.folder / "out_journal.sqlite.status"
    for number in range(KILLS):
        events = len(gym.logged()) + (rng.randint(1, 3) if number % 3 == 2 else rng.randint(8, 24))
        status.unlink(missing_ok=True)
        chat_server.reply = rationed(reply, killed := threading.Event())
        process = gym.start(*command)
        wait_for(status.exists if number % 4 == 0 else lambda events=events: len(gym.logged()) >= events)
        time.sleep(rng.uniform(0, 0.003))  # Moves the point of the kill; nothing is waited for.
        process.kill()
        assert process.wait() == -signal.SIGKILL
        killed.set()
    chat_server.reply = reply
    return gym.json(*command)


def assert_only_steps_in_flight_repeat(events, kind):
    """A step may run again only if the rollout had not gone past it."""
    furthest = defaultdict(int)
    for event in events:
        if event[0] in ("model", "tool"):
            place = 2 * event[2] + (event[0] == "tool")
            assert event[0] != kind or place >= furthest[event[1]], f"{event} was repeated"
            furthest[event[1]] = max(furthest[event[1]], place)


@pytest.mark.parametrize(
    ("environment", "agent", "tools_repeat"),
    [
        ("Walk", None, False),
        thorough("ReplayWalk", None, False),
        thorough("StatelessWalk", None, False),
        thorough("RestartOnlyWalk", None, True),
        thorough("Walk", "RestartOnlyAgent", True),
    ],
)
def test_killed_run_equals_an_unbroken_one(gym, chat_server, walk, environment, agent, tools_repeat):
    options = ["--agent", f"{WORLD}:{agent}"] if agent else []
    gym(*walk(environment, *options, output="unbroken.jsonl"), env=FRESH)  # With another hash seed.
    needed = len(gym.logged("model"))
    gym.events.unlink()

    kill_again_and_again(gym, chat_server, walk(environment, *options), seed=f"{environment}{agent}")

    assert gym.rows() == gym.rows("unbroken.jsonl")
    assert [result["_ng_task_index"] for result in gym.rows()] == list(range(TASKS))
    assert gym.rows("out_failures.jsonl") == []
    assert needed <= len(gym.logged("model")) <= needed + KILLS * CONCURRENCY
    assert_only_steps_in_flight_repeat(gym.logged(), "model")
    if tools_repeat:
        with pytest.raises(AssertionError):
            assert_only_steps_in_flight_repeat(gym.logged(), "tool")
    else:
        assert_only_steps_in_flight_repeat(gym.logged(), "tool")


def test_agent_with_parallel_calls_resumes_mid_episode(gym, chat_server, walk):
    kill_again_and_again(gym, chat_server, walk("Walk", "--agent", f"{WORLD}:Parallel", "--limit", 8), seed=1)

    assert len(gym.rows()) == 8
    for result in gym.rows():
        positions = json.loads(result["response"]["output"][0]["content"][0]["text"])
        assert len(positions) == 3 * world.TURNS
        assert positions == sorted(positions)  # The agent saw the replies in the order in which the state changed.
        assert result["reward"] == (positions[-1] + 1000) / 2000
    assert_only_steps_in_flight_repeat(gym.logged(), "model")
    assert_only_steps_in_flight_repeat(gym.logged(), "tool")


def scripted(gym, environment="Walk"):
    write_jsonl(gym.folder / "rows.jsonl", [row("task-0", name="task-0")])
    return [
        *("eval", "run", "--environment", f"{WORLD}:{environment}", "--input", "rows.jsonl", "--output", "out.jsonl"),
        *("--engine", "scripted", "--model", f"{WORLD}:walk_script"),
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("stuck_in", ["model", "tool"])
def test_signal_stops_a_stuck_run_with_everything_saved(gym, number, stuck_in):
    hold = gym.folder / f"hold-{stuck_in}-3"
    hold.touch()
    process = gym.start(*scripted(gym), "--json", script=PATIENT)
    wait_for(lambda: [stuck_in, "task-0", 3] in gym.logged())

    process.send_signal(number)

    assert json.loads(gym.finish(process, 128 + number).stdout)["error"]["code"] == "stopped"
    assert gym.logged("close") == [["close", "task-0"]]
    hold.unlink()
    assert gym.json(*scripted(gym))["recovery"]["turns_saved"] == {"model": 3, "tool": 4}[stuck_in]


def test_signal_that_also_kills_the_verifiers_child_is_never_a_reward(gym):
    (gym.folder / "hold-verify").touch()
    process = gym.start(*scripted(gym, "GradedByChild"), start_new_session=True)
    wait_for(lambda: gym.logged("child"))

    os.killpg(process.pid, signal.SIGTERM)

    gym.finish(process, 128 + signal.SIGTERM)
    (gym.folder / "hold-verify").unlink()
    assert gym.json(*scripted(gym, "GradedByChild"))["mean_reward"] == 1


def test_signal_stops_a_run_whose_event_loop_is_blocked(gym):
    (gym.folder / "hold-verify").touch()
    process = gym.start(*scripted(gym, "Blocking"))
    wait_for(lambda: gym.logged("verify"))
    process.terminate()
    assert "Stopped by SIGTERM" in gym.finish(process, 128 + signal.SIGTERM).stderr


def test_second_process_on_the_same_output_is_refused_by_name(gym):
    hold = gym.folder / "hold-tool-1"
    hold.touch()
    first = gym.start(*scripted(gym))
    wait_for(lambda: ["tool", "task-0", 1] in gym.logged())

    for more in ([], ["--overwrite"]):
        assert f"in use by process {first.pid}" in gym(*scripted(gym), *more, status=1).stderr

    hold.unlink()
    gym.finish(first)
    assert len(gym.rows()) == 1


TRAINER = """
import os, signal, sys
from gym_adapters import Resources, Rollouts
from gym_adapters.engines import ScriptedEngine

class Drawn(Resources):
    def verify(self, response):
        return int.from_bytes(os.urandom(4))

with Rollouts(Drawn, ScriptedEngine(), journal="journal") as rollouts:
    if sys.argv[1] == "first":
        for name in "ab":
            rollouts.submit({"responses_create_params": {"input": name}}, size=2, group_id=name)
    for group in sorted(rollouts.take(2 if sys.argv[1] == "first" else 1), key=lambda group: group.id):
        print(group.id, [outcome.reward for outcome in group.outcomes], flush=True)
        if group.id == "a":
            rollouts.acknowledge(group)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_group_that_was_not_acknowledged_is_offered_again_after_a_kill(gym):
    (gym.folder / "trainer.py").write_text(TRAINER)
    first, second = (gym(life, script="trainer.py", status=-9).stdout.splitlines() for life in ("first", "second"))
    assert (len(first), second) == (2, first[1:])
