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
from contextlib import closing
from pathlib import Path

import anyio
from measuring import missed, ratio, spread
from workload import TOKENS_PER_TURN, turns

from gym_adapters import Engine, Resources, Rollouts
from gym_adapters.storage.database import Database
from gym_core import Call, CaptureLedger, ModelReply, Put
from gym_core.records import Batch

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


def store_alone(work):
    """The peer's work: each turn is resolved from its whole prompt, written and synced, and then all is read back."""
    with tempfile.TemporaryDirectory() as folder, closing(Database(Path(folder, "ledger"))) as database:
        ledger, so_far, began = CaptureLedger(), [], time.process_time()
        for number, (new, sampled, logprobs) in enumerate(work):
            so_far += new
            call = Call(f"c{number}", *ledger.resolve("r", so_far), sampled, logprobs)
            (batch := Batch()).add(changes := ledger.record("r", call))
            database.commit(batch)
            so_far += sampled
        owner = changes[0].owner
        [row] = CaptureLedger(Put(owner, *record) for record in database.read(owner).items()).rows("r")
        assert row.token_ids == so_far
        return time.process_time() - began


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
        output = subprocess.check_output([peer, Path(__file__).with_name("capture_peer.py"), str(TURNS)])
        for mode, runs in json.loads(output.splitlines()[-1]).items():
            theirs, target = [run["cpu"] for run in runs], 20 if mode == "default" else None
            print(f"NeMo Gym, {mode}: {runs[0]['bytes'] / 1000:.0f} KB")
            ratio(
                "  its store / our ledger and journal", theirs, [store_alone(short) for _ in runs], "s", at_least=target
            )
            ratio("  its store / a whole rollout", theirs, [anyio.run(measure, short, 1)[0] for _ in runs], "s")
    ratio("Our ledger and journal, ten times the turns", [store_alone(long)], [store_alone(short)], "s")
    sys.exit(bool(missed) or size > MOST_KB * 1000 or statistics.median(growth) > MOST_GROWTH)


if __name__ == "__main__":
    main()
