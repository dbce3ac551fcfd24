"""The stateful sentinel: does an environment give the same answers when it is interrupted, or shares a process?"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from attrs import define, field

from gym_core.rollout.recording import Change, Recording, difference
from gym_core.strict_json import JsonObject

GLOBAL_RANDOM = "the random module"

_REPEATS = 4


class Act(NamedTuple):
    """One step of one recording, in the session of that name."""

    session: str
    recording: int
    number: int
    seed: int = 0
    restore: str | None = None
    save: bool = False
    is_fresh: bool = False
    """It gets a new instance, and keeps its session's idempotency keys."""


class Seen(NamedTuple):
    answer: Any = None
    error: str | None = None
    state: str | None = None
    changed: Sequence[str] = ()
    """The names of what the step has changed."""


Run = Callable[[Sequence[Recording], Sequence[Act], bool], list[Seen]]
"""Takes the steps in a new process. The flag asks it to watch all variables, which is slow."""


class Claims(NamedTuple):
    checkpoint_mode: str
    verify_replays: bool
    has_no_state: bool = False
    is_stochastic: bool = False


class SentinelFinding(NamedTuple):
    kind: str
    case: int
    change: Change
    trial: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.kind.capitalize()}. {self.trial}, {self.change}. {self.remedy}"


@define
class Sentinel:
    cases: Sequence[Recording]
    other_rows: Sequence[JsonObject]
    """Tasks that are played beside the cases, and not compared."""
    claims: Claims
    run: Run
    _restores: int = 0
    _plays: int = 0
    _admitted: SentinelFinding | None = None
    """The randomness that its manifest admits to. It hides every other fault."""
    _played: list[Recording] = field(factory=list)
    _changed: list[str] = field(factory=list)

    def findings(self) -> list[SentinelFinding]:
        self._played = list(self.cases)
        acts = self._straight()
        unbroken = self.run(self._played, acts, False)
        for act, seen in zip(acts, unbroken, strict=True):
            if seen.error and (failed := self._first([act], [seen])):
                remedy = "Make every play of a case succeed."
                return [SentinelFinding("unsteady answers", *failed, "In a second play", remedy)]
            answer = {"reward": seen.answer["reward"]} if self._ends(act) else seen.answer  # The rest may be timings.
            self._played[act.recording] = self._played[act.recording].with_answer(act.number, answer)
        self._played = [
            each._replace(actions=[step for step in each.actions if step.answer is not None]) for each in self._played
        ]
        shared = self._interleaved()
        lost, repeated = self._interrupted()
        forgotten = self._without_memory()
        if not (shared or lost or repeated or forgotten or any(GLOBAL_RANDOM in each.changed for each in unbroken)):
            return []
        if random := self._repeated():
            source = "It reads chance, a clock or a file"
            if GLOBAL_RANDOM in self._changed:
                source = f"It draws from {GLOBAL_RANDOM}"
            remedy = f"{source}. Use self.rng, or declare `determinism: stochastic`."
            finding = SentinelFinding("unseeded randomness", *random, "In another play with the same seed", remedy)
            self._admitted = finding if self.claims.is_stochastic else None
            return [] if self._admitted else [finding]
        return list(self._explained(shared, lost, repeated, forgotten))

    def evidence(self) -> JsonObject:
        """What was shown, where there are no findings."""
        if self._admitted:
            detail = f"it is stochastic, so two plays differ at {self._admitted.change.step}"
            return {"verdict": "skipped", "detail": detail}
        steps = sum(len(each.actions) - 1 for each in self._played)
        counts = f"{len(self._played)} cases with {steps} tool calls or moves, interleaved"
        how = f"{self._restores} restores in new processes"
        if self.claims.checkpoint_mode == "restart_only":
            how = "restart_only, so never restored"
        return {"verdict": "passed", "detail": f"{counts}; {how}"}

    def _explained(self, *found: tuple[int, Change] | None) -> Iterator[SentinelFinding]:
        shared, lost, repeated, forgotten = found
        outside = [name for name in self._changed if not name.startswith("state.")]
        if shared:
            suspects = _naming(name for name in outside if not name.startswith(("self.", "task.")))
            remedy = f"{suspects or _naming(outside)}Keep what a session changes in self.state."
            yield SentinelFinding("sessions share state", *shared, "Beside other sessions", remedy)
        elif lost and self.claims.checkpoint_mode == "stateless":
            remedy = f'{_naming(outside)}Keep that in self.state, and declare checkpoint_mode = "exported".'
            yield SentinelFinding('false "stateless"', *lost, "With each step in a new process", remedy)
        elif lost:
            remedy = _naming(outside) or "Its steps may change a file or a service. "
            remedy += "Keep that in self.state, or have export_state and restore_state bring it back exactly."
            yield SentinelFinding("state is kept outside `state`", *lost, "After a restore in a new process", remedy)
        elif repeated:
            remedy = 'Make verify safe to repeat, or declare checkpoint_verify = "wait".'
            yield SentinelFinding('false "replay"', *repeated, "Once it had been scored", remedy)
        if forgotten and not shared:
            remedy = f"{_naming(self._changed)}Write `state: per_session` in the manifest."
            yield SentinelFinding("false `state: none`", *forgotten, "With each step in a new session", remedy)

    def _straight(self) -> list[Act]:
        """A new play of every case."""
        self._plays += 1
        steps = ((at, number) for at, each in enumerate(self._played) for number in range(len(each.actions) + 1))
        return [Act(f"{self._plays}/{at}", at, number) for at, number in steps]

    def _interleaved(self) -> tuple[int, Change] | None:
        """Each case twice, in step. Other seeds and tasks take each step after them, to overwrite what is shared."""
        twins = self._straight() + self._straight()
        longest = max(self._played, key=lambda each: len(each.actions))
        others = [longest._replace(row=row) for row in [longest.row, *self.other_rows]]
        decoys = [
            Act(f"other {at}", len(self._played) + at, number, seed=1)
            for at in range(len(others))
            for number in range(len(longest.actions))
        ]
        acts = sorted(twins + decoys, key=lambda act: act.number)
        return self._first(acts, self.run(self._played + others, acts, False))

    def _interrupted(self) -> tuple[tuple[int, Change] | None, tuple[int, Change] | None]:
        """Each step in a process of its own, and twice from one state, as after a kill during it.

        Returns what a restore has lost, and what a second verify has changed.
        """
        play = self._straight()
        states = dict[int, str | None]()
        repeated = None
        if self.claims.checkpoint_mode == "restart_only":
            acts = play + self._straight()
            return None, self._first(acts, self.run(self._played, acts, False)) if self.claims.verify_replays else None
        for number in range(max(len(each.actions) for each in self._played) + 1):
            acts = [
                act._replace(restore=states.get(act.recording), save=self.claims.verify_replays or not self._ends(act))
                for act in play
                if act.number == number
            ]
            steps = [act._replace(is_fresh=True) for act in acts if number and not self._ends(act)]
            ends = [act._replace(is_fresh=True) for act in acts if self._ends(act) and self.claims.verify_replays]
            seen = self.run(self._played, acts + steps + ends, False)
            count = len(acts + steps)
            if number:
                self._restores += len(acts)
            if lost := self._first(acts + steps, seen[:count]):
                return lost, None
            states = {act.recording: each.state for act, each in zip(acts + steps, seen, strict=False)}
            repeated = repeated or self._first(ends, seen[count:]) or self._changed_by_verify(ends, states)
        return None, repeated

    def _changed_by_verify(self, ends: Iterable[Act], states: Mapping[int, str | None]) -> tuple[int, Change] | None:
        for act in ends:
            before, after = (
                json.loads(each or "null", parse_constant=str) for each in (act.restore, states[act.recording])
            )
            for found in difference("state", before, after):
                return act.recording, Change("verify", *found)
        return None

    def _without_memory(self) -> tuple[int, Change] | None:
        acts = [act._replace(is_fresh=True) for act in self._straight()]
        return self._first(acts, self.run(self._played, acts, False)) if self.claims.has_no_state else None

    def _repeated(self) -> tuple[int, Change] | None:
        for _ in range(_REPEATS):
            acts = self._straight()
            seen = self.run(self._played, acts, True)
            self._changed = list(dict.fromkeys(name for each in seen for name in each.changed))
            if found := self._first(acts, seen):
                return found
        return None

    def _ends(self, act: Act) -> bool:
        return act.number == len(self._played[act.recording].actions)

    def _first(self, acts: Sequence[Act], seen: Sequence[Seen]) -> tuple[int, Change] | None:
        """The first step that differs from the unbroken play, with its case."""
        for act, each in zip(acts, seen, strict=True):
            if act.recording < len(self._played):
                played = self._played[act.recording]
                failure = Change(played.label(act.number), "the error", None, each.error)
                change = failure if each.error else played.change_at(act.number, each.answer)
                if change:
                    return act.recording, change
        return None


def _naming(names: Iterable[str]) -> str:
    listed = ", ".join(list(names)[:10])
    return f"Its steps change {listed}. " if listed else ""
