"""The ways in which models write reasoning and tool calls, as data for the one parser in `replies`.

Nothing here is chosen by a model's name: `probe` takes the syntax that reads back what the chat template writes.
"""

from typing import Literal

from attrs import frozen

NEVER = r"(?!)"
CLOSERS_OF_CALLS = ("<|eom_id|>",)
"""Models close a turn with these, where their templates write another marker."""
_NAME = r"(?P<name>[^\s<>\[\]{}\"]+)"


@frozen(kw_only=True)
class ReasoningSyntax:
    marker: str
    """A template that has this text uses the syntax. The other fields are regular expressions."""
    opening: str
    closing: str
    framing: str = NEVER
    """What stands around the other parts of a reply, and is none of its text."""


@frozen(kw_only=True)
class CallSyntax:
    name: str
    opening: str
    """A regular expression, with the groups `name` and `id` where those come before the arguments."""
    body: Literal["json", "named json", "pairs", "bare keys", "python"]
    """`named json` is an object with a name and arguments, or a list of them. `bare keys` is JSON with other quotes."""
    closing: str
    pair: str = NEVER
    """One argument, with the groups `key` and `value`, and `is_string` where the model states the type."""
    framing: str = NEVER
    """What stands around the calls of one reply."""
    written: str = ""
    """A call with `$name` and `$arguments`, for templates that cannot show one themselves."""
    is_unmarked: bool = False
    """It has no marker of its own, so a plain answer may look like it."""


_HARMONY_START = r"(?:<\|start\|>assistant)?"
_HARMONY_CHANNEL = r"<\|channel\|>\w+"
_HARMONY_MESSAGE = r"(?:\s*(?:<\|constrain\|>)?\s*\w+)?\s*<\|message\|>"

REASONING_SYNTAXES = (
    ReasoningSyntax(
        marker="<|channel|>",
        opening=rf"{_HARMONY_START}<\|channel\|>(?:analysis|commentary)<\|message\|>",
        closing=r"<\|end\|>",
        framing=r"<\|channel\|>analysis<\|message\|>(?s:.*?)(?:<\|end\|>|\Z)|"  # Reasoning after the answer.
        rf"<\|start\|>assistant|{_HARMONY_CHANNEL}{_HARMONY_MESSAGE}|<\|end\|>",
    ),
    ReasoningSyntax(
        marker="to=self",
        opening=rf"{_HARMONY_START} ?to=self<\|message\|>",
        closing=r"<\|eom\|>",
        framing=r"<\|start\|>assistant| ?to=[\w.-]+<\|message\|>|<\|message\|>|<\|eom\|>",
    ),
    ReasoningSyntax(
        marker="<|content_thinking|>",
        opening=r"(?:<\|message_model\|>)?<\|content_thinking\|>",
        closing=r"<\|end_message\|>",
        framing=r"<\|message_model\|>|<\|content_text\|>|<\|end_message\|>",
    ),
    ReasoningSyntax(marker="<|channel>", opening=r"<\|channel>thought", closing=r"<channel\|>"),
    ReasoningSyntax(marker="[THINK]", opening=r"\[THINK\]", closing=r"\[/THINK\]"),
    ReasoningSyntax(marker="seed:think>", opening="<seed:think>", closing="</seed:think>"),
    ReasoningSyntax(marker="think>", opening="<think>", closing="</think>"),
)


def _deepseek(marker: str) -> str:
    return f"<\N{FULLWIDTH VERTICAL LINE}tool▁{marker}\N{FULLWIDTH VERTICAL LINE}>"


_DEEPSEEK_FRAMING = _deepseek("calls▁(?:begin|end)")
_SPACE = r"(?:\w+:|\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE} ?)?"  # A tag's namespace.

JSON_IN_TAGS = CallSyntax(
    name="JSON in tags",
    opening=r"<tool_call>\s*",
    body="named json",
    closing=r"\s*(?:</tool_call>|\Z)",
    written='<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>',
)

