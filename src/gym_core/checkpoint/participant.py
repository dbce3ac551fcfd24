"""One server's side of the control protocol.

A checkpoint is three operations. `prepare` closes the gate and waits for running steps, `commit` exports the entries
and writes them, and `resume` opens the gate. `restore` installs written entries for their next attempts, and is also
followed by `resume`. Between checkpoints, `retire` marks attempts and frees their state, and `forget` drops the marks.
`phases.py` says which operation may follow which.

Each operation is an `Exchange` of `Work`: the rules are here, and the hooks do what touches state, disk or clock.
Several may be under way at once. After each round an operation checks that no resume has overtaken it.

Under `gym-core/` the same operations serve our own controller. There a fault costs one rollout, a commit puts its
write off until after the resume, and a restore replaces whatever a live server holds.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gym_core import strict_json
from gym_core.checkpoint import files
from gym_core.checkpoint.declarations import CheckpointMode, Kind
from gym_core.checkpoint.errors import (
    ConflictError,
    DeadlineExceededError,
    ExportFailedError,
    InvalidPhaseError,
    RestartInScopeError,
    RestoreRecoveryPendingError,
    RetireIncompleteError,
    StaleCheckpointError,
)
from gym_core.checkpoint.exchange import Rounds, exchange
from gym_core.checkpoint.exports import Export, cause_of, on_disk, read_export
from gym_core.checkpoint.gate import Entry, Gate
from gym_core.checkpoint.hooks import Hooks, Work
from gym_core.checkpoint.marks import RetiredAttempts
from gym_core.checkpoint.messages import (
    EXTENDED,
    Commit,
    ControlRequest,
    Extension,
    Forget,
    Prepare,
    Release,
    Renew,
    Reset,
    Restore,
    Resume,
    Retire,
    Write,
    read_request,
)
from gym_core.checkpoint.phases import Now, Phase, Phases, check_deadline, check_units
from gym_core.checkpoint.replies import EXTENSION
from gym_core.errors import CheckpointError, GymError
from gym_core.identity import EpisodeId
from gym_core.records import Change, Delete, Put
from gym_core.strict_json import JsonObject

OWNER = "participant"

_MARK, _EPOCH, _RESUMED = "mark/", "epoch", "resumed"
_MAX_SECONDS_KEPT_BACK = 60.0
_SAVED_IDS_REMEMBERED = 64
_SHORT_LEASE_GRACE = 30.0  # Our controller never holds a checkpoint open past its deadline.

_Reply = Rounds[Work, JsonObject]


class Participant(Gate):
    """`clock` gives Unix seconds, as `time.time` does. Leases run on `monotonic`, if that is given."""

    def __init__(
        self,
        kind: str,
        instance: str,
        hooks: Hooks,
        *,
        clock: Callable[[], float],
        monotonic: Callable[[], float] | None = None,
        mode: str = "exported",
        verify: str = "wait",
        lease_grace: float = 600.0,
    ) -> None:
        super().__init__(kind, instance, mode, verify, Phases(lease_grace=lease_grace), monotonic or clock)
        self._hooks = hooks
        self._clock = clock
        self._export: Export | None = None
        self._unsavable: set[str] = set()
        self._exclusive: ControlRequest | None = None
        """The commit, restore or reset that is under way."""
        self._is_publishing = False
        self._saved_ids: deque[str] = deque(maxlen=_SAVED_IDS_REMEMBERED)
        """Of the latest commits and restores, oldest first."""

    def recall(self, records: Mapping[str, bytes]) -> None:
        """Take back what the `remember` hook stored, by slot."""
        marks = {slot.removeprefix(_MARK): int(body) for slot, body in records.items() if slot.startswith(_MARK)}
        self.marks = RetiredAttempts(marks)
        self.epoch = int(records.get(_EPOCH, 0))
        self._phases.resumed.extend(strict_json.loads(records.get(_RESUMED, b"[]")))

    @exchange
    def control(self, route: str, body: Any = None) -> _Reply:
        """Begin the operation at `route`, such as `prepare`. The result is the reply's body."""
        self.expire()
        if route == "status":
            return self.status()
        request, extension = read_request(route, body)
        check_units(request, self._now())
        self._check_epoch(extension)
        operation: Callable[..., _Reply] = getattr(self, f"_on_{route.removeprefix(EXTENDED)}")
        return (yield from operation(request, extension))

    def handle(self, route: str, body: Any = None) -> JsonObject:
        """`control`, run to its end with hooks that are not async."""
        return self.control(route, body).run(Work.__call__)

    def expire(self) -> bool:
        """Resume if the lease has run out, and say so. Call it now and then while admission is closed."""
        if expired := self._phases.expire(self._now()):
            self._reopen()
        return expired

    def status(self) -> JsonObject:
        extras = dict(self._hooks.extras())
        report = self.report()
        report["counts"] |= extras.pop("counts", {})
        by_kind: dict[Kind, JsonObject] = {
            Kind.AGENT: {"accepting": self.is_open} if self.mode is CheckpointMode.EXPORTED else {},
            Kind.RESOURCES: {"verify": self.verify.value, "retired_sessions": self.marks.retired_sessions},
        }
        return {
            "kind": self.kind.value,
            "mode": self.mode.value,
            "instance": self.instance,
            "phase": self._phases.phase.value,
            "checkpoint_id": self._phases.checkpoint_id,
            "lease_expires_at": self._phases.lease_expires_at(self._now()),
            "retired_rollouts": len(self.marks),
            "report": report,
            "unclaimed": self.unclaimed(),
            "keeps_external_state": self._hooks.keeps_external_state,
            "features": [EXTENSION],
            "epoch": self.epoch,
            **by_kind.get(self.kind, {}),
            **extras,
        }

    def _on_prepare(self, request: Prepare, extension: Extension | None) -> _Reply:
        if self.is_restoring:
            raise RestoreRecoveryPendingError(f"{self.instance} is busy with a restore. Try again when it has ended.")
        if stored := self._begin(request, extension):
            return stored
        self._carried_restarts.update(request.restarts)
        self._fall_back(extension.stragglers if extension else ())
        if self.kind is Kind.MODEL:  # A cut that fails only means that its call is generated again.
            yield [Work("cut", self._hooks.cut, (request.checkpoint_id,), self._seconds_left(request) / 2)]
        if not self.is_ready():
            yield from self._wait(lambda: self.is_ready() or not self._is_current(request), self._wait_budget(request))
        if not self._is_current(request):
            return {"phase": Phase.IDLE.value, "report": self.report()}
        if stored := self._begin(request, extension):  # A repeat that waited beside this one has finished.
            return stored
        self._fall_back()
        if not self.is_ready():
            return {"phase": Phase.PREPARING.value, "report": self.report()}
        unrecoverable = {key for key, straggler in self._stragglers.items() if not straggler["has_recovery_point"]}
        self._unsavable = self._restarts() | (unrecoverable if extension else set(self._stragglers))
        reply = {"phase": Phase.PREPARED.value, "report": self.status()["report"]}
        if extension:
            held = {entry.capture_key for entry in self.entries.values() if entry.episode}
            reply |= {"episode_ids": sorted(held)}
        self._phases.finish(request, reply, self._now())
        return reply

    def _on_renew(self, request: Renew, extension: Extension | None) -> _Reply:
        yield []
        self._begin(request, extension)
        return {"lease_expires_at": self._phases.lease_expires_at(self._now())}

    def _on_commit(self, request: Commit, extension: Extension | None) -> _Reply:
        yield from self._await_exclusive(request, extension)
        if stored := self._phases.look_up(request, self._now()):
            return stored
        folder = self._folder(request)
        self._begin(request, extension)
        self._exclusive = request
        try:
            export = self._export
            if export is None or export.request.checkpoint_id != request.checkpoint_id:
                export = yield from self._export_all(request, folder, extension)
            if export.error:
                raise export.error
            if export.request.terms != request.terms:
                raise ConflictError("This commit began with another directory or scope. Repeat it unchanged.")
            reply = export.reply(self.mode)
            if not extension:
                manifest = yield from export.write(self._hooks, lambda: self._begin_to_publish(request))
                reply["manifest"] = manifest.model_dump(mode="json")
            self._is_publishing = True
            if (scope := request.scope) is not None:
                dropped = [each for each in self.entries.values() if each.unclaimed and each.capture_key not in scope]
                yield from self._free(dropped, request)
                yield from self._discard([each.episode.rollout_id for each in dropped if each.episode])
            self._check_current(request)
            self._phases.finish(request, reply, self._now())
            self._saved_ids.append(request.checkpoint_id)
            return reply
        finally:
            if self._exclusive is request:
                self._exclusive, self._is_publishing = None, False

    def _export_all(self, request: Commit, folder: str, extension: Extension | None) -> Rounds[Work, Export]:
        if not self.is_ready():
            raise ExportFailedError(f"{self.instance} is no longer ready. Resume, and prepare under a new id.")
        if restarts := sorted(self._unsavable.intersection(request.scope or ())):
            raise RestartInScopeError(
                f"{', '.join(restarts[:10])} cannot be saved. Leave the restarts out of the scope."
            )
        entries = self._in_scope(request)
        export = Export(self.kind, self.instance, request, folder)
        seconds = self._wait_budget(request) if extension else None
        exported = yield [Work("export", self._hooks.export, (e, request.checkpoint_id), seconds) for e in entries]
        self._check_current(request)
        export.collect(zip(entries, exported, strict=True), is_all_or_nothing=not extension)
        self._export = export
        return export

    def _in_scope(self, request: Commit) -> list[Entry]:
        entries, scope = list(self.entries.values()), request.scope
        if self.mode is CheckpointMode.RESTART_ONLY:
            return []
        if self.kind is Kind.MODEL and request.episode_ids:  # After a restart its store has ledgers without an entry.
            named = dict.fromkeys(each.episode for each in request.episode_ids)
            entries = [Entry(episode.rollout_id, episode) for episode in named]
        left_out = self._unsavable | self._carried_restarts
        return [
            entry
            for entry in entries
            if entry.episode and entry.episode not in self.marks and entry.capture_key not in left_out
            if scope is None or entry.capture_key in scope
        ]

    def _on_write(self, request: Write, extension: Extension) -> _Reply:
        export = self._export
        if export is None or export.error or export.request.checkpoint_id != request.checkpoint_id:
            raise InvalidPhaseError(
                f"{self.instance} holds no commit of {request.checkpoint_id}. Take a new checkpoint."
            )
        return {"manifest": (yield from export.write(self._hooks, None)).model_dump(mode="json")}

    def _begin_to_publish(self, request: Commit) -> None:
        self._check_current(request)
        self._is_publishing = True

    def _on_restore(self, request: Restore, extension: Extension | None) -> _Reply:
        yield from self._await_exclusive(request, extension)
        takes_over = extension is not None and extension.epoch > self.epoch
        if stored := self._phases.look_up(request, self._now(), despite_open=takes_over):
            return stored
        folder = self._folder(request)
        scope = [each.episode for each in request.episode_ids]
        if extension and not takes_over:
            raise StaleCheckpointError(f"Epoch {extension.epoch} has begun already. Restore under a later one.")
        if not extension and (self.entries or self.running_steps()):
            raise CheckpointError(f"{self.instance} is in use. Restart it, or restore with gym-core's controller.")
        self._exclusive, self.is_restoring = request, True
        entries: list[Entry] = []
        try:
            if not extension:
                yield from self._set_marks(scope)
            source, records, failed = yield from read_export(
                self._hooks, self.kind, self.instance, folder, request, extension
            )
            if extension:
                yield from self._start_epoch(request, extension)
                yield from self._set_marks(scope)
            else:
                yield from self._discard(None)
            entries = [Entry(record.key, record.episode.next, unclaimed=True) for record in records]
            failed |= yield from self._install(entries, records, request)
            if failed and not extension:
                check_deadline(request, self._now())
                raise files.damaged(": ".join(next(iter(failed.items()))))
            unrestored = {EpisodeId.from_capture_key(key).next for key in failed}
            yield from self._free([entry for entry in entries if entry.episode in unrestored], request)
            entries = [entry for entry in entries if entry.episode not in unrestored]
            restored = sorted(entry.capture_key for entry in entries)
            reply: JsonObject = {"phase": Phase.RESTORED.value, "source_checkpoint_id": source, "restored": restored}
            if failed:
                reply["failed"] = failed
            if not self._phases.finish(request, reply, self._now()):
                raise StaleCheckpointError(f"{request.checkpoint_id} was resumed during its restore. Use a new id.")
            self.entries.update((entry.key, entry) for entry in entries)
            self._saved_ids.append(request.checkpoint_id)
            return reply
        except GymError:
            if entries:
                yield from self._free(entries, request)
                yield from self._discard(None)
            raise
        finally:
            self._exclusive, self.is_restoring = None, False

    def _install(
        self, entries: list[Entry], records: list[files.Stored], request: Restore
    ) -> Rounds[Work, dict[str, str]]:
        if self.mode is CheckpointMode.RESTART_ONLY:
            return {each.episode.capture_key: f"{self.instance} is now restart_only" for each in records}
        pairs = zip(entries, records, strict=True)
        seconds = self._wait_budget(request)
        outcomes = yield [Work("install", self._hooks.install, (entry, each.fields), seconds) for entry, each in pairs]
        return {
            record.episode.capture_key: f"{self.instance} could not install it: {cause_of(outcome)}"
            for record, outcome in zip(records, outcomes, strict=True)
            if isinstance(outcome, Exception)
        }

    def _on_reset(self, request: Reset, extension: Extension) -> _Reply:
        yield from self._await_exclusive(request, extension)
        if extension.epoch > self.epoch:
            self._exclusive, self.is_restoring = request, True
            try:
                yield from self._start_epoch(request, extension)
            finally:
                self._exclusive, self.is_restoring = None, False
        return {"epoch": self.epoch}

    def _start_epoch(self, request: ControlRequest, extension: Extension) -> Rounds[Work, None]:
        """All that the last controller left goes: its open checkpoint, its work, its journals and its marks."""
        self._phases.abort()
        self._reopen()
        self.epoch = extension.epoch
        yield from self._free(list(self.entries.values()), request)
        self.entries.clear()  # Also those that would not end. The epoch keeps them from changing anything.
        yield from self._discard(None)
        self.marks = RetiredAttempts()
        yield from self._remember([Delete(OWNER), Put(OWNER, _EPOCH, str(self.epoch).encode()), self._resumed()])

    def _on_resume(self, request: Resume, extension: Extension | None) -> _Reply:
        if self._is_publishing and self._is_current(request):
            yield from self._wait(lambda: not self._is_publishing, self._seconds_left(request))
            if self._is_publishing:
                raise DeadlineExceededError(f"{self.instance} is still finishing its commit. Resume again.")
        if stored := self._begin(request, extension):
            return stored
        was_open = self._is_current(request)
        self._phases.finish(request, {}, self._now())
        if was_open:
            self._reopen()
        yield [Work("remember", self._hooks.remember, ([self._resumed()],))]  # A full disk must not keep it closed.
        return {"phase": Phase.IDLE.value, "idempotent": not was_open}

    def _on_retire(self, request: Retire, extension: Extension | None) -> _Reply:
        if self.is_restoring:
            yield from self._await_exclusive(request, extension)
        self._begin(request, extension)
        episodes = {each.episode for each in request.episode_ids}
        self.marks.mark_retired(episodes)
        entries = self._marked({episode.rollout_id for episode in episodes})
        for entry in entries:
            if self.kind is Kind.RESOURCES and entry.episode:
                self.marks.mark_retired_sessions(entry.episode, [entry.key])
        yield from self._remember([self._mark_of(episode) for episode in episodes])
        check_deadline(request, self._now())
        if faults := (yield from self._free(entries, request)):
            check_deadline(request, self._now())
            raise CheckpointError(f"{self.instance} could not free {faults[0]}. Retire it again.")
        return {"retired_count": len(episodes)}

    def _on_forget(self, request: Forget, extension: Extension | None) -> _Reply:
        if self.is_restoring:
            yield from self._await_exclusive(request, extension)
        self._begin(request, extension)
        rollout_ids = set(request.rollout_ids)
        if left := self._marked(rollout_ids):
            raise RetireIncompleteError(f"{left[0].capture_key} still has live state. Retire it again, then forget it.")
        named = [each for each in self.entries.values() if each.episode and each.episode.rollout_id in rollout_ids]
        busy = {step.entry.key for step in self.running_steps()}
        done = [each for each in named if each.unclaimed or (self.kind is Kind.MODEL and each.key not in busy)]
        running = {each.episode.rollout_id for each in set(named) - set(done) if each.episode}
        yield from self._free(done, request)
        yield from self._discard(sorted(rollout_ids - running))
        self.marks.forget(rollout_ids)
        yield from self._remember([Delete(OWNER, _MARK + rollout_id) for rollout_id in rollout_ids])
        return {"forgotten_count": len(rollout_ids)}

    def _on_release(self, request: Release, extension: Extension | None) -> _Reply:
        if request.checkpoint_id in list(self._saved_ids)[:-1]:
            raise StaleCheckpointError(
                f"{self._saved_ids[-1]} is newer than {request.checkpoint_id}. Release under it."
            )
        self._begin(request, extension)
        [outcome] = yield [Work("release", self._hooks.release, (request.kept,), self._seconds_left(request))]
        if isinstance(outcome, Exception):
            raise CheckpointError(f"{self.instance} could not release its snapshots: {cause_of(outcome)}. Try again.")
        return {"released": True}

    def _free(self, entries: list[Entry], request: ControlRequest) -> Rounds[Work, list[str]]:
        """Returns the faults. An entry that has one stays, so that it is not forgotten with live state."""
        outcomes = yield [Work("free", self._hooks.free, (entry,), self._wait_budget(request)) for entry in entries]
        faults = []
        for entry, outcome in zip(entries, outcomes, strict=True):
            if isinstance(outcome, Exception):
                faults.append(f"{entry.capture_key}: {cause_of(outcome)}")
            else:
                self.end(entry)
        return faults

    def _discard(self, rollout_ids: list[str] | None) -> Rounds[Work, None]:
        if rollout_ids != []:
            yield from on_disk(Work("discard", self._hooks.discard, (rollout_ids,)))

    def _set_marks(self, episodes: list[EpisodeId]) -> Rounds[Work, None]:
        """Marks above these came from a run that the restore undoes."""
        self.marks.forget(episode.rollout_id for episode in episodes)
        self.marks.mark_retired(episodes)
        yield from self._remember([self._mark_of(episode) for episode in episodes])

    def _remember(self, changes: list[Change]) -> Rounds[Work, None]:
        yield from on_disk(Work("remember", self._hooks.remember, (changes,)))

    def _mark_of(self, episode: EpisodeId) -> Put:
        return Put(OWNER, _MARK + episode.rollout_id, str(self.marks.highest[episode.rollout_id]).encode())

    def _resumed(self) -> Put:
        return Put(OWNER, _RESUMED, strict_json.dumps(list(self._phases.resumed)))

    def _marked(self, rollout_ids: Iterable[str]) -> list[Entry]:
        return [
            entry
            for entry in self.entries.values()
            if entry.episode and entry.episode.rollout_id in rollout_ids and entry.episode in self.marks
        ]

    def _await_exclusive(self, request: ControlRequest, extension: Extension | None) -> Rounds[Work, None]:
        if self._exclusive:
            yield from self._wait(lambda: not self._exclusive, self._seconds_left(request))
            self._check_epoch(extension)
        if self._exclusive:
            raise DeadlineExceededError(
                f"{self.instance} is still busy with {self._exclusive.checkpoint_id}. Try again."
            )

    def _wait(self, condition: Callable[[], bool], seconds: float) -> Rounds[Work, None]:
        yield [Work("wait_ready", self._hooks.wait, (condition, seconds))]

    def _begin(self, request: ControlRequest, extension: Extension | None) -> JsonObject | None:
        return self._phases.begin(request, self._now(), max_grace=_SHORT_LEASE_GRACE if extension else None)

    def _reopen(self) -> None:
        self._reopened_at = self._monotonic()
        self._carried_restarts, self._stragglers, self._unsavable = set(), {}, set()
        if isinstance(self._exclusive, Commit):
            self._exclusive, self._is_publishing = None, False
        if self._export and self._export.manifest:
            self._export.records = []

    def _check_epoch(self, extension: Extension | None) -> None:
        if extension and extension.epoch < self.epoch:
            raise StaleCheckpointError(f"A later controller has taken {self.instance} over. Stop this one.")

    def _is_current(self, request: ControlRequest) -> bool:
        return self._phases.checkpoint_id == request.checkpoint_id

    def _check_current(self, request: ControlRequest) -> None:
        if not self._is_current(request):
            raise StaleCheckpointError(f"{request.checkpoint_id} was resumed during its commit. Use a new id.")

    def _folder(self, request: Commit | Restore) -> str:
        return self._hooks.locate(request.checkpoint_dir, files.folder_of(self.kind, self.instance))

    def _seconds_left(self, request: ControlRequest) -> float:
        return max(request.deadline_ts - self._clock(), 0.0)

    def _wait_budget(self, request: ControlRequest) -> float:
        """How long to wait for others. The rest is for the reply, and for later stages under the same deadline."""
        left = self._seconds_left(request)
        return left - min(left / 4, _MAX_SECONDS_KEPT_BACK)

    def _now(self) -> Now:
        return Now(self._clock(), self._monotonic())
