"""`Rollouts` in this process: a durable turn beside LangGraph and DBOS, and a checkpoint beside its bare bytes."""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio
from measuring import missed, ratio
from work.counter import Counter, InProcess, row_of

from gym_adapters import Rollouts

ROUNDS = 3


async def durable_turn(turns, rollouts):
    with tempfile.TemporaryDirectory() as folder:
        async with Rollouts(Counter, InProcess(turns), journal=f"{folder}/journal", concurrency=16) as running:
            began = time.process_time()
            await running.submit(row_of(turns), size=rollouts)
            [group] = await running.take()
            assert {outcome.reward for outcome in group.outcomes} == {1}
            return 1000 * (time.process_time() - began) / rollouts / turns


class Held(InProcess):
    """Each rollout stops in its ninth call, as at a slow model, but for one that goes on and notes its longest wait."""

    def __init__(self):
        super().__init__(10**9)
        self.held, self.longest, self._last = 0, 0.0, None

    async def generate(self, request):
        if request.rollout_id != "watch-0" and len(request.conversation) // 3 == 8:
            self.held += 1
            await anyio.sleep_forever()
        elif request.rollout_id == "watch-0":
            now = time.monotonic()
            self.longest, self._last = max(self.longest, now - (self._last or now)), now
            await anyio.sleep(0.002)
        return await super().generate(request)


async def checkpoints(rollouts):
    """Seconds for each round: the longest turn during a checkpoint, the checkpoint, and its bytes alone."""
    engine, found = Held(), []
    with tempfile.TemporaryDirectory() as folder:
        async with Rollouts(Counter, engine, journal=f"{folder}/journal", concurrency=rollouts + 1) as running:
            await running.submit(row_of(16), size=rollouts)
            while engine.held < rollouts:
                await anyio.sleep(0.05)
            await running.submit(row_of(16), group_id="watch")
            for number in range(ROUNDS):
                await anyio.sleep(0.2)
                engine.longest, began = 0.0, time.monotonic()
                await running.checkpoint(directory := Path(folder, str(number)))
                found.append([engine.longest, time.monotonic() - began])
            await running.cancel("watch")
        content = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
        for number, each in enumerate(found):
            began = time.monotonic()
            with Path(folder, f"bare{number}").open("wb") as file:
                hashlib.sha256(content).digest()
                file.write(content)
                os.fsync(file.fileno())
            each.append(time.monotonic() - began)
    return len(content), *zip(*found, strict=True)


def compare_checkpoints(rollouts):
    size, stalls, writes, bare = anyio.run(checkpoints, rollouts)
    ratio(f"Checkpoint of {rollouts:,} rollouts ({size >> 20} MiB), stall / write", stalls, writes, "s", at_most=0.1)
    ratio("That write / hashing and syncing its bytes", writes, bare, "s", at_most=3)


def main(peer):
    def theirs(system, turns, rollouts):
        command = [peer, Path(__file__).with_name("work") / "durable.py", system, str(turns), str(rollouts)]
        return float(subprocess.check_output(command).split()[-1])

    for turns, rollouts, target in ((16, 64, 5), (160, 16, None)):
        rounds = [
            (
                theirs("langgraph", turns, rollouts),
                theirs("dbos", turns, rollouts),
                anyio.run(durable_turn, turns, 4 * rollouts),
            )
            for _ in range(ROUNDS if target else 1)
        ]
        langgraph, dbos, ours = zip(*rounds, strict=True)
        ratio(f"CPU per durable turn, {turns} turns, LangGraph / ours", langgraph, ours, "ms", at_least=target)
        ratio(f"CPU per durable turn, {turns} turns, DBOS / ours", dbos, ours, "ms", at_least=target)
    compare_checkpoints(4096)
    compare_checkpoints(40_960)
    return bool(missed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="A Python that has LangGraph and DBOS.")
    sys.exit(main(parser.parse_args().peer))
