"""Taking up a journal: binding it to the run's settings, and reading its groups back."""

from collections.abc import Callable, Collection
from pathlib import Path

from attrs import define, field

from gym_adapters.scheduling.scheduler import Scheduler
from gym_adapters.storage.copies import read_from_copy
from gym_adapters.storage.scratch import DiskDict
from gym_adapters.storage.store import Store
from gym_adapters.threads import in_thread
from gym_core import Group, InputError, Outcome, Put, RunChangedError, wire_ids
from gym_core.rollout import binding, groups, history, journal, weights
from gym_core.rollout.binding import Binding
from gym_core.rollout.forks import Fork
from gym_core.rollout.groups import Groups
from gym_core.rollout.journal import Journal, RetryFailed
from gym_core.rollout.weights import Weights
from gym_core.strict_json import JsonObject


@define
class Loader:
    """Puts a scheduler where its store stands."""

    scheduler: Scheduler
    environments: Collection[str]
    said: Weights
    """What the trainer says that its weights are."""
    retry_failed: RetryFailed | None
    allow_changes: bool
    offers_groups: bool
    bound: Binding = field(init=False)
    needs_restore: RunChangedError | None = field(default=None, init=False)
    """The journal is ahead of the trainer's weights."""
    _settings: JsonObject = field(init=False)

    async def take_up(self, settings: JsonObject, *, overwrite: bool = False) -> None:
        self._settings = settings
        store = self.scheduler.store
        if overwrite or not groups.was_ever_submitted_to(await store.read(groups.COUNTER_OWNER)):
            await store.clear()
        await self._load()

    async def _load(self) -> None:
        scheduler, store = self.scheduler, self.scheduler.store
        self.bound = await store.bind(
            self._binding(await self._read(weights.OWNER, weights.SLOT)), allow_changes=self.allow_changes
        )
        scheduler.run_id, scheduler.groups = self.bound.run_id, await self._groups_in(store)
        scheduler.unmarked = int(await self._read(wire_ids.OWNER, wire_ids.SLOT) or scheduler.groups.position)
        store.write([Put(wire_ids.OWNER, wire_ids.SLOT, b"%d" % scheduler.unmarked)])
        if gone := scheduler.groups.environments.difference(self.environments):
            raise RunChangedError(f"The journal has groups of the environment {min(gone)!r}. Give that one too.")
        try:
            adopted = self.said.continuing(await self._read(weights.OWNER, weights.SLOT))
        except RunChangedError as error:
            self.needs_restore = error
        else:
            self.needs_restore = None
            await scheduler.adopt(adopted)

    async def go_back_to(self, copy: Path) -> None:
        """Replace the journal with a checkpoint's. One that does not fit is refused before anything changes."""
        stored = await in_thread(read_from_copy, copy, binding.OWNER, binding.SLOT)
        stored_weights = await in_thread(read_from_copy, copy, weights.OWNER, weights.SLOT)
        Binding.bind(stored, self._binding(stored_weights), run_id="", allow_changes=self.allow_changes)
        self.said.continuing(stored_weights)
        await self.scheduler.store.replace_with(copy)
        await self._load()  # Even an empty one keeps its run's id, by which that run's checkpoints are known.

    def _binding(self, stored_weights: bytes | None) -> JsonObject:
        """A trainer that gives versions changes what is behind the model's name on purpose."""
        if self.said.version is None and Weights.from_record(stored_weights).version is None:
            return self._settings
        return {name: value for name, value in self._settings.items() if name != binding.MODEL_ROOT}

    async def _read(self, owner: str, slot: str) -> bytes | None:
        return (await self.scheduler.store.read(owner)).get(slot)

    async def _groups_in(self, store: Store) -> Groups:
        """Failures that are to be tried again are reopened."""
        counter = (await store.read(groups.COUNTER_OWNER)).get(groups.COUNTER)
        begun = [record async for record in store.scan(groups.BEGUN)]
        retried: list[str] = []
        book = Groups.load(counter, begun, None if self.offers_groups else DiskDict())
        async for page in store.pages(groups.GROUP):
            heads = await store.read_slot(groups.journals_in(page), journal.HEAD)
            retried += book.take_up(page, heads, self.retry_failed)
        for rollout_id in retried:
            store.write(Journal(rollout_id, await store.read(journal.owner_of(rollout_id))).reopen(self.retry_failed))
            if self.retry_failed == "resample":
                store.write(book.loss_of_turns(rollout_id))
        return book


async def load_group(scheduler: Scheduler, group_id: str) -> Group | None:
    """None if the group was cancelled meanwhile."""
    book, oldest_version = scheduler.groups, scheduler.weights.oldest
    members = book.members(group_id)
    found = {rollout_id: outcome for rollout_id in members if (outcome := book.untaken.pop(rollout_id))}
    unread = [rollout_id for rollout_id in members if rollout_id not in found]
    group, *saved = await scheduler.store.read_all([groups.owner_of(group_id), *map(journal.owner_of, unread)])
    for rollout_id, records in zip(unread, saved, strict=True):
        if journal.OUTCOME in records:
            found[rollout_id] = Outcome.from_bytes(rollout_id, records[journal.OUTCOME])
    outcomes = [found[rollout_id].masked_before(oldest_version) for rollout_id in members if rollout_id in found]
    if groups.ROW not in group or len(outcomes) < len(members) or not book.has_ended(group_id):
        return None
    if oldest_version is not None:
        scheduler.stale_tokens += sum(row.stale_tokens for outcome in outcomes for row in outcome.training_rows())
    row, submission = groups.read_group(group)
    return Group(group_id, row, tuple(outcomes), book.entry_of(group_id).environment, submission)


async def wait_for_group(scheduler: Scheduler, group_id: str) -> Group | None:
    """None if the group is discarded, or the run stops. Meanwhile nobody else is offered it."""
    book, group = scheduler.groups, None
    claim = book.claim(group_id)
    try:
        while group is None:
            await scheduler.until_group(group_id, lambda: not book.still_has(claim) or book.has_ended(group_id))
            if scheduler.error or not book.still_has(claim):
                return None
            group = await load_group(scheduler, group_id)
        return group
    finally:
        book.release(claim, was_taken=group is not None)
        scheduler.changed.notify()


async def load_fork(
    scheduler: Scheduler, rollout_id: str, turn: int, group_id: str | None, copies_state: Callable[[str], bool]
) -> tuple[JsonObject, str, Fork]:
    """The row and the environment of a parent, and its fork. `copies_state` is asked of the environment's name."""
    book, store = scheduler.groups, scheduler.store
    if group_id and book.is_fork(group_id, rollout_id, turn):  # Asked again after a crash, perhaps with no parent left.
        group = await store.read(groups.owner_of(group_id))
        if book.is_fork(group_id, rollout_id, turn) and (known := groups.fork_in(group)):
            if (
                rollout_id in book.members(rollout_id.rpartition("-")[0])
                and book.history_of(rollout_id) != known.parent_history
            ):
                raise InputError(f"Group {group_id!r} is a fork of an earlier {rollout_id}. Choose another id.")
            return groups.read_group(group)[0], book.entry_of(group_id).environment, known
    while True:
        name = book.history_of(rollout_id)
        group, kept = await store.read_all([groups.row_owner_of(rollout_id), history.owner_of(name)])
        if book.history_of(rollout_id) == name:  # It may have been acknowledged meanwhile.
            environment = book.entry_of(history.group_of(name)[0]).environment
            fork = history.fork_at(turn, name, kept, groups.fork_in(group), uses_state=copies_state(environment))
            return groups.read_group(group)[0], environment, fork
