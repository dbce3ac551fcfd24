"""A chat server's script that plays the turns of NeMo Gym's own example rollouts."""

import json
import re
import threading
import uuid

from gym_core import Conversation, chat
from support.chat_server import completion
from support.command import read_jsonl

_GIVING_UP = {"content": "I do not know."}


def prompt_of(messages):
    return next(json.dumps(message["content"]) for message in messages if message["role"] == "user")


def whole_completion(message):
    """With the fields that NeMo Gym's model server insists on."""
    calls = [call | {"type": "function", "id": f"call_{uuid.uuid4().hex}"} for call in message.get("tool_calls", ())]
    status, reply = completion({"content": message.get("content")} | ({"tool_calls": calls} if calls else {}))
    reply["choices"][0]["index"], reply["usage"]["total_tokens"] = 0, 12
    return status, reply | {"id": uuid.uuid4().hex, "created": 0, "model": "tiny", "object": "chat.completion"}


class Recorded:
    """The third task gives up at once, so that rewards differ. It can hold each task at its last turn or its second."""

    def __init__(self, rows, rollouts):
        self.turns, self.held, self.released = {}, [], threading.Event()
        self.released.set()
        for rollout in read_jsonl(rollouts):
            said = [
                each for each in chat.messages_from_items(rollout["response"]["output"]) if each["role"] == "assistant"
            ]
            self.turns[self._prompt(rollout)] = said
        for row in read_jsonl(rows):  # Where no recording is right, the row's own answer is.
            if row.get("environment_name") == "workplace_assistant":
                calls = [{"tool_calls": [{"function": call}]} for call in row["ground_truth"]]
                self.turns[self._prompt(row)] = [*calls, {"content": "Done."}]
            elif "expected_answer" in row and "follow_ups" not in row:
                self.turns[self._prompt(row)] = [{"content": f"Answer: \\boxed{{{row['expected_answer']}}}"}]
        self.turns.pop(self._prompt(read_jsonl(rows)[2]), None)

    def __call__(self, body):
        messages = body["messages"]
        turn, turns = sum(each["role"] == "assistant" for each in messages), self.turns.get(prompt_of(messages), [])
        message = turns[turn] if turn < len(turns) else _GIVING_UP
        if hand := re.search(r"Your hand: .* = (\d+)", str(messages[-1]["content"])):
            message = {"content": f"<action>{'hit' if int(hand[1]) < 15 else 'stand'}</action>"}
        if turn == min(1, max(len(turns) - 1, 0)) and not self.released.is_set():
            self.held.append(turn)
            self.released.wait()
        return whole_completion(message)

    def _prompt(self, row):
        return prompt_of(Conversation(row["responses_create_params"]["input"]).to_chat())
