"""NeMo Gym's end-to-end checkpoint scenarios, by their numbers, against real processes."""

import random
from collections import Counter

import pytest

from gym_core import EpisodeId
from support.cases import few_or_all, thorough
from support.cluster import SERVED, OurController, StockController, code_of, counter_row, http, reward_of, wire
from support.command import wait_for
from support.served import TOKENS_BEFORE_A_HOLD
from support.tokens import ToyTokenizer, logprob_at

WEATHER = {"amounts": [1]}
NO_CUTS = {"checkpoint": {"policy": True}}

both_controllers = pytest.mark.parametrize("controller", [StockController, thorough(OurController)])


def next_key(key):
    return EpisodeId.from_capture_key(key).next.capture_key


def crash_and_restore(cluster, controller, checkpoint_id, keys, workers=1):
    cluster.kill()
    cluster.release()
    cluster.start(workers=workers)
    controller.restore(checkpoint_id, keys)


def trained_replies(cluster, key):
    [row] = cluster.rows(key).json()["rows"]
    assert row["logprobs"] == [logprob_at(at) if trained else 0 for at, trained in enumerate(row["token_mask"])]
    return [ToyTokenizer().decode(row["token_ids"][call["start"] : call["end"]])[-7:] for call in row["calls"]]


@both_controllers
def test_01_02_typed_flow_continues_also_after_a_second_crash_before_it_was_sent_again(cluster, controller):
    controller = controller(cluster.lay_out("Weather", "typed", model=NO_CUTS).start())
    cluster.run_until_held("a", "b", **WEATHER)
    assert controller.save("c1", ["a", "b"]) == ["a", "b"]
    assert [record["boundary"]["next"] for record in cluster.records("c1", "environment")] == ["invoke_agent"] * 2
    assert [record["state"] for record in cluster.records("c1", "resources")] == [None, None]
    crash_and_restore(cluster, controller, "c1", ["a", "b"])

    assert reward_of(cluster.run("a-a1", **WEATHER)) == 1
    assert cluster.logged("model", "a") == [[1, 0], [2, 0], [2, 0]]

    assert cluster.status("environment")["unclaimed"] == ["b-a1"]
    assert controller.save("c2", ["b-a1"]) == ["b-a1"]
    crash_and_restore(cluster, controller, "c2", ["b-a1"])
    assert reward_of(cluster.run("b-a2", **WEATHER)) == 1
    assert (cluster.calls("b"), len(cluster.logged("tool"))) == ([1, 2, 2], 2)
    assert cluster.holds_nothing()


@both_controllers
def test_03_06_lineage_goes_on_from_the_checkpoint_and_holds_no_dead_call(cluster, controller):
    controller = controller(cluster.lay_out(model=NO_CUTS | {"store": "ledger.sqlite"}).start())
    cluster.run_until_held("a")
    controller.save("c1", ["a"])
    for _ in range(2):
        crash_and_restore(cluster, controller, "c1", ["a"])
        assert reward_of(cluster.run("a-a1")) == 1
        assert trained_replies(cluster, "a-a1") == ['": 1}}¶', '": 2}}¶', "Done.¶"]
        assert cluster.rows("a").status_code == 410
    assert cluster.calls("a") == [1, 2, 2, 3, 2, 3]


def test_04_relay_holds_nothing_and_its_agent_continues(cluster):
    controller = StockController(cluster.lay_out("Weather", "relay").start())
    cluster.run_until_held("a", **WEATHER)
    assert cluster.control("relay", "prepare").status_code == 404
    controller.prepare("c1")
    assert controller.commit("c1", ["a"])["agent"]["run_episode_ids"] == ["a"]
    assert cluster.records("c1", "agent")[0]["session_key"] == "run:a"
    crash_and_restore(cluster, controller, "c1", ["a"])
    assert reward_of(cluster.run("a-a1", **WEATHER)) == 1
    assert cluster.calls("a") == [1, 2, 2]


