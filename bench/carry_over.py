"""Carrying partial rollouts over an update, against waiting for the whole batch and against dropping the slow ones.

The engine is simulated: every running reply gains 32 tokens each 20 ms. An update takes 50 ms. Lengths are log-normal
(median 256, sigma 1), capped at 4,096, and the same for a task under each policy. Long means over 922: the top tenth.
"""

import math
import random

import anyio

from gym_adapters import Resources, Rollouts
from gym_adapters.engines import Chunk, TokenEngine

SLOTS, BATCH, SIZE, STEPS, LONG = 64, 8, 4, 40, 922
ROW = {"responses_create_params": {"input": "Go."}}


def length_of(rollout_id):
    return min(4096, 1 + int(random.Random(rollout_id).lognormvariate(math.log(256), 1)))


class Letters:
    name_or_path = chat_template = "letters"

    def apply_chat_template(self, messages, **_):
        return "".join(f"[{each['role']}]{each['content']}" for each in messages) + "[assistant]"

    def encode(self, text, **_):
        return list(text.encode())

    def decode(self, ids, **_):
        return bytes(ids).decode()


class Simulated(TokenEngine):
    def __init__(self):
        super().__init__(Letters())
        self.sampled = {}

    async def sample(self, sampling):
        name, at = sampling.request.rollout_id, sampling.position
        while left := length_of(name) - at:
            await anyio.sleep(0.02)
            at += (count := min(32, left))
            self.sampled[name] = self.sampled.get(name, 0) + count
            yield Chunk([ord("x")] * count, [-1.0] * count, finish="length" if count == left else None)


class Scored(Resources):
    async def verify(self, response):
        return 1


async def measure(policy):
    engine, trained = Simulated(), {}
    limit = {"max_staleness": 1} if policy == "carry over, limit 1" else {}
    async with Rollouts(Scored, engine, journal=None, concurrency=SLOTS, version=0, **limit) as rollouts:
        began = anyio.current_time()
        for step in range(1, STEPS + 1):
            missing = SLOTS // SIZE - len(rollouts.submitted())
            async with anyio.create_task_group() as tasks:
                for _ in range(missing):
                    tasks.start_soon(lambda: rollouts.submit(ROW, size=SIZE))
            groups = await rollouts.take(SLOTS // SIZE if policy == "wait for all" else BATCH)
            await rollouts.pause()
            trained |= {row.rollout_id: sum(row.token_mask) for group in groups for row in group.training_rows()}
            await rollouts.acknowledge(*groups)
            if policy == "drop the rest":
                await rollouts.cancel(*rollouts.submitted())
            await anyio.sleep(0.05)
            await rollouts.set_version(step)
            await rollouts.resume()
        seconds, still_open = anyio.current_time() - began, rollouts.submitted()
    settled = {name: count for name, count in engine.sampled.items() if name.partition("-")[0] not in still_open}
    long = [name for name in settled if length_of(name) > LONG]
    thrown = 1 - sum(trained.values()) / sum(settled.values())
    return sum(trained.values()) / seconds, thrown, sum(name in trained for name in long) / len(long)


async def main():
    base = None
    for policy in ("wait for all", "drop the rest", "carry over", "carry over, limit 1"):
        rate, thrown, long = await measure(policy)
        base = base or rate
        print(f"{policy:20} {rate:7,.0f} tokens/s ({rate / base:.2f}x)  {thrown:4.0%} lost  {long:4.0%} of long ones")


anyio.run(main)
