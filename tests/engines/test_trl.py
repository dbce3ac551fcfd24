"""The manual's script for TRL's `AsyncGRPOTrainer`, against a vLLM of its own that serves a tiny model."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import mean, pstdev
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from gym_adapters.engines.transformers import DEFAULT_MODEL
from support.command import read_jsonl
from support.docs import ROOT, example

pytestmark = [
    pytest.mark.skipif(os.environ.get("ENGINE") != "vllm", reason="needs a real vLLM: run `make test-vllm`"),
    pytest.mark.timeout(1500),
]

SETTINGS = "use_cpu=True, bf16=False, report_to='none', max_steps=4, max_staleness=1, token_budget=512"
GROUP = 8  # As in the script.
WINDOW = 90  # Many games fill it before their third turn.


def save_a_guesser(folder, seed):
    """A tiny random model that says little but the numbers of doors, often up to the limit of a reply."""
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    torch.manual_seed(seed)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **shape))
    model.model.embed_tokens.weight.data[:, 0] = 2
    model.lm_head.weight.data[tokenizer.convert_tokens_to_ids([*"1234"]), 0] = 6
    model.lm_head.weight.data[tokenizer.eos_token_id, 0] = 5.7
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    save_a_guesser(folder / "model", seed=0)
    save_a_guesser(folder / "other", seed=1)  # The server has this one until the trainer sends its own.
    recipe = example("docs/trl.md", "loop_cls").replace(DEFAULT_MODEL, "model").replace('"out"', f'"out", {SETTINGS}')
    (folder / "train.py").write_text(f"import support.trl_on_a_cpu\n{recipe}")
    (folder / "doors.py").write_text(example("docs/tutorial.md", "class Doors("))

    serve = [ROOT / "scripts/engines/serve", "vllm", Path(os.environ["ENGINE_PYTHON"]).absolute().parents[1]]
    serve += ["--served-model-name", "model", "--max-model-len", str(WINDOW)]
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"MODEL": "other", "LOG": "vllm.log", "PYTHONPATH": paths}
    subprocess.run([*serve, "--", "timeout", "500", sys.executable, "train.py"], cwd=folder, env=env, check=True)

    steps = json.loads((folder / "out/checkpoint-4/trainer_state.json").read_text())["log_history"]
    return SimpleNamespace(folder=folder, steps=steps, **{log.stem: read_jsonl(log) for log in folder.glob("*.jsonl")})


def whole_groups(played):
    """In the order in which they ended."""
    groups = {}
    for each in played:
        groups.setdefault(each["group_id"], []).append(each)
        if len(groups[each["group_id"]]) == GROUP:
            yield groups[each["group_id"]]


def test_its_steps_change_the_weights(run):
    before, after = (load_file(run.folder / name / "model.safetensors") for name in ("model", "out/checkpoint-4"))
    assert [step["grad_norm"] > 0 for step in run.steps] == [True] * 4
    assert [name for name in before if torch.equal(before[name], after[name])] == []


def test_it_trains_on_the_sampled_tokens_with_their_rollout_s_advantage(run):
    sampled, expected = [[each["prompt"], each["reply"]] for each in run.sampled], []
    assert [turn for each in run.played for turn in each["turns"] if turn not in sampled] == []
    for group in whole_groups(run.played):
        rewards = [each["reward"] for each in group]
        for each in group if pstdev(rewards) else ():
            advantage = pytest.approx((each["reward"] - mean(rewards)) / pstdev(rewards), abs=1e-4)
            expected.append({"tokens": [token for _, ids in each["turns"] for token in ids], "advantage": advantage})
    assert [each for each in run.trained if each not in expected] == []
    assert run.steps[0]["sampling/sampling_logp_difference/max"] < 1e-3  # So each token has its own context.
    assert run.steps[0]["sampling/sampler_mass"] > 0.9  # Score centering has the top logprobs.


def test_it_logs_the_environment_s_rewards(run):
    assert Counter(each["reward"] for each in run.played) <= Counter(each["reward"] for each in run.verified)
    means = [mean(each["reward"] for each in group) for group in whole_groups(run.played)]
    assert pytest.approx(run.steps[0]["reward"]) in [mean(means[: at + 1]) for at in range(len(means))]


def test_a_game_is_lost_only_after_three_tries_or_in_a_full_window(run):
    assert None not in [each["reward"] for each in run.played]
    cut_short = [each["turns"][-1] for each in run.played if each["reward"] == 0 and len(each["turns"]) < 3]
    assert min(len(prompt + reply) for prompt, reply in cut_short) > WINDOW - 20  # The game's answer takes the rest.
