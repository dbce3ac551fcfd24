"""`gym eval export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gym_cli import options, output, seeing


def export(
    results: seeing.Results,
    to: Annotated[Path, Option(metavar="FILE", help="A .parquet file, or a .csv file for a spreadsheet.")],
    training_rows: Annotated[
        bool, Option("--training-rows", help="Write the tokens: a row for each branch of each rollout.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file if it exists.")] = False,
    json: options.Json = False,
) -> None:
    """Write a table with one row for each rollout, failures included."""
    from gym_adapters.storage.export import export_run
    from gym_adapters.storage.runs import Run

    run = Run(results)
    is_finished = run.state() == "ended"
    count = export_run(run, to, training_rows=training_rows, overwrite=overwrite)
    if not is_finished:
        output.note("warning: The run is unfinished, so the table has only the rollouts that have ended.")
    document = {"path": str(to), "rows": count, "run_is_finished": is_finished}
    output.result(f"Wrote {to}, with {output.counted(count, 'row')}.", document)
