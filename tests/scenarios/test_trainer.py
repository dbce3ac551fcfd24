"""`Rollouts` as a trainer's controller."""

import itertools
import re

import anyio
import pytest

from gym_adapters import EpisodeServer, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_core import InputError, InvalidStateError, RunChangedError, TrainerSettings
from support import served
from support.cluster import Cluster, counter_row, http
from support.command import TOKEN
from support.http_server import JsonServer

pytestmark = pytest.mark.anyio

SWITCHES = ("capability_discovery", "token_capture", "participant_checkpointing")


class Tap(JsonServer):
    """Passes requests on, and notes them."""

    def __init__(self, url, seen):
        super().__init__()
        self._url, self._seen = url, seen

    def handle(self, path, body, headers):
        self._seen.append((path, body))
        passed = {name: headers[name] for name in ("authorization", "x-gym-epoch") if name in headers}
        reply = http("GET" if body is None else "POST", self._url + path, body, headers=passed)
        return reply.status_code, reply.content


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("servers")) as cluster:
        yield cluster.lay_out().start()


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.005)


@pytest.mark.parametrize(("discovery", "capture", "checkpointing"), list(itertools.product([False, True], repeat=3)))
async def test_each_combination_of_switches_runs_a_batch(servers, tmp_path, discovery, capture, checkpointing):
    chosen, seen = dict(zip(SWITCHES, (discovery, capture, checkpointing), strict=True)), []
    if checkpointing and not capture:
        with pytest.raises(ValueError, match="participant_checkpointing needs token_capture"):
            TrainerSettings(**chosen)
        return
    group_id = "g" + "".join(str(int(on)) for on in chosen.values())
    with Tap(servers.urls["agent"], seen) as agent, Tap(servers.urls["model"], seen) as model:
        named = {"participants": [agent.root, model.root, servers.urls["resources"]], "control_token": TOKEN}
        async with Rollouts(
            EpisodeServer(agent.root), journal=None, settings=TrainerSettings(**chosen), **named
        ) as run:
            await run.submit(counter_row("a"), size=2, group_id=group_id)
            [group] = await run.take()
            if checkpointing:
                assert len((await run.checkpoint(servers.folder / group_id)).participants) == 3

    assert [outcome.reward for outcome in group.outcomes] == [1, 1]
    assert [not each.training_rows()[0].untrainable for each in group.outcomes] == [capture] * 2
    sent = sorted((body for path, body in seen if path == "/run"), key=lambda body: body["_ng_rollout_index"])
    for index, body in enumerate(sent):
        assert re.fullmatch(rf"run-\w+\.{group_id}-{index}", body.pop("_ng_rollout_id"))
    named_as = {"_ng_attempt_index": 0} if capture else {}
    assert sent == [counter_row("a") | {"_ng_task_index": 1, "_ng_rollout_index": i} | named_as for i in (0, 1)]
    expected = {"health", "run"} | ({"status"} if discovery or capture else set())
    expected |= {"forget" if checkpointing else "delete"} if discovery or capture else set()
    expected |= {"calls"} if capture else set()
    expected |= {"reset", "pause", "prepare", "commit", "resume", "write"} if checkpointing else set()
    assert {path.rpartition("/")[2] for path, _ in seen} - {"server_instances"} == expected


async def test_restore_discards_what_came_later_and_a_damaged_checkpoint_is_an_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVENTS", "events.log")
    log = Cluster(tmp_path)

    def opened(journal="journal.sqlite", **options):
        return Rollouts(served.Counter, ScriptedEngine(served.script), journal=journal, **options)

    log.hold("call2-running")
    async with opened() as run:
        for name in ("trained", "taken", "running"):
            await run.submit(counter_row(name), group_id=name)
        await run.take(2)
        await run.acknowledge("trained")
        await until(lambda: log.logged("held"))
        assert (await run.checkpoint("c1")).continued == ["running-0"]
        with pytest.raises(InvalidStateError, match="already holds a checkpoint"):
            await run.checkpoint("c1")
        with pytest.raises(InputError, match="before the first submit"):
            await run.restore("c1")
        log.release()
        await run.submit(counter_row("later"), group_id="later")
        await run.acknowledge(*await run.take(2))

    for journal in ("journal.sqlite", "elsewhere.sqlite", None):
        async with opened(journal) as run:
            await run.restore("c1")
            assert {group.id: group.outcomes[0].reward for group in await run.take(9)} == {"taken": 1, "running": 1}
    assert (log.calls("taken"), log.calls("running")) == ([1, 2, 3], [1, 2, 3] + [2, 3] * 3)

    async with opened(None, seed=1) as run:
        with pytest.raises(RunChangedError, match="seed"):
            await run.restore("c1")
    with (tmp_path / "c1/journal.sqlite").open("r+b") as file:
        file.truncate(4096)
    async with opened() as run:
        with pytest.raises(InvalidStateError, match="does not match its digest"):
            await run.restore("c1")
        assert run.submitted() == {"taken": 1, "running": 1}


async def test_an_acknowledged_failure_is_forgotten_and_its_id_can_be_used_again(servers):
    named = {"participants": list(servers.urls.values()), "control_token": TOKEN}
    async with Rollouts(EpisodeServer(servers.urls["agent"]), journal=None, **named) as run:
        for row, reward in ((counter_row("a") | {"initial": "three"}, None), (counter_row("a"), 1)):
            await run.submit(row, group_id="again")
            [group] = await run.take()
            assert group.outcomes[0].reward == reward
            await run.acknowledge(group)
    assert {servers.status(name)["retired_rollouts"] for name in servers.urls} == {0}


async def test_a_cancelled_checkpoint_reopens_the_servers(servers):
    named = {"participants": list(servers.urls.values()), "control_token": TOKEN}
    servers.hold("add1-slow")
    async with Rollouts(EpisodeServer(servers.urls["agent"]), journal=None, **named) as run:
        await run.submit(counter_row("slow"))
        await until(lambda: servers.logged("tool", "slow"))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run.checkpoint, servers.folder / "cancelled")
            await until(lambda: servers.status("agent")["phase"] == "preparing")
            tasks.cancel_scope.cancel()
        assert {servers.status(name)["phase"] for name in servers.urls} == {"idle"}
        servers.release()
        assert (await run.take())[0].outcomes[0].reward == 1
