"""The controller's side of one `Rollouts`: its participants, this process among them, and their checkpoints."""

import base64
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from attrs import define, field

from gym_adapters.control.client import ControlClient
from gym_adapters.control.pauses import ServerPauses
from gym_adapters.environments.episode_server import EpisodeServer
from gym_adapters.environments.local import LocalEnvironment
from gym_adapters.environments.parts import Target
from gym_adapters.http import Server, Unreachable, json_of
from gym_adapters.runtime.owner import Owner
from gym_adapters.storage import checkpoints
from gym_adapters.storage.places import Place, Transit
from gym_adapters.tasks import Signal
from gym_adapters.threads import in_thread
from gym_core import (
    Call,
    Caller,
    Checkpoint,
    CheckpointError,
    Entry,
    EpisodeId,
    InvalidStateError,
    RestoreResult,
    SetupError,
    legacy_run,
)
from gym_core.checkpoint.cleanup import Clearing, PendingCleanup
from gym_core.checkpoint.controller import RestoredAttempts
from gym_core.checkpoint.declarations import Kind
from gym_core.checkpoint.settings import Switches
from gym_core.checkpoint.wire import LEDGER_CONTROL
from gym_core.rollout.stopping import RunState
from gym_core.wire_ids import own_id

_log = logging.getLogger(__name__)

_THIS_PROCESS = "this process"
_CALL_SECONDS = 60.0
_TIDY_SECONDS = 1.0
_LAST_TIDY_SECONDS = 10.0
_REPLY_SECONDS = 5.0
_BATCH = 1024


@define
class _Round:
    error: Exception | None = None
    done: anyio.Event = field(factory=anyio.Event)


