"""Sending users' classes to a process that has not imported them."""

import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gym_adapters.user_code import load_module, loaded_files
from gym_adapters.workers.pool import Backend
from gym_core import SetupError


def portable(packed: bytes) -> Callable[[], Backend]:
    """`packed` is a pickled build. The result first loads the files that this process has loaded."""
    return partial(_built, sys.path, dict(loaded_files), packed)


def _built(import_path: list[str], files: dict[Path, Path | None], packed: bytes) -> Backend:
    sys.path += [each for each in import_path if each not in sys.path]
    for path, root in files.items():
        if path.exists():
            load_module(path, root)
    try:
        backend: Backend = pickle.loads(packed)()
    except (ImportError, AttributeError) as error:
        raise SetupError(
            f"A worker cannot load the environment: {error}. Put it in a module that it can import."
        ) from None
    return backend
