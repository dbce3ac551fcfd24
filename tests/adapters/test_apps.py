"""The apps' routes and refusals, each app mounted in a host that does not run its lifespan."""

import math
import stat
import subprocess
import time
from contextlib import suppress

import anyio
import httpx
import pytest
from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from gym_adapters import Resources, tool
from gym_adapters.asgi import CheckpointMiddleware, agent_app, environment_app, model_app, resources_app
from gym_adapters.asgi.hang_ups import while_connected
from gym_adapters.engines import ScriptedEngine
from gym_core import GymError, ModelReply, items
from support.cluster import AUTHORIZED, CONTROL, code_of
from support.command import TOKEN, wait_for
from support.harness import in_turn, row, run_one
from support.in_process import until
from support.world import tool_call

pytestmark = pytest.mark.anyio

EPISODE = {"rollout_id": "7-0", "attempt": 0}
TASK_ID = {"taskset": "t", "task_id": "7"}
VERIFY = {"responses_create_params": {"input": "Go."}, "response": {"output": []}}


class Task(BaseModel):
    start: float = 0


class State(BaseModel):
    total: float = 0


class Adder(Resources):
    checkpoint_mode = "exported"
    task: Task
    state: State

    def seed(self):
        self.state.total = self.task.start

    @tool
    async def add(self, amount: float):
        self.state.total += amount if amount < 1e9 else math.inf
        if amount < 0:
            raise RuntimeError("it broke halfway")
        return str(self.state.total)

    def verify(self, response):
        return {"reward": 1.0, "total": str(self.state.total)}


class Client(httpx.AsyncClient):
    def __init__(self, app, host=FastAPI):
        outer = host()
        outer.router.routes.append(Mount("/deep/under", app))
        super().__init__(transport=httpx.ASGITransport(outer), base_url="http://host/deep/under")

    async def control(self, operation, checkpoint_id="c1", headers=AUTHORIZED, **fields):
        body = {"checkpoint_id": checkpoint_id, "deadline_ts": time.time() + 30, **fields}
        return await self.post(f"{CONTROL}/{operation}", json=body, headers=headers)

    async def status(self):
        return (await self.get(f"{CONTROL}/status", headers=AUTHORIZED)).json()

    async def save(self, name="c1"):
        await self.control("prepare", name)
        reply = await self.control("commit", name, checkpoint_dir=name)
        await self.control("resume", name)
        return reply

    async def restored_into(self, app, name="c1"):
        fresh = Client(app)
        fresh.cookies = self.cookies
        reply = await fresh.control("restore", "r", checkpoint_dir=name, episode_ids=[EPISODE])
        assert reply.json().get("restored") == ["7-0-a1"], reply.text
        await fresh.control("resume", "r")
        return fresh


@pytest.fixture
def hosted(tmp_path):
    return {"control_token": TOKEN, "checkpoint_root": tmp_path / "root"}


APPS = {
    "resources": lambda **hosted: resources_app(Adder, **hosted),
    "agent": lambda **hosted: agent_app(ScriptedEngine(), Adder, **hosted),
    "model": lambda **hosted: model_app(ScriptedEngine(), **hosted),
    "middleware": lambda **hosted: CheckpointMiddleware(Starlette(), export=str, restore=print, **hosted),
}


