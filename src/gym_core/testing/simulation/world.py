"""Tasks, time and messages. Every choice comes from one `choose` function, so a run can be repeated."""

import math
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from attrs import define, field, frozen

from gym_core.errors import CheckpointError, GymError

_T = TypeVar("_T")

Choose = Callable[[int], int]
"""One of `range(n)`."""


class Wait(NamedTuple):
    condition: Callable[[], object] | None
    until: float
    is_event: bool = False
    """Something on its way, which others may overtake."""


Process = Generator[Wait, None, _T]


class Lost(CheckpointError):
    """No reply came."""


@frozen(kw_only=True)
class Faults:
    """How often in a thousand each thing goes wrong."""

    loss: int = 0
    duplicate: int = 0
    delay: int = 0
    slow_tool: int = 0
    bad_record: int = 0
    giving_up: int = 0


@define(eq=False)
class Party:
    """One life of one process."""

    name: str
    skew: float = 0.0
    is_alive: bool = True


@define(eq=False)
class Task:
    party: Party
    process: Process[Any]
    wait: Wait = field(default=Wait(None, 0.0))
    is_done: bool = False
    outcome: Any = None


def seeded(seed: int) -> Choose:
    """SplitMix64, since the standard generator's sequence may change between versions."""
    state, mask = seed, 2**64 - 1

    def choose(count: int) -> int:
        nonlocal state
        mixed = state = (state + 0x9E3779B97F4A7C15) & mask
        mixed = ((mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9) & mask
        mixed = ((mixed ^ (mixed >> 27)) * 0x94D049BB133111EB) & mask
        return (mixed ^ (mixed >> 31)) % count

    return choose


class World:
    def __init__(self, choose: Choose, *, is_timed: bool = True) -> None:
        """Where it is not timed, nothing takes time, and the only choice is which event comes next."""
        self.choose, self.is_timed, self.faults = choose, is_timed, Faults()
        self.now = 0.0
        self.disturbances = 0
        self.trace: list[tuple[float, str, str]] = []
        self._tasks: list[Task] = []
        self._serial = 0

    def note(self, party: Party, text: str) -> None:
        self.trace.append((self.now, party.name, text))

    def unique(self) -> int:
        self._serial += 1
        return self._serial

    def chance(self, in_a_thousand: int) -> bool:
        return in_a_thousand > 0 and self.choose(1000) < in_a_thousand

    def disturbs(self, in_a_thousand: int, party: Party, what: str) -> bool:
        if happens := self.chance(in_a_thousand):
            self.disturbances += 1
            self.note(party, f"FAULT: {what}")
        return happens

    def spawn(self, party: Party, process: Process[Any]) -> Task:
        self._tasks.append(task := Task(party, process))
        return task

    def cancel(self, task: Task | None) -> None:
        if task and not task.is_done:
            self._end(task, Lost("It was cancelled."))
            task.process.close()

    def kill(self, party: Party) -> None:
        party.is_alive = False
        for task in [task for task in self._tasks if task.party is party]:
            self.cancel(task)

    def until(self, condition: Callable[[], object], seconds: float = math.inf) -> Process[bool]:
        deadline = self.now + seconds
        while not condition():
            if self.now >= deadline:
                return False
            yield Wait(condition, deadline)
        return True

    def sleep(self, seconds: float) -> Process[None]:
        yield Wait(None, self.now + seconds)

    def take(self, most: float, *, is_event: bool = True) -> Process[None]:
        """Spend up to `most` seconds."""
        yield Wait(None, self.now + (most * self.choose(1000) / 1000 if self.is_timed else 0), is_event)

    def result_of(self, task: Task, seconds: float = math.inf) -> Process[Any]:
        if not (yield from self.until(lambda: task.is_done, seconds)):
            raise Lost(f"No reply came in {seconds:.0f} s.")
        if isinstance(task.outcome, Exception):
            raise task.outcome
        return task.outcome

    def call(
        self,
        caller: Party,
        what: str,
        reach: Callable[[], tuple[Party, Process[_T]]],
        seconds: float,
        *,
        may_repeat: bool = True,
        is_event: bool = True,
    ) -> Process[_T]:
        """`reach` gives whoever listens when the request arrives, and its handler. That outlives the caller."""
        network = Party("network")

        def travel(leg: str, is_event: bool) -> Process[None]:
            is_late = self.disturbs(self.faults.delay, caller, f"the {leg} {what} is delayed")
            yield from self.take((4.0, 4.0, 60.0)[self.choose(3)] if is_late else 0.05, is_event=is_event)
            if self.disturbs(self.faults.loss, caller, f"the {leg} {what} is lost"):
                raise Lost("The connection broke.")

        def exchange() -> Process[Any]:
            yield from travel("request", is_event)
            server, handler = reach()
            if not server.is_alive:
                raise Lost(f"{server.name} is down.")
            self.note(server, f"{what}, from {caller.name}")
            handling = self.spawn(server, handler)
            yield from self.until(lambda: handling.is_done)
            if isinstance(handling.outcome, Exception):
                self.note(server, f"{what} is refused: {handling.outcome}")
            yield from travel("reply to", False)
            return (yield from self.result_of(handling))

        if may_repeat and self.disturbs(self.faults.duplicate, caller, f"{what} is sent twice"):
            self.spawn(network, exchange())
        reply: _T = yield from self.result_of(self.spawn(network, exchange()), seconds)
        return reply

    def step(self) -> bool:
        """Run one task up to its next wait. False if none can ever run again."""
        while not (ready := [task for task in self._tasks if self._is_ready(task.wait)]):
            self.now = min((task.wait.until for task in self._tasks), default=math.inf)
            if self.now == math.inf:
                return False
        if not self.is_timed:
            ready = [task for task in ready if not task.wait.is_event][:1] or ready
        task = ready[self.choose(len(ready)) if ready[1:] else 0]
        try:
            task.wait = next(task.process)
        except StopIteration as end:
            self._end(task, end.value)
        except GymError as error:
            self._end(task, error)
        return True

    def close(self) -> None:
        for task in list(self._tasks):
            self.kill(task.party)

    def _is_ready(self, wait: Wait) -> bool:
        try:
            return wait.until <= self.now or bool(wait.condition and wait.condition())
        except GymError:  # The task meets the same refusal when it looks.
            return True

    def _end(self, task: Task, outcome: Any) -> None:
        task.is_done, task.outcome = True, outcome
        self._tasks.remove(task)
