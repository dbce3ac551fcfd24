"""All the steps that a rollout has ever saved, kept so that it can be forked.

A journal forgets: it has only the newest state, and a result replaces its steps. With `keep_steps`, each step goes into
the rollout's *history* instead, under a position that is never used again, with the state after it and the parts that
it changed. The journal's own record is then only that position. The history also notes which steps came before each
model call, which is a *turn*.

Nothing in a history changes but those notes. So a fork is a list of positions, and its members' journals point into
their ancestors' histories. However large a state is, it is stored once.
"""

import base64
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from attrs import define, field

from gym_core import strict_json
from gym_core.parts import SHARED, ChangedParts
from gym_core.records import Change, Delete, Place, Put
from gym_core.rollout.forks import Ancestor, Fork, check_turn
from gym_core.rollout.outcome import split_rollout_id
from gym_core.rollout.step import Step

_KEPT, _TURN, _TURNS, _CHANGES = "kept/", "turn/", "turns", "changes/"
_SIZES = struct.Struct("<Ii")  # Of the step's key, and of the state, which is -1 for none.

Records = Mapping[str, bytes]


def name_of(submission: int, rollout_id: str) -> str:
    """A history may outlive its group, whose id another one can then take."""
    return f"{submission}/{rollout_id}"


def group_of(name: str) -> tuple[str, int]:
    """Its id and its submission."""
    submission, _, rollout_id = name.partition("/")
    return split_rollout_id(rollout_id)[0], int(submission)


def owner_of(name: str) -> str:
    return f"history/{name}"


def deletion_of(name: str) -> list[Change]:
    return [Delete(owner_of(name)), Delete(_parts_owner_of(name))]


def parts_owners_in(changes: Iterable[Change]) -> list[str]:
    return [change.owner for change in changes if change.owner.startswith(_parts_owner_of(""))]


def loss_of_turns(name: str) -> Change:
    """For a rollout that starts over. Its steps stay, since forks may point to them."""
    return Delete(owner_of(name), _TURNS)


def _parts_owner_of(name: str) -> str:
    """Parts may be large, so they are read only to restore a session."""
    return f"history-parts/{name}"


class Kept(NamedTuple):
    step: Step
    record: bytes
    """The reply, and the tokens of a model call."""
    state: bytes | None

    def to_bytes(self) -> bytes:
        key = self.step.key.encode()
        sizes = _SIZES.pack(len(key), -1 if self.state is None else len(self.state))
        return b"".join([sizes, key, self.state or b"", self.record])

    @classmethod
    def from_bytes(cls, body: bytes) -> Self:
        key_size, state_size = _SIZES.unpack_from(body)
        key_end = _SIZES.size + key_size
        state_end = key_end + max(state_size, 0)
        step = Step.from_key(body[_SIZES.size : key_end].decode())
        return cls(step, body[state_end:], None if state_size < 0 else body[key_end:state_end])


class Turn(NamedTuple):
    step: str
    """The key of its model call."""
    positions: list[int]
    """Of the steps that were taken since the turn before."""