@pytest.mark.parametrize("host", [FastAPI, Starlette])
@pytest.mark.parametrize("kind", APPS)
async def test_bad_control_calls_are_refused_and_change_nothing(kind, host, hosted, tmp_path):
    client, root = Client(APPS[kind](**hosted), host), tmp_path / "root"
    (root / "inner").mkdir(parents=True)
    (root / "link").symlink_to(tmp_path)
    (root / "inner/gym").symlink_to(tmp_path)
    await client.control("prepare")
    before = await client.status() | {"lease_expires_at": None}
    outside = ["..", str(tmp_path), str(root) + "2", "link/x", "inner", "a\0b"]
    refusals = [
        *[
            (401, client.control("resume", headers={"authorization": text}, unknown=1))
            for text in ("", TOKEN, b"Bearer \xe9")
        ],
        (401, client.get(f"{CONTROL}/status")),
        *[(422, client.control("commit", checkpoint_dir=path)) for path in outside],
        (422, client.control("renew", deadline_ts=time.time() * 1000)),
        (422, client.control("resume", unknown=1)),
        (422, client.control("gym-core/resume")),
        (422, client.post(f"{CONTROL}/resume", content=b"[NaN", headers=AUTHORIZED)),
        (422, client.post(f"{CONTROL}/gym-core/write", json=[], headers=AUTHORIZED)),
        (409, client.control("commit", checkpoint_dir="c", deadline_ts=1.0)),
        (409, client.control("resume", "another")),
        (404, client.control("pause")),
        (405, client.get(f"{CONTROL}/resume", headers=AUTHORIZED)),
    ]
    for status, sent in refusals:
        response = await sent
        assert (response.status_code, list(response.json()), list(response.json()["error"])) == (
            status,
            ["error"],
            ["code", "detail"],
        ), response.text
    assert await client.status() | {"lease_expires_at": None} == before
    assert {path.name for path in tmp_path.iterdir()} == {"root"}
    assert (await client.control("commit", checkpoint_dir=str(root / "good"))).is_success
    probe = root / "probe"
    probe.touch()
    assert {stat.S_IMODE(file.stat().st_mode) for file in root.glob("good/gym/*/*/*")} == {
        stat.S_IMODE(probe.stat().st_mode)
    }


@pytest.mark.parametrize("kind", APPS)
async def test_without_a_token_there_are_no_control_routes(kind, monkeypatch, tmp_path):
    monkeypatch.delenv("GYM_CONTROL_TOKEN", raising=False)
    assert (await Client(APPS[kind]()).control("prepare", headers={"authorization": "Bearer "})).status_code == 404
    with pytest.raises(GymError, match="GYM_CONTROL_TOKEN"):
        APPS[kind](checkpoint_root=tmp_path)


async def test_resources_need_no_prefix_without_a_token_and_refuse_what_they_do_not_hold():
    client = Client(resources_app(Adder, control_token=""))
    assert code_of(await client.post("/add", json={"amount": 1})) == "session_lost"
    assert "start: " in (await client.post("/seed_session", json={"start": "x"})).json()["error"]["detail"]
    seeded = await client.post("/seed_session", json=row(start=3))
    assert (seeded.json(), seeded.headers.get("x-ng-checkpoint-verify")) == ({}, None)
    assert (await client.post("/add", json={"amount": 1})).text == "4.0"
    assert "Unknown tool" in (await client.post("/nope", json={})).json()["error"]
    for route, body in (("/verify", {}), ("/add", [1]), ("/a/b", {})):
        refused = await client.post(route, json=body)
        assert refused.is_client_error and dict(refused.cookies) == dict(client.cookies)
    results = [
        {"_ng_task_index": 0, "reward": 1},
        {"_ng_task_index": 0, "reward": 0},
        {"reward": 9, "mask_sample": True},
    ]
    metrics = (await client.post("/aggregate_metrics", json={"verify_responses": results})).json()
    assert (metrics["key_metrics"]["mean/reward"], metrics["group_level_metrics"][0]["max/reward"]) == (0.5, 1)
    verdict = (await client.post("/verify", json=VERIFY)).json()
    assert verdict == VERIFY | {"reward": 1, "total": "4.0", "mask_sample": False}
    assert code_of(await client.post("/verify", json=VERIFY)) == "session_lost"

    await client.post("/seed_session", json=row())
    assert "it broke halfway (test_apps.py" in (await client.post("/add", json={"amount": -1})).text
    assert code_of(await client.post("/verify", json=VERIFY)) == "session_lost"


