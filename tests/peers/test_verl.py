"""verl's real agent-loop workers. in_verl/worker.py says what stands in for the rest of verl."""

import json
import re
from pathlib import Path

import pytest

from support.command import read_jsonl, wait_for, write_jsonl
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

LOOPS = example("docs/verl.md", "_target_")
TASK = json.loads(example("docs/verl.md", "extra_info"))


@pytest.fixture(scope="module")
def workers():
    with Workers("verl") as started:
        yield started


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("loops.yaml").write_text(LOOPS)
    write_jsonl("tasks.jsonl", [TASK | {"extra_info": TASK["extra_info"] | {"index": at}} for at in range(3)])
    return save_model(tmp_path / "model")


def settings(*others, **rollout):
    rollout = {"name": "vllm", "n": 2, "prompt_length": 1500, "response_length": 600} | rollout
    return [
        *example("docs/verl.md", "data.train_files").split(),
        f"actor_rollout_ref.model.path={Path('model').absolute()}",
        "actor_rollout_ref.rollout.calculate_log_probs=true",
        "trainer.default_local_dir=checkpoints",
        *(f"actor_rollout_ref.rollout.{name}={value}" for name, value in rollout.items()),
        *others,
    ]


def use(**options):
    loop = LOOPS.replace("  environment: counter\n", "")
    Path("loops.yaml").write_text(loop + "".join(f"  {name}: {value}\n" for name, value in options.items()))


def jobs_in(row, tokenizer):
    """The job that sampled each turn."""
    return "".join(re.findall(r"job (\w)", tokenizer.decode(row["responses"])))


@pytest.mark.smoke
def test_the_recipe_gives_verl_our_rows(workers, tokenizer):
    moods = ["right", "wrong"]
    ours = our_rows(tokenizer, bundled("counter")[0], {"initial_count": 0, "expected_count": 5}, moods)
    ours.sort(key=lambda row: row.reward)
    assert [row.reward for row in ours] == [0, 1]
    sampling = {"temperature": 0.7, "top_p": 0.9, "top_k": 20}

    default = workers.run(settings=settings(**sampling), moods=moods)
    assert default["statuses"] == ["finished"]
    for theirs, row in zip(sorted(default["rows"], key=lambda row: row["rm_scores"][-1]), ours, strict=True):
        start = row.prompt_len
        assert (theirs["prompts"], theirs["input_ids"]) == (row.token_ids[:start], row.token_ids)
        assert (theirs["response_mask"], theirs["rollout_log_probs"]) == (row.token_mask[start:], row.logprobs[start:])
        assert sum(theirs["rm_scores"]) == row.reward
        assert (theirs["tag"]["min_global_steps"], theirs["tag"]["max_global_steps"]) == (0, 0)
    assert all(call["params"].items() >= sampling.items() for call in model_calls("a")[6:])

    older = workers.run(settings=settings("trainer.use_v1=false"), moods=moods)
    for at, row in zip(sorted(range(2), key=lambda at: sum(older["rm_scores"][at])), ours, strict=True):
        start, padding = row.prompt_len, [0] * (600 - len(row.token_ids) + row.prompt_len)
        attended = zip(older["input_ids"][at], older["attention_mask"][at], strict=True)
        assert [token for token, is_real in attended if is_real] == row.token_ids
        assert older["response_mask"][at] == row.token_mask[start:] + padding
        assert older["rollout_log_probs"][at] == row.logprobs[start:] + padding
        assert sum(older["rm_scores"][at]) == row.reward


def test_the_verifier_gets_the_source_and_the_ground_truth(workers):
    source = "class Env(Resources):\n    def verify(self, response):\n"
    source += "        return float(self.task['reward_model']['ground_truth'] == self.task['data_source'] == '007')\n"
    Path("truth.py").write_text("from gym_adapters import Resources\n" + source)
    write_jsonl("tasks.jsonl", [TASK | {"data_source": "007", "reward_model": {"ground_truth": "007"}}])
    use(environment="truth.py:Env")
    assert [sum(row["rm_scores"]) for row in workers.run(settings=settings())["rows"]] == [1, 1]


