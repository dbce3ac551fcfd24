"""The bytes that checkpoints send to a real S3 server on loopback: every request with its headers, at a relay.

It exits with 1 if a checkpoint after 1% of the rollouts have moved sends more than 5% of the first one's bytes.
"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path

import anyio
from measuring import missed, ratio

from support.buckets import Bucket, S3Server
from support.moving import Crowd

ROLLOUTS, TURNS, MOVED = 2000, 8, 20
FURTHER_CHECKPOINTS = 50
MOST = 0.05


async def measure(bucket, folder):
    async def save(step):
        """The KiB sent and the CPU seconds of this process, which has the relay too."""
        began = time.process_time()
        await rollouts.checkpoint(f"{bucket.url}/run/step-{step}")
        return bucket.bytes_sent() / 1024, time.process_time() - began

    crowd, chance = Crowd(ROLLOUTS, TURNS), random.Random(0)
    order = chance.sample(range(ROLLOUTS), ROLLOUTS)
    ending, going_on = order[:MOVED], order[MOVED:]
    async with crowd.rollouts(folder / "journal.sqlite") as rollouts:
        await crowd.start(rollouts)
        await rollouts.checkpoint(folder / "local")
        print(f"The journal's copy: {(folder / 'local/journal.sqlite').stat().st_size / 1024:.0f} KiB")
        first, first_seconds = await save(0)

        await crowd.move(chance.sample(going_on, MOVED))
        second, second_seconds = await save(1)
        ratio("After 1% took a turn / first", [second], [first], "KiB", at_most=MOST)
        print(f"CPU: {first_seconds:.2f} s for the first, and {second_seconds:.2f} s for the second")

        await crowd.move(ending, to_the_end=True)
        while rollouts.progress.finished < MOVED:
            await anyio.sleep(0.01)
        ratio("After 1% ended / first", [(await save(2))[0]], [first], "KiB", at_most=MOST)

        further = []
        for step in range(3, 3 + FURTHER_CHECKPOINTS):
            await crowd.move(chance.sample(going_on, MOVED))
            further.append((await save(step))[0])
        ratio("Further ones, each after 1% took a turn / first", further, [first] * len(further), "KiB", at_most=MOST)


def main():
    with (
        tempfile.TemporaryDirectory() as server_folder,
        tempfile.TemporaryDirectory() as folder,
        S3Server(Path(server_folder)) as server,
        Bucket(server) as bucket,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(bucket.variables)
        anyio.run(measure, bucket, Path(folder))
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
