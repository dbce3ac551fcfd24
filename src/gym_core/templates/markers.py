"""Keeps a template's control markers from being read in users' text.

A tokenizer turns `<|im_end|>` into one control token wherever it stands, so a web page could end its own message.
Before rendering, each marker in a message gets a `SEAM` after its first character. The rendering is then tokenised
piece by piece, without the seams, and no piece holds the whole marker.
"""

import re
from collections.abc import Iterable
from typing import Any

SEAM = "q7ZxJ2vKw9Ym"
"""Letters and digits, which no template's filter changes."""

MARKER_SHAPE = r"<[^<>]{1,80}>|\[[^\[\]]{1,80}\]"


class Markers:
    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = {marker for marker in markers if len(marker.strip()) > 1} | {SEAM}
        # Vocabularies have thousands of markers, and a pattern that lists them all would be slow.
        odd = [marker for marker in self._markers if not re.fullmatch(MARKER_SHAPE, marker)]
        self._starts = ["<", "[", *odd]
        self._candidate = re.compile(f"(?=({'|'.join([*map(re.escape, odd), MARKER_SHAPE])})).", re.DOTALL)

    def with_seams(self, value: Any) -> Any:
        """Of text, or of all the text in a JSON value."""
        if isinstance(value, str):
            if not any(map(value.__contains__, self._starts)):  # Far quicker than the pattern.
                return value
            return self._candidate.sub(lambda found: found[0] + SEAM if found[1] in self._markers else found[0], value)
        if isinstance(value, dict):
            return {self.with_seams(key): self.with_seams(each) for key, each in value.items()}
        return [self.with_seams(each) for each in value] if isinstance(value, list) else value
