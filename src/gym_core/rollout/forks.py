"""Where a fork begins: a *prefix* of its parent, up to one of that one's model calls.

A fork's member is an ordinary rollout whose journal begins with the prefix. So it "recovers": it installs the state,
is given the saved replies, and samples from there. Without a saved state it takes the session's steps again, and each
must give what it gave the parent.
"""

from itertools import groupby
from typing import Any, NamedTuple, Self

from attrs import asdict, field, frozen

from gym_core import items, strict_json
from gym_core.conversation import Conversation
from gym_core.errors import InputError
from gym_core.items import Item
from gym_core.rollout.outcome import FailureKind, StepFailed
from gym_core.strict_json import JsonObject

STAMP = "_gym_fork"
"""In a result: the parent's id and the turn."""


class Ancestor(NamedTuple):
    history: str
    end: int
    """The positions from here on are a later one's."""


def _ancestors(stored: Any) -> list[Ancestor]:
    return [Ancestor(*each) for each in stored]


@frozen(kw_only=True)
class Fork:
    parent: str
    turn: int
    session_group: str
    """The group of the first ancestor, whose random numbers the sessions go on drawing."""
    ancestors: list[Ancestor] = field(factory=list, converter=_ancestors)
    """The histories that hold the prefix, oldest first."""
    positions: list[int] = field(factory=list)
    """Of the prefix's steps."""
    step: str | None = None
    """The key of the parent's model call at that turn. Each member must ask for the same."""
    parent_history: str | None = None
    uses_state: bool = True
    """False where a state only names something outside, which the members would then share."""
    recorded: list[list[Item]] = field(factory=list)
    """For a parent of which only a result is left: the replies to its earlier model calls."""
    requests: list[str] = field(factory=list)
    """And the digests of their conversations, and of the next one."""
    salt: str = ""
    """And a digest of all of it. The members may have the ids of that parent's own fork, and need other seeds."""

    @classmethod
    def of_result(cls, rollout_id: str, prompt: Conversation, output: list[Item], turn: int) -> Self:
        replies, requests, conversation = [], [], prompt
        for reply_name, run in groupby(output, _reply_of):
            said = list(run)
            if reply_name is not None:
                replies.append(said)
                requests.append(conversation.digest)
            conversation += said
        check_turn(rollout_id, turn, len(replies))
        group = rollout_id.rpartition("-")[0]
        return cls(
            parent=rollout_id,
            turn=turn,
            session_group=group,
            recorded=replies[:turn],
            requests=requests[: turn + 1],
            salt=conversation.digest,
        )

    @classmethod
    def from_bytes(cls, record: bytes) -> Self:
        return cls(**strict_json.loads(record, any_depth=True))

    def to_bytes(self) -> bytes:
        return strict_json.dumps(asdict(self, recurse=False) | {"ancestors": list(map(list, self.ancestors))})

    @property
    def stamp(self) -> JsonObject:
        return stamp_of(self.parent, self.turn)

    def recorded_reply(self, turn: int, conversation: Conversation) -> list[Item] | None:
        """None where the model is to be asked."""
        if turn < len(self.requests) and conversation.digest != self.requests[turn]:
            raise self.refusal(f"the conversation of model call {turn} is not the one that the result shows")
        return self.recorded[turn] if turn < len(self.recorded) else None

    def refusal(self, cause: str) -> StepFailed:
        message = (
            f"It cannot be forked from {self.parent} at turn {self.turn}: played again, {cause}. "
            "The environment and the agent must repeat themselves, or save their state."
        )
        return StepFailed(FailureKind.SESSION_LOST, message, terminal=True)


def stamp_of(parent: str, turn: int) -> JsonObject:
    return {"rollout_id": parent, "turn": turn}


def check_turn(rollout_id: str, turn: object, turns: int) -> None:
    if type(turn) is not int or turn < 0:
        raise InputError(f"A turn is a whole number from 0, not {turn!r:.60}.")
    if turn >= turns:
        remedy = f"Choose one from 0 to {turns - 1}." if turns else "Fork it once it has called the model."
        raise InputError(f"Rollout {rollout_id} has not reached turn {turn}. {remedy}")


def _reply_of(item: Item) -> str | None:
    """Tells one reply's items from the next's, also where no observation parts them. None for the environment's."""
    if not items.is_model_output(item):
        return None
    stem = str(item.get("id")).replace("rs_msg_", "msg_").partition("_")[2]  # Reasoning that was within a message.
    return stem[:20] if 20 < len(stem) <= 23 else ""  # Our ids are 20 characters of the reply's name, and an index.