def test_05_lost_state_is_refused_and_never_scored(cluster):
    controller = StockController(cluster.lay_out(flow="typed").start())
    tools, row = cluster.urls["resources"], counter_row("own", [])
    cookies = dict(http("POST", f"{tools}/ng-rollout/own/seed_session", row).cookies)
    cluster.run_until_held("a")
    controller.save("c1", ["a", "own"])

    def verify():
        return http("POST", f"{tools}/ng-rollout/own-a1/verify", row | {"response": {"output": []}}, cookies=cookies)

    crash_and_restore(cluster, controller, "c1", ["a", "own"])
    assert (reward_of(cluster.run("a-a1")), verify().json()["reward"]) == (1, 1)
    assert len(cluster.logged("seed", "a")) == 1

    cluster.crash()
    controller.restore("c1", ["a", "own"], without=["resources"])
    assert (verify().status_code, code_of(verify())) == (409, "session_lost")
    # Our environment server meets the same refusal, and plays the episode again from its seed.
    assert reward_of(cluster.run("a-a1")) == 1
    assert len(cluster.logged("seed", "a")) == 2
    assert cluster.calls("a").count(1) == 1


def test_07_a_cut_generation_continues_from_its_prefix(cluster):
    controller = StockController(cluster.lay_out("Weather", "typed").start())
    cluster.run_until_held("a", **WEATHER)
    controller.prepare("c1")
    assert cluster.status("model")["report"]["counts"]["cut"] == 1
    controller.commit("c1", ["a"])
    assert len(cluster.records("c1", "model")[0]["generation_cuts"]) == 1
    crash_and_restore(cluster, controller, "c1", ["a"])
    assert cluster.status("model")["restored_generation_cuts"] == ["a-a1"]

    assert reward_of(cluster.run("a-a1", **WEATHER)) == 1
    assert cluster.logged("model", "a") == [[1, 0], [2, 0], [2, TOKENS_BEFORE_A_HOLD]]
    assert trained_replies(cluster, "a-a1") == ['": 1}}¶', "Done.¶"]
    assert cluster.status("model")["restored_generation_cuts"] == []


def test_08_a_reply_that_ends_while_prepared_is_held_and_saved(cluster):
    controller = StockController(cluster.lay_out("Weather", "typed", model=NO_CUTS).start())
    [reply] = cluster.run_until_held("a", **WEATHER)
    controller.prepare("c1")
    cluster.release()
    wait_for(lambda: cluster.status("model")["report"]["counts"]["held"] == 1)
    assert code_of(cluster.run("new").result()) == "admission_closed"
    controller.commit("c1", ["a"])
    assert not reply.done()
    controller.resume("c1")
    assert reward_of(reply) == 1

    crash_and_restore(cluster, controller, "c1", ["a"])
    assert reward_of(cluster.run("a-a1", **WEATHER)) == 1
    assert cluster.calls("a") == [1, 2]


def hold_and_continue_both_flows(cluster, controller, count, workers):
    """Checkpoints `count` rollouts under each number of workers in turn, and restores them onto the next."""
    cluster.lay_out(flow="typed").start(workers=workers[0])
    for step, after in enumerate(workers[1:]):
        flows = {f"r{step}.{index}": ("agent", "environment")[index % 2] for index in range(count)}
        seeded = len(cluster.logged("seed"))
        for at in ("agent", "environment"):
            cluster.run_until_held(*(key for key in flows if flows[key] == at), at=at)
        assert len({pid for _, pid in cluster.logged("seed")[seeded:]}) == workers[step]
        assert controller.save(f"c{step}", flows) == sorted(flows)
        crash_and_restore(cluster, controller, f"c{step}", flows, after)

        assert [reward_of(reply) for reply in [cluster.run(f"{k}-a1", at=at) for k, at in flows.items()]] == [1] * count
        assert all(cluster.calls(key) == [1, 2, 2, 3] and cluster.logged("tool", key) == [[1], [2]] for key in flows)
        assert cluster.holds_nothing()


@pytest.mark.timeout(600)
@few_or_all("workers", [1, 2, 1], [1, 1, 2, 2, 1, 2, 4])
@pytest.mark.slow
def test_09_restores_onto_another_number_of_workers(cluster, workers):
    hold_and_continue_both_flows(cluster, StockController(cluster), 16, workers)


