"""Learns a chat template by trying it: sample conversations are rendered, and sample turns are parsed back."""

import itertools
import json
import re
from collections.abc import Callable, Collection, Sequence
from string import Template
from typing import Any

from attrs import define, evolve, field

from gym_core import items
from gym_core.errors import SetupError
from gym_core.strict_json import JsonObject
from gym_core.templates import replies
from gym_core.templates.profile import Profile, reasoning_syntax_of
from gym_core.templates.splice import Splice
from gym_core.templates.syntaxes import CALL_SYNTAXES, JSON_IN_TAGS, NEVER, CallSyntax

Render = Callable[[list[JsonObject], list[JsonObject], bool], str | None]
"""From messages, tools and whether to open the next turn, to the text. None if the template refuses them."""

_QUESTION, _THOUGHT, _ANSWER, _OUTPUT, _ORDER = "Question1", "Thought2", "Answer3", "Output4", "Order5"
_SENTENCE = "Another message, of several words."
_NAME, _DESCRIPTION = "tool_name", "Description6"
_ARGUMENTS = {"text": "7", "count": 3, "options": {"keys": ["a b", 1]}}
_TYPES = {"text": "string", "count": "integer", "options": "object"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": key} for key, kind in _TYPES.items()},
}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}}
_EXAMPLE = {"parameter_name": "value"}
_SCHEMAS = {_NAME: _PARAMETERS}
_ASKED = {"role": "user", "content": _QUESTION}
_ANSWERED = {"role": "assistant", "content": _ANSWER}
_ORDERED = {"role": "system", "content": _ORDER}


def _exchange(calls: int = 1, text: str = "", arguments: JsonObject = _ARGUMENTS) -> list[JsonObject]:
    """A turn with reasoning and calls, and their outputs."""
    ids = [f"functions.{_NAME}:{number}" for number in range(calls)]  # Some templates show only a call's id.
    function = {"name": _NAME, "arguments": json.dumps(arguments)}
    made = [{"id": call_id, "type": "function", "function": function} for call_id in ids]
    turn = {"role": "assistant", "content": text, "reasoning_content": _THOUGHT, "tool_calls": made}
    return [turn, *({"role": "tool", "tool_call_id": call_id, "content": _OUTPUT} for call_id in ids)]


