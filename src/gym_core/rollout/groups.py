"""Which rollouts wait, which run, and which groups are ready to be taken.

Each method changes the groups at once and returns what to store. So the caller reads the journals first, and lets
nothing come between the call and the write.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import NamedTuple

from attrs import astuple, define, field, frozen

from gym_core import strict_json
from gym_core.errors import InputError
from gym_core.identity import MAX_ID_LENGTH, check_name, digest, formerly
from gym_core.records import Change, Delete, Put
from gym_core.rollout import history, journal
from gym_core.rollout.forks import Fork, stamp_of
from gym_core.rollout.journal import Head, Journal, RetryFailed
from gym_core.rollout.outcome import Failure, FailureKind, Group, Outcome, rollout_id_of, split_rollout_id
from gym_core.rollout.untaken import Untaken
from gym_core.rollout.weights import Weights
from gym_core.strict_json import JsonObject

GROUP, ROW, FORK, BEGUN = "group", "row", "fork", "begun"
COUNTER_OWNER, COUNTER = "run", "counters"

_STORED = ("row_digest", "submission", "environment", "timeout")
_STORED_IF_SET = ("keeps_steps", "forked_from", "borrowed")
_MAX_GROUP_ID_LENGTH = MAX_ID_LENGTH - 20  # Leaves room for the index.


def owner_of(group_id: str) -> str:
    return f"group/{group_id}"


@define
class GroupEntry:
    row_digest: str
    submission: int
    environment: str = ""
    timeout: float | None = None
    keeps_steps: bool = False
    forked_from: JsonObject | None = None
    borrowed: list[str] = field(factory=list)
    """The histories that hold its prefix."""
    size: int = 0
    unended: int = 0
    failed: int = 0


class Entries(MutableMapping[str, GroupEntry]):
    """What is known of each group. A collection keeps millions that have ended, so those can go on a shelf.

    A shelved entry is read as a copy, so put it back before you change it.
    """

    def __init__(self, shelf: MutableMapping[str, bytes] | None = None) -> None:
        self.has_shelf = shelf is not None
        self._at_hand: dict[str, GroupEntry] = {}
        self._shelf = {} if shelf is None else shelf

    def shelve(self, group_id: str) -> None:
        self._shelf[group_id] = strict_json.dumps(astuple(self._at_hand[group_id], recurse=False))
        del self._at_hand[group_id]

    def __getitem__(self, group_id: str) -> GroupEntry:
        return self._at_hand.get(group_id) or GroupEntry(*strict_json.loads(self._shelf[group_id]))

    def __setitem__(self, group_id: str, entry: GroupEntry) -> None:
        if group_id not in self._at_hand:
            self._shelf.pop(group_id, None)
        self._at_hand[group_id] = entry

    def __delitem__(self, group_id: str) -> None:
        del (self._at_hand if group_id in self._at_hand else self._shelf)[group_id]

    def __iter__(self) -> Iterator[str]:
        yield from self._shelf
        yield from self._at_hand

    def __len__(self) -> int:
        return len(self._shelf) + len(self._at_hand)


class Claim(NamedTuple):
    group_id: str
    submission: int


@frozen
class Counts:
    """Unacknowledged rollouts, by where they stand."""

    waiting: int
    running: int
    finished: int
    failed: int
    ready: int
    """Groups, not rollouts: those that have ended and were not taken yet."""


@define
class Groups:
    """The bookkeeping behind `Rollouts`. Rows and results are in the store, and it holds little but ids."""

    _next_id: int = 0
    position: int = field(default=0, alias="submissions")
    """How many groups were ever submitted."""
    _entries: Entries = field(factory=Entries)
    _waiting: OrderedDict[str, None] = field(factory=OrderedDict)
    _running: set[str] = field(factory=set)
    _ready: OrderedDict[str, None] = field(factory=OrderedDict)
    _claims: Counter[Claim] = field(factory=Counter)
    """Groups that someone waits for by name, and that `take` therefore leaves alone."""
    _met_claims: set[Claim] = field(factory=set)
    """Those that one waiter has got, while others still wait."""
    _borrowers: Counter[str] = field(factory=Counter)
    """How many forks need each history."""
    _begun_at: dict[str, int] = field(factory=dict)
    """The weight version under which each rollout began, while stale ones are restarted."""
    _finished: int = 0
    _failed: int = 0
    untaken: Untaken = field(factory=Untaken)
    """Only of rollouts that have ended, and have not been started again."""

    @classmethod
    def load(
        cls, counter: bytes | None, begun: Iterable[tuple[str, bytes]], shelf: MutableMapping[str, bytes] | None = None
    ) -> "Groups":
        """Begin to rebuild from the store. `take_up` adds the groups.

        Give a `shelf` where nobody will `take` them. Ended groups then go there, and are not offered.
        """
        begun_at = {owner.removeprefix(_begun_owner("")): int(version) for owner, version in begun}
        return cls(**strict_json.loads(counter or "{}"), begun_at=begun_at, entries=Entries(shelf))

    def take_up(
        self, groups: Iterable[tuple[str, bytes]], heads: Mapping[str, bytes], retry_failed: RetryFailed | None
    ) -> list[str]:
        """`heads` are those of `journals_in(groups)`. Returns the failed rollouts that are to run again."""
        retried = []
        for owner, record in groups:
            group_id, stored = owner.removeprefix(owner_of("")), strict_json.loads(record)
            stored["environment"] = stored.get("environment") or ""
            entry = self._entries[group_id] = GroupEntry(
                **{name: stored[name] for name in (*_STORED, *_STORED_IF_SET) if name in stored}
            )
            self._borrowers.update(entry.borrowed)
            for rollout_id in self._grow(group_id, entry, stored["size"]):
                head = Head.from_bytes(heads.get(journal.owner_of(rollout_id), b"{}"))
                if not head.should_run(retry_failed):
                    del self._waiting[rollout_id]
                    self._count_end(group_id, failed=head.status == "failed")
                elif head.status == "failed":
                    retried.append(rollout_id)
        return retried

    @property
    def counts(self) -> Counts:
        return Counts(len(self._waiting), len(self._running), self._finished, self._failed, self.ready)

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._running)

    @property
    def ready(self) -> int:
        return len(self._ready)

    @property
    def waiting(self) -> set[str]:
        return set(self._waiting)

    @property
    def environments(self) -> set[str]:
        """Of all groups. It is empty if there are none."""
        return {entry.environment for entry in self._entries.values()}

    def entry_of(self, group_id: str) -> GroupEntry:
        return self._entries[group_id]

    def sizes(self) -> Iterator[tuple[str, int]]:
        return ((group_id, entry.size) for group_id, entry in self._entries.items())

    def holds(self, group_id: str, row: JsonObject) -> bool:
        stored = self._entries[group_id].row_digest if group_id in self._entries else None
        return stored is not None and (stored == digest(row) or stored == formerly(lambda: digest(row)))

    def members(self, group_id: str) -> list[str]:
        entry = self._entries.get(group_id)
        return [rollout_id_of(group_id, index) for index in range(entry.size if entry else 0)]

    def submit(
        self,
        row: JsonObject,
        size: int,
        group_id: str | None,
        environment: str = "",
        timeout: float | None = None,
        *,
        keeps_steps: bool = False,
        fork: Fork | None = None,
    ) -> tuple[str, list[Change]]:
        """Add a group. Submitting a known group again adds only the members that it lacks."""
        if type(size) is not int or size < 1:
            raise InputError(f"A group's size is a whole number from 1, not {size!r}.")
        changes: list[Change] = []
        if group_id is None:
            while str(self._next_id) in self._entries:
                self._next_id += 1
            group_id, self._next_id = str(self._next_id), self._next_id + 1
        check_name(group_id, "group id", max_length=_MAX_GROUP_ID_LENGTH)
        if group_id not in self._entries:
            self.position += 1
            entry = self._entries[group_id] = GroupEntry(digest(row), self.position, environment, timeout, keeps_steps)
            if fork:
                entry.keeps_steps, entry.forked_from = True, fork.stamp
                entry.borrowed = [each.history for each in fork.ancestors]
                self._borrowers.update(entry.borrowed)
                changes.append(Put(owner_of(group_id), FORK, fork.to_bytes()))
            counters = {"next_id": self._next_id, "submissions": self.position}
            changes.append(Put(COUNTER_OWNER, COUNTER, strict_json.dumps(counters)))
            changes.append(Put(owner_of(group_id), ROW, strict_json.dumps(row)))
        elif not self.holds(group_id, row) or self._entries[group_id].environment != environment:
            raise InputError(f"Group {group_id!r} already has another row. Cancel it first, or choose another id.")
        entry = self._entries[group_id]
        if entry.forked_from != (fork and fork.stamp):
            raise InputError(f"Group {group_id!r} begins somewhere else. Cancel it first, or choose another id.")
        if self._grow(group_id, entry, size):
            stored = {name: getattr(entry, name) for name in (*_STORED, "size")}
            stored |= {name: getattr(entry, name) for name in _STORED_IF_SET if getattr(entry, name)}
            changes.append(Put(owner_of(group_id), GROUP, strict_json.dumps(stored)))
        return group_id, changes

    def may_start_next(self, busy: int, concurrency: int) -> bool:
        """`busy` counts stopped rollouts too, while they are closing their sessions."""
        return bool(self._waiting) and busy < concurrency

    def start_next(self) -> str:
        rollout_id, _ = self._waiting.popitem(last=False)
        self._running.add(rollout_id)
        return rollout_id

    def note_begun(self, rollout_id: str, version: int) -> list[Change]:
        if rollout_id in self._begun_at:
            return []
        self._begun_at[rollout_id] = version
        return [Put(_begun_owner(rollout_id), BEGUN, b"%d" % version)]

    def stale_under(self, weights: Weights) -> list[str]:
        """The rollouts to restart. Ended ones stay as they are in a group that failed in part, or was taken."""
        if not weights.restarts or (oldest := weights.oldest) is None:
            return []
        return [each for each, version in self._begun_at.items() if version < oldest and self._may_restart(each)]

    def restart_stale(self, weights: Weights, heads: Mapping[str, bytes]) -> tuple[list[str], list[Change]]:
        """Take up the weights, and put the rollouts that are too old for them first in the queue, with no steps."""
        stale = self.stale_under(weights)
        for rollout_id in reversed(stale):
            if not self._is_unended(rollout_id):
                group_id = split_rollout_id(rollout_id)[0]
                self._entries[group_id].unended += 1
                self._finished -= 1
                self._ready.pop(group_id, None)
            del self._begun_at[rollout_id]
            self.untaken.pop(rollout_id)
            self._running.discard(rollout_id)
            self._waiting[rollout_id] = None
            self._waiting.move_to_end(rollout_id, last=False)
        changes: list[Change] = [weights.record(), *(Delete(_begun_owner(each)) for each in stale)]
        changes += [change for each in stale for change in self.loss_of_turns(each)]
        return stale, changes + [change for each in stale for change in _journal_from(heads, each).start_over()]

    def end_overdue(
        self, rollout_ids: Iterable[str], heads: Mapping[str, bytes], seconds: float
    ) -> tuple[list[Outcome], list[Change]]:
        failure = Failure(FailureKind.GROUP_TIMEOUT, f"Its group did not end within {seconds:g} s.")
        outcomes, changes = [], []
        for rollout_id in rollout_ids:
            outcome, giving_up = _journal_from(heads, rollout_id).give_up(failure)
            self.end(outcome)
            outcomes.append(outcome)
            changes += giving_up
        return outcomes, changes

    def unended(self, group_id: str) -> list[str]:
        return list(filter(self._is_unended, self.members(group_id)))

    def end(self, outcome: Outcome) -> None:
        assert self._is_unended(outcome.rollout_id)
        self._running.discard(outcome.rollout_id)
        self._waiting.pop(outcome.rollout_id, None)
        self._count_end(outcome.group_id, failed=outcome.failure is not None)

    def take(self, count: int) -> list[str]:
        """The ids of up to `count` ended groups, oldest first. A process is offered each group once."""
        return [self._ready.popitem(last=False)[0] for _ in range(min(count, len(self._ready)))]

    def offer_again(self, group_ids: list[str]) -> None:
        """Undo a `take` whose groups did not reach the caller."""
        for group_id in reversed(group_ids):
            if self.has_ended(group_id):
                self._ready[group_id] = None
                self._ready.move_to_end(group_id, last=False)

    def claim(self, group_id: str) -> Claim:
        if not isinstance(group_id, str) or group_id not in self._entries:
            raise InputError(f"There is no group {group_id!r:.80}. Give an id that submit or fork has returned.")
        claim = Claim(group_id, self._entries[group_id].submission)
        self._claims[claim] += 1
        self._ready.pop(group_id, None)
        return claim

    def release(self, claim: Claim, *, was_taken: bool) -> None:
        self._claims[claim] -= 1
        if was_taken:
            self._met_claims.add(claim)
        if not self._claims[claim]:
            del self._claims[claim]
            if claim not in self._met_claims and self.still_has(claim):
                self.offer_again([claim.group_id])
            self._met_claims.discard(claim)

    def still_has(self, claim: Claim) -> bool:
        return claim.group_id in self._entries and self._entries[claim.group_id].submission == claim.submission

    def has_ended(self, group_id: str) -> bool:
        return group_id in self._entries and not self._entries[group_id].unended

    def is_still(self, taken: Group) -> bool:
        """False once its id has gone to another group. One that has grown since is refused."""
        entry = self._entries.get(taken.id)
        if entry is None or taken.submission not in (None, entry.submission):
            return False
        if entry.size > len(taken.outcomes) and taken.submission is not None:
            raise InputError(f"Group {taken.id!r} has grown since it was taken. Take it again, or cancel it by its id.")
        return True

    def check_ended(self, group_id: str) -> None:
        if group_id in self._entries and self._entries[group_id].unended:
            raise InputError(f"Group {group_id!r} is still running. Take it first, or cancel it.")

    def discard(self, group_id: str) -> list[Change]:
        """Forget a group and its journals. An unknown group is already forgotten."""
        members = self.members(group_id)
        entry = self._entries.pop(group_id, None)
        if entry is None:
            return []
        self._ready.pop(group_id, None)
        self._failed -= entry.failed
        self._finished -= entry.size - entry.unended - entry.failed
        for rollout_id in members:
            self._waiting.pop(rollout_id, None)
            self._running.discard(rollout_id)
            self.untaken.pop(rollout_id)
        begun = [_begun_owner(each) for each in members if self._begun_at.pop(each, None) is not None]
        changes: list[Change] = list(map(Delete, [owner_of(group_id), *map(journal.owner_of, members), *begun]))
        self._borrowers.subtract(entry.borrowed)
        own = [history.name_of(entry.submission, each) for each in members] if entry.keeps_steps else []
        for name in (*own, *entry.borrowed):
            if not self._borrowers[name]:
                self._borrowers.pop(name, None)
                if not self.still_has(Claim(*history.group_of(name))):
                    changes += history.deletion_of(name)
        return changes

    def history_of(self, rollout_id: object) -> str:
        """Refuses a rollout that cannot be forked."""
        group_id = rollout_id.rpartition("-")[0] if isinstance(rollout_id, str) else ""
        if rollout_id not in self.members(group_id):
            raise InputError(
                f"There is no rollout {rollout_id!r:.80}. Give an id such as '0-1', and fork before you acknowledge."
            )
        if not (entry := self._entries[group_id]).keeps_steps:
            raise InputError(f"Rollout {rollout_id} has not kept its steps. Submit it to Rollouts(keep_steps=True).")
        return history.name_of(entry.submission, str(rollout_id))

    def loss_of_turns(self, rollout_id: str) -> list[Change]:
        """A rollout that starts over can no longer be forked from what it had sampled."""
        entry = self._entries[split_rollout_id(rollout_id)[0]]
        return [history.loss_of_turns(history.name_of(entry.submission, rollout_id))] if entry.keeps_steps else []

    def is_fork(self, group_id: str | None, parent: str, turn: int) -> bool:
        entry = self._entries.get(group_id or "")
        return entry is not None and entry.forked_from == stamp_of(parent, turn)

    def _is_unended(self, rollout_id: str) -> bool:
        return rollout_id in self._waiting or rollout_id in self._running

    def _may_restart(self, rollout_id: str) -> bool:
        entry = self._entries[group_id := split_rollout_id(rollout_id)[0]]
        return self._is_unended(rollout_id) or (not entry.failed and (entry.unended > 0 or group_id in self._ready))

    def _grow(self, group_id: str, entry: GroupEntry, size: int) -> list[str]:
        added = [rollout_id_of(group_id, index) for index in range(entry.size, size)]
        if added:
            self._entries[group_id] = entry
            entry.size, entry.unended = size, entry.unended + len(added)
            self._waiting.update(dict.fromkeys(added))
            self._ready.pop(group_id, None)
        return added

    def _count_end(self, group_id: str, *, failed: bool) -> None:
        entry = self._entries[group_id]
        entry.unended -= 1
        entry.failed += failed
        self._failed += failed
        self._finished += not failed
        if not entry.unended and self._entries.has_shelf:
            self._entries.shelve(group_id)
        elif not entry.unended and Claim(group_id, entry.submission) not in self._claims:
            self._ready[group_id] = None


def _journal_from(heads: Mapping[str, bytes], rollout_id: str) -> Journal:
    """`heads` are by the journal's owner. They are kept, since they count attempts and resamples."""
    return Journal(rollout_id, {journal.HEAD: heads.get(journal.owner_of(rollout_id), b"{}")})


def _begun_owner(rollout_id: str) -> str:
    return f"begun/{rollout_id}"


def was_ever_submitted_to(counters: Mapping[str, bytes]) -> bool:
    """If not, a journal holds nobody to its settings."""
    return COUNTER in counters


def journals_in(groups: Iterable[tuple[str, bytes]]) -> list[str]:
    """The owners of the journals of these stored groups."""
    sizes = ((owner.removeprefix(owner_of("")), strict_json.loads(record)["size"]) for owner, record in groups)
    return [journal.owner_of(rollout_id_of(group_id, index)) for group_id, size in sizes for index in range(size)]


def row_owner_of(rollout_id: str) -> str:
    return owner_of(split_rollout_id(rollout_id)[0])


def read_group(records: Mapping[str, bytes]) -> tuple[JsonObject, int]:
    """A group's row and the number of its submission."""
    return strict_json.loads(records[ROW]), strict_json.loads(records[GROUP])["submission"]


def fork_in(records: Mapping[str, bytes]) -> Fork | None:
    return Fork.from_bytes(records[FORK]) if FORK in records else None
