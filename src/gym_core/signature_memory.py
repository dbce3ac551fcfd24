"""Puts signatures back on the tool calls of a client that has dropped them.

Most harnesses rebuild a history from the fields that they know, and the Messages API has no place for others.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from gym_core import items, strict_json
from gym_core.conversation import Conversation
from gym_core.identity import digest
from gym_core.items import Item
from gym_core.signatures import NAMES, OF_CALL, OF_MESSAGE

_MAX_BYTES = 128 << 20
_BYTES_OF_AN_ENTRY = 300


class SignatureMemory:
    """Holds those of the calls that were last seen, up to a limit."""

    def __init__(self) -> None:
        self._saved: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0

    def note(self, rollout_id: str, prompt: Conversation, output: Sequence[Item]) -> None:
        of_turn = {name: item[name] for item in output for name in (NAMES, OF_MESSAGE) if name in item}
        if not of_turn and not any(OF_CALL in item for item in output):
            return
        keys = list(_keys(rollout_id, [*prompt, *output]))[len(prompt) :]
        for key, item in zip(keys, output, strict=True):
            if key:
                own = {OF_CALL: item[OF_CALL]} if OF_CALL in item else {}
                self._forget(key)
                self._saved[key] = strict_json.dumps(of_turn | own)
                self._bytes += len(self._saved[key]) + _BYTES_OF_AN_ENTRY
                of_turn = {}  # Its first call holds them.
        while self._bytes > _MAX_BYTES:
            self._forget(next(iter(self._saved)))

    def restored(self, rollout_id: str, conversation: Conversation) -> Conversation:
        """The same conversation by its digest, with what was noted."""
        if not self._saved:
            return conversation
        given = list(conversation)
        copies = [dict(item) for item in given]
        keyed = zip(_keys(rollout_id, given), copies, strict=True)
        for _, run in groupby(keyed, lambda pair: items.is_model_output(pair[1])):
            self._restore_turn(list(run))
        return conversation if copies == given else Conversation(copies)

    def _restore_turn(self, turn: list[tuple[str, Item]]) -> None:
        for key, call in turn:
            if key not in self._saved:
                continue
            self._saved.move_to_end(key)
            fields = strict_json.loads(self._saved[key])
            names = fields.pop(NAMES, None)
            call.update(fields)
            for _, item in turn:
                if names and item.get("type") == "reasoning":
                    item[NAMES] = names

    def _forget(self, key: str) -> None:
        if key in self._saved:
            self._bytes -= len(self._saved.pop(key)) + _BYTES_OF_AN_ENTRY


def _keys(rollout_id: str, conversation: Iterable[Item]) -> Iterator[str]:
    """One for each item, and empty unless that is a call. Some providers use a call's id again in each turn."""
    seen: Counter[str] = Counter()
    for item in conversation:
        if item.get("type") != "function_call":
            yield ""
            continue
        call = digest(rollout_id, items.meaning_of(item))
        seen[call] += 1
        yield f"{call}/{seen[call]}"
