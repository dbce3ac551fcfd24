"""Keeps `make test` short on slow machines: `make test-thorough` runs the rest of a costly table."""

import pytest


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def few_or_all(name, few, full):
    """Passes the test a count: a small one in `make test`, and the full one in `make test-thorough`."""
    return pytest.mark.parametrize(name, [few, thorough(full)])


def thorough_except(usual, cases):
    assert set(usual) <= set(cases)
    return [case if case in usual else thorough(case) for case in cases]
