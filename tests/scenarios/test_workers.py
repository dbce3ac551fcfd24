"""Whole rollouts on worker processes."""

import asyncio
import os
import signal
import threading
from pathlib import Path

import pytest

from gym_adapters import EpisodeServer, ProcessExecutor, Resources, Rollouts
from gym_adapters.engines import OpenAIEngine, ScriptedEngine, TransformersEngine
from gym_core import GymError, InputError, SetupError
from support.chat_server import completion
from support.command import WORLD, children_of, has_ended, read_jsonl, wait_for, write_jsonl
from support.harness import row
from support.tokens import assert_true_to_the_engine, trained_text
from support.workers import REPLIES, Fatal, Game, Interrupting, Speaker

COUNT = 6
TOKENS = sum(len(reply) + 1 for reply in REPLIES)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVENTS", "events.log")


def logged(kind):
    return [event[1:] for event in read_jsonl("events.log") if event[0] == kind]


def pids_at(move):
    return [pid for at, pid in logged("move") if at == move]


def opened(**options):
    return Rollouts(Game, Speaker(), **{"journal": None, "capture_tokens": True} | options)


def submit(rollouts):
    for index in range(COUNT // 2):
        rollouts.submit(row(f"task-{index}"), size=2)


def results(rollouts):
    outcomes = [outcome for group in rollouts.take(100) for outcome in group.outcomes]
    return {each.rollout_id: (each.failure, each.result, each.training_rows()) for each in outcomes}


@pytest.fixture
def unbroken():
    with opened() as rollouts:
        submit(rollouts)
        found = results(rollouts)
    assert len(found) == COUNT and not any(failure for failure, *_ in found.values())
    Path("events.log").unlink()
    return found


@pytest.mark.parametrize("options", [{"workers": 1}, {"workers": 3}, {"workers": 2, "executor": ProcessExecutor()}])
def test_results_do_not_depend_on_the_workers(unbroken, options):
    with opened(**options) as rollouts:
        submit(rollouts)
        assert results(rollouts) == unbroken
        assert (rollouts.progress.new_turns, rollouts.progress.new_tokens) == (3 * COUNT, TOKENS * COUNT)
    assert len(set(pids_at(0)) - {os.getpid()}) == (COUNT if "executor" in options else options["workers"])
    closed = [pid for [pid] in logged("engine closed") if pid != os.getpid()]
    assert len(closed) == options["workers"] and all(map(has_ended, closed))


def test_what_a_script_has_set_and_cannot_be_copied_is_refused(monkeypatch):
    monkeypatch.setattr(Game, "bonus", threading.Lock())
    with pytest.raises(SetupError, match=r"Game\.bonus was set"), opened(workers=1):
        pass


def test_what_a_script_has_set_on_an_imported_class_reaches_the_workers(unbroken, monkeypatch):
    monkeypatch.setattr(Game, "bonus", property(lambda self: 1000))
    with opened(workers=1) as rollouts:
        submit(rollouts)
        gains = [result["reward"] - unbroken[name][1]["reward"] for name, (_, result, _) in results(rollouts).items()]
    assert gains == [1000] * COUNT


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_dead_worker_s_rollouts_go_on_from_their_last_step(unbroken, number):
    Path("hold-move-1").touch()
    with opened(workers=2, max_attempts=1) as rollouts:
        submit(rollouts)
        wait_for(lambda: len(pids_at(1)) == COUNT)
        lost = pids_at(1).count(victim := pids_at(1)[0])
        os.kill(victim, number)
        wait_for(lambda: len(pids_at(1)) == COUNT + lost)
        Path("hold-move-1").unlink()
        assert results(rollouts) == unbroken
    assert (len(pids_at(0)), len(pids_at(2)), len(logged("token"))) == (COUNT, COUNT, TOKENS * COUNT)


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"executor": ProcessExecutor()}])
def test_a_step_s_forked_child_can_catch_sigint_wherever_it_runs(options):
    with Rollouts(Interrupting, Speaker(), journal=None, **options) as rollouts:
        assert rollouts.run(row()).outcomes[0].reward == 7


