"""The recovery rule against a naive model, with no I/O."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_core import Failure, StaleAttemptError
from gym_core.records import Batch, Delete, Put
from gym_core.rollout.journal import Journal
from gym_core.rollout.step import StepKind


def apply(records, changes):
    batch = Batch()
    batch.add(changes)
    for owner in batch.cleared:
        records.pop(owner, None)
    for owner, slot in batch.deleted:
        records.get(owner, {}).pop(slot, None)
    for owner, slot, body in batch.puts:
        records.setdefault(owner, {})[slot] = body


steps = st.tuples(st.sampled_from([StepKind.MODEL, StepKind.TOOL]), st.sampled_from("ab"), st.booleans())


@given(st.lists(steps, max_size=12), st.lists(st.tuples(st.integers(0, 12), st.booleans()), max_size=5))
def test_any_series_of_kills_ends_in_the_unbroken_state(plan, kills):
    """`plan` is the loop: each step's kind, its request, and whether the state is saved after it."""
    records, model_calls = {}, []
    for kill_at, use_state in [*kills, (None, True)]:
        journal = Journal("r", records.get("rollout/r", {}))
        attempt, changes = journal.begin(use_state=use_state)
        apply(records, changes)
        applied = json.loads(attempt.state or "[]")
        for index, (kind, request, saves) in enumerate(plan[:kill_at]):
            step = attempt.ask(kind, request)
            if attempt.has_saved_reply(step):
                attempt.pass_unasked()
                assert attempt.release(step) == b"%d" % index
                continue
            assert not attempt.owes_steps
            (applied if kind.in_session else model_calls).append(index)
            state = json.dumps(applied).encode() if saves and kind.in_session else None
            apply(records, journal.record(attempt, step, b"%d" % index, state))

    assert applied == [index for index, (kind, *_) in enumerate(plan) if kind.in_session]
    assert model_calls == [index for index, (kind, *_) in enumerate(plan) if not kind.in_session]
    assert attempt.session_steps == len(applied)
    assert attempt.id.attempt == len(kills)
    apply(records, journal.finish(attempt, {"reward": 1})[1])
    assert records["rollout/r"].keys() == {"head", "outcome"}


def test_replaced_attempt_cannot_write():
    journal = Journal("r", {})
    old, _ = journal.begin(use_state=True)
    journal.begin(use_state=True)
    for write in (
        lambda: journal.record(old, old.ask(StepKind.MODEL, "a"), b"1"),
        lambda: journal.finish(old, {"reward": 1}),
        lambda: journal.fail(old, Failure("model_error", ""), max_attempts=1),
    ):
        with pytest.raises(StaleAttemptError):
            write()


@pytest.mark.parametrize(
    ("failures", "terminal"),
    [
        ([("environment_error", "a"), ("environment_timeout", "a")], True),
        ([("environment_error", "a"), ("model_error", "b"), ("environment_error", "a")], True),
        ([("environment_error", "a"), ("environment_error", "b")], False),
        ([("model_error", "a"), ("model_error", "a")], False),
        ([("model_rejected", "a")], True),
    ],
)
def test_which_failures_are_terminal_also_across_restarts(failures, terminal):
    records = {}
    for kind, step in failures:
        journal = Journal("r", records.get("rollout/r", {}))
        attempt, begun = journal.begin(use_state=True)
        outcome, changes = journal.fail(attempt, Failure(kind, "", step=step), max_attempts=3)
        apply(records, begun + changes)
    assert (outcome is not None and outcome.failure.terminal) == terminal


names = st.sampled_from("ab")


@given(st.lists(st.builds(Put, names, names, st.binary(max_size=1)) | st.builds(Delete, names, st.none() | names)))
def test_batch_has_the_effect_of_its_changes_in_order(changes):
    together = {"a": {"a": b"old", "b": b"old"}}
    expected = {("a", "a"): b"old", ("a", "b"): b"old"}
    for change in changes:
        expected = {
            key: body for key, body in expected.items() if key[0] != change.owner or change.slot not in (None, key[1])
        }
        if isinstance(change, Put):
            expected[change.owner, change.slot] = change.body
    apply(together, changes)
    assert {(owner, slot): body for owner, slots in together.items() for slot, body in slots.items()} == expected


@pytest.mark.parametrize(("use_state", "unsaved"), [(True, 0), (False, 1)])
def test_a_state_that_recovery_will_not_use_saves_no_step(use_state, unsaved):
    journal = Journal("r", {})
    attempt, _ = journal.begin(use_state=use_state)
    journal.record(attempt, attempt.ask(StepKind.TOOL, "a"), b"1", b"{}")
    assert journal.unsaved_steps == unsaved
