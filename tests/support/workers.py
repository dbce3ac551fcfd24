"""A game, an engine and agents for runs on workers. They log to $EVENTS, and files in the working folder hold them."""

import os
import signal
from pathlib import Path

import anyio
from pydantic import BaseModel

from gym_adapters import Resources
from gym_adapters.runtime.agent import StockAgent
from support.command import read_jsonl
from support.tokens import ToyEngine
from support.world import hold_while, log

REPLIES = ("one", "two", "three")


async def hold(name):
    while Path(name).exists():
        await anyio.sleep(0.005)


def block():
    """Holds the whole event loop. From outside, that is how a busy worker looks, and one on a node that hangs."""
    if Path("block-once").exists():
        Path("block-once").rename("hold-loop")
        log("blocked", os.getpid())
        hold_while("hold-loop")


class Score(BaseModel):
    moves: int = 0
    points: int = 0


class Game(Resources):
    checkpoint_mode = "exported"
    state: Score
    bonus = 0

    async def respond(self, message):
        log("move", self.state.moves, os.getpid())
        if self.task.get("kills_in") == "respond":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.task.get("forks") and Path("hold-move-0").exists() and not os.fork():
            hold_while("hold-child")
            os._exit(0)
        await hold(f"hold-move-{self.state.moves}")
        if self.task.get("blocks_in") == "respond":
            await hold("hold-block")
            block()
        self.state.moves += 1
        self.state.points += self.rng.randrange(100)
        return f"{self.state.points}", self.state.moves == len(REPLIES)

    async def verify(self, response):
        return self.state.points + self.bonus

    async def close(self):
        if self.task.get("kills_in") == "close":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.task.get("blocks_in") == "close":
            block()


class Interrupting(Game):
    async def verify(self, response):
        """Its reward is the status of a forked child that catches a Ctrl-C."""
        if not (child := os.fork()):
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                os._exit(7)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


class Fatal(StockAgent):
    async def run(self, episode):
        if episode.task.get("kills_in") == "agent":
            os.kill(os.getpid(), signal.SIGKILL)
        if episode.task.get("kills_in") == "agent, during a neighbour's move":
            while ["move", 0, os.getpid()] not in read_jsonl(os.environ["EVENTS"]) and Path("hold-move-0").exists():
                await anyio.sleep(0.005)
            os.kill(os.getpid(), signal.SIGKILL)
        return await super().run(episode)


class Speaker(ToyEngine):
    """`hold-token` stops each reply after two tokens."""

    def __init__(self):
        super().__init__(*REPLIES)
        self.version, self.before_token = None, self._before

    async def aclose(self):
        log("engine closed", os.getpid())

    async def _before(self, position):
        if position == 2 and Path("hold-token").exists():
            log("held", os.getpid())
            await hold("hold-token")
        log("token", position)


class Unlucky(Speaker):
    """Each worker that starts takes a `fate-*` file, if one is left, and ends as that says."""

    def __init__(self):
        super().__init__()
        self.owner = os.getpid()

    async def open(self):
        if os.getpid() != self.owner and (fate := next(Path().glob("fate-*"), None)):
            ending = fate.read_text()
            fate.unlink()
            if ending.isdigit():
                os._exit(int(ending))
            os.kill(os.getpid(), signal.Signals[ending])
        return await super().open()
