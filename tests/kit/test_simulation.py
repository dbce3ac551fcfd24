"""The simulator finds nothing in the real code, and finds each fault that is planted in it."""

import os
import random
import re
import subprocess
import sys
import time
import uuid
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from itertools import count, islice, product
from typing import NamedTuple

import anyio
import pytest

from gym_adapters.engines.outages import Outages
from gym_adapters.runtime.runner import Runner
from gym_adapters.serving.rollouts import ServedRollouts
from gym_adapters.simulation.plan import SERVERS, Plan
from gym_adapters.simulation.schedules import Schedule, at_every_await
from gym_adapters.storage import files
from gym_adapters.storage.store import PendingWrite, Store
from gym_core import StorageError, wire_ids
from gym_core.capture.draft import Draft
from gym_core.checkpoint import controller
from gym_core.checkpoint.gate import Gate
from gym_core.checkpoint.participant import Participant
from gym_core.rollout.harness import HarnessRollout
from gym_core.rollout.journal import Head, Journal
from gym_core.testing import explore, simulate
from support.cases import thorough, thorough_except

MOST_TRIES = 1000


def report_of(plan, seed):
    try:
        Schedule(plan, seed).run("It")
    except AssertionError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("seeds", [range(200), thorough(range(200, 2000))], ids=str)
def test_schedules(seeds):
    for seed in seeds:
        report = report_of(Plan.of(seed), seed)
        assert not report, f"Seed {seed}: {report}"


def test_a_result_that_its_killed_trainer_never_got_comes_with_its_tokens_later(monkeypatch):
    async def held_back(real, *args):
        outcome = await real(*args)
        await anyio.sleep(0.05)  # As by an open checkpoint.
        return outcome

    def trace_of_a_kill_at(turn):
        return "".join(Schedule(Plan(setup="typed", max_attempts=1, troubles=((turn, "kill"),)), 0).run("It"))

    def has_ended_by(turn):
        return "/close_session" in trace_of_a_kill_at(turn).partition("FAULT: kill")[0]

    monkeypatch.setattr(*changed(ServedRollouts, "play", held_back))
    trace = trace_of_a_kill_at(bisect_left(range(2000), True, key=has_ended_by))
    assert "499 /run" in trace and "takes x-0: 1.0" in trace


def test_a_seed_repeats_its_schedule():
    assert simulate(7) == simulate(7) != simulate(8)


@pytest.mark.parametrize("how_many", [2, thorough(20)])
def test_a_seed_repeats_in_another_process_and_in_another_order(how_many):
    seeds = [seed for setup in SERVERS for seed in islice(filter(drawn(setups=[setup]), count()), how_many)]
    code = f"from gym_core.testing import simulate; print([*map(simulate, {seeds[::-1]})][::-1])"
    variables = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, check=True)
    assert printed.stdout == f"{list(map(simulate, seeds))}\n"


def test_what_was_replaced_is_put_back():
    before = time.time, time.monotonic, uuid.uuid4, os.fsync
    simulate(0)
    assert before == (time.time, time.monotonic, uuid.uuid4, os.fsync)


def test_the_kit_does_not_import_the_adapters_until_a_simulation_runs():
    subprocess.run(
        [sys.executable, "-c", "import sys, gym_core.testing; assert 'gym_adapters' not in sys.modules"], check=True
    )


@pytest.mark.parametrize(
    ("setup", "trouble"),
    [
        ("in process", "cancel the block"),
        *(thorough("in process", trouble) for trouble in ("cancel the call", "cancel a group", "kill", "outage")),
        *(thorough("served", trouble) for trouble in ("cancel the block", "kill", "kill a server")),
    ],
)
def test_a_trouble_at_every_await(setup, trouble):
    assert at_every_await(Plan(setup=setup), trouble) > 50


@pytest.mark.thorough
def test_a_checkpoint_and_a_crash_at_many_points():
    assert explore() > 200


def changed(owner, name, change):
    """`change` gets the real method, and then its arguments."""
    real = getattr(owner, name)
    return owner, name, lambda *args, **options: change(real, *args, **options)


def nothing(*args, **options):
    yield from ()


async def at_once(*args):
    return False


def unsynced(real, store, changes):
    commit = real(store, changes := list(changes))
    if changes:
        commit = PendingWrite()
        commit.end()
    return commit


def marks_only(gate, caller):
    if caller.episode:
        gate.marks.check(caller.episode)


def unwritten(real, *args, **options):
    real(*args, **options)
    return []


