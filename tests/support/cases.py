"""Keeps `make test` short on slow machines: `make test-thorough` runs the rest of a costly table."""

import pytest


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def thorough_except(usual, cases):
    assert set(usual) <= set(cases)
    return [case if case in usual else thorough(case) for case in cases]
