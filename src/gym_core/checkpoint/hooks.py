"""What a participant asks of the server around it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gym_core.checkpoint.gate import Entry
from gym_core.records import Change
from gym_core.strict_json import JsonObject


class Work(NamedTuple):
    """One call of a hook. A driver that can should give up on it after `seconds`, and answer `TimeoutError`."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    seconds: float | None = None

    def __call__(self) -> Any:
        return self.function(*self.args)


class Hooks:
    """Write the first four. Under an async driver, all but `locate` and `extras` may be `async def`."""

    keeps_external_state = False
    """Set it where `release` has something to delete."""

    def export(self, entry: Entry, checkpoint_id: str) -> Any:
        """The fields of the entry's record, such as `{"state": ...}` for resources. None leaves it out."""
        raise NotImplementedError

    def install(self, entry: Entry, record: JsonObject) -> Any:
        """Take over a record. `entry.episode` is the attempt that will continue it."""
        raise NotImplementedError

    def write(self, folder: str, name: str, content: bytes) -> Any:
        """Store a file whole and durably."""
        raise NotImplementedError

    def read(self, folder: str, name: str) -> Any:
        """A file's bytes, or None if it is not there."""
        raise NotImplementedError

    def locate(self, checkpoint_dir: str, within: str) -> str:
        """The participant's folder. Raise `InvalidStateError` for a place that is not allowed."""
        return f"{checkpoint_dir}/{within}"

    def free(self, entry: Entry) -> Any:
        """End the entry's work and release its live state. It may be called again."""

    def discard(self, rollout_ids: Sequence[str] | None) -> Any:
        """Delete the journals of these rollouts, or of all."""

    def cut(self, checkpoint_id: str) -> Any:
        """A model's admission has closed: have its engines save their running generations. It may be called again."""

    def release(self, kept: Sequence[str]) -> Any:
        """Delete the outside snapshots of every checkpoint but these."""

    def remember(self, changes: Sequence[Change]) -> Any:
        """Store marks. A new `Participant` takes them back through `recall`."""

    def wait(self, condition: Callable[[], bool], seconds: float) -> Any:
        """Let running steps go on until `condition()` holds, for at most `seconds`."""

    def extras(self) -> JsonObject:
        """Further `counts`, and other keys, for the status."""
        return {}
