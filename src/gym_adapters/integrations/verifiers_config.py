"""An environment of the verifiers library from its config, without the hosted services that it has by default."""

import os
import shutil
import sysconfig
import tomllib
from collections.abc import Iterator, Mapping
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_core import InputError, SetupError
from gym_core.strict_json import JsonObject


def library(module: str = "") -> Any:
    try:
        return import_module(f"verifiers.v1.{module}".rstrip("."))
    except ImportError as error:
        raise SetupError(
            f"{error}. This needs verifiers 0.4. Install gym-core with its `verifiers` extra "
            '(in a clone: pip install ".[verifiers]").'
        ) from None


def config_of(given: str | os.PathLike[str] | Mapping[str, Any]) -> JsonObject:
    """From a taskset's id, a TOML file with an `[env]` table, or that table itself."""
    if isinstance(given, Mapping):
        return deepcopy(dict(given))
    if not (name := os.fspath(given)).endswith(".toml"):
        if not name.strip():
            raise InputError("Name a taskset or a config, as in verifiers:reverse-text or verifiers:FILE.toml.")
        return {"taskset": {"id": name}}
    try:
        tables = tomllib.loads(Path(name).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name}: {error}. Give a TOML file with an [env] table.") from None
    if others := sorted(tables.keys() - {"env"}):
        raise InputError(f"{name} has {others[0]}, and only [env] is read. Remove it, and use the run's own options.")
    if not isinstance(tables.get("env"), dict):
        raise InputError(f"{name} has no [env] table. Add one, with taskset.id.")
    return dict(tables["env"])


def loaded(given: JsonObject) -> Any:
    """The `Env`."""
    loaders = library("utils.loaders")
    try:
        config = loaders.resolve_env_config(deepcopy(given))
        roles = {name: _local(config, name, given) for name in config.agent_harnesses()}
        env = loaders.load_environment(config.model_copy(update=roles))
    except InputError:
        raise
    except ValidationError as error:
        faults = (f"env.{'.'.join(map(str, each['loc']))}: {each['msg']}." for each in error.errors())
        raise InputError(f"The verifiers config is wrong. {' '.join(faults)}") from None
    except USER_ERRORS as error:
        raise InputError(f"verifiers cannot load this environment: {describe(error)}") from None
    _refuse_hosted_models(env.config)
    return env


def find_uv() -> None:
    """Without it on the PATH, verifiers would download and install one."""
    own = sysconfig.get_path("scripts")
    if not shutil.which("uv"):
        if not shutil.which("uv", path=own):
            raise SetupError("verifiers builds its harnesses with uv, which is not on the PATH. Run: pip install uv")
        os.environ["PATH"] = os.pathsep.join(filter(None, [os.environ.get("PATH"), own]))


def _local(config: Any, role: str, given: JsonObject) -> Any:
    """The role's settings, as it runs here."""
    agent, own = getattr(config, role), given.get(role)
    if agent.model is not None and agent.client is None:
        raise InputError(
            f"env.{role}.model is {agent.model}, but the run's policy would answer. Give env.{role}.client.base_url "
            "too, or leave the model out."
        )
    changes = {"retries": library("configs.retries").RetryConfig()}  # Ours reuse the replies.
    if agent.runtime.type == "prime" and not (isinstance(own, dict) and "runtime" in own):
        harness = config.agent_harnesses()[role]
        if library("utils.loaders").harness_class(harness.id).EXECUTES_CODE:
            raise InputError(
                f"The {harness.id} harness of env.{role} runs the model's commands, by default on a hosted service. "
                f'In a TOML file, set env.{role}.runtime.type = "docker", or env.{role}.harness.id = "null" for a '
                'model with no shell. The type "subprocess" would run them on this machine, unconfined.'
            )
        changes["runtime"] = library("runtimes").SubprocessConfig()
    return agent.model_copy(update=changes)


def _refuse_hosted_models(config: BaseModel) -> None:
    """A judge that nobody has pointed anywhere would send the tasks and the answers there."""
    clients = library("configs.client")
    for place, each in _models_in(config, "env"):
        is_default = isinstance(each, clients.BaseClientConfig) and clients.PRIME_INFERENCE_HOST in each.base_url
        if is_default and clients.resolve_api_key(each) == "EMPTY":
            raise InputError(
                f"{place} would call verifiers' hosted models, and there is no key for them. In a TOML file, set its "
                "base_url, model and api_key_var."
            )


def _models_in(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, BaseModel):
        yield place, value
    if isinstance(value, BaseModel | list):
        for key, inner in enumerate(value) if isinstance(value, list) else value:
            yield from _models_in(inner, f"{place}.{key}")
