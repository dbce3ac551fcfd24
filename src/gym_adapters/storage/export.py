"""A run's outputs as one table. They are read once, so the run may be live."""

import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gym_adapters.storage.files import replacing, reporting
from gym_adapters.storage.outputs import RunFiles
from gym_adapters.storage.runs import Run
from gym_adapters.storage.scratch import DiskRecords
from gym_adapters.storage.tables import writer_for
from gym_core import InputError, strict_json
from gym_core.rollout.results import indices_in
from gym_core.seeing import table
from gym_core.strict_json import JsonObject


def export_run(run: Run, path: Path, *, training_rows: bool = False, overwrite: bool = False) -> int:
    """Returns the number of rows. They are in the order of tasks and rollouts."""
    write, files = writer_for(path), run.outputs
    _check_is_free(files, path, overwrite)
    if training_rows:
        _check_has_tokens(files)
        columns = table.Columns(table.OF_TRAINING_ROWS)
    else:
        columns = table.Columns(table.OF_ROLLOUTS, table.TRANSCRIPT)
    records = DiskRecords()  # A column's type is known only after the last row.

    def add(row_of: Callable[[Any], JsonObject], line: Any) -> None:
        columns.add(row := row_of(line))
        task, member = indices_in(line, len(records))
        records.add(struct.pack(">QQ", int(task), member), strict_json.dumps(row))

    if training_rows:
        run.feed(files.training_rows, partial(add, table.row_of_training_row))
    else:
        run.feed_rollouts(partial(add, table.row_of_result), partial(add, table.row_of_failure))
    with reporting(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        write(file, columns.kinds(), records)
    return len(records)


def _check_has_tokens(files: RunFiles) -> None:
    if not files.training_rows.exists():
        raise InputError(
            f"{files.training_rows} is not there. Run the same `gym eval run` with --capture-tokens to write it."
        )


def _check_is_free(files: RunFiles, path: Path, overwrite: bool) -> None:
    for own in files.all():
        if path.resolve() == own.resolve() or (path.exists() and own.exists() and path.samefile(own)):
            raise InputError(f"{path} is the run's own file {own}. Choose another name.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Choose another name.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or add --overwrite.")