async def test_typed_session_is_idempotent_owned_and_stays_closed(hosted):
    client = Client(resources_app(Adder, **hosted))
    close = {"resources_session_id": "run:a b~c", "episode_id": EPISODE}
    seed = close | {"task_id": TASK_ID, "task_data": {"start": 3}}
    assert code_of(await client.post("/seed_session", json=row())) == "rollout_id_required"
    assert code_of(await client.post("/ng-rollout/x-a1-a2/seed_session", json=row())) == "invalid_rollout_id"
    for total in ("4.0", "5.0"):
        seeded = await client.post("/ng-rollout/7-0/seed_session", json=seed)
        assert seeded.json() == {"resources_session_id": "run:a b~c", "resources_tools": None, "sandbox_access": None}
        assert seeded.headers["x-ng-checkpoint-verify"] == "wait"
        for _ in range(2):
            assert (await client.post("/add", json={"amount": 1}, headers={"idempotency-key": total})).text == total
    assert code_of(await client.post("/seed_session", json=seed | {"task_data": {}})) == "error"
    assert code_of(await client.post("/ng-rollout/7-0-a1/add", json={"amount": 1})) == "stale_attempt"
    for _ in range(2):
        assert (await client.post("/close_session", json=close)).json() == {"resources_session_id": "run:a b~c"}
    assert (await client.post("/seed_session", json=seed)).status_code == 409


async def test_calls_wait_during_a_checkpoint_and_rolled_back_state_is_refused(hosted):
    client = Client(resources_app(Adder, **hosted))
    await client.post("/ng-rollout/7-0/seed_session", json=row())
    await client.post("/ng-rollout/7-0/add", json={"amount": 1e10})
    at_checkpoint = httpx.Cookies(client.cookies)
    await client.control("prepare")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: client.post("/ng-rollout/7-0/add", json={"amount": 1}))
        await anyio.wait_all_tasks_blocked()
        await client.control("commit", checkpoint_dir="c1")
        assert dict(client.cookies) == dict(at_checkpoint)
        await client.control("resume")

    fresh = await client.restored_into(resources_app(Adder, **hosted))
    assert code_of(await fresh.post("/ng-rollout/7-0-a1/verify", json=VERIFY)) == "session_lost"
    fresh.cookies = at_checkpoint
    assert code_of(await fresh.post("/add", json={"amount": 1})) == "rollout_id_required"
    assert (await fresh.post("/ng-rollout/7-0-a1/verify", json=VERIFY)).json()["total"] == "inf"


async def test_only_a_runner_with_the_token_sees_or_installs_state(hosted):
    client, as_runner = Client(resources_app(Adder, **hosted)), {"x-gym-seed": "0", "x-gym-state-key": "guess"}
    assert (await client.post("/ng-rollout/a/seed_session", json=row(), headers=as_runner)).json()["state"] is None
    forged = {"row": row(), "state": '1 {"total": 9}'}
    assert (
        await client.post("/ng-rollout/a/gym-core/restore_session", json=forged, headers=as_runner)
    ).status_code == 401


async def test_activations_go_in_order_and_the_last_reply_is_saved(hosted):
    script = in_turn("one", "two")
    client = Client(agent_app(ScriptedEngine(script), **hosted))
    close = {"agent_session_id": "as1", "episode_id": EPISODE}
    seed = close | {"task_id": TASK_ID, "tool_accesses": [], "sandbox_access": None}

    async def activate(client, key, index, prompt="Go."):
        headers = {"x-ng-agent-activation": str(index)}
        response = await client.post(f"/ng-rollout/{key}/v1/responses", json={"input": prompt}, headers=headers)
        return response.json()["output"][0]["content"][0]["text"] if response.is_success else code_of(response)

    assert code_of(await client.post("/v1/responses", json={"input": "Go."})) == "rollout_id_required"
    assert "no resources of its own" in (await client.post("/run", json=row(_ng_rollout_id="a"))).text
    assert [(await client.post("/v1/agent_sessions", json=seed)).json() for _ in range(2)] == [
        {"agent_session_id": "as1"}
    ] * 2
    assert (
        await client.post("/v1/agent_sessions", json=seed | {"task_id": TASK_ID | {"task_id": "8"}})
    ).status_code == 409
    assert [await activate(client, "7-0", index) for index in (2, 1, 1)] == ["activation_out_of_order", "one", "one"]
    assert await activate(client, "7-0-a1", 2) == "stale_attempt"
    assert (await client.save()).json()["run_episode_ids"] == []

    fresh = await client.restored_into(agent_app(ScriptedEngine(script), **hosted))
    assert (await activate(fresh, "7-0-a1", 1), len(script.requests)) == ("one", 1)
    assert await activate(fresh, "7-0-a1", 2, [{"role": "assistant", "content": "one"}]) == "two"
    assert code_of(await fresh.post("/v1/agent_sessions/close", json=close)) == "stale_attempt"
    closed = await fresh.post("/v1/agent_sessions/close", json=close | {"episode_id": EPISODE | {"attempt": 1}})
    assert closed.json() == {"agent_session_id": "as1", "agent_observations": None, "resources_cookies": {}}
    assert await activate(fresh, "7-0-a1", 3) == "session_lost"


