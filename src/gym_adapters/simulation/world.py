"""Virtual time, and the processes that share it.

The world is an asyncio loop that never waits: when nothing is ready, its clock jumps to the next timer. Every choice
comes from one seeded generator, so a schedule repeats. A party is one life of one process, and owns the tasks that it
starts. A kill cuts it off from the disk and the network and then cancels those, so that its cleanup changes nothing.
"""

import asyncio
import itertools
import random
import selectors
from collections.abc import Callable, Coroutine
from contextvars import ContextVar, copy_context
from typing import Any

from attrs import define, field

_CHANCES = {"slow disk": 0.1, "slow model": 0.4, "slow tool": 0.25, "lost": 0.02, "delayed": 0.04, "repeated": 0.1}


@define
class Party:
    name: str
    clock_skew: float = 0.0
    is_alive: bool = True
    is_replaced: bool = False
    tasks: set[asyncio.Task[Any]] = field(factory=set)


current_party: ContextVar[Party] = ContextVar("current_party")


class Numbered:
    """Tasks and cancel scopes are cancelled in the order of a set, which must not depend on their addresses."""

    numbers = itertools.count()

    def __init__(self, *args: Any, **options: Any) -> None:
        self._number = next(Numbered.numbers)
        super().__init__(*args, **options)

    def __hash__(self) -> int:
        return self._number


class _NumberedTask(Numbered, asyncio.Task[Any]): ...


class _Clock(selectors.SelectSelector):
    """The loop calls `select` once in each turn, with the time until its next timer."""

    now, turns, _busy_turns = 0.0, 0, 0
    alarm: tuple[Callable[[], object], asyncio.Future[None]] | None = None

    def select(self, timeout: float | None = None) -> list[Any]:
        self.turns += 1
        self._busy_turns = 0 if timeout else self._busy_turns + 1
        if self.alarm and self.alarm[0]():
            settle(self.alarm[1], None)
            self.alarm = None
        else:  # Code that spins until a deadline must get there.
            self.now += timeout or (0.01 if self._busy_turns > 200 else 1e-6)
        return []


class World(asyncio.SelectorEventLoop):
    def __init__(self, seed: int, hazards: tuple[str, ...]) -> None:
        self.clock, self.rng, self.hazards = _Clock(), random.Random(str(seed)), hazards
        super().__init__(self.clock)
        Numbered.numbers = itertools.count()
        self.trace: list[str] = []
        self.outages: dict[str, tuple[str, float]] = {}  # By engine: how it is away, and until when.
        self.is_harmed = False  # By a fault that may cost an attempt or a checkpoint, such as a lost message.
        self.parties: list[Party] = []

    def time(self) -> float:
        return self.clock.now

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = _NumberedTask(coro, loop=self, **options)
        owner = (options.get("context") or copy_context())[current_party]
        owner.tasks.add(task)
        task.add_done_callback(owner.tasks.remove)
        return task

    def note(self, text: str) -> None:
        self.trace.append(f"{self.clock.now:8.3f}  {current_party.get().name:<12} {text}")

    def strikes(self, hazard: str, where: str = "") -> bool:
        if hazard not in self.hazards or self.rng.random() >= _CHANCES[hazard]:
            return False
        self.note(f"FAULT: {hazard} {where}")
        self.is_harmed |= hazard in ("lost", "delayed", "repeated")
        return True

    def when(self, is_due: Callable[[], object]) -> asyncio.Future[None]:
        """For one waiter at a time. It is asked in each turn, so a trouble can fall between any two awaits."""
        self.clock.alarm = is_due, self.create_future()
        return self.clock.alarm[1]

    def new_party(self, name: str) -> Party:
        self.parties.append(Party(name, clock_skew=self.rng.uniform(-0.5, 0.5)))
        return self.parties[-1]

    def spawn(self, owner: Party, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        context = copy_context()
        context.run(current_party.set, owner)
        return self.create_task(work, context=context)

    def kill(self, victim: Party) -> None:
        victim.is_alive = False
        for task in victim.tasks:
            if getattr(task.get_coro(), "cr_suspended", True):  # One that has not begun would be left unawaited.
                task.cancel()
        if victim.tasks:  # Cleanups wait again, and start tasks of their own.
            self.call_soon(self.kill, victim)

    def in_thread(self, work: Callable[[], Any], on_abandoned: object) -> asyncio.Future[Any]:
        """All of the work happens at one moment, a little later, even if the caller has been cancelled by then."""
        owner, done = current_party.get(), self.create_future()

        def run() -> None:
            try:
                if owner.is_alive:
                    settle(done, work())
            except Exception as error:
                settle(done, error)

        self.call_later(self.rng.uniform(0, 0.2 if self.strikes("slow disk") else 0.004), run)
        return done


def settle(future: asyncio.Future[Any], outcome: object) -> None:
    if not future.done():
        finish: Callable[[Any], None] = future.set_exception if isinstance(outcome, Exception) else future.set_result
        finish(outcome)
