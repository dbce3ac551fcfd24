"""Bodies of the control routes. Requests are strict, because a stock participant refuses unknown fields too."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from gym_core.identity import EpisodeId, check_name

_MAX_CHECKPOINT_ID_LENGTH = 128


def _checkpoint_id(text: str) -> str:
    check_name(text, "checkpoint id", max_length=_MAX_CHECKPOINT_ID_LENGTH)
    return text


RolloutId = Annotated[str, AfterValidator(lambda text: EpisodeId(text).rollout_id)]
CaptureKey = Annotated[str, AfterValidator(lambda text: EpisodeId.from_capture_key(text).capture_key)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class WireEpisodeId(_Strict):
    rollout_id: RolloutId
    attempt: Annotated[int, Field(ge=0)] = 0

    @property
    def capture_key(self) -> str:
        return EpisodeId(self.rollout_id, self.attempt).capture_key


class ControlRequest(_Strict):
    checkpoint_id: Annotated[str, AfterValidator(_checkpoint_id)]
    deadline_ts: Annotated[float, Field(allow_inf_nan=False)]
    """Unix seconds."""

    @property
    def terms(self) -> Any:
        """What a repeat of the request may not change."""
        return None


class Prepare(ControlRequest):
    restarts: list[CaptureKey] = []


class Renew(ControlRequest):
    pass


class _WithDirectory(ControlRequest):
    checkpoint_dir: Annotated[str, Field(min_length=1)]
    episode_ids: list[WireEpisodeId] | None = None

    @property
    def terms(self) -> Any:
        scope = None if self.episode_ids is None else sorted({each.capture_key for each in self.episode_ids})
        return self.checkpoint_dir, scope


class Commit(_WithDirectory):
    """With no scope it covers all live state."""


class Restore(_WithDirectory):
    episode_ids: list[WireEpisodeId] = Field()


class Resume(ControlRequest):
    pass


class Retire(ControlRequest):
    episode_ids: Annotated[list[WireEpisodeId], Field(min_length=1)]


class Forget(ControlRequest):
    rollout_ids: Annotated[list[RolloutId], Field(min_length=1)]
