"""The default model, through transformers."""

import json
import os
from importlib.resources import files
from pathlib import Path

import anyio
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gym_adapters.engines import TransformersEngine
from gym_adapters.engines.transformers import DEFAULT_MODEL
from gym_core import Conversation, ModelRequest, Response
from support.cluster import ENV
from support.command import wait_for
from support.harness import bundled

GSM8K = Path(os.environ.get("GSM8K_TEST_FILE", Path(__file__).parents[3] / "shared/data/gsm8k/test.jsonl"))


@pytest.mark.smoke
def test_guess_number_continues_mid_episode_after_a_kill(gym):
    command = ["eval", "run", "--environment", "guess_number", "--limit", 4, "--num-repeats", 2, "--output"]
    status = gym.folder / "out_journal.sqlite.status"
    run = gym.start(*command, "out.jsonl")
    wait_for(lambda: status.exists() and json.loads(status.read_text()).get("new_turns"), 200)
    run.kill()
    run.wait()

    summary = gym.json(*command, "out.jsonl")

    assert summary["recovery"]["turns_saved"] > 0
    assert summary["mean_reward"] > 0
    gym(*command, "unbroken.jsonl")
    assert gym.rows() == gym.rows("unbroken.jsonl")


@pytest.mark.timeout(900)
def test_twenty_gsm8k_rows(gym):
    source = ["--source", GSM8K] if GSM8K.exists() else pytest.fail("Set GSM8K_TEST_FILE to GSM8K's test.jsonl.")
    assert gym.json("eval", "prepare", "--benchmark", "gsm8k", *source)["rows"] == 1319
    command = ["eval", "run", "--benchmark", "gsm8k", "--limit", 20, "--max-output-tokens", 96, "--output", "out.jsonl"]
    assert gym.json(*command, timeout=800)["scored"] == 20
    assert sum(result["answer"] is not None for result in gym.rows()) > 10


def test_wrong_model_name_is_one_clear_line(gym):
    command = ["eval", "run", "--environment", "counter", "--model", "no/such-model", "--output", "out.jsonl"]
    [line] = gym(*command, status=1).stderr.splitlines()
    assert "Cannot load the model 'no/such-model'" in line


@pytest.mark.anyio
async def test_batched_and_merged_calls_equal_the_librarys_own_generate():
    prompts = {"Hi": 3, "Name three fruits.": 14, "Count from one to twenty, slowly and in words.": 10, "Why?": 8}
    engine, said = TransformersEngine(max_batch=3), {}

    async def ask(prompt, **params):
        reply = await engine.generate(ModelRequest(Conversation(prompt), {"temperature": 0, **params}))
        said[prompt] = Response.of(reply, "x").output_text or reply.incomplete

    await engine.open()
    async with anyio.create_task_group() as tasks:  # The fourth call joins a batch that is under way.
        for prompt, budget in prompts.items():
            tasks.start_soon(lambda prompt=prompt, budget=budget: ask(prompt, max_output_tokens=budget))
    await ask("word " * 9000)
    await engine.aclose()

    assert said["word " * 9000] == "context_length"
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    for prompt, budget in prompts.items():
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=budget, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert said[prompt] == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.anyio
async def test_min_p_of_one_leaves_only_the_likeliest_token():
    engine, settings = TransformersEngine(), {"max_output_tokens": 6, "temperature": 5}
    await engine.open()
    greedy, cut, whole = [
        (await engine.generate(ModelRequest(Conversation("Hi"), settings | more))).output
        for more in ({"temperature": 0}, {"extra": {"min_p": 1}}, {"extra": {"min_p": 0}})
    ]
    await engine.aclose()

    assert greedy == cut != whole


def test_a_template_file_is_used_however_it_was_saved_and_its_branching_is_told(gym):
    forgetful = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ '...' if m.role == 'assistant' else m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n\n"
    )
    (template := gym.folder / "forgetful.jinja").write_text(forgetful)
    command = ["eval", "run", "--environment", "guess_number", "--limit", 2, "--max-steps", 2, "--capture-tokens"]
    command += ["--max-output-tokens", 1, "--chat-template", template, "--output", "out.jsonl"]

    run = gym(*command)

    assert run.stderr.count("branches: in 1 of its 2 turns") == 1
    assert f"{len(gym.rows('out_training_rows.jsonl')) / 2:.2f} rows per rollout" in run.stdout
    template.write_text(forgetful, encoding="utf-8-sig", newline="\r\n")
    gym(*command)  # Another template would be refused as a change.


WATCHED = """
class Watched(GuessNumber):
    def respond(self, message):
        open("moved", "w").close()
        return super().respond(message)
"""


@pytest.mark.smoke
@pytest.mark.timeout(900)
def test_served_rollouts_are_checkpointed_killed_and_restored(gym, cluster):
    model = cluster.add("model", "model", "--max-output-tokens", 24)
    game = files("gym_adapters") / "bundled/resources_servers/guess_number/app.py"
    (cluster.folder / "watched.py").write_text(game.read_text() + WATCHED)
    tools = cluster.add("resources", "resources", "watched.py:Watched")
    agent = cluster.add("agent", "agent", "--model-url", f"{model}/v1", "--resources-url", tools)
    command = ["eval", "run", "--input", bundled("guess_number")[1], "--limit", 4, "--capture-tokens"]
    command += ["--agent-url", agent, "--resources-url", tools, "--model-url", f"{model}/v1", "--checkpoint-dir"]
    cluster.start("model").start("resources", "agent")
    run = gym.start(*command, "ck", "--output", "out.jsonl", env=ENV)
    wait_for((cluster.folder / "moved").exists, 300)
    run.terminate()
    gym.finish(run, 143)
    assert gym.json("checkpoint", "inspect", "ck")["continued"]
    cluster.kill()
    cluster.start("model").start("resources", "agent")

    assert "Restored ckpt-" in gym(*command, "ck", "--output", "out.jsonl", env=ENV, timeout=400).stderr
    gym(*command, "ck2", "--output", "unbroken.jsonl", env=ENV, timeout=400)
    assert gym.rows() == gym.rows("unbroken.jsonl")
    ids = [[row["token_ids"], row["token_mask"]] for row in gym.rows("out_training_rows.jsonl")]
    assert ids == [[row["token_ids"], row["token_mask"]] for row in gym.rows("unbroken_training_rows.jsonl")]
