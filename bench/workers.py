"""The training path on workers: the journal's owner's share of the CPU, and what a second worker adds.

The game and the mock engine are those of training_path.py. A run goes as fast as its busiest process, so the gain of
two workers is the CPU of the busiest with one, over that with two. That holds however few cores are free here.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from pathlib import Path

from measuring import cpu_seconds, missed, ratio, spread, tree_of
from training_path import BUFFERED, TOKENS, Talk, serving, talk_row

from gym_adapters import Rollouts

TURNS, GROUP, AT_ONCE_PER_WORKER = 16, 8, 128


def worker_pids():
    return [pid for pid in tree_of([os.getpid()]) if b"workers.process" in Path(f"/proc/{pid}/cmdline").read_bytes()]


async def cpu_per_turn(root, workers, count):
    """In milliseconds: of the owner and of each worker, and of the owner's threads that commit."""

    async def play(turns, count):
        for _ in range(count // GROUP):
            await rollouts.submit(talk_row(turns), size=GROUP)
        groups = await rollouts.take(count // GROUP)
        await rollouts.acknowledge(*groups)
        return groups

    def readings():
        return [time.process_time(), *(cpu_seconds([pid]) for pid in pids)]

    with tempfile.TemporaryDirectory() as folder:
        options = {"journal": Path(folder, "journal"), "concurrency": AT_ONCE_PER_WORKER * workers, "version": 0}
        engine = BUFFERED[0].engine(root)
        async with Rollouts(Talk, engine, capture_tokens=True, workers=workers, **options) as rollouts:
            await play(2, options["concurrency"])  # Warms the templates and the connections up.
            pids = worker_pids()
            before, on_the_loop = readings(), time.thread_time()
            groups = await play(TURNS, count)
            spent = [1e3 * (now - was) / (count * TURNS) for was, now in zip(before, readings(), strict=True)]
            committing = spent[0] - 1e3 * (time.thread_time() - on_the_loop) / (count * TURNS)
    trained = [sum(row.token_mask) for group in groups for row in group.training_rows()]
    assert trained == [TURNS * TOKENS] * count and len(pids) == workers, "tokens or workers were lost"
    return spent, committing


def main(rounds, count):
    one, two, commits = [], [], []
    with serving() as (root, _):
        for _ in range(rounds):
            one.append(asyncio.run(cpu_per_turn(root, 1, count))[0])
            spent, committing = asyncio.run(cpu_per_turn(root, 2, count))
            two.append(spent)
            commits.append(committing)
    owner = [each[0] for each in two]
    ratio("CPU per turn with two workers, the owner / all", owner, list(map(sum, two)), "ms", at_most=0.1)
    ratio("The owner's commits alone / all", commits, list(map(sum, two)), "ms")
    ratio(
        "CPU per turn of the busiest process, one worker / two", [*map(max, one)], [*map(max, two)], "ms", at_least=1.6
    )
    turns = [1e3 / each for each in owner]
    print(f"One owner can carry {spread(turns)} turns a second, of {TOKENS} sampled tokens each")
    return bool(missed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rollouts", type=int, default=256)
    arguments = parser.parse_args()
    sys.exit(main(arguments.rounds, arguments.rollouts))
