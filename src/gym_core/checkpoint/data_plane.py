"""The strict request bodies of NeMo Gym's typed flow."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from gym_core.checkpoint.messages import Strict, WireEpisodeId
from gym_core.identity import MAX_ID_LENGTH, sha256
from gym_core.strict_json import JsonObject

SessionId = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH + 40)]
HeaderText = Annotated[str, Field(pattern=r"^[ -~]*$")]


class TaskId(Strict):
    taskset: Annotated[str, Field(min_length=1)]
    task_id: Annotated[str, Field(min_length=1)]


class ResourcesClose(Strict):
    resources_session_id: SessionId
    episode_id: WireEpisodeId


class ResourcesSeed(ResourcesClose):
    task_id: TaskId
    task_data: JsonObject


class DirectGrant(Strict):
    kind: Literal["direct_http"]
    name: str
    required: bool = True
    base_url: str
    cookies: dict[HeaderText, HeaderText] = Field(default_factory=dict)
    headers: dict[HeaderText, HeaderText] = Field(default_factory=dict)


class McpGrant(Strict):
    kind: Literal["mcp"]
    name: str
    required: bool = True
    connection: JsonObject


class AgentClose(Strict):
    agent_session_id: SessionId
    episode_id: WireEpisodeId


class AgentSeed(AgentClose):
    task_id: TaskId
    tool_accesses: list[Annotated[DirectGrant | McpGrant, Field(discriminator="kind")]] = Field(default_factory=list)
    sandbox_access: Any = None


class TypedTask(Strict):
    task_id: TaskId
    task_input: JsonObject


class EnvironmentRun(Strict):
    episode_id: WireEpisodeId
    task: TypedTask


def task_digest(task: JsonObject) -> str:
    """Of the task as it was sent, so that a new optional field leaves it alone. The attempt's number is left out."""
    return json_digest(
        {key: value for key, value in task.items() if key not in ("_ng_attempt_index", "_ng_rollout_id")}
    )


def json_digest(value: JsonObject) -> str:
    """NeMo Gym's digest of a JSON object."""
    return sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())