class Checkpointer:
    def __init__(
        self,
        owner: Owner,
        environments: Collection[Target],
        urls: Sequence[str],
        token: str | None,
        switches: Switches,
    ) -> None:
        self._switches = switches
        self._owner = owner
        runs_agents = not any(isinstance(each, EpisodeServer) for each in environments)
        urls = urls if switches.discovers else ()
        hosts = {_THIS_PROCESS: self._owner} if runs_agents else {}
        self._fetches_tokens = switches.token_capture and not runs_agents
        self._clears_policies = bool(urls) and not runs_agents
        self._client = ControlClient(urls, token, hosts, needs_model=self._fetches_tokens)
        self._controller = self._client.controller
        self._runs_agents = runs_agents
        self._drives_servers = bool(urls) and switches.participant_checkpointing
        self.pauses = ServerPauses(self._client, is_served=not runs_agents, drives_servers=self._drives_servers)
        self.journal_is_all = not self._drives_servers and all(
            isinstance(each, LocalEnvironment) and not each.has_snapshots for each in environments
        )
        """Then no rollout has anything to export, and a checkpoint holds them up only for its `wait` steps."""
        self._restored = RestoredAttempts()
        self._cleanup = PendingCleanup()
        self._on_the_wire: set[str] = set()
        self._changed = Signal()
        self._round = _Round()
        self._transit = Transit(self._staging_parent)

    @asynccontextmanager
    async def opened(self, *, is_new: bool) -> AsyncIterator[None]:
        self._lock, self._wanted = anyio.Lock(), anyio.Event()
        async with self._client, self._owner.hosting():
            if self._client.servers or self._fetches_tokens:
                await self._client.discover()
                if self._drives_servers and is_new:
                    await self._control("reset")
                elif self._drives_servers:  # The run before this one may have died in a checkpoint.
                    await self._client.resume_open_checkpoints()
            self._owner.tasks.start_soon(self._tidy_regularly)
            yield
            if self._owner.state is not RunState.INTERRUPTED:
                with anyio.move_on_after(_LAST_TIDY_SECONDS):
                    await self._tidied()

    async def admit(self, rollout_id: str, attempts: int) -> tuple[Entry, Caller, str | None]:
        """The rollout's entry, its name on the wire, and the checkpoint that it continues."""
        gate, key = self._owner.gate, legacy_run(rollout_id)
        if rollout_id in self._cleanup:  # An earlier group had this id.
            self._wanted.set()
        await self._changed.until(
            lambda: rollout_id not in self._cleanup and (key not in gate.entries or gate.entries[key].unclaimed)
        )
        restored, source = self._restored.take(rollout_id)
        episode = restored or EpisodeId(rollout_id, attempts)
        epoch = self._controller.epoch if self._drives_servers else None
        caller = Caller(episode, epoch, wants_tokens=self._runs_agents or self._switches.names_attempts)
        entry = gate.start(key, caller)
        return entry, caller, entry.value if self._runs_agents else source

    def dismiss(self, rollout_id: str, entry: Entry | None, *, has_result: bool, is_over: bool) -> None:
        """The runner has ended."""
        restored, _ = self._restored.take(rollout_id)
        if entry:
            self._owner.gate.end(entry)
            self._changed.notify()
        if self._drives_servers or self._clears_policies or rollout_id in self._owner.gate.marks.highest:
            episode = entry.episode if entry else restored
            self._cleanup.ended(rollout_id, episode, has_result=has_result, is_over=is_over)

    async def retire(self, episode: EpisodeId) -> None:
        if self._drives_servers:
            self._cleanup.retire(episode)
            if error := await self._tidied():
                raise CheckpointError(str(error))

    def note_on_the_wire(self, episode: EpisodeId, is_there: bool) -> None:
        """A checkpoint waits a little for the replies to those that are there."""
        if is_there:
            self._on_the_wire.add(episode.capture_key)
        else:
            self._on_the_wire.discard(episode.capture_key)
        self._changed.notify()

    async def captured(self, episode: EpisodeId) -> tuple[list[Call], list[str]] | None:
        """The rollout's calls at the policy servers, and the ids of those to train on."""
        if not self._fetches_tokens:
            return None
        calls: list[Call] = []
        used: list[str] = []
        for server in self._policies():
            with anyio.move_on_after(_CALL_SECONDS) as deadline:
                response = await server.call("GET", f"{LEDGER_CONTROL}/{episode.capture_key}/calls", resend=True)
            if deadline.cancelled_caught:
                raise CheckpointError(f"{server.address} did not give the tokens within {_CALL_SECONDS:g} s.")
            if response.is_success:
                ledger = json_of(response)
                calls += Call.unpack(base64.b64decode(ledger["calls"]))
                used += ledger["used"]
            elif response.status_code != 404:
                raise CheckpointError(f"Its tokens could not be fetched. {server.quote(response)}")
        return (calls, used) if calls else ([Call("none", untrainable="the policy server has no call of it")], ["none"])

    async def save(
        self, place: Place, checkpoint_id: str, timeout: float, run_id: str, on_fixed: Callable[[], None]
    ) -> Checkpoint:
        if not (self._runs_agents or self._drives_servers):
            raise SetupError("The rollouts run in other servers. Name them, and turn participant_checkpointing on.")
        async with place.writing(self._transit) as directory:
            return await self._save_in(directory, checkpoint_id, timeout, run_id, on_fixed)

    async def _save_in(
        self, directory: Path, checkpoint_id: str, timeout: float, run_id: str, on_fixed: Callable[[], None]
    ) -> Checkpoint:
        deadline = time.time() + timeout
        async with self._turn(directory), self._holding_timeouts():
            in_flight = self._restored.in_flight_with(entry.episode for entry in self._owner.gate.entries.values())
            now = time.time()
            is_useless = self._owner.state is RunState.INTERRUPTED  # No step can be saved any more.
            scope = [] if self.journal_is_all else in_flight
            exchange = self._controller.save(
                checkpoint_id, str(directory), scope, now=now, timeout=deadline - now, wait=not is_useless
            )
            checkpoint = await self._client.run("save", exchange)
            with anyio.move_on_after(min(_REPLY_SECONDS, (deadline - time.time()) / 2)):
                await self._changed.until(lambda: self._on_the_wire.isdisjoint(checkpoint.replying))
            copied = {checkpoints.JOURNAL: await self._owner.store.copy_to(directory / checkpoints.JOURNAL, on_fixed)}
        own = {"continued": sorted(each.capture_key for each in in_flight)} if self.journal_is_all else {}
        checkpoint = checkpoint.model_copy(update={"own_files": copied, "run_id": run_id, **own})
        await in_thread(checkpoints.publish, directory, checkpoint)
        return checkpoint

    def check_can_write(self, place: Place) -> None:
        self._client.check_can_write(place)

    @asynccontextmanager
    async def reading(self, place: Place) -> AsyncIterator[tuple[Path, Checkpoint]]:
        """A sound checkpoint of these participants, and the directory that has it while the block lasts."""
        async with place.reading(self._transit) as directory:
            checkpoint = await in_thread(checkpoints.load_whole, directory, str(place))
            if checkpoints.JOURNAL not in checkpoint.own_files:
                raise InvalidStateError(f"{place} holds servers but no journal. Use `gym checkpoint restore` for it.")
            async with self._turn(None):
                self._controller.parts_of(checkpoint)
            yield directory, checkpoint

    async def restore(
        self, directory: Path, checkpoint: Checkpoint, waiting: Collection[str], timeout: float
    ) -> RestoreResult:
        in_flight = (*checkpoint.continued, *checkpoint.restarts, *checkpoint.replying)
        keys = (EpisodeId.from_capture_key(each).rollout_id for each in in_flight)
        only = {*waiting, *(key for key in keys if own_id(key) in waiting)}
        async with self._turn(directory):
            restore_id = f"restore-{uuid.uuid4().hex[:12]}"
            exchange = self._controller.restore(
                restore_id, str(directory), checkpoint, only=only, now=time.time(), timeout=timeout
            )
            result = await self._client.run("restore", exchange)
        self._restored = RestoredAttempts(result, checkpoint.checkpoint_id)
        return result

    async def reset(self) -> None:
        """Clear what a failed restore has left on the servers."""
        async with self._turn(None):
            await self._control("reset")

    async def release(self, kept: Sequence[str]) -> None:
        async with self._turn(None):
            await self._control("release", kept)

    @asynccontextmanager
    async def _turn(self, directory: Path | None) -> AsyncIterator[None]:
        """Participants refuse retire and forget during a checkpoint, so one thing happens at a time."""
        async with self._lock:
            self._owner.root = directory
            if not self._controller.statuses:
                await self._client.discover()
            yield

    @asynccontextmanager
    async def _holding_timeouts(self) -> AsyncIterator[None]:
        self._owner.shard.hold_timeouts(True)
        try:
            yield
        finally:
            self._owner.shard.hold_timeouts(False)

    async def _control(self, operation: str, *args: Any) -> None:
        begin: Callable[..., Any] = getattr(self._controller, operation)
        await self._client.run(operation, begin(*args, now=time.time(), timeout=_CALL_SECONDS))

    def _staging_parent(self) -> Path | None:
        """Where the servers can write, or else on the journal's disk, which is known to have room for its like."""
        journal = self._owner.store.path
        return self._client.shared_root() or (journal and journal.absolute().parent)

    def _policies(self) -> list[Server]:
        return [self._client.servers[url] for url, each in self._controller.statuses.items() if each.kind is Kind.MODEL]

    async def _tidied(self) -> Exception | None:
        round_ = self._round
        self._wanted.set()
        await round_.done.wait()
        return round_.error

    async def _tidy_regularly(self) -> None:
        has_warned = False
        while True:
            with anyio.move_on_after(_TIDY_SECONDS):
                await self._wanted.wait()
            round_, self._round, self._wanted = self._round, _Round(), anyio.Event()
            try:
                if clearing := self._cleanup.take():
                    async with self._turn(None):
                        await self._tidy(clearing)
                self._cleanup.cleared(clearing)
                self._changed.notify()
            except (CheckpointError, Unreachable) as error:
                if not has_warned:
                    _log.warning("The servers could not clear up after ended rollouts. %s", error)
                round_.error = error
                self._cleanup.put_back(clearing)
            has_warned = round_.error is not None
            round_.done.set()

    async def _tidy(self, batch: Clearing) -> None:
        for start in range(0, max(len(batch.retired), len(batch.forgotten)), _BATCH):
            retired, forgotten = batch.retired[start : start + _BATCH], batch.forgotten[start : start + _BATCH]
            if self._drives_servers or self._runs_agents:
                await self._control("retire", retired)
            elif forgotten:
                for server in self._policies():
                    body = {"rollout_ids": [episode.capture_key for episode in forgotten]}
                    await server.call("POST", f"{LEDGER_CONTROL}/delete", body, resend=True)
        if self._drives_servers or self._runs_agents:
            for start in range(0, len(batch.forgotten), _BATCH):
                await self._control("forget", [each.rollout_id for each in batch.forgotten[start : start + _BATCH]])
