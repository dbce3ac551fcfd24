"""A model call while it generates.

An engine `begin`s a draft with the prompt's ids, and `extend`s it with each chunk that it samples. `seal` turns it
into the finished `Call`. If the engine cannot prove some tokens, the draft is marked untrainable and keeps none.

Now and then, `cut` gives what is new since the last cut, for the journal to save. Only the first cut has the prompt.
After a kill, a new draft is built from the saved cuts, and the engine goes on from that prefix. Where a prefix cannot
be continued, as under a grammar, it is dropped and `regenerated` says why.

Spans label the sampled tokens with weight versions, since the weights may change in the middle of a call.

A sampling mask comes with its tokens. Routed experts may lag behind them, since servers give those only when a request
ends: what a cut prefix lacks comes with the request that continues it.
"""

from array import array
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import islice, product, takewhile
from typing import Any

from attrs import frozen

from gym_core import chat, items
from gym_core.capture.call import (
    Call,
    Finish,
    Logprobs,
    Scale,
    Span,
    Version,
    checked_logprobs,
    checked_mask,
    checked_version,
    covers,
    mask_fault,
)
from gym_core.capture.experts import RoutedExperts
from gym_core.capture.packed_ids import NO_TOKENS, Ids, PackedIds, checked_ids, packed_ids
from gym_core.capture.prompt import Prompt
from gym_core.capture.tree import SOME_EXPERTS, CallTree
from gym_core.conversation import Conversation
from gym_core.errors import InputError
from gym_core.identity import digest
from gym_core.items import Item

NO_IDS = "the engine gave no token ids"

_CONSTRAINTS = (
    *("guided_choice", "guided_grammar", "guided_json", "guided_regex", "guided_whitespace_pattern"),
    *("structural_tag", "structured_outputs", "regex", "ebnf"),
    *("presence_penalty", "frequency_penalty"),  # They count generated tokens only, and a prefix returns as prompt.
)


@frozen
class Parent:
    """The earlier call whose request and reply a conversation begins with."""

    call: Call
    length: int
    """How many items of the conversation that covers."""


