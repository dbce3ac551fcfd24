"""What an observer who sees every process knows, and what it therefore expects. The parties report to it."""

from collections.abc import Iterable, Sequence

from attrs import define, field

from gym_core.capture.rows import TrainingRow
from gym_core.checkpoint.controller import RestoreResult
from gym_core.checkpoint.root import Checkpoint
from gym_core.checkpoint.wire import Caller
from gym_core.identity import EpisodeId
from gym_core.strict_json import JsonObject


class Broken(AssertionError):
    pass


def require(holds: object, promise: int | str, what: str) -> None:
    if not holds:
        raise Broken(f"{f'Promise {promise}' if isinstance(promise, int) else promise} is broken: {what}.")


@define
class Promises:
    replies: set[tuple[str, str]] = field(factory=set)
    """The model calls that an agent has acted on, by rollout and conversation."""
    closed: set[str] = field(factory=set)
    """Rollouts whose agent session has ended. A checkpoint holds their outcome, and no longer their turns."""
    sampled: set[tuple[int, ...]] = field(factory=set)
    slow: set[str] = field(factory=set)
    unexportable: set[str] = field(factory=set)
    intact: dict[str, int] = field(factory=dict)
    """Restored attempts that need no new session, unless the count of disturbances has moved from this one."""
    _marks: dict[tuple[str, str], int] = field(factory=dict)
    _epochs: dict[str, int] = field(factory=dict)

    def acknowledged(self, server: str, operation: str, body: JsonObject, epoch: int) -> None:
        """A server has said that a control operation is done."""
        known = self._epochs.get(server, 0)
        if operation in ("restore", "reset") and epoch > known:
            self._epochs[server] = epoch
            self._marks = {key: attempt for key, attempt in self._marks.items() if key[0] != server}
        if operation in ("retire", "restore") and epoch >= known:
            for each in body["episode_ids"]:
                key = server, each["rollout_id"]
                self._marks[key] = max(self._marks.get(key, -1), each["attempt"])

    def epoch_of(self, server: str) -> int:
        return self._epochs.get(server, 0)

    def lifting(self, server: str, rollout_ids: Iterable[str] | None) -> None:
        """It was asked to forget these, or to begin an epoch."""
        lifted = None if rollout_ids is None else set(rollout_ids)
        kept = (key for key in self._marks if key[0] != server or (lifted is not None and key[1] not in lifted))
        self._marks = {key: self._marks[key] for key in kept}

    def changes(self, server: str, caller: Caller, what: str) -> None:
        assert caller.episode
        is_retired = caller.episode.attempt <= self._marks.get((server, caller.episode.rollout_id), -1)
        is_outdated = (caller.epoch or 0) < self.epoch_of(server)
        require(
            not (is_retired or is_outdated), 6, f"{caller.episode.capture_key} was replaced, and {what} at {server}"
        )

    def asks_the_model(self, rollout_id: str, conversation: str) -> None:
        require((rollout_id, conversation) not in self.replies, 2, f"{rollout_id} makes a finished model call again")

    def seeds(self, episode: EpisodeId, disturbances: int) -> None:
        is_needless = self.intact.pop(episode.capture_key, None) == disturbances
        require(not is_needless, 2, f"{episode.capture_key} was restored in mid-episode, and starts from its seed")

    def scored(self, key: str, said: Sequence[int], state: Sequence[int]) -> None:
        require(list(said) == list(state), 5, f"{key} called its tool with {said}, and was scored on {state}")

    def trained(self, key: str, replies: Sequence[Sequence[int]], rows: Sequence[TrainingRow]) -> None:
        ids = [token for row in rows for token, is_on in zip(row.token_ids, row.token_mask, strict=True) if is_on]
        expected = [token for reply in replies for token in reply]
        require(ids == expected, 4, f"{key} was given {expected}, and its rows train on {ids or rows}")
        logprobs = [each for row in rows for each, is_on in zip(row.logprobs, row.token_mask, strict=True) if is_on]
        require(logprobs == [-token for token in ids], 4, f"{key} has the logprobs {logprobs} for {ids}")
        spans = (span for row in rows for span in row.weight_version_spans)
        versions = [span.version for span in spans for _ in range(span.start, span.end)]
        require(versions == [token // 8 for token in ids], 4, f"{key} has the weight versions {versions} for {ids}")
        require(all(tuple(reply) in self.sampled for reply in replies), 4, f"{key} has a reply that was not sampled")

    def saved_calmly(self, checkpoint: Checkpoint | Exception, seconds_left: float) -> None:
        """Nothing was lost and nobody died while it was taken."""
        require(seconds_left >= 0, 3, f"a checkpoint took {-seconds_left:.1f} s longer than it was given")
        if isinstance(checkpoint, Exception):
            return require(False, 3, f"a checkpoint failed for no fault: {checkpoint}")
        held_up = {each.key for each in checkpoint.stragglers} - self.slow
        require(not held_up, 3, f"{sorted(held_up)} had no slow step, and the checkpoint gave up waiting for them")
        return require(checkpoint.failed.keys() <= self.unexportable, 3, f"sound records failed: {checkpoint.failed}")

    def restored(self, in_flight: Iterable[EpisodeId], result: RestoreResult) -> None:
        again = sorted(episode.rollout_id for episode in result.continued + result.restarts)
        saved = sorted(episode.rollout_id for episode in in_flight)
        require(again == saved, 1, f"{saved} were in flight at the checkpoint, and {again} run after its restore")
