"""What the benchmarks share: the cost of process trees, and ratios with their spread."""

import os
import statistics
from contextlib import suppress
from pathlib import Path

missed = []


def tree_of(pids):
    found = list(pids)
    for pid in found:
        with suppress(OSError):
            found += [
                int(each)
                for task in Path(f"/proc/{pid}/task").iterdir()
                for each in (task / "children").read_text().split()
            ]
    return found


def cpu_seconds(pids):
    """With their descendants, living or waited for. A process that has ended counts until it is waited for."""
    return sum(sum(map(int, fields[11:15])) for fields in _stats(pids)) / os.sysconf("SC_CLK_TCK")


def rss_mib(pids):
    return sum(int(fields[21]) for fields in _stats(pids)) * os.sysconf("SC_PAGESIZE") / 2**20


def pss_mib(pids):
    """A page that processes share counts once."""
    total = 0
    for pid in tree_of(pids):
        with suppress(OSError, IndexError):
            total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0])
    return total / 1024


def has_exited(process):
    return os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def spread(values):
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def ratio(what, above, below, unit, *, at_least=None, at_most=None):
    """Round by round, so that both sides of each ratio met the same machine."""
    ratios = [first / second for first, second in zip(above, below, strict=True)]
    middle, target = statistics.median(ratios), f"at least {at_least}" if at_least else f"at most {at_most}"
    is_met = middle >= at_least if at_least else at_most is None or middle <= at_most
    verdict = "" if at_least is at_most is None else f"; target {target}: {'met' if is_met else 'MISSED'}"
    print(f"{what}: {spread(above)} / {spread(below)} {unit} = {spread(ratios)}{verdict}", flush=True)
    missed.extend([] if is_met else [what])


def _stats(pids):
    for pid in tree_of(pids):
        with suppress(OSError):
            yield Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