def without_state(real, journal, attempt, step, reply, state=None, *rest):
    return real(journal, attempt, step, reply, None, *rest)


def with_other_logprobs(real, draft, ids, logprobs, *args, **more):
    return real(draft, ids, [0.0] * len(logprobs), *args, **more)


def with_the_first_version(real, draft, *args, **more):
    draft.version = 0
    return real(draft, *args, **more)


def spoilt_if_continued(real, draft, *args):
    if draft.inherited:
        draft.mark_untrainable("its cut is lost")
    return real(draft, *args)


def with_a_new_head(real, journal, failure):
    journal.head = Head()
    return real(journal, failure)


async def copying_what_was_left(store, path, on_fixed):
    """A cancelled copy leaves its snapshot, and the next one writes that."""
    store.left = getattr(store, "left", None) or await store._ask(store._database.freeze)
    await store.read("")
    return vars(store).pop("left").write_to(path)


async def closing_unless_cancelled(real, store):
    """It trusts a shield, which asyncio's own cancellation passes. The writer then never ends."""
    with anyio.CancelScope(shield=True), suppress(StorageError):
        await store.write(()).wait()
    await real(store)


def drawn(*faults, setups=SERVERS, where=lambda plan: True):
    """The schedules of `simulate` and `make soak` that have these troubles and hazards."""

    def plan_of(seed):
        plan = Plan.of(seed)
        present = {trouble for _, trouble in plan.troubles} | set(plan.hazards)
        return plan if plan.setup in setups and present >= set(faults) and where(plan) else None

    return plan_of


def aimed(*troubles, **options):
    """For a fault that few of those show. Each trouble comes with the least and the most turns before it."""

    def plan_of(seed):
        rng = random.Random(seed)
        return Plan(troubles=tuple((rng.randint(least, most), trouble) for least, most, trouble in troubles), **options)

    return plan_of


class Planted(NamedTuple):
    promises: str
    """One of these must be reported as broken."""
    patch: tuple
    plan_of: Callable[[int], Plan | None]
    """The plan to try with each seed, if any."""


FOUR, SERVED = ("legacy", "typed"), ("served", "legacy", "typed")
REPLACE = "replace the trainer"

# Each patches gym_core, storage or an engine. The first ones stand for faults that the product once had.
MENDED = {
    "a group's deadline wipes the head": Planted(
        "6", changed(Journal, "give_up", with_a_new_head), drawn(where=lambda plan: plan.group_timeout)
    ),
    "an outage spends attempts": Planted("5", (Outages, "call", lambda self, ask, **options: ask()), drawn("outage")),
    "a hanging engine spends attempts": Planted("5", (Outages, "explains_timeout", at_once), drawn("outage")),
    "a cancelled checkpoint damages the next": Planted(
        "12",
        (Store, "copy_to", copying_what_was_left),
        aimed((50, 60, "checkpoint"), (40, 70, "cancel the call"), (30, 60, "crash"), tool_calls=2),
    ),
    "a journal that is cancelled as it closes hangs": Planted(
        "1", changed(Store, "_close", closing_unless_cancelled), aimed((120, 150, "cancel the block"))
    ),
    "two runs share their keys": Planted(
        "45",
        (wire_ids, "key_of", lambda rollout_id, *args: rollout_id),
        drawn(setups=FOUR, where=lambda plan: plan.runs == 2),
    ),
}
FAULTS = MENDED | {
    "a skipped sync of the journal": Planted("12", changed(Store, "write", unsynced), drawn("kill")),
    "a skipped sync of a checkpoint": Planted(
        "1", (files.replacing.__wrapped__, "__kwdefaults__", {"sync": False}), drawn("crash")
    ),
    "a reply with no write": Planted("2", changed(Journal, "record", unwritten), drawn("kill")),
    "a session's state is never saved": Planted("2", changed(Journal, "record", without_state), drawn("kill")),
    "a prefix is never saved": Planted(
        "2", (Journal, "save_cut", lambda *args: []), aimed((70, 110, "kill"), hazards=("slow model",))
    ),
    "logprobs of other tokens": Planted("4", changed(Draft, "extend", with_other_logprobs), drawn()),
    "versions of other weights": Planted("4", changed(Draft, "extend", with_the_first_version), drawn("update")),
    "a continued cut is untrainable": Planted("4", changed(Draft, "seal", spoilt_if_continued), drawn("update")),
    "a used call is not trained on": Planted(
        "4",
        changed(HarnessRollout, "settle", lambda real, rollout, loop, used: real(rollout, loop, used[1:])),
        drawn(setups=FOUR),
    ),
    "a restore drops the ledger": Planted(
        "24", (HarnessRollout, "carried_over", lambda *args: {}), aimed((300, 550, "crash"), setup="typed")
    ),
    "stragglers are waited for": Planted(
        "3",
        (Gate, "_fall_back", lambda *args: None),
        aimed((70, 100, "checkpoint"), (500, 500, "update"), hazards=("slow tool",), group_size=4),
    ),
    "a swapped stage order": Planted(
        "235",
        (controller, "_PREPARE_STAGES", controller._PREPARE_STAGES[::-1]),
        aimed((300, 550, "crash"), setup="typed"),
    ),
    "loops do not park": Planted(
        "235",
        changed(Gate, "may_go_on", lambda real, *args: real(*args) or True),
        aimed((110, 200, "crash"), setup="served", group_size=2, hazards=("slow disk",)),
    ),
    "marks are not stored": Planted("6", (Participant, "_remember", nothing), drawn("kill a server", setups=SERVED)),
    "no check of a caller's epoch": Planted(
        "6",
        (Gate, "check", marks_only),
        aimed((110, 140, "checkpoint"), (80, 160, REPLACE), setup="served", tool_calls=2),
    ),
    "no check of a controller's epoch": Planted(
        "6", (Participant, "_check_epoch", lambda *args: None), drawn(REPLACE, setups=SERVED)
    ),
}
RARELY_SHOWN = {"stragglers are waited for", "loops do not park", "a swapped stage order", "marks are not stored"}


