"""Runs that share servers never get each other's tokens or answers."""

import anyio
import pytest

from gym_adapters import EpisodeServer, Resources, Rollouts
from gym_adapters.engines import OpenAIEngine
from gym_core import RunChangedError, TrainerSettings
from support.clock import LIMIT
from support.cluster import counter_row
from support.command import TOKEN, wait_for
from support.harness import row, run_one
from support.tokens import trained_text

pytestmark = pytest.mark.anyio


async def run_on(cluster, flow, name, *, token_capture=True):
    server = EpisodeServer(cluster.urls["agent" if flow == "legacy" else "environment"])
    options = {"participants": [cluster.urls["model"]], "settings": TrainerSettings(token_capture=token_capture)}
    async with Rollouts(server, journal=None, control_token=TOKEN, **options) as rollouts:
        await rollouts.submit(counter_row(name, amounts=[len(name)]))
        [group] = await rollouts.take()
    return group.outcomes[0]


@pytest.mark.parametrize("flow", ["legacy", "typed"])
async def test_two_runs_at_once_and_a_third_after_them_each_have_their_own_tokens(cluster, flow):
    cluster.lay_out(flow=flow).start().hold("call2")
    outcomes = {}

    async def run(name):
        outcomes[name] = await run_on(cluster, flow, name)

    async with anyio.create_task_group() as tasks:
        for name in ("a", "bb"):
            tasks.start_soon(run, name)
        await anyio.to_thread.run_sync(wait_for, lambda: len(cluster.logged("held")) == 2)
        cluster.release()
    first = outcomes["a"]
    await run("a")
    assert cluster.calls("a") == [1, 2, 1, 2], "the third run was given the first one's answers"
    assert outcomes["a"].result == first.result
    for name, outcome in outcomes.items():
        [only] = outcome.training_rows()
        assert (outcome.reward, only.rollout_id, len(only.calls)) == (1, "0-0", 2)
        assert f'"amount": {len(name)}' in str(trained_text(only))


@pytest.mark.parametrize("flow", ["legacy", "typed"])
@pytest.mark.parametrize("token_capture", [False, True])
async def test_the_model_server_holds_nothing_of_a_run_that_has_ended(cluster, gym, flow, token_capture):
    outcome = await run_on(cluster.lay_out(flow=flow).start(), flow, "a", token_capture=token_capture)
    assert outcome.reward == 1
    saved = gym.json(
        "checkpoint", "save", cluster.folder / "held", cluster.urls["model"], env={"GYM_CONTROL_TOKEN": TOKEN}
    )
    assert saved["continued"] == []


class Plain(Resources):
    async def verify(self, response):
        return 1


@pytest.mark.parametrize(
    ("roots", "options", "is_refused"),
    [
        (["/base", "/other"], {}, True),
        (["/base", None, "/other"], {}, True),
        ([None, "/base", None, "/base"], {}, False),
        (["/step-0", "/step-1"], {"version": 0}, False),
    ],
)
async def test_a_resume_notices_another_model_behind_the_name(chat_server, tmp_path, roots, options, is_refused):
    async def run(root):
        chat_server.model_root = root
        return await run_one(Plain, OpenAIEngine(chat_server.url), journal=tmp_path / "journal", **options)

    for root in roots[:-1]:
        await run(root)
    if is_refused:
        with pytest.raises(RunChangedError, match=r"model root \(was '/base', now '/other'\)"):
            await run(roots[-1])
    else:
        assert (await run(roots[-1])).reward == 1


async def test_resampling_after_a_group_deadline_gives_new_seeds(chat_server, tmp_path, clock):
    class Stuck(Resources):
        async def verify(self, response):
            await clock.hang()

    for _ in range(3):
        engine = OpenAIEngine(chat_server.url)
        async with Rollouts(Stuck, engine, journal=tmp_path / "journal", retry_failed="resample") as rollouts:
            await rollouts.submit(row(), group_id="g", timeout=LIMIT)
            assert (await rollouts.take())[0].outcomes[0].failure.kind == "group_timeout"
    assert len({body["seed"] for body in chat_server.requests}) == 3
