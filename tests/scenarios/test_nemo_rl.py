"""What NeMo RL asks of its servers, as we read its protocol: real processes, a stand-in worker, a stock controller."""

import pytest

from gym_core.staging import build_receipt, verify_and_linearize
from support.cluster import AUTHORIZED, SERVED, OurController, StockController, http, reward_of
from support.command import wait_for
from support.http_server import JsonServer
from support.worker import SHOWN_BEFORE_A_HOLD, Worker

LEDGER = "/training-token-capture/control/rollouts"


@pytest.fixture
def worker():
    with Worker() as server:
        yield server


def staging_server(cluster, worker, *more):
    return cluster.add(
        "model", "model", "--external-staging", "--model-url", f"{worker.root}/v1", "--model", "m", *more
    )


def manifest(cluster, key, **options):
    return http("GET", f"{cluster.urls['model']}{LEDGER}/{key}/manifest", **({"headers": AUTHORIZED} | options))


def chat(cluster, prefix, **fields):
    body = {"messages": [{"role": "user", "content": "a"}], **fields}
    return http("POST", f"{cluster.urls['model']}{prefix}/v1/chat/completions", body)


def lay_out(cluster, worker, *, typed):
    model, resources = staging_server(cluster, worker), cluster.add("resources", "resources", f"{SERVED}:Counter")
    agent = cluster.add("agent", "agent", "--model-url", f"{model}/v1", "--resources-url", resources)
    if typed:
        flow = ["--agent-url", agent, "--resources-url", resources, "--participant-kind", "agent"]
        cluster.add("environment", "environment", *flow)
    return cluster.start()


class OneStageForAgents(StockController):
    """To NeMo RL the episode's server is one more agent. Here it is even prepared after the agent that it calls."""

    def _in_order(self, *kinds):
        is_prepare = kinds == ("environment", "model", "agent", "resources")
        return super()._in_order(*(("model", "agent", "environment", "resources") if is_prepare else kinds))


@pytest.mark.parametrize("typed", [False, True])
def test_a_restored_rollout_continues_its_chain_and_its_cut(cluster, worker, typed):
    lay_out(cluster, worker, typed=typed)
    controller, worker.hold_turn = OneStageForAgents(cluster), 2
    cluster.run("a")
    wait_for(lambda: worker.held)

    assert {cluster.status(name)["kind"] for name in cluster.urls} == {"model", "agent", "resources"}
    assert controller.prepare("c1") == set()
    assert cluster.status("model")["report"]["counts"]["cut"] == 1
    replies = controller.commit("c1", ["a"])
    controller.resume("c1")
    [first], [held] = manifest(cluster, "a").json()["records"], worker.held
    kept = sorted([first["staging_key"], f"cut/{held}"])
    assert (replies["model"]["staging_keys"], replies["model"]["staging_keys_by_episode"]) == (kept, {"a": kept})
    claims = {name: reply["run_episode_ids"] for name, reply in replies.items() if reply.get("run_episode_ids")}
    assert claims == {"environment" if typed else "agent": ["a"]}

    for attempt in ("a-a1", "a-a1"):  # The second restore must not see the first one's calls.
        cluster.crash()
        worker.hold_turn, worker.requests, worker.store = None, [], {key: worker.store[key] for key in kept}
        controller.restore("c1", ["a"])
        assert cluster.status("model")["restored_generation_cuts"] == [attempt]
        reply = cluster.run(attempt)
        assert reward_of(reply) == 1

        continued, last = (request["ng_capture"] for request in worker.requests)
        cut = continued["generation_cut"]
        assert (cut["source_capture_key"], cut["staging_keys"]) == ("a", [f"cut/{held}"])
        assert (cut["prefix_token_count"], "generation_cut" in last) == (SHOWN_BEFORE_A_HOLD, False)
        result, ledger = reply.result().json(), manifest(cluster, attempt).json()
        receipt = build_receipt(ledger, result.get("result", result))
        row = verify_and_linearize(receipt, worker.snapshots(ledger))
        assert receipt["terminal_selection"] == "response_id"
        assert row["model_call_ids"] == [each["model_call_id"] for each in (first, continued, last)]
        assert manifest(cluster, "a").status_code == 410


def receipt_of(cluster, key, reply):
    result = reply.result(60).json()
    return build_receipt(manifest(cluster, key).json(), result.get("result", result))


@pytest.mark.parametrize("typed", [False, True])
def test_a_retry_replays_no_turn_that_its_ledger_lacks(cluster, worker, typed):
    controller, worker.hold_turn = StockController(lay_out(cluster, worker, typed=typed)), 3
    cluster.run("a")
    wait_for(lambda: worker.held)
    controller.retire(["a"])
    worker.hold_turn = None
    receipt = receipt_of(cluster, "a-a1", cluster.run("a-a1"))
    assert (len(receipt["manifest"]), receipt["failure_reason"]) == (3, None)


def test_a_ledger_that_was_lost_in_mid_rollout_poisons_it(cluster, worker):
    lay_out(cluster, worker, typed=False).hold("add2")
    reply = cluster.run("a")
    wait_for(lambda: len(cluster.logged("tool")) == 2)
    cluster.kill("model")
    cluster.start("model").release()
    assert receipt_of(cluster, "a", reply)["failure_reason"] == "ledger_lacks_a_used_call"


def test_a_call_whose_reply_was_lost_is_made_again_under_a_new_id(cluster, worker):
    worker.drops = 1
    receipt = receipt_of(cluster, "a", lay_out(cluster, worker, typed=False).run("a"))
    assert (len(worker.store), len(receipt["manifest"]), receipt["failure_reason"]) == (4, 3, None)


