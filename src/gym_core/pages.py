"""The frame of a self-contained HTML page. It can load nothing, and runs no script but its own."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from html import escape

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
input, select, button { font: inherit; padding: .3rem .6rem }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .4rem .6rem; border-top: 1px solid #8884 }
small { display: block; opacity: .7 }
"""


def page(title: str, style: str, body: Iterable[str], script: str) -> Iterator[bytes]:
    """`title` is text, and `body` is HTML."""
    style = _STYLE + style
    policy = f"default-src 'none'; style-src {_allowed(style)}; script-src {_allowed(script)}"
    yield f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{escape(title)}</title><style>{style}</style></head>
<body><h1>{escape(title)}</h1>
""".encode(errors="replace")
    yield from (part.encode(errors="replace") for part in body)
    yield f"<script>{script}</script></body></html>\n".encode()


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
