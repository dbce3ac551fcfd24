"""The checkpoint protocol's phases. The expected outcomes are written from its specification, not from our table."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from gym_core import GymError, InputError
from gym_core.checkpoint import errors
from gym_core.checkpoint.messages import Commit, Forget, Prepare, Renew, Restore, Resume, Retire
from gym_core.checkpoint.phases import Now, Phases

NOW = Now(wall=1_790_000_000.0, monotonic=50.0)
EPISODE = {"rollout_id": "7-0", "attempt": 0}
FIELDS = {
    Commit: {"checkpoint_dir": "/ck", "episode_ids": [EPISODE]},
    Restore: {"checkpoint_dir": "/ck", "episode_ids": [EPISODE]},
    Retire: {"episode_ids": [EPISODE]},
    Forget: {"rollout_ids": ["7-0"]},
}
PHASES = ("idle", "preparing", "prepared", "committed", "restored")
BAD = "invalid_phase"

UNDER_THE_OPEN_ID = {
    Prepare: ("prepared", "prepared", "stored", "stored", BAD),
    Renew: (BAD, "preparing", "prepared", "committed", "restored"),
    Commit: (BAD, BAD, "committed", "stored", BAD),
    Restore: ("restored", BAD, BAD, BAD, "stored"),
    Resume: ("idle",) * 5,
    Retire: ("idle", BAD, BAD, BAD, "restored"),
    Forget: ("idle", BAD, BAD, BAD, "restored"),
}


def request(operation, checkpoint_id="c1", **fields):
    return operation(
        **{"checkpoint_id": checkpoint_id, "deadline_ts": NOW.wall + 60} | FIELDS.get(operation, {}) | fields
    )


def outcome(phases, sent, now=NOW):
    """The phase that it leads to, "stored", or the refusal's code. The last two must change nothing."""
    before = phases.phase, phases.checkpoint_id, phases.lease_expires_at(now)
    try:
        if phases.begin(sent, now) is None:
            assert phases.finish(sent, {}, now)
            return phases.phase
        result = "stored"
    except GymError as error:
        result = error.code.removeprefix("checkpoint_")
    assert (phases.phase, phases.checkpoint_id, phases.lease_expires_at(now)) == before
    return result


def reach(phase):
    phases = Phases()
    outcome(phases, request(Resume, "old"))
    if phase == "preparing":
        phases.begin(request(Prepare), NOW)
    for operation in {"prepared": [Prepare], "committed": [Prepare, Commit], "restored": [Restore]}.get(phase, []):
        outcome(phases, request(operation))
    assert (phases.phase, phases.admits) == (phase, phase == "idle")
    return phases


@pytest.mark.parametrize("operation", UNDER_THE_OPEN_ID)
@pytest.mark.parametrize("phase", PHASES)
def test_every_phase_and_operation(phase, operation):
    own = UNDER_THE_OPEN_ID[operation][PHASES.index(phase)]
    if operation in (Retire, Forget):
        other = resumed = "conflict" if phase == "restored" else own
    else:
        other, resumed = own if phase == "idle" else "conflict", "stored" if operation is Resume else "stale"
    found = [outcome(reach(phase), request(operation, name)) for name in ("c1", "c2", "old")]
    assert found == [own, other, resumed]


def test_repeat_may_reorder_its_scope_but_not_change_it():
    phases, both = reach("prepared"), [EPISODE, {"rollout_id": "8-0"}]
    outcome(phases, request(Commit, episode_ids=both))
    assert outcome(phases, request(Commit, episode_ids=both[::-1], deadline_ts=0)) == "stored"
    for change in ({"episode_ids": None}, {"episode_ids": []}, {"episode_ids": both, "checkpoint_dir": "/ck/"}):
        assert outcome(phases, request(Commit, **change)) == "conflict"


def test_deadlines():
    assert outcome(reach("prepared"), request(Commit, deadline_ts=NOW.wall - 1)) == "deadline_exceeded"
    assert outcome(reach("prepared"), request(Renew, deadline_ts=NOW.wall - 1)) == "prepared"
    with pytest.raises(InputError, match="not milliseconds"):
        Phases().begin(request(Prepare, deadline_ts=NOW.wall * 1000), NOW)


def test_lease_only_grows_has_a_cap_and_ignores_the_wall_clock():
    phases = reach("prepared")
    outcome(phases, request(Renew, deadline_ts=NOW.wall + 1))
    assert phases.lease_expires_at(NOW) == NOW.wall + 660
    outcome(phases, request(Renew, deadline_ts=NOW.wall + 86400))
    assert not phases.expire(Now(NOW.wall + 10**6, NOW.monotonic + 3599))
    assert phases.expire(Now(NOW.wall, NOW.monotonic + 3600))
    assert (phases.admits, outcome(phases, request(Commit))) == (True, "stale")


@pytest.mark.parametrize(("phase", "operation"), [("idle", Prepare), ("prepared", Commit), ("idle", Restore)])
def test_work_that_a_resume_overtakes_does_not_count(phase, operation):
    phases = reach(phase)
    phases.begin(request(operation), NOW)
    outcome(phases, request(Resume))
    assert not phases.finish(request(operation), {}, NOW)
    assert phases.admits


@given(st.lists(st.tuples(st.sampled_from(list(UNDER_THE_OPEN_ID)), st.sampled_from("abc"))))
def test_after_any_calls_no_id_opens_twice_and_the_lease_reopens_admission(calls):
    phases, opened = Phases(), []
    for operation, name in calls:
        was_idle = phases.admits
        outcome(phases, request(operation, name))
        opened += [name] if was_idle and not phases.admits else []
    assert len(opened) == len(set(opened))
    phases.expire(Now(NOW.wall, NOW.monotonic + 660))
    assert phases.admits


@pytest.mark.parametrize(
    ("operation", "fields"),
    [
        (Prepare, {"unknown": 1}),
        (Prepare, {"restarts": ["x-a1-a2"]}),
        (Renew, {"deadline_ts": float("inf")}),
        (Resume, {"checkpoint_id": "../x"}),
        (Restore, {"episode_ids": None}),
        (Retire, {"episode_ids": []}),
        (Retire, {"episode_ids": [{"rollout_id": "x-a1"}]}),
    ],
)
def test_malformed_request_is_refused(operation, fields):
    with pytest.raises(ValidationError):
        request(operation, **fields)


@pytest.mark.parametrize(
    ("status", "codes"),
    [
        (400, "rollout_id_required invalid_rollout_id"),
        (401, "unauthorized"),
        (409, "error stale conflict invalid_phase deadline_exceeded stale_attempt admission_closed retire_incomplete"),
        (409, "export_failed restart_in_scope activation_out_of_order worker_lost"),
        (422, "invalid_state"),
        (503, "coordinator_unavailable restore_recovery_pending restored_claim_settling rollback_incomplete"),
    ],
)
def test_every_code_has_its_class_and_status(status, codes):
    for code in (f"checkpoint_{name}" for name in codes.split()):
        error = errors.error_for(code, "why")
        assert (error.code, error.status, str(error)) == (code, status, "why")
