"""A conversation as the entries that a person reads. It takes anyone's items, and shows an unknown one as its JSON."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from attrs import define, field, frozen

from gym_core import chat, items, strict_json
from gym_core.items import Item
from gym_core.rollout.unfinished import BY_AGENT
from gym_core.strict_json import JsonObject

Kind = Literal["instructions", "prompt", "reasoning", "reply", "call", "output", "files", "other"]

_IMAGE = re.compile(r"data:image/[a-zA-Z0-9.+-]{1,40};base64,[A-Za-z0-9+/=]+")
_OUR_ID = re.compile(r"[a-z_]+_([0-9a-f]{20})\d{1,3}|(?:msg_)?resp_([0-9a-f]{20})[0-9a-f]{12}")
"""A response's id and those of its items share 20 digits."""


@frozen
class Image:
    url: str
    """A data URL of letters, digits and a few signs. An image at any other address is shown as that address."""


Part = str | Image


@define
class Entry:
    kind: Kind
    label: str
    parts: list[Part]
    turn: int | None = None
    """The reply of the model that it belongs to or follows, from 0. None before the first."""
    is_model: bool = False


@define
class Turn:
    """One reply of the model."""

    name: str | None
    """What its ids have in common, if they are ours."""
    seat: str | None = None
    reward: float | None = None
    tokens: int | None = None
    """With `versions`, from its training row."""
    versions: list[int | str | None] = field(factory=list)

    def notes(self) -> list[str]:
        found = [] if self.seat is None else [f"seat {self.seat}"]
        if self.reward is not None:
            found.append(f"turn reward {self.reward:.12g}")
        if self.tokens is not None:
            found.append(f"{self.tokens:,} trained token{'' if self.tokens == 1 else 's'}")
        if known := [str(version) for version in self.versions if version is not None]:
            found.append(f"weight version {', '.join(known)}")
        return found


@define
class Entries:
    """Give it the prompt, then the output, and then the records of files."""

    listed: list[Entry] = field(factory=list)
    turns: list[Turn] = field(factory=list)
    _tools: dict[str, str] = field(factory=dict)
    """By the id of the call."""
    _outputs: list[tuple[str, Entry]] = field(factory=list)

    def add_prompt(self, instructions: Any, given: Any) -> None:
        if instructions:
            self.listed.append(Entry("instructions", "instructions", parts_of(instructions)))
        self.listed += map(self._entry_of, items_in(given))

    def add_output(self, output: Any) -> None:
        is_in_reply = False
        for item in items_in(output):
            entry = self._entry_of(item)
            entry.is_model = items.is_model_output(item) and not item.get(BY_AGENT)
            name = name_in(item.get("id"))
            if entry.is_model and not (is_in_reply and name in (None, self.turns[-1].name)):
                self.turns.append(Turn(name))
            # A hosted tool, such as a web search, is an item of an unknown kind within a reply.
            is_in_reply = entry.is_model or (is_in_reply and entry.kind == "other")
            entry.turn = len(self.turns) - 1 if self.turns else None
            self.listed.append(entry)

    def add_files(self, records: Iterable[JsonObject]) -> None:
        """Each follows its call's output, or else its turn, or else everything."""
        counts = Counter(call_id for call_id, _ in self._outputs)
        outputs = {call_id: entry for call_id, entry in self._outputs if counts[call_id] == 1}
        ends = {self.turns[entry.turn].name: entry for entry in self.listed if entry.turn is not None}
        following: dict[int | None, list[Entry]] = {}
        for record in records:
            anchor = outputs.get(str(record.get("call_id"))) or ends.get(name_in(record.get("turn")) or "")
            label = f"files changed by {record.get('tool') or 'the move'}"
            turn = anchor.turn if anchor else len(self.turns) - 1 if self.turns else None
            following.setdefault(id(anchor) if anchor else None, []).append(
                Entry("files", label, [_files_text(record)], turn)
            )
        placed = [each for entry in self.listed for each in (entry, *following.get(id(entry), ()))]
        self.listed = placed + following.get(None, [])

    def turns_for(self, ids: Sequence[Any], *, are_all: bool) -> list[Turn | None]:
        """The turn of each of these responses. Where the ids do not tell, a whole list is matched by order."""
        by_name = {turn.name: turn for turn in self.turns if turn.name}
        found = [by_name.get(name_in(each) or "") for each in ids]
        if not any(found) and are_all and len(ids) == len(self.turns):
            return list(self.turns)
        return found

    def _entry_of(self, item: Item) -> Entry:
        call_id = str(item.get("call_id"))
        match items.kind_of(item):
            case "message":
                role, name = str(item.get("role")), item.get("name")
                kind: Kind = "reply" if role == "assistant" else "prompt"
                kind = "instructions" if role in ("system", "developer") else kind
                return Entry(kind, f"{role} ({name})" if name else role, parts_of(item.get("content")))
            case "reasoning":
                texts = _parts_or_none(item.get("content")) + _parts_or_none(item.get("summary"))
                hidden: list[Part] = ["[encrypted by the provider]"] if item.get("encrypted_content") else []
                return Entry("reasoning", "reasoning", list(dict.fromkeys(texts)) or hidden)
            case "function_call":
                self._tools[call_id] = tool = str(item.get("name"))
                label = f"the agent calls {tool}" if item.get(BY_AGENT) else f"calls {tool}"
                return Entry("call", label, _arguments_in(item.get("arguments")))
            case "function_call_output":
                entry = Entry("output", f"output of {self._tools.get(call_id, 'a tool')}", parts_of(item.get("output")))
                self._outputs.append((call_id, entry))
                return entry
            case other:
                return Entry("other", str(other or "item"), [as_text(item)])


