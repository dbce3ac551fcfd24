"""The simulator finds nothing in the real core, and finds each fault that is planted in it."""

import pytest

from gym_core.capture.draft import Draft
from gym_core.checkpoint import controller
from gym_core.checkpoint.gate import Gate
from gym_core.checkpoint.marks import RetiredAttempts
from gym_core.checkpoint.participant import Participant
from gym_core.checkpoint.phases import Phases
from gym_core.rollout.harness import HarnessRollout
from gym_core.rollout.journal import Journal
from gym_core.testing import explore, simulate
from gym_core.testing.simulation.host import Disk

SEEDS, PARTS = 2000, 4


@pytest.mark.parametrize("part", range(PARTS))
def test_schedules(part):
    assert all("faults stop" in "".join(simulate(seed)) for seed in range(part, SEEDS, PARTS))


def test_a_seed_repeats_its_schedule():
    assert simulate(7) == simulate(7) != simulate(8)


def test_every_order_of_a_small_case():
    assert explore() > 100


def changed(owner, name, change):
    """`change` gets the real method, and then its arguments."""
    real = getattr(owner, name)
    return owner, name, lambda *args, **options: change(real, *args, **options)


def nothing(*args, **options):
    yield from ()


def without_restarts(real, *args):
    result = yield from real(*args)
    return controller.RestoreResult(result.continued, [], result.failed)


def as_if_its_state_were_newest(real, journal, **options):
    attempt, changes = real(journal, **options)
    journal._reference = None
    return attempt, changes


FAULTS = {
    "no check of marks": ("6", RetiredAttempts, "check", lambda *args: None),
    "marks are not stored": ("6", Participant, "_remember", nothing),
    "a skipped sync": ("[246]", Disk, "crash", lambda disk, choose: disk.__init__()),
    "no check of a caller's epoch": ("6", Gate, "check", lambda gate, caller: gate.marks.check(caller.episode)),
    "no check of a controller's epoch": ("6", Participant, "_check_epoch", lambda *args: None),
    "a swapped stage order": ("[235]", controller, "_PREPARE_STAGES", controller._PREPARE_STAGES[::-1]),
    "stragglers are waited for": ("3", Gate, "_fall_back", lambda *args: None),
    "loops do not park": (
        "[235]",
        Gate,
        "may_go_on",
        lambda gate, entry: gate.check(controller.Caller(entry.episode, entry.epoch)) or True,
    ),
    "a lease never ends": ("Progress", Phases, "expire", lambda *args: False),
    "a restore drops the restarts": ("1", *changed(controller.Controller, "_restore", without_restarts)),
    "a restore keeps the old ledger key": (
        "4",
        HarnessRollout,
        "carried_over",
        lambda records, episode: {"key_attempt": b"0"},
    ),
    "a session's state is never saved": ("2", Journal, "save_state", lambda *args, **options: []),
    "saved replies are dropped": (
        "2",
        *changed(
            Journal,
            "begin",
            lambda real, journal, **options: (
                real(journal, **options) if journal._state else (journal._forget_steps(), real(journal, **options))[1]
            ),
        ),
    ),
    "a used call is not trained on": (
        "4",
        *changed(HarnessRollout, "settle", lambda real, rollout, loop, used: real(rollout, loop, used[1:])),
    ),
    "a cut is not continued with its logprobs": (
        "4",
        *changed(
            Draft,
            "seal",
            lambda real, draft, *args: (draft.spoil("lost") if draft.inherited else None, real(draft, *args))[1],
        ),
    ),
    "lost state is scored": (
        "5",
        *changed(
            Participant,
            "_install",
            lambda real, gate, entries, records, request: real(
                gate, entries, records[::-1] if gate.kind == "resources" else records, request
            ),
        ),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(monkeypatch, fault):
    promise, *patch = FAULTS[fault]
    monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError, match=rf"simulate\(\d+\): (Promise )?{promise} is broken"):
        for seed in range(600):
            simulate(seed)
