"""One runner's access to the gate and the journal."""

from collections.abc import Awaitable, Iterable

from gym_adapters.by_reference import ByReference
from gym_adapters.control.host import ParticipantHost
from gym_adapters.storage.store import Commit, Store
from gym_core import Entry, StaleAttemptError, StepType
from gym_core.checkpoint.gate import RunningStep
from gym_core.records import Change


class Seat(ByReference):
    entry: Entry

    def __init__(self, host: ParticipantHost, store: Store) -> None:
        self.last_step = "seed"
        self.has_acted = False
        """Whether a step has begun that may have changed a session."""
        self._host = host
        self._store = store
        self._is_vacated = False
        self._steps: dict[int, RunningStep | None] = {}

    def vacate(self) -> None:
        """From now on the runner changes nothing, wherever it is."""
        self._is_vacated = True
        for ticket in list(self._steps):
            self.end_step(ticket)

    def write(self, changes: Iterable[Change]) -> Commit:
        if self._is_vacated or self._host.is_interrupted:
            raise StaleAttemptError(f"{self.entry.capture_key} was stopped.")
        return self._store.write(changes)

    def begin_step(self, ticket: int, name: str, step_type: StepType) -> Awaitable[None]:
        self._steps[ticket], self.last_step = None, name  # At once, since over a link `end_step` can overtake the rest.
        return self._begin(ticket, name, step_type)

    def end_step(self, ticket: int) -> None:
        if step := self._steps.pop(ticket, None):
            self._host.end_step(step)

    async def wait_until_open(self) -> None:
        await self._host.until(lambda: self._is_vacated or not self._host.gate.holds_still(self.entry))

    def mark_restart(self) -> None:
        self.entry.restart = True

    async def _begin(self, ticket: int, name: str, step_type: StepType) -> None:
        await self._host.until(lambda: self._host.gate.may_go_on(self.entry))
        if self._is_vacated or ticket not in self._steps:
            raise StaleAttemptError(f"{self.entry.capture_key} was stopped.")
        self._steps[ticket] = self._host.gate.begin_step(self.entry, name, step_type)
        self.has_acted |= step_type is StepType.WAIT
