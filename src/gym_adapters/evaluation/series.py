"""The checkpoints of one `gym eval run`: the two newest, in a directory that may hold other things too."""

import logging
import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import anyio
from attrs import define, field

from gym_adapters.evaluation.eval_rollouts import EvalRollouts
from gym_adapters.storage import checkpoints
from gym_adapters.storage.files import replacing, reporting, write_durably
from gym_adapters.threads import in_thread
from gym_core import Checkpoint, CheckpointError, GymError, InvalidStateError, RestoreResult
from gym_core.checkpoint.root import ROOT_MANIFEST

_log = logging.getLogger(__name__)

_KEPT = 2
_PID = "collector.pid"


@define
class Series:
    directory: Path
    every: float | None = None
    timeout: float = 60.0
    restored: tuple[str, RestoreResult] | None = field(default=None, init=False)
    _is_ending: bool = field(default=False, init=False)
    _lock: anyio.Lock = field(factory=anyio.Lock, init=False)

    def published(self, run_id: str = "") -> list[Path]:
        """Newest first. A checkpoint's name ends in the start of its run's id."""
        return sorted(
            (each.parent for each in self.directory.glob(f"ckpt-*-{run_id[:8] or '*'}/{ROOT_MANIFEST}")), reverse=True
        )

    async def resume(self, rollouts: EvalRollouts, *, may_adopt: bool) -> None:
        """Restore the newest sound checkpoint."""
        rollouts.check_can_write(self.directory)
        with reporting(self.directory):
            self.directory.mkdir(parents=True, exist_ok=True)
        with replacing(self.directory / _PID, sync=False) as file:
            file.write(str(os.getpid()).encode())
        has_journal = bool(rollouts.position)
        found = self.published(rollouts.run_id) if has_journal else self.published() if may_adopt else []
        if has_journal and not rollouts.progress.waiting:
            return
        for path in found:
            try:
                self.restored = path.name, await rollouts.go_on_from(path, self.timeout)
            except InvalidStateError as error:
                _log.warning("A checkpoint is passed over. %s", error)
                has_journal = bool(rollouts.position)
            else:
                for key, cause in self.restored[1].failed.items():
                    _log.warning("Rollout %s runs again from its input: %s.", key, cause)
                return
        if found and not has_journal:
            raise InvalidStateError(f"No checkpoint in {self.directory} can be used. Start again with --overwrite.")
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
            name = f"ckpt-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{rollouts.run_id[:8]}"
            try:
                checkpoint = await rollouts.checkpoint(self.directory / name, checkpoint_id=name, timeout=self.timeout)
                await in_thread(write_durably, self.directory / checkpoints.LATEST, [name.encode()])
            except GymError as error:
                _log.warning("The checkpoint failed. %s", error)
                await in_thread(checkpoints.remove, self.directory / name)
                return None
            for straggler in checkpoint.stragglers:
                _log.warning("The checkpoint did not wait any longer: %s.", straggler)
            for key, cause in checkpoint.failed.items():
                _log.warning("Rollout %s is not in the checkpoint: %s.", key, cause)
            await self._prune(rollouts, name)
            return checkpoint

    async def finish(self) -> None:
        """Let a save that is under way end, and begin no other."""
        await self._lock.acquire()

    def close(self) -> None:
        """Nobody is left to signal."""
        with suppress(OSError):
            (self.directory / _PID).unlink()

    async def _prune(self, rollouts: EvalRollouts, newest: str) -> None:
        older = [path.name for path in self.published(rollouts.run_id) if path.name != newest][: _KEPT - 1]
        for path in self.directory.glob(f"ckpt-*-{rollouts.run_id[:8]}"):
            if path.name not in (newest, *older):
                await in_thread(checkpoints.remove, path)
        try:
            await rollouts.release([*reversed(older), newest])
        except CheckpointError as error:
            _log.warning("Old snapshots are kept for now. %s", error)
