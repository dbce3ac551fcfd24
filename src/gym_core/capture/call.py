"""One model call's tokens: only what it added to its parent's, checked when made and packed without loss."""

import math
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, Self, SupportsIndex, TypeAlias

from attrs import converters, field, fields, frozen

from gym_core import strict_json
from gym_core.capture.experts import WIDTH, RoutedExperts
from gym_core.capture.packed_ids import NO_TOKENS, Ids, PackedIds, checked_ids, joined_planes, packed_ids, unpacked
from gym_core.capture.planes import from_planes, little_endian, planes_of
from gym_core.errors import InputError

Logprobs: TypeAlias = "array[float]"
Version = int | str | None
Scale = Literal["raw", "tempered", "truncated"]
Finish = Literal["stop", "length", "stop_string"]

_NO_LOGPROBS: tuple[float, ...] = ()
_ROUNDING_ABOVE_ZERO = 1e-3
_TOP_BYTES_IN_RANGE = bytes([0, *range(0x80, 0xFF)])
"""A four-byte float with such a sign and exponent is all but zero, or is negative and finite."""
_SIZES = struct.Struct("<IIIBB")  # Header bytes, prompt ids, generated ids, bytes per id, bytes per logprob.
_ARRAYS = ("packed_prompt", "packed_generated", "packed_logprobs", "routed_experts", "sampling_mask")


class Span(NamedTuple):
    """Tokens `start` to `end`, exclusive, were sampled by these weights. None means that the engine did not say."""

    start: int
    end: int
    version: Version


def checked_logprobs(logprobs: Iterable[float]) -> Logprobs:
    checked = _doubles(logprobs)
    _check_range(checked.tolist())
    return checked


def _doubles(logprobs: Iterable[float]) -> Logprobs:
    try:
        return array("d", logprobs)
    except (TypeError, OverflowError) as error:
        raise InputError(f"Logprobs are numbers: {error}.") from None


def _narrowed(logprobs: Iterable[float]) -> Logprobs:
    """In four bytes each if that loses nothing, as it does not where a server has worked them out in four."""
    if logprobs is _NO_LOGPROBS:
        return array("f")
    if isinstance(logprobs, array) and logprobs.typecode == "f":
        narrow = logprobs
    else:
        values = logprobs if isinstance(logprobs, list) else _doubles(logprobs).tolist()
        if (packed := _as_singles(values)) is None:
            return checked_logprobs(values)
        narrow = array("f", packed)
    top_bytes = little_endian(narrow).tobytes()[3::4]
    if top_bytes.translate(None, _TOP_BYTES_IN_RANGE):  # Most are settled without making a float of each.
        _check_range(narrow.tolist())
    return narrow[:]  # A copy has no spare room.


def _as_singles(values: list[float]) -> bytes | None:
    layout = f"{len(values)}f"
    try:
        packed = struct.pack(layout, *values)
    except (struct.error, TypeError, OverflowError):
        return None
    return packed if list(struct.unpack(layout, packed)) == values else None


def _check_range(logprobs: list[float]) -> None:
    if logprobs and not (math.isfinite(sum(logprobs)) and max(logprobs) <= _ROUNDING_ABOVE_ZERO):
        raise InputError("Logprobs are finite and at most 0. Check that the engine sends logprobs, not logits.")


def checked_mask(mask: Iterable[Iterable[int]]) -> tuple[Ids, ...]:
    try:
        return tuple(map(checked_ids, mask))
    except TypeError:
        raise InputError(f"A sampling mask is a list of ids for each token, not {mask!r:.60}.") from None


def mask_fault(mask: Sequence[Ids], generated: Ids) -> str | None:
    """A token that is not among its own candidates shows that the two are out of step."""
    if len(mask) != len(generated):
        return f"{len(generated)} generated ids but a sampling mask for {len(mask)}"
    if not all(token in candidates for token, candidates in zip(generated, mask, strict=True)):
        return "a generated id that is not in its own sampling mask"
    return None


