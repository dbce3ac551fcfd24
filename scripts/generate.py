"""Writes what is drawn from the code: `schemas/`, and the phase diagram in the docs. A test keeps both current."""

import json
import re
from pathlib import Path

from gym_core.checkpoint.phases import diagram
from gym_core.checkpoint.schemas import schemas

ROOT = Path(__file__).parents[1]


def generated():
    files = {ROOT / "schemas" / name: json.dumps(schema, indent=1) + "\n" for name, schema in schemas().items()}
    page = ROOT / "docs/protocol.md"
    return files | {page: re.sub(r"(?<=```mermaid\n).*?(?=```)", diagram(), page.read_text(), count=1, flags=re.DOTALL)}


if __name__ == "__main__":
    for path, content in generated().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
