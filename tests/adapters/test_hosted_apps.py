"""What a host can do with our apps, and how our own server sends their replies."""

import threading

import anyio
import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Mount, Route
from starlette.testclient import TestClient

from gym_adapters import EpisodeServer, Resources, Rollouts
from gym_adapters.asgi import agent_app, environment_app, model_app, resources_app
from gym_adapters.engines import ScriptedEngine
from gym_adapters.threads import in_thread
from gym_core import InputError
from support.harness import row
from support.in_process import listening

pytestmark = pytest.mark.anyio

CHAT = {"messages": [{"role": "user", "content": "Hi."}]}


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


def test_a_route_that_is_put_first_answers():
    app = model_app(ScriptedEngine())
    app.routes.insert(0, Route("/v1/chat/completions", lambda _: PlainTextResponse("mine"), methods=["POST"]))
    with TestClient(app) as client:
        assert client.post("/v1/chat/completions", json=CHAT).text == "mine"


def test_an_added_handler_gets_its_errors():
    app = model_app(ScriptedEngine())
    app.add_exception_handler(InputError, lambda *_: PlainTextResponse("mine", 418))
    with TestClient(app) as client:
        assert client.post("/v1/chat/completions", json={}).status_code == 418


async def test_a_reply_leaves_before_other_code_holds_the_loop():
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


async def test_a_stream_s_status_does_not_wait_for_its_first_piece():
    async def pieces():
        await has_status.wait()
        yield b"late"

    has_status = anyio.Event()
    app = Starlette(routes=[Route("/", lambda _: StreamingResponse(pieces()))])
    async with listening(app) as url, httpx.AsyncClient(trust_env=False) as client, client.stream("GET", url) as reply:
        has_status.set()
        assert await reply.aread() == b"late"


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