def checked_experts(experts: Any) -> RoutedExperts | None:
    return None if experts is None else RoutedExperts.of(experts)


def checked_version(version: object) -> Version:
    if version is None or isinstance(version, str) or type(version) is int:
        return version
    if not isinstance(version, SupportsIndex):  # NumPy's integers are.
        raise InputError(f"A weight version is a whole number, a string or None, not {version!r:.60}.")
    return version.__index__()


@frozen(weakref_slot=False)
class _Throughout:
    """One version for all of a call's tokens, as most have. Calls share it, where each would need its own span."""

    version: Version


_throughout = lru_cache(maxsize=64)(_Throughout)


def _spans(spans: Iterable[Iterable[Any]] | _Throughout) -> tuple[Span, ...] | _Throughout:
    if isinstance(spans, _Throughout):
        return spans
    if spans == ():
        return ()
    try:
        return tuple(Span(start, end, checked_version(version)) for start, end, version in spans)
    except (TypeError, ValueError) as error:
        raise InputError(f"versions must be a list of (start, end, version): {error}") from None


@frozen(weakref_slot=False)
class Call:
    """The model saw its parent's tokens followed by `prompt`, and sampled `generated`."""

    id: str
    parent: str | None = None
    packed_prompt: PackedIds = field(default=NO_TOKENS, converter=packed_ids, alias="prompt")
    packed_generated: PackedIds = field(default=NO_TOKENS, converter=packed_ids, alias="generated")
    packed_logprobs: Logprobs = field(default=_NO_LOGPROBS, converter=_narrowed, alias="logprobs")
    _versions: tuple[Span, ...] | _Throughout = field(default=(), converter=_spans)
    scale: Scale = "raw"
    """Whether the logprobs are from before the temperature, after it, or after top-k and top-p as well."""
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
    routed_experts: RoutedExperts | None = field(default=None, converter=checked_experts, kw_only=True)
    """For the tokens that this call fed to the model: its parent's last, and all its own but the last."""
    sampling_mask: tuple[Ids, ...] | None = field(
        default=None, converter=converters.optional(checked_mask), kw_only=True
    )
    """For each generated token, the ids from which it was drawn."""

    def __attrs_post_init__(self) -> None:
        if fault := self._fault():
            raise InputError(f"Call {self.id!r:.80} {fault}.")
        if isinstance(self._versions, tuple) and len(self._versions) == 1:
            object.__setattr__(self, "_versions", _throughout(self._versions[0].version))

    @property
    def versions(self) -> tuple[Span, ...]:
        """They cover `generated` in order, or are left out."""
        held = self._versions
        return held if isinstance(held, tuple) else (Span(0, self.packed_generated.length, held.version),)

    @property
    def prompt(self) -> Ids:
        return unpacked(self.packed_prompt)

    @property
    def generated(self) -> Ids:
        return unpacked(self.packed_generated)

    @property
    def logprobs(self) -> Logprobs:
        return array("d", self.packed_logprobs.tolist())

    def _fault(self) -> str | None:
        generated = self.packed_generated.length
        if not (isinstance(self.id, str) and self.id):
            return "needs a string as its id"
        if len(self.packed_logprobs) != generated:
            return f"has {generated} generated ids but {len(self.packed_logprobs)} logprobs"
        if self.scale not in ("raw", "tempered", "truncated"):
            return f"has the scale {self.scale!r}, which is neither 'raw', 'tempered' nor 'truncated'"
        if self.untrainable and (self.packed_prompt.length or generated or self.parent):
            return "is untrainable, so it can have no tokens and no parent"
        if (spans := self.versions) and not covers(spans, generated):
            return f"has version spans that do not cover its {generated} generated ids in order"
        if self.sampling_mask is not None and (fault := mask_fault(self.sampling_mask, self.generated)):
            return f"has {fault}"
        return None

    def pack(self) -> bytes:
        """Ids take only the bytes that the largest needs, and logprobs four each if that loses nothing."""
        header = {name: value for name, default in _HEADER.items() if (value := getattr(self, name)) != default}
        if "versions" in header:
            header["versions"] = list(map(list, header["versions"]))
        sizes_of_rest, rest = self._packed_for_replay()
        described = strict_json.dumps(header | sizes_of_rest)
        if self.untrainable and not rest:  # As each call of a text engine is.
            return _SIZES.pack(len(described), 0, 0, 0, self.packed_logprobs.itemsize) + described
        planes = joined_planes([self.packed_prompt, self.packed_generated])
        logprobs = little_endian(self.packed_logprobs)
        lengths = self.packed_prompt.length, self.packed_generated.length
        sizes = _SIZES.pack(len(described), *lengths, len(planes), logprobs.itemsize)
        return b"".join([sizes, described, *planes, logprobs.tobytes(), *rest])

    def _packed_for_replay(self) -> tuple[dict[str, list[int]], list[bytes]]:
        """The sizes of the experts and the mask, for the header, and their planes. Most calls have neither."""
        sizes, planes = {}, []
        if (experts := self.routed_experts) is not None:
            planes = planes_of(experts.data, WIDTH)
            sizes["routed_experts"] = [*experts.shape, len(planes)]
        if self.sampling_mask is not None:
            counts = _planes_of_ids(array("I", map(len, self.sampling_mask)))
            candidates = _planes_of_ids(array("I", b"".join(self.sampling_mask)))
            sizes["sampling_mask"] = [len(counts), len(candidates)]
            planes += counts + candidates
        return sizes, planes

    @classmethod
    def unpack(cls, packed: bytes) -> Iterator[Self]:
        """The calls in `packed`, which holds any number of them end to end."""
        at = 0

        def take(size: int) -> bytes:
            nonlocal at
            at += size
            return packed[at - size : at]

        while at < len(packed):
            header_size, prompt, generated, id_width, width = _SIZES.unpack(take(_SIZES.size))
            header = strict_json.loads(take(header_size))
            planes = [take(prompt + generated) for _ in range(id_width)]
            header["prompt"] = PackedIds.from_planes([plane[:prompt] for plane in planes], prompt)
            header["generated"] = PackedIds.from_planes([plane[prompt:] for plane in planes], generated)
            logprobs = little_endian(array("f" if width == 4 else "d", take(generated * width)))
            if "routed_experts" in header:
                header["routed_experts"] = _taken_experts(take, *header["routed_experts"])
            if "sampling_mask" in header:
                header["sampling_mask"] = _taken_mask(take, generated, *header["sampling_mask"])
            yield cls(logprobs=logprobs, **header)


