"""A model's chat template and tokenizer: from messages to ids, and from ids to a reply.

`gym_core.templates.markers` explains the markers and seams that keep control tokens out of users' text.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from gym_core import EngineError, chat, items
from gym_core.errors import did_you_mean
from gym_core.items import Item
from gym_core.strict_json import JsonObject
from gym_core.templates import replies
from gym_core.templates.markers import SEAM, Markers
from gym_core.templates.profile import Profile

Params = Mapping[str, Any]

_STRING = r"""'(?:[^'\\]|\\[\s\S])*+'|"(?:[^"\\]|\\[\s\S])*+\""""
_CODE = re.compile(rf"\{{#.*?#\}}|\{{[{{%]((?:{_STRING}|[^'\"])*?)[%}}]\}}", re.DOTALL)
_ON_OFF_SWITCHES = ("enable_thinking", "thinking")
_REASONING_SWITCHES = (*_ON_OFF_SWITCHES, "reasoning_effort")
_PLAIN_ROLES = ("system", "user", "assistant")
_PROMPT_END = 32  # Tokens enough for the marker that opens reasoning, even byte by byte.


class ChatFormat(ABC):
    def __init__(self, template: str, profile: Profile, markers: Iterable[str], special: Iterable[str]) -> None:
        """`special` are those of the control `markers` that have no place within a model's own turn."""
        self.template, self.profile = template, profile
        self.reads_tool_calls = profile.calls is not None
        self.stop_ids: Sequence[int] = ()
        """The tokens that end a turn."""
        self._markers, self._special = Markers(markers), Markers(special)

    async def render(self, messages: Sequence[JsonObject], params: Params) -> str:
        """The prompt for the next assistant turn. Markers in the messages have seams, which `encode` takes out."""
        tools = self._markers.with_seams(chat_tools(params))
        adapted = self.profile.workarounds.applied([self._with_seams(message) for message in messages], tools)
        return await self._render(adapted, tools, self._variables(params))

    async def encode(self, text: str, *, is_start: bool) -> list[int]:
        first, *pieces = text.encode(errors="replace").decode().split(SEAM)  # Half a surrogate pair is refused.
        ids = await self._encode(first, is_start)
        # Some tokenizers put a space before each text, so later pieces are encoded as if they followed a line.
        anchor = await self._encode("\n", False) if pieces else []
        for piece in pieces:
            anchored = await self._encode("\n" + piece, False)
            ids += anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else await self._encode(piece, False)
        return ids

    async def parse(
        self, prompt: Sequence[int], reply: Sequence[int] | str, stopped: bool, params: Params
    ) -> list[Item]:
        """The reply as output items. `stopped` says that it ended on a stop token, which an engine may leave out."""
        if not isinstance(reply, str):
            has_stop = stopped and len(reply) > 0 and self.is_stop(reply[-1])
            reply = await self.decode(reply[:-1] if has_stop else reply)
        message = await self._message_in(reply, prompt, params)
        if params.get("parallel_tool_calls") is False and message.get("tool_calls"):
            message["tool_calls"] = message["tool_calls"][:1]
        # An empty reply is a turn too, or the next prompt could not extend its token.
        return chat.output_from_message(message) or ([items.assistant_message("")] if stopped else [])

    @abstractmethod
    async def decode(self, ids: Sequence[int]) -> str:
        """With special tokens spelled out."""

    @abstractmethod
    async def _render(self, messages: list[JsonObject], tools: list[JsonObject], variables: JsonObject) -> str: ...

    @abstractmethod
    async def _encode(self, text: str, is_start: bool) -> list[int]: ...

    def is_stop(self, token: int) -> bool:
        """Whether the last token of a reply that has stopped is no part of its text."""
        return True

    async def _message_in(self, text: str, prompt: Sequence[int], params: Params) -> JsonObject:
        reasoning, calls = self.profile.reasoning, self.profile.calls
        prompt_end = await self.decode(prompt[-_PROMPT_END:]) if reasoning else ""
        return replies.parse(text, prompt_end, reasoning, calls, replies.schemas_in(params)).as_message()

    def _with_seams(self, message: JsonObject) -> JsonObject:
        """An example of a model's turn may use the tags that the model writes, such as `<think>`."""
        in_content = self._special if message["role"] == "assistant" else self._markers
        is_plain = message.keys() == {"role", "content"} and message["role"] in _PLAIN_ROLES
        guarded: JsonObject = message if is_plain else self._markers.with_seams(message | {"content": ""})
        return guarded | {"content": in_content.with_seams(message["content"])}

    def _variables(self, params: Params) -> JsonObject:
        variables: JsonObject = params.get(chat.EXTRA, {}).get("chat_template_kwargs", {})
        reasoning = params.get("reasoning", {})
        is_on = reasoning.get(chat.REASONING_IS_ON)
        if is_on is not None and not variables.keys() & _ON_OFF_SWITCHES:
            variables = self._switched(is_on) | variables
        if reasoning.get("effort") and is_on is not False:
            variables = {"reasoning_effort": reasoning["effort"], **variables}
        for name, value in variables.items():
            if name not in self._names and (self.profile.reasoning or not _turns_reasoning_off(name, value)):
                switches = sorted(each for each in self._names if each in _REASONING_SWITCHES)
                hint = f" It has {', '.join(switches)}." if switches else did_you_mean(name, self._names)
                raise EngineError(
                    f"The chat template has no variable {name!r}, so that setting would have no effect. "
                    f"Leave it out.{hint}",
                    retryable=False,
                )
        return variables

    def _switched(self, is_on: bool) -> JsonObject:
        """The template's own variable for letting the model reason, or for keeping it from that."""
        for name in _ON_OFF_SWITCHES:
            if name in self._names:
                return {name: is_on}
        if is_on or not self.profile.reasoning:
            return {}
        if "reasoning_effort" in self._names and re.search("""['"]none['"]""", self.template):
            return {"reasoning_effort": "none"}
        raise EngineError("The chat template cannot turn reasoning off. Leave that setting out.", retryable=False)

    @cached_property
    def _names(self) -> set[str]:
        """The words in the template's code that may be variables: those outside strings, and after no dot."""
        statements = (re.sub(_STRING, "", code) for code in _CODE.findall(self.template))
        return {name for code in statements for name in re.findall(r"(?<![.\w])\w+", code)}


def _turns_reasoning_off(name: str, value: object) -> bool:
    return value == "none" if name == "reasoning_effort" else value is False and "think" in name


def chat_tools(params: Params) -> list[JsonObject]:
    return [chat.tool_to_chat(tool) for tool in params.get("tools", [])]
