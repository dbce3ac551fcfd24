"""The names under which servers know rollouts.

Every run has a rollout `0-0`, and servers keep sessions, replies and tokens by name. So a name that leaves the process
begins with a mark of its run, as in `run-3fa1c07be942.0-0`. Seeds leave the mark out, so that a run can be repeated.
"""

import re

from gym_core.identity import MAX_ID_LENGTH, digest

OWNER, SLOT = "run", "unmarked"
"""How many groups a journal had before its keys had marks. Servers may hold those under their bare ids."""

_MARK = re.compile(r"run-[0-9a-f]{12}(?:-([0-9]{1,9}))?\.(?=.)")


def key_of(rollout_id: str, run_id: str, submission: int = 0, resamples: int = 0) -> str:
    """A group that takes an earlier one's id is new to the servers, and so is a rollout that is sampled again."""
    mark = f"run-{digest(run_id, submission)[:12]}" + (f"-{resamples}." if resamples else ".")
    if len(mark + rollout_id) <= MAX_ID_LENGTH:
        return mark + rollout_id
    group_id, _, index = rollout_id.rpartition("-")
    return f"{mark}{digest(group_id)}-{index}"


def own_id(key: str) -> str:
    """The rollout's id within its run. A key that another program chose is its own id."""
    mark = _MARK.match(key)
    return key[mark.end() :] if mark else key


def run_id_for(key: str, new_id: str) -> str:
    """The id from which a server derives a rollout's idempotency keys.

    A marked key names one rollout of one run, so it gives the same id after a restart without a store. Any other
    program may use its keys again for other work.
    """
    return digest(key) if _MARK.match(key) else new_id


def resamples_in(key: str) -> int:
    mark = _MARK.match(key)
    return int(mark[1] or 0) if mark else 0
