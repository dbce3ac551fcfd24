"""Workers that are stopped, busy or killed as they start. `step_timeout` outlasts every test here."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gym_adapters import Rollouts
from gym_core import SetupError
from support.command import has_ended, read_jsonl, wait_for
from support.harness import row
from support.tokens import assert_true_to_the_engine, trained_text
from support.workers import REPLIES, Game, Speaker, Unlucky

COUNT = 4
TOKENS = sum(len(reply) + 1 for reply in REPLIES)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVENTS", "events.log")
    monkeypatch.setattr("gym_adapters.scheduling.worker.CHECK_IN_SECONDS", 0.1)
    monkeypatch.setattr("gym_adapters.workers.pool.LOOK_SECONDS", 0.1)
    Path("block-once").touch()


def logged(kind):
    return [event[-1] for event in read_jsonl("events.log") if event[0] == kind]


def opened(engine=None, **options):
    usual = {"journal": None, "capture_tokens": True, "workers": 2, "max_attempts": 1, "stop_timeout": 1}
    return Rollouts(Game, engine or Speaker(), **usual | options)


def generating(rollouts, **options):
    """Returns a worker whose replies have got two tokens far."""
    Path("hold-token").touch()
    for index in range(COUNT):
        rollouts.submit(row(f"task-{index}"), group_id=str(index), **options)
    wait_for(lambda: len(logged("held")) == COUNT)
    return logged("held")[0]


def blocked(rollouts, where="respond", **options):
    """Returns the worker whose event loop a rollout holds."""
    rollouts.submit(row(blocks_in=where), group_id="blocking", **options)
    return wait_for(lambda: logged("blocked"))[0]


def blocked_while_generating(rollouts):
    Path("hold-move-0").touch()
    rollouts.submit(row(blocks_in="respond"), group_id="blocking")
    wait_for(lambda: logged("move"))
    generating(rollouts)
    Path("hold-move-0").unlink()
    return wait_for(lambda: logged("blocked"))[0]


def outcomes(rollouts):
    return [outcome for group in rollouts.take(100) for outcome in group.outcomes]


def versions_of(outcome):
    [only] = outcome.training_rows()
    assert_true_to_the_engine(only)
    assert trained_text(only) == "one¶two¶three¶"
    return [version for start, end, version in only.weight_version_spans for _ in range(start, end)]


def update(rollouts):
    rollouts.pause()
    rollouts.set_version(1)
    Path("hold-token").unlink(missing_ok=True)
    rollouts.resume()


def test_a_stopped_worker_does_not_hold_up_a_pause_and_no_token_is_mislabelled():
    with opened(version=0, stop_timeout=600) as rollouts:
        os.kill(stopped := generating(rollouts), signal.SIGSTOP)
        update(rollouts)
        found = [versions_of(each) for each in outcomes(rollouts)]
        assert has_ended(stopped)
    # What the stopped worker had not yet saved is sampled again.
    allowed = [[0] * saved + [1] * (TOKENS - saved) for saved in range(3)]
    assert len(found) == COUNT and all(each in allowed for each in found)


def test_a_stopped_worker_is_replaced_though_nothing_waits_for_it(caplog):
    with opened() as rollouts:
        os.kill(stopped := generating(rollouts), signal.SIGSTOP)
        Path("hold-token").unlink()
        assert [each.failure for each in outcomes(rollouts)] == [None] * COUNT
        assert has_ended(stopped) and "has been stopped" in caplog.text


def test_a_silent_worker_with_calls_at_the_engine_is_given_up_for_a_pause(caplog):
    with opened(version=0, workers=1) as rollouts:
        silent = blocked_while_generating(rollouts)
        rollouts.pause()
        assert "held up a pause" in caplog.text
        wait_for(lambda: has_ended(silent))
        update(rollouts)
        found = sorted(versions_of(each).count(0) for each in outcomes(rollouts))
    assert len(found) == COUNT + 1 and found[-1] == 4 and found[-2] <= 2


def test_a_pause_waits_for_a_busy_worker_with_calls_at_the_engine():
    with ThreadPoolExecutor() as threads, opened(version=0, workers=1, stop_timeout=600) as rollouts:
        busy = blocked_while_generating(rollouts)
        pausing = threads.submit(rollouts.pause)
        stragglers, has_paused = rollouts.checkpoint("saved", timeout=3).stragglers, pausing.done()
        Path("hold-loop").unlink()
        pausing.result()
        assert stragglers and not has_paused
        update(rollouts)
        found = sorted(versions_of(each).count(0) for each in outcomes(rollouts))
    assert (found, set(logged("move"))) == ([2] * COUNT + [4], {busy})


def test_a_busy_worker_with_no_call_at_the_engine_is_kept_through_a_pause():
    with opened(version=0) as rollouts:
        busy = blocked(rollouts)
        update(rollouts)
        Path("hold-loop").unlink()
        [outcome] = outcomes(rollouts)
        assert versions_of(outcome) == [0] * 4 + [1] * (TOKENS - 4)
        assert logged("move") == [busy] * 3


@pytest.mark.parametrize("ending", ["deadline", "cancel"])
def test_a_busy_worker_holds_up_no_deadline_or_cancel_and_is_kept(ending):
    with opened(concurrency=1) as rollouts:
        busy = blocked(rollouts, timeout=2 if ending == "deadline" else None)
        if ending == "cancel":
            rollouts.cancel("blocking")
        else:
            assert [each.failure.kind for each in outcomes(rollouts)] == ["group_timeout"]
        assert rollouts.run(row(), size=2).outcomes[1].result  # Its room is free, and the other worker is chosen.
        assert logged("move").count(busy) == 1
        Path("hold-loop").unlink()
    assert busy in logged("engine closed")


def test_a_saved_result_does_not_wait_for_a_silent_worker():
    with opened() as rollouts:
        busy = blocked(rollouts, "close")
        assert [each.failure for each in outcomes(rollouts)] == [None]
        assert not has_ended(busy)


def test_a_checkpoint_and_closing_do_not_wait_for_a_silent_worker():
    with opened() as rollouts:
        busy = blocked(rollouts)
        assert len(rollouts.checkpoint("saved", timeout=1).stragglers) == 1
        assert not has_ended(busy)
    assert has_ended(busy)
    with opened(workers=None) as rollouts:
        rollouts.restore("saved")
        assert [each.failure for each in outcomes(rollouts)] == [None]


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_a_worker_that_is_lost_as_it_starts_is_replaced(fate):
    Path("fate-0").write_text(fate)
    with opened(Unlucky(), workers=1) as rollouts:
        assert rollouts.run(row()).outcomes[0].result and not Path("fate-0").exists()


@pytest.mark.parametrize(
    ("fate", "said"), [("SIGKILL", "killed by SIGKILL.*memory"), ("7", "status 7.*without workers")]
)
def test_workers_that_keep_dying_as_they_start_are_explained(fate, said):
    for number in range(3):
        Path(f"fate-{number}").write_text(fate)
    with pytest.raises(SetupError, match=f"while it started.*{said}"), opened(Unlucky(), workers=1):
        pass


def test_a_busy_worker_is_kept_through_a_pause_after_a_rollout_was_stopped_in_a_tool(caplog):
    with opened(version=0, concurrency=1) as rollouts:
        busy = blocked(rollouts)
        rollouts.cancel("blocking")
        assert rollouts.run(row()).outcomes[0].result  # It starts only once the silent worker is passed by.
        update(rollouts)
        assert "held up a pause" not in caplog.text and not has_ended(busy)


def test_a_pause_does_not_pass_by_the_calls_of_rollouts_that_were_stopped(caplog):
    with opened(version=0, workers=1) as rollouts:
        blocked_while_generating(rollouts)
        rollouts.cancel(*rollouts.submitted())
        rollouts.pause()
        assert "held up a pause" in caplog.text


def test_a_round_is_not_ended_by_a_cancelled_rollout_that_a_silent_worker_had_parked():
    Path("hold-block").touch()
    with ThreadPoolExecutor() as threads, opened(version=0, workers=1) as rollouts:
        rollouts.pause()
        rollouts.submit(row(), group_id="parked")
        rollouts.submit(row(blocks_in="respond"), group_id="blocking")
        advancing = threads.submit(rollouts.advance)
        wait_for(lambda: len(logged("move")) == 2)
        assert len(rollouts.checkpoint("before", timeout=1).stragglers) == 1
        Path("hold-block").unlink()
        wait_for(lambda: logged("blocked"))
        rollouts.cancel("parked")
        stragglers, has_advanced = rollouts.checkpoint("after", timeout=2).stragglers, advancing.done()
        Path("hold-loop").unlink()
        advancing.result()
    assert stragglers and not has_advanced


def test_a_worker_that_outlasts_its_kill_does_not_hold_up_the_run(monkeypatch):
    """As one does that waits for a dead file server."""
    kill = subprocess.Popen.kill
    with opened() as rollouts:
        stuck = generating(rollouts)
        monkeypatch.setattr(subprocess.Popen, "kill", lambda process: process.pid == stuck or kill(process))
        os.kill(stuck, signal.SIGSTOP)
        Path("hold-token").unlink()
        try:
            wait_for(lambda: logged("move").count(stuck) == 0 and len(logged("move")) == COUNT * len(REPLIES))
        finally:
            os.kill(stuck, signal.SIGKILL)
        assert [each.failure for each in outcomes(rollouts)] == [None] * COUNT


OWNER = """
from gym_adapters import Rollouts
from support.harness import row
from support.workers import Game, Speaker

with Rollouts(Game, Speaker(), journal=None, workers=1) as rollouts:
    rollouts.run(row(blocks_in="respond"))
"""


def test_a_worker_whose_loop_is_held_ends_with_its_killed_owner():
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    with subprocess.Popen([sys.executable, "-c", OWNER], env=env) as owner:
        try:
            [worker] = wait_for(lambda: logged("blocked"))
            owner.kill()
            wait_for(lambda: has_ended(worker))
        finally:
            owner.kill()
            Path("hold-loop").unlink(missing_ok=True)
