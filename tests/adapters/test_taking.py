"""A group is the same whether its outcomes were still in memory or are read from the journal."""

import pytest

from gym_adapters import Rollouts
from support.forking import Notes, Writer
from support.harness import row

pytestmark = pytest.mark.anyio


def opened(journal=None, **options):
    return Rollouts(Notes, Writer(), journal=journal, **options)


@pytest.mark.parametrize("room", [0, 5000, 1 << 20])
async def test_a_group_is_as_the_journal_has_it_however_many_outcomes_fit_in_memory(tmp_path, monkeypatch, room):
    monkeypatch.setattr("gym_core.rollout.untaken._MOST_BYTES", room)
    async with opened(tmp_path / "journal") as rollouts:
        group = await rollouts.run(row(), size=4)
    async with opened(tmp_path / "journal") as rollouts:
        [stored] = await rollouts.take()
    assert group == stored and group.training_rows() == stored.training_rows() and len(stored.training_rows()) == 4


@pytest.mark.parametrize("on_outcome", [None, lambda outcome: outcome.result.update(reward=-1)])
async def test_whoever_changes_an_outcome_changes_only_their_own(on_outcome):
    async with opened(on_outcome=on_outcome) as rollouts:
        group = await rollouts.run(row())
        assert group.outcomes[0].reward == 1
        group.outcomes[0].result["reward"] = -2
        assert (await rollouts.wait_for(group.id)).outcomes[0].reward == 1


async def test_an_id_that_is_used_again_does_not_give_the_cancelled_group_s_outcome():
    async with opened() as rollouts:
        await rollouts.submit(row(name="old"), group_id="same")
        await rollouts.wait_until_idle()
        await rollouts.cancel("same")
        assert (await rollouts.run(row(name="new"), group_id="same")).outcomes[0].result["name"] == "new"


async def test_a_rollout_that_was_restarted_as_stale_gives_its_new_outcome():
    async with opened(version=0, max_staleness=0, on_stale="restart") as rollouts:
        await rollouts.submit(row())
        await rollouts.wait_until_idle()
        await rollouts.pause()
        await rollouts.set_version(1)
        await rollouts.resume()
        [group] = await rollouts.take()
    [only] = group.training_rows()
    assert {version for *_, version in only.weight_version_spans} == {1} and not only.stale_tokens