@pytest.mark.slow
def test_a_frozen_worker_is_replaced(unbroken):
    Path("hold-move-1").touch()
    with opened(workers=1, step_timeout=10, max_attempts=1) as rollouts:
        submit(rollouts)
        wait_for(lambda: len(pids_at(1)) == COUNT)
        os.kill(frozen := pids_at(1)[0], signal.SIGSTOP)
        Path("hold-move-1").unlink()
        assert results(rollouts) == unbroken
        assert has_ended(frozen)


@pytest.mark.slow
@pytest.mark.parametrize(("place", "kind"), [("respond", "environment_error"), ("agent", "session_lost")])
def test_a_rollout_that_keeps_killing_workers_fails_alone(unbroken, place, kind):
    with opened(workers=2, agent=Fatal, max_attempts=1) as rollouts:
        submit(rollouts)
        rollouts.submit(row(kills_in=place), group_id="killer")
        found = results(rollouts)
    failure = found.pop("killer-0")[0]
    assert (failure.kind, failure.terminal, "taken for the cause" in failure.message) == (kind, True, True)
    assert found == unbroken


@pytest.mark.slow
def test_a_long_step_is_not_blamed_for_a_neighbour_s_agent():
    Path("hold-move-0").touch()
    with opened(workers=1, agent=Fatal, max_attempts=1) as rollouts:
        rollouts.submit(row(), group_id="innocent")
        rollouts.submit(row(kills_in="agent, during a neighbour's move"), group_id="killer")
        wait_for(lambda: len(pids_at(0)) >= 6 or rollouts.progress.failed, 200)  # More than would convict a step.
        Path("hold-move-0").unlink()
        found = results(rollouts)
    assert (found["innocent-0"][0], found["killer-0"][0].kind) == (None, "session_lost")


def test_a_tool_s_forked_child_does_not_hide_its_worker_s_death():
    for name in ("hold-move-0", "hold-child"):
        Path(name).touch()
    with opened(workers=1) as rollouts:
        rollouts.submit(row(forks=True))
        [worker] = wait_for(lambda: pids_at(0))
        wait_for(lambda: Path(f"/proc/{worker}/task/{worker}/children").read_text())
        os.kill(worker, signal.SIGKILL)
        wait_for(lambda: len(pids_at(0)) == 2)
        for name in ("hold-move-0", "hold-child"):
            Path(name).unlink()
        assert [failure for failure, *_ in results(rollouts).values()] == [None]


def test_a_stray_cancel_in_a_worker_stops_the_run_and_is_named():
    class Cancelling(Fatal):
        async def run(self, episode):
            asyncio.current_task().cancel()
            await asyncio.sleep(0)

    with opened(workers=1, agent=Cancelling) as rollouts, pytest.raises(GymError, match="cancelled from outside"):
        rollouts.run(row())


def test_a_worker_that_never_gets_ready_is_named(monkeypatch):
    class Stuck(Speaker):
        owner = os.getpid()

        async def open(self):
            while os.getpid() != self.owner:
                await asyncio.sleep(1)
            return {}

    monkeypatch.setattr("gym_adapters.workers.pool.OPEN_SECONDS", 0.1)
    with pytest.raises(SetupError, match="not ready within"), Rollouts(Game, Stuck(), journal=None, workers=1):
        pass


def test_a_result_that_was_saved_stands_when_its_worker_dies():
    seen = []
    with opened(workers=1, on_outcome=seen.append) as rollouts:
        [outcome] = rollouts.run(row(kills_in="close")).outcomes
    assert (outcome.failure, seen, len(logged("move"))) == (None, [outcome], 3)