@pytest.mark.parametrize("flow", ["typed", "legacy"])
def test_10_11_slow_verify_server_blocks_and_its_result_is_withheld(cluster, flow):
    controller = StockController(cluster.lay_out("SlowVerifyServer", flow).start())
    owner, field = ("environment", "boundary") if flow == "typed" else ("agent", "episode")
    assert cluster.status("resources")["verify"] == "wait"
    cluster.hold("verify")
    reply = cluster.run("a")
    wait_for(lambda: cluster.logged("verify"))
    preparing = cluster.in_background(controller.prepare, "c1")
    wait_for(lambda: cluster.status(owner)["phase"] == "preparing")
    assert cluster.status(owner)["report"]["blockers"] == ["a"]
    cluster.release()
    assert preparing.result(60) == set()
    controller.commit("c1", ["a"])
    assert cluster.records("c1", owner)[0][field]["next"] == "return"
    assert not reply.done()
    controller.resume("c1")
    assert reward_of(reply) == 1

    crash_and_restore(cluster, controller, "c1", ["a"])
    assert reward_of(cluster.run("a-a1")) == 1
    assert (cluster.calls("a"), len(cluster.logged("verify"))) == ([1, 2, 3], 1)
    controller.forget(["a"])
    assert cluster.holds_nothing()


@pytest.mark.parametrize("flow", ["typed", "legacy"])
def test_10_11_replay_verify_server_blocks_nothing_and_runs_again(cluster, flow):
    controller = StockController(cluster.lay_out("ReplayVerifyServer", flow).start())
    owner, field = ("environment", "boundary") if flow == "typed" else ("agent", "episode")
    assert cluster.status("resources")["verify"] == "replay"
    cluster.hold("verify")
    replies = [cluster.run("a"), cluster.run("ends")]
    wait_for(lambda: len(cluster.logged("verify")) == 2)
    cluster.hold("verify-a")
    assert controller.prepare("c1") == set()
    cluster.release("verify")
    wait_for(lambda: cluster.status("resources")["report"]["counts"]["inflight"] == 1)
    controller.commit("c1", ["a", "ends"])
    assert {r["episode_id"]["rollout_id"]: r[field]["next"] for r in cluster.records("c1", owner)}["a"] == "verify"
    assert not any(reply.done() for reply in replies)

    crash_and_restore(cluster, controller, "c1", ["a", "ends"])
    assert [reward_of(cluster.run(key)) for key in ("a-a1", "ends-a1")] == [1, 1]
    assert (cluster.calls("a"), cluster.calls("ends"), len(cluster.logged("verify", "a"))) == ([1, 2, 3], [1, 2, 3], 2)
    controller.forget(["a", "ends"])
    assert cluster.holds_nothing()


@pytest.mark.parametrize("flow", ["typed", "legacy"])
def test_12_retire_in_the_middle_of_a_call(cluster, flow):
    controller = StockController(cluster.lay_out(flow=flow).start())
    [reply] = cluster.run_until_held("a")
    late = cluster.control("resources", "retire", seconds=-1, episode_ids=wire(["a"]))
    assert (code_of(late), cluster.status("resources")["retired_rollouts"]) == ("deadline_exceeded", 1)
    assert code_of(cluster.control("resources", "forget", rollout_ids=["a"])) == "retire_incomplete"

    controller.retire(["a"])
    cluster.release()
    assert code_of(reply.result(60)) == code_of(cluster.run("a").result()) == "stale_attempt"
    assert cluster.holds_nothing()
    assert (cluster.calls("a"), cluster.rows("a").status_code) == ([1, 2], 410)

    controller.forget(["a"])
    assert {cluster.status(name)["retired_rollouts"] for name in cluster.participants} == {0}
    assert reward_of(cluster.run("a")) == 1
    assert cluster.calls("a") == [1, 2, 1, 2, 3]


