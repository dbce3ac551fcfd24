"""A rollout's calls as a tree, and the training rows that it yields."""

from collections.abc import Collection, Iterable, Iterator

from attrs import evolve

from gym_core.capture.call import Call, Span
from gym_core.capture.experts import RoutedExperts
from gym_core.capture.packed_ids import Ids, PackedIds, unpacked
from gym_core.capture.rows import TrainingRow
from gym_core.capture.search import PromptSearch
from gym_core.errors import InputError

SOME_EXPERTS = "the engine gave routed experts for only some of its tokens"


class CallTree:
    def __init__(self, calls: Iterable[Call] = ()) -> None:
        self.calls: dict[str, Call] = {}
        """Parents come before their children."""
        self._first_by_ending: dict[str, Call] = {}
        self._later_by_ending: dict[str, list[Call]] = {}
        """Apart, because few endings have more than one call."""
        self._search: PromptSearch | None = None
        """Only a tree that is given whole prompts needs one."""
        for call in calls:
            self.add(call)

    def add(self, call: Call) -> bool:
        """Add a call, unless the very same one is here already."""
        if call.id in self.calls:
            if self.calls[call.id] != call:
                raise InputError(
                    f"Call {call.id!r} was already recorded with other content. Give each call its own id."
                )
            return False
        if call.parent is not None and (call.parent not in self.calls or self.calls[call.parent].untrainable):
            raise InputError(
                f"Call {call.id!r} continues {call.parent!r}, which has no tokens here. Record that first."
            )
        prompt, generated = call.packed_prompt.length, call.packed_generated.length
        if call.parent is None and generated and not prompt:
            raise InputError(f"Call {call.id!r} has neither a parent nor a prompt. Give the ids that the model saw.")
        fed = prompt + generated - (0 if call.parent else 1)
        if call.routed_experts is not None and len(call.routed_experts) != fed:
            raise InputError(
                f"Call {call.id!r} has routed experts for {len(call.routed_experts)} tokens, not {fed}. "
                "Give them for its parent's last token, if it has a parent, and for all its own but the last."
            )
        self.calls[call.id] = call
        if self._search:
            self._search.add(call)
        if call.ending and self._first_by_ending.setdefault(call.ending, call) is not call:
            self._later_by_ending.setdefault(call.ending, []).append(call)
        return True

    @property
    def has_endings(self) -> bool:
        return bool(self._first_by_ending)

    def ending_with(self, ending: str) -> tuple[Call, ...]:
        first = self._first_by_ending.get(ending)
        return (first, *self._later_by_ending.get(ending, ())) if first else ()

    def lineage(self, call_id: str | None) -> Iterator[Call]:
        """The call, its parent, and so on to the root."""
        while call_id is not None:
            if call_id not in self.calls:
                raise InputError(f"There is no call {call_id!r:.80} under this key.")
            call = self.calls[call_id]
            yield call
            call_id = call.parent

    def tokens(self, call_id: str | None) -> Ids:
        """Everything from the root up to the end of this call."""
        return unpacked(*self.parts_up_to(call_id))

    def parts_up_to(self, call_id: str | None) -> list[PackedIds]:
        parts: list[PackedIds] = []
        for call in self.lineage(call_id):
            parts += call.packed_generated, call.packed_prompt
        return parts[::-1]

    def split(self, prompt: Iterable[int]) -> tuple[str | None, Ids]:
        """The call whose tokens are the longest beginning of `prompt`, if there is one, and the rest."""
        self._search = self._search or PromptSearch(self.calls.values())
        return self._search.split(prompt)

    def needed_for(self, trained: Iterable[str]) -> list[Call]:
        """These calls and their ancestors, parents first."""
        needed: dict[str, Call] = {}
        for call_id in trained:
            new = []
            for call in self.lineage(call_id):
                if call.id in needed:
                    break
                new.append(call)
            needed.update((call.id, call) for call in reversed(new))
        return list(needed.values())

    def rows(self, rollout_id: str, reward: float | None, trained: Collection[str] | None = None) -> list[TrainingRow]:
        """A row for each branch of the `trained` calls (default: all), and one per reason that some lack tokens."""
        self._search = None  # It holds the last prompt, and the rollout is likely to be over.
        calls = self.needed_for(self.calls if trained is None else trained)
        sampled = (call.id for call in calls if call.packed_generated.length)
        pending = {call_id for call_id in sampled if trained is None or call_id in trained}
        parents = {call.parent for call in calls}
        rows: list[TrainingRow] = []
        for leaf in (call for call in calls if call.id not in parents):
            path = list(self.lineage(leaf.id))[::-1]
            if own := {call.id for call in path} & pending:
                rows.append(_row(path, own, TrainingRow(rollout_id=rollout_id, branch=len(rows), reward=reward)))
                pending -= own
        reasons = dict.fromkeys(call.untrainable for call in calls if call.untrainable)
        for reason in reasons or ([] if rows else ["the model generated nothing"]):
            rows.append(TrainingRow(rollout_id=rollout_id, branch=len(rows), reward=reward, untrainable=reason))
        return rows


def _row(path: list[Call], own: set[str], row: TrainingRow) -> TrainingRow:
    experts = [call.routed_experts for call in path if call.routed_experts is not None]
    if experts and (len(experts) < len(path) or len({each.shape[1:] for each in experts}) > 1):
        return evolve(row, untrainable=SOME_EXPERTS)
    parts = [part for call in path for part in (call.packed_prompt, call.packed_generated)]
    row.token_ids.extend(unpacked(*parts).tolist())
    for call in path:
        is_own, generated = call.id in own, call.packed_generated.length
        context = call.packed_prompt.length + (0 if is_own else generated)
        start = len(row.token_mask) + context
        row.token_mask.extend([0] * context)
        row.logprobs.extend([0.0] * context)
        if is_own:
            row.token_mask.extend([1] * generated)
            row.logprobs.extend(call.packed_logprobs.tolist())
            spans = call.versions or [Span(0, generated, None)]
            row.weight_version_spans.extend(Span(start + span.start, start + span.end, span.version) for span in spans)
            regenerated = {"cut_regenerate_reason": call.regenerated} if call.regenerated else {}
            row.calls.append({"id": call.id, "start": start, "end": start + generated, **regenerated})
    scales = {call.scale for call in path if call.id in own}
    return evolve(
        row,
        prompt_len=row.calls[0]["start"],
        logprob_scale=scales.pop() if len(scales) == 1 else "mixed",
        routed_experts=RoutedExperts.joined(experts) if experts else None,
        sampling_mask=_sampling_mask([call for call in path if call.id in own], row),
    )


def _sampling_mask(trained: list[Call], row: TrainingRow) -> list[list[int]] | None:
    if not any(call.sampling_mask for call in trained):
        return None
    mask: list[list[int]] = [[] for _ in row.token_ids]
    for call, place in zip(trained, row.calls, strict=True):
        if call.sampling_mask:
            mask[place["start"] : place["end"]] = [candidates.tolist() for candidates in call.sampling_mask]
    return mask
