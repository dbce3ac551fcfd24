"""An engine for tests: no model, and the same replies in every run."""

import random
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

from gym_adapters.engines.base import Engine
from gym_adapters.threads import call
from gym_core import ModelReply, ModelRequest, items, strict_json

_MOST_RANDOM_CALLS = 3
_END_OF_TURN = 256


class ScriptedEngine(Engine):
    """Answers with what `script(request)` returns: text, a Chat message, a list of items or a `ModelReply`.

    Without a script it makes a few tool calls and then names a number, all drawn from the call's seed.
    Its token ids are the UTF-8 bytes of the conversation, with 256 after each turn. Its `usage` counts words.
    """

    gives_token_ids = True

    def __init__(self, script: Callable[[ModelRequest], Any] | None = None) -> None:
        self._script = script or _play_at_random

    async def open(self) -> Mapping[str, Any]:
        return {"model": f"scripted:{getattr(self._script, '__name__', type(self._script).__name__)}"}

    async def generate(self, request: ModelRequest) -> ModelReply:
        answer = await call(self._script, request)
        if isinstance(answer, ModelReply):
            reply = answer
        else:
            output = answer if isinstance(answer, list) else ModelReply.from_message(answer).output
            words = sum(len(strict_json.dumps(item).split()) for item in output)
            reply = ModelReply(output=output, model="scripted", output_tokens=words)
        draft = request.draft
        if reply.output and not draft.generated:
            parent = draft.parent
            count = len(request.conversation) - (parent.length if parent else 0)
            new_items = list(islice(reversed(request.conversation), count))[::-1]  # A slice would walk all of it.
            draft.begin(_ids_of(new_items), parent=parent.call.id if parent else None, scale="raw")
            ids = _ids_of(reply.output)
            draft.extend(ids, [-1.0] * len(ids), finish="stop")
        return reply


def _ids_of(turn: Sequence[items.Item]) -> list[int]:
    spelled = (items.text_of(item.get("content")).encode(errors="replace") or strict_json.dumps(item) for item in turn)
    return [*b"".join(spelled), _END_OF_TURN]


async def _play_at_random(request: ModelRequest) -> str | list[items.Item]:
    rng = random.Random(request.seed)
    tools = [tool for tool in request.params.get("tools", []) if tool["type"] == "function"]
    calls = sum(item.get("type") == "function_call" for item in request.conversation)
    if not tools or calls >= rng.randint(1, _MOST_RANDOM_CALLS):
        return str(rng.randint(1, 10))
    tool = rng.choice(tools)
    properties = (tool.get("parameters") or {}).get("properties", {})
    return [items.function_call(tool["name"], {name: _example(schema, rng) for name, schema in properties.items()})]


def _example(schema: Mapping[str, Any], rng: random.Random) -> object:
    number = rng.randint(1, 5)
    by_type = {"string": str(number), "boolean": number > 2, "array": [], "object": {}}
    return rng.choice(schema["enum"]) if schema.get("enum") else by_type.get(str(schema.get("type")), number)
