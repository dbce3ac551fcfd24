"""Harbor's task format: what a task's files say about its sandbox, and what its tests report."""

import math
import posixpath
import re
import shlex
import tomllib
from collections.abc import Iterator
from itertools import dropwhile
from string import Template
from typing import Annotated, Any

from attrs import define, field
from pydantic import BaseModel, Field, ValidationError

from gym_core import strict_json
from gym_core.errors import InputError
from gym_core.strict_json import JsonObject

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_DOWNLOADS = re.compile(
    r"\b(apt|apt-get|apk|yum|dnf|pip3?|uv|npm|conda|cargo) (-\S+ )*(install|add|update|sync|ci)\b"
    r"|\b(curl|wget) .*https?://(?!localhost|127\.)|\buvx |\bgit clone "
)
_CHANGE_NO_FILE = ("CMD", "LABEL", "EXPOSE", "MAINTAINER", "STOPSIGNAL")


class _Part(BaseModel):
    env: dict[str, str] = Field(default_factory=dict)
    timeout_sec: _Positive = 600.0
    user: str | int | None = None


class _Verifier(_Part):
    environment_mode: str = "shared"


class _Environment(_Part):
    docker_image: str | None = None
    workdir: str | None = None
    memory_mb: _Positive | None = None
    storage_mb: _Positive | None = None
    gpus: int | None = None
    network_mode: str | None = None
    allow_internet: bool | None = None
    mcp_servers: list[Any] | None = None
    healthcheck: Any = None


