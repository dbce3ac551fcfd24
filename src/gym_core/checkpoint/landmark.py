"""Whether a run's journal or its newest checkpoint is further along.

A journal is usually ahead. But a job may come back to its old disk after another machine has gone on from the
checkpoints. So before each checkpoint the journal notes its name and the run's progress, and the copy has that too.
"""

from typing import NamedTuple, Self

from gym_core import strict_json
from gym_core.records import Put

OWNER, SLOT = "run", "landmark"


class Landmark(NamedTuple):
    checkpoint: str
    finished: int

    @classmethod
    def from_record(cls, record: bytes | None) -> Self | None:
        return cls(*strict_json.loads(record)) if record else None

    def record(self) -> Put:
        return Put(OWNER, SLOT, strict_json.dumps(list(self)))

    def has_overtaken(self, own: "Landmark | None", finished_here: int) -> bool:
        """Of a checkpoint. Names sort by time."""
        return own is not None and self.checkpoint > own.checkpoint and self.finished > finished_here