async def test_a_failed_run_is_a_refusal_with_no_reward():
    client = Client(agent_app(ScriptedEngine(in_turn(tool_call("add", amount=-1))), Adder, control_token=""))
    response = await client.post("/run", json=row())
    assert (response.status_code, code_of(response), response.json()["error"]["terminal"]) == (
        422,
        "environment_error",
        True,
    )
    alone = Client(agent_app(ScriptedEngine(), control_token=""))
    echoed = await alone.post("/v1/responses", json={"input": "Go."}, headers={"cookie": 'odd="\\012"; plain=1'})
    assert dict(echoed.cookies) == {"plain": "1"}
    assert (await client.post("/run", json={"start": 1})).status_code == 422


def existing_server(hosted, **declared):
    app, totals = FastAPI(), {}

    @app.post("/seed_session")
    def seed(body: dict, request: Request):
        totals[request.state.session_id] = body["start"]

    @app.post("/add")
    def add(body: dict, request: Request):
        totals[request.state.session_id] = totals.get(request.state.session_id, 0) + body["amount"]

    @app.post("/add_twice")
    async def add_twice(body: dict, request: Request):
        add(body, request)
        await app.state.in_between()
        add(body, request)

    @app.post("/verify")
    async def verify(request: Request):
        return {"reward": totals.get(request.state.session_id, 0)}

    @app.post("/unrelated")
    def unrelated():
        return len(totals)

    hooks = {"export": totals.__getitem__, "restore": totals.__setitem__, "retire": lambda name: totals.pop(name, None)}
    app.add_middleware(CheckpointMiddleware, **hooks, **hosted, **declared)
    return app


async def test_middleware_makes_an_existing_server_a_participant(hosted):
    client = Client(existing_server(hosted, checkpoint_verify="replay"))
    assert (await client.post("/ng-rollout/bad/seed_session", json=[])).status_code == 422
    assert (await client.post("/ng-rollout/7-0/seed_session", json={"start": 3})).headers[
        "x-ng-checkpoint-verify"
    ] == "replay"
    await client.post("/ng-rollout/7-0/add", json={"amount": 1})
    assert (await client.save()).json()["episode_ids"] == ["7-0"]

    restarted = Client(existing_server(hosted))
    assert (await restarted.post("/unrelated")).json() == 0
    restarted.cookies = client.cookies
    assert code_of(await restarted.post("/ng-rollout/7-0/verify")) == "session_lost"

    fresh = await client.restored_into(existing_server(hosted))
    await fresh.post("/ng-rollout/7-0-a1/add", json={"amount": 2})
    assert (await fresh.post("/ng-rollout/7-0-a1/verify")).json() == {"reward": 6}
    assert (await fresh.status())["report"]["counts"] == {"inflight": 0, "sessions": 0}
    await client.control("retire", episode_ids=[EPISODE])
    assert code_of(await client.post("/add", json={"amount": 1})) == "stale_attempt"
    client.cookies.clear()
    assert (await client.post("/unrelated")).json() == 0


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda: CheckpointMiddleware(None, export=str), "both export= and restore="),
        (lambda: CheckpointMiddleware(None, checkpoint_mode="exported"), "both export= and restore="),
        (lambda: CheckpointMiddleware(None, checkpoint_verify="later"), "checkpoint_verify"),
        (lambda: CheckpointMiddleware(None, session_starts=["reset"]), "session_starts"),
        (lambda: environment_app("http://a", "http://r", checkpoint_mode="stateless"), "checkpoint_mode"),
        (lambda: resources_app(Adder, instance="../x"), "instance name"),
        (lambda: resources_app(Adder, lease_grace=0), "lease_grace"),
        (lambda: model_app(ScriptedEngine(), checkpoint={"polcy": True}), "Did you mean 'policy'"),
        (lambda: model_app(ScriptedEngine(), checkpoint={"policy": True}, control_token=""), "needs a control token"),
    ],
)
async def test_wrong_settings_fail_at_start_up(build, said):
    with pytest.raises(GymError, match=said):
        build()


