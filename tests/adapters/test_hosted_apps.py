"""What a host can do with our apps, and how our own server sends their replies."""

import json
import threading

import anyio
import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Mount, Route
from starlette.testclient import TestClient

from gym_adapters import EpisodeServer, Resources, Rollouts, fast
from gym_adapters.asgi import agent_app, environment_app, model_app, resources_app
from gym_adapters.engines import ScriptedEngine
from gym_adapters.threads import in_thread
from gym_core import InputError
from support.harness import row
from support.in_process import listening, until

pytestmark = pytest.mark.anyio

CHAT = {"messages": [{"role": "user", "content": "Hi."}]}


@pytest.fixture(params=["httptools", "h11"])
def either_protocol(request, monkeypatch):
    pytest.importorskip(request.param)
    monkeypatch.setattr(fast, "has", lambda package: package == request.param)


@pytest.mark.parametrize("method", ["POST", "GET"])
def test_a_host_s_middleware_sees_the_rollout_s_key_at_each_request(method):
    async def noting(scope, receive, send):
        await host(scope, receive, send)
        seen.append(dict(scope["path_params"]))
        scope["path_params"]["key"] = "changed"

    seen, host = [], Starlette(routes=[Mount("/x", model_app(ScriptedEngine()))])
    path = "/x/ng-rollout/k/v1/" + ("chat/completions" if method == "POST" else "models")

    async def without_lifespan(scope, receive, send):
        await (noting if scope["type"] == "http" else host)(scope, receive, send)

    with TestClient(without_lifespan) as client:
        assert [client.request(method, path, json=CHAT).status_code for _ in range(2)] == [200, 200]
    assert seen == [{"key": "k"}] * 2


@pytest.mark.parametrize("earlier_requests", [0, 1])
def test_a_route_that_is_put_first_answers(earlier_requests):
    app = model_app(ScriptedEngine())
    client = TestClient(app)
    for _ in range(earlier_requests):
        assert client.post("/v1/chat/completions", json=CHAT).json()["choices"]
    app.routes.insert(0, Route("/v1/chat/completions", lambda _: PlainTextResponse("mine"), methods=["POST"]))
    assert client.post("/v1/chat/completions", json=CHAT).text == "mine"


def test_an_added_handler_gets_its_errors():
    app = model_app(ScriptedEngine())
    app.add_exception_handler(InputError, lambda *_: PlainTextResponse("mine", 418))
    with TestClient(app) as client:
        assert client.post("/v1/chat/completions", json={}).status_code == 418


async def test_a_reply_leaves_before_other_code_holds_the_loop(either_protocol):
    async def answer(scope, receive, send):
        await PlainTextResponse("early")(scope, receive, send)
        arrived_in_time.append(has_arrived.wait(30))

    def ask(url):
        assert httpx.get(url, trust_env=False).text == "early"
        has_arrived.set()

    has_arrived, arrived_in_time = threading.Event(), []
    async with listening(Starlette(routes=[Mount("/", answer)])) as url:
        await in_thread(ask, url)
    assert arrived_in_time == [True]


async def test_a_stream_s_status_does_not_wait_for_its_first_piece(either_protocol):
    async def pieces():
        await has_status.wait()
        yield b"late"

    has_status = anyio.Event()
    app = Starlette(routes=[Route("/", lambda _: StreamingResponse(pieces()))])
    async with listening(app) as url, httpx.AsyncClient(trust_env=False) as client, client.stream("GET", url) as reply:
        has_status.set()
        assert await reply.aread() == b"late"


@pytest.mark.parametrize("characters", [10, 3_000_000])
async def test_a_caller_that_hangs_up_ends_its_own_call_only(either_protocol, characters):
    async def script(request):
        name = request.messages[0]["content"].rstrip(".")
        begun.append(name)
        try:
            await (may_answer.wait() if name != "first" else anyio.lowlevel.checkpoint())
        finally:
            ended.append(name)
        return "Done."

    async def ask(client, name):
        body = {"messages": [{"role": "user", "content": name + "." * characters}]}
        statuses.append((await client.post(f"{url}/v1/chat/completions", json=body)).status_code)

    begun, ended, statuses, may_answer = [], [], [], anyio.Event()
    async with (
        listening(model_app(ScriptedEngine(script))) as url,
        httpx.AsyncClient(trust_env=False, timeout=60) as client,
        anyio.create_task_group() as staying,
    ):
        await ask(client, "first")
        async with anyio.create_task_group() as leaving:
            leaving.start_soon(ask, client, "leaves")  # On the first one's connection.
            await until(lambda: "leaves" in begun)
            staying.start_soon(ask, client, "stays")
            await until(lambda: "stays" in begun)
            leaving.cancel_scope.cancel()
        await until(lambda: "leaves" in ended)
        assert "stays" not in ended
        may_answer.set()
    assert statuses == [200, 200]


async def test_a_hang_up_is_seen_after_a_body_whose_last_piece_has_paused_the_reading(either_protocol, monkeypatch):
    async def script(request):
        has_begun.set()
        try:
            await anyio.sleep_forever()
        finally:
            has_ended.set()

    has_begun, has_ended = anyio.Event(), anyio.Event()
    # uvicorn pauses after 64 KiB, and a socket may give that much in several pieces.
    monkeypatch.setattr("uvicorn.protocols.http.httptools_impl.HIGH_WATER_LIMIT", 10)
    body = json.dumps(CHAT).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nexpect: 100-continue\r\ncontent-length: %d\r\n\r\n"
    async with listening(model_app(ScriptedEngine(script))) as url:
        with anyio.fail_after(30):
            async with await anyio.connect_tcp("127.0.0.1", httpx.URL(url).port) as connection:
                await connection.send(head % len(body))
                assert b" 100 " in await connection.receive()  # So the server is waiting for the body.
                await connection.send(body)
                await has_begun.wait()
            await has_ended.wait()


class Faulty(Resources):
    def seed(self):
        assert self.task["fails_in"] != "seed"

    def verify(self, response):
        raise KeyError("answer")


@pytest.mark.parametrize("is_typed", [False, True])
@pytest.mark.parametrize("stage", ["seed", "verification"])
async def test_a_served_rollout_s_failure_keeps_its_stage(stage, is_typed):
    async with (
        listening(resources_app(Faulty)) as resources,
        listening(agent_app(ScriptedEngine(), resources, max_attempts=1)) as agent,
        listening(environment_app(agent, resources, max_attempts=1)) as environment,
        Rollouts(EpisodeServer(environment if is_typed else agent), journal=None, max_attempts=1) as rollouts,
    ):
        [outcome] = (await rollouts.run(row(fails_in=stage))).outcomes
    assert outcome.failure.stage == stage
