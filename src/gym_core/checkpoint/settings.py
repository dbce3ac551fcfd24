"""What a model server and a trainer choose about checkpoints."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from gym_core.checkpoint.messages import Strict
from gym_core.identity import EpisodeId
from gym_core.strict_json import JsonObject


class ModelCheckpointConfig(Strict):
    """A model server's `checkpoint:` block."""

    policy: bool = False
    """Whether it takes part. A judge must not, because verifiers that a checkpoint waits for call it."""
    generation_cuts: bool = False
    """Whether the prefixes of running generations are saved too."""

    @model_validator(mode="after")
    def _cuts_need_the_gate(self) -> Self:
        if self.generation_cuts and not self.policy:
            raise ValueError("checkpoint.generation_cuts needs checkpoint.policy. Turn that on, or the cuts off")
        return self


class _ConfigBlock(Strict):
    """As lenient with types as NeMo Gym is, since a value from an environment variable is a string."""

    model_config = ConfigDict(strict=False, coerce_numbers_to_str=True)


class GlobalBlock(_ConfigBlock):
    """The `checkpoint:` block at the top of NeMo Gym's config."""

    enabled: bool = False
    control_auth_token: str | None = Field(default=None, repr=False)
    lease_grace_seconds: float | None = Field(default=None, gt=0, allow_inf_nan=False)


class ModelBlock(_ConfigBlock):
    """A model server's `checkpoint:` block as it is written. It has no effect while checkpoints are off."""

    policy: bool = False
    generation_cuts: bool = False


class Switches(Strict):
    """What the sender of `/run` asks of its servers."""

    capability_discovery: bool = False
    """Ask each server what it is. Nothing else changes."""
    token_capture: bool = False
    """Fetch each finished rollout's tokens from the policy server."""
    participant_checkpointing: bool = False
    """Save and restore running rollouts."""

    @property
    def discovers(self) -> bool:
        return self.capability_discovery or self.names_attempts

    @property
    def names_attempts(self) -> bool:
        return self.token_capture or self.participant_checkpointing

    def stamp(self, row: Mapping[str, Any], episode: EpisodeId) -> JsonObject:
        """The row as it is sent."""
        named = {"_ng_rollout_id": episode.rollout_id, "_ng_attempt_index": episode.attempt}
        return {**row, **named} if self.names_attempts else dict(row)


class TrainerSettings(Switches):
    """A trainer's three switches."""

    @model_validator(mode="before")
    @classmethod
    def _under_our_names(cls, given: Any) -> Any:
        """NeMo RL ends two of them with `_enabled`, and has the third as `enabled` in its `token_capture` block."""
        if not isinstance(given, Mapping):
            return given
        settings = dict(given)
        capture = settings.get("token_capture")
        if isinstance(capture, Mapping) and "enabled" in capture:
            settings["token_capture"] = capture["enabled"]
        for name in cls.model_fields:
            if f"{name}_enabled" in settings:
                value = settings.pop(f"{name}_enabled")
                if settings.setdefault(name, value) != value:
                    raise ValueError(f"{name} and {name}_enabled are one switch, and they differ. Give one of them")
        return settings

    @model_validator(mode="after")
    def _checkpoints_need_tokens(self) -> Self:
        if self.participant_checkpointing and not self.token_capture:
            raise ValueError(
                "participant_checkpointing needs token_capture: a restored rollout could not be trained on without "
                "the tokens of its earlier turns. Turn token_capture on, or participant_checkpointing off"
            )
        return self