class Draft:
    def __init__(self, tree: CallTree | None = None, parent: Parent | None = None, cuts: Sequence[Call] = ()) -> None:
        self.parent = None if parent and parent.call.untrainable else parent
        """The call whose tokens the prompt may begin with."""
        self.regenerated = cuts[0].regenerated if cuts else None
        self.version: int | None = None
        """The trainer's word on the weights in use, which stands above the engine's."""
        self.is_required = False
        """Whether the run is for training, so that a model which can never give tokens for the call stops it."""
        self.envelope: str | None = None
        """The `envelope_digest` of its request, if that is known already."""
        self.is_always_named = False
        """Whether later calls must be able to find it even if neither it nor any call before it has tokens."""
        self._follows = parent.call.id if parent else None
        self._tree = tree or CallTree()
        self._clear()
        if cuts:
            self.begin(cuts[0].packed_prompt, parent=cuts[0].parent, scale=cuts[0].scale)
            for cut in cuts:
                self.extend(cut.generated, cut.logprobs, finish=cut.finish, sampling_mask=cut.sampling_mask)
                if cut.routed_experts:
                    self._keep_experts(cut.routed_experts)
                self.relabel(len(self.generated) - len(cut.generated), cut.versions)
            self.inherited = self._cut_at = len(self.generated)
            self.cuts = len(cuts)
            self._cut_experts = len(self._experts)
            self._cut_finish: Finish | None = self.finish

    def _clear(self) -> None:
        self.generated: Ids = array("I")
        self.finish: Finish | None = None
        self.untrainable: str | None = None
        self.scale: Scale | None = None
        """None until the draft has begun."""
        self.inherited = 0
        """How many of the generated tokens came from cuts."""
        self.cuts = 0
        self._parent_id: str | None = None
        self._prompt = NO_TOKENS
        self._logprobs: Logprobs = array("d")
        self._spans: list[Span] = []
        self._mask: list[Ids] = []
        self._experts: list[RoutedExperts] = []
        self._routed = 0
        self._cut_at = self._cut_experts = 0
        self._cut_finish = None

    def begin(self, prompt: Iterable[int] | PackedIds, *, parent: str | None, scale: Scale) -> None:
        """Start from the tokens of the call `parent`, followed by `prompt`."""
        self._prompt = packed_ids(prompt)
        self._parent_id = parent
        self.scale = scale

    def drop_prefix_unless_continuable(self, params: Mapping[str, Any], scale: Scale) -> None:
        if not self.generated or self.finish:
            return
        if reason := cut_regenerate_reason(params) or (None if self.scale == scale else "logprob_scale"):
            self._clear()
            self.regenerated = reason

    def interrupt(self) -> None:
        """The engine's call was broken off, and will be made again. Tokens that cannot be proved are not kept."""
        if self.untrainable:
            self._clear()

    def mark_untrainable(self, reason: str) -> None:
        """The call's tokens cannot be proved. The first reason stands."""
        self.untrainable = self.untrainable or reason

    @property
    def first_prompt_length(self) -> int:
        """Of the call that began this branch."""
        earlier = list(self._tree.lineage(self._parent_id))
        return (earlier[-1].packed_prompt if earlier else self._prompt).length

    def prompt_ids(self) -> Prompt:
        return Prompt([*self._tree.parts_up_to(self._parent_id), self._prompt])

    def extend(
        self,
        ids: Iterable[int],
        logprobs: Iterable[float],
        version: Version = None,
        finish: Finish | None = None,
        *,
        sampling_mask: Iterable[Iterable[int]] | None = None,
    ) -> None:
        """Add sampled tokens. Bad values raise `InputError` and add nothing."""
        ids, logprobs = checked_ids(ids), checked_logprobs(logprobs)
        if len(ids) != len(logprobs):
            raise InputError(f"{len(ids)} token ids came with {len(logprobs)} logprobs.")
        version = checked_version(version if self.version is None else self.version)
        start = len(self.generated)
        if sampling_mask is not None or self._mask:
            mask = checked_mask(() if sampling_mask is None else sampling_mask)
            if fault := mask_fault(mask, ids):
                raise InputError(f"There came {fault}.")
            if mask and len(self._mask) != start:
                raise InputError("A sampling mask came for only the later tokens of a reply.")
            self._mask += mask
        self.generated += ids
        self._logprobs += logprobs
        self._label(Span(start, len(self.generated), version))
        self.finish = finish

    @property
    def has_experts(self) -> bool:
        return bool(self._experts)

    @property
    def unrouted(self) -> int:
        """How many tokens before the newest still lack their experts."""
        fed = self._prompt.length + len(self.generated) - (0 if self._parent_id else 1)
        return fed - self._routed

    def add_experts(self, experts: RoutedExperts) -> None:
        """Those that are lacking, or those of the whole sequence. Any other number may be out of step."""
        if len(experts) != self.unrouted:
            whole = len(self.prompt_ids()) + len(self.generated) - 1
            if len(experts) != whole:
                raise InputError(
                    f"Routed experts came for {len(experts)} tokens, not for the {self.unrouted} that lacked them "
                    f"or for all {whole}."
                )
        if self._experts and experts.shape[1:] != self._experts[0].shape[1:]:
            raise InputError("The routed experts changed their shape within a reply.")
        if self.unrouted:
            self._keep_experts(experts[-self.unrouted :])

    def _keep_experts(self, experts: RoutedExperts) -> None:
        self._experts.append(experts)
        self._routed += len(experts)

    def relabel(self, start: int, spans: Sequence[Span]) -> None:
        """Take the engine's own word on the versions of the tokens from `start` on, if it covers just those."""
        if not spans:
            return
        count = len(self.generated) - start
        spans = [span._replace(end=min(span.end, count)) for span in spans if span.start < min(span.end, count)]
        if spans and covers(spans, count) and self.version is None:
            saved = _between(self._spans, 0, self._cut_at)
            self._spans = _between(self._spans, 0, start)
            for span in spans:
                self._label(Span(start + span.start, start + span.end, span.version))
            if saved != _between(self._spans, 0, self._cut_at):
                # The next cut replaces those that have the old labels.
                self.cuts = self._cut_at = self._cut_experts = 0

    def cut(self) -> Call | None:
        """What is new since the last cut, if anything."""
        start = self._cut_at
        if self.untrainable or self.scale is None or (start == len(self.generated) and self.finish == self._cut_finish):
            return None
        is_first = not self.cuts
        self.cuts += 1
        self._cut_at = len(self.generated)
        self._cut_finish = self.finish
        experts = self._experts[self._cut_experts :]
        self._cut_experts = len(self._experts)
        return Call(
            "cut",
            self._parent_id if is_first else None,
            self._prompt if is_first else (),
            self.generated[start:],
            self._logprobs[start:],
            _between(self._spans, start, len(self.generated)),
            self.scale,
            finish=self.finish,
            regenerated=self.regenerated,
            routed_experts=RoutedExperts.joined(experts) if experts else None,
            sampling_mask=self._mask[start:] or None,
        )

    def seal(
        self, call_id: str, request: Conversation, params: Mapping[str, Any], output: Sequence[Any]
    ) -> Call | None:
        """The finished call, or None if it sampled nothing."""
        if not (self.generated or output):
            return None
        if self._experts and self.unrouted:
            self.mark_untrainable(SOME_EXPERTS)
        has_tokens = not self.untrainable and self.scale is not None and len(self.generated) > 0
        ending = None
        # With no output, the same request again would look like its continuation.
        if output and (has_tokens or self._follows or self.is_always_named):
            ending = (self.envelope or envelope_digest(params)) + request.digest_with_reply(output)
        if not has_tokens:
            return Call(call_id, untrainable=self.untrainable or NO_IDS, follows=self._follows, ending=ending)
        assert self.scale
        return Call(
            *(call_id, self._parent_id, self._prompt, self.generated, self._logprobs, self._spans, self.scale),
            finish=self.finish,
            regenerated=self.regenerated,
            follows=None if self._parent_id else self._follows,
            request_length=len(request),
            ending=ending,
            routed_experts=RoutedExperts.joined(self._experts) if self._experts else None,
            sampling_mask=self._mask or None,
        )

    def _label(self, span: Span) -> None:
        if self._spans and self._spans[-1].version == span.version:
            self._spans[-1] = self._spans[-1]._replace(end=span.end)
        elif span.end > span.start:
            self._spans.append(span)


