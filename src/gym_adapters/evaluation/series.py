"""The checkpoints of one `gym eval run`: the two newest, in a directory or bucket that may hold other things too."""

import logging
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from pathlib import Path

import anyio

from gym_adapters.evaluation.eval_rollouts import EvalRollouts
from gym_adapters.storage.places import InDirectory, place_of
from gym_core import (
    Checkpoint,
    CheckpointError,
    GymError,
    InputError,
    InvalidStateError,
    OutageError,
    RestoreResult,
    StorageError,
)

_log = logging.getLogger(__name__)

_KEPT = 2
_TIME = "%Y%m%dT%H%M%S.%f"


class Series:
    def __init__(self, directory: str | Path, every: float | None = None, timeout: float = 60.0) -> None:
        self.every, self.timeout = every, timeout
        self.restored: tuple[str, RestoreResult] | None = None
        self.newest: str | None = None
        """This run's newest checkpoint that is known to be whole."""
        self.has_none = False
        """Known only once the place has been listed."""
        self.has_saved_its_last = False
        self._place = place_of(directory, timeout)
        self._is_ending = False
        self._damaged: set[str] = set()
        self._lock = anyio.Lock()

    def __str__(self) -> str:
        return str(self._place)

    def root_for_servers(self, beside_outputs: Path) -> Path:
        """The checkpoint root of the servers that the run starts itself."""
        return self._place.path if isinstance(self._place, InDirectory) else beside_outputs.absolute()

    async def published(self, run_id: str = "") -> list[str]:
        """Their names, newest first."""
        return [name for name in await self._begun(run_id) if await (self._place / name).is_published()]

    async def resume(self, rollouts: EvalRollouts, *, may_adopt: bool) -> None:
        """Restore the newest sound checkpoint. A store that is down is an error, and never a reason to start anew."""
        rollouts.check_can_write(self._place)
        await self._place.begin_series()
        has_journal = bool(rollouts.position)
        everyones = await self.published()
        self.has_none = not everyones
        if not (has_journal or may_adopt):
            # Or a fresh machine would take up the run that was discarded, which may also save yet.
            if everyones or not isinstance(self._place, InDirectory):
                await self._save(rollouts, takes_over=True)
            return
        found = [name for name in everyones if name.endswith(rollouts.run_id[:8] if has_journal else everyones[0][-8:])]
        if has_journal:
            self._check_is_own(everyones, rollouts)
        self.newest = found[0] if found else None
        own = await rollouts.last_landmark()
        may_be_overtaken = own and found and found[0] > own.checkpoint
        if has_journal and not (rollouts.progress.waiting or may_be_overtaken):
            return
        for name in found:
            try:
                self.restored = name, await rollouts.go_on_from(self._place / name, self.timeout)
            except InvalidStateError as error:
                _log.warning("A checkpoint is passed over. %s", error)
                self._damaged.add(name)
                self.newest = next((each for each in found if each not in self._damaged), None)
                has_journal = bool(rollouts.position)
            else:
                for key, cause in self.restored[1].failed.items():
                    _log.warning("Rollout %s runs again from its input: %s.", key, cause)
                return
        if found and not has_journal:
            raise InvalidStateError(f"No checkpoint in {self._place} can be used. Start again with --overwrite.")
        if found:
            await rollouts.reset_servers()

    async def save_regularly(self, rollouts: EvalRollouts) -> None:
        while self.every:
            await anyio.sleep(self.every)
            if rollouts.progress.running:
                await self.save(rollouts)

    async def save(self, rollouts: EvalRollouts, *, is_last: bool = False) -> Checkpoint | None:
        """A failure is a warning: the run goes on, and the checkpoints before this one stand."""
        self._is_ending |= is_last
        async with self._lock:
            if self._is_ending and not is_last:
                return None
            try:
                return await self._save(rollouts, is_last=is_last)
            except GymError as error:
                _log.warning("The checkpoint failed. %s", error)
                return None

    async def finish(self, rollouts: EvalRollouts) -> None:
        """Let a save that is under way end, and begin no other. A bucket gets the results, which must outlive us."""
        await self._lock.acquire()
        if isinstance(self._place, InDirectory):
            return
        try:
            await self._save(rollouts, is_last=True)
        except InputError:
            raise  # The address is another run's, so the same command would not help.
        except GymError as error:
            raise StorageError(
                f"The run has ended and its outputs are written, but its last checkpoint failed. {error} "
                "The same command takes it again."
            ) from None

    async def stop(self, rollouts: EvalRollouts, error: GymError) -> None:
        """After an error, such as an outage or a spent budget. The node may go once this process has."""
        if isinstance(self._place, InDirectory) or self._is_ending or rollouts.is_interrupted:
            return
        # Servers and snapshots have lost the stopped rollouts by now. A regular save during the outage has them.
        has_a_better_one = isinstance(error, OutageError) and self.every and self.newest
        if rollouts.journal_is_all or not has_a_better_one:
            await self.save(rollouts, is_last=True)

    def close(self) -> None:
        self._place.end_series()

    async def _save(self, rollouts: EvalRollouts, *, is_last: bool = False, takes_over: bool = False) -> Checkpoint:
        if not (takes_over or isinstance(self._place, InDirectory)):
            self._check_is_own(await self.published(), rollouts)
        name = f"ckpt-{await self._next_time():{_TIME}}-{rollouts.run_id[:8]}"
        await rollouts.note_landmark(name)
        try:
            checkpoint = await rollouts.save_at(self._place / name, name, self.timeout, is_last=is_last)
            if not isinstance(self._place, InDirectory):  # It stays, and is found without `LATEST`.
                self._note_whole(name, is_last)
            await self._place.set_latest(name)
        except GymError:
            if isinstance(self._place, InDirectory):  # A bucket may be down. The next save that succeeds clears it.
                await (self._place / name).remove()
            raise
        self._note_whole(name, is_last)
        for straggler in checkpoint.stragglers:
            _log.warning("The checkpoint did not wait any longer: %s.", straggler)
        for key, cause in checkpoint.failed.items():
            _log.warning("Rollout %s is not in the checkpoint: %s.", key, cause)
        try:
            await self._prune(rollouts, name)
        except StorageError as error:
            _log.warning("Old checkpoints are kept for now. %s", error)
        return checkpoint

    def _check_is_own(self, published: list[str], rollouts: EvalRollouts) -> None:
        """A fresh machine continues the run that has the newest checkpoint, so an address is that run's."""
        if published and not published[0].endswith(rollouts.run_id[:8]) and not isinstance(self._place, InDirectory):
            raise InputError(f"{self._place} holds the checkpoints of another run. Give this one its own address.")

    def _note_whole(self, name: str, is_last: bool) -> None:
        self.newest, self.has_none, self.has_saved_its_last = name, False, is_last

    async def _next_time(self) -> datetime:
        """Names give the order, and this machine's clock may be behind that of the one before."""
        times = [datetime.now(UTC)]
        for name in await self._begun(""):
            with suppress(ValueError):
                times.append(datetime.strptime(name.split("-")[1], _TIME).replace(tzinfo=UTC) + timedelta.resolution)
        return max(times)

    async def _begun(self, run_id: str) -> list[str]:
        """Newest first, whole or not. A checkpoint's name ends in the start of its run's id."""
        pattern = f"ckpt-*-{run_id[:8] or '*'}"
        return sorted((name for name in await self._place.folders() if fnmatchcase(name, pattern)), reverse=True)

    async def _prune(self, rollouts: EvalRollouts, newest: str) -> None:
        older = [name for name in await self.published(rollouts.run_id) if name not in (newest, *self._damaged)]
        older = older[: _KEPT - 1]
        for name in await self._begun(rollouts.run_id):
            if name not in (newest, *older):
                await (self._place / name).remove()
        try:
            await rollouts.release_all_but([*reversed(older), newest])
        except CheckpointError as error:
            _log.warning("Old snapshots are kept for now. %s", error)
