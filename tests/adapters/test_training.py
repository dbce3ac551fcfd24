"""Weight updates, deadlines, mixed environments and checkpoints, as a training loop uses them."""

import asyncio
import gc
import json
import signal
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from gym_adapters import Resources, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.formats import verl_fields
from gym_adapters.storage.database import Database
from gym_core import GymError, InputError, InvalidStateError, RunChangedError, Span
from support.clock import LIMIT
from support.command import wait_for
from support.harness import bundled, row
from support.tokens import ToyEngine

pytestmark = pytest.mark.anyio


class Plain(Resources):
    async def verify(self, response):
        return len(response.output_text)


class TwoMoves(Resources):
    moves = 0

    async def respond(self, message):
        self.moves += 1
        return "again", self.moves == 2

    async def verify(self, response):
        return self.rng.random()


class Stalling(ToyEngine):
    """It stalls before the token at `at`, as long as that is set."""

    def __init__(self, *replies, at):
        super().__init__(*replies)
        self.at, self.stalled, self.before_token = at, anyio.Event(), self._stall

    async def _stall(self, position):
        if position == self.at:
            self.stalled.set()
            await anyio.sleep_forever()


async def update(rollouts, engine, version, *, stall_at=None):
    await engine.stalled.wait()
    await rollouts.pause()
    engine.at, engine.stalled = stall_at, anyio.Event()
    await rollouts.set_version(version)
    await rollouts.resume()


async def test_a_generation_is_cut_by_each_update_and_continues_from_its_prefix():
    engine = Stalling("123456", at=2)
    async with Rollouts(Plain, engine, journal=None, version=4) as rollouts:
        await rollouts.submit(row())
        await update(rollouts, engine, 5, stall_at=5)
        await update(rollouts, engine, 7)
        [group] = await rollouts.take()
    [tokens] = group.training_rows()
    at = tokens.prompt_len
    assert [sampling.position for sampling in engine.samplings] == [0, 2, 5]
    assert tokens.weight_version_spans == [Span(at, at + 2, 4), Span(at + 2, at + 5, 5), Span(at + 5, at + 7, 7)]
    fields = verl_fields(tokens)
    assert (fields["response_ids"], fields["reward_score"]) == ([*b"123456", 256], 6)
    assert (fields["extra_fields"]["min_global_steps"], fields["extra_fields"]["max_global_steps"]) == (4, 7)


@pytest.mark.parametrize(("on_stale", "trained", "counts"), [(None, 5, (2, 0)), ("restart", 7, (0, 1))])
async def test_the_staleness_limit_is_applied_counted_and_survives_a_restore(tmp_path, on_stale, trained, counts):
    engine = Stalling("123456", at=2)
    async with Rollouts(Plain, engine, journal=None, version=2, max_staleness=1, on_stale=on_stale) as rollouts:
        await rollouts.submit(row())
        await engine.stalled.wait()
        await rollouts.pause()
        await rollouts.checkpoint(tmp_path / "saved")
    async with Rollouts(Plain, ToyEngine("123456"), journal=None, version=6) as rollouts:
        await rollouts.restore(tmp_path / "saved")
        [group] = await rollouts.take()
        assert (rollouts.progress.stale_tokens, rollouts.progress.stale_restarts) == counts
    [tokens] = group.training_rows()
    assert tokens.token_mask[tokens.prompt_len :] == [0] * (7 - trained) + [1] * trained
    assert {span.version for span in tokens.weight_version_spans} == {6}


@pytest.mark.parametrize("on_stale", ["mask", "restart"])
async def test_a_group_that_went_stale_while_it_waited_to_be_taken(on_stale):
    async with Rollouts(
        TwoMoves, ToyEngine("1"), journal=None, version=0, max_staleness=0, on_stale=on_stale
    ) as rollouts:
        for _ in range(2):
            await rollouts.submit(row(), size=2)
        await rollouts.wait_until_idle()
        [taken] = await rollouts.take()
        before = {each.rollout_id: each.reward async for each in rollouts.outcomes()}
        await rollouts.pause()
        await rollouts.set_version(1)
        await rollouts.resume()
        [late] = await rollouts.take(2)
    assert late.id != taken.id and all(each.reward == before[each.rollout_id] for each in late.outcomes)
    assert len(late.training_rows()) == rollouts.progress.stale_restarts == (2 if on_stale == "restart" else 0)


