"""A Parquet file of a million rows against one of ten thousand: the start of a run, and its memory."""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import has_exited, missed, ratio

COUNTER = Path(__file__).with_name("work") / "counter.py"
LIMIT = 100


def write(path, count):
    """Rows as verl keeps them, with prompts that do not compress away, in the one row group that pyarrow gives them."""
    import pyarrow as pa
    from pyarrow import parquet

    prompts = [[{"role": "user", "content": f"Count. {os.urandom(100).hex()}"}] for _ in range(count)]
    extra_info = [{"index": index, "expected_count": 0} for index in range(count)]
    parquet.write_table(pa.table({"prompt": prompts, "extra_info": extra_info}), path)


def measured(rows, flags):
    """The seconds until the first result less those of checking the rows, those of checking, and the peak MiB."""
    with tempfile.TemporaryDirectory() as folder:
        results, log = Path(folder, "out.jsonl"), Path(folder, "log")
        command = [sys.executable, "-m", "gym_cli", "eval", "run", "--environment", f"{COUNTER}:Counter"]
        command += ["--engine", "scripted", "--model", f"{COUNTER}:answer", "--limit", str(LIMIT), "--verbose"]
        with log.open("w") as file:
            began = time.monotonic()
            process = subprocess.Popen([*command, "-i", rows, "-o", results, *flags], stdout=file, stderr=file)
        while not (results.exists() and results.stat().st_size):
            assert not has_exited(process), log.read_text()
            time.sleep(0.005)
        seconds = time.monotonic() - began
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, log.read_text()
        checking = float(re.search(r"Checked \d+ rows in ([\d.]+) s", log.read_text())[1])
        return seconds - checking, checking, usage.ru_maxrss / 1024


def main(count, rounds):
    with tempfile.TemporaryDirectory() as folder:
        paths = {size: Path(folder, f"{size}.parquet") for size in (count, count // 100)}
        for size, path in paths.items():  # Apart, since a child's peak memory begins at its parent's.
            writer = multiprocessing.Process(target=write, args=(path, size))
            writer.start()
            writer.join()
        print(f"The long file has {paths[count].stat().st_size / 10**6:.0f} MB.")
        measured(paths[count // 100], [])  # It compiles the imports.
        for order, flags in (("in order", []), ("shuffled", ["--shuffle"])):
            runs = [[measured(path, flags) for path in paths.values()] for _ in range(rounds)]
            long, short = (list(zip(*side, strict=True)) for side in zip(*runs, strict=True))
            sizes = f"{order}, {count:,} rows / {count // 100:,}"
            ratio(f"First result apart from the check, {sizes}", long[0], short[0], "s", at_most=1.5)
            ratio(f"Checking the rows, {sizes}", long[1], short[1], "s")
            ratio(f"Peak memory, {sizes}", long[2], short[2], "MiB", at_most=1.5)
    return bool(missed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    sys.exit(main(arguments.rows, arguments.rounds))
