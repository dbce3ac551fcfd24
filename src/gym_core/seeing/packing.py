"""The report's rollouts, as data for its script.

A small index has what the list and its filters need. The transcripts are compressed in chunks, so that the browser
unpacks only those that are looked at or searched. Each image is stored once, apart from them.
"""

import base64
import zlib
from collections.abc import Iterator
from typing import Any

from attrs import define, field

from gym_core import strict_json
from gym_core.rollout.results import flattened
from gym_core.seeing.entries import Image, as_text
from gym_core.seeing.rollout_view import RolloutView
from gym_core.strict_json import JsonObject

_CHUNK_BYTES = 2**20
_MOST_FIELD_NAMES = 200
_LONGEST_FIELD_VALUE = 120
_PREVIEW_CHARACTERS = 90


@define
class PackedRollouts:
    _index: list[JsonObject] = field(factory=list)
    _field_names: set[str] = field(factory=set)
    _images: dict[str, int] = field(factory=dict)
    _chunks: list[str] = field(factory=list)
    _pending: list[bytes] = field(factory=list)
    _pending_bytes: int = 0

    def add(self, view: RolloutView, **more: Any) -> None:
        """`more` goes into its entry of the index."""
        entry = {
            "id": view.id,
            "task": view.task,
            "index": view.index,
            "status": view.status,
            "reward": view.reward,
            "turns": len(view.turns),
            "tokens": view.response["usage"].get("output_tokens", 0),
            "truncated": view.response.truncated,
            "parent": view.parent,
            "preview": _preview_of(view),
            "fields": self._fields_to_filter(view),
            "chunk": len(self._chunks),
            "at": len(self._pending),
        }
        self._index.append(entry | more)
        text = strict_json.dumps(view.to_json(self._number_of))
        self._pending.append(text)
        self._pending_bytes += len(text)
        if self._pending_bytes > _CHUNK_BYTES:
            self._pack()

    def elements(self, failure_groups: list[JsonObject]) -> Iterator[str]:
        if self._pending:
            self._pack()
        index = {"rollouts": self._index, "failure_groups": failure_groups}
        yield _element("index", _packed(strict_json.dumps(index)))
        yield from self._chunks
        yield from (_element(f"image-{number}", url) for url, number in self._images.items())

    def _fields_to_filter(self, view: RolloutView) -> dict[str, str]:
        """The plain, short values. The search finds the others."""
        found = {}
        for outer, whole in view.fields.items():
            for name, value in flattened(outer, whole):
                text = as_text(value)
                has_room = name in self._field_names or len(self._field_names) < _MOST_FIELD_NAMES
                if has_room and len(text) <= _LONGEST_FIELD_VALUE and "\n" not in text:
                    self._field_names.add(name)
                    found[name] = text
        return found

    def _number_of(self, image: Image) -> int:
        return self._images.setdefault(image.url, len(self._images))

    def _pack(self) -> None:
        self._chunks.append(_element(f"chunk-{len(self._chunks)}", _packed(b"[%b]" % b",".join(self._pending))))
        self._pending, self._pending_bytes = [], 0


def _preview_of(view: RolloutView) -> str:
    """The beginning of what the model was last asked before its first reply."""
    asked = [entry for entry in view.entries.listed if entry.turn is None and entry.kind == "prompt"]
    texts = [part for entry in asked for part in entry.parts if isinstance(part, str)]
    return " ".join(texts[-1][: 4 * _PREVIEW_CHARACTERS].split())[:_PREVIEW_CHARACTERS] if texts else ""


def _packed(content: bytes) -> str:
    return base64.b64encode(zlib.compress(content)).decode()


def _element(name: str, content: str) -> str:
    assert "<" not in content
    return f'<script type="text/plain" id="{name}">{content}</script>\n'