def find_parent(
    tree: CallTree, conversation: Conversation, envelope: str, *preferences: Container[str]
) -> Parent | None:
    """The latest call that the conversation continues. It costs time in proportion to what was added since.

    Of two replies with one text either will do: the engine is sent the chosen one's tokens, which makes them true.
    """
    if not tree.has_endings:
        return None
    for length, beginning in conversation.prefixes():
        if candidates := tree.ending_with(envelope + beginning):
            for allowed, call in product(preferences, candidates):
                if call.id in allowed:
                    return Parent(call, length)
    return None


def omits_reasoning(conversation: Conversation, output_after: Callable[[str], Sequence[Item]]) -> bool:
    """Whether a client has left the reasoning of the model's last turn out of the conversation that it sends back.

    `output_after` gives the reply to the conversation with a digest.
    """
    since = sum(1 for _ in takewhile(lambda item: not items.is_model_output(item), reversed(conversation)))
    turn = list(takewhile(items.is_model_output, islice(reversed(conversation), since, None)))
    if not turn or _has_reasoning(turn):
        return False
    _, asked = next(islice(conversation.prefixes(), since + len(turn), None), (0, ""))
    return _has_reasoning(output_after(asked))


def _has_reasoning(output: Iterable[Item]) -> bool:
    return any(items.kind_of(item) == "reasoning" and items.reasoning_text(item) for item in output)


def cut_regenerate_reason(params: Mapping[str, Any]) -> str | None:
    """Why a prefix of this request cannot be continued: an engine would start its constraint afresh after it."""
    body = chat.params_to_chat(params)
    choice, wanted = body.get("tool_choice"), body.get("response_format")
    if choice not in (None, "auto", "none"):
        return f"tool_choice:{choice if isinstance(choice, str) else 'constrained'}"
    if wanted is not None and wanted.get("type") != "text":
        return f"response_format:{wanted.get('type') or 'unknown'}"
    for name in filter(body.__contains__, _CONSTRAINTS):
        if body[name] is not None:
            return name
    return None


def envelope_digest(params: Mapping[str, Any]) -> str:
    """Stands for all that a template renders besides the conversation."""
    options = params.get(chat.EXTRA, {}).get("chat_template_kwargs")
    return digest(params.get("instructions"), params.get("tools") or None, params.get("reasoning"), options)[:16]


def _between(spans: Iterable[Span], start: int, end: int) -> list[Span]:
    """The parts of `spans` within `start` to `end`, counted from `start`."""
    clipped = (Span(max(span.start, start) - start, min(span.end, end) - start, span.version) for span in spans)
    return [span for span in clipped if span.end > span.start]