def test_a_pause_cuts_every_worker_and_its_prefixes_outlive_them(caplog):
    Path("hold-token").touch()
    with opened(workers=2, version=0) as rollouts:
        submit(rollouts)
        wait_for(lambda: len(logged("held")) == COUNT)
        rollouts.pause()
        rollouts.checkpoint("saved")
        Path("hold-token").unlink()
        for pid in {pid for [pid] in logged("held")}:
            os.kill(pid, signal.SIGKILL)  # Those that take their places must know of the pause and the version.
        wait_for(lambda: caplog.text.count("has died") == 2)
        rollouts.set_version(1)
        rollouts.advance()
        assert len(logged("token")) == 4 * COUNT and len(logged("move")) == COUNT
        rollouts.resume()
        found = results(rollouts)
    for _, _, [only] in found.values():
        assert_true_to_the_engine(only)
        versions = [version for start, end, version in only.weight_version_spans for _ in range(start, end)]
        assert (trained_text(only), versions) == ("one¶two¶three¶", [0, 0] + [1] * (TOKENS - 2))

    with opened(workers=3, version=0) as rollouts:
        rollouts.restore("saved")
        rollouts.pause()
        rollouts.set_version(1)
        rollouts.resume()
        assert results(rollouts) == found


def test_a_checkpoint_waits_for_the_tools_on_workers(unbroken):
    Path("hold-move-1").touch()
    with opened(workers=2) as rollouts:
        submit(rollouts)
        wait_for(lambda: len(pids_at(1)) == COUNT)
        assert len(rollouts.checkpoint("hasty", timeout=0.5).stragglers) == COUNT
        Path("hold-move-1").unlink()
        assert not rollouts.checkpoint("patient").stragglers
    for name, repeated in (("hasty", COUNT), ("patient", 0)):
        Path("events.log").unlink()
        with opened() as rollouts:
            rollouts.restore(name)
            assert results(rollouts) == unbroken
        assert (len(pids_at(0)), len(pids_at(1))) == (0, repeated)


def test_a_cancelled_rollout_writes_nothing_more():
    Path("hold-move-0").touch()
    with opened(workers=1) as rollouts:
        rollouts.submit(row("Old."), group_id="g")
        wait_for(lambda: pids_at(0))
        rollouts.cancel("g")
        Path("hold-move-0").unlink()
        [outcome] = rollouts.run(row("New."), group_id="g").outcomes
    assert (outcome.result["responses_create_params"]["input"][0]["content"], len(pids_at(2))) == ("New.", 1)


def test_forks_are_the_same_on_workers():
    def forked(**options):
        with opened(keep_steps=True, **options) as rollouts:
            rollouts.run(row(), group_id="parent")
            rollouts.fork("parent-0", turn=2, size=2, group_id="fork")
            return results(rollouts)

    assert forked(workers=2) == forked() != {}
    assert [len(pids_at(move)) for move in range(3)] == [2, 2, 6]


def test_workers_join_and_leave_without_repeating_a_step(unbroken):
    with opened(workers=1) as rollouts:
        rollouts.set_workers(3)
        wait_for(lambda: len(rollouts.pace.workers_busy) == 3)
        Path("hold-move-1").touch()
        submit(rollouts)
        wait_for(lambda: len(pids_at(1)) == COUNT)
        rollouts.set_workers(1)
        Path("hold-move-1").unlink()
        assert results(rollouts) == unbroken
        wait_for(lambda: sum(map(has_ended, set(pids_at(1)))) == 2)
        assert rollouts.run(row(), size=2).outcomes[0].result
    assert (len(set(pids_at(1))), len(pids_at(1))) == (3, COUNT + 2)


def test_an_outage_that_a_worker_meets_holds_the_whole_run(chat_server):
    chat_server.reply = lambda body: (503, {})
    with Rollouts(Game, OpenAIEngine(chat_server.url), journal=None, workers=2, max_attempts=1) as rollouts:
        rollouts.submit(row())
        wait_for(lambda: "the model" in (rollouts.progress.waiting_for or ""))
        chat_server.reply = lambda body: completion("Go.")
        assert [failure for failure, *_ in results(rollouts).values()] == [None]
        assert rollouts.progress.waiting_for is None


