"""A run's tasks: the rows of a source, given their prompts, checked, ordered and limited."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from attrs import define, field
from pydantic import BaseModel

from gym_adapters.environments.parts import Target
from gym_adapters.rows import RowSource, check_rows
from gym_adapters.storage.scratch import DiskRecords
from gym_core import InputError, strict_json
from gym_core.identity import canonical, digest, formerly
from gym_core.model_call import without_nulls
from gym_core.rollout import cells
from gym_core.rollout.binding import Digests
from gym_core.rollout.prompt_rows import PARAMS, prompt_field_of
from gym_core.rollout.task import Task, with_prompt_from
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)


@define(kw_only=True)
class RunInput:
    source: RowSource
    render: Callable[[Any], Any] | None
    prompt_field: str | None
    limit: int | None
    shuffle_seed: int | None

    _task_model: type[BaseModel] | None = field(default=None, init=False)
    _shuffled: DiskRecords | None = field(default=None, init=False)

    def check(self, environment: Target) -> tuple[int, Digests]:
        """How many tasks will run, and a digest of what the rows mean, whatever their format. It comes first."""
        self._check_can_end()
        self._task_model = getattr(environment, "task_model", None)
        self._shuffled = None if self.shuffle_seed is None else DiskRecords(self.limit)
        content, former, began = hashlib.sha256(), hashlib.sha256(), time.monotonic()
        index = 0

        def check(stored: Any) -> None:
            nonlocal index
            environment.check(Task.from_row(row := self._row_of(stored)))
            content.update(text := canonical(row))
            former.update(formerly(lambda: canonical(row)) if b"e+" in text else text)
            self._shuffle_in(index, row)
            index += 1

        count = check_rows(self.source, check, self.limit if self.source.is_endless else None)
        _log.debug("Checked %d rows in %.3f s.", count, time.monotonic() - began)
        if self.source.is_endless:
            return count, Digests(self.source.name, self.source.name)
        self._warn_of_numbers_as_text()
        return min(count, self.limit or count), Digests(content.hexdigest()[:12], former.hexdigest()[:12])

    def rows(self) -> Iterator[tuple[int, JsonObject]]:
        """Each task that runs, after its index. That is its place in the source, shuffled or not."""
        if self._shuffled is not None:
            return (tuple(strict_json.loads(record, any_depth=True)) for record in self._shuffled)
        return enumerate(self._row_of(stored) for _, stored in islice(self.source, self.limit))

    def _check_can_end(self) -> None:
        if self.source.is_endless and self.limit is None:
            raise InputError(f"{self.source.name} has no end. Say how many to run with --limit.")
        if self.source.is_endless and self.shuffle_seed is not None:
            raise InputError(f"{self.source.name} has no end, so it cannot be shuffled. Leave out --shuffle.")

    def _shuffle_in(self, index: int, row: JsonObject) -> None:
        """A row's key depends on nothing but the seed and its place, so a higher limit only adds rows."""
        if self._shuffled is not None:
            key = digest("shuffle", self.shuffle_seed, index).encode()
            if self._shuffled.has_room_for(key):
                self._shuffled.add(key, strict_json.dumps([index, row]))

    def _row_of(self, stored: Any) -> Any:
        if self.source.values == "json":
            return self._with_prompt(stored)
        if self.source.values == "text":
            stored = cells.with_field_names(stored, self._task_model, self.prompt_field)
        shown = stored if self.prompt_field else without_nulls(stored)  # A template would show a null as "None".
        row = stored | self._with_prompt(shown)
        # The request is made first, since its nulls need more care than the others.
        if name := prompt_field_of(row):
            row = with_prompt_from(row, name)
        if not (row.get(PARAMS) or row.get("task_input")):
            return row  # With its empty cells, for the refusal to name.
        if self.source.values == "text":
            row = cells.from_text(row, self._task_model, stored.keys())
        return cells.without_empty(row, self._task_model)

    def _with_prompt(self, row: Any) -> Any:
        if self.prompt_field:
            return with_prompt_from(row, self.prompt_field)
        return self.render(row) if self.render else row

    def _warn_of_numbers_as_text(self) -> None:
        if self.source.values == "text" and not self._task_model:
            _, first = next(iter(self.source))
            if names := cells.numbers_in(first):
                _log.warning(
                    "The environment gets %s as text, since no `task` model here gives their types. "
                    "If it needs numbers, declare one, or use JSON Lines or Parquet.",
                    ", ".join(names),
                )
