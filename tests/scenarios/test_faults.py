"""What gym-core's controller and servers survive, where the stock protocol gives up. Real processes throughout."""

import os
import shutil
import signal
import time

import pytest

from gym_core import CheckpointError, EpisodeId, InvalidStateError, SetupError, StaleCheckpointError
from support.cases import thorough
from support.cluster import SERVED, OurController, StockController, code_of, http, reward_of, send
from support.command import wait_for


def keys(episodes):
    return [episode.capture_key for episode in episodes]


def crash(cluster):
    cluster.kill()
    cluster.release()
    cluster.start()


@pytest.mark.parametrize("flow", ["typed", thorough("legacy")])
def test_straggler_goes_in_at_its_recovery_point_and_is_named(cluster, flow):
    controller = OurController(cluster.lay_out(flow=flow).start())
    cluster.hold("add2-slow")
    slow = cluster.run("slow")
    wait_for(lambda: cluster.logged("tool", "slow") == [[1], [2]])
    cluster.run_until_held("quick", call=1)

    # Steps are waited for during two thirds of the timeout. Of those 2 s are left, and all of the third for saving.
    saved = controller.checkpoint("c1", ["quick", "slow"], timeout=180, spent=118)
    assert (saved.continued, saved.restarts) == (["quick", "slow"], [])
    assert [(each.key, each.instance, each.step) for each in saved.stragglers] == [
        ("slow", "agent", "The tool add"),
        ("slow", "resources", "The tool add"),
    ]
    assert all(each.age_seconds > 1 for each in saved.stragglers)
    assert StockController(cluster).prepare("stock", seconds=1) == {"slow"}
    refused = cluster.control("agent", "commit", "stock", checkpoint_dir="stock", episode_ids=[{"rollout_id": "slow"}])
    assert code_of(refused) == "restart_in_scope"
    StockController(cluster).resume("stock")
    cluster.release("add2-slow")
    assert reward_of(slow) == 1

    crash(cluster)
    assert keys(controller.restore("c1").continued) == ["quick-a1", "slow-a1"]
    assert [reward_of(cluster.run(key)) for key in ("quick-a1", "slow-a1")] == [1, 1]
    # Its step runs again, on the state from before it.
    assert (cluster.logged("tool", "slow"), cluster.calls("slow")) == ([[1], [2], [2]], [1, 2, 3, 3])


def test_a_bad_record_or_a_failing_hook_costs_one_rollout(cluster, gym):
    controller = OurController(cluster.lay_out("Sandbox", "typed").start())
    names = ["bad-export", "bad-record", "bad-restore", "sound"]
    cluster.run_until_held(*names)
    cluster.hold("export-bad-export")
    saved = controller.checkpoint("c1", names)
    assert (saved.continued, saved.restarts) == (names[1:], ["bad-export"])
    assert "the snapshot service is down (served.py, line" in saved.failed["bad-export"]

    [records] = cluster.folder.glob("c1/gym/agent/agent/records-*")
    lines = records.read_bytes().splitlines(keepends=True)
    records.write_bytes(b"".join(line[:40] + b"?" + line[41:] if b'"bad-record"' in line else line for line in lines))
    report = gym.json("checkpoint", "verify", "c1", status=1)
    assert (report["restorable"], list(report["lost"])) == (True, ["bad-record"])
    crash(cluster)
    cluster.hold("restore-bad-restore")

    restored = controller.restore("c1")
    assert keys(restored.continued) == ["sound-a1"]
    assert keys(restored.restarts) == ["bad-export-a1", "bad-record-a2", "bad-restore-a2"]
    assert "fails its digest" in restored.failed["bad-record"] and "unreadable" in restored.failed["bad-restore"]
    assert [reward_of(cluster.run(key)) for key in keys(restored.continued + restored.restarts)] == [1] * 4
    assert [len(cluster.logged("seed", name)) for name in names] == [2, 2, 2, 1]
    assert cluster.holds_nothing()


def test_a_worker_that_dies_in_its_export_is_named(cluster):
    cluster.lay_out("Sandbox", "typed").start("resources", workers=2).start("model", "agent", "environment")
    controller = OurController(cluster)
    cluster.run_until_held("a")
    cluster.hold("deadly-export")
    saved = controller.checkpoint("c1", ["a"])
    assert saved.restarts == ["a"] and "has died" in saved.failed["a"]