def name_in(identifier: Any) -> str | None:
    found = _OUR_ID.fullmatch(identifier) if isinstance(identifier, str) else None
    return found[1] or found[2] if found else None


def parts_of(content: Any) -> list[Part]:
    if isinstance(content, list):
        return list(map(_part_of, content))
    return [] if content is None else [as_text(content)]


def part_of_value(value: Any) -> Part:
    """A field's value."""
    return Image(value) if isinstance(value, str) and _IMAGE.fullmatch(value) else as_text(value)


def as_text(value: Any) -> str:
    """A string as it is, and any other value as JSON that is laid out if it is long."""
    if isinstance(value, str):
        return value
    text = strict_json.dumps(value).decode()
    is_flat_list = isinstance(value, list) and not any(isinstance(each, dict | list | str) for each in value)
    return text if len(text) <= 80 or is_flat_list else json.dumps(value, indent=2, ensure_ascii=False)


def _arguments_in(given: Any) -> list[Part]:
    """As the model wrote them, unless one has several lines, such as a script, which JSON would put on one."""
    parsed = items.parsed_arguments(given)
    if not (isinstance(parsed, dict) and any(isinstance(each, str) and "\n" in each for each in parsed.values())):
        return parts_of(given)
    texts = {name: as_text(value) for name, value in parsed.items()}
    return [f"{name}:\n{text}" if "\n" in text else f"{name}: {text}" for name, text in texts.items()]


def _parts_or_none(content: Any) -> list[Part]:
    return [part for part in parts_of(content) if part]


def _part_of(part: Any) -> Part:
    match part:
        case {"text": str(text)} if items.is_text_part(part):
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return f"[refusal] {text}"
        case {"image_url": str(url)} | {"image_url": {"url": str(url)}}:
            return Image(url) if _IMAGE.fullmatch(url) else f"[an image that is not loaded: {url}]"
    return as_text(part)


def items_in(given: Any) -> list[Item]:
    """Of an input or an output of any shape."""
    found: list[Item] = []
    for each in given if isinstance(given, list) else [given] if given else []:
        if not isinstance(each, dict):
            found.append(items.user_message(as_text(each)))
            continue
        try:
            found += chat.items_from_message(each)
        except (TypeError, ValueError, LookupError, AttributeError):  # It only resembles a Chat message.
            found.append({"type": "item", "item": each})
    return found


def _files_text(record: JsonObject) -> str:
    written, removed = record.get("written", {}), record.get("removed", [])
    if not (isinstance(written, dict) and isinstance(removed, list)):
        return as_text(record)
    lines = [f"wrote    {path}  ({size} B)" for path, size in written.items()]
    lines += [f"removed  {path}" for path in removed]
    if record.get("more"):
        lines.append(f"and {record['more']} more")
    return "\n".join(lines)
