"""What a prepare script is given, and what to tell the user when it fails."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gym_core.errors import InputError

ARGUMENTS = "prepare_script_args"
"""Their key in a config."""

_TAKE_A_VALUE = ("-e", "--editable", "-r", "--requirement", "-c", "--constraint", "-f", "--find-links")
_TAKE_A_URL = ("-i", "--index-url", "--extra-index-url")
_MOST_NAMED = 5


class Source(NamedTuple):
    name: str
    """Of the download that it stands for. Empty for the first."""
    place: str
    """A path or a URL."""


def source_in(given: str, exists: Callable[[str], bool]) -> Source:
    """`[NAME=]PLACE`. A URL and a path may each hold an equals sign of their own."""
    if exists(given):
        return Source("", given)
    splits = [Source(given[:at], given[at + 1 :]) for at, letter in enumerate(given) if letter == "="]
    fitting = [each for each in splits if exists(each.place)]
    # After a question mark it belongs to the URL's query.
    return next(iter(fitting or [each for each in splits if "?" not in each.name]), Source("", given))


def arguments_in(given: Sequence[str]) -> dict[str, Any]:
    """`NAME=VALUE`, where a value that is no JSON is text."""
    arguments = {}
    for each in given:
        name, equals, text = each.partition("=")
        if not (equals and name.isidentifier()):
            raise InputError(f"--arg {each!r:.80} is not NAME=VALUE. Write it like --arg split=test.")
        try:
            arguments[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except ValueError:
            arguments[name] = text
    return arguments


def requirement_lines(words: Sequence[str]) -> list[str]:
    """NeMo Gym passes `prepare_dependencies` to uv as words, so an option and its value are two."""
    lines: list[str] = []
    for word in words:
        if lines and lines[-1] in (*_TAKE_A_VALUE, *_TAKE_A_URL):
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def remedy_for(report: Mapping[str, Any]) -> str:
    if module := report.get("missing_module"):
        return f". Add --with PACKAGE, for the package that has {module}, or list it in prepare_dependencies."
    if downloads := report.get("downloads"):
        return f". Its last download was {downloads[-1]}. To use a local copy, add --source {downloads[-1]}=PATH."
    if "argument" in report["error"] and "prepare" in report["error"]:
        return ". Give its arguments as --arg NAME=VALUE."
    return ". Check that --source is the data as it is published." if report.get("has_copies") else ""


def unused_text(unused: Sequence[str], downloads: Sequence[str]) -> str:
    """Rows from elsewhere must not pass for those of the user's copy."""
    named = ", ".join(list(dict.fromkeys(downloads))[:_MOST_NAMED])
    remedy = f"Name what it stands for, as in --source NAME=PATH. The script downloaded: {named}."
    otherwise = "The script has a cache of its own, or fetches its data in another way. Leave out --source."
    return f"{unused[0]} was not read, so the rows are discarded. {remedy if downloads else otherwise}"
