"""What the servers of checkpoint tests run. Each logs to $EVENTS, and waits while a `hold-...` file exists.

As a script it is the policy server: the default app, on an engine that gives token ids.
"""

import json
import os
import shutil
import sys
import time
import uuid
from pathlib import Path

import anyio
from pydantic import BaseModel

from gym_adapters import Resources, tool
from gym_adapters.asgi import model_app
from gym_adapters.asgi.serve import AppServer
from gym_adapters.engines import Chunk, TokenEngine
from gym_adapters.runtime.agent import StockAgent
from support.tokens import END, ToyTokenizer, logprob_at
from support.world import log, tool_call

TOKENS_BEFORE_A_HOLD = 3


def is_held(what, name):
    return Path(f"hold-{what}").exists() or Path(f"hold-{what}-{name}").exists()


def hold(what, name):
    while is_held(what, name):
        time.sleep(0.005)


async def hold_call(turn, name):
    if is_held(f"call{turn + 1}", name):
        log("held", name)
    while is_held(f"call{turn + 1}", name):
        await anyio.sleep(0.005)


class Policy(TokenEngine):
    """The prompt is a name and the amounts to add, one per turn."""

    async def sample(self, sampling):
        messages = sampling.request.messages
        name, *amounts = messages[0]["content"].split()
        turn = sum(message["role"] == "tool" for message in messages)
        log("model", name, turn + 1, sampling.position)
        call = {"name": "add", "arguments": {"amount": int(amounts[turn])}} if turn < len(amounts) else None
        ids = [*(f"<call>{json.dumps(call)}" if call else "Done.").encode(), END]
        logprobs = [logprob_at(len(sampling.prompt_ids) - sampling.position + at) for at in range(len(ids))]
        start, middle = sampling.position, max(sampling.position, TOKENS_BEFORE_A_HOLD)
        yield Chunk(ids[start:middle], logprobs[start:middle])
        await hold_call(turn, name)
        yield Chunk(ids[middle:], logprobs[middle:], finish="stop")


async def script(request):
    """The same policy, for the scripted engine."""
    name, *amounts = request.messages[0]["content"].split()
    turn = sum(message["role"] == "tool" for message in request.messages)
    log("model", name, turn + 1, 0)
    await hold_call(turn, name)
    return tool_call("add", amount=int(amounts[turn])) if turn < len(amounts) else "Done."


class Task(BaseModel):
    name: str
    initial: int
    expected: int


class State(BaseModel):
    count: int = 0


class Counter(Resources):
    checkpoint_mode = "exported"
    task: Task
    state: State

    def seed(self):
        log("seed", self.task.name, os.getpid())
        self.state.count = self.task.initial

    @tool
    def add(self, amount: int):
        log("tool", self.task.name, amount)
        self.state.count += amount
        hold(f"add{amount}", self.task.name)
        return {"count": self.state.count}

    def verify(self, response):
        log("verify", self.task.name)
        self.state.count, count = -1, self.state.count  # Must not show when verify runs again.
        hold("verify", self.task.name)
        return float(count == self.task.expected)


class Deadly(Counter):
    """The task named killer ends its process. The others are then in the middle of a step, or between two."""

    @tool
    def add(self, amount: int):
        time.sleep(0.1 if self.task.name == "killer" else 0.3)
        if self.task.name == "killer":
            os._exit(70)
        return super().add(amount)


class DeadlyAgent(StockAgent):
    async def run(self, episode):
        await anyio.sleep(0.1 if episode.task["name"] == "killer" else 0.3)
        if episode.task["name"] == "killer":
            os._exit(70)
        return await super().run(episode)


class SlowVerifyServer(Counter):
    checkpoint_verify = "wait"


class ReplayVerifyServer(Counter):
    checkpoint_verify = "replay"


class FailsItsFirstVerify(Counter):
    def verify(self, response):
        if not Path("has-failed").exists():
            Path("has-failed").touch()
            raise OSError("the grader is away")
        return super().verify(response)


class RestartOnly(Counter):
    checkpoint_mode = "restart_only"


class Noisy(RestartOnly):
    @tool
    def add(self, amount: int):
        return super().add(amount) | {"noise": uuid.uuid4().hex}


class RestartOnlyAgent(StockAgent):
    checkpoint_mode = "restart_only"


class Weather(Resources):
    checkpoint_mode = "stateless"
    task: Task

    @tool
    def add(self, amount: int):
        log("tool", self.task.name, amount)
        return f"cold for {self.task.name}"

    def verify(self, response):
        return float(response.output[1]["output"] == f"cold for {self.task.name}")


class Sandbox(Resources):
    """A directory serves as the sandbox. It outlives the process, as a container would."""

    checkpoint_mode = "exported"
    task: Task

    def seed(self):
        log("seed", self.task.name, os.getpid())
        self.box = Path("boxes", uuid.uuid4().hex)
        self.box.mkdir(parents=True)
        (self.box / "count").write_text(str(self.task.initial))

    @tool
    def add(self, amount: int):
        log("tool", self.task.name, amount)
        (self.box / "count").write_text(str(count := int((self.box / "count").read_text()) + amount))
        hold(f"add{amount}", self.task.name)
        return {"count": count}

    def verify(self, response):
        return float(int((self.box / "count").read_text()) == self.task.expected)

    def export_snapshot(self, checkpoint_id):
        if is_held("export", self.task.name):
            raise OSError("the snapshot service is down")
        snapshot = shutil.copytree(self.box, Path("snapshots", checkpoint_id, self.task.name))
        return {"snapshot": str(snapshot), "box": str(self.box)}

    def restore_state(self, saved):
        if is_held("restore", self.task.name):
            raise OSError("the snapshot is unreadable")
        shutil.rmtree(saved["box"], ignore_errors=True)
        self.box = shutil.copytree(saved["snapshot"], Path("boxes", uuid.uuid4().hex))

    def close(self):
        if hasattr(self, "box"):
            shutil.rmtree(self.box, ignore_errors=True)

    @classmethod
    def release_snapshots(cls, kept):
        for folder in Path("snapshots").glob("*"):
            if folder.name not in kept:
                shutil.rmtree(folder)


if __name__ == "__main__":
    app = model_app(Policy(ToyTokenizer()), checkpoint_root=".", **json.loads(sys.argv[2]))
    anyio.run(AppServer(app).listen, "127.0.0.1", int(sys.argv[1]), lambda port: print("Ready", file=sys.stderr))
