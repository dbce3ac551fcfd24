"""The status file beside a journal. It tells other processes, which the lock keeps out, how far the owner is."""

from contextlib import suppress
from pathlib import Path

from gym_adapters.storage.files import replacing
from gym_core import StorageError, strict_json
from gym_core.migrations import STATUS
from gym_core.strict_json import JsonObject


def write_status(journal: Path, status: JsonObject) -> None:
    # The status is a courtesy. A real fault of the disk shows at the next commit.
    with suppress(StorageError), replacing(_path_of(journal), sync=False) as file:
        file.write(strict_json.dumps({STATUS.key: STATUS.version} | status))


def read_status(journal: Path) -> JsonObject:
    """It is empty if the file is missing or damaged."""
    path = _path_of(journal)
    try:
        return STATUS.read(strict_json.loads(path.read_bytes()), str(path), StorageError)
    except (OSError, ValueError):
        return {}


def remove_status(journal: Path) -> None:
    with suppress(OSError):
        _path_of(journal).unlink()


def _path_of(journal: Path) -> Path:
    return journal.with_name(f"{journal.name}.status")
