"""SkyRL's real client and validator, which checks every output here. in_skyrl/worker.py says what stands in."""

import json
import re
from itertools import compress

import pytest

from support.command import wait_for, write_jsonl
from support.docs import example
from support.harness import bundled
from support.trainers import (
    TALLY,
    TWICE,
    Workers,
    experts_of,
    model_calls,
    our_rows,
    save_checkpoint,
    save_model,
)

TASK = json.loads(example("docs/skyrl.md", "env_class"))
GAME = """
from gym_adapters import Resources

class Game(Resources):
    def respond(self, message):
        return "Over.", True

    def verify(self, response):
        return self.task.get("prize", 1)
"""


@pytest.fixture(scope="module")
def workers():
    with Workers("skyrl") as started:
        yield started


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("tasks.jsonl", [TASK])
    return save_model(tmp_path / "model")


def settings(*of_the_generator, size=1):
    return [
        *example("docs/skyrl.md", "data.train_data").split(),
        "trainer.policy.model.path=model",
        "trainer.ckpt_path=checkpoints",
        *(f"generator.{each}" for each in (f"n_samples_per_prompt={size}", *of_the_generator)),
    ]


@pytest.mark.smoke
def test_the_recipe_gives_skyrl_our_rows(workers, tokenizer):
    moods, counter = ["right", "wrong"], bundled("counter")[0]
    write_jsonl("tasks.jsonl", [TASK, TASK | {"prompt": [{"role": "user", "content": "Rest."}], "expected_count": 1}])
    ours = our_rows(tokenizer, counter, {"initial_count": 0, "expected_count": 5}, moods)
    sampling = {"temperature": 0.7, "top_k": 20, "min_p": 0.1}
    given = settings(*(f"sampling_params.{name}={value}" for name, value in sampling.items()), size=2)
    output = workers.run(settings=given, moods=moods)

    assert output["trajectory_ids"] == ["0_0", "0_1", "1_0", "1_1"]
    assert ["Rest." in tokenizer.decode(ids) for ids in output["prompt_token_ids"]] == [False, False, True, True]
    assert sorted(output["rewards"][:2]) == [0, 1] and output["stop_reasons"] == ["stop"] * 4
    for row in ours:
        at, start = output["rewards"].index(row.reward), row.prompt_len
        response = output["response_ids"][at]
        assert (output["prompt_token_ids"][at], response) == (row.token_ids[:start], row.token_ids[start:])
        assert output["loss_masks"][at] == row.token_mask[start:]
        assert output["rollout_logprobs"][at] == row.logprobs[start:]
    calls = model_calls("a")[6:]  # The first were for our own rows.
    assert all(call["params"].items() >= sampling.items() and call["salt"] for call in calls)
    assert sorted({call["session"] for call in calls}) == sorted(output["finished_sessions"])
    assert (len(calls), len(output["finished_sessions"])) == (12, 4)


def test_a_failure_is_masked_and_leaves_the_baseline(workers):
    write_jsonl("tasks.jsonl", [TASK | {"env_class": TALLY}])
    output = workers.run(settings=settings(size=3), moods=["right", "fatal", "wrong"])
    rows = zip(output["rewards"], map(any, output["loss_masks"]), output["stop_reasons"], strict=True)
    assert sorted(rows) == [(0, True, "stop"), (0.5, False, "error"), (1, True, "stop")]
    assert output["rollout_metrics"]["generate/num_failed_rollouts"] == 1


def test_a_lone_survivor_is_its_own_baseline(workers):
    output = workers.run(settings=settings(size=2), options={"environment": TALLY}, moods=["right", "fatal"])
    assert (output["rewards"], sorted(output["stop_reasons"])) == ([1, 1], ["error", "stop"])


def test_an_outage_of_the_engine_is_waited_out(workers):
    output = workers.run(settings=settings(), options={"max_attempts": 1}, faults=["dropped", "text", "json"])
    assert output["rewards"] == [1]


def test_the_lengths_and_their_switches(workers):
    def only_row(*of_the_generator):
        output = workers.run(settings=settings(*of_the_generator), options={"environment": "counter", "journal": False})
        return sum(output["loss_masks"][0]), output["rewards"][0], output["stop_reasons"][0]

    whole = workers.run(settings=settings())
    [prompt], [mask] = whole["prompt_token_ids"], whole["loss_masks"]
    last_reply = mask[::-1].index(0)
    two_replies, before_the_last = sum(mask) - last_reply, len(prompt) + len(mask) - last_reply
    too_short = f"max_input_length={before_the_last - 1}"
    assert only_row(f"max_input_length={before_the_last}") == (sum(mask), 1, "stop")
    assert only_row(too_short) == (two_replies, 1, "length")
    assert only_row(too_short, "zero_reward_on_non_stop=true") == (two_replies, 0, "length")
    assert only_row(too_short, "apply_overlong_filtering=true") == (0, 1, "length")
    assert only_row("max_turns=2") == (two_replies, 1, "stop")
    assert only_row("sampling_params.max_generate_length=7") == (7, 0, "length")
    assert only_row("max_input_length=20") == (0, 0, "error")


