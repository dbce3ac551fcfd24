"""What a sandbox costs: saving beside git and restic, a late step beside an early one, a command beside bubblewrap."""

import argparse
import os
import random
import shlex
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import anyio
from measuring import missed, ratio

from gym_adapters import Rollouts, Sandbox
from gym_adapters.engines import ScriptedEngine
from gym_adapters.sandboxes.layers import Layers
from gym_adapters.sandboxes.sandbox import LiveSandbox
from gym_core import items

FILES, STEPS, AROUND = 10_000, 500, 4
BARE = (
    "--unshare-all --unshare-user --uid 0 --gid 0 --cap-drop ALL --die-with-parent --new-session --clearenv "
    "--setenv PATH /usr/bin:/bin --ro-bind /usr /usr --symlink usr/bin /bin --symlink usr/lib /lib "
    "--symlink usr/lib64 /lib64 --proc /proc --dev /dev --tmpfs /tmp"
)


def make_tree(folder):
    rng = random.Random(0)
    for number in range(FILES):
        (file := folder / f"d{number % 100}/f{number}").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(rng.randbytes(1024).hex())


def change(step):
    """Two files grow and one is new, so that the sandbox's own files keep growing too."""
    first, second = step * 7 % FILES, (step * 13 + 5000) % FILES
    return (
        f"echo {step} >> d{first % 100}/f{first}; echo {step} >> d{second % 100}/f{second}; echo {step} > d0/new{step}"
    )


def milliseconds(command, **options):
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    return (time.perf_counter() - began) * 1000


def timed(cls, name, times):
    """Notes when each call of a method began and ended."""
    method = getattr(cls, name)

    def timing(*args, **options):
        began = time.perf_counter()
        try:
            return method(*args, **options)
        finally:
            times.append((began, time.perf_counter()))

    setattr(cls, name, timing)


async def ours(tree, journal, kept, commands):
    """For each step: all of it, its command with the keeping of its changes, and from the command's end until saved."""
    asked = []

    class Tree(Sandbox):
        async def seed(self):
            await self.upload(tree)

        async def verify(self, response):
            return int((await self.run("find . -type f | wc -l")).output)

    async def script(request):
        asked.append(time.perf_counter())
        return (
            "Done." if len(asked) > STEPS + AROUND else [items.function_call("bash", {"command": change(len(asked))})]
        )

    kept.clear()
    commands.clear()
    async with Rollouts(Tree, ScriptedEngine(script), journal=journal) as rollouts:
        await rollouts.submit({"responses_create_params": {"input": "Go."}})
        [group] = await rollouts.take()
    assert group.outcomes[0].reward == FILES + STEPS + AROUND, group.outcomes[0]
    steps = list(zip(asked, asked[1:], kept[-len(asked) :], commands[-len(asked) :], strict=False))
    return (
        [(end - start) * 1000 for start, end, _, _ in steps],
        [(command[1] - command[0]) * 1000 for _, _, _, command in steps],
        [(end - keeping[0]) * 1000 for _, end, keeping, _ in steps],
    )


def peers(tree, folder, restic, steps):
    """The median time of each for one step's changes."""
    git = ["git", "--git-dir", folder / "git", "--work-tree", tree, "-c", "core.fsync=all", "-c", "gc.auto=0"]
    git = shlex.join(map(str, [*git, "-c", "user.name=bench", "-c", "user.email=bench@example.invalid"]))
    commit = f"{git} add -A && {git} commit -qm step"
    restic = [restic, "-q", "--repo", folder / "restic", "--insecure-no-password", "--cache-dir", folder / "cache"]
    if not (folder / "git").exists():
        subprocess.run(f"{git} init -q && {git} -c core.fsync=none add -A && {commit}", shell=True, check=True)
        milliseconds([*restic, "init"])
        milliseconds([*restic, "backup", tree])
    for name in ("upper", "work"):
        (folder / name).mkdir(exist_ok=True)
    overlay = ["--overlay-src", tree, "--overlay", folder / "upper", folder / "work", "/app", "--chdir", "/app"]
    bare = [os.environ.get("GYM_BWRAP") or "bwrap", *BARE.split(), *overlay, "/bin/sh", "-c"]
    os.sync()
    commands = [milliseconds([*bare, change(step)]) for step in range(50)]
    commits, backups = [], []
    for step in steps:
        subprocess.run(change(step), shell=True, cwd=tree, check=True)
        commits.append(milliseconds(commit, shell=True))
        backups.append(milliseconds([*restic, "backup", tree]))
    return [statistics.median(each) for each in (commits, backups, commands)]


def main(restic, rounds):
    kept, commands, figures = [], [], []
    timed(Layers, "keep_fresh", kept)
    timed(LiveSandbox, "_run", commands)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for tree in ("ours", "theirs"):
            make_tree(folder / tree)
        for number in range(rounds):
            os.sync()
            whole, command, saving = anyio.run(ours, folder / "ours", folder / f"journal{number}", kept, commands)
            early, late = (statistics.median(whole[at - 1 - AROUND : at + AROUND]) for at in (5, STEPS))
            theirs = peers(folder / "theirs", folder, restic, range(number * 5, number * 5 + 5))
            figures.append((statistics.median(saving), early, late, statistics.median(command), *theirs))
    saving, early, late, command, git, backup, bare = zip(*figures, strict=True)
    ratio("Saving a step, ours / git", saving, git, "ms", at_most=0.1)
    ratio("Saving a step, ours / restic", saving, backup, "ms", at_most=0.01)
    ratio(f"Step {STEPS} / step 5", late, early, "ms", at_most=2)
    ratio("A command, ours / bare bubblewrap", command, bare, "ms", at_most=3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--restic", default="restic")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    main(arguments.restic, arguments.rounds)
    raise SystemExit(bool(missed))
