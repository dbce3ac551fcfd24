"""A state that is too large to save whole with each step, such as a sandbox's files, is saved in named parts.

A step gives only the parts that it changed, and they go into the same write as its reply. A part's name is its slot in
the journal. One under `SHARED` is named by the digest of its content, which the store keeps once for all rollouts.
"""

import base64
import hashlib
from collections.abc import Mapping

OWN, SHARED = "part/", "shared/"

Parts = Mapping[str, bytes]
ChangedParts = Mapping[str, bytes | None]
"""None removes a part."""


def is_part(slot: str) -> bool:
    return slot.startswith((OWN, SHARED))


def shared_name(content: bytes) -> str:
    return SHARED + hashlib.sha256(content).hexdigest()


def own_and_shared(parts: Parts) -> tuple[dict[str, bytes], dict[str, bytes]]:
    shared = {name: content for name, content in parts.items() if name.startswith(SHARED)}
    return {name: content for name, content in parts.items() if name not in shared}, shared


def update(parts: dict[str, bytes], changed: ChangedParts) -> None:
    for name, content in changed.items():
        if content is None:
            parts.pop(name, None)
        else:
            parts[name] = content


def to_json(changed: ChangedParts) -> dict[str, str | None]:
    return {name: None if content is None else base64.b64encode(content).decode() for name, content in changed.items()}


def from_json(encoded: Mapping[str, str | None]) -> ChangedParts:
    return {name: None if text is None else base64.b64decode(text) for name, text in encoded.items()}


def whole_from_json(encoded: Mapping[str, str]) -> dict[str, bytes]:
    return {name: base64.b64decode(text) for name, text in encoded.items()}
