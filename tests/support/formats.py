"""As a script it writes the fixtures of a format version: PYTHONPATH=tests python -m support.formats NEW_FOLDER."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import anyio

from gym_adapters import Rollouts
from support.cluster import Cluster, OurController, counter_row
from support.command import read_jsonl
from support.served import Counter, Policy
from support.tokens import ToyTokenizer


def rollouts_on(journal):
    return Rollouts(Counter, Policy(ToyTokenizer()), journal=journal, version=3)


async def write_journal(folder):
    """`done` has ended. `cut` has made one tool call, and is three tokens into its second turn."""
    async with rollouts_on(folder / "journal.sqlite") as rollouts:
        await rollouts.submit(counter_row("done"), group_id="done")
        await rollouts.wait_until_idle()
        Path("hold-call2").touch()
        await rollouts.submit(counter_row("cut"), group_id="cut")
        while ["held", "cut"] not in read_jsonl("events.log"):
            await anyio.sleep(0.01)
        await rollouts.pause()
        await rollouts.checkpoint(folder / "of_rollouts")


def write_servers(folder):
    with Cluster(Path.cwd()) as cluster:
        cluster.lay_out(flow="typed").start().run_until_held("served")
        OurController(cluster).save("of_servers", ["served"])
        shutil.move(cluster.folder / "of_servers", folder)


if __name__ == "__main__":
    (target := Path(sys.argv[1]).absolute()).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["EVENTS"] = "events.log"
        anyio.run(write_journal, target)
        write_servers(target)
