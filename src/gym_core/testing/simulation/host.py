"""One life of a server: a real `Participant`, its store, and the running of its control operations."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

from attrs import define, field

from gym_core.checkpoint import participant
from gym_core.checkpoint.gate import Entry, Request, RunningStep
from gym_core.checkpoint.hooks import Hooks, Work
from gym_core.checkpoint.messages import EXTENDED
from gym_core.checkpoint.participant import Participant
from gym_core.checkpoint.wire import Caller
from gym_core.errors import GymError
from gym_core.records import Change, Delete, Put
from gym_core.strict_json import JsonObject
from gym_core.testing.simulation.promises import Promises, require
from gym_core.testing.simulation.world import Party, Process, World

START = 1_800_000_000.0
LEASE_GRACE = 40.0

_LEAST_SECONDS = 0.001  # A hook that needs no time runs even past its deadline.


class Disk:
    """A journal store. A crash keeps the synced writes, and any number of the later ones in order."""

    def __init__(self) -> None:
        self._synced: dict[str, dict[str, bytes]] = {}
        self._visible: dict[str, dict[str, bytes]] = {}
        self._unsynced: list[list[Change]] = []

    def write(self, changes: Iterable[Change]) -> None:
        self._unsynced.append(batch := list(changes))
        _apply(self._visible, batch)

    def read(self, owner: str) -> dict[str, bytes]:
        return dict(self._visible.get(owner, {}))

    def owners(self) -> list[str]:
        return list(self._visible)

    def sync(self) -> None:
        for batch in self._unsynced:
            _apply(self._synced, batch)
        self._unsynced = []

    def crash(self, choose: Callable[[int], int]) -> None:
        del self._unsynced[choose(len(self._unsynced) + 1) :]
        self.sync()
        self._visible = {owner: dict(slots) for owner, slots in self._synced.items()}


def _apply(records: dict[str, dict[str, bytes]], changes: Iterable[Change]) -> None:
    for change in changes:
        if isinstance(change, Put):
            records.setdefault(change.owner, {})[change.slot] = change.body
        elif change.slot is None:
            records.pop(change.owner, None)
        else:
            records.get(change.owner, {}).pop(change.slot, None)


@define
class Cluster:
    world: World
    turns: int
    promises: Promises = field(factory=Promises)
    servers: dict[str, Any] = field(factory=dict)
    files: dict[str, bytes] = field(factory=dict)

    def ask(self, caller: Party, name: str, method: str, *args: Any, seconds: float = 200.0, **options: bool) -> Any:
        def reach() -> tuple[Party, Process[Any]]:
            return self.servers[name].party, getattr(self.servers[name], method)(*args)

        first = args[0].episode.capture_key if isinstance(args[0], Caller) and args[0].episode else args[0]
        what = f"{method} {first}" if method != "control" else _described(*args)
        return self.world.call(caller, what, reach, seconds, **options)


def _described(route: str, body: JsonObject | None) -> str:
    named = (body or {}).get("episode_ids") or (body or {}).get("rollout_ids") or ()
    scope = [each if isinstance(each, str) else "{rollout_id}#{attempt}".format(**each) for each in named]
    return " ".join([route.removeprefix(EXTENDED), (body or {}).get("checkpoint_id", ""), *scope]).strip()


class Host(Hooks):
    kind: ClassVar[str]

    def __init__(self, cluster: Cluster, disk: Disk, skew: float) -> None:
        self.cluster, self.world, self.promises, self.disk = cluster, cluster.world, cluster.promises, disk
        self.party = Party(self.kind, skew)
        self.gate = Participant(
            self.kind,
            self.kind,
            self,
            clock=lambda: START + self.world.now + skew,
            monotonic=lambda: self.world.now,
            lease_grace=LEASE_GRACE,
        )
        self.gate.recall(disk.read(participant.OWNER))
        self.world.spawn(self.party, self._watch_lease())

    def control(self, route: str, body: JsonObject | None) -> Process[JsonObject]:
        operation, epoch = route.removeprefix(EXTENDED), body["extension"]["epoch"] if body else 0
        is_outdated = body is not None and epoch < self.promises.epoch_of(self.kind)
        if body and not is_outdated and operation in ("forget", "restore", "reset"):
            self.promises.lifting(self.kind, body.get("rollout_ids"))
        exchange = self.gate.control(route, body)
        require(not is_outdated, 6, f"{self.kind} takes a {operation} from a controller that was replaced")
        while exchange.calls:
            exchange.answer((yield from self._do(exchange.calls)))
        if body:
            self.promises.acknowledged(self.kind, operation, body, epoch)
        return exchange.result

    def export(self, entry: Entry, checkpoint_id: str) -> Any:
        if self.world.chance(self.world.faults.bad_record):
            self.promises.unexportable.add(entry.capture_key)
            raise GymError("its state cannot be encoded")
        return self.record_of(entry, checkpoint_id)

    def record_of(self, entry: Entry, checkpoint_id: str) -> JsonObject | None:
        raise NotImplementedError

    def write(self, folder: str, name: str, content: bytes) -> Process[None]:
        yield from self.world.take(0.05, is_event=False)
        self.cluster.files[f"{folder}/{name}"] = content

    def read(self, folder: str, name: str) -> bytes | None:
        return self.cluster.files.get(f"{folder}/{name}")

    def discard(self, rollout_ids: Sequence[str] | None) -> Process[None]:
        owners = [each for each in self.disk.owners() if each != participant.OWNER]
        yield from self.store(
            Delete(each) for each in owners if rollout_ids is None or each.split("/")[1] in rollout_ids
        )

    def remember(self, changes: Sequence[Change]) -> Process[None]:
        return self.store(changes)

    def wait(self, condition: Callable[[], bool], seconds: float) -> Process[bool]:
        return self.world.until(condition, seconds)

    def store(self, changes: Iterable[Change]) -> Process[None]:
        self.disk.write(changes)
        yield from self.world.take(0.02, is_event=False)
        self.disk.sync()

    def admit(self, request: Request, caller: Caller) -> Process[bool]:
        return self.world.until(lambda: self.gate.admits(request, caller))

    @contextmanager
    def step(self, entry: Entry, name: str, step_type: str) -> Iterator[RunningStep]:
        running = self.gate.begin_step(entry, name, step_type)
        try:
            yield running
        finally:
            self.gate.end_step(running)

    def _do(self, round_: list[Work]) -> Process[list[Any]]:
        began, tasks = self.world.now, [self.world.spawn(self.party, _carried_out(work)) for work in round_]
        outcomes = []
        for work, task in zip(round_, tasks, strict=True):
            seconds = math.inf if work.seconds is None else began + work.seconds - self.world.now
            yield from self.world.until(partial(getattr, task, "is_done"), max(seconds, _LEAST_SECONDS))
            outcomes.append(task.outcome if task.is_done else TimeoutError())
            self.world.cancel(task)
        return outcomes

    def _watch_lease(self) -> Process[None]:
        while True:
            yield from self.world.until(lambda: not self.gate.is_open)
            if not (yield from self.world.until(lambda: self.gate.is_open, 5.0)) and self.gate.expire():
                self.world.disturbances += 1
                self.world.note(self.party, "its lease has ended")


def _carried_out(work: Work) -> Process[Any]:
    outcome = work()
    return (yield from outcome) if isinstance(outcome, Generator) else outcome
