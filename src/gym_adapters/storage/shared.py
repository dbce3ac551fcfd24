"""The same records in a file that several processes use at once."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from gym_adapters.storage.database import Database
from gym_core.migrations import TOKEN_STORE
from gym_core.records import Batch, Put


class SharedDatabase(Database):
    """Each transaction holds the file's lock. It keeps a rollback journal: a shared write-ahead log needs one host."""

    _APPLICATION_ID = 0x67796D74  # "gymt"
    _FORMAT = TOKEN_STORE
    _WHAT = "token store"
    _BUSY_SECONDS = 120.0

    @contextmanager
    def transaction(
        self, owners: Sequence[str], *, writes: bool, without: str | None
    ) -> Iterator[tuple[list[Put], Batch]]:
        """The records of these owners and of their `-aN`, `without` the slots that begin so.

        What is added to the batch is durable after the block.
        """
        with self._guarded(), self._file_locked(), self._sqlite:
            self._sqlite.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            self._stored_version()  # A newer gym-core may have upgraded the file since it was opened.
            wanted = "(owner = ?1 OR (owner > ?1 || '-a0' AND owner < ?1 || '-a:')) AND instr(slot, ?2) IS NOT 1"
            batch = Batch()
            yield [Put(*row[1:]) for owner in owners for row in self._select(wanted, owner, without)], batch
            if batch:
                self._apply(batch)

    def _claim(self, opened: ExitStack) -> None:
        with self._file_locked():
            self._connect(opened)
            self._set_up("TRUNCATE")