@define
class Probe:
    source: str
    render: Render
    markers: Collection[str]
    """The tokenizer's control tokens."""
    _profile: Profile = field(init=False, factory=Profile)

    def profile(self) -> Profile:
        self._profile = Profile(reasoning=reasoning_syntax_of(self.source))
        self._learn_roles()
        self._learn_calls()
        self._learn_stops()
        return evolve(self._profile, needs_whole_history=not self._last_turns_suffice())

    def is_read_by(self, parse: Callable[[str, str, list[JsonObject]], JsonObject]) -> bool:
        """Whether another parser reads a sample call. It goes from a reply, its prompt and the tools to a message."""
        prompt, turn = self._sample_turn(_exchange())
        for end in range(len(turn), 0, -1):  # Where the turn ends is that parser's knowledge.
            calls = [call["function"] for call in parse(turn[:end], prompt, [_TOOL]).get("tool_calls") or ()]
            if [(call["name"], items.parsed_arguments(call["arguments"])) for call in calls] == [(_NAME, _ARGUMENTS)]:
                return True
        return False

    def _text(self, *messages: JsonObject, has_tools: bool = False, opens_turn: bool = True) -> str:
        tools = [_TOOL] if has_tools else []
        return self.render(self._profile.workarounds.applied(messages, tools), tools, opens_turn) or ""

    def _adopt(self, **workarounds: Any) -> None:
        self._profile = evolve(self._profile, workarounds=evolve(self._profile.workarounds, **workarounds))

    def _learn_roles(self) -> None:
        if _QUESTION not in self._text(_ASKED):
            self._adopt(content_as_parts=True)
            self._adopt(content_as_parts=_QUESTION in self._text(_ASKED))
        shown = self._text(_ASKED)
        # A toy model's template may show only a part of each message, so this asks for no more than some effect.
        if shown and _QUESTION not in shown and shown == self._text({"role": "user", "content": _SENTENCE}):
            raise SetupError(
                f"The chat template leaves the user's message out: it wrote {shown!r:.100}. Give a Jinja template "
                "that reads each message's `role` and `content`."
            )
        self._adopt(roles_alternate=not self._text(_ASKED, _ASKED))
        self._adopt(no_system_role=_ORDER not in self._text(_ORDERED, _ASKED))
        # Some refuse it, some drop it, and some move it to the top, which would rewrite the history.
        after_the_answer = self._text(_ASKED, _ANSWERED, _ORDERED, _ASKED).partition(_ANSWER)[2]
        self._adopt(no_later_system=_ORDER not in after_the_answer)

    def _learn_calls(self) -> None:
        lists_tools = _DESCRIPTION in self._text(_ASKED, has_tools=True)
        shows_calls = False
        for as_text, is_short in itertools.product([False, True], repeat=2):
            self._adopt(arguments_as_text=as_text, short_call_ids=is_short)
            sample = self._sample_turn(_exchange())
            shows_calls |= _NAME in sample[1] or "options" in sample[1]
            if syntax := next((each for each in CALL_SYNTAXES if self._reads(each, sample, 1)), None):
                self._learn_workarounds_for(syntax, lists_tools)
                return
        self._adopt(arguments_as_text=False, short_call_ids=False)
        if not (lists_tools or shows_calls):
            self._teach_calls()

    def _teach_calls(self) -> None:
        """For a template that leaves tools out: in a notation whose first marker it has, or else in a common one."""
        known = (each for each in CALL_SYNTAXES if each.written and each.written.partition(">")[0] in self.source)
        syntax = next(known, JSON_IN_TAGS)
        example = Template(syntax.written).substitute(name=_NAME, arguments=json.dumps(_EXAMPLE))
        self._adopt(calls_in_text=syntax.written, call_example=example)
        has_role = re.search(r"""['"]tool['"]""", self.source) and _OUTPUT in self._text(_ASKED, *_exchange())
        self._adopt(no_tool_role=not has_role)
        self._profile = evolve(self._profile, calls=syntax)

    def _learn_workarounds_for(self, syntax: CallSyntax, lists_tools: bool) -> None:
        self._profile = evolve(self._profile, calls=syntax)
        self._adopt(no_tool_role=_OUTPUT not in self._text(_ASKED, *_exchange(), has_tools=True))
        self._adopt(one_call_per_turn=not self._reads(syntax, self._sample_turn(_exchange(2)), 2))
        self._learn_text_beside_calls(syntax)
        if not lists_tools:
            _, turn = self._sample_turn(_exchange(arguments=_EXAMPLE))
            self._adopt(call_example=self._calls_in(turn, syntax)[0])

    def _learn_text_beside_calls(self, syntax: CallSyntax) -> None:
        sample = self._sample_turn(_exchange(text=_ANSWER))
        takes_both = self._reads(syntax, sample, 1)
        if takes_both and _ANSWER in sample[1]:
            return
        self._adopt(text_in_own_turn=True)
        if self._text(_ASKED, *_exchange(text=_ANSWER), _ANSWERED, _ASKED, has_tools=True).count(_ANSWER) != 2:
            self._adopt(text_in_own_turn=False, no_text_beside_calls=not takes_both)

    def _sample_turn(self, exchange: list[JsonObject]) -> tuple[str, str]:
        """What comes before the turn, and the turn with what follows it up to the first output."""
        prompt = self._text(_ASKED, has_tools=True).rpartition(_QUESTION)[2]
        whole = self._text(_ASKED, *exchange, has_tools=True).rpartition(_QUESTION)[2]
        shared = next(prompt[:end] for end in range(len(prompt), -1, -1) if whole.startswith(prompt[:end]))
        shared = re.sub(r"<[^<>]*\Z", "", shared)  # Not half of a marker.
        return shared, whole[len(shared) :].partition(_OUTPUT)[0]

    def _reads(self, syntax: CallSyntax, sample: tuple[str, str], count: int) -> bool:
        """Whether the calls come back exactly, with the reasoning apart and nothing of their syntax left as text."""
        prompt, turn = sample
        end = replies.find_calls(turn, syntax, _SCHEMAS)[2]
        reply = replies.parse(turn[:end], prompt, self._profile.reasoning, syntax, _SCHEMAS)
        calls = [(call.name, items.parsed_arguments(call.arguments)) for call in reply.calls]
        return calls == [(_NAME, _ARGUMENTS)] * count and reply.text in ("", _ANSWER)

    def _calls_in(self, turn: str, syntax: CallSyntax) -> tuple[str, str]:
        """The text of a turn's calls with their framing, and what follows it."""
        end = replies.find_calls(turn, syntax, _SCHEMAS)[2]
        start = re.search(f"{syntax.framing}|{syntax.opening}", turn)
        framing = re.compile(rf"(?:\s*(?:{syntax.framing}))*").match(turn, end)
        end = framing.end() if framing else end
        return turn[start.start() if start else 0 : end], turn[end:]

    def _learn_stops(self) -> None:
        at_the_end = self._marker_in(self._text(_ASKED, _ANSWERED, opens_turn=False).rpartition(_ANSWER)[2])
        after_answer = self._text(_ASKED, _ANSWERED, _ASKED).rpartition(_ANSWER)[2]
        # With nothing to close a turn, the model ends it by opening the next.
        stops = [at_the_end or self._marker_in(after_answer)]
        if (syntax := self._profile.calls) and not self._profile.workarounds.calls_in_text:
            stops.append(self._marker_in(self._calls_in(self._sample_turn(_exchange())[1], syntax)[1]))
        closers = [at_the_end, self._marker_in(after_answer, skips_framing=False)] if at_the_end else []
        self._profile = evolve(self._profile, stops=_distinct(stops), closers=_distinct(closers))

    def _marker_in(self, text: str, *, skips_framing: bool = True) -> str | None:
        """The control token that `text` begins with. One that also stands within a reply cannot be its stop."""
        reasoning = self._profile.reasoning
        framing = reasoning.framing if reasoning and skips_framing else NEVER
        text = re.sub(rf"\A(?:\s|{framing})*", "", text)
        return max((marker for marker in self.markers if text.startswith(marker)), key=len, default=None)

    def _last_turns_suffice(self) -> bool:
        """Whether each turn of a long conversation has the same new text with its history cut short."""
        has_tools = self._profile.calls is not None
        turns = [[_ANSWERED, _ASKED]] * 3
        if has_tools:
            turns = [*[_exchange()] * 3, *turns, *[_exchange()] * 3, turns[0]]
        earlier = [_ORDERED, _ASKED]
        for reply, *new in turns:
            whole, short = (
                Splice(evolve(self._profile, needs_whole_history=needs), earlier, reply, new) for needs in (True, False)
            )
            if self._verdict(whole, has_tools) != self._verdict(short, has_tools):
                return False
            earlier = [*earlier, reply, *new]
        return True

    def _verdict(self, splice: Splice, has_tools: bool) -> tuple[bool, str | None]:
        then, now = (self._text(*each, has_tools=has_tools) for each in (splice.messages_then(), splice.messages_now()))
        return splice.keeps_history(then, now), splice.new_text(now, "")


def _distinct(markers: Sequence[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, markers)))
