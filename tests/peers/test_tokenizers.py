"""Prompts are encoded as the model's own tokenizer would, whatever way they take."""

import json
from pathlib import Path

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, normalizers
from tokenizers import pre_tokenizers as cutting
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from gym_adapters.engines import words
from gym_adapters.engines.tokenizer_format import TokenizerFormat
from gym_adapters.engines.transformers import DEFAULT_MODEL

pytestmark = pytest.mark.smoke

PIECES = [
    *map(chr, range(128)),
    *("  ", "\r\n", "\n\n", "'s", "'LL", "'Re", " the", " The", "camelCase", "HTTPServer", "12345", "x" * 40, "//\n"),
    *("<|im_end|>", "<|im_start|>", "<|im", "<think>", "</think>", "<think>x", "\u00e9", "e\u0301", "\U0001f600"),
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)


def cut_by(pattern, behavior="isolated"):
    steps = [cutting.Split(Regex(pattern), behavior), cutting.ByteLevel(add_prefix_space=False, use_regex=False)]
    return lambda tokenizer: setattr(tokenizer, "pre_tokenizer", cutting.Sequence(steps))


def with_tokens(*tokens):
    return lambda tokenizer: tokenizer.add_tokens(list(tokens))


def with_part(name, part):
    return lambda tokenizer: setattr(tokenizer, name, part)


QUICK = {
    "as it ships": lambda tokenizer: None,
    "NFC": with_part("normalizer", normalizers.NFC()),
    "overlapping additions": with_tokens(
        *(AddedToken(text, normalized=False) for text in ("<think>", "<think>x", "  "))
    ),
    **{f"pattern {number}": cut_by(each) for number, each in enumerate(sorted(words._KNOWN_PATTERNS))},
}
OTHERS = {
    "lower case": with_part("normalizer", normalizers.Lowercase()),
    "a leading space": with_part("pre_tokenizer", cutting.ByteLevel(add_prefix_space=True)),
    "digits apart": with_part("pre_tokenizer", cutting.Sequence([cutting.Digits(True), cutting.ByteLevel(False)])),
    "another pattern": cut_by(r"\p{L}{1,2}"),
    "an addition that strips": with_tokens(AddedToken("<think>", rstrip=True, normalized=False)),
    "additions of both kinds": with_tokens(AddedToken("x<|im", normalized=True)),
}


@pytest.fixture(scope="module")
def shipped():
    return AutoTokenizer.from_pretrained(DEFAULT_MODEL)


@pytest.mark.parametrize("name", [*QUICK, *OTHERS])
def test_ids_are_the_tokenizers_own(shipped, name):
    own = Tokenizer.from_str(shipped.backend_tokenizer.to_str())
    (QUICK | OTHERS)[name](own)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=own, chat_template=shipped.chat_template)
    ours = TokenizerFormat(wrapped, is_shared=False)
    assert (words.Words.of(own) is not None) == (name in QUICK)

    async def check(text):
        assert await ours.encode(text, is_start=True) == own.encode(text, add_special_tokens=False).ids

    @settings(max_examples=150, derandomize=True, deadline=None)
    @given(TEXTS)
    def check_any(text):
        anyio.run(check, text)
        anyio.run(check, text.encode("ascii", "ignore").decode())

    check_any()
    anyio.run(check, Path(json.decoder.__file__).read_text())  # Long enough to be encoded on a thread.


def test_text_is_the_tokenizers_own(shipped):
    own = Tokenizer.from_str(shipped.backend_tokenizer.to_str())
    own.add_tokens(["<a b>", "\u00e9\u0120", "<\uff5cend\u2581\uff5c>"])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=own, chat_template=shipped.chat_template)
    ours, size = TokenizerFormat(wrapped, is_shared=False), own.get_vocab_size()
    assert words.Spellings.of(own) is not None

    def check(ids):
        assert anyio.run(ours.decode, ids) == own.decode(ids, skip_special_tokens=False)

    check(list(range(size + 2)))
    # The first few hundred are single bytes, which make broken characters.
    some_ids = st.lists(st.integers(0, 300) | st.integers(size - 4, size + 1), max_size=12)
    settings(max_examples=300, derandomize=True, deadline=None)(given(some_ids)(check))()


@pytest.mark.anyio
async def test_words_are_still_right_once_too_many_have_been_seen(shipped):
    ours = TokenizerFormat.load(DEFAULT_MODEL)
    for start in [*range(0, 40_000, 5000), 0]:
        text = " ".join(map(str, range(start, start + 5000)))
        assert await ours.encode(text, is_start=True) == shipped.encode(text, add_special_tokens=False, verbose=False)


@pytest.mark.anyio
async def test_a_token_that_a_trainer_adds_later_is_used():
    shared = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    ours = TokenizerFormat(shared)
    shared.add_tokens(["<|tool|>"], special_tokens=True)
    assert shared.convert_tokens_to_ids("<|tool|>") in await ours.encode("a<|tool|>b", is_start=True)
