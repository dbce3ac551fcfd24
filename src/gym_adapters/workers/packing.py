"""Sending users' classes and engines to a process that has not imported them."""

import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gym_adapters.user_code import load_module, loaded_files, source_digest
from gym_core import SetupError

_PLAIN = (type(None), bool, int, float, str, bytes, Path, list, tuple, dict, set, frozenset)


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
            if isinstance(value, type) and hasattr(value, "checkpoint_mode"):  # An environment or an agent.
                classes.update(dict.fromkeys(value.__mro__[:-1]))
            return super().reducer_override(value)

    classes: dict[type, None] = {}
    pickler = Pickler(packed := io.BytesIO())
    try:
        pickler.dump(build)
        pickler.dump([(each, _attributes_to_send(each)) for each in classes])
    except Exception as error:  # Any object's own pickling code may raise anything.
        raise SetupError(
            f"The environment, the agent or an engine cannot be copied to another process: {error}. "
            "Define classes in a module, serve models behind a URL, and make connections in open()."
        ) from None
    files = [_File(path, root, source_digest(path, root)) for path, root in loaded_files.items()]
    return partial(_built, sys.path, files, packed.getvalue())


def _attributes_to_send(of_class: type) -> dict[str, bytes | None]:
    """A class is imported anew over there, which would lose what a script has set on it, as in `Game.level = 3`.

    They are all that was set since its definition, and data that may have been changed in place. None stands for one
    that cannot be copied.
    """
    import cloudpickle

    found: dict[str, bytes | None] = {}
    for name, value in vars(of_class).items():
        is_set = _was_set_later(of_class, name)
        if not name.startswith("__") and (is_set or isinstance(value, _PLAIN)):
            try:
                found[name] = cloudpickle.dumps(value)
            except Exception:  # Any object's own pickling code may raise anything.
                found |= {name: None} if is_set else {}
    return found


def _was_set_later(of_class: type, name: str) -> bool:
    defined, now = vars(of_class).get("__gym_as_defined__"), vars(of_class)
    return defined is not None and name in now and (name not in defined or defined[name] is not now[name])


def _set(of_class: type, name: str, packed: bytes | None) -> None:
    if packed is None:
        if not _was_set_later(of_class, name):  # Or else its own module has done that here too.
            raise SetupError(
                f"{of_class.__name__}.{name} was set to something that cannot be copied to another process. "
                "Set it in the class's own module, or make it in __init__."
            )
        return
    value = pickle.loads(packed)
    with suppress(ValueError):  # Arrays have no single answer.
        if name in vars(of_class) and type(vars(of_class)[name]) is type(value) and vars(of_class)[name] == value:
            return  # Its module may share that very object.
    setattr(of_class, name, value)


def _built(import_path: list[str], files: list[_File], packed: bytes) -> Any:
    sys.path += [each for each in import_path if each not in sys.path]
    for path, root, digest in files:
        if path.exists():
            if source_digest(path, root) != digest:
                raise SetupError(
                    f"A worker has other code in {path} or its imports than this run began with. Put it back."
                )
            load_module(path, root)
    try:
        unpickler = pickle.Unpickler(io.BytesIO(packed))
        build = unpickler.load()
        for each, attributes in unpickler.load():
            for name, value in attributes.items():
                _set(each, name, value)
        return build()
    except (ImportError, AttributeError) as error:
        raise SetupError(
            f"A worker cannot load the environment: {error}. Put it in a module that it can import."
        ) from None