def test_mixed_or_incomplete_checkpoints_are_refused(cluster, gym):
    controller = OurController(cluster.lay_out().start())
    cluster.run_until_held("a")
    for name in ("mixed", "other", "cut-short", "part-missing", "unpublished"):
        controller.save(name, ["a"])
    shutil.rmtree(cluster.folder / "mixed/gym/resources")
    shutil.copytree(cluster.folder / "other/gym/resources", cluster.folder / "mixed/gym/resources")
    next(cluster.folder.glob("cut-short/gym/agent/agent/records-*")).write_text('{"episode_id"')
    shutil.rmtree(cluster.folder / "part-missing/gym/model")
    (cluster.folder / "unpublished/checkpoint.json").unlink()

    for name, said in {"mixed": "is from other", "cut-short": "0 of 1 records", "part-missing": "is missing"}.items():
        assert said in gym.json("checkpoint", "verify", name, status=1)["faults"][0]
        with pytest.raises(InvalidStateError, match=said):
            controller.restore(name)
        assert cluster.holds_nothing()
    assert "checkpoint.json is missing" in gym("checkpoint", "verify", "unpublished", status=1).stderr

    del cluster.urls["model"]
    with pytest.raises(InvalidStateError, match="taken of agent/agent, model/model, resources/resources"):
        controller.restore("other")


@pytest.mark.slow
def test_one_checkpoint_restores_again_and_again_into_live_servers_and_fences_the_last_run(cluster):
    controller = OurController(cluster.lay_out(flow="typed").start())
    [zombie] = cluster.run_until_held("a")
    controller.save("c1", ["a"])
    for _ in range(3):
        old_controller, old_headers = controller.attached(), cluster.headers or {"x-gym-epoch": "0"}
        assert keys(controller.restore("c1").continued) == ["a-a1"]
        assert code_of(zombie.result(60)) == "stale_attempt"

        # The last run used the very same attempt number. Only its epoch tells it apart.
        late = http(
            "POST", f"{cluster.urls['model']}/ng-rollout/a-a1/v1/responses", {"input": "a"}, headers=old_headers
        )
        assert code_of(late) == "stale_attempt"
        with pytest.raises(StaleCheckpointError):
            old_controller.retire([EpisodeId("a", 1)], now=time.time(), timeout=60).run(send)
        cluster.release()
        assert reward_of(cluster.run("a-a1")) == 1
        controller.retire(["a-a7"])
        [zombie] = cluster.run_until_held("a-a8")
    assert len(cluster.logged("seed", "a")) == 1 + 3


@pytest.mark.parametrize(("flow", "killed"), [("legacy", "resources"), ("typed", "resources"), ("typed", "model")])
def test_one_killed_server_is_recovered_while_the_rest_keep_running(cluster, flow, killed):
    cluster.lay_out(flow=flow).start()
    replies = cluster.run_until_held("a", "b")
    cluster.kill(killed)
    cluster.start(killed).release()
    assert list(map(reward_of, replies)) == [1, 1]
    assert cluster.calls("a") == ([1, 2, 2, 3] if killed == "model" else [1, 2, 3])
    # Only an environment server has to seed again: an agent that seeded the session holds its state.
    assert len(cluster.logged("seed", "a")) == (2 if (flow, killed) == ("typed", "resources") else 1)


def test_a_killed_worker_costs_no_turn(cluster):
    cluster.lay_out().start("model").start("resources", workers=2).start("agent")
    replies = cluster.run_until_held("a", "b")
    os.kill(cluster.logged("seed", "a")[0][0], signal.SIGKILL)
    cluster.release()
    assert list(map(reward_of, replies)) == [1, 1]
    assert (cluster.calls("a"), cluster.logged("tool", "a")) == ([1, 2, 3], [[1], [2]])


def test_admission_reopens_before_the_disk_write(cluster):
    controller = OurController(cluster.lay_out(flow="typed").start()).attached()
    [reply] = cluster.run_until_held("a")
    saving = controller.save("c1", str(cluster.folder / "c1"), [EpisodeId("a")], now=time.time(), timeout=60)
    while not saving.calls[0].route.endswith("write"):
        saving.answer(list(map(send, saving.calls)))
    assert not (cluster.folder / "c1").exists()
    cluster.release()
    assert reward_of(reply) == 1

    (cluster.folder / "c1/checkpoint.json").write_bytes(saving.run(send).to_bytes())
    crash(cluster)
    OurController(cluster).restore("c1")
    assert reward_of(cluster.run("a-a1")) == 1
    assert cluster.calls("a") == [1, 2, 3, 2, 3]