def test_our_controller_saves_an_episode_server_that_is_an_agent(cluster, worker):
    controller, worker.hold_turn = OurController(lay_out(cluster, worker, typed=True)), 2
    cluster.run("a")
    wait_for(lambda: worker.held)
    assert controller.save("c1", ["a"]) == ["a"]
    cluster.crash()
    worker.hold_turn = None
    controller.restore("c1")
    assert (reward_of(cluster.run("a-a1")), len(worker.requests), len(cluster.logged("tool"))) == (1, 4, 2)


class HoldingAgent(JsonServer):
    """As an agent does while a checkpoint is open, it holds a close back."""

    closing = False

    def handle(self, path, body, headers):
        if path.endswith("/close"):
            self.closing = True
            wait_for(lambda: not self.closing)
        return 200, {"output": []}


def test_an_episode_server_that_is_an_agent_does_not_wait_for_a_close(cluster):
    with HoldingAgent() as agent:
        resources = cluster.add("resources", "resources", f"{SERVED}:Counter")
        flow = ["--agent-url", agent.root, "--resources-url", resources, "--participant-kind", "agent"]
        cluster.add("environment", "environment", *flow)
        cluster.start().run("a")
        wait_for(lambda: agent.closing)
        assert cluster.control("environment", "prepare", seconds=30).json()["report"]["restarts"] == []
        agent.closing = False


def test_a_cut_that_fails_or_cannot_be_continued_costs_only_its_call(cluster, worker):
    staging_server(cluster, worker)
    controller, worker.hold_turn = StockController(cluster.start()), 1
    captured = "/ng-rollout/{}/training-token-capture"
    cluster.in_background(chat, cluster, captured.format("a"))
    cluster.in_background(chat, cluster, captured.format("b"), response_format={"type": "json_object"})
    wait_for(lambda: len(worker.held) == 2)
    spoilers = [
        lambda answer: answer | {"inventory_digest": "0" * 64},
        lambda answer: answer | {"prefixes": answer["prefixes"] * 2},
        lambda answer: answer | {"prefixes": [answer["prefixes"][0] | {"attempt": 1}]},
        lambda answer: answer | {"prefixes": [answer["prefixes"][0] | {"staging_keys": []}]},
        lambda answer: answer | {"prefixes": [answer["prefixes"][0] | {"disposition": "durable_failure"}]},
        lambda answer: [],
    ]
    for number, worker.spoil_answer in enumerate(spoilers):
        counts = [cluster.control("model", "prepare", f"c{number}").json()["report"]["counts"] for _ in range(2)][1]
        assert (counts["cut"], counts["cut_failed"], counts["cut_skipped"]) == (0, 1, 1)
        assert controller.commit(f"c{number}", ["a", "b"])["model"]["staging_keys"] == []
        controller.resume(f"c{number}")
    assert [len(inventory["active_prefixes"]) for inventory in worker.inventories] == [1] * len(spoilers)


def test_ledger_routes(cluster, worker):
    url, trainer = (
        staging_server(cluster, worker, "--store", "ledger.sqlite"),
        {"authorization": "Bearer capture-secret"},
    )
    cluster.start()

    def remove(how, *keys):
        return http("POST", f"{url}{LEDGER}/{how}", {"rollout_ids": keys}, headers=trainer)

    reply = chat(cluster, "/ng-rollout/a/training-token-capture", seed=3)
    assert ("ng_commit_coords" in reply.text, reply.json()["choices"][0]["logprobs"]) == (False, None)
    assert [chat(cluster, prefix).status_code for prefix in ("/ng-rollout/a", "")] == [200, 200]
    assert [("ng_capture" in each, "seed" in each) for each in worker.requests] == [
        (True, False),
        *[(False, False)] * 2,
    ]
    cluster.crash()
    [record] = manifest(cluster, "a", headers=trainer).json()["records"]
    assert record["response_id"] == reply.json()["id"]
    assert manifest(cluster, "unknown").json()["records"] == []
    assert (manifest(cluster, "a", headers={}).status_code, manifest(cluster, "-a").status_code) == (401, 400)
    assert "/manifest" in cluster.rows("a").json()["detail"]
    assert http("GET", f"{url}/ng-control/v1/checkpoint/status", headers=trainer).status_code == 401

    cluster.control("model", "prepare")
    assert remove("retire", "a").status_code == 409
    cluster.control("model", "resume")
    assert remove("retire", "a", "b", "a").json() == {"removed": ["a"], "absent": ["b"]}
    assert manifest(cluster, "a").status_code == 410
    assert chat(cluster, "/ng-rollout/a/training-token-capture").status_code == 409
    remove("delete", "a")
    worker.spoil_coordinates = lambda coordinates: None
    assert chat(cluster, "/ng-rollout/a/training-token-capture").status_code == 200
    [failure] = manifest(cluster, "a").json()["failures"]
    assert failure["reason"] == "worker_response_missing_commit_coordinates"


def test_staging_refuses_what_it_cannot_do(gym):
    serve = ["serve", "model", "--port", 0, "--external-staging", "--model-url", "http://127.0.0.1:9/v1"]
    assert "NEMO_GYM_TOKEN_CAPTURE_CONTROL_TOKEN" in gym(*serve, status=1).stderr
    assert "--reuse-replies" in gym(*serve, "--reuse-replies", status=1).stderr
    assert "openai engine" in gym(*serve, "--engine", "vllm", status=1).stderr
