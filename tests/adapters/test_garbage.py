"""Nobody has to tune the garbage collector, and whoever does keeps their setting."""

import gc

import pytest

from gym_adapters import Resources, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.garbage import paced_collections


@pytest.fixture(autouse=True)
def default_threshold():
    before = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*before)


def collections():
    return sum(generation["collections"] for generation in gc.get_stats())


def test_collections_grow_rarer_as_the_heap_grows():
    with paced_collections():
        before = collections()
        held = [[] for _ in range(1_000_000)]
        assert 0 < collections() - before < 25  # It would be 1,400.
        held.clear()
        gc.collect()
        assert gc.get_threshold()[0] == 20_000


@pytest.mark.parametrize("own", [0, 700, 10**7])
def test_own_threshold_is_never_lowered_and_holds_after_the_last_run(own):
    gc.set_threshold(own)
    with paced_collections():
        with paced_collections():
            gc.collect(0)
        assert gc.get_threshold()[0] == (own and max(own, 20_000))
    assert gc.get_threshold()[0] == own


@pytest.mark.parametrize("collects", [False, True])
def test_threshold_that_is_set_during_a_run_outlasts_it(collects):
    with paced_collections():
        gc.set_threshold(900)
        if collects:
            gc.collect(0)
    assert gc.get_threshold()[0] == 900


@pytest.mark.anyio
async def test_rollouts_pace_it_while_they_are_open():
    class Anything(Resources):
        def verify(self, response):
            return 1

    async with Rollouts(Anything, ScriptedEngine(lambda request: "Done."), journal=None):
        assert gc.get_threshold()[0] >= 20_000
    assert gc.get_threshold()[0] == 700
