"""A training loop around the real `Rollouts`, which keeps its own book of what it is owed.

It makes one call at a time: what it has been ordered to do, or else submit, take and acknowledge. Any call may be
cancelled, so a group is first noted as `submitting` or `leaving`, and the call is repeated until it has returned.
A checkpoint saves the book and the weights, and a restore puts them back.
"""

import asyncio
import copy
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import anyio

from gym_adapters import EpisodeServer, ResourcesServer, Rollouts
from gym_adapters.simulation.observer import REPLY_LENGTH, Observer, PolicyCall
from gym_adapters.simulation.plan import SERVERS
from gym_adapters.simulation.seams import Disk
from gym_adapters.simulation.workload import Adding, ExportedAdding, SimulatedJudge, SimulatedPolicy
from gym_core import CheckpointError, GymError, TrainerSettings
from gym_core.rollout.journal import owner_of
from gym_core.wire_ids import own_id

CONTROL_TOKEN, STEP_TIMEOUT, _CHECKPOINT_TIMEOUT = "simulated", 8.0, 4.0
_TOOL = {"type": "function", "name": "add", "description": "Add.", "parameters": {"type": "object"}}


class _Published(NamedTuple):
    directory: Path
    book: dict[str, str]
    version: int
    saved: dict[PolicyCall, int]


