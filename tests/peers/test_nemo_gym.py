"""nemo-gym 0.7.0's own resources server, with its own example rows."""

import re
import threading

import pytest

from support.chat_server import completion
from support.command import wait_for
from support.world import tool_call


class Policy:
    """Follows "add A then add B then get the count", but miscounts in the task that starts with 7."""

    def __init__(self):
        self.hold_at_turn, self.held, self.release = None, [], threading.Event()

    def __call__(self, body):
        messages = body["messages"]
        amounts = [int(amount) for amount in re.findall(r"\d+", messages[0]["content"])]
        turn = len(messages) // 2
        if turn == self.hold_at_turn and not self.release.is_set():
            self.held.append(amounts)
            self.release.wait()
        if turn < 2:
            return completion(tool_call("increment_counter", count=amounts[turn] + (amounts[0] == 7)))
        return completion(tool_call("get_counter_value") if turn == 2 else messages[-1]["content"])


@pytest.mark.parametrize(
    ("victim", "turn"),
    [(None, None), ("run", 2), ("server", 1), pytest.param("server", 3, marks=pytest.mark.smoke)],
)
def test_rewards_are_right_whoever_is_killed(gym, chat_server, nemo_counter, victim, turn):
    policy = chat_server.reply = Policy()
    policy.hold_at_turn = turn
    command = ["eval", "run", "--resources-url", nemo_counter.url, "--input", nemo_counter.example_rows]
    command += ["--output", "out.jsonl", "--model-url", chat_server.url]

    run = gym.start(*command)
    if victim:
        wait_for(lambda: len(policy.held) == 5)
        if victim == "run":
            run.kill()
            run.wait()
            run = gym.start(*command)
        else:
            nemo_counter.kill()
            nemo_counter.start()
        policy.release.set()
    gym.finish(run)

    assert [result["reward"] for result in gym.rows()] == [1, 1, 0, 1, 1]
    assert len(chat_server.requests) == 5 * 4 + (5 if victim == "run" else 0)
