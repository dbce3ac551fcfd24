"""Quick ways through a byte-level tokenizer: from ASCII text to ids, and from any ids to text.

Such a tokenizer takes out its added tokens, cuts the rest into words by a pattern, and finds each word's ids. Nearly
all its time goes into tracking where each character came from, which a prompt does not need. Here Python cuts the text
by the same pattern, and the tokenizer's model is asked only for words that have not been seen yet.

Libraries differ in which Unicode characters they take for letters, so any other text goes to the tokenizer. So does all
text, unless each of the tokenizer's settings is a known one.
"""

import re
from array import array
from collections.abc import Iterable
from typing import Any

from gym_core import strict_json
from gym_core.strict_json import JsonObject
from gym_core.templates.syntaxes import NEVER

_MOST_WORDS, _LONGEST_WORD = 2**15, 32  # About 5 MiB.

_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDING, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_KNOWN_PATTERNS = {
    _GPT_2,
    # Llama 3 and GLM, Qwen 2 and 3, and Qwen 3.5.
    _ENDING + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    _ENDING + "|" + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    _ENDING + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES,
    # gpt-oss, and Mistral's Tekken.
    f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}?|"
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + _SPACES,
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES,
}
"""Each has a branch for every character, and means the same to Python as to the tokenizer."""
_USUAL_WORD = " [a-z]++(?![A-Z'])"
"""They all take this for one word, after trying other branches first."""
_IN_ASCII = {"L": "A-Za-z", "Lu": "A-Z", "Ll": "a-z", "N": "0-9", "Lt": "", "Lm": "", "Lo": "", "M": ""}
_SET_OR_CATEGORY = re.compile(r"\[.*?\]|\\p\{\w+\}")
_AS_SHOWN = {byte: 256 + number for number, byte in enumerate([*range(33), *range(127, 161), 173])}
"""A byte-level vocabulary spells spaces and control characters with other letters."""
_BYTE_SHOWN_AS = {chr(_AS_SHOWN.get(byte, byte)): byte for byte in range(256)}


class Words:
    """In front of a tokenizer of the `tokenizers` library that no longer changes. It gives what that would."""

    def __init__(self, tokenizer: Any, pattern: str) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self._word = re.compile(f"{_USUAL_WORD}|{pattern}", re.ASCII)
        self._added = _any_of(token.content for token in added.values())
        self._added_ids = {token.content: array("I", [number]).tobytes() for number, token in added.items()}
        self._ids = _IdsByWord(tokenizer.model)

    @classmethod
    def of(cls, tokenizer: Any) -> "Words | None":
        if type(tokenizer.model).__name__ != "BPE" or tokenizer.model.dropout or not _has_plain_additions(tokenizer):
            return None
        if any(step["type"] != "NFC" for step in _steps_in(tokenizer.normalizer)):
            return None
        pattern = _pattern_in(_steps_in(tokenizer.pre_tokenizer))
        return cls(tokenizer, _for_ascii(pattern)) if pattern in _KNOWN_PATTERNS else None

    def encode(self, text: str) -> list[int]:
        """`text` is ASCII."""
        packed: list[bytes] = []
        for number, part in enumerate(self._added.split(text)):
            if number % 2:
                packed.append(self._added_ids[part])
            else:
                packed += map(self._ids.__getitem__, self._word.findall(part))
        return array("I", b"".join(packed)).tolist()


class _IdsByWord(dict[str, bytes]):
    def __init__(self, model: Any) -> None:
        self._model = model

    def __missing__(self, word: str) -> bytes:
        tokens = self._model.tokenize(word.translate(_AS_SHOWN))
        ids = array("I", [token.id for token in tokens]).tobytes()
        if len(self) >= _MOST_WORDS:
            self.clear()  # The common ones are soon back.
        if len(word) <= _LONGEST_WORD:
            self[word] = ids
        return ids


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Of those that begin at one place, it finds the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or NEVER})")


def _has_plain_additions(tokenizer: Any) -> bool:
    """Whether each added token stands for just its text, and one search finds them all."""
    added = tokenizer.get_added_tokens_decoder().values()
    if any(each.lstrip or each.rstrip or each.single_word or not each.content for each in added):
        return False
    if any(each.normalized and not each.content.isascii() for each in added):  # Its normal form may be ASCII.
        return False
    # The tokenizer looks for the two kinds one after the other, which matters where they can overlap.
    return len({each.normalized for each in added}) <= 1


def _pattern_in(steps: list[JsonObject]) -> str:
    match steps:
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return _GPT_2
        case [
            {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return pattern
    return ""


def _for_ascii(pattern: str) -> str:
    """Python has no names for Unicode's categories."""

    def as_set(found: re.Match[str]) -> str:
        members = re.sub(r"\\p\{(\w+)\}", lambda category: _IN_ASCII[category[1]], found[0].strip("[]"))
        return f"[{members}]"

    return _SET_OR_CATEGORY.sub(as_set, pattern)


def _steps_in(part: Any) -> list[JsonObject]:
    """The settings of a tokenizer's normalizer, pre-tokenizer or decoder, which may be a sequence of several."""
    if part is None:
        return []
    try:
        settings = strict_json.loads(part.__getstate__())
    except Exception:  # One that is written in Python cannot be described, and the library's errors have no class.
        return [{"type": "custom"}]
    if settings["type"] != "Sequence":
        return [settings]
    return next(each for each in settings.values() if isinstance(each, list))


class Spellings(dict[int, bytes]):
    """The bytes of a byte-level tokenizer's tokens, each looked up once. It decodes five times as fast as that does."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @classmethod
    def of(cls, tokenizer: Any) -> "Spellings | None":
        return cls(tokenizer) if [step["type"] for step in _steps_in(tokenizer.decoder)] == ["ByteLevel"] else None

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.__getitem__, ids)).decode(errors="replace")

    def __missing__(self, number: int) -> bytes:
        token = self._tokenizer.id_to_token(number)
        if token is None:  # A model may have more rows than its tokenizer has tokens.
            return b""
        try:
            self[number] = bytes(map(_BYTE_SHOWN_AS.__getitem__, token))
        except KeyError:  # An added token may have any character, and then stands for itself.
            self[number] = token.encode()
        return self[number]