def test_an_unreachable_participant_is_an_error_and_the_others_reopen(cluster):
    controller = OurController(cluster.lay_out().start()).attached()
    cluster.kill("resources")
    with pytest.raises(CheckpointError, match=f"Cannot prepare {cluster.urls['resources']}"):
        controller.save("c1", str(cluster.folder / "c1"), [], now=time.time(), timeout=60).run(send)
    assert cluster.status("agent")["phase"] == cluster.status("model")["phase"] == "idle"
    with pytest.raises(SetupError, match=cluster.urls["resources"]):
        OurController(cluster).attached()


def test_a_dead_controller_s_lease_ends_and_marks_outlive_a_restart(cluster):
    cluster.lay_out(agent=["--lease-grace", 0.2, "--store", "agent.sqlite"]).start()
    [reply] = cluster.run_until_held("a")
    cluster.control("agent", "prepare", seconds=0.2)
    cluster.release()
    assert reward_of(reply) == 1
    assert code_of(cluster.control("agent", "commit", checkpoint_dir="c1")) == "stale"

    cluster.control("agent", "retire", episode_ids=[{"rollout_id": "b"}])
    cluster.kill("agent")
    cluster.start("agent")
    assert code_of(cluster.run("b").result()) == "stale_attempt"


def trained(cluster, key):
    return [row["untrainable"] or len(row["calls"]) for row in cluster.rows(key).json()["rows"]]


def test_a_failed_verify_does_not_sample_the_episode_again(cluster):
    cluster.lay_out("FailsItsFirstVerify", "typed").start()
    assert cluster.run("a").result().json()["result"]["reward"] == 1
    assert len(cluster.logged("seed", "a")) == 2
    assert cluster.calls("a") == [1, 2, 3]
    assert len(cluster.rows("a").json()["rows"]) == 1


def test_rows_hold_just_the_calls_that_the_finishing_attempt_used_or_say_that_some_are_lost(cluster):
    cluster.lay_out("Noisy").start()
    [forked] = cluster.run_until_held("forked", call=3)
    cluster.kill("resources")
    cluster.start("resources").release()
    assert (reward_of(forked), cluster.calls("forked"), trained(cluster, "forked")) == (1, [1, 2, 3, 2, 3], [3])

    [lost] = cluster.run_until_held("lost", call=3)
    cluster.kill("model")
    cluster.start("model").release()
    assert reward_of(lost) == 1
    assert trained(cluster, "lost") == [
        "the policy server lost some of its calls, as it does in a restart without a store"
    ]


def test_tokens_go_on_into_an_attempt_that_makes_no_call_and_a_bad_ledger_means_a_true_restart(cluster):
    controller = OurController(cluster.lay_out(agent=["--store", "agent.sqlite"]).start())
    cluster.hold("verify")
    cluster.run("late")
    wait_for(lambda: cluster.logged("verify"))
    cluster.kill("agent")
    cluster.start("agent").release()
    controller.retire(["late"])
    assert (reward_of(cluster.run("late-a1")), cluster.calls("late"), trained(cluster, "late-a1")) == (
        1,
        [1, 2, 3],
        [3],
    )

    cluster.run_until_held("bad", "sound", call=3)
    controller.save("c1", ["bad", "sound"])
    [records] = cluster.folder.glob("c1/gym/model/model/records-*")
    records.write_bytes(records.read_bytes().replace(b'"bad"', b'"bat"'))
    crash(cluster)
    assert keys(controller.restore("c1").restarts) == ["bad-a2"]
    assert (reward_of(cluster.run("bad-a2")), trained(cluster, "bad-a2")) == (1, [3])


def test_a_result_that_is_delivered_during_a_checkpoint_is_not_given_to_a_later_run(cluster):
    cluster.lay_out(agent=["--agent", f"{SERVED}:RestartOnlyAgent"]).start()
    assert cluster.control("agent", "prepare").json()["phase"] == "prepared"
    assert [reward_of(cluster.run("a")), reward_of(cluster.run("a"))] == [1, 1]
    assert cluster.calls("a") == [1, 2, 3] * 2
