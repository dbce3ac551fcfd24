"""A workload's entry in a CODEOWNERS file."""

import re
from collections.abc import Sequence

from gym_core.errors import InputError

_OWNER = re.compile(r"@[\w-]+(/[\w./-]+)?|[\w.+-]+@[\w-]+(\.[\w-]+)+", re.ASCII)


def owners_among(authors: Sequence[str]) -> list[str]:
    """The handles and addresses, also in `Ada <ada@example.com>`."""
    words = (word for author in authors for word in re.split(r"[\s<>(),]+", author))
    return list(dict.fromkeys(filter(_OWNER.fullmatch, words)))


def with_entry(text: str, folder: str, owners: Sequence[str]) -> str:
    """Every other line stays. A new entry comes last, where it wins over the others."""
    if wrong := [each for each in owners if not _OWNER.fullmatch(each)]:
        raise InputError(f"{wrong[0]!r:.80} cannot be an owner. Give @user, @org/team or an email address.")
    if not folder.isprintable():
        raise InputError(f"{folder!r} cannot stand in CODEOWNERS. Rename the folder.")
    pattern = re.sub(r"[ #*?\[\]\\]", r"\\\g<0>", folder)
    entry = " ".join([f"/{pattern}/", *owners])
    newline = "\r\n" if "\r\n" in text else "\n"
    old = re.compile(rf"^[ \t]*/?{re.escape(pattern)}(/|/\*\*)?([ \t]+[^\s#]+)*(?=[ \t]+#|\s*$)", re.MULTILINE)
    edited, count = old.subn(lambda _: entry, text)
    if count:
        return edited
    if text and not text.endswith("\n"):
        text += newline
    return text + entry + newline
