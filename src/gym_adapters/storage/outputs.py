"""The files of a collection. They are views of the journal, so they can always be written again."""

import itertools
import logging
import os
from collections.abc import AsyncIterable
from contextlib import suppress
from pathlib import Path

from gym_adapters.storage.files import replacing, reporting
from gym_core import Outcome, strict_json
from gym_core.rollout.report import Tally, output_row
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)


class Outputs:
    def __init__(self, results: Path, environment: str) -> None:
        self.results = results
        self.failures = results.with_name(f"{results.stem}_failures.jsonl")
        self.metrics = results.with_name(f"{results.stem}_aggregate_metrics.json")
        self.journal = results.with_name(f"{results.stem}_journal.sqlite")
        self.tally = Tally()
        self._environment = environment

    @property
    def paths(self) -> dict[str, Path]:
        return {"results": self.results, "failures": self.failures, "metrics": self.metrics, "journal": self.journal}

    async def rebuild(self, outcomes: AsyncIterable[Outcome], *, keep_foreign_rows: bool) -> None:
        """Write both row files afresh. Old results with lines that the journal lacks are set aside, not lost."""
        lines: set[int] = set()
        with replacing(self.results) as results, replacing(self.failures) as failures:
            async for outcome in outcomes:
                line = self._count(outcome)
                (failures if outcome.failure else results).write(line)
                lines.add(hash(line))
            if keep_foreign_rows and (number := self._first_line_outside(lines)):
                self._set_aside(number)
            self.metrics.unlink(missing_ok=True)

    def append(self, outcome: Outcome) -> None:
        path, line = self.failures if outcome.failure else self.results, self._count(outcome)
        with reporting(path):
            size = path.stat().st_size if path.exists() else 0
            try:
                with path.open("ab") as file:
                    file.write(line)
            except OSError:
                with suppress(OSError):
                    os.truncate(path, size)  # Readers never meet half a row.
                raise

    def write_metrics(self, allowed_changes: list[JsonObject]) -> None:
        notes = {"allowed_changes": allowed_changes} if allowed_changes else {}
        with replacing(self.metrics) as file:
            file.write(strict_json.dumps([self.tally.aggregate_metrics(self._environment) | notes]) + b"\n")

    def _count(self, outcome: Outcome) -> bytes:
        self.tally.add(outcome)
        return strict_json.dumps(output_row(outcome, self._environment)) + b"\n"

    def _first_line_outside(self, lines: set[int]) -> int | None:
        if not self.results.exists():
            return None
        with self.results.open("rb") as file:
            return next((n for n, line in enumerate(file, 1) if hash(line) not in lines and line.strip()), None)

    def _set_aside(self, line_number: int) -> None:
        names = (self.results.with_name(f"{self.results.name}.old-{n}") for n in itertools.count(1))
        kept = self.results.rename(next(name for name in names if not name.exists()))
        _log.warning(
            "%s is damaged or out of date from line %d. It is written again from the journal; the old file is now %s.",
            *(self.results, line_number, kept),
        )
