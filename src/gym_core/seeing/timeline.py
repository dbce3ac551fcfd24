"""When a run was alive. Each of its processes notes its start, its progress and, unless it is killed, its end."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError


class Note(BaseModel):
    """One line of `OUT_timeline.jsonl`."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)

    event: Literal["start", "progress", "stop", "end"]
    time: float
    total: int
    finished: int
    failed: int
    running: int
    reused_turns: int

    @property
    def ended(self) -> int:
        return self.finished + self.failed


class ProcessHistory(NamedTuple):
    """One process."""

    notes: list[Note]
    ending: str
    """`ended`, `stopped`, `killed` or `running`."""


def histories_in(lines: Iterable[Any], *, live_since: float) -> list[ProcessHistory]:
    """A line that a kill has cut short is passed over. A live process has noted nothing while it loads."""
    histories: list[list[Note]] = []
    for line in lines:
        with suppress(ValidationError):
            note = Note.model_validate(line)
            if note.event == "start" or not histories:
                histories.append([])
            histories[-1].append(note)
    endings = {"end": "ended", "stop": "stopped"}
    live = histories[-1] if histories and histories[-1][-1].time >= live_since else None
    return [
        ProcessHistory(notes, endings.get(notes[-1].event, "running" if notes is live else "killed"))
        for notes in histories
    ]


def seconds_to_next_note(seconds_alive: float) -> float:
    """A week's run writes some ten thousand lines."""
    return min(max(seconds_alive / 100, 0.5), 60)
