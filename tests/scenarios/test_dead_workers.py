"""A rollout that kills its worker fails alone."""

import pytest

from gym_adapters import EpisodeServer, ResourcesServer, Rollouts
from gym_adapters.engines import ScriptedEngine
from support.cases import thorough
from support.cluster import SERVED, counter_row
from support.served import script

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("where", ["resources", thorough("typed"), "agent"])
@pytest.mark.slow
async def test_neighbours_spend_no_attempt(cluster, monkeypatch, where):
    monkeypatch.setenv("EVENTS", str(cluster.folder / "events.log"))
    if where == "resources":
        parts = ResourcesServer(cluster.add("resources", "resources", f"{SERVED}:Deadly")), ScriptedEngine(script)
    elif where == "typed":
        parts = [EpisodeServer(cluster.lay_out("Deadly", "typed").urls["environment"])]
    else:
        parts = [EpisodeServer(cluster.lay_out(agent=["--agent", f"{SERVED}:DeadlyAgent"]).urls["agent"])]
    cluster.start(workers=2)
    names = ["killer", *"abcdef"]
    async with Rollouts(*parts, journal=None, max_attempts=1) as rollouts:
        for name in names:
            await rollouts.submit(counter_row(name), group_id=name)
        outcomes = {group.id: group.outcomes[0] for group in await rollouts.take(len(names))}
    assert "that the process died" in outcomes.pop("killer").failure.message
    assert [(outcome.failure, outcome.reward) for outcome in outcomes.values()] == [(None, 1)] * 6
