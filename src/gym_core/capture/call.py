"""One model call's tokens: only what it added to its parent's, checked when made and packed without loss."""

import math
import struct
import sys
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, Self, SupportsIndex, TypeAlias

from attrs import field, fields, frozen

from gym_core import strict_json
from gym_core.errors import InputError

Ids: TypeAlias = "array[int]"
Logprobs: TypeAlias = "array[float]"
Version = int | str | None
Scale = Literal["raw", "tempered"]
Finish = Literal["stop", "length", "stop_string"]

_ROUNDING_ABOVE_ZERO = 1e-3
_SIZES = struct.Struct("<IIIBB")  # Header bytes, prompt ids, generated ids, bytes per id, bytes per logprob.
_ARRAYS = ("prompt", "generated", "logprobs")


class Span(NamedTuple):
    """Tokens `start` to `end`, exclusive, were sampled by these weights. None means that the engine did not say."""

    start: int
    end: int
    version: Version


def checked_ids(ids: Iterable[int]) -> Ids:
    try:
        if not isinstance(ids, list | bytes | bytearray):
            return array("I", ids)
        checked = array("I")
        checked.fromlist(ids if isinstance(ids, list) else list(ids))  # Almost twice as quick as the constructor.
        return checked
    except (TypeError, OverflowError) as error:
        raise InputError(f"Token ids are whole numbers from 0 to 2**32 - 1: {error}.") from None


def checked_logprobs(logprobs: Iterable[float]) -> Logprobs:
    try:
        checked = array("d", logprobs)
    except (TypeError, OverflowError) as error:
        raise InputError(f"Logprobs are numbers: {error}.") from None
    if checked and not (math.isfinite(sum(checked)) and max(checked) <= _ROUNDING_ABOVE_ZERO):
        raise InputError("Logprobs are finite and at most 0. Check that the engine sends logprobs, not logits.")
    return checked


def checked_version(version: object) -> Version:
    if version is None or isinstance(version, str):
        return version
    if not isinstance(version, SupportsIndex):  # NumPy's integers are.
        raise InputError(f"A weight version is a whole number, a string or None, not {version!r:.60}.")
    return version.__index__()


def _spans(spans: Iterable[Iterable[Any]]) -> tuple[Span, ...]:
    try:
        return tuple(Span(start, end, checked_version(version)) for start, end, version in spans)
    except (TypeError, ValueError) as error:
        raise InputError(f"versions must be a list of (start, end, version): {error}") from None


@frozen
class Call:
    """The model saw its parent's tokens followed by `prompt`, and sampled `generated`."""

    id: str
    parent: str | None = None
    prompt: Ids = field(default=(), converter=checked_ids)
    generated: Ids = field(default=(), converter=checked_ids)
    logprobs: Logprobs = field(default=(), converter=checked_logprobs)
    versions: tuple[Span, ...] = field(default=(), converter=_spans)
    """They cover `generated` in order, or are left out."""
    scale: Scale = "raw"
    """Whether the logprobs are from before or after the temperature was applied."""
    untrainable: str | None = None
    """Why the call's tokens are not known. It then has none."""
    finish: Finish | None = None
    regenerated: str | None = None
    """Why a saved prefix of it could not be continued."""
    follows: str | None = None
    """The call whose conversation it continues, where its tokens do not continue that call's."""
    request_length: int = 0
    ending: str | None = None
    """Names the conversation up to and with its reply. A request that begins so continues this call."""

    def __attrs_post_init__(self) -> None:
        if fault := self._fault():
            raise InputError(f"Call {self.id!r:.80} {fault}.")

    def _fault(self) -> str | None:
        if not (isinstance(self.id, str) and self.id):
            return "needs a string as its id"
        if len(self.logprobs) != len(self.generated):
            return f"has {len(self.generated)} generated ids but {len(self.logprobs)} logprobs"
        if self.scale not in ("raw", "tempered"):
            return f"has the scale {self.scale!r}, which is neither 'raw' nor 'tempered'"
        if self.untrainable and (self.prompt or self.generated or self.parent):
            return "is untrainable, so it can have no tokens and no parent"
        if self.versions and not covers(self.versions, len(self.generated)):
            return f"has version spans that do not cover its {len(self.generated)} generated ids in order"
        return None

    def pack(self) -> bytes:
        """Ids take only the bytes that the largest needs, and logprobs four each if that loses nothing."""
        header = {name: value for name, default in _HEADER.items() if (value := getattr(self, name)) != default}
        if self.versions:
            header["versions"] = list(map(list, self.versions))
        described = strict_json.dumps(header)
        if not (self.prompt or self.generated):
            return _SIZES.pack(len(described), 0, 0, 0, 4) + described
        ids = _little_endian(self.prompt + self.generated).tobytes()
        planes = [ids[byte::4] for byte in range(4)]
        while planes and planes[-1] == bytes(len(planes[-1])):
            planes.pop()
        narrow = array("f", self.logprobs)
        logprobs = _little_endian(narrow if array("d", narrow) == self.logprobs else self.logprobs)
        sizes = _SIZES.pack(len(described), len(self.prompt), len(self.generated), len(planes), logprobs.itemsize)
        return b"".join([sizes, described, *planes, logprobs.tobytes()])

    @classmethod
    def unpack(cls, packed: bytes) -> Iterator[Self]:
        """The calls in `packed`, which holds any number of them end to end."""
        at = 0

        def take(size: int) -> bytes:
            nonlocal at
            at += size
            return packed[at - size : at]

        while at < len(packed):
            header_size, prompt, generated, planes, width = _SIZES.unpack(take(_SIZES.size))
            header = strict_json.loads(take(header_size))
            whole = bytearray(4 * (prompt + generated))
            for byte in range(planes):
                whole[byte::4] = take(prompt + generated)
            ids = _little_endian(array("I", whole))
            logprobs = _little_endian(array("f" if width == 4 else "d", take(generated * width)))
            yield cls(prompt=ids[:prompt], generated=ids[prompt:], logprobs=logprobs, **header)


_HEADER = {each.name: each.default for each in fields(Call) if each.name not in _ARRAYS}


def covers(spans: Iterable[Span], length: int) -> bool:
    reached = 0
    for start, end, _ in spans:
        if start != reached or type(end) is not int or end <= start:
            return False
        reached = end
    return reached == length


def _little_endian(values: "array[Any]") -> "array[Any]":
    if sys.byteorder == "big":
        values = values[:]
        values.byteswap()
    return values
