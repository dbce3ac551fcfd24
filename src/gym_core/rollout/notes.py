"""What a session's reply can tell the runner, beside what the model reads.

Notes travel inside the reply, so they are saved, served and inherited by forks with it. A reply with none stays bare.
"""

from typing import Any

from attrs import define

from gym_core.strict_json import JsonObject

_KEYS = {"reward": "_gym_turn_reward", "seat": "_gym_seat", "tools": "_gym_tools", "is_over": "_gym_is_over"}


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

    def added_to(self, reply: Any) -> Any:
        given = {key: value for name, key in _KEYS.items() if (value := getattr(self, name)) is not None}
        return {"reply": reply, **given} if given else reply


def reply_and_notes(reply: Any) -> tuple[Any, Notes]:
    if isinstance(reply, dict) and not reply.keys().isdisjoint(_KEYS.values()):
        return reply["reply"], Notes(**{name: reply.get(key) for name, key in _KEYS.items()})
    return reply, Notes()
