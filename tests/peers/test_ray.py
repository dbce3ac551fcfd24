"""Sessions on a real Ray cluster of three nodes, of which the head takes none."""

import os
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import ray
from pydantic import BaseModel
from ray.cluster_utils import Cluster

from gym_adapters import Resources, Rollouts, tool
from gym_adapters.engines import ScriptedEngine
from gym_adapters.integrations.ray import RayExecutor
from gym_core import SetupError
from support import world
from support.command import read_jsonl, wait_for, write_jsonl
from support.harness import row

_NOTICE_DEATH_SOON = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_failure_threshold": 5,
}


@pytest.fixture(scope="module")
def nodes():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, pytest.MonkeyPatch.context() as patch:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray asks for cloud metadata.
        for name, value in {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": Path(__file__).parents[1]}.items():
            patch.setenv(name, str(value))
        small = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=_NOTICE_DEATH_SOON, **small)
            cluster.workers = [cluster.add_node(num_cpus=2, **small) for _ in range(2)]
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
            patch.setenv("RAY_ADDRESS", cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def walking_in(folder):
    class State(BaseModel):
        position: int = 0

    class Walk(Resources):
        checkpoint_mode = "exported"
        state: State

        @tool
        def move(self, turn: int, size: int, who: str):
            world.log(turn, os.getpid(), path=folder / "moves")
            while (folder / f"hold-{turn}").exists():
                time.sleep(0.01)
            self.state.position += size + self.rng.randrange(10)
            return self.state.position

        async def verify(self, response):
            return self.state.position + len(await self.judge("grader", "How was it?"))

    return Walk


def opened(folder, **options):
    engine, judges = ScriptedEngine(lambda request: world.walk(request.messages)), {"grader": ScriptedEngine()}
    return Rollouts(walking_in(folder), engine, judges=judges, journal=None, **options)


def results(rollouts):
    outcomes = [outcome for group in rollouts.take(100) for outcome in group.outcomes]
    return sorted((each.rollout_id, each.failure, each.reward, each.training_rows()) for each in outcomes)


def test_a_worker_and_then_a_node_die_and_a_checkpoint_moves_to_other_workers(nodes, tmp_path):
    def submit(rollouts):
        for index in range(8):
            rollouts.submit(row(f"task-{index}"), size=2)

    def workers_once_all_reach(turn):
        def moves():
            return [pid for at, pid in read_jsonl(tmp_path / "moves") if at == turn]

        wait_for(lambda: len(moves()) >= 16, 120)
        return moves()

    with opened(tmp_path) as rollouts:
        submit(rollouts)
        unbroken = results(rollouts)
    assert len(unbroken) == 16 and all(failure is None for _, failure, *_ in unbroken)
    (tmp_path / "moves").unlink()
    for turn in (1, 3):
        (tmp_path / f"hold-{turn}").touch()

    with opened(tmp_path, executor=RayExecutor(2)) as rollouts:
        submit(rollouts)
        first = workers_once_all_reach(1)
        assert len(set(first)) == 2
        os.kill(first[0], signal.SIGKILL)
        (tmp_path / "hold-1").unlink()
        ancestors = {each.pid for each in psutil.Process(workers_once_all_reach(3)[0]).parents()}
        [node] = [each for each in nodes.workers if each.all_processes["raylet"][0].process.pid in ancestors]
        rollouts.checkpoint(tmp_path / "saved", timeout=2)
        nodes.remove_node(node, allow_graceful=False)
        wait_for(lambda: len(workers_once_all_reach(3)) > 16, 120)
        (tmp_path / "hold-3").unlink()
        assert results(rollouts) == unbroken
    assert len(workers_once_all_reach(0)) == 16  # No finished step ran again.

    for executor in (RayExecutor(1), None):
        with opened(tmp_path, executor=executor) as rollouts:
            rollouts.restore(tmp_path / "saved")
            assert results(rollouts) == unbroken
    assert len(workers_once_all_reach(0)) == 16


@pytest.mark.smoke
def test_the_command_joins_a_cluster(nodes, gym):
    write_jsonl(gym.folder / "rows.jsonl", [row(initial_count=n, expected_count=5) for n in range(6)])
    command = ["eval", "run", "--environment", "counter", "--input", "rows.jsonl", "--engine", "scripted"]
    gym(*command, "--output", "here.jsonl")
    assert gym.json(*command, "--output", "out.jsonl", "--executor", "ray", "--workers", 2)["scored"] == 6
    assert gym.rows() == gym.rows("here.jsonl")


def test_workers_that_find_no_room_are_named(nodes, tmp_path):
    with (
        pytest.raises(SetupError, match="no room"),
        opened(tmp_path, executor=RayExecutor(1, num_cpus=9, start_timeout=2)),
    ):
        pass
