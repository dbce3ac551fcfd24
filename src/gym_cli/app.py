"""The command tree, and the one place where errors become messages and exit statuses."""

import logging
from typing import Annotated, NoReturn

import typer

from gym_cli import catalog, checkpoint, env, evaluate, output, serve
from gym_core.errors import GymError

app = typer.Typer(
    help="Multi-turn LLM rollouts that survive crashes and preemption.",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(evaluate.app, name="eval")
app.add_typer(serve.app, name="serve")
app.add_typer(checkpoint.app, name="checkpoint")
app.add_typer(env.app, name="env")
app.command("list")(catalog.list_)
app.command()(catalog.search)

# Older versions of Typer, which trainers pin, do not export the base of their usage errors.
_USAGE_ERROR: type[Exception] = next(each for each in typer.BadParameter.__mro__ if Exception in each.__bases__)

_REMEDIES = {
    "run_changed": " Put that back to continue, start again with --overwrite, or go on with --allow-changes.",
    "journal_damaged": " (--overwrite starts again; the results file is untouched until then.)",
}


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"gym-core {version('gym-core')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def run(arguments: list[str]) -> NoReturn:
    logger = logging.getLogger("gym_adapters")
    logger.addHandler(output.Warnings())
    logger.propagate = False
    try:
        status = typer.main.get_command(app).main(arguments or ["--help"], "gym", standalone_mode=False)
    except _USAGE_ERROR as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "gym")
        message = getattr(error, "format_message", error.__str__)()
        status = output.fail("usage", f"{message.rstrip('.')}. See '{command} --help'.", 2)
    except GymError as error:
        status = output.fail(error.code, str(error) + _REMEDIES.get(error.code, ""))
    output.leave(status or 0)
