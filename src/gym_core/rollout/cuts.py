"""The part of a journal that holds what its running model calls have generated so far."""

from collections.abc import Mapping

from gym_core.capture.call import Call
from gym_core.capture.draft import Draft
from gym_core.records import Change, Delete, Put
from gym_core.rollout.step import Step

CUT = "cut/"


class Cuts:
    def __init__(self, owner: str, records: Mapping[str, bytes]) -> None:
        self._owner = owner
        self._cuts: dict[Step, list[Call]] = {}
        slots = (slot.removeprefix(CUT).rpartition("/") for slot in records if slot.startswith(CUT))
        for key, _, index in sorted(slots, key=lambda parts: int(parts[2])):
            self._cuts.setdefault(Step.from_key(key), []).extend(Call.unpack(records[f"{CUT}{key}/{index}"]))

    def of(self, step: Step) -> list[Call]:
        return self._cuts.get(step, [])

    def save(self, step: Step, draft: Draft) -> list[Change]:
        """What the draft has gained since its last cut. Its first cut replaces those of any earlier draft."""
        if (cut := draft.cut()) is None:
            return []
        changes = self.drop(step) if draft.cuts == 1 else []
        cuts = self._cuts.setdefault(step, [])
        cuts.append(cut)
        return [*changes, Put(self._owner, f"{CUT}{step.key}/{len(cuts) - 1}", cut.pack())]

    def drop(self, step: Step) -> list[Change]:
        if step not in self._cuts:
            return []
        return [Delete(self._owner, f"{CUT}{step.key}/{index}") for index in range(len(self._cuts.pop(step)))]
