"""The memory of a rollout of 30,000 tokens that waits for its model.

Rollouts play the game of training_path.py until their prompt has that many ids. The mock then echoes the prompt, sends
eight tokens and stalls. One figure is what Python has allocated for each further rollout that waits so, by tracemalloc.
The other is the growth of the process's resident memory, which also counts the gaps that the allocator leaves.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import tracemalloc
import urllib.request
from pathlib import Path

from training_path import MODEL, TOKENS, Talk, serving, talk_row

from gym_adapters import Rollouts
from gym_adapters.engines import VLLMEngine

MOST_MIB = 0.5
WAVE, TRACED_WAVES, RESIDENT_WAVES = 8, 2, 16


async def measure(root):
    url = f"{root}/0/stalling/v1"

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def stalled():
        with opener.open(f"{url}/stalled") as reply:
            return int(reply.read())

    async def add_waiting(waves):
        for _ in range(waves):
            wanted = stalled() + WAVE
            await rollouts.submit(talk_row(turns=1000), size=WAVE)
            while stalled() < wanted:
                await asyncio.sleep(0.2)
        await asyncio.sleep(1)  # Their prefixes are saved.
        return waves * WAVE

    with tempfile.TemporaryDirectory() as folder:
        options = {"journal": Path(folder, "journal"), "concurrency": 1024, "version": 0, "capture_tokens": True}
        engine = VLLMEngine(url, tokenizer=MODEL)
        async with Rollouts(Talk, engine, **options) as rollouts:
            await add_waiting(2)  # Fills the caches of the tokenizer and of SQLite.
            before = own_rss_mib()
            count = await add_waiting(RESIDENT_WAVES)
            resident = (own_rss_mib() - before) / count
            tracemalloc.start()
            count = await add_waiting(TRACED_WAVES)
            allocated = tracemalloc.get_traced_memory()[0] / 2**20 / count
            tracemalloc.stop()
    return allocated, resident


def own_rss_mib():
    """Without the mock's."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def main(longest_word):
    with serving(longest_word) as (root, _):
        allocated, resident = asyncio.run(measure(root))
    print(f"Its text has {statistics.mean(map(len, Talk.texts)) / (TOKENS - 16):.1f} characters for each token")
    verdict = "met" if allocated <= MOST_MIB else "MISSED"
    print(f"A waiting rollout: {allocated:.3f} MiB allocated; target at most {MOST_MIB}: {verdict}")
    print(f"Resident memory grows by {resident:.3f} MiB for each")
    return allocated > MOST_MIB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--longest-word", type=int, default=100, help="With 4, tokens are as long as in usual prose.")
    sys.exit(main(parser.parse_args().longest_word))
