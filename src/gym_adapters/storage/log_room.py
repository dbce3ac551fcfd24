"""Room at the end of SQLite's write-ahead log, made ahead of the commits that will use it.

Syncing a file that has grown costs about twice as much as syncing one that was overwritten, because the file system
must commit the new size too. SQLite overwrites its log only once that is full, and a checkpoint empties it again. So
until then the log grows here, by many commits' worth of zeros at once. SQLite takes zeros for the end of the log.
"""

import os
from contextlib import suppress
from pathlib import Path

LOG_PAGES = 4000
"""After this many, SQLite copies the log to the file and starts again. A page that was written often is copied once."""

_STEP_BYTES = 2**19
_FULL_BYTES = LOG_PAGES * 4096


class LogRoom:
    def __init__(self, database: Path) -> None:
        self._log = os.open(f"{database.resolve()}-wal", os.O_WRONLY | os.O_APPEND)
        self._size = 0

    def make(self) -> None:
        """Call it between transactions. The next commit's sync covers the zeros, and nothing depends on them."""
        if self._size >= _FULL_BYTES:
            return
        with suppress(OSError):  # A full disk is for the commit to report.
            size = os.fstat(self._log).st_size
            if size >= _FULL_BYTES:  # As a killed run may have left it.
                self._size = size
            elif size > self._size:  # SQLite has written past the room.
                self._size = size + os.write(self._log, bytes(_STEP_BYTES))

    def note_emptied(self) -> None:
        self._size = 0

    def close(self) -> None:
        os.close(self._log)
