"""One-line descriptions of exceptions in users' code."""

import logging
import sysconfig
import traceback
from pathlib import Path

_log = logging.getLogger(__name__)

_LIBRARIES = (str(Path(__file__).parent.parent / "gym_"), *(sysconfig.get_path(name) for name in ("stdlib", "purelib")))

# What a user's code may raise without taking the run with it. Scripts turned into tools call sys.exit().
USER_ERRORS = (Exception, SystemExit)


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
