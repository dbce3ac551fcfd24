"""mini-swe-agent as an `Agent` on a `Sandbox`. Its own loop, prompts and parser run; only their I/O is ours."""

import os
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

from anyio.from_thread import BlockingPortal

from gym_adapters.integrations.harness import prompt_of
from gym_adapters.runtime.agent import Agent
from gym_adapters.runtime.episode import Episode
from gym_adapters.threads import in_users_thread
from gym_core import Conversation, SetupError, chat, items
from gym_core.sandbox.commands import code_and_output_in
from gym_core.strict_json import JsonObject

os.environ.setdefault("MSWEA_SILENT_STARTUP", "1")
try:
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.config import get_config_from_spec
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.exceptions import LimitsExceeded
    from minisweagent.models.utils import actions_toolcall
except ImportError as error:
    raise SetupError(f"{error}. Install version 2 with `pip install mini-swe-agent`.") from None

# Its prompt names the kernel. With the real one, a rollout could not continue on another machine.
_SYSTEM = {"system": "Linux", "release": "", "version": "", "machine": ""}


class MiniSweAgent(Agent):
    """`config` is one of its own configs by name, or a path. It must be one that uses the `bash` tool."""

    checkpoint_mode = "exported"
    config: ClassVar[str] = "mini.yaml"

    async def run(self, episode: Episode) -> Conversation:
        # Its loop blocks, so it has a thread. The portal makes its calls part of this attempt.
        async with BlockingPortal() as portal:
            try:
                return await in_users_thread(partial(self._play, episode, portal.call))
            except Exception as error:  # The portal would wrap it in a group.
                fault = error
        raise fault

    def _play(self, episode: Episode, call: Callable[..., Any]) -> Conversation:
        config = get_config_from_spec(self.config)
        model = _Model(episode, call, config["model"])
        limits = {"cost_limit": 0, "wall_time_limit_seconds": 0}  # A clock would not repeat itself.
        DefaultAgent(model, _Shell(episode, call), **config["agent"] | limits).run(prompt_of(episode))
        return model.conversation


class _Model:
    def __init__(self, episode: Episode, call: Callable[..., Any], config: JsonObject) -> None:
        self.config = config
        self.conversation = Conversation()
        self._episode = episode
        self._call = call
        self._sent = 0
        """How many of its messages the conversation holds."""

    def query(self, messages: list[JsonObject]) -> JsonObject:
        new = [each for each in messages[self._sent :] if each["role"] != "assistant"]
        self._sent = len(messages)
        self.conversation += [_item_for(each) for each in new]
        tools = [chat.tool_from_chat(actions_toolcall.BASH_TOOL)]
        response = self._call(partial(self._episode.model, self.conversation, tools=tools))
        if response.truncated == "context_length":
            self.conversation += response.output
            raise LimitsExceeded({"role": "exit", "content": "The context is full.", "extra": {}})
        calls = [
            SimpleNamespace(
                id=each["call_id"], function=SimpleNamespace(name=each["name"], arguments=each["arguments"])
            )
            for each in response.tool_calls
        ]
        # As with its own models, a reply that this refuses is left out of the conversation.
        actions = actions_toolcall.parse_toolcall_actions(
            calls,
            format_error_template=self.config["format_error_template"],
            template_kwargs={"finish_reason": "length" if response.truncated else "stop"},
        )
        self.conversation += response.output
        return {"role": "assistant", "content": response.output_text, "extra": {"actions": actions}}

    def format_message(self, **message: Any) -> JsonObject:
        return message

    def format_observation_messages(self, message: JsonObject, outputs: list[Any], variables: JsonObject) -> Any:
        return actions_toolcall.format_toolcall_observation_messages(
            actions=message["extra"]["actions"],
            outputs=outputs,
            observation_template=self.config["observation_template"],
            template_vars=variables,
        )

    def get_template_vars(self) -> JsonObject:
        return {}

    def serialize(self) -> JsonObject:
        return {}


def _item_for(message: JsonObject) -> items.Item:
    if message["role"] == "tool":
        return items.function_call_output(message["tool_call_id"], message["content"])
    return {"type": "message", "role": message["role"], "content": message["content"]}


class _Shell(LocalEnvironment):  # type: ignore[misc]
    def __init__(self, episode: Episode, call: Callable[..., Any]) -> None:
        super().__init__()
        self._episode = episode
        self._call = call

    def execute(self, action: JsonObject) -> JsonObject:
        code, text = code_and_output_in(self._call(self._episode.call_tool, "bash", {"command": action["command"]}))
        output = {"output": text, "returncode": code, "exception_info": ""}
        self._check_finished(output)
        return output

    def get_template_vars(self) -> JsonObject:
        return _SYSTEM
