"""One-line descriptions of exceptions in users' code."""

import logging
import sysconfig
import traceback
from pathlib import Path

_log = logging.getLogger(__name__)

_LIBRARIES = (str(Path(__file__).parent.parent / "gym_"), *(sysconfig.get_path(name) for name in ("stdlib", "purelib")))

# What a user's code may raise without taking the run with it. Scripts turned into tools call sys.exit().
USER_ERRORS = (Exception, SystemExit)


def is_unusual(error: BaseException) -> bool:
    """Whether it is neither one of those nor Python's own way to stop something. pytest's `Failed` is such an error."""
    from asyncio import CancelledError  # The catalog commands would load it for nothing.

    return not isinstance(error, (*USER_ERRORS, KeyboardInterrupt, GeneratorExit, CancelledError))


def as_ordinary(error: BaseException) -> RuntimeError:
    """In place of an error of a user's that nothing would catch, and that would so end the run."""
    ordinary = RuntimeError(f"a {type(error).__name__} escaped from it: {error}".removesuffix(": "))
    return ordinary.with_traceback(error.__traceback__)


def describe(error: BaseException) -> str:
    """The type, the message and the innermost line of the user's own code. The rest is logged at DEBUG."""
    from gym_core.rollout.outcome import StepFailed  # The catalog commands would load it for nothing.

    if isinstance(error, StepFailed):
        return describe(error.__cause__) if error.__cause__ else str(error)
    _log.debug("%s", type(error).__name__, exc_info=error)
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith((*_LIBRARIES, "<"))]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}".removesuffix(": ") + place
