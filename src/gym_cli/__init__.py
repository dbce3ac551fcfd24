"""The `gym` command: parse, call, print."""

import gc
import io
import signal
import sys
from types import FrameType
from typing import NoReturn


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run the command with these words, or with those of the process."""
    gc.set_threshold(50_000)  # At the default, a fifth of a short command goes to collections that free nothing.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text may not fit the locale.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _leave_early)
    signal.signal(signal.SIGUSR1, lambda *_: None)  # It asks for a checkpoint, so it must never kill.
    # httpx would load its own command line, with Rich and Pygments, and does without it if that import fails.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    # After the handlers, because imports are most of the start-up.
    from gym_adapters.signals import keep_handlers_from_forks
    from gym_cli.app import run

    keep_handlers_from_forks()

    run(sys.argv[1:] if arguments is None else arguments)


def _leave_early(number: int, frame: FrameType | None) -> NoReturn:
    from gym_cli.output import fail, leave

    leave(fail("stopped", f"Stopped by {signal.Signals(number).name}.", 128 + number))
