"""How often the process has died in each step of a rollout.

A step that kills the process would do so on every resume. So a rollout that was resumed notes each step before it
runs, and takes the note back afterwards: one that is still there at the next start counts a death. A preemption
leaves notes too, which is why it takes several, and why the last are counted with the step running alone.
"""

from collections.abc import Mapping

from gym_core.rollout.records import Change, Delete, Put

_SLOT = "running/"
_ALONE_FROM, MOST_DEATHS = 2, 4


class Deaths:
    def __init__(self, owner: str, records: Mapping[str, bytes]) -> None:
        self._owner = owner
        self._counts = {slot.removeprefix(_SLOT): int(n) for slot, n in records.items() if slot.startswith(_SLOT)}

    def must_run_alone(self, step: str) -> bool:
        return self._counts.get(step, 0) >= _ALONE_FROM

    def is_fatal(self, step: str) -> bool:
        return self._counts.get(step, 0) >= MOST_DEATHS

    def begin(self, step: str) -> list[Change]:
        return [Put(self._owner, _SLOT + step, b"%d" % (self._counts.get(step, 0) + 1))]

    def survived(self, step: str) -> list[Change]:
        self._counts.pop(step, None)
        return [Delete(self._owner, _SLOT + step)]
