"""What a session's reply can tell the runner, beside what the model reads.

Notes travel inside the reply, so they are saved, served and inherited by forks with it. A reply with none stays bare.
"""

from typing import Any

from attrs import define

from gym_core import strict_json
from gym_core.identity import sha256
from gym_core.strict_json import JsonObject

FILES = "_gym_files"
"""In a reply, what its step did to a sandbox's files. In a response, the list of those."""

_KEYS = {
    "reward": "_gym_turn_reward",
    "seat": "_gym_seat",
    "tools": "_gym_tools",
    "is_over": "_gym_is_over",
    "files": FILES,
}
_FILES_IN_JSON = f'"{FILES}":'.encode()


@define(weakref_slot=False)
class Notes:
    reward: float | None = None
    """For the model's turn that asked for this step."""
    seat: str | None = None
    """In a game of several players: who reads the reply, and moves next."""
    tools: list[JsonObject] | None = None
    """From the seed: the tools that only this session has."""
    is_over: bool | None = None
    """From a tool: the episode has ended. A move says so in its reply."""
    files: JsonObject | None = None
    """From a sandbox's tool or move: the paths that it wrote and removed."""

    def added_to(self, reply: Any) -> Any:
        if self == _NO_NOTES:
            return reply
        given = {key: value for name, key in _KEYS.items() if (value := getattr(self, name)) is not None}
        return {"reply": reply, **given} if given else reply


_NO_NOTES = Notes()


def reply_and_notes(reply: Any) -> tuple[Any, Notes]:
    if isinstance(reply, dict) and not reply.keys().isdisjoint(_KEYS.values()):
        return reply["reply"], Notes(**{name: reply.get(key) for name, key in _KEYS.items()})
    return reply, Notes()


def digest_of_reply(reply: bytes) -> str:
    """Equal for replies that a rollout cannot tell apart. The names of temporary files may differ in every run."""
    if reply.startswith(b'{"reply":') and _FILES_IN_JSON in reply:
        bare, notes = reply_and_notes(strict_json.loads(reply, any_depth=True))
        notes.files = None
        reply = strict_json.dumps(notes.added_to(bare))
    return sha256(reply)
