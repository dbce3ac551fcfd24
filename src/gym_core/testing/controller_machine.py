"""Random saves and restores by one controller, against four real participants whose calls may fail."""

from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from gym_core.checkpoint.controller import ControlCall, Controller
from gym_core.checkpoint.declarations import Kind
from gym_core.checkpoint.gate import Entry
from gym_core.checkpoint.participant import Participant
from gym_core.checkpoint.wire import Caller
from gym_core.identity import EpisodeId
from gym_core.strict_json import JsonObject
from gym_core.testing.participant_machine import MemoryHooks

_ORDER = ("environment", "model", "agent", "resources")
_FIELDS: dict[str, JsonObject] = {
    Kind.ENVIRONMENT: {"task_digest": "", "boundary": None},
    Kind.MODEL: {"rows": []},
    Kind.AGENT: {"session": None},
    Kind.RESOURCES: {"state": None},
}

_faults = st.none() | st.tuples(
    st.sampled_from(_ORDER), st.sampled_from(["prepare", "commit", "restore"]), st.sampled_from(["request", "reply"])
)


class _Hooks(MemoryHooks):
    kind = ""

    def export(self, entry: Entry, checkpoint_id: str) -> JsonObject:
        return _FIELDS[self.kind]

    def install(self, entry: Entry, record: JsonObject) -> None:
        """An entry is all that these participants hold."""


class ControllerMachine(RuleBasedStateMachine):
    """Write `save` and `restore`. They reach the `servers` through `send`, and raise if they fail."""

    servers = _ORDER

    def __init__(self) -> None:
        super().__init__()
        self.now = 1_800_000_000.0
        self._files: dict[str, bytes] = {}
        self._published: tuple[str, Any, list[EpisodeId], set[EpisodeId]] | None = None
        self._count = 0
        self._lost: tuple[str, str, str] | None = None
        self._sent: list[tuple[str, str]] = []
        self._participants: dict[str, Participant]
        self._restart()

    def save(self, checkpoint_id: str, directory: str, in_flight: Sequence[EpisodeId]) -> Any:
        """Take a checkpoint. What this returns is given to `restore`."""
        return self._controller().save(checkpoint_id, directory, in_flight, now=self.now, timeout=60).run(self._call)

    def restore(self, restore_id: str, directory: str, saved: Any) -> Sequence[EpisodeId]:
        """Restore it, and return the attempts to send next."""
        result = self._controller().restore(restore_id, directory, saved, now=self.now, timeout=60).run(self._call)
        return result.continued + result.restarts

    def send(self, server: str, route: str, body: JsonObject | None = None) -> JsonObject:
        """A refusal is raised as a `CheckpointError`, and a lost call as `ConnectionError`."""
        call = server, route.rpartition("/")[2]
        self._sent.append(call)
        if self._lost == (*call, "request"):
            raise ConnectionError("The request was lost.")
        reply = self._participants[server].handle(route, body)
        if self._lost == (*call, "reply"):
            raise ConnectionError("The reply was lost.")
        return reply

    @rule(restart_at=st.none() | st.sampled_from(["agent", "resources"]))
    def begin_a_rollout(self, restart_at: str | None) -> None:
        episode = EpisodeId(self._name("r"))
        self._in_flight.append(episode)
        for kind, participant in self._participants.items():
            participant.start(episode.rollout_id, Caller(episode)).restart = kind == restart_at
        if restart_at:
            self._restarts.add(episode)

    @rule(lost=_faults)
    def checkpoint(self, lost: tuple[str, str, str] | None) -> None:
        name = self._name("c")
        has_worked, saved = self._tried(lost, self.save, name, name, list(self._in_flight))
        prepared = list(dict.fromkeys(server for server, operation in self._sent if operation == "prepare"))
        assert prepared == list(_ORDER[: len(prepared)]), f"It prepares {prepared}. The order is {_ORDER}."
        if has_worked:
            missing = [kind for kind in _ORDER if f"{name}/gym/{kind}/{kind}/manifest.json" not in self._files]
            assert not missing, f"It calls a checkpoint done that lacks {missing}."
            self._published = name, saved, list(self._in_flight), set(self._restarts)

    @precondition(lambda self: self._published)
    @rule(lost=_faults)
    def crash_and_restore(self, lost: tuple[str, str, str] | None) -> None:
        assert self._published
        name, saved, in_flight, restarts = self._published
        self._restart()
        has_worked, attempts = self._tried(lost, self.restore, self._name("restore"), name, saved)
        expected = {each.next for each in in_flight if each not in restarts} if has_worked else set()
        for kind, participant in self._participants.items():
            held = {entry.episode for entry in participant.entries.values()}
            assert held == expected, f"After the restore {kind} holds {held}, and should hold {expected}."
        if has_worked:
            wanted = [each.next for each in in_flight]
            assert sorted(map(repr, attempts)) == sorted(map(repr, wanted)), (
                f"It goes on with {attempts}, not {wanted}."
            )
            self._in_flight = [each for each in wanted if each in expected]

    @invariant()
    def leaves_nobody_closed(self) -> None:
        closed = [kind for kind, participant in self._participants.items() if not participant.is_open]
        assert not closed, f"It leaves {closed} closed. Resume on every path."

    def _tried(self, lost: tuple[str, str, str] | None, operation: Any, *args: Any) -> tuple[bool, Any]:
        self._lost, self._sent = lost, []
        try:
            return True, operation(*args)
        except Exception:
            if lost is None or lost[:2] not in self._sent:
                raise
            return False, None
        finally:
            self._lost = None

    def _restart(self) -> None:
        self._participants = {}
        self._in_flight = list[EpisodeId]()
        self._restarts = set[EpisodeId]()
        for kind in _ORDER:
            hooks = _Hooks(self._files)
            hooks.kind = kind
            self._participants[kind] = Participant(kind, kind, hooks, clock=lambda: self.now)

    def _name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def _controller(self) -> Controller:
        controller = Controller(self.servers)
        controller.discover().run(self._call)
        return controller

    def _call(self, call: ControlCall) -> JsonObject:
        return self.send(call.server, call.route, call.body)
