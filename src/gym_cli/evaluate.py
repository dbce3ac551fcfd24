"""`gym eval`: run, and the list of its commands."""

from contextlib import ExitStack
from functools import wraps
from typing import Any

import typer

from gym_cli import export, fork, output, prepare, replay, seeing
from gym_cli.run_flags import RunFlags
from gym_cli.run_usage import check_usage

app = typer.Typer(help="Run rollouts, look at them and score them again.", rich_markup_mode=None)

_STOP_SECONDS = 1.3  # Leaves time to close the journal within the 2 s that a signal allows.


@app.command()
@wraps(RunFlags, assigned=(), updated=())  # Typer reads the options from that signature.
def run(**given: Any) -> int:
    """Run rollouts and score them. Run the same command again to continue after a kill."""
    flags = RunFlags(**given)
    check_usage(flags)
    parsed = flags.parsed()
    output.reserve_stdout()
    output.set_verbose(flags.verbose)

    from gym_cli.run_plan import collection_for
    from gym_cli.watch import run_and_report

    with ExitStack() as stack:
        return run_and_report(collection_for(flags, parsed, stack, _STOP_SECONDS))


for command in (
    prepare.prepare,
    seeing.status,
    seeing.report,
    seeing.show,
    seeing.compare,
    export.export,
    replay.reverify,
):
    app.command()(command)
app.command(context_settings=fork.PASSES_OPTIONS_ON)(fork.fork)
