"""What the command prints, and how it ends."""

import gc
import json
import logging
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NoReturn

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_stdout = sys.stdout


def wants_json() -> bool:
    return "--json" in sys.argv


def reserve_stdout() -> None:
    """From here on, whatever users' code or its children print goes to stderr."""
    global _stdout
    if sys.stdout is sys.stderr:
        return
    sys.stdout.flush()
    _stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.stdout = sys.stderr


def as_text(text: str) -> str:
    """Text from rows, models and servers must not steer the terminal."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def note(text: str) -> None:
    with suppress(OSError):  # A closed terminal or a full log disk is no reason to stop.
        print(as_text(text), file=sys.stderr, flush=True)


def result(text: str, document: dict[str, Any] | list[Any]) -> None:
    with suppress(BrokenPipeError):
        print(json.dumps(document) if wants_json() else as_text(text), file=_stdout, flush=True)


def table(rows: Iterable[tuple[str, object]], width: int = 13) -> str:
    """Labelled lines, without the empty ones."""
    return "\n".join(f"{label:<{width}}{text}" for label, text in rows if text)


def fail(code: str, detail: str, status: int = 1) -> int:
    note(f"error: {detail}")
    if wants_json():
        result("", {"error": {"code": code, "detail": detail}})
    return status


def leave(status: int) -> NoReturn:
    """Exit. After a signal, or with a step abandoned on a thread, do not wait for the interpreter to wind down."""
    threads = sys.modules.get("gym_adapters.threads")
    if status > 128 or (threads and threads.any_unfinished()):
        with suppress(OSError, RuntimeError):
            sys.stderr.flush()
        os._exit(status)
    gc.freeze()  # Spares the collections at exit.
    sys.exit(status)


def set_verbose(verbose: bool) -> None:
    logging.getLogger("gym_adapters").setLevel(logging.DEBUG if verbose else logging.WARNING)


class Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: {self.format(record)}")