@both_controllers
def test_13_14_restart_only_episodes_block_nothing_and_start_over(cluster, controller):
    controller = controller(cluster.lay_out(flow="typed"))
    old_tools = cluster.add("resources-old", "resources", f"{SERVED}:RestartOnly")
    cluster.add("environment-old", "environment", "--agent-url", cluster.urls["agent"], "--resources-url", old_tools)
    cluster.start().hold("add1-old")
    replies = [*cluster.run_until_held("new"), cluster.run("old", at="environment-old")]
    wait_for(lambda: cluster.logged("tool", "old"))
    assert cluster.status("environment-old")["report"]["restarts"] == ["old"]

    assert controller.save("c1", ["new", "old"]) == ["new"]
    cluster.release()
    assert list(map(reward_of, replies)) == [1, 1]
    assert cluster.calls("new") == cluster.calls("old") == [1, 2, 3]

    crash_and_restore(cluster, controller, "c1", ["new"])
    assert [reward_of(cluster.run("new-a1")), reward_of(cluster.run("old-a1", at="environment-old"))] == [1, 1]
    assert (cluster.calls("new")[3:], cluster.calls("old")[3:]) == ([2, 3], [1, 2, 3])


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_19_many_rollouts_with_eight_and_four_workers_swapped(cluster):
    hold_and_continue_both_flows(cluster, OurController(cluster), 64, workers=[8, 4, 8])


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("seed", "controller"), [thorough(1, StockController), (2, OurController)])
@pytest.mark.slow
def test_20_random_operations(cluster, gym, seed, controller):
    rng, controller = random.Random(seed), controller(cluster.lay_out("Weather", "typed").start())
    waiting, running, saved, crashes = [f"r{index}" for index in range(10)], {}, None, 0
    sent, results = Counter(), {}

    def dispatch(key):
        name = EpisodeId.from_capture_key(key).rollout_id
        cluster.hold(f"call{rng.choice([1, 2])}-{name}")
        running[key] = cluster.run(key, **WEATHER)
        sent[name] += 1

    def finish(key):
        name = EpisodeId.from_capture_key(key).rollout_id
        cluster.release(f"call?-{name}")
        results[name] = reward_of(running.pop(key))

    def all_are_held():
        return cluster.status("model")["report"]["counts"]["inflight"] == len(running)

    for number in range(30):
        operation = rng.choices(["dispatch", "release", "checkpoint", "crash", "retire"], [5, 2, 3, 1, 1])[0]
        if operation == "dispatch" and waiting:
            dispatch(waiting.pop())
        elif operation == "release" and running:
            finish(rng.choice(sorted(running)))
        elif operation == "retire" and running:
            controller.retire([key := rng.choice(sorted(running))])
            running.pop(key).result(60)
            waiting.append(next_key(key))
        elif operation == "checkpoint":
            saved = f"c{number}", controller.save(f"c{number}", running)
            assert saved[1] == sorted(running)
        elif operation == "crash" and saved:
            cluster.crash()
            continued = [key for key in saved[1] if key in running]
            controller.restore(saved[0], continued)
            lost, running, crashes = sorted(running), {}, crashes + 1
            for key in lost:
                dispatch(next_key(key))
            saved = None
        wait_for(all_are_held)
    while waiting:
        dispatch(waiting.pop())
    for key in sorted(running):
        finish(key)

    assert crashes and results == {f"r{index}": 1 for index in range(10)}
    assert all(len(cluster.calls(name)) <= 2 * attempts for name, attempts in sent.items())
    controller.forget(results)
    assert cluster.holds_nothing()
    assert all(gym.json("checkpoint", "verify", folder)["ok"] for folder in sorted(cluster.folder.glob("c[0-9]*"))[:3])


@pytest.mark.parametrize("flow", ["typed", thorough("legacy")])
def test_21_22_23_sandbox_snapshots(cluster, flow):
    controller = StockController(cluster.lay_out("Sandbox", flow).start())
    assert cluster.status("resources")["keeps_external_state"]
    cluster.hold("call3-crashes")
    finishes, _ = cluster.run_until_held("finishes", "crashes")
    controller.save("c1", ["finishes", "crashes"])
    cluster.release("call2")
    assert reward_of(finishes) == 1
    assert (cluster.folder / "snapshots/c1/finishes/count").read_text() == "4"

    wait_for(lambda: cluster.calls("crashes") == [1, 2, 3])
    controller.save("c2", ["crashes"])
    [old_box] = (cluster.folder / "boxes").iterdir()
    crash_and_restore(cluster, controller, "c2", ["crashes"])
    [fork] = (cluster.folder / "boxes").iterdir()
    assert fork != old_box and (fork / "count").read_text() == "6"

    controller.save("c3", ["crashes-a1"])
    assert code_of(cluster.control("resources", "release", "c3", seconds=-1, kept=[])) == "deadline_exceeded"
    assert cluster.control("resources", "release", "c3", kept=["c3"]).json() == {"released": True}
    assert [folder.name for folder in (cluster.folder / "snapshots").iterdir()] == ["c3"]
    crash_and_restore(cluster, controller, "c3", ["crashes-a1"])
    assert reward_of(cluster.run("crashes-a2")) == 1
    assert cluster.logged("tool", "crashes") == [[1], [2]]
    wait_for(lambda: not any((cluster.folder / "boxes").iterdir()))
