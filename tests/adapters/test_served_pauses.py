"""Pauses and weight versions, where the rollouts run on servers."""

from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import anyio
import httpx
import pytest

from gym_adapters import EpisodeServer, Resources, Rollouts
from gym_adapters.asgi import agent_app, environment_app, model_app, resources_app
from gym_core import InputError
from support.clock import LIMIT
from support.cluster import AUTHORIZED
from support.command import TOKEN
from support.docs import example
from support.harness import row
from support.in_process import listening, until
from support.tokens import ToyEngine, assert_true_to_the_engine, trained_text

pytestmark = pytest.mark.anyio

CUT_AT = 3


class Plain(Resources):
    checkpoint_mode = "stateless"

    def verify(self, response):
        return 1.0


class HeldOnce(ToyEngine):
    """Its first generation stops before the fourth token, until it is cut."""

    def __init__(self):
        super().__init__("onetwo")
        self.version, self.is_held, self.before_token = 99, False, self._hold

    async def _hold(self, position):
        if position == CUT_AT and len(self.samplings) == 1:
            self.is_held = True
            try:
                await anyio.sleep_forever()
            finally:
                self.is_held = False


@asynccontextmanager
async def servers(folder, *, typed=False, has_store=True):
    store = folder / "policy.sqlite" if has_store else None
    engine, shared = HeldOnce(), {"control_token": TOKEN, "checkpoint_root": folder}
    limits = {"step_timeout": LIMIT, "max_attempts": 1}
    async with AsyncExitStack() as stack:
        model = await stack.enter_async_context(listening(model_app(engine, step_timeout=LIMIT, store=store, **shared)))
        tools = await stack.enter_async_context(listening(resources_app(Plain, **shared)))
        urls = [model, tools, await stack.enter_async_context(listening(agent_app(model, tools, **limits, **shared)))]
        if typed:
            urls.append(await stack.enter_async_context(listening(environment_app(urls[2], tools, **limits, **shared))))

        def opened(journal=None, **options):
            named = {"participants": urls, "control_token": TOKEN, "capture_tokens": True, "max_attempts": 1}
            return Rollouts(EpisodeServer(urls[-1]), journal=journal, **named | options)

        yield SimpleNamespace(engine=engine, opened=opened, urls=urls)


async def paused_in_a_reply(rollouts, engine):
    await rollouts.submit(row())
    await until(lambda: engine.is_held)
    await rollouts.pause()
    assert not engine.is_held


async def only_row(rollouts):
    [group] = await rollouts.take()
    [only] = group.outcomes[0].training_rows()
    return only


def versions(training_row):
    return [(span.end - span.start, span.version) for span in training_row.weight_version_spans]


@pytest.mark.parametrize("typed", [False, True])
async def test_a_reply_goes_on_under_new_weights_however_long_the_pause(tmp_path, clock, typed):
    async with servers(tmp_path, typed=typed) as served, served.opened(version=1) as rollouts:
        await paused_in_a_reply(rollouts, served.engine)
        clock.skip()
        await rollouts.set_version(2)
        assert await rollouts.take() == [] and len(served.engine.samplings) == 1
        await rollouts.resume()
        trained = await only_row(rollouts)
    assert (trained_text(trained), versions(trained)) == ("onetwo¶", [(CUT_AT, 1), (4, 2)])
    assert [each.position for each in served.engine.samplings] == [0, CUT_AT]
    assert_true_to_the_engine(trained)


@pytest.mark.parametrize(("on_stale", "text", "counts"), [("mask", "two¶", (3, 0)), ("restart", "onetwo¶", (0, 1))])
async def test_the_staleness_limit(tmp_path, on_stale, text, counts):
    async with servers(tmp_path) as served, served.opened(version=1, max_staleness=0, on_stale=on_stale) as rollouts:
        await paused_in_a_reply(rollouts, served.engine)
        await rollouts.set_version(2)
        await rollouts.resume()
        trained = await only_row(rollouts)
        assert (rollouts.progress.stale_tokens, rollouts.progress.stale_restarts) == counts
    assert (trained_text(trained), versions(trained)) == (text, [(len(text), 2)])


async def test_a_checkpoint_in_a_pause_keeps_the_prefix_and_its_version(tmp_path):
    async with servers(tmp_path) as served:
        async with served.opened(version=1) as rollouts:
            await paused_in_a_reply(rollouts, served.engine)
            await rollouts.set_version(2)
            await rollouts.checkpoint(tmp_path / "c1")
        async with served.opened() as rollouts:  # The checkpoint has the version.
            await rollouts.restore(tmp_path / "c1")
            assert versions(await only_row(rollouts)) == [(CUT_AT, 1), (4, 2)]


async def test_the_documented_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GYM_CONTROL_TOKEN", TOKEN)
    exec(example("docs/model-server.md", "def rollouts_on"), names := {})
    async with servers(tmp_path) as served:
        served.engine.before_token, (model, tools, agent) = None, served.urls
        async with names["rollouts_on"](agent, model, tools, 7) as rollouts:
            await rollouts.submit(row())
            assert versions(await only_row(rollouts)) == [(7, 7)]


async def test_a_model_server_that_would_forget_its_version_is_refused(tmp_path):
    async with servers(tmp_path, has_store=False) as served:
        with pytest.raises(InputError, match="--store"):
            await served.opened(version=1).__aenter__()


async def test_the_next_run_ends_a_pause_that_was_left_behind(tmp_path):
    async with servers(tmp_path) as served:
        served.engine.before_token = None
        async with served.opened(version=5) as rollouts:
            await rollouts.pause()
        async with served.opened() as rollouts:
            await rollouts.submit(row())
            assert versions(await only_row(rollouts)) == [(7, served.engine.version)]


async def test_a_model_server_with_a_store_comes_back_paused(tmp_path):
    engine, options = ToyEngine("one"), {"control_token": TOKEN, "checkpoint_root": tmp_path, "store": tmp_path / "db"}
    async with listening(model_app(engine, **options)) as url, httpx.AsyncClient(base_url=url) as client:
        paused = {"paused": True, "version": 4}
        assert (await client.post("/gym-core/pause", json=paused)).status_code == 401
        await client.post("/gym-core/pause", json=paused, headers=AUTHORIZED)

    app = model_app(engine, **options)
    async with listening(app) as url, httpx.AsyncClient(base_url=url, headers=AUTHORIZED, timeout=None) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: client.post("/ng-rollout/a/v1/responses", json={"input": "Hi"}))
            await until(lambda: engine.samplings or app.state.host._generations.parked)
            assert not engine.samplings
            await client.post("/gym-core/pause", json={"paused": False, "version": 5})
        [trained] = (await client.get("/training-token-capture/control/rollouts/a/rows")).json()["rows"]
    assert [span["version"] for span in trained["weight_version_spans"]] == [5]


async def test_without_our_model_server_nothing_pretends_to_pause(tmp_path):
    async with servers(tmp_path) as served:
        with pytest.raises(InputError, match="name it in participants="):
            served.opened(version=1, participants=[])
        others = {"participants": served.urls[1:], "capture_tokens": False}
        with pytest.raises(InputError, match="name it in participants="):
            async with served.opened(version=1, **others):
                pass
        async with served.opened(**others) as rollouts:
            with pytest.raises(InputError, match="name it in participants="):
                await rollouts.pause()
            assert not rollouts.is_paused
        async with served.opened() as rollouts:
            await rollouts.pause()
            with pytest.raises(InputError, match="turn by turn"):
                await rollouts.advance()
