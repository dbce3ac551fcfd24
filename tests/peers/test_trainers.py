"""Real training: the plain-torch example, TRL's trainers, and the array formats."""

import json
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gym_adapters import Resources, Rollouts
from gym_adapters.formats import nemo_rl_result, padded
from gym_core import InputError, TrainingRow
from support.command import read_jsonl
from support.harness import bundled, row
from support.tokens import END, ToyEngine, ToyTokenizer

ROOT = Path(__file__).parents[2]


def grpo(folder, *options):
    command = [sys.executable, ROOT / "examples/grpo.py", folder, *map(str, options)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.mark.timeout(900)
def test_the_example_learns(tmp_path):
    assert len((ROOT / "examples/grpo.py").read_text().splitlines()) < 150
    before, after = re.search(r"([\d.]+) before, ([\d.]+) after", grpo(tmp_path).communicate()[0]).groups()
    assert float(before) < 0.3 and float(after) > 0.9


def test_the_example_ends_with_the_same_weights_however_it_is_killed(tmp_path):
    options, rng, said = ["--steps", 12, "--games", 8], random.Random(0), ""
    unbroken = grpo(tmp_path / "whole", *options).communicate()[0]
    for _ in range(4):
        with grpo(tmp_path / "broken", *options) as process:
            said += process.stdout.readline() + process.stdout.readline()
            time.sleep(rng.uniform(0, 1))  # Chooses the point of the kill.
            process.kill()
        assert process.returncode == -signal.SIGKILL
    said += grpo(tmp_path / "broken", *options).communicate()[0]
    assert said.splitlines()[-1] == unbroken.splitlines()[-1] and said.splitlines()[-1].startswith("weights ")
    under_way = re.findall(r"with (\d+) games under way", said)
    assert len(under_way) == 4 and all(map(int, under_way))


@pytest.mark.timeout(600)
def test_grpo_trainer_resumes_with_no_task_skipped_or_repeated(tmp_path):
    def train(*arguments):
        command = [sys.executable, ROOT / "tests/support/trl_run.py", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    killed = train("1")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    resumed = train()
    assert resumed.returncode == 0, resumed.stderr
    steps, tasks = zip(*read_jsonl(tmp_path / "events.log"), strict=True)
    assert (steps, sorted(tasks)) == ((0, 1, 2), [[5, 5], [6, 6], [7, 7]])
    norms = json.loads(resumed.stdout.splitlines()[-1])
    assert len(norms) == 3 and max(norms) > 0


class Broken(Resources):
    def verify(self, response):
        raise RuntimeError("the grader is down")


@pytest.mark.smoke
@pytest.mark.anyio
async def test_the_asynchronous_trainer_s_hook():
    from trl.trainer.async_grpo_trainer import TurnRecord

    from gym_adapters.integrations.trl import EnvironmentLoop, dataset_of

    class Loop(EnvironmentLoop):
        environment, tokenizer, eos_token_ids = bundled("guess_number")[0], ToyTokenizer(), (END,)

        def __init__(self):  # TRL's own needs a vLLM server.
            self.asked = []

        async def generate_one_turn(self, prompt_ids):
            self.asked.append(TurnRecord(prompt_ids, [*b"0", END], [-1.0, -0.5]))
            return self.asked[-1]

    prompt, loop = dataset_of([row(guesses=3)])[0]["prompt"], Loop()
    rollout = await loop.generate_one(prompt, [], group_id=4)
    assert (rollout.turns, len(rollout.turns), rollout.reward) == (loop.asked, 3, 0)
    loop.environment = Broken
    failed = await loop.generate_one(prompt, [])
    assert (failed.turns, failed.reward) == ([], None)


@pytest.mark.smoke
@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_arrays(arrays):
    with Rollouts(bundled("guess_number")[0], ToyEngine("0"), journal=None) as rollouts:
        for guesses in (1, 2):
            rollouts.submit(row(guesses=guesses), group_id=f"of-{guesses}")
        short, long = (group.training_rows()[0] for group in sorted(rollouts.take(2), key=lambda group: group.id))
    batch, gap = padded([short, long], pad_id=999, arrays=arrays), len(long.token_ids) - len(short.token_ids)
    assert batch["input_ids"].tolist() == [short.token_ids + [999] * gap, long.token_ids]
    assert (batch["token_mask"].sum(1).tolist(), batch["group_ids"]) == ([2, 4], ["of-1", "of-2"])
    assert (batch["logprobs"][1].tolist(), batch["attention_mask"][0].sum()) == (long.logprobs, len(short.token_ids))

    log = nemo_rl_result(long, arrays=arrays)["message_log"]
    assert [each["role"] for each in log] == ["user", "assistant"] * 2
    assert [token for each in log for token in each["token_ids"].tolist()] == long.token_ids
    with pytest.raises(InputError, match="cannot be trained on: masked"):
        padded([TrainingRow(rollout_id="0-0", branch=0, reward=None, untrainable="masked")], pad_id=0)
