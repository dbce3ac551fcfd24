"""`ParticipantMachine` with steps, and in each mode."""

from copy import deepcopy

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from gym_core import Caller, Participant
from gym_core.testing import MemoryHooks, ParticipantMachine
from support.cases import few_or_all


def check(participant=Participant, hooks=MemoryHooks, methods=(), examples=100, **declared):
    def make(self):
        return participant("resources", "cart", hooks(self.files), clock=self.clock, **declared)

    machine = type("Machine", (ParticipantMachine,), {"make": make, **dict(methods)})
    chosen = settings(max_examples=examples, phases=[Phase.generate], report_multiple_bugs=False)
    run_state_machine_as_test(machine, settings=chosen)


class NullHooks(MemoryHooks):
    def export(self, entry, checkpoint_id):
        return {"state": None}


class CachingHooks(MemoryHooks):
    """It saves each session as it was at its first checkpoint."""

    def export(self, entry, checkpoint_id):
        return {"state": vars(self).setdefault("first", {}).setdefault(entry, deepcopy(entry.value))}


class Lagging(Participant):
    """It saves each session as it was before its last step."""

    def begin_step(self, entry, name, step_type="wait"):
        self._hooks.before[entry] = deepcopy(entry.value)
        return super().begin_step(entry, name, step_type)


class LaggingHooks(MemoryHooks):
    def __init__(self, files):
        super().__init__(files)
        self.before = {}

    def export(self, entry, checkpoint_id):
        return {"state": self.before.get(entry, entry.value)}


class Hasty(Participant):
    def begin_step(self, entry, name, step_type="wait"):
        return super().begin_step(entry, name, "replay")


class Impatient(Participant):
    def _wait(self, condition, seconds):
        yield []


class WaitsForReplay(Participant):
    def begin_step(self, entry, name, step_type="wait"):
        return super().begin_step(entry, name, "wait")


class HidesRestarts(Participant):
    def _restarts(self):
        return set()


class Stock(Participant):
    """As NeMo Gym's, it gives up on no step, and stays `preparing`."""

    def _fall_back(self, keys=None):
        pass


@pytest.mark.parametrize(
    "parts",
    [{"mode": "restart_only"}, {"mode": "stateless", "hooks": NullHooks}, {"participant": Stock}],
    ids=["restart_only", "stateless", "stock"],
)
@few_or_all("examples", 20, 100)
def test_a_correct_participant_passes(parts, examples):
    check(**parts, examples=examples)


@few_or_all("examples", 20, 100)
def test_sessions_of_another_shape_get_no_steps_that_would_spoil_them(examples):
    def hold(self, episode, state):
        self.participant.start(episode.rollout_id, Caller(episode)).value = {"cart": state}

    def held(self):
        return {entry.episode: entry.value["cart"] for entry in self.participant.entries.values()}

    check(methods={"hold": hold, "held": held}, examples=examples)


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ({"hooks": CachingHooks}, "What the participant holds"),
        ({"participant": Lagging, "hooks": LaggingHooks}, "What the participant holds"),
        ({"participant": Hasty}, "did not wait for|with steps running"),
        ({"participant": Impatient}, "did not wait for"),
        ({"participant": WaitsForReplay}, "list of restarts"),
        ({"participant": HidesRestarts, "mode": "restart_only"}, "list of restarts"),
    ],
    ids=["caching", "lagging", "hasty", "impatient", "replay", "hides"],
)
def test_a_faulty_participant_is_found(parts, said):
    with pytest.raises(AssertionError, match=said):
        check(**parts)
