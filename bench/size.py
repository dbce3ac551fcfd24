"""What must stay small: the memory of a long input, and the base install. The second needs a package index."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import missed, ratio

ROW = '{"responses_create_params": {"input": "Count."}, "expected_count": 0}\n'
WORK = Path(__file__).with_name("work")


def peak_mib(folder, rows):
    """Of a run, and of the same command again, which loads its journal and writes its outputs anew."""
    with Path(folder, "rows.jsonl").open("w") as file:
        file.writelines(ROW for _ in range(rows))
    source = [
        "--environment",
        f"{WORK}/counter.py:Counter",
        "--engine",
        "scripted",
        "--model",
        f"{WORK}/counter.py:answer",
    ]
    command = [sys.executable, "-m", "gym_cli", "eval", "run", *source, "-i", "rows.jsonl", "-o", f"{rows}.jsonl"]
    for _ in range(2):
        _, status, usage = os.wait4(
            subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid, 0
        )
        assert status == 0
        yield usage.ru_maxrss / 1024


def main(rows):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--target", f"{folder}/base", WORK.parents[1]], check=True
        )
        megabytes = int(subprocess.check_output(["du", "-sk", f"{folder}/base"]).split()[0]) * 1024 / 10**6
        ratio(
            "Base install / the limit", [len(list(Path(folder).glob("base/*.dist-info")))], [35], "packages", at_most=1
        )
        ratio("Base install / the limit", [megabytes], [80], "MB", at_most=1)
        for what, short, long in zip(
            ("a run", "its rerun"), list(peak_mib(folder, rows // 100)), peak_mib(folder, rows), strict=True
        ):
            ratio(f"Peak memory of {what}, {rows:,} rows / {rows // 100:,}", [long], [short], "MiB", at_most=1.5)
    return bool(missed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    sys.exit(main(parser.parse_args().rows))
