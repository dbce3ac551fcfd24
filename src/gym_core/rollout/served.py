"""Recovery when a rollout's loop runs in a server, so that the caller and the server each keep a part of it."""

from collections.abc import Mapping

from gym_core.checkpoint.wire import Caller
from gym_core.identity import EpisodeId
from gym_core.rollout import journal


def attempt_to_send(
    last: EpisodeId, attempt: int, *, has_failed: bool, was_restored: bool
) -> tuple[EpisodeId, EpisodeId | None]:
    """The caller's next `/run`, and the attempt to retire first. A restore has retired its own."""
    episode = EpisodeId(last.rollout_id, max(last.attempt + 1, attempt)) if has_failed else last
    must_retire = episode.attempt and (has_failed or not was_restored)
    return episode, EpisodeId(episode.rollout_id, episode.attempt - 1) if must_retire else None


def lineage_of(episode: EpisodeId | None, *, policy_forgets_attempts: bool) -> str | None:
    """What names a new journal. A retry must not replay turns whose tokens its policy server does not have."""
    if episode is None:
        return None
    return episode.capture_key if policy_forgets_attempts else episode.rollout_id


def keeps_journal(episode: EpisodeId | None, *, has_delivered: bool, requires_ids: bool, is_durable: bool) -> bool:
    """After a `/run`. With neither a controller nor a file, a kept journal would only fill the server's memory."""
    return episode is not None and not has_delivered and (requires_ids or is_durable)


def has_finished(records: Mapping[str, bytes]) -> bool:
    return journal.OUTCOME in records and journal.Head.from_bytes(records[journal.HEAD]).status == "finished"


def outcome_stands(caller: Caller, *, is_activation: bool, is_same_session: bool) -> bool:
    """Whether a result that was never delivered can answer a new request.

    An activation's is true only of the session that it ran on. And a policy server has the result's tokens under the
    attempt that made it, where a later attempt would not find them.
    """
    would_lack_tokens = caller.wants_tokens and caller.episode is not None and caller.episode.attempt > 0
    return is_same_session or not (is_activation or would_lack_tokens)
