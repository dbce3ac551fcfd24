"""What a trainer gets."""

from attrs import field, frozen

from gym_core.capture.call import Span
from gym_core.strict_json import JsonObject


@frozen(kw_only=True)
class TrainingRow:
    """One branch of a rollout. `token_ids`, `token_mask` and `logprobs` have one length.

    A token that several branches share has mask 1 in the first and 0 in the others.
    """

    rollout_id: str
    branch: int
    reward: float | None
    untrainable: str | None = None
    """Why there is nothing to train on. The row then has no tokens."""
    prompt_len: int = 0
    """The number of tokens before the first with mask 1."""
    logprob_scale: str | None = None
    weight_version_spans: list[Span] = field(factory=list)
    """They cover the tokens with mask 1."""
    calls: list[JsonObject] = field(factory=list)
    """Each trained call's `id`, the `start` and `end` of its sampled tokens, and any `cut_regenerate_reason`."""
    token_ids: list[int] = field(factory=list)
    token_mask: list[int] = field(factory=list)
    logprobs: list[float] = field(factory=list)

    def to_json(self) -> JsonObject:
        whole = {attribute.name: getattr(self, attribute.name) for attribute in self.__attrs_attrs__}
        return whole | {"weight_version_spans": [span._asdict() for span in self.weight_version_spans]}
