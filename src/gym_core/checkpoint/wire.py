"""How a data request says whose it is, and what a seed's reply says about checkpoints."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Self

from attrs import frozen

from gym_core.checkpoint.call_sampling import CallSampling
from gym_core.checkpoint.declarations import StepType
from gym_core.checkpoint.errors import InvalidRolloutIdError
from gym_core.checkpoint.segments import split_segments
from gym_core.errors import InputError
from gym_core.identity import EpisodeId

VERIFY_HEADER = "x-ng-checkpoint-verify"
RESTART_HEADER = "x-ng-checkpoint-restart"
CLOSE_FOLLOWS_HEADER = "x-ng-checkpoint-close-follows"
ACTIVATION_HEADER = "x-ng-agent-activation"
EPOCH_HEADER = "x-gym-epoch"
WANTS_TOKENS_HEADER = "x-gym-wants-tokens"

CAPTURED = "/training-token-capture"
"""After a rollout's prefix, it asks NeMo Gym's model servers to capture the call."""
LEDGER_CONTROL = f"{CAPTURED}/control/rollouts"
CAPTURE_TOKEN = "NEMO_GYM_TOKEN_CAPTURE_CONTROL_TOKEN"
"""The variable with the token that a trainer sends to those routes."""

_PREFIX = re.compile(rf"/ng-rollout/([^/]*)(?:{CAPTURED})?(?=/|\Z)")
_episode_named = lru_cache(maxsize=4096)(EpisodeId.from_capture_key)  # Each of a rollout's requests has its key.


@frozen
class Caller:
    """The attempt that a request belongs to, and the restore that it descends from. Either may be unknown."""

    episode: EpisodeId | None = None
    epoch: int | None = None
    wants_tokens: bool = True
    """False if the sender of `/run` has said that it will not fetch them, so that the model server can let go."""
    sampling: CallSampling | None = None
    """A trainer's values, which a policy server is told in the path."""

    @classmethod
    def of(cls, key: str | None, headers: Mapping[str, str]) -> Self:
        try:
            episode = None if key is None else _episode_named(key)
        except InputError as error:
            raise InvalidRolloutIdError(str(error)) from None
        return cls(episode, whole_number(headers, EPOCH_HEADER), headers.get(WANTS_TOKENS_HEADER) != "0")

    @property
    def prefix(self) -> str:
        return f"/ng-rollout/{self.episode.capture_key}" if self.episode else ""

    @property
    def headers(self) -> dict[str, str]:
        epoch = {} if self.epoch is None else {EPOCH_HEADER: str(self.epoch)}
        return epoch if self.wants_tokens else epoch | {WANTS_TOKENS_HEADER: "0"}


def whole_number(headers: Mapping[str, str], name: str) -> int | None:
    text = headers.get(name)
    if text is not None and not re.fullmatch(r"[0-9]{1,20}", text):
        raise InputError(f"The header {name} must be a whole number, not {text!r:.40}.")
    return None if text is None else int(text)


def split_prefix(path: str) -> tuple[str | None, str]:
    """The capture key in a path or a URL, if it has one, and the rest without the prefix."""
    _, path = split_segments(path)
    found = _PREFIX.search(path)
    return (found[1], path[: found.start()] + path[found.end() :]) if found else (None, path)


def episode_of_row(row: Mapping[str, Any]) -> EpisodeId | None:
    key, attempt = row.get("_ng_rollout_id"), row.get("_ng_attempt_index") or 0
    if key is None:
        if row.get("_ng_task_index") is None or row.get("_ng_rollout_index") is None:
            return None
        key = f"{row['_ng_task_index']}-{row['_ng_rollout_index']}"
    named = EpisodeId.from_capture_key(key)
    if named.attempt and attempt:
        raise InputError(f"_ng_rollout_id {key!r} already names an attempt. Leave out _ng_attempt_index.")
    return EpisodeId(named.rollout_id, named.attempt or attempt)


def resources_verify_step_type(seed_headers: Mapping[str, str]) -> StepType:
    """Anything but a clear `replay` is waited for."""
    return StepType.REPLAY if seed_headers.get(VERIFY_HEADER) == StepType.REPLAY else StepType.WAIT


def can_be_continued(seed_headers: Mapping[str, str]) -> bool:
    """Whether checkpoints save this resources session. Silence is no promise: an older server sends no header."""
    return VERIFY_HEADER in seed_headers and RESTART_HEADER not in seed_headers
