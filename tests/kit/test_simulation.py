"""The simulator finds nothing in the real core, and finds each fault that is planted in it."""

from types import SimpleNamespace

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
from gym_core.testing.simulation.host import Host
from support.cases import thorough_except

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


def unsynced(host, changes):
    host.disk.write(changes)
    yield from ()


def marks_only(gate, caller):
    if caller.episode:
        gate.marks.check(caller.episode)


def never_parking(real, gate, entry):
    return real(gate, entry) or True


def unwritten(real, *args, **options):
    real(*args, **options)
    return []


def starting_afresh(real, gate, key, caller, steps_seen=0):
    """As NeMo Gym 0.7.0 answers an old cookie."""
    if gate.kind == "resources" and key not in gate.entries:
        gate.start(key, caller).value = SimpleNamespace(added=[], last_key="", is_busy=False)
    return real(gate, key, caller)


def less_the_first(real, rollout, loop, used):
    return real(rollout, loop, used[1:])


def with_other_logprobs(real, draft, ids, logprobs, version):
    return real(draft, ids, [0.0], version)


def spoilt_if_continued(real, draft, *args):
    if draft.inherited:
        draft.mark_untrainable("its cut is lost")
    return real(draft, *args)


FAULTS = {
    "no check of marks": ("6", RetiredAttempts, "check", lambda *args: None),
    "marks are not stored": ("6", Participant, "_remember", nothing),
    "a skipped sync": ("[246]", Host, "store", unsynced),
    "a reply with no write": ("[24]", *changed(Journal, "record", unwritten)),
    "no check of a caller's epoch": ("6", Gate, "check", marks_only),
    "no check of a controller's epoch": ("6", Participant, "_check_epoch", lambda *args: None),
    "a swapped stage order": ("[235]", controller, "_PREPARE_STAGES", controller._PREPARE_STAGES[::-1]),
    "stragglers are waited for": ("3", Gate, "_fall_back", lambda *args: None),
    "loops do not park": ("[235]", *changed(Gate, "may_go_on", never_parking)),
    "a lease never ends": ("Progress", Phases, "expire", lambda *args: False),
    "a restore drops the restarts": ("1", *changed(controller.Controller, "_restore", without_restarts)),
    "a restore drops the ledger": ("4", HarnessRollout, "carried_over", lambda *args: {}),
    "a session's state is never saved": ("2", Journal, "save_state", lambda *args, **options: []),
    "a used call is not trained on": ("4", *changed(HarnessRollout, "settle", less_the_first)),
    "logprobs of other tokens": ("4", *changed(Draft, "extend", with_other_logprobs)),
    "a continued cut is untrainable": ("4", *changed(Draft, "seal", spoilt_if_continued)),
    "a lost session starts afresh": ("5", *changed(Gate, "claim", starting_afresh)),
}


RARELY_SHOWN = {"no check of marks", "loops do not park", "a lost session starts afresh"}


@pytest.mark.parametrize("fault", thorough_except(FAULTS.keys() - RARELY_SHOWN, FAULTS))
def test_a_planted_fault_is_found(monkeypatch, fault):
    promise, *patch = FAULTS[fault]
    monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError, match=rf"simulate\(\d+\): (Promise )?{promise} is broken"):
        for seed in range(600):
            simulate(seed)
