"""Disk and CPU of token capture: whole rollouts through `Rollouts`, with a synced journal, and their training rows.

The engine hands over ready-made ids, so no chat template or tokenizer is timed, as none is for the peer.
It exits with 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio
from workload import TOKENS_PER_TURN, turns

from gym_adapters import Engine, Resources, Rollouts
from gym_core import ModelReply

TURNS, ROLLOUTS, MOST_KB, MOST_GROWTH = 64, 50, 300, 12


class Replay(Engine):
    gives_token_ids = True

    def __init__(self, work):
        self._work = work

    async def generate(self, request):
        number, draft = len(request.conversation) // 2, request.draft
        new, sampled, logprobs = self._work[number]
        draft.begin(new, parent=draft.parent and draft.parent.call.id, scale="raw")
        draft.extend(sampled, logprobs, 0, "stop")
        return ModelReply.from_message(f"answer {number}")


class Questions(Resources):
    checkpoint_mode = "stateless"

    async def respond(self, message):
        number = int(message.split()[1]) + 1
        return f"question {number}", number == self.task["turns"]

    async def verify(self, response):
        return 1


async def measure(work, rollouts):
    """CPU seconds and bytes on disk, for each rollout."""
    expected = [token for new, sampled, _ in work for token in new + sampled]
    with tempfile.TemporaryDirectory() as folder:
        async with Rollouts(Questions, Replay(work), journal=Path(folder, "journal")) as running:
            began = time.process_time()
            await running.submit(
                {"responses_create_params": {"input": "question 0"}, "turns": len(work)}, size=rollouts
            )
            rows = [outcome.training_rows() for outcome in (await running.take())[0].outcomes]
            cpu = time.process_time() - began
        assert all(row.token_ids == expected for [row] in rows)
        return cpu / rollouts, sum(file.stat().st_size for file in Path(folder).iterdir()) / rollouts


def spread(values):
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a Python that has nemo-gym 0.7.0")
    peer = parser.parse_args().peer
    short, long = turns(TURNS), turns(10 * TURNS)

    cpu, size = anyio.run(measure, short, ROLLOUTS)
    print(
        f"{TURNS} turns of {TOKENS_PER_TURN} tokens, {ROLLOUTS} at once: {size / 1000:.0f} KB, {cpu * 1000:.0f} ms each"
    )
    growth = [anyio.run(measure, long, 10)[0] / anyio.run(measure, short, 10)[0] for _ in range(5)]
    print(f"Ten times the turns cost {spread(growth)} times the CPU")
    if peer:
        alone = statistics.median(anyio.run(measure, short, 1)[0] for _ in range(5))
        print(f"One rollout alone: {alone * 1000:.0f} ms of CPU")
        output = subprocess.check_output([peer, Path(__file__).with_name("capture_peer.py"), str(TURNS)])
        for mode, runs in json.loads(output.splitlines()[-1]).items():
            ratios, theirs = [run["cpu"] / alone for run in runs], runs[0]["bytes"]
            print(f"NeMo Gym, {mode}: {theirs / 1000:.0f} KB, {theirs / size:.1f}x the disk, {spread(ratios)}x the CPU")
    sys.exit(size > MOST_KB * 1000 or statistics.median(growth) > MOST_GROWTH)


if __name__ == "__main__":
    main()