async def test_spans_and_metrics(hosted):
    from opentelemetry import metrics, trace
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter, reader, tracers = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(tracers)
    metrics.set_meter_provider(MeterProvider([reader]))
    client, trace_id = Client(resources_app(Adder, **hosted)), "ab" * 16
    await client.post("/ng-rollout/7-0/seed_session", json=row())
    await client.control("prepare")
    await client.control(
        "commit", checkpoint_dir="c1", headers=AUTHORIZED | {"traceparent": f"00-{trace_id}-{'1' * 16}-01"}
    )
    await client.control("prepare", "c2")

    spans = {s.name: s for s in exporter.get_finished_spans() if s.context.trace_id == int(trace_id, 16)}
    assert set(spans) >= {"gym.checkpoint.commit", "gym.checkpoint.export", "gym.checkpoint.write"}
    assert spans["gym.checkpoint.commit"].attributes["nemo.gym.checkpoint.records"] == 1
    [scope] = [s for s in reader.get_metrics_data().resource_metrics[0].scope_metrics if s.scope.name == "gym-core"]
    points = {metric.name.removeprefix("gym.checkpoint."): metric.data.data_points for metric in scope.metrics}
    assert set(points) == {"operation_duration_ms", "records_total", "bytes_total", "control_errors_total"}
    assert dict(points["control_errors_total"][0].attributes) == {
        "nemo.gym.checkpoint.error_code": "checkpoint_conflict"
    }

    # A process can set its provider only once, so a run's metrics are tested here too.
    await run_one(Adder, lambda request: ModelReply(output=[items.assistant_message("Done.")], output_tokens=7))
    [scope] = [s for s in reader.get_metrics_data().resource_metrics[0].scope_metrics if s.scope.name == "gym-core"]
    points = {metric.name.removeprefix("gym.rollouts."): metric.data.data_points for metric in scope.metrics}
    assert (points["tokens"][0].value, points["turns"][0].value) == (7, 1)
    assert {each.attributes["place"] for each in points["seconds"] if each.value} >= {"model", "tools", "verifier"}
    assert [dict(each.attributes) for each in (*points["busy"], *points["is_the_limit"])] == [{"process": "owner"}] * 2


@pytest.mark.parametrize("is_middleware", [False, True])
async def test_sessions_of_dead_callers_are_freed(is_middleware):
    class Sandboxed(Adder):
        def close(self):
            freed.append(self)

    freed, theirs = [], FastAPI()
    theirs.post("/seed_session")(lambda: {})
    wrapped = CheckpointMiddleware(theirs, retire=freed.append, session_timeout=0.05)
    app = wrapped if is_middleware else resources_app(Sandboxed, session_timeout=0.05)
    callers = [Client(app) for _ in range(4)]
    for each in callers:
        assert (await each.post("/seed_session", json={})).status_code == 200
    await anyio.to_thread.run_sync(wait_for, lambda: len(freed) == 4)
    assert code_of(await callers[0].post("/verify", json=VERIFY)) == "session_lost"


async def test_a_seed_whose_reply_was_lost_allocates_once_and_two_closes_release_once():
    class Sandboxed(Adder):
        def seed(self):
            happened.append("seed")

        def close(self):
            happened.append("close")

    happened, client = [], Client(resources_app(Sandboxed))
    close = {"resources_session_id": "s", "episode_id": EPISODE}
    for route, body in (("/seed_session", close | {"task_id": TASK_ID, "task_data": {}}), ("/close_session", close)):
        for _ in range(2):
            client.cookies.clear()
            assert (await client.post(route, json=body)).status_code == 200
    assert happened == ["seed", "close"]