class TaskConfig(BaseModel):
    """`task.toml`. What describes the task and changes no result is left unread."""

    agent: _Part = Field(default_factory=_Part)
    verifier: _Verifier = Field(default_factory=_Verifier)
    solution: _Part = Field(default_factory=_Part)
    environment: _Environment = Field(default_factory=_Environment)
    steps: list[Any] | None = None

    @classmethod
    def parse(cls, text: str) -> "TaskConfig":
        try:
            config = cls.model_validate(tomllib.loads(text))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"task.toml is not valid TOML: {error}") from None
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(f"task.toml: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
        for part in (config.verifier, config.solution, config.environment):
            part.env = {name: _without_the_hosts(name, value) for name, value in part.env.items()}
        if need := next((need for need, has_it in config.unmet_needs() if has_it), None):
            raise InputError(f"it needs {need}, which a sandbox does not have")
        return config

    def unmet_needs(self) -> Iterator[tuple[str, object]]:
        environment = self.environment
        yield "several [[steps]]", self.steps
        yield "a network", environment.allow_internet or environment.network_mode in ("public", "allowlist")
        yield "a GPU", environment.gpus
        yield "MCP servers", environment.mcp_servers
        yield "a running service (healthcheck)", environment.healthcheck
        yield "a separate environment for its verifier", self.verifier.environment_mode != "shared"
        yield "a user other than root", {self.agent.user, self.verifier.user} - {None, "root", "0", 0}


def _without_the_hosts(name: str, value: str) -> str:
    """Harbor fills in `${NAME}` from the host, which is how keys get in. Only a default is taken here."""
    found = re.fullmatch(r"\$\{(\w+)(?::-(.*))?\}", value)
    if found and found[2] is None:
        raise InputError(f"task.toml takes {name} from the host's ${found[1]}, and no variable enters a sandbox")
    return found[2] if found else value


@define
class Dockerfile:
    """As much of one as can be followed without an image builder."""

    base: str | None = None
    workdir: str | None = None
    env: dict[str, str] = field(factory=dict)
    copies: list[tuple[str, str]] = field(factory=list)
    """Each a pattern in the task's `environment` folder, and a path. One that ends in a slash is a folder."""
    needs_building: str | None = None
    """The first instruction that cannot be followed."""

    @classmethod
    def parse(cls, text: str, path_variable: str) -> "Dockerfile":
        file = cls()
        lines = (line.strip() for line in text.splitlines())
        joined = "\n".join(line for line in lines if line and not line.startswith("#")).replace("\\\n", " ")
        for line in joined.splitlines():
            instruction, *rest = line.split(maxsplit=1)
            try:
                is_followed = file.follow(instruction.upper(), "".join(rest), path_variable)
            except ValueError:
                is_followed = False
            if not is_followed:
                file.needs_building = file.needs_building or instruction.upper()
        return file

    def follow(self, instruction: str, rest: str, path_variable: str) -> bool:
        known = {"PATH": path_variable, **self.env}
        words = strict_json.loads(rest) if rest.startswith("[") else shlex.split(rest)
        words = [Template(str(word)).safe_substitute(known) for word in words]
        workdir = self.workdir or "/"
        match instruction, words:
            case "FROM", _:
                is_the_first_stage = self.base is None
                self.base = next((word for word in words if not word.startswith("--")), "")
                self.workdir, self.env = None, {}
                return is_the_first_stage
            case "WORKDIR", [path]:
                self.workdir = posixpath.normpath(posixpath.join(workdir, path))
            case "ENV", [name, *value] if "=" not in name:
                self.env[name] = " ".join(value)
            case "ENV", pairs:
                self.env |= dict(pair.split("=", 1) for pair in pairs)
            case "COPY", [*sources, path] if sources and not sources[0].startswith("--"):
                is_folder = path in (".", "..") or len(sources) > 1
                self.copies += [(each, posixpath.join(workdir, path + "/" if is_folder else path)) for each in sources]
            case _:
                return instruction in _CHANGE_NO_FILE or (instruction, words) == ("USER", ["root"])
        return True


def folder_name_of(image: str) -> str:
    return re.sub("[/:@]", "_", image)


def prompt_in(instruction: str) -> str:
    """Without the comments at its top that mark it for exclusion from training data."""

    def is_marker(line: str) -> bool:
        return not line.strip() or (line.lstrip().startswith(("#", "<!--")) and "canary" in line.lower())

    return "\n".join(dropwhile(is_marker, instruction.splitlines()))


def may_download(script: str) -> bool:
    """Such tests may report 0 only because a sandbox has no network."""
    return bool(_DOWNLOADS.search(re.sub(r"(?m)^\s*#.*", "", script)))


def verdict_in(named: str | None, single: str | None) -> JsonObject | None:
    """From the texts of `reward.json` and `reward.txt`. None if the tests left no reward that can be used."""
    try:
        rewards = strict_json.loads(named) if named is not None else {"reward": float(single or "")}
    except ValueError:
        return None
    if not isinstance(rewards, dict) or not all(map(_is_finite, rewards.values())):
        return None
    if "reward" not in rewards and len(rewards) != 1:
        return None
    reward = rewards["reward"] if "reward" in rewards else next(iter(rewards.values()))
    return {"reward": reward} if rewards.keys() == {"reward"} else {"reward": reward, "rewards": rewards}


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def scaffold_of(name: str) -> dict[str, str]:
    """The files of a new task, by their paths."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name, re.ASCII):
        raise InputError(f"{name!r:.60} cannot be a task's name. Use letters, digits, dashes and underscores.")
    files = {
        "instruction.md": "The function `total` in `total.py` gives wrong results. Fix it.\n",
        "task.toml": f'schema_version = "1.4"\n\n[task]\nname = "local/{name}"\n\n[verifier]\ntimeout_sec = 60\n',
        "environment/total.py": "def total(numbers):\n    return sum(numbers[1:])\n",
        "solution/solve.sh": "#!/bin/bash\nsed -i 's/numbers\\[1:\\]/numbers/' total.py\n",
        "tests/test.sh": (
            "#!/bin/bash\n"
            "# It goes by what is printed, since the code under test could end the program with any exit code.\n"
            'found=$(python3 -c "from total import total; print(total([1, 2, 3]), total([]), total([-4]))")\n'
            'if [ "$found" = "6 0 -4" ]; then reward=1; else reward=0; fi\n'
            "echo $reward > /logs/verifier/reward.txt\n"
        ),
    }
    return {f"tasks/{name}/{path}": text for path, text in files.items()}