@define
class History:
    """What a journal needs of one. It is plain data, and holds no step that the journal does not."""

    name: str
    fork: Fork | None
    next_position: int
    turns: list[Turn]
    kept: dict[int, Kept] = field(factory=dict)
    """By position. The journal takes what it needs, and empties it."""

    @classmethod
    def load(cls, name: str, fork: Fork | None, records: Sequence[Records]) -> Self:
        """`records` are those of the `owners_for` it."""
        *inherited, own = records
        kept: dict[int, Kept] = {}
        start = 0
        for ancestor, theirs in zip(fork.ancestors if fork else (), inherited, strict=True):
            kept |= {position: each for position, each in _kept_in(theirs) if start <= position < ancestor.end}
            start = ancestor.end
        kept |= _kept_in(own)
        return cls(name, fork, max(start, max(kept, default=-1) + 1), _turns_in(own), kept)

    def keep(self, position: int, kept: Kept, changed: ChangedParts) -> list[Change]:
        changes: list[Change] = [Put(owner_of(self.name), f"{_KEPT}{position}", kept.to_bytes())]
        if changed:
            owner = _parts_owner_of(self.name)
            listed = {name: _listed(name, content) for name, content in changed.items()}
            changes.append(Put(owner, f"{_CHANGES}{position}", strict_json.dumps(listed)))
            changes += [Put(owner, name, body) for name, body in changed.items() if body and name.startswith(SHARED)]
        return changes

    def note_turn(self, number: int, turn: Turn) -> list[Change]:
        """A recovery goes through the same turns, and writes nothing. A new turn drops all later ones."""
        if self.turns[number : number + 1] == [turn]:
            return []
        self.turns[number:] = [turn]
        return [Put(owner_of(self.name), f"{_TURN}{number}", strict_json.dumps([*turn])), *self.end_at(number + 1)]

    def end_at(self, turns: int) -> list[Change]:
        del self.turns[turns:]
        return [Put(owner_of(self.name), _TURNS, b"%d" % turns)]

    def place_of_step(self, position: int) -> Place:
        return owner_of(self._name_at(position)), f"{_KEPT}{position}"

    def places_of_parts(self, positions: Iterable[int]) -> list[Place]:
        """Of what each of these steps has changed, if it changed anything."""
        return [(_parts_owner_of(self._name_at(position)), f"{_CHANGES}{position}") for position in positions]

    def _name_at(self, position: int) -> str:
        """Of the history that has this step: an ancestor's, or this one."""
        ancestors = self.fork.ancestors if self.fork else []
        return next((each.history for each in ancestors if position < each.end), self.name)


def owners_for(name: str, fork: Fork | None) -> list[str]:
    return [*(owner_of(each.history) for each in (fork.ancestors if fork else ())), owner_of(name)]


def fork_at(turn: int, name: str, records: Records, own_fork: Fork | None, *, uses_state: bool) -> Fork:
    """From the history `name`, whose rollout may be a member of a fork itself."""
    rollout_id, turns = name.partition("/")[2], _turns_in(records)
    check_turn(rollout_id, turn, len(turns))
    positions = [position for each in turns[: turn + 1] for position in each.positions]
    end = max(positions, default=-1) + 1
    ancestors, start = [], 0
    for ancestor in (*(own_fork.ancestors if own_fork else ()), Ancestor(name, end)):
        if start < end:  # Otherwise the prefix lies wholly in earlier ones.
            ancestors.append(Ancestor(ancestor.history, min(ancestor.end, end)))
        start = ancestor.end
    return Fork(
        parent=rollout_id,
        turn=turn,
        session_group=own_fork.session_group if own_fork else split_rollout_id(rollout_id)[0],
        ancestors=ancestors,
        positions=positions,
        step=turns[turn].step,
        parent_history=name,
        uses_state=uses_state,
    )


def parts_after(changes: Iterable[bytes]) -> dict[str, bytes]:
    """From the records at `places_of_parts`, in order. Shared parts come without their contents."""
    return {name: base64.b64decode(text) for name, text in _added_up(changes).items() if text is not None}


def parts_changed_by(changes: Iterable[bytes]) -> dict[str, bytes]:
    """From only the later ones of those records. A removed part is empty, and shared ones are left out."""
    listed = _added_up(changes).items()
    return {name: base64.b64decode(text or "") for name, text in listed if not name.startswith(SHARED)}


def _added_up(changes: Iterable[bytes]) -> dict[str, str | None]:
    listed: dict[str, str | None] = {}
    for record in changes:
        listed |= strict_json.loads(record)
    return listed


def _listed(name: str, content: bytes | None) -> str | None:
    if content is None:
        return None
    return "" if name.startswith(SHARED) else base64.b64encode(content).decode()


def _kept_in(records: Records) -> Iterable[tuple[int, Kept]]:
    slots = (slot for slot in records if slot.startswith(_KEPT))
    return [(int(slot.removeprefix(_KEPT)), Kept.from_bytes(records[slot])) for slot in slots]


def _turns_in(records: Records) -> list[Turn]:
    return [Turn(*strict_json.loads(records[f"{_TURN}{turn}"])) for turn in range(int(records.get(_TURNS, b"0")))]
