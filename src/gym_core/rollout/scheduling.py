"""What happens to rollouts that a trainer's limits overtake: a group's deadline, or newer weights.

Each function changes `groups` at once and returns what to store. So the caller reads the journals first, and lets
nothing come between the call and the write.
"""

from collections.abc import Iterable, Mapping

from gym_core.records import Change
from gym_core.rollout import journal
from gym_core.rollout.groups import Groups
from gym_core.rollout.journal import Journal
from gym_core.rollout.outcome import Failure, FailureKind, Outcome
from gym_core.rollout.weights import Weights


def end_overdue(
    groups: Groups, rollout_ids: Iterable[str], heads: Mapping[str, bytes], seconds: float
) -> tuple[list[Outcome], list[Change]]:
    """`heads` are by the journal's owner. They are kept, since they count attempts and resamples."""
    failure = Failure(FailureKind.GROUP_TIMEOUT, f"Its group did not end within {seconds:g} s.")
    outcomes, changes = [], []
    for rollout_id in rollout_ids:
        head = heads.get(journal.owner_of(rollout_id), b"{}")
        outcome, giving_up = Journal(rollout_id, {journal.HEAD: head}).give_up(failure)
        groups.end(outcome)
        outcomes.append(outcome)
        changes += giving_up
    return outcomes, changes


def stale_under(weights: Weights, groups: Groups) -> list[str]:
    """The rollouts that these weights restart."""
    if not weights.restarts or weights.oldest is None:
        return []
    return groups.older_than(weights.oldest)


def restart_stale(weights: Weights, groups: Groups, heads: Mapping[str, bytes]) -> tuple[list[str], list[Change]]:
    """Take up the weights, and put the rollouts that are too old for them back in the queue, with no steps."""
    stale = stale_under(weights, groups)
    changes = [weights.record(), *groups.restart(stale)]
    for rollout_id in stale:
        head = heads.get(journal.owner_of(rollout_id), b"{}")
        changes += Journal(rollout_id, {journal.HEAD: head}).start_over()
    return stale, changes