_HEADER = {each.name.lstrip("_"): each.default for each in fields(Call) if each.name not in _ARRAYS}
"""With their defaults, which are not stored."""


def covers(spans: Iterable[Span], length: int) -> bool:
    reached = 0
    for start, end, _ in spans:
        if start != reached or type(end) is not int or end <= start:
            return False
        reached = end
    return reached == length


def _planes_of_ids(ids: Ids) -> list[bytes]:
    return planes_of(little_endian(ids).tobytes(), 4)


def _taken_ids(take: Callable[[int], bytes], count: int, planes: int) -> Ids:
    return little_endian(array("I", from_planes([take(count) for _ in range(planes)], count, 4)))


def _taken_experts(
    take: Callable[[int], bytes], tokens: int, layers: int, per_token: int, planes: int
) -> RoutedExperts:
    count = tokens * layers * per_token
    return RoutedExperts(layers, per_token, bytes(from_planes([take(count) for _ in range(planes)], count, WIDTH)))


def _taken_mask(take: Callable[[int], bytes], tokens: int, count_planes: int, id_planes: int) -> list[Ids]:
    edges = [0, *accumulate(_taken_ids(take, tokens, count_planes))]
    candidates = _taken_ids(take, edges[-1], id_planes)
    return [candidates[start:end] for start, end in pairwise(edges)]