def test_an_engine_s_own_label_reaches_the_workers_at_a_resume_or_stops_the_run():
    class Labelled(Speaker):
        weight_version = "first"

        def sample(self, sampling):
            self.version = self.weight_version
            return super().sample(sampling)

    engine = Labelled()
    with Rollouts(Game, engine, journal=None, workers=1) as rollouts:
        rollouts.pause()
        engine.weight_version = "second"
        rollouts.resume()
        [only] = rollouts.run(row()).training_rows()
        assert {span.version for span in only.weight_version_spans} == {"second"}
        Path("hold-token").touch()
        rollouts.submit(row())
        wait_for(lambda: logged("held"))
        engine.weight_version = "third"
        Path("hold-token").unlink()
        with pytest.raises(SetupError, match="between pause and resume"):
            rollouts.take()


def test_what_cannot_go_to_workers_is_refused_by_name():
    with pytest.raises(InputError, match="Serve it behind a URL"):
        Rollouts(Game, TransformersEngine(), journal=None, workers=2)
    with pytest.raises(InputError, match="Give the workers to that server"):
        Rollouts(EpisodeServer("http://127.0.0.1:1"), journal=None, workers=2)
    for workers in (0, "2", ProcessExecutor()):
        with pytest.raises(InputError, match="whole number"):
            Rollouts(Game, Speaker(), journal=None, workers=workers)
    lock = threading.Lock()
    with pytest.raises(SetupError, match=r"cannot be copied.*lock"):
        Rollouts(Game, ScriptedEngine(lambda request: lock), journal=None, workers=2)
    with opened() as rollouts, pytest.raises(InputError, match="has no workers"):
        rollouts.set_workers(2)


def test_a_worker_with_another_model_is_refused():
    class Fickle(ScriptedEngine):
        async def open(self):
            return {"model": str(os.getpid())}

    plain = type("Plain", (Resources,), {"verify": lambda self, response: 1})
    with pytest.raises(SetupError, match="as its model"), Rollouts(plain, Fickle(), journal=None, workers=1):
        pass


def test_the_command_continues_on_another_number_of_workers_and_leaves_none_behind(gym):
    write_jsonl("rows.jsonl", [row(f"task-{index}", name=f"task-{index}") for index in range(COUNT)])
    command = ["eval", "run", "--environment", f"{WORLD}:Walk", "--input", "rows.jsonl", "--capture-tokens"]
    command += ["--engine", "scripted", "--model", f"{WORLD}:walk_script", "--output"]
    gym(*command, "whole.jsonl")
    gym.events.unlink()
    Path("hold-tool-2").touch()
    run = gym.start(*command, "out.jsonl", "--workers", 2)
    wait_for(lambda: sum(turn == 2 for _, turn in logged("tool")) == COUNT)
    wait_for(lambda: len((gym.json("eval", "status", "out.jsonl")["pace"] or {}).get("workers_busy", ())) == 2)
    shown = gym("eval", "status", "out.jsonl").stdout
    assert "tokens and" in shown and "tools " in shown and "2 workers" in shown
    workers = children_of(run, "gym_adapters.workers.process")
    run.kill()
    wait_for(lambda: len(workers) == 2 and all(map(has_ended, workers)))
    Path("hold-tool-2").unlink()
    assert gym.json(*command, "out.jsonl", "--workers", 3)["recovery"]["turns_saved"] == 3 * COUNT
    assert gym.rows() == gym.rows("whole.jsonl")
    rows = [sorted(Path(f"{name}_training_rows.jsonl").read_text().splitlines()) for name in ("out", "whole")]
    assert rows[0] == rows[1]