@pytest.mark.parametrize("name", thorough_except(FAULTS.keys() - RARELY_SHOWN, FAULTS))
def test_a_planted_fault_is_found(name):
    fault = FAULTS[name]
    for seed in islice(filter(fault.plan_of, count()), MOST_TRIES):
        with pytest.MonkeyPatch.context() as planting:
            planting.setattr(*fault.patch)
            is_found = re.search(f"Promise [{fault.promises}] is broken", report_of(fault.plan_of(seed), seed))
        if is_found and not report_of(fault.plan_of(seed), seed):
            return
    pytest.fail(f"{MOST_TRIES} schedules did not find it.")


# Faults that random seeds seldom reach, with the plans that aim at them.
RARE_FAULTS = {
    "a stale restart forgets the attempts of a rollout that has just begun": (
        aimed((55, 70, "update"), (5, 15, "update"), on_stale="restart")
    ),
    "a stale restart is refused by the server that still holds its old session": (
        aimed(
            (140, 190, "update"),
            (500, 500, "kill"),
            setup="served",
            on_stale="restart",
            max_attempts=1,
            hazards=("slow tool",),
        )
    ),
    "a judge that hangs behind a resources server costs the task": (
        aimed((120, 150, "outage"), setup="served", has_judge=True)
    ),
    "a rollout that runs again after a restore trains on the calls of its earlier loop too": (
        aimed((500, 560, "cancel the block"), (130, 260, "crash"), setup="typed")
    ),
    "a checkpoint just after a reopening leaves out the turns that servers hold": (
        aimed((420, 460, "cancel the block"), (5, 80, "crash"), setup="typed")
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", RARE_FAULTS)
def test_a_rare_fault_stays_mended(name):
    for seed in range(200):
        assert not report_of(RARE_FAULTS[name](seed), seed)


def test_a_rollout_that_no_server_runs_at_a_checkpoint_is_named_as_a_restart():
    traces = []
    for seed, turn in product(range(6), (400, 430)):
        plan = Plan(setup="legacy", troubles=((turn, "kill a server"), (1, "crash")))
        traces.append("".join(Schedule(plan, seed).run("It")))
    assert any("with 1 restarts" in trace for trace in traces)


def test_a_granted_session_outlasts_a_model_that_hangs():
    for turn in range(460, 700, 15):  # Until the hang begins between the two tool calls and the last reply.
        plan = Plan(setup="typed", tool_calls=2, troubles=((turn, "hang"),))
        assert not report_of(plan, 0)
        with pytest.MonkeyPatch.context() as planting:
            planting.setattr(Runner, "_keep_granted_session", lambda *args: anyio.sleep(0))
            if "makes a finished tool call again" in report_of(plan, 0):
                return
    pytest.fail("No schedule had the model hang after a tool call.")
