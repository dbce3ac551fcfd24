"""Which of a trainer's weights a restarted job could have again.

A step's number does not name weights: a job that goes back to step 10 reaches step 12 with other ones than before.
Only the starting model and the checkpoints outlast a kill, so weights are named after the files that hold them.
"""

from pathlib import Path

from gym_core.identity import digest

_FOLDER = "global_step_"
_WRITTEN_EACH_TIME = "data.pt"  # verl and SkyRL both have it in each checkpoint, and keep it when they prune weights.


class SavedWeights:
    """One for each process. `model` is the starting model's name or folder, and `resumed_from` a named checkpoint."""

    def __init__(self, model: str, checkpoints: Path, resumed_from: Path | None = None) -> None:
        self._model, self._checkpoints, self._resumed_from = model, checkpoints, resumed_from
        self._of_other_jobs: set[str | None] | None = None

    def name_of(self, version: int) -> str | None:
        """None if the weights after this many steps are saved nowhere. It blocks."""
        if self._of_other_jobs is None:
            self._of_other_jobs = self._stamps_after(version)
        if version == 0:
            files = sorted(file for suffix in ("safetensors", "bin") for file in Path(self._model).glob(f"*.{suffix}"))
            return digest(self._model, [_stamp(file) for file in files])
        folder = self._checkpoints / f"{_FOLDER}{version}"
        if self._resumed_from and self._resumed_from.name == folder.name:
            folder = self._resumed_from
        stamp = _stamp(folder / _WRITTEN_EACH_TIME)
        return None if stamp in self._of_other_jobs else stamp

    def _stamps_after(self, version: int) -> set[str | None]:
        """A checkpoint that is ahead of a job when that begins holds weights which the job will never have."""
        stamps = set()
        for folder in self._checkpoints.glob(f"{_FOLDER}*"):
            step = folder.name.removeprefix(_FOLDER)
            if step.isdecimal() and int(step) > version:
                stamps.add(_stamp(folder / _WRITTEN_EACH_TIME))
        return stamps


def _stamp(file: Path) -> str | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return digest(str(file.resolve()), status.st_size, str(status.st_mtime_ns))