def test_a_failure_is_no_reward_to_train_on(workers):
    use(environment=TALLY)
    moods = ["right", "fatal", "wrong"]
    default = workers.run(settings=settings(n=3), moods=moods)
    assert default["statuses"] == ["finished"]
    assert sorted((row["extra_info"]["count"], sum(row["rm_scores"])) for row in default["rows"]) == [(5, 1), (15, 0)]

    older = workers.run(settings=settings("trainer.use_v1=false", n=3, temperature=0.5), moods=moods)
    trained = zip(map(sum, older["rm_scores"]), map(any, older["response_mask"]), strict=True)
    assert sorted(trained) == [(0, True), (0.5, False), (1, True)]


def test_a_group_with_no_row_is_a_failure_for_verl_to_replace(workers):
    use(environment=TALLY)
    assert workers.run(settings=settings(), moods=["fatal"]) == {"rows": [], "statuses": ["failure"], "stop": None}


def test_a_lone_survivor_is_not_trained_on_without_a_baseline(workers):
    use(environment=TALLY, journal="false")
    grpo, moods = "algorithm.adv_estimator=grpo", ["right", "fatal"]
    assert workers.run(settings=settings(grpo), moods=moods) == {"rows": [], "statuses": ["failure"], "stop": None}
    for request in (
        {"settings": settings(grpo, n=1)},
        {"settings": settings("algorithm.adv_estimator=gae")},
        {"settings": settings(grpo, **{"val_kwargs.n": 2}), "validate": True},
    ):
        assert len(workers.run(moods=moods, **request)["rows"]) == 1


def test_the_older_trainer_is_refused_where_a_failure_would_be_a_baseline(workers):
    def run(estimator, prompts):
        given = ("trainer.use_v1=false", f"algorithm.adv_estimator={estimator}", f"data.train_batch_size={prompts}")
        return workers.run(settings=settings(*given))

    with pytest.raises(AssertionError, match="ReMax would take"):
        run("remax", 8)
    with pytest.raises(AssertionError, match="8 workers cannot share 12 prompts"):
        run("grpo", 12)
    assert run("grpo", 16) and run("gae", 12)


def test_an_outage_is_waited_out_and_an_engine_that_fails_a_batch_stops_the_job(workers):
    use(environment="counter", journal="false", max_attempts=1)
    assert len(workers.run(settings=settings(n=1), faults=["down"] * 2)["rows"]) == 1
    result = workers.run(settings=settings("data.train_batch_size=64", n=1), tasks=[0] * 8, faults=["broken"] * 8)
    assert re.search("failed every rollout of a batch.*no logits", result["stop"])


def test_a_rollout_that_fills_the_server_s_window_is_scored(workers):
    use(environment=TALLY, journal="false")
    [whole] = workers.run(settings=settings(n=1))["rows"]
    window = len(whole["prompts"]) + whole["response_mask"].index(0) + 5
    [row] = workers.run(settings=settings(n=1), window=window)["rows"]
    assert row["extra_info"] == {"count": 2}


def test_a_rollout_stops_at_the_lengths_and_is_scored_as_it_stands(workers):
    use(environment=TALLY, journal="false")
    [whole] = workers.run(settings=settings(n=1))["rows"]
    tool_output = whole["response_mask"].index(0)
    second_reply = whole["response_mask"].index(1, tool_output)
    for length, end in ((second_reply - 3, tool_output), (second_reply + 3, second_reply + 3)):
        [row] = workers.run(settings=settings(n=1, response_length=length))["rows"]
        assert (row["responses"], row["extra_info"]) == (whole["responses"][:end], {"count": 2})

    [row] = workers.run(settings=settings(n=1, prompt_length=len(whole["prompts"]) - 4))["rows"]
    assert (row["input_ids"], row["response_mask"]) == (whole["input_ids"], [0] * 4 + whole["response_mask"])
    assert workers.run(settings=settings(prompt_length=10, response_length=10))["rows"] == []
    [row] = workers.run(settings=settings(n=1, **{"multi_turn.max_assistant_turns": 1}))["rows"]
    assert row["extra_info"] == {"count": 2}
    assert not Path("checkpoints").exists()


def test_each_branch_is_a_row(workers):
    use(environment=TALLY, agent=TWICE)
    short, long = workers.run(settings=settings(n=1))["rows"]
    assert (sum(short["response_mask"]), sum(short["rm_scores"]), sum(long["rm_scores"])) == (5, 1, 1)
    [mask] = workers.run(settings=settings("trainer.use_v1=false", n=1))["response_mask"]
    assert sum(mask) == sum(long["response_mask"])


