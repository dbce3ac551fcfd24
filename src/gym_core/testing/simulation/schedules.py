"""Whole runs: one for each seed, or every order of a small one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from attrs import evolve

from gym_core.errors import InputError
from gym_core.testing.simulation.backends import Model, Resources
from gym_core.testing.simulation.host import Cluster, Disk, Host
from gym_core.testing.simulation.loops import Agent, Environment
from gym_core.testing.simulation.promises import Broken, require
from gym_core.testing.simulation.trainer import Trainer, Training
from gym_core.testing.simulation.world import Choose, Faults, Party, Process, World, seeded

_SERVERS: dict[str, type[Host]] = {each.kind: each for each in (Environment, Model, Agent, Resources)}
_RECOVERY_SECONDS = 3000.0
_MOST_SKEW_SECONDS = 3.0
_TRACE_LINES = 150


def simulate(seed: int) -> list[str]:
    """Run the schedule that `seed` stands for, and return its trace. A broken promise raises `AssertionError`."""
    if not isinstance(seed, int):
        raise InputError(f"The seed is {seed!r}. Give a whole number.")
    run = _Run(seeded(seed), is_timed=True)
    with run.reported(f"gym_core.testing.simulate({seed})"):
        run.play(run.storm)
    return run.trace()


def explore() -> int:
    """Run every order of one rollout and one checkpoint, each with a crash and a restore. Returns their number."""
    path: list[list[int]] = []  # Each choice made so far, and how many there were to choose from.
    count = 0
    while True:
        depth = 0

        def choose(options: int) -> int:
            nonlocal depth
            if (depth := depth + 1) > len(path):
                path.append([0, options])
            return path[depth - 1][0]

        run, count = _Run(choose, is_timed=False), count + 1
        with run.reported(f"Order {count} of gym_core.testing.explore()"):
            run.play(run.one_checkpoint)
        while path and path[-1][0] + 1 == path[-1][1]:
            path.pop()
        if not path:
            return count
        path[-1][0] += 1


class _Run:
    def __init__(self, choose: Choose, *, is_timed: bool) -> None:
        self._world, self._fate = World(choose, is_timed=is_timed), Party("fate")
        rollouts, turns = (1 + choose(3), 1 + choose(3)) if is_timed else (1, 1)
        self._cluster, self._training = Cluster(self._world, turns), Training(list("xyz"[:rollouts]))
        self._has_skew = is_timed and self._world.chance(300)
        for kind, server in _SERVERS.items():
            self._cluster.servers[kind] = server(self._cluster, Disk(), self._skew())
        self._trainer = Trainer(self._cluster, self._training, self._skew())

    def play(self, troubles: Callable[[], Process[None]]) -> None:
        ending = self._world.spawn(self._fate, self._troubles_and_then_calm(troubles))
        while not ending.is_done:
            require(self._world.step(), "Progress", "every process waits for another")

    def storm(self) -> Process[None]:
        """Each seed turns on its own few kinds of fault, since all at once would hide the rare ones."""
        world = self._world
        rates = {"loss": 20, "duplicate": 60, "delay": 20, "slow_tool": 200, "bad_record": 100}
        world.faults = Faults(**{name: rate for name, rate in rates.items() if world.chance(300)})
        if world.chance(200):  # Marks matter only where a retired attempt's requests come late.
            world.faults = evolve(world.faults, giving_up=600, delay=200)
        kinds = (self._crash_one, self._crash_all, self._crash_trainer, self._replace_trainer)
        happenings = [self._save, self._save_and_wait, *(kind for kind in kinds if world.chance(500))]
        for _ in range(2 + world.choose(8)):
            yield from world.take((0.3, 3.0, 3.0, 15.0)[world.choose(4)])
            yield from happenings[world.choose(len(happenings))]()
            if self._trainer.has_failed:
                yield from self._crash_trainer()
        world.faults = Faults()

    def one_checkpoint(self) -> Process[None]:
        yield from self._save_and_wait()
        self._world.choose = lambda options: 0
        yield from self._crash_all()

    def trace(self) -> list[str]:
        return [f"{now:8.3f}  {party:<12} {text}" for now, party, text in self._world.trace]

    @contextmanager
    def reported(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, Broken) else repr(error)
            raise Broken("\n".join([*self.trace()[-_TRACE_LINES:], f"{name}: {cause}"])) from error
        finally:
            self._world.close()

    def _troubles_and_then_calm(self, troubles: Callable[[], Process[None]]) -> Process[None]:
        yield from troubles()
        self._world.note(self._fate, "faults stop")
        deadline, servers = self._world.now + _RECOVERY_SECONDS, self._cluster.servers

        def is_over() -> bool:
            has_ended = len(self._trainer.ended) == len(self._training.rollout_ids)
            return has_ended and all(each.party.is_alive and each.gate.is_open for each in servers.values())

        while not is_over():
            stuck = sorted(set(self._training.rollout_ids) - self._trainer.ended) or "a checkpoint"
            require(self._world.now < deadline, "Progress", f"faults have stopped, and {stuck} will not end")
            yield from self._world.until(lambda: is_over() or self._trainer.has_failed, deadline - self._world.now)
            if self._trainer.has_failed:
                yield from self._world.sleep(10.0)
                yield from self._crash_trainer()

    def _save(self) -> Process[None]:
        self._world.spawn(self._trainer.party, self._trainer.save())
        yield from ()

    def _save_and_wait(self) -> Process[None]:
        saving = self._world.spawn(self._trainer.party, self._trainer.save())
        yield from self._world.until(lambda: saving.is_done or self._trainer.has_failed, 100.0)

    def _crash_one(self) -> Process[None]:
        self._crash(kind := list(_SERVERS)[self._world.choose(len(_SERVERS))])
        yield from self._world.take(3.0)
        self._restart(kind)

    def _crash_all(self) -> Process[None]:
        for kind in _SERVERS:
            self._crash(kind)
            self._restart(kind)
        yield from self._crash_trainer()

    def _crash_trainer(self) -> Process[None]:
        self._world.kill(self._trainer.party)
        yield from self._replace_trainer()

    def _replace_trainer(self) -> Process[None]:
        """The old one runs on, as on a node that was given up for dead."""
        is_stale = self._trainer.party.is_alive
        self._world.disturbs(1000, self._trainer.party, "it is replaced, and runs on" if is_stale else "it is killed")
        self._trainer = Trainer(self._cluster, self._training, self._skew())
        yield from ()

    def _crash(self, kind: str) -> None:
        server = self._cluster.servers[kind]
        self._world.disturbs(1000, server.party, "it is killed")
        self._world.kill(server.party)
        server.disk.crash(self._world.choose)

    def _restart(self, kind: str) -> None:
        self._world.disturbances += 1
        self._cluster.servers[kind] = _SERVERS[kind](self._cluster, self._cluster.servers[kind].disk, self._skew())

    def _skew(self) -> float:
        return _MOST_SKEW_SECONDS * (self._world.choose(201) / 100 - 1) if self._has_skew else 0.0
