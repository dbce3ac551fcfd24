"""The verdict on an episode that another library has played and scored."""

import math

import pytest

from gym_core.rollout.agent_runs import AgentRun, Seats, verdict_on
from gym_core.rollout.outcome import FailureKind, StepFailed


def run(seat, is_trained=True, **rewards):
    return AgentRun(seat=seat, is_trained=is_trained, rewards=rewards, metrics={"turns": 2})


def test_a_role_that_runs_again_gets_a_new_seat():
    seats = Seats()
    roles = ["solver", "judge", "solver", "solver"]
    assert [seats.next_for(role) for role in roles] == ["solver", "judge", "solver#2", "solver#3"]


def test_the_reward_of_one_run_is_the_sum_of_its_parts():
    assert verdict_on([run("solver", correct=1.0, length=-0.25)]) == {
        "reward": 0.75,
        "reward_components": {"correct": 1.0, "length": -0.25},
        "metrics": {"turns": 2},
    }


def test_the_mean_counts_a_zero_and_no_seat_that_is_untrained_or_unscored():
    runs = [run("a", correct=1.0), run("b", correct=0.0), run("judge", is_trained=False, correct=9.0), run("c")]
    assert verdict_on(runs) == {
        "reward": 0.5,
        "seat_rewards": {"a": 1.0, "b": 0.0, "judge": None, "c": None},
        "metrics": {seat: {"turns": 2} for seat in ("a", "b", "judge", "c")},
    }


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([], "no reward for any agent"),
        ([run("a"), run("judge", is_trained=False, correct=1.0)], "no reward for any agent"),
        ([run("a", correct=1.0, style=None)], "The reward style of a is None"),
        ([run("a", correct=1.0), run("b", correct=math.nan)], "The reward correct of b is nan"),
    ],
)
def test_a_missing_reward_is_a_failure_and_not_a_zero(runs, message):
    with pytest.raises(StepFailed, match=message) as failed:
        verdict_on(runs)
    assert failed.value.kind is FailureKind.INVALID_REWARD
