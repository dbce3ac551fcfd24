"""Rollouts that stand still in mid-episode until they are told to move, for measuring what a checkpoint uploads."""

import random
from collections import defaultdict

import anyio
from pydantic import BaseModel

from gym_adapters import Resources, Rollouts
from gym_adapters.engines import ScriptedEngine


class Turns(BaseModel):
    turn: int = 0


class Endless(Resources):
    checkpoint_mode = "exported"
    state: Turns

    async def respond(self, message):
        self.state.turn += 1
        return f"That was turn {self.state.turn}.", message == "Done."

    async def verify(self, response):
        return self.state.turn


class Crowd:
    """Each rollout waits for its model after `turns` turns. Replies are random, so rollouts share no text."""

    def __init__(self, size, turns=4, reply_bytes=400):
        self.size, self._reply_bytes = size, reply_bytes
        self._allowed = defaultdict(lambda: turns)
        self._ending, self._waiting = set(), {}

    def rollouts(self, journal):
        return Rollouts(
            Endless, ScriptedEngine(self._script), journal=journal, concurrency=self.size, capture_tokens=True
        )

    async def start(self, rollouts):
        """After a restore, the same groups add nothing."""
        async with anyio.create_task_group() as tasks:
            for number in range(self.size):
                tasks.start_soon(self._submit, rollouts, number)
        await self._stand_still()

    async def move(self, numbers, *, to_the_end=False):
        for number in numbers:
            self._allowed[number] += 1
            if to_the_end:
                self._ending.add(number)
            self._waiting.pop(number).set()
        await self._stand_still()

    async def _submit(self, rollouts, number):
        await rollouts.submit({"responses_create_params": {"input": str(number)}}, group_id=str(number))

    async def _stand_still(self):
        with anyio.fail_after(240):
            while len(self._waiting) + len(self._ending) < self.size:
                await anyio.sleep(0.005)

    async def _script(self, request):
        number = int(request.messages[0]["content"])
        turn = sum(message["role"] == "assistant" for message in request.messages)
        if turn >= self._allowed[number]:
            await self._waiting.setdefault(number, anyio.Event()).wait()
        if number in self._ending:
            return "Done."
        return random.Random(f"{number} {turn}").randbytes(self._reply_bytes // 2).hex()
