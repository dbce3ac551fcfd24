"""What a trainer gets."""

from attrs import evolve, field, frozen

from gym_core.capture.call import Span
from gym_core.capture.experts import RoutedExperts
from gym_core.strict_json import JsonObject, finite

_ONLY_WHERE_SET = ("seat", "routed_experts", "sampling_mask")


@frozen(kw_only=True)
class TrainingRow:
    """One branch of a rollout. `token_ids`, `token_mask` and `logprobs` have one length.

    A token that several branches share has mask 1 in the first and 0 in the others.
    """

    rollout_id: str
    branch: int
    reward: float | None
    """Its seat's, if the verifier gave that one of its own, and otherwise the rollout's."""
    seat: str | None = None
    """The player or the sub-agent whose tokens it trains, if the agent named one."""
    untrainable: str | None = None
    """Why there is nothing to train on. The row then has no tokens."""
    prompt_len: int = 0
    """The number of tokens before the first that this branch sampled, whether or not that one is stale."""
    logprob_scale: str | None = None
    weight_version_spans: list[Span] = field(factory=list)
    """They cover the tokens with mask 1."""
    calls: list[JsonObject] = field(factory=list)
    """Each trained call's `id`, the `start` and `end` of its sampled tokens, and any `cut_regenerate_reason`.

    One whose turn was rewarded has a `reward` too.
    """
    stale_tokens: int = 0
    """How many sampled tokens the staleness limit has masked."""
    token_ids: list[int] = field(factory=list)
    token_mask: list[int] = field(factory=list)
    logprobs: list[float] = field(factory=list)
    stale_calls: list[JsonObject] = field(factory=list)
    """Like `calls`, for those that the staleness limit has masked whole."""
    routed_experts: RoutedExperts | None = None
    """For each token but the last, if the engine gave them."""
    sampling_mask: list[list[int]] | None = None
    """For each token, the ids from which it was drawn, if the engine gave them. Empty where the mask is 0."""
    result: JsonObject | None = field(default=None, repr=False, eq=False)
    """The rollout's result, if the row came from an outcome. It is not in the row's JSON."""
    advantage: float | None = field(default=None, eq=False)
    """Against its seat or its rollout in the rest of the group, if the row came from a group. Nor is it in the JSON."""

    @property
    def group_id(self) -> str:
        return self.rollout_id.rpartition("-")[0]

    @property
    def forked_from(self) -> JsonObject | None:
        """For a fork's member: its parent's `rollout_id`, and the `turn`."""
        return (self.result or {}).get("_gym_fork")

    @property
    def reward_components(self) -> dict[str, float]:
        """The verifier's named parts of the rollout's reward."""
        return components_in(self.result or {})

    def to_json(self) -> JsonObject:
        whole = {attribute.name: getattr(self, attribute.name) for attribute in self.__attrs_attrs__}
        del whole["result"], whole["advantage"]
        if self.reward_components:
            whole["reward_components"] = self.reward_components
        if self.forked_from:
            whole["forked_from"] = self.forked_from
        if not self.stale_tokens:
            del whole["stale_tokens"], whole["stale_calls"]
        if self.routed_experts is not None:
            whole["routed_experts"] = self.routed_experts.to_json()
        whole = {name: value for name, value in whole.items() if value is not None or name not in _ONLY_WHERE_SET}
        return whole | {"weight_version_spans": [span._asdict() for span in self.weight_version_spans]}


def components_in(result: JsonObject) -> dict[str, float]:
    """One that is not a number, such as None, does not apply to this rollout."""
    given = result.get("reward_components")
    numbers = {name: finite(value) for name, value in given.items()} if isinstance(given, dict) else {}
    return {name: number for name, number in numbers.items() if number is not None}


def without_stale_tokens(row: TrainingRow, oldest: int) -> TrainingRow:
    """Tokens of an unknown version count as stale: nothing shows that they are within the limit."""
    fresh = [span for span in row.weight_version_spans if isinstance(span.version, int) and span.version >= oldest]
    if not (stale := sum(row.token_mask) - sum(span.end - span.start for span in fresh)):
        return row
    if not fresh:
        reason = f"all its tokens are from before weight version {oldest}"
        blank = TrainingRow(rollout_id=row.rollout_id, branch=row.branch, reward=row.reward, seat=row.seat)
        return evolve(blank, untrainable=reason, stale_tokens=stale)
    mask, logprobs = [0] * len(row.token_ids), [0.0] * len(row.token_ids)
    for start, end, _ in fresh:
        mask[start:end], logprobs[start:end] = row.token_mask[start:end], row.logprobs[start:end]
    calls, stale_calls = [], []
    for call in row.calls:
        sampled = mask[call["start"] : call["end"]]
        if 1 in sampled:
            calls.append(call | {"start": call["start"] + sampled.index(1)})
        else:
            stale_calls.append(call)
    candidates = row.sampling_mask
    if candidates is not None:
        candidates = [ids if is_trained else [] for ids, is_trained in zip(candidates, mask, strict=True)]
    # The prompt stays as it was: trainers find a group by equal prompts, and limit their length.
    return evolve(
        row,
        token_mask=mask,
        logprobs=logprobs,
        sampling_mask=candidates,
        weight_version_spans=fresh,
        calls=calls,
        stale_calls=stale_calls,
        stale_tokens=stale,
    )