def test_routed_experts_and_sampling_masks_reach_skyrl_beside_a_failure(workers):
    switches = [f"inference_engine.enable_return_{name}=true" for name in ("routed_experts", "sample_support_set")]
    given = settings(*switches, "sampling_params.top_k=4", size=2)
    output = workers.run(settings=given, options={"environment": TALLY}, moods=["right", "fatal"])
    assert sorted(output["stop_reasons"]) == ["error", "stop"]
    at = output["stop_reasons"].index("stop")
    response, mask = output["response_ids"][at], output["loss_masks"][at]
    assert output["rollout_expert_indices"][at] == experts_of(output["prompt_token_ids"][at] + response)
    candidates = [each for token in compress(response, mask) for each in (token, 999)]
    assert output["rollout_sample_support"][at] == [[2 * trained for trained in mask], candidates]


def test_a_batch_of_failures_has_experts_and_masks_too(workers):
    """SkyRL joins batches, as its asynchronous trainer does each group's, and refuses a mix with and without."""
    switches = [f"inference_engine.enable_return_{name}=true" for name in ("routed_experts", "sample_support_set")]
    given = settings(*switches, "sampling_params.top_k=4")
    output = workers.run(settings=given, options={"environment": TALLY}, moods=["fatal"])
    assert (output["rollout_expert_indices"], output["rollout_sample_support"]) == ([[[[0, 1]]]], [[[0], []]])


def test_a_batch_that_the_engine_fails_as_a_whole_stops_the_run(workers):
    with pytest.raises(AssertionError, match=r"failed every rollout of a batch.*presence_penalty"):
        workers.run(settings=settings(), options={"sampling": {"extra_body": {"presence_penalty": 1}}})


def test_a_rollout_that_fills_the_server_s_window_is_scored(workers):
    request = {"settings": settings(), "options": {"journal": False}}
    whole = workers.run(**request)
    first_reply = whole["loss_masks"][0].index(0)
    output = workers.run(window=len(whole["prompt_token_ids"][0]) + first_reply + 5, **request)
    assert (output["stop_reasons"], sum(output["loss_masks"][0])) == (["length"], first_reply)


def test_a_game_that_ends_on_a_cut_reply_has_not_stopped(workers, tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    given = settings("sampling_params.max_generate_length=5", "zero_reward_on_non_stop=true")
    output = workers.run(settings=given, options={"environment": "game.py:Game"})
    assert (output["stop_reasons"], output["rewards"]) == (["length"], [0])


def test_a_row_gets_nothing_from_the_other_rows_of_its_dataset(workers, tokenizer, tmp_path):
    from datasets import Dataset

    def task(argument, **fields):
        tool = {"type": "function", "name": "f", "parameters": {"properties": {argument: {"type": "string"}}}}
        return TASK | {"env_class": "game.py:Game", "responses_create_params": {"tools": [tool]}, **fields}

    (tmp_path / "game.py").write_text(GAME)
    Dataset.from_list([task("alpha", prize=3), task("beta")]).to_parquet("tasks.parquet")
    output = workers.run(settings=[*settings("max_turns=1"), "data.train_data=[tasks.parquet]"])
    assert output["rewards"] == [3, 1]
    assert ["alpha" in tokenizer.decode(ids) for ids in output["prompt_token_ids"]] == [True, False]

    write_jsonl("tasks.jsonl", [TASK | {"answer": "2024-01-05"}])
    with pytest.raises(AssertionError, match="answer is a date"):
        workers.run(settings=settings())


def test_branches_are_steps(workers):
    options = {"environment": TALLY, "agent": TWICE}
    steps = workers.run(settings=settings("step_wise_trajectories=true", size=2), options=options)
    assert (steps["is_last_step"], steps["rewards"], steps["with_variance"]) == ([False, True] * 2, [1] * 4, [])
    assert workers.run(settings=settings(), options=options)["loss_masks"] == [steps["loss_masks"][1]]


@pytest.mark.parametrize(("step", "phase", "jobs"), [(5, "train", "aab"), (4, "eval", "aab"), (6, "train", "bbb")])
def test_a_killed_job_reuses_only_the_turns_from_a_checkpoint_s_weights(workers, tokenizer, step, phase, jobs):
    save_checkpoint("checkpoints", 4)
    request = {"settings": settings(size=2), "step": step, "phase": phase}
    killed = workers.start(job="a", hold_turn=2, **request)
    wait_for(lambda: sum(call["turn"] == 2 for call in model_calls("a")) == 2, 120)
    workers.kill(killed)
    responses = workers.run(job="b", **request)["response_ids"]
    assert ["".join(re.findall(r"job (\w)", tokenizer.decode(ids))) for ids in responses] == [jobs] * 2
