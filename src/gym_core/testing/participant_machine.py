"""Random control operations against one participant, checked by a model that shares no code with it."""

from copy import deepcopy
from typing import Any, ClassVar

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gym_core.checkpoint.gate import Entry
from gym_core.checkpoint.hooks import Hooks
from gym_core.checkpoint.participant import Participant
from gym_core.checkpoint.wire import Caller
from gym_core.errors import GymError
from gym_core.identity import EpisodeId
from gym_core.strict_json import JsonObject
from gym_core.testing.strategies import json_values

_DEADLINE_SECONDS = 60
_PAST_ANY_LEASE_SECONDS = 7200

_rollouts = st.sampled_from("ab")


class MemoryHooks(Hooks):
    """Keeps a checkpoint's files in a dict, and saves each entry's `value` as a resources server's `state`."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files

    def export(self, entry: Entry, checkpoint_id: str) -> Any:
        return {"state": entry.value}

    def install(self, entry: Entry, record: JsonObject) -> Any:
        entry.value = record["state"]

    def write(self, folder: str, name: str, content: bytes) -> Any:
        self.files[f"{folder}/{name}"] = content

    def read(self, folder: str, name: str) -> Any:
        return self.files.get(f"{folder}/{name}")


class ParticipantMachine(RuleBasedStateMachine):
    """Write `make`, and set `states`. For your own implementation, write `send`, `hold` and `held` too."""

    states: ClassVar[st.SearchStrategy[Any]] = json_values()
    """What one rollout may have at the participant."""

    def __init__(self) -> None:
        super().__init__()
        self.files: dict[str, bytes] = {}
        """It outlives each participant."""
        self.now = 1_800_000_000.0
        self._saved: dict[str, dict[EpisodeId, Any]] = {}
        self._count = 0

    def clock(self) -> float:
        return self.now

    def make(self) -> Any:
        """A participant as after a restart, on `self.clock`."""
        return Participant("resources", "resources", MemoryHooks(self.files), clock=self.clock)

    def send(self, route: str, body: JsonObject | None) -> JsonObject:
        """The reply. A refusal is raised as a `GymError` with the protocol's `code`."""
        reply: JsonObject = self.participant.handle(route, body)
        return reply

    def hold(self, episode: EpisodeId, state: Any) -> None:
        """Begin a session, or raise the refusal."""
        self.participant.start(episode.rollout_id, Caller(episode)).value = state

    def held(self) -> dict[EpisodeId, Any]:
        return {entry.episode: entry.value for entry in self.participant.entries.values()}

    @initialize()
    def start(self) -> None:
        self.participant = self.make()
        self._phase, self._open, self._resumed = "idle", "", list[str]()
        self._live, self._marks = dict[EpisodeId, Any](), dict[str, int]()
        self._stored: dict[str, JsonObject] = {}

    @precondition(lambda self: self._phase == "idle")
    @rule(rollout=_rollouts, attempt=st.integers(0, 2), state=st.runner().flatmap(lambda machine: machine.states))
    def seed(self, rollout: str, attempt: int, state: Any) -> None:
        if any(each.rollout_id == rollout for each in self._live):
            return
        episode, is_marked = EpisodeId(rollout, attempt), attempt <= self._marks.get(rollout, -1)
        refusal = None
        try:
            self.hold(episode, deepcopy(state))
            self._live[episode] = state
        except GymError as error:
            refusal = error.code
        _same(f"the refusal of {episode.capture_key}", refusal, "checkpoint_stale_attempt" if is_marked else None)

    @rule(which=st.sampled_from(["new", "open", "resumed"]))
    def prepare(self, which: str) -> None:
        name = self._id(which)
        refusal = self._refusal_of_id(name) or ("invalid_phase" if self._phase == "restored" else None)
        if reply := self._expect("prepare", name, refusal):
            _same("the phase in the reply to prepare", reply["phase"], "prepared")
            self._phase, self._open = "prepared" if self._phase == "idle" else self._phase, name

    @rule(which=st.sampled_from(["open", "open", "new", "resumed"]))
    def commit(self, which: str) -> None:
        name = self._id(which)
        refusal = self._refusal_of_id(name) or (None if self._phase in ("prepared", "committed") else "invalid_phase")
        if reply := self._expect("commit", name, refusal, checkpoint_dir=name, episode_ids=_wire(self._live)):
            _same("the attempts that were saved", reply["episode_ids"], sorted(each.capture_key for each in self._live))
            self._phase, self._saved[name] = "committed", dict(self._live)

    @precondition(lambda self: self._phase == "idle")
    @rule()
    def checkpoint(self) -> None:
        self.prepare("new")
        self.commit("open")

    @rule(which=st.sampled_from(["open", "new", "resumed"]))
    def renew(self, which: str) -> None:
        name = self._id(which)
        self._expect("renew", name, self._refusal_of_id(name) or ("invalid_phase" if self._phase == "idle" else None))

    @rule(which=st.sampled_from(["open", "open", "new", "resumed"]))
    def resume(self, which: str) -> None:
        name = self._id(which)
        if reply := self._expect("resume", name, None if name in self._resumed else self._refusal_of_id(name)):
            _same("idempotent in the reply to resume", reply["idempotent"], name != self._open)
            self._end(name)

    @rule(rollout=_rollouts, attempt=st.integers(0, 2))
    def retire(self, rollout: str, attempt: int) -> None:
        if self._between_checkpoints("retire", episode_ids=_wire([EpisodeId(rollout, attempt)])):
            self._marks[rollout] = max(self._marks.get(rollout, 0), attempt)
            self._live = {e: state for e, state in self._live.items() if e.rollout_id != rollout or e.attempt > attempt}

    @rule(rollout=_rollouts)
    def forget(self, rollout: str) -> None:
        has_ended = all(each.rollout_id != rollout for each in self._live)
        if has_ended and self._between_checkpoints("forget", rollout_ids=[rollout]):
            self._marks.pop(rollout, None)

    @precondition(lambda self: self._saved)
    @rule(age=st.integers(0, 3))
    def crash_and_restore(self, age: int) -> None:
        source = list(self._saved)[-1 - age % len(self._saved)]
        saved, name = self._saved[source], self._id("new")
        self.start()
        reply = self._expect("restore", name, None, checkpoint_dir=source, episode_ids=_wire(saved)) or {}
        _same("the attempts that were restored", reply["restored"], sorted(each.next.capture_key for each in saved))
        _same("source_checkpoint_id", reply["source_checkpoint_id"], source)
        self._phase, self._open = "restored", name
        self._live = {episode.next: state for episode, state in saved.items()}
        self._marks = {episode.rollout_id: episode.attempt for episode in saved}

    @precondition(lambda self: self._open)
    @rule()
    def outlast_the_lease(self) -> None:
        self.now += _PAST_ANY_LEASE_SECONDS
        self._end(self._open)

    @invariant()
    def is_as_the_protocol_says(self) -> None:
        status = self.send("status", None)
        _same("the phase", (status["phase"], status["checkpoint_id"]), (self._phase, self._open or None))
        _same("the number of marks", status["retired_rollouts"], len(self._marks))
        _same("what the participant holds", self.held(), self._live)

    def _id(self, which: str) -> str:
        self._count += 1
        known = {"open": self._open, "resumed": self._resumed[-1] if self._resumed else ""}
        return known.get(which) or f"c{self._count}"

    def _refusal_of_id(self, name: str) -> str | None:
        return "stale" if name in self._resumed else None if self._open in ("", name) else "conflict"

    def _between_checkpoints(self, route: str, **fields: Any) -> JsonObject | None:
        refusal = None if self._phase in ("idle", "restored") else "invalid_phase"
        return self._expect(route, self._open or route, refusal, **fields)

    def _end(self, name: str) -> None:
        self._resumed.append(name)
        if name == self._open:
            self._phase, self._open, self._stored = "idle", "", {}

    def _expect(self, route: str, name: str, refusal: str | None, **fields: Any) -> JsonObject | None:
        reply, code = None, None
        try:
            reply = self.send(route, {"checkpoint_id": name, "deadline_ts": self.now + _DEADLINE_SECONDS, **fields})
        except GymError as error:
            code = error.code.removeprefix("checkpoint_")
            code += "" if code == refusal else f" ({error})"
        _same(f"the refusal of {route} {name} while {self._phase}", code, refusal)
        if reply and route in ("prepare", "commit"):
            _same(f"the reply to a repeated {route}", reply, self._stored.setdefault(route, reply))
        return reply


def _same(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"{what[0].upper()}{what[1:]} is {found!r}, and should be {expected!r}.")


def _wire(episodes: Any) -> list[JsonObject]:
    return [{"rollout_id": each.rollout_id, "attempt": each.attempt} for each in episodes]
