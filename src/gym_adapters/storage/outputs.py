"""The files of a collection. They are views of the journal, so they can always be written again."""

import itertools
import logging
import os
from collections.abc import AsyncIterable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from attrs import evolve

from gym_adapters.storage.files import replacing, reporting
from gym_adapters.storage.scratch import DiskSorter
from gym_core import InputError, Outcome, strict_json
from gym_core.rollout.figures import Prices
from gym_core.rollout.metrics import BY, PASS_RULE, PRICES, Tally
from gym_core.rollout.results import SEED, indices_of, output_row
from gym_core.rollout.rewards import PassRule
from gym_core.rollout.server_metrics import ServerMetrics
from gym_core.seeing.timeline import Note
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)


class RunFiles:
    def __init__(self, results: Path) -> None:
        self.results = results
        self.failures = results.with_name(f"{results.stem}_failures.jsonl")
        self.metrics = results.with_name(f"{results.stem}_aggregate_metrics.json")
        self.journal = results.with_name(f"{results.stem}_journal.sqlite")
        self.policy_store = results.with_name(f"{results.stem}_policy.sqlite")
        """The second half of the journal, where the agent is a process of NeMo Gym's."""
        self.training_rows = results.with_name(f"{results.stem}_training_rows.jsonl")
        self.timeline = results.with_name(f"{results.stem}_timeline.jsonl")

    def all(self) -> list[Path]:
        derived = [self.results, self.failures, self.metrics, self.training_rows, self.timeline]
        return [*derived, self.journal, self.policy_store]

    def recorded_pass_rule(self) -> PassRule | None:
        """None for a run of ours that has not ended: it records its rule with its metrics."""
        if (metrics := self._recorded()) is None:
            return None if self.journal.exists() else PassRule()
        return PassRule.from_json(metrics.get(PASS_RULE))

    def recorded_tally(self, by: Sequence[str] | None, prices: Prices | None) -> Tally:
        """An empty one. What is not given is as the run had it."""
        metrics = self._recorded() or {}
        recorded = metrics[BY] if isinstance(metrics.get(BY), list) else []
        fields = [str(each["field"]) for each in recorded if isinstance(each, dict) and "field" in each]
        return Tally(by=by or fields, prices=prices or Prices.from_json(metrics.get(PRICES)))

    def _recorded(self) -> JsonObject | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return dict(strict_json.loads(self.metrics.read_bytes())[0])
        return None


class Outputs(RunFiles):
    def __init__(self, results: Path, environment: str, *, capture_tokens: bool = False, seed: int = 0) -> None:
        super().__init__(results)
        self.tally = Tally()
        self.mismatches: list[str] = []
        """What the run was allowed despite. Every result says so."""
        self.server_metrics = ServerMetrics()
        self._has_training_rows = capture_tokens or self.training_rows.exists()  # Once there, it is never left behind.
        self._environment, self._seed = environment, seed

    @property
    def paths(self) -> dict[str, Path]:
        always = {"results": self.results, "failures": self.failures, "metrics": self.metrics, "journal": self.journal}
        return always | ({"training_rows": self.training_rows} if self._has_training_rows else {})

    def check_are_new(self, inputs: Iterable[Path], *, overwrite: bool) -> None:
        """For files that no journal stands behind."""
        there = list(filter(Path.exists, self.paths.values()))
        for each in filter(Path.exists, inputs):
            if any(map(each.samefile, there)):
                raise InputError(f"It would write over its input {each}. Choose another output.")
        if self.journal in there or self.training_rows in there:
            raise InputError(f"{self.results} belongs to a run. Choose another output.")
        if there and not overwrite:
            raise InputError(f"{there[0]} exists. Choose another output, or add --overwrite.")

    def discard_training_rows(self) -> None:
        """Those of a run that is overwritten by one which captures no tokens."""
        self._has_training_rows = False
        with reporting(self.training_rows):
            self.training_rows.unlink(missing_ok=True)

    async def rebuild(self, outcomes: AsyncIterable[Outcome], *, keep_foreign_rows: bool) -> None:
        """Write the row files afresh. Old results with lines that the journal lacks are set aside, not lost."""
        self.tally = evolve(self.tally, sorter=DiskSorter)  # An empty one with the same settings.
        with ExitStack() as stack:
            paths = [path for path in self.paths.values() if path not in (self.metrics, self.journal)]
            files = {path: stack.enter_context(replacing(path)) for path in paths}
            async for outcome in outcomes:
                for path, line in self._lines(outcome):
                    files[path].write(line)
            files[self.results].seek(0)
            if keep_foreign_rows and (number := self._first_line_outside(files[self.results])):
                self._set_aside(number)
            self.metrics.unlink(missing_ok=True)

    def append(self, outcome: Outcome) -> None:
        for path, line in self._lines(outcome):
            with reporting(path):
                size = path.stat().st_size if path.exists() else 0
                try:
                    with path.open("ab") as file:
                        file.write(line)
                except OSError:
                    with suppress(OSError):
                        os.truncate(path, size)  # Readers never meet half a row.
                    raise

    def note(self, note: Note, *, is_first: bool = False) -> None:
        """The timeline is a courtesy. A real fault of the disk shows in the journal."""
        with suppress(OSError), self.timeline.open("wb" if is_first else "ab+") as file:
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")  # A kill has torn the last line.
            file.write(note.model_dump_json().encode() + b"\n")

    def write_metrics(self, allowed_changes: list[JsonObject]) -> None:
        notes: JsonObject = {"allowed_changes": allowed_changes, "mismatches": self.mismatches}
        notes = {name: listed for name, listed in notes.items() if listed}
        with replacing(self.metrics) as file:
            file.writelines(self.tally.aggregate_metrics(self._environment, notes, self.server_metrics))

    def _lines(self, outcome: Outcome) -> list[tuple[Path, bytes]]:
        """Count an outcome, and say what each file gets for it."""
        training_rows = outcome.training_rows() if self._has_training_rows else []
        self.tally.add(outcome, training_rows)
        rows = [(self.training_rows, indices_of(outcome) | row.to_json()) for row in training_rows]
        stamps = {SEED: self._seed, "_gym_mismatches": self.mismatches}
        own = output_row(outcome, self._environment) | {name: value for name, value in stamps.items() if value}
        rows.append((self.failures if outcome.failure else self.results, own))
        return [(path, strict_json.dumps(row) + b"\n") for path, row in rows]

    def _first_line_outside(self, lines: Iterable[bytes]) -> int | None:
        if not self.results.exists():
            return None
        # They are nearly in one order, so only those that the file has not reached yet are held.
        ahead: set[int] = set()
        rest = map(hash, lines)
        with self.results.open("rb") as file:
            for number, line in enumerate(file, 1):
                while line.strip() and hash(line) not in ahead:
                    if (following := next(rest, None)) is None:
                        return number
                    ahead.add(following)
                ahead.discard(hash(line))
        return None

    def _set_aside(self, line_number: int) -> None:
        names = (self.results.with_name(f"{self.results.name}.old-{n}") for n in itertools.count(1))
        kept = self.results.rename(next(name for name in names if not name.exists()))
        _log.warning(
            "%s differs from the journal from line %d: it is damaged, or the journal is from an earlier point. "
            "It is written again from the journal; the old file is now %s.",
            *(self.results, line_number, kept),
        )
