"""One life of a trainer: it restores, sends `/run`, and takes checkpoints through a real `Controller`."""

from typing import Any, TypeVar

from attrs import define, field, frozen

from gym_core.checkpoint.controller import ControlCall, Controller
from gym_core.checkpoint.errors import AdmissionClosedError, StaleCheckpointError
from gym_core.checkpoint.exchange import Exchange
from gym_core.checkpoint.root import Checkpoint, examine
from gym_core.checkpoint.wire import Caller
from gym_core.errors import GymError
from gym_core.identity import EpisodeId
from gym_core.testing.simulation.host import START, Cluster
from gym_core.testing.simulation.promises import require
from gym_core.testing.simulation.world import Party, Process

_T = TypeVar("_T")

TIMEOUT = 30.0

_RUN_SECONDS = 900.0
_PAST_DEADLINE_SECONDS = 5.0


@frozen
class Published:
    """What a trainer keeps beside its weights."""

    checkpoint: Checkpoint
    in_flight: list[EpisodeId]
    ended: frozenset[str]
    replies: frozenset[tuple[str, str]]
    closed: frozenset[str]


@define
class Training:
    """What outlives a trainer."""

    rollout_ids: list[str]
    published: Published | None = None
    current: "Trainer | None" = field(default=None, repr=False)


