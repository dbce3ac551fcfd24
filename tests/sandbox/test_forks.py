"""A fork has its parent's files, which are stored once."""

import random
import sqlite3
from contextlib import closing

import pytest

from gym_adapters import Rollouts
from support.cases import few_or_all
from support.forking import Files, Trial, Writer
from support.harness import row
from support.sandboxed import saved_contents

pytestmark = pytest.mark.anyio


@few_or_all("seeds", 1, 20)
async def test_forks_at_random_turns_with_kills_and_restores_between(tmp_path, seeds):
    trials = [Trial(Files, tmp_path / str(seed), random.Random(seed)) for seed in range(seeds)]
    assert sum([await trial.run(lives=3) for trial in trials]) > seeds


async def test_members_add_no_record_for_the_files_that_they_inherit(tmp_path):
    class Many(Files):
        async def seed(self):
            await self.run("for name in $(seq 300); do echo $name > $name; done")

    def records_in(checkpoint):
        with closing(sqlite3.connect(f"file:{tmp_path / checkpoint / 'journal.sqlite'}?mode=ro", uri=True)) as database:
            return database.execute("SELECT count(*) FROM records").fetchone()[0]

    async with Rollouts(Many, Writer(), journal=tmp_path / "journal", keep_steps=True) as rollouts:
        parent = await rollouts.run(row())
        await rollouts.checkpoint(tmp_path / "before")
        await rollouts.pause()
        await rollouts.fork("0-0", turn=2, size=3)
        await rollouts.advance()
        await rollouts.checkpoint(tmp_path / "after")
        await rollouts.acknowledge(parent)
        await rollouts.resume()
        [group] = await rollouts.take()
        await rollouts.acknowledge(group)

    assert all(len(each.result["words"]) == 4 for each in group.outcomes)
    assert records_in("after") - records_in("before") < 150 and records_in("before") > 300
    assert saved_contents(tmp_path / "journal") == 0
