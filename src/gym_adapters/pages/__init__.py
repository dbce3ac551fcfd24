"""The HTML, CSS and scripts of the pages that gym-core writes. A page's scripts are joined into one module."""

from pathlib import Path
from typing import Literal

from gym_core.pages import PageSource

_SCRIPTS = {
    "report": ("common.js", "report_data.js", "report_transcript.js", "report.js"),
    "catalog": ("common.js", "catalog.js"),
}


def read_page(name: Literal["report", "catalog"]) -> PageSource:
    return PageSource(
        frame=_read("frame.html"),
        body=_read(f"{name}.html"),
        style=_read("common.css", f"{name}.css"),
        script=_read(*_SCRIPTS[name]),
    )


def _read(*names: str) -> str:
    return "\n".join(Path(__file__).with_name(name).read_text(encoding="utf-8") for name in names)