async def test_a_journal_that_is_ahead_of_the_trainer_is_refused_until_a_restore(tmp_path):
    def opened(version):
        return Rollouts(Plain, ToyEngine("1"), journal=tmp_path / "j", version=version)

    async with opened(1) as rollouts:
        await rollouts.submit(row("kept"))
        await rollouts.checkpoint(tmp_path / "1")
        with pytest.raises(InputError, match="Call pause"):
            await rollouts.set_version(2)
        await rollouts.pause()
        await rollouts.set_version(2)
        await rollouts.submit(row("from lost weights"))
        await rollouts.checkpoint(tmp_path / "2")
    async with opened(1) as rollouts:
        for refused in (rollouts.take, lambda: rollouts.restore(tmp_path / "2")):
            with pytest.raises(RunChangedError, match="version 2, but the trainer is at 1"):
                await refused()
        await rollouts.restore(tmp_path / "1")
        assert (rollouts.position, [group.id for group in await rollouts.take(2)]) == (1, ["0"])


async def test_a_pause_counts_against_no_timeout(clock):
    engine = Stalling("123", at=1)
    async with Rollouts(Plain, engine, journal=None, step_timeout=LIMIT, max_attempts=1) as rollouts:
        await rollouts.submit(row(), timeout=LIMIT)
        await engine.stalled.wait()
        await rollouts.pause()
        clock.skip()
        await anyio.wait_all_tasks_blocked()
        engine.at = None
        await rollouts.resume()
        [group] = await rollouts.take()
    assert group.outcomes[0].reward == 3


async def test_a_group_ends_at_its_deadline_without_its_straggler(tmp_path, clock):
    async def script(request):
        if request.rollout_id == "0-1":
            await anyio.sleep_forever()
        return "x" * int(request.rollout_id[-1])

    def skip_once_the_others_have_ended(outcome):
        if rollouts.progress.finished == 2 and not outcome.failure:
            clock.skip()

    options = {"journal": tmp_path / "j", "on_outcome": skip_once_the_others_have_ended}
    for _ in range(2):  # The journal gives the same back.
        async with Rollouts(Plain, ScriptedEngine(script), **options) as rollouts:
            await rollouts.submit(row(), size=3, group_id="0", timeout=LIMIT)
            [group] = await rollouts.take()
        assert [each.reward for each in group.outcomes] == [0, None, 2]
        assert group.outcomes[1].failure.kind == "group_timeout"
        assert group.advantages() == {"0-0": -1, "0-2": 1}


async def test_environments_mix_and_a_restore_never_overfills(tmp_path):
    def opened(concurrency, **more):
        return Rollouts({"plain": Plain, **more}, ToyEngine("12"), journal=None, concurrency=concurrency)

    async with opened(8, game=TwoMoves) as rollouts:
        await rollouts.pause()
        for name in ("plain", "game", "game"):
            await rollouts.submit(row(), size=2, environment=name)
        with pytest.raises(InputError, match="one of: plain, game"):
            await rollouts.submit(row())
        await rollouts.advance()
        assert (rollouts.progress.ready, rollouts.progress.running) == (1, 4)
        saving = await rollouts.start_checkpoint(tmp_path / "saved")
        await rollouts.acknowledge(*await rollouts.take())
        await saving.wait()
        with pytest.raises(InvalidStateError, match="already holds"):
            await rollouts.start_checkpoint(tmp_path / "saved")
    async with opened(1, game=TwoMoves) as rollouts:
        await rollouts.restore(tmp_path / "saved")
        await rollouts.pause()
        await rollouts.advance()
        assert (rollouts.progress.running, rollouts.progress.waiting) == (1, 2)
        await rollouts.resume()
        assert [group.environment for group in await rollouts.take(3)] == ["plain", "game", "game"]
        assert (rollouts.progress.new_turns, rollouts.position) == (4, 3)


async def test_plain_code_can_use_it_even_inside_an_event_loop(tmp_path):
    with Rollouts(bundled("guess_number")[0], ScriptedEngine(), journal=tmp_path / "j") as rollouts:
        group_id = rollouts.submit(row(), size=2)
        [group] = rollouts.take()
        assert rollouts.start_checkpoint(tmp_path / "saved", checkpoint_id="a").wait().checkpoint_id == "a"
        assert (group.id, len(rollouts.outcomes()), rollouts.submitted()) == (group_id, 2, {group_id: 2})
        with pytest.raises(InputError, match="size"):
            rollouts.submit(row(), size=0)
        rollouts.pause()
        rollouts.submit(row())
        with pytest.raises(InputError, match="never end"):
            rollouts.wait_until_idle()
    with pytest.raises(GymError, match="closed"):
        rollouts.take()


