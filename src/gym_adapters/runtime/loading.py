"""Reading groups back from the journal."""

from gym_adapters.storage.store import Store
from gym_core import Group, Outcome
from gym_core.rollout import groups, journal
from gym_core.rollout.groups import Groups
from gym_core.rollout.journal import Journal, RetryFailed


async def load_groups(store: Store, retry_failed: RetryFailed | None, *, offered: bool) -> Groups:
    """Where every rollout stands. Failures that are to be tried again are reopened."""
    counter = (await store.read(groups.COUNTER_OWNER)).get(groups.COUNTER)
    begun, retried = [record async for record in store.scan(groups.BEGUN)], list[str]()
    book = Groups.load(counter, begun, offers_groups=offered)
    async for page in store.pages(groups.GROUP):
        heads = await store.read_slot(groups.journals_in(page), journal.HEAD)
        retried += book.take_up(page, heads, retry_failed)
    for rollout_id in retried:
        store.write(Journal(rollout_id, await store.read(journal.owner_of(rollout_id))).reopen(retry_failed))
    return book


async def load_group(store: Store, book: Groups, group_id: str, oldest_version: int | None) -> Group | None:
    """None if the group was cancelled meanwhile."""
    members = book.members(group_id)
    group, *saved = await store.read_all([groups.owner_of(group_id), *map(journal.owner_of, members)])
    outcomes = [
        Outcome.from_bytes(rollout_id, records[journal.OUTCOME], oldest_version)
        for rollout_id, records in zip(members, saved, strict=True)
        if journal.OUTCOME in records
    ]
    if groups.ROW not in group or len(outcomes) < len(members) or not book.has_ended(group_id):
        return None
    row, submission = groups.read_group(group)
    return Group(group_id, row, tuple(outcomes), book.environment_of(group_id), submission)
