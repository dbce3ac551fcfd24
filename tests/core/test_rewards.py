"""Rounding is no signal, a pass follows the scale, and a mean says what it leaves out."""

import json
import struct

import pytest

from gym_adapters.pages import read_page
from gym_core import Failure, Group, Outcome
from gym_core.rollout.estimates import pass_rates
from gym_core.rollout.metrics import Tally, metrics_of
from gym_core.rollout.rewards import PassRule, levelled
from gym_core.seeing.comparison import Scores, compare
from gym_core.seeing.report import RunReport


def single(number):
    return struct.unpack("f", struct.pack("f", number))[0]


def result(reward, task=0, **more):
    request = {"responses_create_params": {"input": "Go."}}
    return request | {"_ng_task_index": task, "reward": reward, "response": {"output": []}} | more


def advantages(*rewards):
    outcomes = tuple(Outcome(f"0-{index}", result(reward)) for index, reward in enumerate(rewards))
    return list(Group("0", {}, outcomes).advantages().values())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (0.1 + 0.2, 0.3),
        (0.1 + 0.2 - 0.3, 0),
        ((0.1 + 0.2 - 0.3) / 3, 0),
        (1e6 + 0.1 + 0.2, 1e6 + 0.3),
        (1e6 + 0.1 + 0.2 - (1e6 + 0.3), 0),
        (1e6 + 0.1 - 1e6, 0.1),
        (1e18 + 128, 1e18),
        (sum([0.1] * 10), 1),
        (single(0.3), 0.3),
        (single(-73.3), -73.3),
        (single(1e6 + 0.3), 1e6 + 0.3),
        (single(0.1) + single(0.2) - single(0.3), 0),
        (single(1 - 2**-24), 1),
    ],
)
def test_rounding_gives_no_advantage(one, other):
    assert advantages(one, other, other) == [0, 0, 0]


@pytest.mark.parametrize(
    ("low", "high"),
    [
        (0.3, 0.31),
        (0, 1e-9),
        (1e-12, 2e-12),
        (1 - 1e-8, 1),
        (1e6, 1e6 + 0.001),
        (1e6, 1e6 + 0.5),
        (1e9, 1e9 + 0.5),
        (1e12, 1e12 + 1),
        (1 / 3, 1 / 3 + 1e-9),
        (single(1e-8), single(2e-8)),
        (single(0.3), single(0.30001)),
        (1e308, 1.7e308),
    ],
)
def test_a_real_gap_keeps_its_advantage(low, high):
    assert advantages(low, high) == pytest.approx([-1, 1], abs=1e-3)


def test_rounding_is_levelled_beside_a_real_gap_and_small_steps_do_not_add_up():
    assert levelled([single(0.3), 0.31, 0.1 + 0.2, 0.3]) == [0.3, 0.31, 0.3, 0.3]
    steps = levelled(0.5 + step * 1e-13 for step in range(1000))
    assert steps[-1] - steps[0] == pytest.approx(1e-10, rel=0.02)


def test_compare_counts_no_win_for_rounding():
    a, b = Scores(), Scores()
    for task, (old, new) in enumerate([([0.3], [0.1 + 0.2]), ([0.1, 0.2], [0.15]), ([0.3, 0], [single(0.3), 0])]):
        for scores, rewards in ((a, old), (b, new)):
            for reward in rewards:
                scores.add(result(reward, task))
    found = compare(a, b, 0.95)
    assert (found.higher, found.lower, found.interval) == (0, 0, (0, 0))


@pytest.mark.parametrize(
    ("rule", "rewards", "rate"),
    [
        (PassRule(), [0, 0.5, sum([0.1] * 10), 1 + 2**-52], 0.5),
        (PassRule(), [1, 2], None),
        (PassRule(), [1, -1], None),
        (PassRule.of_scale(0, 100, True), [2, 99, 100, 0], 0.25),
        (PassRule.of_scale(0, 0.9, True), [single(0.9)], 1),
        (PassRule.of_scale(0, 1, False), [0.1 + 0.2 - 0.3, 1, 1, 0.5], 0.25),
        (PassRule.of_scale(0, 9, False).with_threshold(3), [2, 3, 0, 4], 0.75),
        (PassRule().with_threshold(0), [-1, 0, 5, 7], 0.75),
    ],
)
def test_a_pass_follows_the_scale(rule, rewards, rate):
    assert pass_rates([rewards], rule).get("pass@1") == rate


def from_a_run(results):
    tally = Tally()
    for index, each in enumerate(results):
        ending = {"result": each} if "reward" in each else {"failure": Failure("model_error", "down")}
        tally.add(Outcome(f"{each['_ng_task_index']}-{index}", **ending))
    return json.loads(b"".join(tally.aggregate_metrics("e", {})))[0]


in_a_run_and_a_server = pytest.mark.parametrize("metrics", [from_a_run, metrics_of])


@in_a_run_and_a_server
def test_nested_numbers_get_metrics_but_not_those_of_the_transcript(metrics):
    noise = {"response": {"output": [], "top_p": 1}, "responses_create_params": {"seed": 1}, "ids": [*range(99)]}
    parts = [{"parts": {"form": form, "tests": [{"ok": True}], "_own": 1, "why": "so"}} for form in (0, 0.5)]
    figures = metrics([result(1, **each, **noise) for each in parts])["agent_metrics"]
    means = {name: value for name, value in figures.items() if name.startswith("mean/")}
    assert means == {"mean/reward": 1, "mean/parts/form": 0.25, "mean/parts/tests/0/ok": 1}


@in_a_run_and_a_server
def test_ever_new_keys_are_bounded_and_crowd_out_no_other_field(metrics):
    results = [result(1, by_id={f"id{index}": 1}) for index in range(1000)] + [result(1, parts={"late": 2})]
    figures = metrics(results)["agent_metrics"]
    assert sum(name.startswith("mean/by_id/") for name in figures) == 200
    assert (figures["numbers_without_metrics"], figures["mean/parts/late"]) == (800, 2)


@in_a_run_and_a_server
def test_each_mean_stands_with_the_share_that_it_leaves_out(metrics):
    results = [result(1, bonus=2), result(0), result(9, mask_sample=True), {"_ng_task_index": 0}, result(1, task=1)]
    found = metrics(results)
    shares = {name: value for name, value in found["key_metrics"].items() if name.startswith(("left", "fail", "mask"))}
    assert shares == {"left_out_share": 0.4, "failed_share": 0.2, "masked_share": 0.2, "left_out_share/bonus": 0.8}
    of_tasks = [(each["mean/reward"], each["left_out_share"]) for each in found["group_level_metrics"]]
    assert of_tasks == [(0.5, 0.5), (1, 0)]


def test_the_report_s_mean_has_its_share_and_its_pass_rate_has_its_rule():
    report = RunReport(PassRule.of_scale(0, 5, False))
    for each in (result(0), result(1), result(1), result(1), result(0, mask_sample=True)):
        report.add_result(each)
    for _ in range(3):
        report.add_failure({"failure_kind": "model_error"})
    page = b"".join(report.page(read_page("report"), "run", [])).decode()
    assert "50.0% left out (37.5% failed, 12.5% masked)" in page
    assert "<b>0.250</b><small>pass@1: a reward of 0 or less passes" in page
