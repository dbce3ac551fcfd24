"""A stand-in with the habits of a NeMo Gym server. tests/peers runs the real one."""

import itertools
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gym_adapters import ResourcesServer, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_core import SetupError
from support.command import free_port
from support.harness import in_turn, row, run_one, tool_outputs
from support.http_server import JsonServer
from support.world import tool_call

pytestmark = pytest.mark.anyio

ADD = tool_call("add", count=2)


class CounterServer(JsonServer):
    def __init__(self):
        super().__init__()
        self.counts, self.paths, self.faults = {}, [], {}
        self._ids = itertools.count()

    def handle(self, path, body, headers):
        if path == "/health":
            return 200, {"status": "ok"}
        self.paths.append(path)
        session = headers.get("cookie") or f"session={next(self._ids)}"
        count = self.counts[session] = self.counts.get(session, 0) + body.get("initial", 0) + body.get("count", 0)
        if self.faults.get(path):
            return self.faults[path].pop()
        return 200, {"reward": count - body.get("initial", 0)}, {"set-cookie": f"{session}; path=/"}

    def restart(self):
        self.stop()
        self.counts = {}
        self.start()


@pytest.fixture
def server():
    with CounterServer() as running:
        yield running


async def test_each_rollout_has_its_own_cookies_and_is_closed(server):
    async with Rollouts(ResourcesServer(server.root), ScriptedEngine(in_turn(ADD, ".")), journal=None) as rollouts:
        for initial in range(20):
            await rollouts.submit(row(initial=initial))
        groups = await rollouts.take(20)
    assert all(group.outcomes[0].reward == group.row["initial"] + 2 for group in groups)
    assert server.paths.count("/close_session") == 20


@pytest.mark.parametrize("turn", [0, 1, 2])
async def test_restarted_server_is_noticed_and_lost_state_is_never_scored(server, turn):
    script = in_turn(ADD, ADD, ".")

    async def restarting(request):
        if len(script.requests) == turn:
            server.restart()
        return await script(request)

    assert (await run_one(ResourcesServer(server.root), restarting, row(initial=10))).reward == 14
    assert server.paths.count("/seed_session") == 2


async def test_tool_call_with_a_lost_reply_is_not_resent(server):
    server.faults["/add"] = [None]
    script = in_turn(ADD, ".")
    assert (await run_one(ResourcesServer(server.root), script, row(initial=10))).reward == 12
    assert len(script.requests) == 2


async def test_tool_text_reaches_the_model_whatever_the_status_but_protocol_routes_are_no_tools(server):
    server.faults["/add"] = [(422, b"bad count")]
    script = in_turn(ADD, tool_call("verify"), tool_call("../verify"), tool_call(".."), ".")
    outputs = tool_outputs(await run_one(ResourcesServer(server.root), script))
    assert outputs[0] == "bad count"
    assert all("Unknown tool" in output for output in outputs[1:])
    assert server.paths == ["/seed_session", "/add", "/verify", "/close_session"]


@pytest.mark.parametrize(
    ("reply", "kind", "terminal"),
    [
        ((500, "boom"), "resources_error", False),
        ((422, {"detail": []}), "resources_rejected", True),
        ((200, b"<html>"), "resources_error", False),
        ((200, {"reward": None}), "invalid_reward", True),
        ((200, {"reward": 0.0, "mask_sample": True, "failure_kind": "judge_failed"}), "judge_failed", False),
    ],
)
async def test_failed_verify_is_never_a_reward(server, reply, kind, terminal):
    server.faults["/verify"] = [reply] * 3
    failure = (await run_one(ResourcesServer(server.root), in_turn("."))).failure
    assert (failure.kind, failure.terminal) == (kind, terminal)


async def test_wrong_url_stops_the_run(chat_server):
    for url in (f"http://127.0.0.1:{free_port()}", chat_server.root):
        with pytest.raises(SetupError, match="Check"):
            await run_one(ResourcesServer(url), in_turn("."))


async def test_rate_limited_tool_call_never_reaches_the_model(server):
    server.faults["/add"] = [(429, b"slow down")]
    assert tool_outputs(await run_one(ResourcesServer(server.root), in_turn(ADD, "."))) == ['{"reward": 2}']


async def test_a_gateway_s_error_at_the_start_is_not_taken_for_someone_else_s_server():
    class Gateway(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(502)

    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as gateway:
        threading.Thread(target=gateway.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(SetupError, match=r"(?s)502.*that the server is up"):
            await run_one(ResourcesServer(f"http://127.0.0.1:{gateway.server_port}"), lambda request: "Done.")
        gateway.shutdown()
