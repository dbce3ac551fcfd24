"""`Rollouts` as a trainer uses it."""

import asyncio
import fcntl
import json
import os

import anyio
import pytest

from gym_adapters import Engine, Resources, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_core import EngineError, GymError, InputError, ModelReply, RunChangedError, SetupError, StorageError
from support.harness import row, run_one
from support.in_process import until

pytestmark = pytest.mark.anyio


class Plain(Resources):
    async def verify(self, response):
        return 1


class Gated(Engine):
    """A trainer's own engine. It holds calls whose prompt is "hold"."""

    def __init__(self):
        self.holding, self.release = anyio.Event(), anyio.Event()
        self.running = self.most_running = 0
        self.calls = []

    async def generate(self, request):
        self.calls.append(request.rollout_id)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            if request.messages[0]["content"] == "hold":
                self.holding.set()
                await self.release.wait()
            await anyio.lowlevel.checkpoint()
            return ModelReply.from_message(str(request.seed))
        finally:
            self.running -= 1


async def test_groups_come_as_they_end_and_stay_until_acknowledged(tmp_path):
    engine = Gated()
    async with Rollouts(Plain, engine, journal=tmp_path / "j") as rollouts:
        slow, used, unused = [await rollouts.submit(row(prompt), size=2) for prompt in ("hold", "a", "b")]
        taken = {group.id: group for group in await rollouts.take(2)}
        assert taken.keys() == {used, unused}
        assert len({outcome.response.output_text for outcome in taken[used].outcomes}) == 2
        await rollouts.acknowledge(taken[used])
        with pytest.raises(InputError, match="still running"):
            await rollouts.acknowledge(slow)

    engine = Gated()
    engine.release.set()
    async with Rollouts(Plain, engine, journal=tmp_path / "j") as rollouts:
        again, continued = await rollouts.take(5)
        assert (again, continued.id, continued.row) == (taken[unused], slow, row("hold"))
        assert sorted(engine.calls) == [f"{slow}-0", f"{slow}-1"]
        assert await rollouts.take() == []
        assert await rollouts.submit(row()) not in (slow, used, unused)


async def test_submitting_again_is_safe_but_another_row_is_refused():
    engine = Gated()
    async with Rollouts(Plain, engine, journal=None) as rollouts:
        for _ in range(2):
            await rollouts.submit(row(), group_id="task")
        with pytest.raises(InputError, match="another row"):
            await rollouts.submit(row("other"), group_id="task")
        assert len(await rollouts.take(2)) == len(engine.calls) == 1


async def test_cancel_closes_sessions_and_leaves_nothing_behind(tmp_path):
    closed, engine = [], Gated()

    class Closing(Plain):
        def close(self):
            closed.append(self)

    async with Rollouts(Closing, engine, journal=tmp_path / "j", concurrency=1) as rollouts:
        await rollouts.submit(row("hold"), size=3, group_id="g")
        await engine.holding.wait()
        await rollouts.cancel("g")
        await rollouts.submit(row("new"), group_id="g")
        [group] = await rollouts.take(2)
        assert (group.row, len(group.outcomes), len(closed)) == (row("new"), 1, 2)
        await rollouts.acknowledge(group)
    async with Rollouts(Closing, engine, journal=tmp_path / "j") as rollouts:
        assert await rollouts.take() == []


async def test_concurrency_is_the_cap():
    engine = Gated()
    async with Rollouts(Plain, engine, journal=None, concurrency=70) as rollouts:
        await rollouts.submit(row("hold"), size=100)
        while engine.running < 70:
            await anyio.lowlevel.checkpoint()
        engine.release.set()
        assert len((await rollouts.take())[0].outcomes) == 100
    assert engine.most_running == 70


async def test_take_that_is_cancelled_loses_no_group():
    async with Rollouts(Plain, Gated(), journal=None) as rollouts:
        await rollouts.submit(row())
        await rollouts.wait_until_idle()
        with anyio.move_on_after(0):
            await rollouts.take()
        assert len(await rollouts.take()) == 1


async def test_journal_does_not_grow_with_acknowledged_rollouts(tmp_path):
    sizes = []
    for _ in range(4):
        async with Rollouts(Plain, Gated(), journal=tmp_path / "j") as rollouts:
            for _ in range(10):
                await rollouts.submit(row("x" * 5000), size=4)
                await rollouts.acknowledge(*await rollouts.take())
        sizes.append((tmp_path / "j").stat().st_size)
    assert max(sizes) < 150_000  # One round's results alone take over 200 KB.


async def test_failures_are_retried_within_a_bound_and_by_the_next_run(tmp_path):
    seeds = []

    async def script(request):
        seeds.append(request.seed)
        if len(seeds) <= 4:
            raise EngineError("down")
        return "up"

    assert (await run_one(Plain, script, journal=tmp_path / "j")).failure.kind == "model_error"
    assert len(seeds) == 3
    assert (await run_one(Plain, script, journal=tmp_path / "j")).reward == 1
    assert len(set(seeds)) == 1


