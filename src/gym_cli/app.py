"""The command tree, and the one place where errors become messages and exit statuses."""

import importlib
import logging
from functools import cache
from typing import Annotated, Any, NoReturn

import typer

from gym_cli import catalog, output
from gym_core.errors import GymError

_MODULES = {"eval": "evaluate", "serve": "serve", "checkpoint": "checkpoint", "env": "env"}
"""Of the groups of commands."""
FIRST_WORDS = (*_MODULES, "list", "search")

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


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


@cache
def commands(first_word: str | None) -> Any:
    """Those that begin with this word, or all. Building them all takes as long as some take to run."""
    app = typer.Typer(
        help="Multi-turn LLM rollouts that survive crashes and preemption.",
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name, module in _MODULES.items():
        if first_word in (None, name):
            app.add_typer(importlib.import_module(f"gym_cli.{module}").app, name=name)
    app.command("list")(catalog.list_)
    app.command()(catalog.search)
    return typer.main.get_command(app)


def run(arguments: list[str]) -> NoReturn:
    logger = logging.getLogger("gym_adapters")
    logger.addHandler(output.Warnings())
    logger.propagate = False
    arguments = arguments or ["--help"]
    first_word = arguments[0] if arguments[0] in FIRST_WORDS else None
    try:
        status = commands(first_word).main(arguments, "gym", standalone_mode=False)
    except _USAGE_ERROR as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "gym")
        message = getattr(error, "format_message", error.__str__)()
        sentence = message if message.endswith("?") else f"{message.rstrip('.')}."
        status = output.fail("usage", f"{sentence} See '{command} --help'.", 2)
    except GymError as error:
        status = output.fail(error.code, str(error) + _REMEDIES.get(error.code, ""))
    output.leave(status or 0)
