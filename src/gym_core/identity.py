"""Names of rollouts and attempts, and the digests and seeds derived from them."""

import hashlib
import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Self, TypeVar

import orjson
from attrs import frozen

from gym_core import strict_json
from gym_core.errors import InputError

MAX_ID_LENGTH = 200

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_ATTEMPT_SUFFIX = re.compile(r"-a([1-9][0-9]*)\Z")
_STRING_OR_FLOAT = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"|(?<![0-9])([0-9]++[.eE][-+0-9eE]++)')
_FLOATS = (0.1, 1.0, -0.0, 0.0001, 1.25e-5, 9.5e-6, 1e-7, 5e-324, 1e15, 1e16, 2.0**63, 6.02e23, 1e100)
_FLOATS_SPELLED = (
    b"[0.1,1.0,-0.0,0.0001,0.0000125,9.5e-6,1e-7,5e-324,1000000000000000.0,1e+16,9.223372036854776e+18,6.02e+23,1e+100]"
)

_has_plus = ContextVar("has_plus", default=True)
_T = TypeVar("_T")


def check_name(name: object, what: str, *, max_length: int = MAX_ID_LENGTH) -> None:
    """Refuse a name that is unsafe in a URL path or a file name."""
    if not isinstance(name, str) or len(name) > max_length or not NAME.fullmatch(name):
        raise InputError(
            f"{name!r:.80} is not a valid {what}. Use a string of at most {max_length} letters, digits, "
            "'.', '_' and '-' that starts with a letter or digit."
        )


@frozen
class EpisodeId:
    """One attempt at one rollout."""

    rollout_id: str
    attempt: int = 0

    def __attrs_post_init__(self) -> None:
        check_name(self.rollout_id, "rollout id")
        if _ATTEMPT_SUFFIX.search(self.rollout_id):
            raise InputError(f"The rollout id {self.rollout_id!r} ends like an attempt ('-aN'). Choose another.")
        if type(self.attempt) is not int or self.attempt < 0:
            raise InputError(f"An attempt is a whole number from 0, not {self.attempt!r}.")

    @property
    def capture_key(self) -> str:
        """The form used in URL paths."""
        return f"{self.rollout_id}-a{self.attempt}" if self.attempt else self.rollout_id

    @property
    def next(self) -> Self:
        """The attempt that continues this one after a restore."""
        return type(self)(self.rollout_id, self.attempt + 1)

    @classmethod
    def from_capture_key(cls, key: str) -> Self:
        suffix = _ATTEMPT_SUFFIX.search(key) if isinstance(key, str) and len(key) < 2 * MAX_ID_LENGTH else None
        return cls(key[: suffix.start()], int(suffix[1])) if suffix else cls(key)


def check_not_replaced(episode: EpisodeId, latest: int | None, refusal: type[Exception]) -> None:
    if latest is not None and episode.attempt < latest:
        newer = EpisodeId(episode.rollout_id, latest).capture_key
        raise refusal(f"{episode.capture_key} was replaced by {newer}. Use that key, or a later attempt.")


def checked_capture_key(key: str) -> str:
    is_first_attempt = "-a" not in key and len(key) <= MAX_ID_LENGTH and NAME.fullmatch(key)
    return key if is_first_attempt else EpisodeId.from_capture_key(key).capture_key


def canonical(value: object) -> bytes:
    """The JSON that digests are made of: compact, with sorted keys, and the same under every version of orjson.

    A float has the fewest digits that give it back. Below 1e-5 and from 1e16 on it has a signed, unpadded exponent.
    """
    try:
        text = orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    except TypeError:  # Format 1 has the standard library's spelling for these, which does not vary.
        return strict_json.dumps_slowly(value, sort_keys=True)
    return text if _spells_floats_our_way(orjson.dumps) and _has_plus.get() else _STRING_OR_FLOAT.sub(_respelled, text)


def formerly(compute: Callable[[], _T]) -> _T:
    """Compute with the digests that format 1 has where it was written under orjson 3.11.6 or older: `1e16`, no plus."""
    token = _has_plus.set(False)
    try:
        return compute()
    finally:
        _has_plus.reset(token)


def is_former_spelling() -> bool:
    return not _has_plus.get()


@cache
def _spells_floats_our_way(dumps: Callable[[object], bytes]) -> bool:
    """Asked once, since searching each text for floats would cost several times as much as hashing it."""
    return dumps(_FLOATS) == _FLOATS_SPELLED


def _respelled(found: re.Match[bytes]) -> bytes:
    if found[1] is None:
        return found[0]
    digits, _, exponent = repr(float(found[1])).encode().partition(b"e")
    if not exponent:
        return digits
    if int(exponent) == -5:
        return b"0.0000" + digits.replace(b".", b"")
    return (b"%se%+d" if _has_plus.get() else b"%se%d") % (digits, int(exponent))


def sha256(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()


def digest(*parts: object) -> str:
    """128 bits of SHA-256 over the canonical JSON of `parts`. Journals store these, so the form is fixed."""
    return hashlib.sha256(canonical(parts)).hexdigest()[:32]


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on nothing but `parts`."""
    return int(digest(*parts)[:16], 16) >> 1