async def test_resample_gives_a_terminal_failure_new_samples(tmp_path):
    answers = []

    class Picky(Resources):
        def verify(self, response):
            answers.append(response.output_text)
            return None if response.output_text == answers[0] else 1

    for retry_failed in (None, None, "resume"):
        assert (await run_one(Picky, Gated(), journal=tmp_path / "j", retry_failed=retry_failed)).failure.terminal
    assert len(answers) == 4
    assert (await run_one(Picky, Gated(), journal=tmp_path / "j", retry_failed="resample")).reward == 1


async def test_setup_error_stops_everything_and_is_raised_plainly():
    async def refused(request):
        raise SetupError("wrong key")

    with pytest.raises(SetupError, match="wrong key"):
        await run_one(Plain, refused)


async def test_callers_own_exception_comes_out_plainly_and_use_after_closing_is_refused():
    rollouts = Rollouts(Plain, Gated(), journal=None)
    with pytest.raises(GymError, match="async with"):
        await rollouts.submit(row())
    with pytest.raises(KeyError):
        async with rollouts:
            await rollouts.submit(row("hold"))
            raise KeyError
    with pytest.raises(GymError, match="closed"):
        await rollouts.take()


async def test_journal_has_one_owner_and_one_set_of_settings(tmp_path):
    async with Rollouts(Plain, ScriptedEngine(), journal=tmp_path / "j", bind={"step": 0}):
        pass  # With nothing submitted, it binds nobody.
    async with Rollouts(Plain, ScriptedEngine(), journal=tmp_path / "j", bind={"step": 1}) as rollouts:
        await rollouts.submit(row())
        assert json.loads((tmp_path / "j.status").read_text())["pid"] == os.getpid()
        with pytest.raises(StorageError, match=f"in use by process {os.getpid()}"):
            await run_one(Plain, None, journal=tmp_path / "j")
    with pytest.raises(RunChangedError, match=r"step \(was 1, now 2\)"):
        await run_one(Plain, None, journal=tmp_path / "j", bind={"step": 2})


async def test_file_system_without_working_locks_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(fcntl, "fcntl", lambda *_: 0)
    with pytest.raises(StorageError, match="locks do not work"):
        await run_one(Plain, None, journal=tmp_path / "j")


@pytest.mark.parametrize("options", [{"concurrency": 0}, {"step_timeout": float("nan")}, {"sampling": {"temp": 1}}])
def test_bad_argument_is_named(options):
    with pytest.raises(InputError, match=r"concurrency|step_timeout|temp"):
        Rollouts(Plain, Gated(), journal=None, **options)


@pytest.mark.parametrize(("step_type", "verifies"), [("wait", 1), ("replay", 2)])
async def test_leaving_waits_for_a_wait_step_and_drops_a_replay_step(tmp_path, step_type, verifies):
    calls, started, leaving = [], anyio.Event(), anyio.Event()

    class Slow(Resources):
        checkpoint_verify = step_type

        async def verify(self, response):
            calls.append(self)
            started.set()
            await leaving.wait()
            await anyio.wait_all_tasks_blocked()
            return 1

    async with Rollouts(Slow, Gated(), journal=tmp_path / "j") as rollouts:
        await rollouts.submit(row(), group_id="g")
        await started.wait()
        leaving.set()
    assert (await run_one(Slow, Gated(), journal=tmp_path / "j")).reward == 1
    assert len(calls) == verifies


def test_event_loop_can_end_while_rollouts_is_open_in_a_task(tmp_path):
    async def main():
        engine = Gated()
        task = asyncio.create_task(run_one(Plain, engine, row("hold"), journal=tmp_path / "j"))
        await engine.holding.wait()
        return task

    assert asyncio.run(main()).done()


async def test_reused_group_id_gets_new_idempotency_keys():
    keys = set()

    class Keyed(Resources):
        def verify(self, response):
            keys.add(self.idempotency_key)
            return 1

    async with Rollouts(Keyed, Gated(), journal=None) as rollouts:
        for _ in range(2):
            await rollouts.submit(row(), group_id="g")
            with pytest.raises(InputError):
                await rollouts.cancel("g", 5)
            await rollouts.acknowledge(*await rollouts.take())
    assert len(keys) == 2


async def test_row_at_the_depth_limit_runs():
    assert (await run_one(Plain, Gated(), row(deep=json.loads("[" * 199 + "1" + "]" * 199)))).reward == 1


@pytest.mark.parametrize("garbage", [None, {"name": "add"}, [{"foo": 1}], [{"type": "function_call"}]])
async def test_garbage_from_an_engine_is_its_own_failure_and_is_not_saved(garbage):
    failure = (await run_one(Plain, lambda request: garbage)).failure
    assert (failure.kind, failure.terminal) == ("model_error", False)


async def test_rollouts_of_a_run_that_has_stopped_are_not_counted_as_running(tmp_path):
    async def script(request):
        if request.rollout_id == "g-0":
            raise SetupError("The key was revoked.")
        await anyio.sleep_forever()

    async with Rollouts(Plain, ScriptedEngine(script), journal=tmp_path / "journal", concurrency=2) as rollouts:
        await rollouts.submit(row(), group_id="g", size=3)
        with pytest.raises(SetupError, match="revoked"):
            await rollouts.take()
        await until(lambda: not rollouts.progress.running)
        assert (rollouts.progress.waiting, rollouts.progress.failed) == (3, 0)
