"""Keeps `make test` short on slow machines: `make test-thorough` runs the rest of a costly table."""

import pytest


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def few_or_all(name, few, full):
    """Passes the test a count: a small one in `make test`, and the full one in `make test-thorough`."""
    return pytest.mark.parametrize(name, [few, thorough(full)])


def seeds_in_batches(few, full, *, size):
    """Passes the test `seeds`: a few in `make test`, and the rest in cases that stay well within the time limit."""
    rest = [range(start, min(start + size, full)) for start in range(few, full, size)]
    cases = [range(few), *map(thorough, rest)]
    return pytest.mark.parametrize("seeds", cases, ids=lambda seeds: f"{seeds[0]} to {seeds[-1]}")


def thorough_except(usual, cases):
    assert set(usual) <= set(cases)
    return [case if case in usual else thorough(case) for case in cases]
