"""The part of a journal that holds the session's newest saved state, and the names of that state's parts."""

from collections.abc import Mapping

from gym_core.parts import ChangedParts, is_part
from gym_core.records import Change, Delete, Put
from gym_core.rollout.history import History
from gym_core.rollout.positions import Positioned

STATE, _REFERENCE = "state", "reference"


class SavedSession:
    def __init__(self, owner: str, records: Mapping[str, bytes], history: History | None = None) -> None:
        self.state = Positioned.from_bytes(records[STATE]) if STATE in records else None
        """With the position of the last step that it includes."""
        self.reference = records[_REFERENCE].decode() if _REFERENCE in records else None
        """The checkpoint in which a server keeps the state, if that only refers to it."""
        self.parts = set(filter(is_part, records))
        self._owner = owner
        if history and self.state and not self.state.body:  # Otherwise a checkpoint has saved it between steps.
            self.state = self.state._replace(body=history.kept[self.state.position].state or b"")

    def includes(self, position: int) -> bool:
        return self.state is not None and position <= self.state.position

    def save(self, state: Positioned, *, is_in_history: bool = False, reference: str | None = None) -> list[Change]:
        stored = Positioned(state.position) if is_in_history else state
        changes: list[Change] = [Put(self._owner, STATE, stored.to_bytes())]
        if reference:
            changes.append(Put(self._owner, _REFERENCE, reference.encode()))
        elif self.reference:
            changes.append(Delete(self._owner, _REFERENCE))
        self.state, self.reference = state, reference
        return changes

    def save_parts(self, changed: ChangedParts) -> list[Change]:
        """Write them together with the record of the step that changed them."""
        changes: list[Change] = []
        for name, content in changed.items():
            if not is_part(name):
                raise ValueError(f"{name!r:.60} is not the name of a part")
            if content is None:
                self.parts.discard(name)
                changes.append(Delete(self._owner, name))
            else:
                self.parts.add(name)
                changes.append(Put(self._owner, name, content))
        return changes

    def drop(self) -> list[Change]:
        self.state = self.reference = None
        return [
            Delete(self._owner, STATE),
            Delete(self._owner, _REFERENCE),
            *self.save_parts(dict.fromkeys(self.parts)),
        ]
