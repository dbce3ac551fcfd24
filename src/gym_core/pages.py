"""Puts a self-contained HTML page together. It can load nothing, and runs no script but its own."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from string import Template
from typing import NamedTuple


class PageSource(NamedTuple):
    """The text of a page's files. The two of HTML have slots, such as `$title`."""

    frame: str
    body: str
    style: str
    script: str


def page(source: PageSource, title: str, slots: Mapping[str, str], data: Iterable[str] = ()) -> Iterator[bytes]:
    """`title` is text. The body's `slots` are HTML, and so is the `data`, which may be large."""
    policy = "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
    policy += f"style-src {_allowed(source.style)}; script-src {_allowed(source.script)}"
    body = Template(source.body).substitute(slots)
    start, end = map(Template, source.frame.split("$data"))
    yield start.substitute(title=escape(title), policy=policy, style=source.style, body=body).encode(errors="replace")
    yield from (part.encode() for part in data)
    yield end.substitute(script=source.script).encode()


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
