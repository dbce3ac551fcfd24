"""Sending users' classes and engines to a process that has not imported them."""

import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from gym_adapters.user_code import import_path
from gym_adapters.workers.same_code import Code
from gym_core import SetupError

_PLAIN = (type(None), bool, int, float, str, bytes, Path, list, tuple, dict, set, frozenset)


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
    return partial(_built, import_path(), Code.of_this_process(classes), packed.getvalue())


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


def _built(owners_path: list[str], code: Code, packed: bytes) -> Any:
    # What only the worker has was put there for it, as by Ray's `runtime_env`.
    sys.path[:] = [each for each in sys.path if each not in owners_path] + owners_path
    with suppress(OSError):  # For a module that the owner has loaded by its file, as pytest may.
        sys.path.append(str(Path.cwd()))
    code.load()
    try:
        unpickler = pickle.Unpickler(io.BytesIO(packed))
        build = unpickler.load()
        for each, attributes in unpickler.load():
            for name, value in attributes.items():
                _set(each, name, value)
        built = build()
    except (ImportError, AttributeError) as error:
        raise SetupError(
            f"A worker cannot load the environment: {error}. Put it in a module that it can import."
        ) from None
    code.check_imported()
    return built