async def test_a_straggler_in_a_round_costs_the_others_nothing(clock):
    is_seeded = anyio.Event()

    class Quick(Plain):
        async def seed(self):
            is_seeded.set()

    class Hanging(Plain):
        async def seed(self):
            await is_seeded.wait()
            await anyio.wait_all_tasks_blocked()
            await clock.hang()

    async with Rollouts({"a": Quick, "b": Hanging}, ToyEngine("1"), journal=None, step_timeout=LIMIT) as rollouts:
        await rollouts.pause()
        for name in "ab":
            await rollouts.submit(row(), environment=name)
        await rollouts.advance()
        assert {group.environment: group.outcomes[0].reward for group in await rollouts.take(2)} == {"a": 1, "b": None}


async def test_a_deadline_leaves_a_result_whose_session_is_still_closing(clock):
    overdue = anyio.Event()

    class SlowToClose(Plain):
        async def close(self):
            clock.skip()
            await overdue.wait()

    async def script(request):
        return "x" if request.rollout_id == "0-0" else await anyio.sleep_forever()

    async with Rollouts(
        SlowToClose, ScriptedEngine(script), journal=None, on_outcome=lambda _: overdue.set()
    ) as rollouts:
        await rollouts.submit(row(), size=2, timeout=LIMIT)
        [group] = await rollouts.take()
    assert [each.reward for each in group.outcomes] == [1, None]


async def test_restarts_do_not_put_off_a_deadline(clock):
    engine = Stalling("12", at=1)
    async with Rollouts(Plain, engine, journal=None, version=0, max_staleness=0, on_stale="restart") as rollouts:
        await rollouts.submit(row(), timeout=LIMIT)
        for version in (1, 2):
            await engine.stalled.wait()
            clock.skip(LIMIT * 0.4)
            await update(rollouts, engine, version, stall_at=1)
        clock.skip(LIMIT * 0.4)
        with anyio.fail_after(LIMIT / 2):
            [group] = await rollouts.take()
    assert group.outcomes[0].failure.kind == "group_timeout" and rollouts.progress.stale_restarts == 2


async def test_a_cancelled_round_or_update_leaves_a_clean_pause():
    engine = Stalling("1234", at=2)
    async with Rollouts(Plain, engine, journal=None, version=0, max_staleness=1, on_stale="restart") as rollouts:
        await rollouts.pause()
        await rollouts.submit(row())
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(rollouts.advance)
            await engine.stalled.wait()
            tasks.cancel_scope.cancel()
        engine.at = None
        with anyio.move_on_after(0):
            await rollouts.set_version(5)
        await rollouts.set_version(1)
        await rollouts.resume()
        [group] = await rollouts.take()
    assert [span.version for span in group.training_rows()[0].weight_version_spans] == [0, 1]


async def test_an_old_group_cannot_acknowledge_rollouts_that_it_does_not_hold():
    async with Rollouts(Plain, ToyEngine("1"), journal=None) as rollouts:
        await rollouts.submit(row(), group_id="a")
        [old] = await rollouts.take()
        await rollouts.submit(row(), group_id="a", size=2)
        await rollouts.wait_until_idle()
        with pytest.raises(InputError, match="has grown"):
            await rollouts.acknowledge(old)
        await rollouts.cancel("a")
        await rollouts.submit(row("another"), group_id="a")
        await rollouts.wait_until_idle()
        await rollouts.acknowledge(old)
        assert len(await rollouts.take()) == 1


def test_no_score_is_saved_after_a_ctrl_c_that_the_main_thread_has_not_acted_on(tmp_path):
    closed = threading.Event()

    class Struck(Resources):
        def verify(self, response):
            signal.raise_signal(signal.SIGINT)
            return 0

        def close(self):
            closed.set()

    earlier = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        with Rollouts(Struck, ToyEngine("1"), journal=tmp_path / "j") as rollouts:
            rollouts.submit(row())
            assert closed.wait(30)
    finally:
        signal.signal(signal.SIGINT, earlier)
    with Rollouts(Struck, ToyEngine("1"), journal=tmp_path / "j") as rollouts:
        assert rollouts.outcomes() == []


