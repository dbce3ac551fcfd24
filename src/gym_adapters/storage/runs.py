"""Reading a run from outside, also while it is live. Its journal is never opened, so no reader keeps a run out."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from gym_adapters.pages import read_page
from gym_adapters.rows import BadLine, place_of_row, read_results, read_rows
from gym_adapters.storage.files import write_durably
from gym_adapters.storage.outputs import RunFiles
from gym_adapters.storage.status import read_status
from gym_core import InputError
from gym_core.rollout.metrics import Tally
from gym_core.rollout.results import comparable
from gym_core.seeing.comparison import Scores
from gym_core.seeing.report import RunReport
from gym_core.seeing.rollout_view import RolloutView
from gym_core.seeing.search import Search
from gym_core.seeing.standing import Attempts
from gym_core.seeing.timeline import ProcessHistory, histories_in
from gym_core.strict_json import JsonObject


class Run:
    def __init__(self, results: Path) -> None:
        is_starting = results.suffix == ".jsonl" and RunFiles(results).journal.exists()
        if not (results.is_file() or is_starting):
            raise InputError(f"There is no run at {results}. Give the file that was its --output, with its suffix.")
        self.outputs = RunFiles(results)

    @property
    def is_live(self) -> bool:
        """Whether a process holds the journal's lock. Asking takes none."""
        try:
            with self.outputs.journal.open("rb") as journal:
                os.lockf(journal.fileno(), os.F_TEST, 0)
        except OSError as error:
            return isinstance(error, BlockingIOError | PermissionError) and os.access(self.outputs.journal, os.R_OK)
        return False

    def lives(self) -> list[ProcessHistory]:
        lines = read_rows(self.outputs.timeline, keep_going=True) if self.outputs.timeline.is_file() else ()
        live_since = read_status(self.outputs.journal).get("opened", 0.0) if self.is_live else math.inf
        return histories_in((line for _, line in lines), live_since=live_since)

    def state(self) -> str:
        if self.is_live:
            return "running"
        if lives := self.lives():
            return lives[-1].ending
        return "stopped" if self.outputs.journal.exists() else "ended"

    def status(self) -> JsonObject:
        """After a kill, what is said of steps in flight is from the last second before it."""
        lives = self.lives()
        if lives:
            finished, failed = _lines_in(self.outputs.results), _lines_in(self.outputs.failures)
        else:  # Another program's results, if they are results at all.
            scores = self.scores()
            finished, failed = scores.finished, scores.failed
        published = read_status(self.outputs.journal)
        return {
            "state": self.state(),
            "total": lives[-1].notes[-1].total if lives else None,
            "finished": finished,
            "failed": failed,
            **{name: published.get(name) for name in ("pid", "host", "kill_would_repeat", "waiting_for", "pace")},
            "running": published.get("running", 0),
            "oldest_steps": published.get("oldest_steps", []),
            "seconds_old": round(time.time() - published["time"], 1) if "time" in published else None,
            "kills": sum(life.ending == "killed" for life in lives),
            "turns_recovered": sum(life.notes[-1].reused_turns for life in lives),
        }

    def scores(self) -> Scores:
        scores = Scores()
        self.feed_rollouts(lambda result: scores.add(comparable(result)), partial(scores.add, is_failure=True))
        return scores

    def write_report(
        self, path: Path, pass_threshold: float | None = None, parents: "Run | None" = None, tally: Tally | None = None
    ) -> int:
        """Returns the number of rollouts."""
        if path.suffix not in (".html", ".htm"):
            raise InputError(f"{path} is no name for a page. Give a file that ends in .html.")
        rule = self.outputs.recorded_pass_rule()
        report = RunReport(rule and rule.with_threshold(pass_threshold), tally or Tally())
        self.feed(self.outputs.training_rows, report.add_training_row)
        self.feed_rollouts(report.add_result, report.add_failure)
        if parents:
            if not report.missing_parents:
                raise InputError(f"{self.outputs.results} has no result of a fork. Leave out --parent.")
            parents.feed(parents.outputs.results, report.add_parent)
            for name in report.missing_parents:
                raise InputError(f"{parents.outputs.results} has no result {name!r:.60}. Give the run that was forked.")
        write_durably(path, report.page(read_page("report"), self.outputs.results.name, self.lives()))
        return len(report)

    def rollout(self, rollout_id: str) -> RolloutView:
        """A result or a failure, by the id that the report gives it."""
        search = Search(rollout_id)
        self.feed_rollouts(search.add_result, search.add_failure)
        self.feed(self.outputs.training_rows, search.add_training_row)
        return search.found()

    def feed_rollouts(self, add_result: Callable[[Any], object], add_failure: Callable[[Any], object]) -> None:
        """The results, and then the failures that no later attempt has replaced."""
        attempts = Attempts()

        def note_and_add(result: Any) -> None:
            attempts.note_result(result)
            add_result(result)

        self.feed(self.outputs.results, note_and_add)
        self.feed(self.outputs.failures, attempts.note_failure)
        self.feed(self.outputs.failures, lambda line: attempts.is_the_last(line) and add_failure(line))

    def feed(self, path: Path, add: Callable[[Any], object]) -> None:
        """A last line may still be on its way, or was cut short by a kill."""
        torn = None
        for line, row in read_results(path, keep_going=True) if path.exists() else ():
            if torn or (isinstance(row, BadLine) and not self.outputs.journal.exists()):
                raise torn or row
            if isinstance(row, BadLine):
                torn = row
                continue
            try:
                add(row)
            except InputError as error:
                raise InputError(f"{place_of_row(path, line)}: {error}") from None


def _lines_in(path: Path) -> int:
    with suppress(OSError), path.open("rb") as file:
        return sum(line.endswith(b"\n") and not line.isspace() for line in file)
    return 0