async def test_an_agent_session_of_a_dead_caller_is_freed(hosted):
    app = agent_app(ScriptedEngine(), session_timeout=0.05, **hosted)
    seed = {"agent_session_id": "s", "episode_id": EPISODE, "task_id": TASK_ID, "tool_accesses": []}
    assert (await (client := Client(app)).post("/v1/agent_sessions", json=seed)).status_code == 200
    await anyio.to_thread.run_sync(wait_for, lambda: not app.state.host.gate.entries)
    assert code_of(await client.post("/ng-rollout/7-0/v1/responses", json={"input": "Hi"})) == "session_lost"


async def test_a_cookie_seed_whose_reply_was_lost_is_replaced_by_its_retry():
    class Sandboxed(Adder):
        def seed(self):
            happened.append("seed")

        def close(self):
            happened.append("close")

    happened, client = [], Client(resources_app(Sandboxed))
    for _ in range(2):
        client.cookies.clear()
        await client.post("/seed_session", json={}, headers={"x-gym-session": "s"})
    for _ in range(2):
        closed = await client.post("/close_session", json={"resources_session_id": "other", "episode_id": EPISODE})
        assert closed.status_code == 200
    assert happened == ["seed", "close", "seed", "close"]


def test_an_app_can_be_started_again():
    app = resources_app(Adder)
    for _ in range(2):
        with TestClient(app) as client:
            assert client.post("/seed_session", json={}).status_code == 200


def test_a_fault_of_the_host_s_receive_is_not_taken_for_a_hang_up():
    async def receive():
        raise OSError("the host broke")

    with pytest.raises(OSError, match="the host broke"):
        anyio.run(lambda: while_connected(Request({"type": "http"}, receive), anyio.sleep_forever()))


async def test_a_hosts_own_path_parameter_names_no_rollout(hosted):
    host = Starlette(routes=[Mount("/tenants/{key}", resources_app(Adder, **hosted))])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(host), base_url="http://host/tenants/acme") as client:
        assert code_of(await client.post("/seed_session", json={})) == "rollout_id_required"
        assert (await client.post("/ng-rollout/7-0/seed_session", json={})).is_success
        assert (await client.post("/ng-rollout/7-0/training-token-capture/add", json={"amount": 2})).text == "2.0"


@pytest.mark.parametrize("error", [RuntimeError("it broke halfway"), HTTPException(500)])
async def test_middleware_scores_no_session_whose_tool_has_crashed(error):
    async def fail():
        raise error

    client = Client(app := existing_server({"control_token": ""}))
    app.state.in_between = fail
    await client.post("/seed_session", json={"start": 0})
    with suppress(RuntimeError):
        await client.post("/add_twice", json={"amount": 1})
    verdict = await client.post("/verify")
    if isinstance(error, HTTPException):  # The app's own answer.
        assert verdict.json() == {"reward": 1}
    else:
        assert code_of(verdict) == "session_lost"


async def test_middleware_lets_a_running_tool_end_before_it_verifies():
    async def wait():
        has_begun.set()
        await may_end.wait()

    async def verify():
        verdicts.append((await client.post("/verify")).json())

    has_begun, may_end, verdicts = anyio.Event(), anyio.Event(), []
    client = Client(app := existing_server({"control_token": ""}))
    app.state.in_between = wait
    await client.post("/seed_session", json={"start": 0})
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: client.post("/add_twice", json={"amount": 1}))
        await has_begun.wait()
        tasks.start_soon(verify)
        await anyio.wait_all_tasks_blocked()
        may_end.set()
    assert verdicts == [{"reward": 2}]


async def test_a_used_idempotency_key_never_runs_a_call_or_answers_another():
    async def add(amount, key):
        return await client.post("/add", json={"amount": amount}, headers={"idempotency-key": key})

    client = Client(resources_app(Adder, control_token=""))
    await client.post("/seed_session", json={}, headers={"idempotency-key": "seed"})
    assert "another call" in (await add(1000, "seed")).text
    assert [(await add(*each)).text for each in [(1, "a"), (10, "b"), (10, "b")]] == ["1.0", "11.0", "11.0"]
    earlier, other = await add(1, "a"), await add(500, "b")
    assert (earlier.status_code, other.status_code) == (409, 409)
    assert "has run" in earlier.text and "another call" in other.text
    assert (await client.post("/verify", json=VERIFY)).json()["total"] == "11.0"