class Trainer:
    def __init__(self, run: str, observer: Observer, disk: Disk, policy: SimulatedPolicy) -> None:
        self.run, self.is_done, self.must_restore = run, False, False
        self._policy = policy if observer.plan.has_episode_server else copy.copy(policy)
        self.published: _Published | None = None
        self._observer, self._world, self._plan, self._disk = observer, observer.world, observer.plan, disk
        self._journal = disk.root / f"journal-{next(observer.unused_numbers)}"
        self._book = dict.fromkeys("xyz"[: self._plan.groups], "submitting")
        self._orders: list[str] = []
        self._openings, self._is_updating = 0, False

    def start(self) -> None:
        self.party = self._world.new_party(f"trainer {self.run}")
        self._cancels: dict[str, Callable[[], object]] = {}
        self._world.spawn(self.party, self._live())

    def order(self, what: str) -> None:
        self._orders.append(what)
        self.cancel("wait")

    def cancel(self, what: str) -> None:
        """Its `async with` block, its running call, or its wait for a group."""
        if cancel := self._cancels.pop(what, None):
            cancel()

    async def _live(self) -> None:
        while not (self.is_done or self.party.is_replaced):
            try:
                async with self._cancellable("block"):
                    await self._open_and_train()
            except Exception as error:
                self._world.note(f"gets {error!r}")
                self._observer.require(isinstance(error, GymError) and self._world.is_harmed, 1, f"it got {error!r}")
                await asyncio.sleep(1.0)

    async def _open_and_train(self) -> None:
        self._openings += 1
        self._world.is_harmed |= self._openings > 4  # A step that dies four times is blamed for it.
        checkpoint = self.published if self.must_restore else None
        if checkpoint:
            self._book, self._policy.version = dict(checkpoint.book), checkpoint.version
        async with self._new_rollouts() as rollouts:
            self._world.note("opens")
            self._observer.sent_again.clear()
            if checkpoint:
                await self._restore(rollouts, checkpoint)
            elif self._plan.setup == "typed":  # Only a checkpoint keeps its sessions, and so its tool calls.
                self._observer.allow_loss(lambda call: call.run == self.run, keeping=REPLY_LENGTH)
            for group, state in self._book.items():
                is_wrong = state == ("gone" if group in rollouts.submitted() else "owed")
                self._observer.require(not is_wrong, 1, f"{group} is {state}, and the journal says otherwise")
            while set(self._book.values()) != {"gone"}:
                async with self._cancellable("call"):
                    await self._make_one_call(rollouts)
        for name in [f"{group}-{index}" for group in self._book for index in range(self._plan.group_size)]:
            left = self._disk.open(self._journal).read(owner_of(name))
            self._observer.require(not left, 6, f"{name} has left the journal, and wrote {sorted(left)} to it")
        self.is_done = self.party.is_alive

    def _new_rollouts(self) -> Rollouts:
        plan, urls = self._plan, [f"http://{name}.invalid" for name in SERVERS[self._plan.setup]]
        options: dict[str, Any] = {"journal": self._journal, "control_token": CONTROL_TOKEN}
        options |= {"step_timeout": STEP_TIMEOUT, "max_attempts": plan.max_attempts}
        options["settings"] = TrainerSettings(token_capture=True, participant_checkpointing=plan.controls_servers)
        if plan.has_episode_server or plan.controls_servers:
            options["participants"] = urls[:-1] if plan.setup == "legacy" else urls  # A relay holds nothing.
        if plan.has_episode_server:
            return Rollouts(EpisodeServer(urls[-1]), **options)
        if plan.on_stale:
            options |= {"on_stale": plan.on_stale, "max_staleness": 0}
        options |= {"judges": {"judge": SimulatedJudge()}, "version": self._policy.version}
        if urls:
            return Rollouts(ResourcesServer(urls[0], control_token=CONTROL_TOKEN), self._policy, **options)
        return Rollouts(ExportedAdding if plan.is_exported else Adding, self._policy, **options)

    async def _make_one_call(self, rollouts: Rollouts) -> None:
        first_that_is = {state: group for group, state in reversed(self._book.items())}
        order = self._orders.pop(0) if self._orders and "submitting" not in first_that_is else None
        if order == "update" or self._is_updating:
            await self._update_weights(rollouts)
        elif order == "checkpoint" and (self._plan.controls_servers or not self._plan.has_episode_server):
            await self._checkpoint(rollouts)
        elif order == "cancel a group" and "owed" in first_that_is:
            self._book[first_that_is["owed"]] = "leaving"
        elif group := first_that_is.get("leaving"):
            await rollouts.cancel(group)
            self._book[group] = "gone"
        elif group := first_that_is.get("submitting"):
            row = {"responses_create_params": {"input": self.run, "tools": [_TOOL]}}
            await rollouts.submit(row, size=self._plan.group_size, group_id=group, timeout=self._plan.group_timeout)
            self._book[group] = "owed"
        else:
            await self._take(rollouts)

    async def _take(self, rollouts: Rollouts) -> None:
        taken = []
        async with self._cancellable("wait"):
            taken = await rollouts.take()
            self._observer.require(taken, 1, f"nothing is left to take, and the book says {self._book}")
        for group in taken:
            is_whole = [outcome.index for outcome in group.outcomes] == list(range(self._plan.group_size))
            self._observer.require(is_whole and self._book[group.id] == "owed", 1, f"{group.id} ends wrongly or twice")
            for outcome in group.outcomes:
                self._observer.ended(self.run, outcome, self._policy.version if self._plan.on_stale else 0)
            self._book[group.id] = "leaving"
            await rollouts.acknowledge(group)
            self._book[group.id] = "gone"

    async def _update_weights(self, rollouts: Rollouts) -> None:
        if self._plan.has_episode_server:  # There the engine says which weights it has.
            self._policy.version += 1
            return
        self._is_updating = True
        await rollouts.pause()
        self._policy.version += 1
        await asyncio.sleep(self._world.rng.uniform(0.0, 0.1))
        await rollouts.set_version(self._policy.version)
        await rollouts.resume()
        self._is_updating = False

    async def _checkpoint(self, rollouts: Rollouts) -> None:
        world, observer, began = self._world, self._observer, self._world.time()
        directory = self._disk.root / f"checkpoint-{next(observer.unused_numbers)}"
        saved = {call: how_much for call, how_much in observer.saved.items() if call.run == self.run}
        if self._plan.has_episode_server and self._openings > 1:  # Servers save only what has been sent to them again.
            saved = {call: how_much for call, how_much in saved.items() if call.rollout_id in observer.sent_again}
        try:
            checkpoint = await rollouts.checkpoint(directory, timeout=_CHECKPOINT_TIMEOUT)
        except CheckpointError as error:
            observer.require(world.is_harmed, 3, f"a checkpoint failed for no fault: {error}")
            return
        world.note(f"has {directory.name}, with {len(checkpoint.stragglers)} stragglers")
        if not world.is_harmed:  # The timeout bounds the waits, and a slow disk gets two seconds more.
            observer.require(world.time() - began <= _CHECKPOINT_TIMEOUT + 2, 3, "a checkpoint missed its deadline")
            may_straggle = self._plan.hazards or world.outages
            observer.require(may_straggle or not checkpoint.stragglers, 3, "a checkpoint gave up on a quick step")
            observer.require(not checkpoint.failed, 3, f"sound records failed: {checkpoint.failed}")
        self.published = _Published(directory, dict(self._book), self._policy.version, saved)

    async def _restore(self, rollouts: Rollouts, checkpoint: _Published) -> None:
        result = await rollouts.restore(checkpoint.directory, timeout=_CHECKPOINT_TIMEOUT)
        self._world.note(f"has restored {checkpoint.directory.name}, with {len(result.restarts)} restarts")
        self.must_restore = False
        self._observer.allow_loss(lambda call: call.run == self.run)
        self._observer.saved |= checkpoint.saved
        if self._plan.has_episode_server:  # Elsewhere, even a restart has its saved replies.
            restarts = {own_id(episode.rollout_id) for episode in result.restarts}
            self._observer.allow_loss(lambda call: call.rollout_id in restarts)

    @asynccontextmanager
    async def _cancellable(self, what: str) -> AsyncIterator[None]:
        """By a cancel scope, which repeats itself at each await, or by asyncio, which no shield stops."""
        with anyio.CancelScope() as scope, suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                cancels = self._cancels
                cancels[what] = self._world.rng.choice([scope.cancel, lambda: timeout.reschedule(-math.inf)])
                try:
                    yield
                finally:
                    cancels.pop(what, None)
