"""Sending users' classes and engines to a process that has not imported them."""

import io
import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gym_adapters.user_code import load_module, loaded_files, source_digest
from gym_core import SetupError


class _File(NamedTuple):
    path: Path
    root: Path | None
    digest: str


def portable(build: Callable[[], Any]) -> Callable[[], Any]:
    """A copy of `build` as it is now. Where that is called, it first loads the files that this process has loaded."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if type(value).__name__ == "Parameter" and type(value).__module__.startswith("torch."):
                raise pickle.PicklingError("it holds a model, and a copy would not follow its weights")
            return super().reducer_override(value)

    packed = io.BytesIO()
    try:
        Pickler(packed).dump(build)
    except Exception as error:  # Any object's own pickling code may raise anything.
        raise SetupError(
            f"The environment, the agent or an engine cannot be copied to another process: {error}. "
            "Define classes in a module, serve models behind a URL, and make connections in open()."
        ) from None
    files = [_File(path, root, source_digest(path, root)) for path, root in loaded_files.items()]
    return partial(_built, sys.path, files, packed.getvalue())


def _built(import_path: list[str], files: list[_File], packed: bytes) -> Any:
    sys.path += [each for each in import_path if each not in sys.path]
    for path, root, digest in files:
        if path.exists():
            if source_digest(path, root) != digest:
                raise SetupError(f"A worker has other code in {path} than this run began with. Put the same back.")
            load_module(path, root)
    try:
        return pickle.loads(packed)()
    except (ImportError, AttributeError) as error:
        raise SetupError(
            f"A worker cannot load the environment: {error}. Put it in a module that it can import."
        ) from None
