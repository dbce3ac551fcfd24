"""Telling the user that one conversation gives several training rows."""

import logging
from collections.abc import Callable, Iterable, Sequence

from attrs import define

from gym_core import Call, Conversation
from gym_core.capture.draft import omits_reasoning
from gym_core.items import Item

_log = logging.getLogger(__name__)


@define
class BranchWarning:
    _is_given: bool = False

    def give_if_due(self, rollout_id: str, calls: Iterable[Call]) -> None:
        """Once. Calls that an agent makes side by side are branches by design, and follow no other."""
        if self._is_given:
            return
        with_tokens = {call.id: call for call in calls if not call.untrainable}
        if breaks := sum(call.follows in with_tokens for call in with_tokens.values()):
            self._is_given = True
            _log.warning(
                "Rollout %s branches: in %d of its %d turns the prompt does not extend the tokens of the turn before, "
                "so each of those begins a new training row that repeats the history. If the chat template drops "
                'earlier reasoning, --keep-reasoning or sampling={"keep_reasoning": True} makes it one row.',
                *(rollout_id, breaks, len(with_tokens)),
            )


@define
class OmissionWarning:
    """Such a turn follows no call that we know, so `BranchWarning` would take it for a branch by design."""

    _is_given: bool = False

    def give_if_due(
        self, rollout_id: str, conversation: Conversation, output_after: Callable[[str], Sequence[Item]]
    ) -> None:
        """Once."""
        if not self._is_given and omits_reasoning(conversation, output_after):
            self._is_given = True
            _log.warning(
                "Rollout %s branches: its client does not send the model's reasoning back, so each turn begins a new "
                "training row that repeats the history. Have the client return each reply whole, with its "
                "reasoning_content, reasoning items or thinking blocks, or turn reasoning off.",
                rollout_id,
            )
