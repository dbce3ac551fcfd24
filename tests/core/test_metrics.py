import json
import math
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_adapters.storage.scratch import DiskSorter
from gym_core import Failure, Group, Outcome
from gym_core.rollout.metrics import Tally
from gym_core.seeing.figure_texts import further_figures


def tally_of(*tasks):
    tally = Tally()
    for group, rewards in enumerate(tasks):
        for index, reward in enumerate(rewards):
            result = None if reward is None else {"reward": reward, "response": {"usage": {"output_tokens": 3}}}
            tally.add(Outcome(f"{group}-{index}", result, None if result else Failure("model_error", "down")))
    return tally


def test_standard_error_is_across_tasks_and_pass_at_k_is_unbiased():
    summary = tally_of([1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]).summary()
    assert summary.mean_reward == 0.25
    assert summary.standard_error == pytest.approx(statistics.stdev([0.25, 0.5, 0]) / math.sqrt(3))
    assert summary.pass_at_k == pytest.approx({"pass@1": 0.25, "pass@2": (1 / 2 + 5 / 6) / 3, "pass@4": 2 / 3})


def test_failures_are_counted_beside_the_mean_and_not_in_it():
    tally = tally_of([1, None], [None, None])
    summary = tally.summary()
    assert (summary.mean_reward, summary.standard_error, summary.failed_share) == (1, None, 0.75)
    assert summary.failures_by_kind == {"model_error": 3}
    assert json.loads(b"".join(tally.aggregate_metrics("e", {})))[0]["agent_metrics"]["mean/output_tokens"] == 3
    assert tally_of([None]).summary().mean_reward is None


def test_a_run_counts_what_another_program_s_agent_says_of_its_ending_and_its_tokens():
    tally = Tally()
    tally.add(Outcome("0-0", {"reward": 0, "response": {"incomplete_details": {"reason": "max_output_tokens"}}}))
    tally.add(Outcome("0-1", {"reward": 1, "response": {"usage": {"input_tokens": 5, "output_tokens": 3}}}))
    assert dict(further_figures(tally.summary())) == {
        "All pass": "pass^2 0.000",
        "No signal": "0.0% of the groups have one reward in all their rollouts",
        "Truncated": "50.0% (max_output_tokens 1)",
        "Tokens": "5 in and 3 out; that leaves out 1 result with no counts",
    }


def test_masked_and_failed_rollouts_count_in_no_mean_row_or_advantage():
    result = {"reward": 1, "response": {"usage": {"output_tokens": 3}}}
    scored, masked = Outcome("0-0", result, None), Outcome("0-1", result | {"reward": 9, "mask_sample": True}, None)
    failed, tally = Outcome("0-2", None, Failure("model_error", "down")), Tally()
    for outcome in (scored, masked, failed):
        tally.add(outcome)
    assert tally.summary().mean_reward == 1
    assert (failed.training_rows(), masked.training_rows()[0].untrainable) == ([], "masked by the verifier")
    assert Group("0", {}, (scored, masked, failed)).advantages() == {"0-0": 0}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.floats(-1e6, 1e6)), min_size=2, max_size=30), st.integers(1, 30))
def test_figures_are_exact_and_the_same_from_disk_as_from_memory(scores, repeats):
    tallies, odd = [Tally(), Tally(DiskSorter)], "half \ud83d of \0 a name"
    for tally, order in zip(tallies, (scores, scores[::-1]), strict=True):
        for index, (task, reward) in enumerate(order * repeats):
            tally.add(Outcome(f"{task}-{index}", {"reward": reward, odd: task, "response": {}}))
    in_memory, on_disk = (json.loads(b"".join(tally.aggregate_metrics("e", {})))[0] for tally in tallies)
    assert in_memory == on_disk
    rewards, figures = [reward for _, reward in scores] * repeats, on_disk["agent_metrics"]
    exact = {"mean": statistics.fmean, "median": statistics.median, "min": min, "max": max}
    assert {name: figures[f"{name}/reward"] for name in exact} == {name: of(rewards) for name, of in exact.items()}
    assert figures["std/reward"] == pytest.approx(statistics.stdev(rewards), abs=1e-6)
    assert [each["_ng_task_index"] for each in on_disk["group_level_metrics"]] == sorted(dict(scores))
    assert figures[f"max/{odd}"] == max(dict(scores))
