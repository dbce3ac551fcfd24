from gym_core.backoff import Backoff


def test_a_burst_of_failures_is_one_pause_and_one_scout_goes_first():
    backoff = Backoff(timeout=100)
    for _ in range(64):
        backoff.failed(0, now=0)
    assert backoff.wait(0) == 0.25
    assert [backoff.wait(0.25) for _ in range(3)] == [0, 1, 1]
    backoff.succeeded(backoff.round)
    assert backoff.wait(0.25) == 0


def test_pauses_double_up_to_ten_seconds_until_the_timeout():
    backoff, now, pauses = Backoff(timeout=40), 0.0, []
    while not backoff.failed(backoff.round, now):
        pauses.append(backoff.wait(now))
        now += pauses[-1]
    assert pauses == [0.25, 0.5, 1, 2, 4, 8, 10, 10, 4.25]


def test_a_reply_to_an_earlier_call_does_not_lift_a_rate_limit():
    backoff = Backoff(timeout=100)
    backoff.failed(0, now=0, retry_after=60)
    backoff.succeeded(0)
    assert (backoff.wait(1), backoff.down_since) == (59, None)
