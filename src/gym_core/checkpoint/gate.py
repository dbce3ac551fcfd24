"""A participant's data side: what it holds, which requests may go ahead, and which steps a checkpoint waits for.

The gate holds *entries*: episodes, sessions or ledgers, each owned by one attempt. A request is first checked against
the epoch and the marks, which refuse replaced attempts. It then starts or claims an entry, and runs a step on it.
A restored entry is *unclaimed* until the attempt that continues it arrives.

The gate is open while no checkpoint is. When it is closed, `admits` holds back or refuses whatever could change saved
state. It is *ready* once no `wait` step is running, leaving out those of two kinds of attempt: a *restart*, which will
not be saved anyway, and a *straggler*, which the checkpoint has stopped waiting for.

The gate only answers questions. The server does the waiting, and `participant.py` opens and closes it.
"""

import math
from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Any

from attrs import define, field

from gym_core.checkpoint.declarations import AGENT_MODES, CheckpointMode, Kind, StepType, declared
from gym_core.checkpoint.errors import AdmissionClosedError, RolloutIdRequiredError, SessionLostError
from gym_core.checkpoint.marks import RetiredAttempts
from gym_core.checkpoint.phases import Phase, Phases
from gym_core.checkpoint.wire import Caller
from gym_core.errors import CheckpointError, StaleAttemptError
from gym_core.identity import EpisodeId, check_name
from gym_core.strict_json import JsonObject

_MAX_BLOCKERS_LISTED = 100
_MODES = {Kind.RESOURCES: tuple(CheckpointMode), Kind.MODEL: (CheckpointMode.EXPORTED,)}


class Request(StrEnum):
    """The kinds of data request that a participant admits."""

    RUN = "run"
    SEED = "seed"
    TOOL = "tool"
    VERIFY = "verify"
    CLOSE = "close"
    ACTIVATE = "activate"
    GENERATE = "generate"


_NEEDS_NO_ID = (Request.TOOL, Request.GENERATE)


@define(eq=False)
class Entry:
    """An episode, a session or a ledger."""

    key: str
    episode: EpisodeId | None
    value: Any = field(default=None, repr=False)
    """Whatever its owner keeps with it."""
    restart: bool = False
    """Some server cannot save it, so it blocks nothing and is not exported."""
    has_recovery_point: bool = True
    """Whether it can be exported during a step, as it was before that step."""
    unclaimed: bool = False
    task_digest: str | None = None
    epoch: int | None = None
    steps: int = 0
    """How many have changed its state."""
    used_at: float = field(default=0.0, init=False)
    """When a request last touched it, on the gate's monotonic clock."""

    @property
    def capture_key(self) -> str:
        return self.episode.capture_key if self.episode else self.key


@define(eq=False)
class RunningStep:
    entry: Entry
    name: str
    since: float
    is_held: bool = False


def legacy_run(rollout_id: str) -> str:
    """The key of an episode that an agent runs through its own `/run`. It is the same in every attempt."""
    return f"run:{rollout_id}"


