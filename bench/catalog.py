"""CPU time of the catalog commands beside NeMo Gym's, on the catalog that it ships. We keep no cache."""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS = 3
NAME = "aegis_v4_safety"  # One of the two whose data ships, so that NeMo Gym's validation runs to its end.

# NeMo Gym has no --all. This is its library in one process, which is the least that one could cost.
THEIR_ALL = """
import contextlib, sys
from pathlib import Path
from nemo_gym.environment.validation import validate_environment
for tree in ("environments", "benchmarks"):
    for path in Path(sys.argv[1], tree).rglob("manifest.yaml"):
        with contextlib.suppress(Exception):
            validate_environment(path)
"""


def cpu_seconds(command, folder, status=0):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, cwd=folder, env={"HOME": folder}, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert done.returncode == status, done.stdout + done.stderr
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(peer, wheel):
    ours, theirs = [sys.executable, "-m", "gym_cli"], [peer.with_name("gym")]
    pairs = {
        "validate NAME": (["env", "validate", NAME], [*theirs, "env", "validate", NAME], 0),
        "list": (["list", "environments"], [*theirs, "list", "environments"], 0),
        "validate --all": (["env", "validate", "--all"], [peer, "-c", THEIR_ALL, wheel], 1),
    }
    with tempfile.TemporaryDirectory() as folder:
        for label, (arguments, their_command, status) in pairs.items():
            our_command = [*ours, *arguments, "--search-dir", wheel]
            # The first round writes the bytecode of both.
            rounds = [
                (cpu_seconds(our_command, folder, status), cpu_seconds(their_command, folder))
                for _ in range(ROUNDS + 1)
            ][1:]
            ratios = [mine / other for mine, other in rounds]
            mine, other = map(statistics.median, zip(*rounds, strict=True))
            ratio = f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
            print(f"{label:<16}gym-core {mine:.2f} s  NeMo Gym {other:.2f} s  ratio {ratio}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="A Python that has nemo-gym 0.7.0.")
    parser.add_argument("--wheel", type=Path, required=True, help="Its unpacked wheel.")
    given = parser.parse_args()
    main(given.peer.absolute(), given.wheel.absolute())