# A value ends only at a closing tag that the next argument or the call's end follows, so it may quote that tag.
# It never runs into the next argument, or one missing tag would merge two.
CALL_SYNTAXES = (
    JSON_IN_TAGS,
    CallSyntax(
        name="function and parameter tags",
        opening=rf"(?:<{_SPACE}tool_call>\s*)?<function={_NAME}>",
        body="pairs",
        pair=r"\s*<parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:(?!<parameter=[\w.-]+>).)*?)\n?</parameter>"
        r"(?=\s*(?:<parameter=|</function>))",
        closing=rf"\s*</function>(?:\s*</{_SPACE}tool_call>)?",
    ),
    CallSyntax(
        name="JSON in function tags", opening=rf"<function={_NAME}>\s*(?=\{{)", body="json", closing=r"\s*</function>"
    ),
    CallSyntax(
        name="key and value tags",
        opening=rf"<tool_call>\s*{_NAME}",
        body="pairs",
        pair=r"\s*<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>(?:(?!</arg_key>\s*<arg_value>).)*?)</arg_value>"
        r"(?=\s*(?:<arg_key>|</tool_call>))",
        closing=r"\s*</tool_call>",
    ),
    CallSyntax(
        name="invoke tags",
        opening=rf'<{_SPACE}invoke name="{_NAME}">',
        body="pairs",
        pair=rf'\s*<{_SPACE}parameter name="(?P<key>[^"]+)"(?: string="(?P<is_string>true|false)")?>'
        rf'(?P<value>(?:(?!<{_SPACE}parameter name=").)*?)'
        rf"</{_SPACE}parameter>(?=\s*(?:<{_SPACE}parameter |</{_SPACE}invoke>))",
        closing=rf"\s*</{_SPACE}invoke>",
        framing=rf"</?{_SPACE}(?:function_calls|tool_calls?|calls)>",
    ),
    CallSyntax(
        name="fenced JSON after a separator",
        opening=rf"{_deepseek('call▁begin')}function{_deepseek('sep')}{_NAME}\s*```json\s*",
        body="json",
        closing=rf"\s*```\s*{_deepseek('call▁end')}",
        written=f"{_deepseek('calls▁begin')}{_deepseek('call▁begin')}function{_deepseek('sep')}$name\n"
        f"```json\n$arguments\n```{_deepseek('call▁end')}{_deepseek('calls▁end')}",
        framing=_DEEPSEEK_FRAMING,
    ),
    CallSyntax(
        name="JSON after a separator",
        opening=rf"{_deepseek('call▁begin')}{_NAME}{_deepseek('sep')}\s*",
        body="json",
        closing=rf"\s*{_deepseek('call▁end')}",
        framing=_DEEPSEEK_FRAMING,
    ),
    CallSyntax(
        name="JSON after an id",
        opening=r"<\|tool_call_begin\|>\s*(?P<id>(?:functions\.)?(?P<name>[^\s<:]+):\d+)\s*"
        r"<\|tool_call_argument_begin\|>\s*",
        body="json",
        closing=r"\s*<\|tool_call_end\|>",
        framing=r"<\|tool_calls_section_(?:begin|end)\|>",
    ),
    CallSyntax(
        name="JSON after [ARGS]",
        opening=rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\](?P<id>\w+))?\s*(?:\[ARGS\]|(?=\{{))\s*",
        body="json",
        closing="",
    ),
    CallSyntax(
        name="JSON list", opening=r"(?:\[TOOL_CALLS\]|<TOOLCALL>)\s*", body="named json", closing="(?:</TOOLCALL>)?"
    ),
    CallSyntax(
        name="channels",
        opening=rf"{_HARMONY_START}(?:{_HARMONY_CHANNEL})? ?to=(?!assistant\b)(?:functions\.)?{_NAME}"
        rf"(?:\s*{_HARMONY_CHANNEL})?{_HARMONY_MESSAGE}\s*",
        body="json",
        closing=r"\s*(?=<\|(?:call|end)\|>|\Z)",
    ),
    CallSyntax(name="bare keys", opening=rf"<\|tool_call>call:{_NAME}", body="bare keys", closing=r"<tool_call\|>"),
    CallSyntax(
        name="JSON content block",
        opening=r"(?:<\|message_model\|>|\A)[\w.-]*<\|content_invoke_tool_json\|>",
        body="named json",
        closing="",
    ),
    CallSyntax(
        name="Python calls",
        opening=r"<\|tool_call_start\|>|<function_calls>",
        body="python",
        closing=r"<\|tool_call_end\|>|</function_calls>",
    ),
    CallSyntax(
        name="Python list",
        opening=r"\A\s*(?:<\|python_start\|>)?(?=\[\w+\()",
        body="python",
        closing=r"<\|python_end\|>|(?<=\)\])(?=\s*(?:<\||\Z))",
        is_unmarked=True,
    ),
    CallSyntax(
        name="bare JSON",
        opening=r'(?:(?m:^)|<\|python_tag\|>|(?<=[};]))\s*(?=\{\s*"(?:name|type|parameters)")',
        body="named json",
        closing=r"(?:\s*;)?",
        is_unmarked=True,
    ),
)