class Gate:
    def __init__(
        self, kind: str, instance: str, mode: str, verify: str, phases: Phases, monotonic: Callable[[], float]
    ) -> None:
        self.kind = declared("kind", kind, Kind)
        check_name(instance, "instance name")
        self.instance = instance
        self.mode = declared("checkpoint_mode", mode, _MODES.get(self.kind, AGENT_MODES))
        self.verify = declared("checkpoint_verify", verify, StepType)
        self.entries: dict[str, Entry] = {}
        self.marks = RetiredAttempts()
        self.epoch = 0
        self.requires_ids = True
        """Turn it off where no controller can come, and the gate is only a table of sessions."""
        self._phases = phases
        self._monotonic = monotonic
        self._reopened_at = -math.inf
        self.is_restoring = False
        self._steps: dict[StepType, set[RunningStep]] = {step_type: set() for step_type in StepType}
        self._carried_restarts: set[str] = set()
        self._stragglers: dict[str, JsonObject] = {}

    @property
    def is_open(self) -> bool:
        """Whether admission is."""
        return self._phases.admits and not self.is_restoring

    def check(self, caller: Caller) -> None:
        self._check_attempt(caller.episode, caller.epoch)

    def _check_attempt(self, episode: EpisodeId | None, epoch: int | None) -> None:
        if epoch is not None and epoch < self.epoch:
            raise StaleAttemptError(f"{self.instance} was restored since this work began. Stop the old run.")
        if episode and self.marks.highest:
            self.marks.check(episode)

    def admits(self, request: Request, caller: Caller) -> bool:
        """True to go ahead, False to ask again after the resume. A refusal is raised."""
        if caller.episode is None and self.requires_ids and request not in _NEEDS_NO_ID:
            where = "_ng_rollout_id in the row" if request is Request.RUN else "/ng-rollout/KEY before the route"
            raise RolloutIdRequiredError(f"{self.instance} takes checkpoints, so it needs {where}.")
        if request is not Request.CLOSE:  # An owner may always clean up.
            self.check(caller)
        if self.is_open or request is Request.ACTIVATE:  # An activation parks at its first step.
            return True
        saves_nothing = self.mode is CheckpointMode.RESTART_ONLY
        if request is not Request.RUN:
            is_replay = request is Request.VERIFY and self.verify is StepType.REPLAY
            return request is not Request.SEED and (saves_nothing or is_replay)
        if (saves_nothing and self.kind is Kind.AGENT) or self._continues_restored(caller):
            return True
        raise AdmissionClosedError(f"{self.instance} is taking a checkpoint. Send this again after the resume.")

    def run_key(self, rollout_id: str) -> str:
        return legacy_run(rollout_id) if self.kind is Kind.AGENT else rollout_id

    def start(self, key: str, caller: Caller, task_digest: str | None = None) -> Entry:
        """A new entry, or the restored one that awaits this attempt. End a `superseded` one first."""
        self.check(caller)
        if key not in self.entries:
            restart = self.mode is CheckpointMode.RESTART_ONLY
            entry = Entry(key, caller.episode, restart=restart, task_digest=task_digest, epoch=caller.epoch)
            entry.used_at = self._monotonic()
            self.entries[key] = entry
            return entry
        entry = self.entries[key]
        self._check_owner(entry, caller)
        if not entry.unclaimed:
            raise CheckpointError(f"{entry.capture_key} is already running. Wait for it, or retire it.")
        if entry.task_digest != task_digest:
            raise CheckpointError(f"{entry.capture_key} was saved with another task. Send that one, or retire it.")
        return self.claim(key, caller)

    def superseded(self, key: str, caller: Caller) -> Entry | None:
        """What an earlier attempt of the caller's rollout has left under `key`."""
        entry, episode = self.entries.get(key), caller.episode
        if entry and entry.episode and episode and entry.episode.rollout_id == episode.rollout_id:
            return entry if entry.episode.attempt < episode.attempt else None
        return None

    def claim(self, key: str | None, caller: Caller, steps_seen: int = 0) -> Entry:
        """The entry that a request goes on with. It is never a fresh one, nor one from before steps that were seen."""
        if key is None or key not in self.entries:
            self.marks.check_session(key or "")
            cause = "names no session" if key is None else f"names a session that {self.instance} does not hold"
            raise SessionLostError(
                f"The request {cause}: it has ended or expired, was lost in a restart, or was never seeded. "
                "Seed a session and send its cookie, or restore this server."
            )
        entry = self.entries[key]
        self._check_owner(entry, caller)
        if entry.steps < steps_seen:
            raise SessionLostError("The session was restored to an earlier step than its caller. Seed a new one.")
        if entry.unclaimed:
            if caller.episode is None:
                raise RolloutIdRequiredError(f"This session was restored. Call it as /ng-rollout/{entry.capture_key}.")
            entry.unclaimed = False
            entry.epoch = caller.epoch
        entry.used_at = self._monotonic()
        return entry

    def end(self, entry: Entry) -> None:
        if self.entries.get(entry.key) is entry:
            del self.entries[entry.key]

    def end_abandoned(self, idle_seconds: float) -> list[Entry]:
        """End what nobody has used for so long, and return it to be freed. A checkpoint starts the time anew."""
        since = self._monotonic() - idle_seconds
        if not self.is_open or self._reopened_at > since:
            return []
        busy = {step.entry for step in self.running_steps()}
        unused = (entry for entry in self.entries.values() if entry.used_at <= since)
        idle = [entry for entry in unused if not (entry.unclaimed or entry in busy)]
        for entry in idle:
            self.end(entry)
        return idle

    def unclaimed(self) -> list[str]:
        """The capture keys whose restored state their attempt has not touched."""
        return sorted({entry.capture_key for entry in self.entries.values() if entry.unclaimed})

    def may_go_on(self, entry: Entry) -> bool:
        """Whether a loop at a boundary may take its next step, or deliver its result. If not, it is parked."""
        self._check_attempt(entry.episode, entry.epoch)
        return not self.holds_still(entry)

    def holds_still(self, entry: Entry) -> bool:
        """Whether an open checkpoint may be saving it, so that it must neither change nor close."""
        return not (self.is_open or entry.restart)

    def begin_step(self, entry: Entry, name: str, step_type: str = StepType.WAIT) -> RunningStep:
        step = RunningStep(entry, name, self._monotonic())
        self._steps[step_type if isinstance(step_type, StepType) else StepType(step_type)].add(step)
        return step

    def may_deliver(self, step: RunningStep) -> bool:
        """A policy's reply is held while a checkpoint is open, so that no agent is saved ahead of the ledger."""
        self._check_attempt(step.entry.episode, step.entry.epoch)
        step.is_held = not self.is_open
        return self.is_open

    def end_step(self, step: RunningStep) -> None:
        step.entry.used_at = self._monotonic()
        for steps in self._steps.values():
            steps.discard(step)

    def running_steps(self) -> list[RunningStep]:
        return [step for steps in self._steps.values() for step in steps]

    def has_wait_steps(self) -> bool:
        return bool(self._steps[StepType.WAIT])

    def is_ready(self) -> bool:
        return not any(True for _ in self._blocking())

    def report(self) -> JsonObject:
        blockers = sorted({step.entry.capture_key for step in self._blocking()})
        report: JsonObject = {
            "ready": not blockers,
            "blockers": blockers[:_MAX_BLOCKERS_LISTED],
            "blocker_count": len(blockers),
            "counts": self._counts(),
            "restarts": sorted(self._restarts() | self._stragglers.keys()),
        }
        if self._stragglers:
            report["stragglers"] = list(self._stragglers.values())
        return report

    def _fall_back(self, keys: Iterable[str] | None = None) -> None:
        """Stop waiting for these attempts, or for all."""
        named = None if keys is None else set(keys)
        for step in sorted(self._blocking(), key=lambda step: -step.since):
            if step.entry.episode and (named is None or step.entry.capture_key in named):
                key = step.entry.capture_key
                others_have_one = self._stragglers.get(key, {}).get("has_recovery_point", True)
                self._stragglers[key] = {
                    "key": key,
                    "instance": self.instance,
                    "step": step.name,
                    "age_seconds": round(self._monotonic() - step.since, 3),
                    "has_recovery_point": step.entry.has_recovery_point and others_have_one,
                }

    def _restarts(self) -> set[str]:
        return {entry.capture_key for entry in self.entries.values() if entry.restart and entry.episode}

    def _blocking(self) -> Iterable[RunningStep]:
        for step in self._steps[StepType.WAIT]:
            key = step.entry.capture_key
            if not (step.entry.restart or key in self._carried_restarts or key in self._stragglers):
                yield step

    def _counts(self) -> dict[str, int]:
        steps = self.running_steps()
        held = len(self.entries)
        if self.kind is Kind.ENVIRONMENT:
            return {"episodes": held}
        if self.kind is Kind.MODEL:
            return {"inflight": len(steps), "held": sum(step.is_held for step in steps)}
        if self.kind is Kind.RESOURCES or self.mode is CheckpointMode.RESTART_ONLY:
            return {"inflight": len(steps), "sessions": held}
        busy = {step.entry for step in self._steps[StepType.WAIT]}
        return {"sessions": held, "at_boundary": sum(entry not in busy for entry in self.entries.values())}

    def _continues_restored(self, caller: Caller) -> bool:
        entry = self.entries.get(self.run_key(caller.episode.rollout_id)) if caller.episode else None
        too_early = self.is_restoring or (self._phases.phase is Phase.RESTORED and self.kind is Kind.ENVIRONMENT)
        return bool(entry and entry.unclaimed and entry.episode == caller.episode) and not too_early

    def _check_owner(self, entry: Entry, caller: Caller) -> None:
        if entry.episode and caller.episode not in (None, entry.episode):
            raise StaleAttemptError(f"This belongs to {entry.capture_key}. Call it under that key, or start anew.")
        self._check_attempt(entry.episode, caller.epoch)