def test_routed_experts_reach_verl_and_a_row_without_them_does_not(workers):
    replay = {"n": 1, "enable_rollout_routing_replay": True}
    for length in (600, 120):
        [row] = workers.run(settings=settings(response_length=length, **replay), routes=True)["rows"]
        assert row["routed_experts"][:-1] == experts_of(row["input_ids"])
    assert workers.run(settings=settings(**replay))["rows"] == []


def test_a_misspelt_option_stops_the_job(workers):
    use(environment="counter", max_step=3)
    with pytest.raises(AssertionError, match="Did you mean 'max_steps'"):
        workers.run(settings=settings("trainer.use_v1=false"))
    assert "Did you mean 'max_steps'" in workers.run(settings=settings())["stop"]
    # An asynchronous trainer saves the queue, so it must find the fault there only while it waits for a batch.
    training, waiting, later = workers.run(settings=settings("trainer.v1.trainer_mode=colocate_async"))["stop"]
    assert (training, later) == (None, None) and "Did you mean 'max_steps'" in waiting


def kill_in_the_last_turn(workers, job, versions, **rollout):
    """A job of two workers. Task 0 comes twice in its batch."""
    request = {"settings": settings(**rollout), "job": job, "versions": versions, "hold_turn": 2}
    pids = [workers.start(tasks=tasks, **request) for tasks in ([0, 1], [2, 0])]
    wait_for(lambda: sum(call["turn"] == 2 for call in model_calls(job)) == 8, 120)
    workers.kill(*pids)


def run_job(workers, job, version, **rollout):
    """The same batch, shared out in another way."""
    request = {"settings": settings(**rollout), "job": job, "versions": [version]}
    pids = [workers.start(tasks=tasks, **request) for tasks in ([2], [0], [1, 0])]
    rows = [row for pid in pids for row in workers.result_of(pid)["rows"]]
    workers.kill(*pids)
    assert len(rows) == 8
    return rows


@pytest.mark.parametrize("version", [0, 4])
def test_a_killed_job_reuses_its_finished_turns_on_other_workers(workers, tokenizer, version):
    use(environment=TALLY)
    save_checkpoint("checkpoints", 4)
    kill_in_the_last_turn(workers, "a", [version])
    rows = run_job(workers, "b", version)
    assert {jobs_in(row, tokenizer) for row in rows} == {"aab"}
    assert (len(model_calls("b")), len(read_jsonl("tools.log"))) == (8, 16)
    assert {sum(row["rm_scores"]) for row in rows} == {1}
    # Each task faces one problem, and each its own.
    draws = {(row["index"], re.search(r"\d{7}", tokenizer.decode(row["responses"]))[0]) for row in rows}
    assert len(draws) == len({draw for _, draw in draws}) == 3
    # The length still counts from a first prompt that this process has not seen.
    assert {call["params"]["max_tokens"] for call in model_calls("b")} == {model_calls("a")[-1]["params"]["max_tokens"]}


def test_a_killed_job_reuses_no_turn_from_weights_that_it_has_lost(workers, tokenizer):
    use(environment=TALLY)
    save_checkpoint("checkpoints", 4)

    kill_in_the_last_turn(workers, "a", [5])  # These weights were never saved.
    assert {jobs_in(row, tokenizer) for row in run_job(workers, "b", 5)} == {"bbb"}

    kill_in_the_last_turn(workers, "c", [4, 5])  # They changed under the rollouts.
    assert {jobs_in(row, tokenizer) for row in run_job(workers, "d", 4)} == {"ddd"}

    save_checkpoint("checkpoints", 4)  # A job went back, and reached this step with other weights.
    assert {jobs_in(row, tokenizer) for row in run_job(workers, "e", 4)} == {"eee"}
    assert len(list(Path("checkpoints/rollouts").glob("weights-*"))) == 1


def test_verl_is_told_which_weights_a_rollout_has_met(workers):
    [row] = workers.run(settings=settings(n=1), versions=[4, 5, 6])["rows"]
    assert (row["tag"]["min_global_steps"], row["tag"]["max_global_steps"]) == (4, 6)


@pytest.mark.timeout(600)
def test_real_ray_workers_are_killed_and_others_continue(workers, tokenizer):
    on_ray = ["transfer_queue.enable=true", "transfer_queue.backend.SimpleStorage.num_data_storage_units=1"]
    result = workers.run(settings=settings(*on_ray, **{"agent.num_workers": 2}), on_ray=True)
    assert [jobs_in(row, tokenizer) for row in result["rows"]] == ["aab"] * 4
    assert "responses_create_params must be an object" in result["stop"]