async def test_an_engine_that_ignores_the_cut_and_finishes_gives_one_whole_call():
    async def finish_anyway(position):
        if position == 2:
            stalled.set()
            with suppress(anyio.get_cancelled_exc_class()):
                await anyio.sleep_forever()

    engine, stalled = ToyEngine("123456"), anyio.Event()
    engine.before_token = finish_anyway
    async with Rollouts(Plain, engine, journal=None) as rollouts:
        await rollouts.submit(row())
        await stalled.wait()
        await rollouts.pause()
        await rollouts.resume()
        [group] = await rollouts.take()
    [tokens] = group.training_rows()
    assert (len(engine.samplings), len(tokens.calls), tokens.token_ids[tokens.prompt_len :]) == (
        1,
        1,
        [*b"123456", 256],
    )
    assert group.outcomes[0].response.truncated is None


async def test_a_running_generation_reaches_the_disk_unasked(tmp_path):
    async def position_after_a_kill():
        copy = Path(tempfile.mkdtemp(dir=tmp_path))
        for name in ("j", "j-wal"):  # By another process, since closing a file here would drop the journal's lock.
            await anyio.run_process(["cp", tmp_path / name, copy])
        async with Rollouts(Plain, again := ToyEngine("123456"), journal=copy / "j") as rollouts:
            await rollouts.take()
        return again.samplings[0].position

    async with Rollouts(Plain, engine := Stalling("123456", at=4), journal=tmp_path / "j") as rollouts:
        await rollouts.submit(row())
        await engine.stalled.wait()
        with anyio.fail_after(60):
            while await position_after_a_kill() != 4:
                await anyio.sleep(0.05)


async def test_an_ended_rollout_is_freed_without_the_garbage_collector():
    alive = weakref.WeakSet()

    class Watched(Plain):
        async def seed(self):
            alive.add(self)
            assert self in alive

    gc.disable()
    try:
        async with Rollouts(Watched, ScriptedEngine(lambda request: "Done."), journal=None) as rollouts:
            await rollouts.submit(row(), size=8)
            [group] = await rollouts.take()
            assert [each.reward for each in group.outcomes] == [5] * 8 and not alive
    finally:
        gc.enable()


async def cancel_own_task(self, *args):
    asyncio.current_task().cancel()
    await anyio.sleep_forever()


async def test_a_step_s_cancel_of_its_session_s_task_fails_that_rollout_alone():
    class Late(Plain):
        async def seed(self):
            self.seeding = asyncio.current_task()

        async def verify(self, response):
            self.seeding.cancel()
            await anyio.lowlevel.checkpoint()
            return 1

    async def outcome_of(environment):
        async with Rollouts(environment, ScriptedEngine(), journal=None) as rollouts:
            await rollouts.submit(row())
            return (await rollouts.take())[0].outcomes[0]

    seeds, verifies = (
        type("Seeds", (Plain,), {"seed": cancel_own_task}),
        type("Ends", (Plain,), {"verify": cancel_own_task}),
    )
    assert [(await outcome_of(each)).failure.kind for each in (Late, seeds, verifies)] == ["environment_error"] * 3


async def test_a_method_that_outlives_its_timeout_keeps_its_idempotency_key(clock):
    is_over, keys = threading.Event(), []

    class Slow(Plain):
        def seed(self):
            clock.skip()
            is_over.wait()
            keys.append(self.idempotency_key)

    async with Rollouts(Slow, ScriptedEngine(), journal=None, step_timeout=LIMIT, max_attempts=1) as rollouts:
        await rollouts.submit(row())
        await rollouts.take()
    is_over.set()
    assert wait_for(lambda: keys)


async def test_a_model_call_that_waits_for_its_commit_counts_as_one_in_the_status(tmp_path, monkeypatch):
    may_commit, commit = threading.Event(), Database.commit

    def slow_commit(self, batch):
        if any(slot.startswith("step/model") for _, slot, _ in batch.puts):
            may_commit.wait()
        commit(self, batch)

    monkeypatch.setattr(Database, "commit", slow_commit)
    async with Rollouts(Plain, ScriptedEngine(), journal=tmp_path / "j") as rollouts:
        await rollouts.submit(row())
        status = await anyio.to_thread.run_sync(
            wait_for,
            lambda: (
                (found := json.loads((tmp_path / "j.status").read_text())).get("oldest_steps")
                and found["oldest_steps"][0]["step"] == "The model call"
                and found
            ),
        )
        may_commit.set()
    assert (status["kill_would_repeat"]["generations"], status["kill_would_repeat"]["other_steps"]) == (1, 0)
