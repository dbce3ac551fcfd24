"""How MCP servers are named: in a class's `mcp_servers`, or in a file."""

import json
import os
import re
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gym_core import DeclarationError, InputError, SetupError
from gym_core.strict_json import JsonObject

_EXAMPLE = '{"git": {"command": "mcp-server-git", "args": [...]}, "docs": {"url": "http://127.0.0.1:8000/mcp"}}'
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)\}")


class Entry(BaseModel):
    """As in the `mcpServers` of other clients' configs."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    type: Literal["stdio", "http", "streamable-http"] | None = None
    command: str | Path | None = None
    args: list[str | Path] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    cwd: str | Path | None = None
    url: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)


@cache
def has_the_sdk() -> bool:
    """Many programs bring its first version, whose client is another."""
    try:
        return int(metadata.version("mcp").partition(".")[0]) >= 2
    except metadata.PackageNotFoundError:
        return False


def checked_servers(given: object) -> dict[str, Entry]:
    if not has_the_sdk():
        raise SetupError("MCP servers need the mcp package, 2.0 or later. Install gym-core with [mcp].")
    if not isinstance(given, Mapping):
        raise DeclarationError(f"mcp_servers is no dict of servers by name. Write it as in {_EXAMPLE}.")
    entries = {}
    for name, each in given.items():
        try:
            entry = entries[str(name)] = Entry.model_validate(each)
        except ValidationError as error:  # Its own text would show the values, and so the keys.
            fault = error.errors()[0]
            where = ".".join(map(str, (name, *fault["loc"][:1])))
            raise DeclarationError(f"mcp_servers.{where}: {fault['msg']}. Write it as in {_EXAMPLE}.") from None
        if (entry.command is None) == (entry.url is None):
            raise DeclarationError(f"mcp_servers.{name} needs either a command or a url, as in {_EXAMPLE}.")
    return entries


def servers_in(file: Path) -> JsonObject:
    """From a config of another client, as they are written."""
    try:
        config = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON: {error}. Take out any comments and trailing commas.") from None
    servers = config.get("mcpServers") or config.get("servers") if isinstance(config, dict) else None
    if not servers:
        raise InputError(f'{file} names no servers. Write {{"mcpServers": {_EXAMPLE}}}.')
    checked_servers(servers)
    return dict(servers)


def with_variables(value: Any, file: Path) -> Any:
    """`${NAME}` stands for a variable, so that the file need hold no key."""
    if isinstance(value, dict):
        return {key: with_variables(each, file) for key, each in value.items()}
    if isinstance(value, list):
        return [with_variables(each, file) for each in value]
    try:
        return _VARIABLE.sub(lambda match: os.environ[match[1]], value) if isinstance(value, str) else value
    except KeyError as name:
        raise InputError(f"{file} uses the variable {name}, which is not set. Set it.") from None