class Trainer:
    def __init__(self, cluster: Cluster, training: Training, skew: float) -> None:
        self._cluster, self._training, self._world, self._promises = cluster, training, cluster.world, cluster.promises
        self.party, training.current = Party(f"trainer{self._world.unique()}", skew), self
        self.ended: set[str] = set()
        self.is_running = self.has_failed = False
        self._controller = Controller(cluster.servers)
        self._attempts: dict[str, EpisodeId] = {}
        self._is_busy = False
        self._quiet_since = self._world.disturbances
        self._world.spawn(self.party, self._start())

    def save(self) -> Process[None]:
        yield from self._world.until(lambda: self.is_running and not self._is_busy)
        name, began, before = f"c{self._world.unique()}", self._world.now, self._world.disturbances
        in_flight, ended, replies = list(self._attempts.values()), frozenset(self.ended), set(self._promises.replies)
        were_open = all(server.party.is_alive and server.gate.is_open for server in self._cluster.servers.values())
        outcome: Checkpoint | GymError
        try:
            outcome = yield from self._run(self._controller.save(name, name, in_flight, **self._terms()))
        except GymError as error:
            outcome = error
        if self._training.current is not self:
            return
        # A replaced trainer that begins its epoch last takes the servers over, which is no fault of theirs.
        is_ours = all(server.gate.epoch == self._controller.epoch for server in self._cluster.servers.values())
        is_calm = were_open and is_ours and self._world.disturbances == before == self._quiet_since
        if is_calm:
            self._promises.saved_calmly(outcome, began + TIMEOUT - self._world.now)
        if isinstance(outcome, Checkpoint):
            findings = examine(outcome, lambda path: self._cluster.files.get(f"{name}/{path}"), lambda path: None)
            require(not (findings.faults or findings.lost), 3, f"{name} was published, and is damaged: {findings}")
            kept = {EpisodeId.from_capture_key(key).rollout_id for key in outcome.continued}
            replies = {each for each in replies if each[0] in kept and is_calm}
            closed = frozenset(self._promises.closed)
            self._training.published = Published(outcome, in_flight, ended, frozenset(replies), closed)
            self._world.note(self.party, f"publishes {name}: {outcome.continued} go on, {outcome.restarts} restart")

    def _start(self) -> Process[None]:
        try:
            yield from self._run(self._controller.discover())
            attempts = yield from self._restored(self._training.published)
        except GymError as error:
            self._world.note(self.party, f"cannot start: {error}")
            self.has_failed = True
            return
        for name in self._training.rollout_ids:
            if name not in self.ended:
                self._attempts[name] = attempts.get(name, EpisodeId(name))
                self._world.spawn(self.party, self._roll_out(name))
        self.is_running = True

    def _restored(self, published: Published | None) -> Process[dict[str, EpisodeId]]:
        self._promises.closed = set()
        if published is None:
            yield from self._run(self._controller.reset(**self._terms()))
            self._promises.replies = set()
            return {}
        name, saved = f"r{self._world.unique()}", published.checkpoint
        result = yield from self._run(self._controller.restore(name, saved.checkpoint_id, saved, **self._terms()))
        self._promises.restored(published.in_flight, result)
        self.ended = set(published.ended)
        going_on = {episode.rollout_id for episode in result.continued}
        self._promises.replies = {each for each in published.replies if each[0] in going_on}
        self._promises.intact = {
            episode.capture_key: self._quiet_since
            for episode in result.continued
            if not saved.stragglers and any(each[0] == episode.rollout_id for each in self._promises.replies)
        }
        self._promises.replies = {each for each in self._promises.replies if each[0] not in published.closed}
        return {episode.rollout_id: episode for episode in result.continued + result.restarts}

    def _roll_out(self, name: str) -> Process[None]:
        while True:
            caller = Caller(episode := self._attempts[name], self._controller.epoch)
            seconds = self._patience_with(episode)
            try:
                result = yield from self._ask("environment", "run", caller, seconds=seconds, may_repeat=False)
                self._promises.scored(episode.capture_key, [ids[0] for ids in result["replies"]], result["state"])
                self._promises.trained(
                    episode.capture_key, result["replies"], (yield from self._ask("model", "rows", caller))
                )
                break
            except AdmissionClosedError:
                yield from self._world.sleep(2.0)
            except GymError:
                yield from self._until_done("retire", [episode])
                self._attempts[name] = episode.next
        self.ended.add(name)
        del self._attempts[name]
        self._world.note(self.party, f"{episode.capture_key} has ended")
        yield from self._until_done("retire", [episode])
        self._promises.replies -= {each for each in self._promises.replies if each[0] == name}
        yield from self._until_done("forget", [name])

    def _patience_with(self, episode: EpisodeId) -> float:
        """An attempt that is retired in mid-episode leaves requests on their way, which marks must stop."""
        if self._world.disturbs(self._world.faults.giving_up, self.party, f"it will give up on {episode.capture_key}"):
            return (1 + self._world.choose(400)) / 100
        return _RUN_SECONDS

    def _until_done(self, operation: str, named: list[Any]) -> Process[None]:
        while True:
            yield from self._world.until(lambda: not self._is_busy)
            try:
                yield from self._run(getattr(self._controller, operation)(named, **self._terms()))
                return
            except StaleCheckpointError:  # A later controller has the servers.
                self.has_failed = True
                yield from self._world.until(lambda: False)
            except GymError:
                yield from self._world.sleep(5.0)

    def _run(self, exchange: Exchange[ControlCall, _T]) -> Process[_T]:
        self._is_busy = True
        try:
            while exchange.calls:
                replies = []
                for calls in [exchange.calls] if self._world.is_timed else [[each] for each in exchange.calls]:
                    tasks = [self._world.spawn(self.party, self._send(call)) for call in calls]
                    yield from self._world.until(lambda tasks=tasks: all(task.is_done for task in tasks))  # type: ignore[misc]
                    replies += [task.outcome for task in tasks]
                exchange.answer(replies)
        finally:
            self._is_busy = False
        return exchange.result

    def _send(self, call: ControlCall) -> Any:
        seconds = max((call.deadline_ts or 0) - self._terms()["now"], 0) + _PAST_DEADLINE_SECONDS
        is_event = call.route.endswith(("prepare", "commit"))
        return self._ask(call.server, "control", call.route, call.body, seconds=seconds, is_event=is_event)

    def _ask(self, *args: Any, **options: Any) -> Any:
        return self._cluster.ask(self.party, *args, **options)

    def _terms(self) -> dict[str, Any]:
        return {"now": START + self._world.now + self.party.skew, "timeout": TIMEOUT}
