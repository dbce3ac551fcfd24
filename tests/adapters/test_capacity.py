"""A resources server that is full makes rollouts wait."""

import anyio
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from gym_adapters import ResourcesServer, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_core import OutageError
from gym_core.rollout import recovery
from support.in_process import listening, until

pytestmark = pytest.mark.anyio

ROW = {"responses_create_params": {"input": "Go."}}


class Small:
    def __init__(self, places, status, pause=30):
        self.places, self.refusals, self._status, self._pause = places, 0, status, pause
        routes = {"/seed_session": self._seed, "/verify": self._verify, "/close_session": self._close}
        self.app = Starlette(routes=[Route(path, each, methods=["POST"]) for path, each in routes.items()])

    async def _seed(self, request):
        if not self.places:
            self.refusals += 1
            return JSONResponse({"detail": "Full."}, self._status, {"retry-after": str(self._pause)})
        self.places -= 1
        response = JSONResponse({})
        response.set_cookie("place", "1")
        return response

    async def _verify(self, request):
        return JSONResponse({"reward": 1})

    async def _close(self, request):
        self.places += "place" in request.cookies
        return JSONResponse({})


@pytest.mark.parametrize("status", [429, 503])
async def test_each_gets_its_turn_at_no_cost_in_attempts(status):
    server = Small(2, status)
    async with (
        listening(server.app) as url,
        Rollouts(ResourcesServer(url), ScriptedEngine(), journal=None, max_attempts=1) as rollouts,
    ):
        with anyio.fail_after(25):  # Less than the pause: a session's end lets the next one try.
            group = await rollouts.run(ROW, size=30)
    assert [outcome.reward for outcome in group.outcomes] == [1] * 30
    assert 0 < server.refusals < 90 and rollouts.progress.new_turns == 30


async def test_a_line_that_moves_is_no_outage():
    async def script(request):
        await may_answer.wait()
        return "Done."

    server, may_answer = Small(1, 429, pause=0), anyio.Event()
    async with (
        listening(server.app) as url,
        Rollouts(ResourcesServer(url), ScriptedEngine(script), journal=None, outage_timeout=0.01) as rollouts,
    ):
        ids = [await rollouts.submit(ROW)]
        await until(lambda: may_answer.statistics().tasks_waiting)
        ids.append(await rollouts.submit(ROW))
        await until(lambda: server.refusals == 3)
        await until(lambda: "room for a session" in (rollouts.progress.waiting_for or ""))
        may_answer.set()
        assert [(await rollouts.wait_for(each)).outcomes[0].reward for each in ids] == [1, 1]


async def test_a_server_that_never_has_room_stops_the_run_and_loses_no_task(tmp_path):
    server, options = Small(0, 429, pause=0), {"journal": tmp_path / "journal", "outage_timeout": 0.01}
    async with listening(server.app) as url:
        async with Rollouts(ResourcesServer(url), ScriptedEngine(), **options) as rollouts:
            with pytest.raises(OutageError, match="room for a session"):
                await rollouts.run(ROW, group_id="a")
        server.places = 1
        async with Rollouts(ResourcesServer(url), ScriptedEngine(), **options) as rollouts:
            assert (await rollouts.wait_for("a")).outcomes[0].reward == 1


async def test_a_task_that_alone_gets_a_bare_503_fails(monkeypatch):
    async def seed(request):
        return JSONResponse({}, 503 if (await request.json()).get("is_cursed") else 200)

    monkeypatch.setattr(recovery, "_RETRY_PAUSE_SECONDS", 0)
    server = Small(2, 503)
    server.app.router.routes[0] = Route("/seed_session", seed, methods=["POST"])
    async with listening(server.app) as url, Rollouts(ResourcesServer(url), ScriptedEngine(), journal=None) as rollouts:
        ids = [await rollouts.submit(ROW | {"is_cursed": each}) for each in (True, False)]
        cursed, other = [(await rollouts.wait_for(each)).outcomes[0] for each in ids]
    assert (cursed.failure.kind, cursed.failure.terminal, other.reward) == ("resources_error", False, 1)
