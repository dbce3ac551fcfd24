"""Writes `schemas/`, the phase diagram and the API reference from the code. A test keeps them current."""

import json
import re
import runpy
from pathlib import Path

from gym_core.checkpoint.phases import diagram
from gym_core.checkpoint.schemas import DIALECT, schemas
from gym_core.manifest.fixture import Case
from gym_core.manifest.index import Index
from gym_core.manifest.model import json_schema
from gym_core.manifest.provenance import Provenance

ROOT = Path(__file__).parents[1]


def generated():
    files = {ROOT / "schemas" / name: json.dumps(schema, indent=1) + "\n" for name, schema in schemas().items()}
    files[ROOT / "schemas/environment-manifest.schema.json"] = json.dumps(json_schema(), indent=1) + "\n"
    for name, model in {"verifier-case": Case, "provenance": Provenance, "index": Index}.items():
        schema = {"$schema": DIALECT} | model.model_json_schema()
        files[ROOT / f"schemas/{name}.schema.json"] = json.dumps(schema, indent=1) + "\n"
    files[ROOT / "docs/api.md"] = runpy.run_path(ROOT / "scripts/reference.py")["reference"]()
    page = ROOT / "docs/protocol.md"
    return files | {page: re.sub(r"(?<=```mermaid\n).*?(?=```)", diagram(), page.read_text(), count=1, flags=re.DOTALL)}


if __name__ == "__main__":
    for path, content in generated().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
