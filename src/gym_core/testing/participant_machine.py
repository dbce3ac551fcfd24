"""Random steps and control operations against one participant, checked by a model that shares no code with it."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, ClassVar, NamedTuple

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gym_core.checkpoint.gate import Entry
from gym_core.checkpoint.hooks import Hooks, Work
from gym_core.checkpoint.participant import Participant
from gym_core.checkpoint.wire import Caller
from gym_core.errors import GymError
from gym_core.identity import EpisodeId
from gym_core.strict_json import JsonObject
from gym_core.testing.strategies import json_values

_DEADLINE_SECONDS = 60
_PAST_ANY_LEASE_SECONDS = 7200

_rollouts = st.sampled_from("ab")
_picks = st.integers(0, 1)
# A step's type, and whether it ends before a prepare, while that waits, or after it.
_timings = st.sampled_from([("wait", "before"), ("wait", "during"), ("wait", "after"), ("replay", "after")])
_states = st.runner().flatmap(lambda machine: machine.states)


class _Running(NamedTuple):
    step: Any
    step_type: str
    state: Any
    """The session's, once the step has ended."""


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
    """Write `make`, and set `states`. For your own implementation, see docs/testing.md for the other methods."""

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

    def begin(self, episode: EpisodeId, step_type: str) -> Any:
        """Begin a step in this session, and leave it running. What this returns is given to `finish`."""
        entry = self.participant.claim(episode.rollout_id, Caller(episode))
        return self.participant.begin_step(entry, "tool" if step_type == "wait" else "verify", step_type)

    def finish(self, step: Any, state: Any) -> None:
        """End the step, which leaves its session with this state."""
        step.entry.value = state
        self.participant.end_step(step)

    @initialize()
    def start(self) -> None:
        self.participant = self.make()
        self._phase = "idle"
        self._open = ""
        self._resumed = list[str]()
        self._live, self._marks = dict[EpisodeId, Any](), dict[str, int]()
        self._stored: dict[str, JsonObject] = {}
        self._running: dict[EpisodeId, _Running] = {}
        self._restarts: set[EpisodeId] = set()
        """Those that the open checkpoint cannot save."""
        self._mode = self.send("status", None).get("mode", "exported")

    @precondition(lambda self: self._phase == "idle")
    @rule(rollout=_rollouts, attempt=st.integers(0, 2), state=_states)
    def seed(self, rollout: str, attempt: int, state: Any) -> None:
        if any(each.rollout_id == rollout for each in self._live):
            return
        episode = EpisodeId(rollout, attempt)
        is_marked = attempt <= self._marks.get(rollout, -1)
        refusal, state = None, self._kept_of(state)
        try:
            self.hold(episode, deepcopy(state))
            self._live[episode] = state
        except GymError as error:
            refusal = error.code
        _same(f"the refusal of {episode.capture_key}", refusal, "checkpoint_stale_attempt" if is_marked else None)

    @precondition(lambda self: self._can_step())
    @rule(pick=_picks, step_type=st.sampled_from(["wait", "wait", "replay"]), state=_states)
    def begin_step(self, pick: int, step_type: str, state: Any) -> None:
        episode = list(self._live)[pick % len(self._live)]
        self._end_steps(episode.rollout_id)  # A session runs one step at a time.
        after = self._kept_of(state) if step_type == "wait" else self._live[episode]
        try:
            step = self.begin(episode, step_type)
        except GymError as error:
            raise AssertionError(f"A step of {episode.capture_key} met a refusal, and should not: {error}") from None
        self._running[episode] = _Running(step, step_type, after)

    @precondition(lambda self: self._running)
    @rule(rollout=_rollouts)
    def end_step(self, rollout: str) -> None:
        self._end_steps(rollout)

    @precondition(lambda self: self._phase == "idle")
    @rule(first=_states, steps=st.lists(st.tuples(_states, _timings), min_size=1, max_size=3), crashes=st.booleans())
    def checkpoint_at_each_step(self, first: Any, steps: list[Any], crashes: bool) -> None:
        """The other rules alone would seldom come in this order, which is the one that shows a stale export."""
        self.seed("a", self._marks.get("a", -1) + 1, first)
        if not self._can_step():
            return
        for state, (step_type, ending) in steps:
            self.begin_step(0, step_type, state)
            if ending == "before":
                self._end_steps()
            if ending == "during" and self._mode == "exported" and isinstance(self.participant, Participant):
                self._prepare_as_steps_end()
            self.prepare("open")
            self.commit("open")
            self.resume("open")
        if crashes and self._saved:
            self.crash_and_restore(0)

    @rule(which=st.sampled_from(["new", "open", "resumed"]))
    def prepare(self, which: str) -> None:
        name = self._id(which)
        refusal = self._refusal_of_id(name) or ("invalid_phase" if self._phase == "restored" else None)
        if reply := self._expect("prepare", name, refusal):
            self._note_prepared(name, reply)

    @rule(which=st.sampled_from(["open", "open", "new", "resumed"]))
    def commit(self, which: str) -> None:
        name = self._id(which)
        refusal = self._refusal_of_id(name) or (None if self._phase in ("prepared", "committed") else "invalid_phase")
        if self._restarts and self._phase == "prepared" and not refusal:
            self._expect("commit", name, "restart_in_scope", checkpoint_dir=name, episode_ids=_wire(self._live))
        scope = {episode: state for episode, state in self._live.items() if episode not in self._restarts}
        if reply := self._expect("commit", name, refusal, checkpoint_dir=name, episode_ids=_wire(scope)):
            _same("the attempts that were saved", reply["episode_ids"], _keys(scope))
            self._phase = "committed"
            self._saved.setdefault(name, scope)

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
        self._end_steps(rollout)  # As a server stops the work of an attempt that it retires.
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

    def _can_step(self) -> bool:
        """Our `begin` and `finish` do not know how another `hold` keeps its sessions."""
        own = type(self)
        has_own_steps = own.begin is not ParticipantMachine.begin
        has_our_sessions = own.hold is ParticipantMachine.hold and own.held is ParticipantMachine.held
        return self._phase == "idle" and bool(self._live) and (has_own_steps or has_our_sessions)

    def _kept_of(self, state: Any) -> Any:
        return None if self._mode == "stateless" else state

    def _end_steps(self, rollout: str | None = None) -> None:
        for episode in [each for each in self._running if rollout in (None, each.rollout_id)]:
            running = self._running.pop(episode)
            self.finish(running.step, deepcopy(running.state))
            self._live[episode] = running.state

    def _prepare_as_steps_end(self) -> None:
        """The steps end as soon as the participant waits for them, so none of them is a straggler."""

        def wait(condition: Callable[[], bool], seconds: float) -> None:
            if seconds > 0 and not condition():
                self._end_steps()

        def do(work: Work) -> Any:
            return wait(*work.args) if work.name == "wait_ready" else work()

        name = self._id("new")
        body = {"checkpoint_id": name, "deadline_ts": self.now + _DEADLINE_SECONDS}
        reply = self.participant.control("prepare", body).run(do)
        _same("the list of running steps that prepare did not wait for", _keys(self._waited_for()), [])
        self._note_prepared(name, reply)

    def _waited_for(self) -> set[EpisodeId]:
        return {episode for episode, running in self._running.items() if running.step_type == "wait"}

    def _note_prepared(self, name: str, reply: JsonObject) -> None:
        """With a step that outlasts it, a participant may stay `preparing`, or give that attempt up as a restart."""
        if self._phase in ("prepared", "committed"):
            return  # A repeat, which `_expect` has compared with the first.
        busy = set() if self._mode == "restart_only" else self._waited_for()
        if busy and reply["phase"] == "preparing":
            _same("the blockers", sorted(reply["report"]["blockers"]), _keys(busy))
            self._phase, self._open = "preparing", name
            return
        _same("the phase in the reply to prepare", reply["phase"], "prepared")
        listed = sorted(reply.get("report", {}).get("restarts", []))
        self._restarts = set(self._live) if self._mode == "restart_only" else busy
        if self._mode == "stateless":  # It has no state that a step could be changing, so it need not wait.
            self._restarts = {episode for episode in busy if episode.capture_key in listed}
        during = f", with steps running in {', '.join(_keys(busy))}," if busy else ""
        _same(f"the list of restarts in the reply to prepare{during}", listed, _keys(self._restarts))
        self._phase, self._open = "prepared", name

    def _id(self, which: str) -> str:
        self._count += 1
        known = {"open": self._open, "resumed": self._resumed[-1] if self._resumed else ""}
        return known.get(which) or f"c{self._count}"

    def _refusal_of_id(self, name: str) -> str | None:
        if name in self._resumed:
            return "stale"
        return None if self._open in ("", name) else "conflict"

    def _between_checkpoints(self, route: str, **fields: Any) -> JsonObject | None:
        refusal = None if self._phase in ("idle", "restored") else "invalid_phase"
        return self._expect(route, self._open or route, refusal, **fields)

    def _end(self, name: str) -> None:
        self._resumed.append(name)
        if name == self._open:
            self._phase, self._open, self._stored = "idle", "", {}
            self._restarts = set()

    def _expect(self, route: str, name: str, refusal: str | None, **fields: Any) -> JsonObject | None:
        reply, code = None, None
        try:
            reply = self.send(route, {"checkpoint_id": name, "deadline_ts": self.now + _DEADLINE_SECONDS, **fields})
        except GymError as error:
            code = error.code.removeprefix("checkpoint_")
            if code != refusal:
                code += f" ({error})"
        _same(f"the refusal of {route} {name} while {self._phase}", code, refusal)
        if reply and route in ("prepare", "commit") and reply.get("phase") != "preparing":
            _same(f"the reply to a repeated {route}", reply, self._stored.setdefault(route, reply))
        return reply


def _same(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"{what[0].upper()}{what[1:]} is {found!r}, and should be {expected!r}.")


def _keys(episodes: Iterable[EpisodeId]) -> list[str]:
    return sorted(each.capture_key for each in episodes)


def _wire(episodes: Any) -> list[JsonObject]:
    return [{"rollout_id": each.rollout_id, "attempt": each.attempt} for each in episodes]
