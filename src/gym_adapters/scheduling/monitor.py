"""Watches a run: it keeps its pace, and publishes that to the status file and to OpenTelemetry once a second."""

import heapq
import time

import anyio
from attrs import asdict, evolve, frozen

from gym_adapters.control import telemetry
from gym_adapters.runtime.owner import OwnRollouts
from gym_adapters.scheduling.run_shard import RunShard
from gym_adapters.scheduling.scheduler import Scheduler
from gym_core import wire_ids
from gym_core.rollout.actions import MODEL_CALL
from gym_core.seeing.pace import PLACES, Pace, Rate, place_of
from gym_core.strict_json import JsonObject

_STATUS_SECONDS = 1.0
_OLDEST_LISTED = 5


@frozen
class Progress:
    """Unacknowledged rollouts by where they stand, and the model calls that this process made or was spared."""

    waiting: int
    running: int
    finished: int
    failed: int
    ready: int
    stale_tokens: int
    stale_restarts: int
    new_turns: int
    reused_turns: int
    reused_tokens: int
    waiting_for: str | None = None
    """The model, judge or server whose outage is being waited out, and what it last said."""
    new_tokens: int = 0


class Monitor:
    def __init__(self, scheduler: Scheduler, owner: OwnRollouts, shard: RunShard, *, is_served: bool) -> None:
        self.pace = Pace()
        self._scheduler, self._owner, self._shard, self._is_served = scheduler, owner, shard, is_served
        self._tokens, self._turns, self._cpu = Rate(), Rate(), Rate()
        self._queue_seconds = 0.0
        self._read_at: float | None = None
        self._published: dict[str, float] = {}

    @property
    def progress(self) -> Progress:
        scheduler, services = self._scheduler, self._shard.services
        counts = scheduler.groups.counts
        # Those that an error has stopped will go on when the journal is opened again.
        stopped = max(counts.running - scheduler.busy, 0)
        return Progress(
            **asdict(evolve(counts, running=counts.running - stopped, waiting=counts.waiting + stopped)),
            **asdict(services.turns),
            stale_tokens=scheduler.stale_tokens,
            stale_restarts=scheduler.stale_restarts,
            waiting_for=services.waiting_for,
        )

    async def publish_regularly(self) -> None:
        self._read_pace()
        try:
            while True:
                await anyio.sleep(_STATUS_SECONDS)
                self._read_pace()
                pace = asdict(self.pace) | {"limited_by": self.pace.limited_by}
                await self._owner.store.publish(asdict(self.progress) | self._in_flight() | {"pace": pace})
        finally:
            self._read_pace()

    def _read_pace(self) -> None:
        now, counts = time.monotonic(), self._shard.services.turns
        self._queue_seconds += self._scheduler.groups.counts.waiting * (now - (self._read_at or now))
        self._read_at = now
        seconds = dict.fromkeys(PLACES, 0.0)
        if not self._is_served:  # There a whole rollout is one step.
            seconds |= self._owner.step_seconds
            for step in self._owner.gate.running_steps():
                seconds[place_of(step.name)] += now - step.since
        seconds["queue"] = self._queue_seconds
        self.pace = Pace(
            tokens_per_second=self._tokens.after(now, counts.new_tokens),
            turns_per_second=self._turns.after(now, counts.new_turns),
            seconds=seconds,
            busy=self._cpu.after(now, time.thread_time()),
            workers_busy=self._shard.workers_busy,
        )
        self._tell_telemetry(counts.new_tokens, counts.new_turns)

    def _tell_telemetry(self, tokens: int, turns: int) -> None:
        pace = self.pace
        telemetry.add("tokens", self._growth("tokens", tokens))
        telemetry.add("turns", self._growth("turns", turns))
        for place, seconds in pace.seconds.items():
            telemetry.add("seconds", self._growth(place, seconds), place=place)
        telemetry.show("tokens_per_second", pace.tokens_per_second)
        shares = {"owner": [pace.busy], "workers": pace.workers_busy}
        for process, each in shares.items():
            if each:
                telemetry.show("busy", sum(each) / len(each), process=process)
                telemetry.show("is_the_limit", int(pace.limited_by == process), process=process)

    def _growth(self, name: str, total: float) -> float:
        before = self._published.get(name, 0)
        self._published[name] = max(total, before)
        return self._published[name] - before

    def _in_flight(self) -> JsonObject:
        steps, now = self._owner.gate.running_steps(), time.monotonic()
        oldest = [
            {
                "rollout_id": wire_ids.own_id(step.entry.episode.rollout_id),
                "step": step.name,
                "seconds": round(now - step.since, 3),
            }
            for step in heapq.nsmallest(_OLDEST_LISTED, steps, key=lambda step: step.since)
            if step.entry.episode
        ]
        if self._is_served:
            running = self._scheduler.groups.counts.running
            return {"oldest_steps": oldest, "kill_would_repeat": {"served_rollouts": running}}
        calls = sum(step.name == MODEL_CALL for step in steps)
        gives_ids = getattr(self._shard.services.settings.engine, "gives_token_ids", False)
        repeated = {
            "generations" if gives_ids else "model_calls": calls,
            "other_steps": len(steps) - calls,
            "unsaved_steps": self._shard.unsaved_steps,
        }
        return {"oldest_steps": oldest, "kill_would_repeat": repeated}
