"""Memory and disk over a million rollouts that are written, retired and forgotten, in both fenced stores.

It exits with 1 if either has grown by a tenth since the first hundred thousand.
"""

import resource
import sys
import tempfile
from pathlib import Path

import anyio

from gym_adapters.storage.store import Store
from gym_core import Call, CaptureLedger, FenceStore, RecordStore

ROLLOUTS, BATCH = 1_000_000, 500
CALL = Call("c", None, [1, 2], [3], [-0.5])
ENTRY = {"model_call_id": "c", "prompt_token_ids": [1, 2], "generation_token_ids": [3], "generation_log_probs": [-0.5]}


async def main(folder):
    fences = FenceStore()
    ledger, records = CaptureLedger(fences=fences), RecordStore(fences=fences)
    readings = []
    async with Store.open(Path(folder, "journal")) as store:
        for start in range(0, ROLLOUTS, BATCH):
            keys = [f"{number}-0" for number in range(start, start + BATCH)]
            owner = (ledger, records)[start // BATCH % 2]
            written = [ledger.record(key, CALL) if owner is ledger else records.put(key, ENTRY) for key in keys]
            await store.write(change for changes in written for change in changes).wait()
            await store.write(owner.retire(keys).changes).wait()
            await store.write(owner.delete(keys).changes).wait()
            if (start + BATCH) % (ROLLOUTS // 10) == 0:
                disk = sum(file.stat().st_size for file in Path(folder).iterdir())
                readings.append((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, disk / 2**20))
    for count, (memory, disk) in ((ROLLOUTS // 10, readings[0]), (ROLLOUTS, readings[-1])):
        print(f"After {count:,} rollouts: {memory:.1f} MiB of memory at the peak, {disk:.2f} MiB on disk")
    return any(last > 1.1 * first for first, last in zip(readings[0], readings[-1], strict=True))


with tempfile.TemporaryDirectory() as scratch:
    sys.exit(anyio.run(main, scratch))
