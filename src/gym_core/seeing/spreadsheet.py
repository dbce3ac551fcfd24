"""Cells that a spreadsheet shows as they are.

CSV cannot say that a cell is text. A spreadsheet runs =A1 and makes 7 of 007, even between quotes. So such a cell gets
an apostrophe in front, and so does one that begins with an apostrophe: taking one away always gives the text back.
"""

import re
from typing import Any

from gym_core.seeing.table import as_text

MOST_CHARACTERS = 32_767
"""Of a cell in Excel."""

_MOST_DIGITS = 15
_SHOWN_AS_WRITTEN = re.compile(r"0|-?[1-9][0-9]{0,10}")  # Excel gives a longer one an exponent.
_STARTS_A_FORMULA = re.compile(r"['\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_TRUTH_OR_ERROR = re.compile(r"true|false|#[a-z/0]+[!?]?", re.IGNORECASE)
_WORDS_OF_DATES = re.compile(r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*|[ap]m?|[etz]", re.IGNORECASE)
_NUMBER_OR_DATE = re.compile(r"[-+\s.,:/%()'$€£¥\d]+")
_LONGEST_NUMBER = 1000


def cell_of(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**_MOST_DIGITS):
        return repr(value)
    text = as_text(value)
    return f"'{text}" if _would_change(text) else text


def _would_change(text: str) -> bool:
    if _SHOWN_AS_WRITTEN.fullmatch(text):
        return False
    if _STARTS_A_FORMULA.match(text) or _TRUTH_OR_ERROR.fullmatch(text.strip()):
        return True
    if len(text) > _LONGEST_NUMBER or not any(map(str.isdigit, text)):
        return False
    return bool(_NUMBER_OR_DATE.fullmatch(_WORDS_OF_DATES.sub("", text)))
