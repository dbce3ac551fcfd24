"""Simulated schedules, and then real SIGKILLs of a trainer under load. It exits with 1 if a promise is broken."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import takewhile
from pathlib import Path
from statistics import median

import anyio
from pydantic import BaseModel

from gym_adapters import Resources, Rollouts, tool
from gym_adapters.engines import ScriptedEngine

GROUP, IN_FLIGHT = 4, 64
LAST_LIFE_SECONDS, MOST_GROWTH = 30, 1.25


class State(BaseModel):
    count: int = 0


class Counter(Resources):
    """The reward is the count, so it shows a tool call that was lost or doubled."""

    checkpoint_mode = "exported"
    state: State

    @tool
    async def add(self, amount: int) -> int:
        self.state.count += amount
        return self.state.count

    async def verify(self, response) -> float:
        return self.state.count


async def train(folder, seconds):
    """It notes each outcome, acknowledges it, and then notes its id alone. After `seconds` it submits no more."""
    began = time.monotonic()
    with (folder / "taken").open("ab", buffering=0) as taken:
        async with Rollouts(Counter, ScriptedEngine(), journal=folder / "journal.sqlite") as rollouts:
            while True:
                while len(rollouts.submitted()) < IN_FLIGHT and time.monotonic() - began < seconds:
                    row = {"responses_create_params": {"input": "Add."}}
                    await rollouts.submit(row, size=GROUP, group_id=str(rollouts.position))
                if not (groups := await rollouts.take(8)):
                    return print(rollouts.position)
                for outcome in (outcome for group in groups for outcome in group.outcomes):
                    calls = [item for item in outcome.result["response"]["output"] if item["type"] == "function_call"]
                    said = [json.loads(call["arguments"])["amount"] for call in calls]
                    taken.write(json.dumps([outcome.rollout_id, outcome.reward, said]).encode() + b"\n")
                await rollouts.acknowledge(*groups)
                taken.write(b"".join(b'["%s"]\n' % o.rollout_id.encode() for group in groups for o in group.outcomes))


def usage_of(process, folder):
    """MiB in memory, descriptors, and MiB in the journal."""
    pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
    journal = sum(path.stat().st_size for path in folder.glob("journal.sqlite*") if path.suffix != ".status")
    return (
        pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        len(list(Path(f"/proc/{process.pid}/fd").iterdir())),
        journal / 2**20,
    )


def is_flat(title, samples):
    """The last third against the middle third, since the first holds the warm-up."""
    third, flat = len(samples) // 3, True
    for index, name in enumerate(("MiB of memory", "descriptors", "MiB of journal")):
        before, after = (median(each[index] for each in part) for part in (samples[third:-third], samples[-third:]))
        print(f"{title}: {before:.1f} -> {after:.1f} {name}")
        flat &= after <= before * MOST_GROWTH
    return flat


def kill(count, folder):
    rng, over_kills, in_one_life = random.Random(0), [], []
    (taken := folder / "taken").touch()

    def start(seconds):
        command = [sys.executable, __file__, "--train", folder, str(seconds)]
        return subprocess.Popen(command, stdout=subprocess.PIPE)

    for number in range(count):
        size, process = taken.stat().st_size, start(3600)
        while number % 5 and taken.stat().st_size == size and process.poll() is None:  # Each fifth dies as it starts.
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.5))
        assert process.poll() is None, "the trainer ended by itself"
        over_kills += [usage_of(process, folder)] if number % 5 else []
        process.kill()
        process.communicate()
    process = start(LAST_LIFE_SECONDS)
    for _ in range(LAST_LIFE_SECONDS - 1):
        time.sleep(1)
        in_one_life.append(usage_of(process, folder))
    groups, outcomes = int(process.communicate()[0]), {}
    acknowledged, doubled = set(), 0
    for name, *outcome in map(json.loads, taken.read_text().splitlines()):
        if outcome:
            doubled += name in acknowledged
            outcomes.setdefault(name, set()).add((outcome[0], *outcome[1]))
        else:
            acknowledged.add(name)
    lost = len({f"{group}-{index}" for group in range(groups) for index in range(GROUP)} ^ outcomes.keys())
    doubled += sum(len(each) > 1 for each in outcomes.values())
    wrong = sum(reward != sum(said) for each in outcomes.values() for reward, *said in each)
    print(f"{count} kills, {len(outcomes)} rollouts: {lost} lost, {doubled} doubled, {wrong} wrongly scored")
    return is_flat("Over the kills", over_kills) & is_flat("In one life", in_one_life) and not lost + doubled + wrong


def simulate_until(seeds, deadline):
    from gym_core.testing import simulate

    kept = broken = 0
    for seed in takewhile(lambda _: time.time() < deadline, seeds):
        try:
            kept += bool(simulate(seed))
        except AssertionError as error:
            broken += 1
            print(str(error).splitlines()[-1], flush=True)
    return kept, broken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--minutes", type=float, default=30, help="the most for the schedules")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if 0 < given.kills < 5:
        parser.error("--kills takes 0, or 5 and more")
    if given.train:
        return anyio.run(train, Path(given.train[0]), float(given.train[1]))
    workers, deadline = len(os.sched_getaffinity(0)), time.time() + 60 * given.minutes
    seeds = range(given.first_seed, given.first_seed + given.schedules)
    with ProcessPoolExecutor(workers) as pool:
        done = pool.map(simulate_until, [seeds[part::workers] for part in range(workers)], [deadline] * workers)
        kept, broken = map(sum, zip(*done, strict=True))
        print(f"{kept} schedules kept every promise, and {broken} did not", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        return int((given.kills > 0 and not kill(given.kills, Path(folder))) or broken > 0)


if __name__ == "__main__":
    sys.exit(main())
