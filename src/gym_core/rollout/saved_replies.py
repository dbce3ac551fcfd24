"""The part of a journal that holds its finished steps: the reply of each, and the tokens of a model call.

A reply that the loop has been given is not needed again until that attempt ends badly. Meanwhile only the store has it.
"""

from collections.abc import Iterator, Mapping

from attrs import define

from gym_core import strict_json
from gym_core.capture.call import Call
from gym_core.capture.tree import CallTree
from gym_core.records import Delete, Place, Put
from gym_core.rollout.history import History, Kept
from gym_core.rollout.positions import Positioned
from gym_core.rollout.step import Step

STEP = "step/"


@define(weakref_slot=False)
class _Saved:
    position: int
    reply: bytes | None
    """None while it is put away."""
    call: Call | None


class SavedReplies:
    """It iterates over the steps, in journal order."""

    def __init__(self, owner: str, records: Mapping[str, bytes], history: History | None = None) -> None:
        self.tree = CallTree()
        self._owner = owner
        self._history = history
        self._saved: dict[Step, _Saved] = {}
        stored = {slot: Positioned.from_bytes(record) for slot, record in records.items() if slot.startswith(STEP)}
        for slot, (position, body) in sorted(stored.items(), key=lambda pair: pair[1].position):
            reply, packed = strict_json.split_attachment(history.kept[position].record if history else body)
            self._keep(Step.from_key(slot.removeprefix(STEP)), position, reply, *Call.unpack(packed))

    def __iter__(self) -> Iterator[Step]:
        return iter(self._saved)

    def __contains__(self, step: Step) -> bool:
        return step in self._saved

    def position_of(self, step: Step) -> int:
        return self._saved[step].position

    def session_positions(self) -> list[int]:
        return [saved.position for step, saved in self._saved.items() if step.kind.in_session]

    def reply_to(self, step: Step) -> bytes:
        reply = self._saved[step].reply
        assert reply is not None, "replies are recalled before they are used again"
        return reply

    def call_of(self, step: Step) -> Call | None:
        return self._saved[step].call if step in self._saved else None

    def add(self, step: Step, position: int, reply: bytes, call: Call | None) -> tuple[bytes, Put]:
        """The step's whole record, for a history, and the change that stores it here."""
        assert step not in self._saved
        self._keep(step, position, reply, call)
        record = strict_json.with_attachment(reply, call.pack() if call else b"")
        stored = Positioned(position, b"" if self._history else record)
        return record, Put(self._owner, STEP + step.key, stored.to_bytes())

    def put_away(self, step: Step) -> None:
        if saved := self._saved.get(step):
            saved.reply = None

    def put_away_at(self) -> dict[Step, Place]:
        """Where the store has the replies that are put away."""
        positions = {step: saved.position for step, saved in self._saved.items() if saved.reply is None}
        if self._history:
            return {step: self._history.place_of_step(position) for step, position in positions.items()}
        return {step: (self._owner, STEP + step.key) for step in positions}

    def recall(self, step: Step, stored: bytes) -> None:
        record = Kept.from_bytes(stored).record if self._history else Positioned.from_bytes(stored).body
        self._saved[step].reply, _ = strict_json.split_attachment(record)

    def drop(self, step: Step) -> Delete:
        del self._saved[step]
        return Delete(self._owner, STEP + step.key)

    def _keep(self, step: Step, position: int, reply: bytes, call: Call | None = None) -> None:
        if call:
            self.tree.add(call)
        self._saved[step] = _Saved(position, reply, call)