async def test_middleware_retires_a_session_whose_request_is_cancelled_or_whose_stream_is_cut():
    async def theirs(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "more_body": scope["path"] != "/seed_session"})
        if scope["path"] == "/cancelled":
            request.cancel()
            await anyio.sleep_forever()

    async def ignore(message):
        pass

    retired = []
    app = CheckpointMiddleware(theirs, retire=retired.append, control_token="")
    for path in ("/cancelled", "/cut"):
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://host")
        cookie = (await client.post("/seed_session")).headers["set-cookie"].partition(";")[0].encode()
        with anyio.CancelScope() as request:
            await app({"type": "http", "method": "POST", "path": path, "headers": [(b"cookie", cookie)]}, None, ignore)
        assert code_of(await client.post("/verify")) == "session_lost"
    await until(lambda: len(retired) == 2)


@pytest.mark.parametrize("verify", ["replay", "wait"])
async def test_middleware_holds_tools_back_during_a_verify_and_keeps_a_session_whose_replay_verify_fails(verify):
    async def fail_later():
        has_begun.set()
        await may_end.wait()
        raise RuntimeError("the judge is down")

    async def succeed():
        return {}

    async def post(route):
        with suppress(RuntimeError):
            statuses.append((await client.post(route)).status_code)

    has_begun, may_end, statuses, theirs = anyio.Event(), anyio.Event(), [], FastAPI()
    theirs.post("/verify")(fail_later)
    theirs.post("/{route}")(succeed)
    theirs.add_middleware(CheckpointMiddleware, checkpoint_verify=verify, control_token="")
    await (client := Client(theirs)).post("/seed_session")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(post, "/verify")
        await has_begun.wait()
        tasks.start_soon(post, "/tool")
        await anyio.wait_all_tasks_blocked()
        assert not statuses
        may_end.set()
    assert statuses == [200 if verify == "replay" else 409]


async def test_a_call_sent_again_is_known_although_its_tool_changed_its_arguments():
    class Popping(Adder):
        def tool_schemas(self):
            return [{"name": "pop"}]

        def run_tool(self, name, arguments):
            return arguments.pop("word")

    await (client := Client(resources_app(Popping, control_token=""))).post("/seed_session", json={})
    for _ in range(2):
        assert (await client.post("/pop", json={"word": "hi"}, headers={"idempotency-key": "a"})).text == "hi"


@pytest.mark.parametrize(("key", "is_the_same"), [("run-3fa1c07be942.0-0", True), ("0-0", False)])
async def test_a_run_s_idempotency_keys_outlast_a_server_that_has_no_store(key, is_the_same):
    class Keyed(Resources):
        def verify(self, response):
            return {"reward": 1, "key": self.key}

        def seed(self):
            self.key = self.idempotency_key

    async def key_at_a_new_server():
        client = Client(agent_app(ScriptedEngine(in_turn("Done.")), Keyed, control_token=""))
        return (await client.post("/run", json=row() | {"_ng_rollout_id": key})).json()["key"]

    assert (await key_at_a_new_server() == await key_at_a_new_server()) == is_the_same


@pytest.mark.parametrize("is_middleware", [False, True])
async def test_a_killed_grader_loses_the_session_only_for_a_caller_that_will_repeat_it(is_middleware):
    def grade():
        return {"reward": subprocess.run(["sh", "-c", "kill -KILL $$"], check=False).returncode}

    class Graded(Resources):
        def verify(self, response):
            return grade()

    async def verdict(headers):
        await client.post(f"/ng-rollout/killed-{is_middleware}/seed_session", json={})
        reply = await client.post(f"/ng-rollout/killed-{is_middleware}/verify", json=VERIFY, headers=headers)
        return reply.json()["reward"] if reply.is_success else code_of(reply)

    theirs = FastAPI()
    theirs.post("/seed_session")(lambda: {})
    theirs.post("/verify")(grade)
    client = Client(CheckpointMiddleware(theirs) if is_middleware else resources_app(Graded))
    headers = [{}, {"x-gym-doubts-kills": "sent"}, {"x-gym-doubts-kills": "sent,forced"}]
    assert [await verdict(each) for each in headers] == [-9, -9, "child_killed"]
