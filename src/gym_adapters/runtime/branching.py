"""Telling the user that one conversation gives several training rows."""

import logging
from collections.abc import Iterable

from attrs import define

from gym_core import Call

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
