"""How a journal stores a reply or a state: after the position of the step that it came from.

Where a history is kept, that has the body, and the journal's own record is only the position.
"""

import struct
from typing import NamedTuple, Self

_POSITION = struct.Struct("<I")


class Positioned(NamedTuple):
    position: int
    body: bytes = b""

    def to_bytes(self) -> bytes:
        return _POSITION.pack(self.position) + self.body

    @classmethod
    def from_bytes(cls, record: bytes) -> Self:
        return cls(_POSITION.unpack_from(record)[0], record[_POSITION.size :])
