"""The speed of a run, and what limits it."""

import pytest

from gym_core.seeing.pace import Pace, Rate


def test_a_rate_forgets_what_is_older_than_half_a_minute():
    rate = Rate()
    totals = [100 * min(second, 60) for second in range(100)]
    rates = [rate.after(second, total) for second, total in enumerate(totals)]
    assert (rates[0], rates[1], rates[60], rates[75], rates[90]) == (0, 100, 100, 50, 0)


@pytest.mark.parametrize(
    ("busy", "workers_busy", "limit"),
    [(0.5, [], None), (0.95, [], "owner"), (0.1, [1, 0.9], "workers"), (0.1, [1, 0.3], None), (0.9, [1], "owner")],
)
def test_the_limit_is_whoever_has_no_time_to_spare(busy, workers_busy, limit):
    assert Pace(busy=busy, workers_busy=workers_busy).limited_by == limit
