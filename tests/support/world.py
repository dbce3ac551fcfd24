"""Environments, agents and scripts for runs in real processes. Each logs what it does to $EVENTS."""

import asyncio
import json
import os
import subprocess
import threading
import time
from pathlib import Path

from pydantic import BaseModel

from gym_adapters import Agent, Resources, tool
from gym_adapters.runtime.agent import StockAgent
from gym_core import Conversation

TURNS = 5


def log(*event, path=None):
    with Path(path or os.environ["EVENTS"]).open("a") as file:
        file.write(json.dumps(event) + "\n")


def tool_call(name, **arguments):
    return {"content": "", "tool_calls": [{"function": {"name": name, "arguments": json.dumps(arguments)}}]}


def walk(messages):
    """The deterministic policy: each step's size depends on the last tool output."""
    outputs = [message["content"] for message in messages if message["role"] == "tool"]
    if len(outputs) == TURNS:
        return f"Done: {outputs[-1]}"
    return tool_call("move", turn=len(outputs), size=sum(map(ord, "".join(outputs))) % 7, who=messages[0]["content"])


def walk_script(request):
    turn = sum(message["role"] == "tool" for message in request.messages)
    log("model", request.messages[0]["content"], turn)
    if Path(f"hold-model-{turn}").exists():
        threading.Event().wait()
    return walk(request.messages)


def hold_while(name):
    while Path(name).exists():
        time.sleep(0.002)


class Task(BaseModel):
    name: str


class State(BaseModel):
    position: int = 0


class Walk(Resources):
    checkpoint_mode = "exported"
    task: Task
    state: State

    def __init__(self):
        log("open")

    def seed(self):
        log("seed", self.task.name)
        self.state.position = self.rng.randrange(100)

    @tool
    def move(self, turn: int, size: int, who: str):
        log("tool", who, turn)
        hold_while(f"hold-tool-{turn}")
        self.state.position += size + self.rng.randrange(10)
        return {"position": self.state.position}

    def verify(self, response):
        log("verify", self.task.name)
        hold_while("hold-verify")
        if Path("break-verify").exists() and self.task.name == "task-1":
            raise RuntimeError("the verifier \x1b[2J is broken")
        print("a verifier's own chatter")
        self.state.position += 1000  # Must not show when verify runs again.
        return self.state.position / 2000

    def close(self):
        log("close", self.task.name)


class ReplayWalk(Walk):
    checkpoint_verify = "replay"


class GradedByChild(Walk):
    def verify(self, response):
        child = subprocess.Popen(["sh", "-c", "while [ -e hold-verify ]; do sleep 0.01; done"])
        log("child")
        return child.wait() == 0


class Blocking(Walk):
    async def verify(self, response):
        return super().verify(response)


class RestartOnlyWalk(Walk):
    checkpoint_mode = "restart_only"


class StatelessWalk(Resources):
    checkpoint_mode = "stateless"
    task: Task

    @tool
    async def move(self, turn: int, size: int, who: str):
        log("tool", who, turn)
        return {"drawn": size + self.rng.randrange(10)}

    async def verify(self, response):
        log("verify", self.task.name)
        return len(response.output_text) / 100


class RestartOnlyAgent(StockAgent):
    checkpoint_mode = "restart_only"


class Parallel(Agent):
    """Three branches share one session, and the answer depends on the order in which they finish their turns."""

    checkpoint_mode = "exported"

    async def run(self, episode):
        finished = []

        async def branch(name):
            conversation = Conversation(f"{episode.task['name']}/{name}")
            while (response := await episode.model(conversation)).tool_calls:
                answer = await episode.answer(response.tool_calls[0])
                conversation += [*response.output, answer]
                finished.append(json.loads(answer["output"])["position"])

        await asyncio.gather(*map(branch, "abc"))
        return json.dumps(finished)
