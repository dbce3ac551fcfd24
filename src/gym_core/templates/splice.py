"""Finding the new part of a prompt, so that a parent's sampled tokens are sent again as they were.

Text does not tokenise back to the ids that were sampled. So only what a chat template renders after the parent's
reply is tokenised. To find that, the reply is replaced by a stub whose end is easy to see, and the history by its last
turns, so that a turn costs what it adds. A template that rewrites the history, by dropping earlier reasoning for
instance, starts a new branch.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from attrs import frozen

from gym_core import strict_json
from gym_core.strict_json import JsonObject
from gym_core.templates.profile import Profile
from gym_core.templates.syntaxes import CLOSERS_OF_CALLS, NEVER
from gym_core.templates.workarounds import reasoning_of

_SAID, _THOUGHT = "w4HnQ8sLb3Tx", "r6PfD1cVg5Nz"


@frozen
class Splice:
    """A conversation in three parts: the parent's request, its reply, and the messages since."""

    profile: Profile
    earlier: Sequence[JsonObject]
    reply: JsonObject
    new: Sequence[JsonObject]

    def messages_then(self) -> list[JsonObject]:
        """What stands for the parent's request: the system messages, and the turns from the last user message on."""
        earlier = self.earlier
        last_user = _last_with_role(earlier, "user")
        if self.profile.needs_whole_history or last_user is None:
            return list(earlier)
        system = next(index for index, message in enumerate(earlier) if message["role"] != "system")
        first = last_user + 1
        if all(message["role"] == "tool" for message in self.new):  # Only a user's message makes old turns change.
            first = max(first, _last_with_role(earlier, "assistant") or 0)
        return [*earlier[:system], earlier[last_user], *earlier[first:]]

    def messages_now(self) -> list[JsonObject]:
        stub: JsonObject = {"role": "assistant", "content": _SAID}
        if reasoning_of(self.reply):
            stub["reasoning_content"] = _THOUGHT
        if calls := self.reply.get("tool_calls"):
            shown = calls[:1] if self.profile.workarounds.one_call_per_turn else calls
            arguments = {"arguments": f'{{"value": "{_SAID}"}}'}
            stub |= {"content": "", "tool_calls": [call | {"function": call["function"] | arguments} for call in shown]}
        return [*self.messages_then(), stub, *self.new]

    def keeps_history(self, then: str, now: str) -> bool:
        """`then` and `now` are the renderings of the two lists of messages."""
        return now.startswith(then) and (_THOUGHT in now or not reasoning_of(self.reply))

    def new_text(self, now: str, stop: str, *, at_any_cost: bool = False) -> str | None:
        """What follows the reply, beginning with `stop`: the text of the control token that ended it, if one did.

        None if that token is not the one that the template writes there. `at_any_cost` then puts both.
        """
        _, found, after = now.rpartition(_SAID)
        profile = self.profile
        has_calls = bool(self.reply.get("tool_calls"))
        if not found or _SAID.encode() in strict_json.dumps(self.new):
            return None
        if not (stop or has_calls):
            return after
        end = _any_of(stop, *profile.stops, *profile.closers).search(after)
        framing = profile.reasoning.framing if profile.reasoning else NEVER
        if end is None or not (has_calls or re.fullmatch(rf"(?:\s|{framing})*", after[: end.start()])):
            return stop + after if at_any_cost and not has_calls else None  # Any marker is a later message's.
        if stop in ("", end[0]):
            return after[end.start() :]
        if end[0] in profile.closers and stop in (*profile.closers, *CLOSERS_OF_CALLS):
            return stop + after[end.end() :]
        return stop + after[end.start() :] if at_any_cost else None


@lru_cache(maxsize=64)
def _any_of(*markers: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, filter(None, markers))) or NEVER)


def _last_with_role(messages: Sequence[JsonObject], role: str) -> int | None:
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == role:
            return index
    return None
