"""Writes `schemas/`, the phase diagram and the API reference from the code. A test keeps them current."""

import json
import re
import runpy
from pathlib import Path

from gym_core.checkpoint import data_plane, files, settings
from gym_core.checkpoint.messages import ROUTES
from gym_core.checkpoint.phases import TRANSITIONS, Phase
from gym_core.checkpoint.replies import REPLIES, ErrorReply, ParticipantManifest
from gym_core.checkpoint.root import Checkpoint
from gym_core.manifest.fixture import Case
from gym_core.manifest.index import Index
from gym_core.manifest.model import json_schema
from gym_core.manifest.provenance import Provenance
from gym_core.openapi import body_at

ROOT = Path(__file__).parents[1]
DIALECT = "https://json-schema.org/draft/2020-12/schema"

CHECKPOINT_MODELS = {
    **{f"requests/{route}": body_at(route) for route in ROUTES},
    **{f"replies/{operation}": model for operation, model in REPLIES.items()},
    "replies/error": ErrorReply,
    **{f"records/{kind}": model for kind, model in files.RECORDS.items()},
    "files/checkpoint": Checkpoint,
    "files/manifest": ParticipantManifest,
    "files/index-header": files.IndexHeader,
    "files/index-line": files.IndexLine,
    "data/resources-seed": data_plane.ResourcesSeed,
    "data/resources-close": data_plane.ResourcesClose,
    "data/agent-seed": data_plane.AgentSeed,
    "data/agent-close": data_plane.AgentClose,
    "data/environment-run": data_plane.EnvironmentRun,
    "settings/model": settings.ModelCheckpointConfig,
    "settings/trainer": settings.TrainerSettings,
}


def schemas():
    """Each JSON Schema, by its path under `schemas/`."""
    models = {f"checkpoint/{name}.json": model for name, model in CHECKPOINT_MODELS.items()}
    models |= {"verifier-case.schema.json": Case, "provenance.schema.json": Provenance, "index.schema.json": Index}
    found = {name: {"$schema": DIALECT} | model.model_json_schema() for name, model in models.items()}
    return found | {"environment-manifest.schema.json": json_schema()}


def diagram():
    """The table of phases as a Mermaid state diagram."""
    edges = {(Phase.IDLE, Phase.PREPARING): ["prepare, while steps run"]}
    for (start, operation), end in TRANSITIONS.items():
        edges.setdefault((start, end), []).append(operation.__name__.lower())
    lines = (f"    {start} --> {end}: {', '.join(names)}\n" for (start, end), names in edges.items())
    return f"stateDiagram-v2\n    [*] --> {Phase.IDLE}\n" + "".join(lines)


def generated():
    texts = {ROOT / "schemas" / name: json.dumps(schema, indent=1) + "\n" for name, schema in schemas().items()}
    texts[ROOT / "docs/api.md"] = runpy.run_path(ROOT / "scripts/reference.py")["reference"]()
    page = ROOT / "docs/protocol.md"
    texts[page] = re.sub(r"(?<=```mermaid\n).*?(?=```)", diagram(), page.read_text(), count=1, flags=re.DOTALL)
    return texts


if __name__ == "__main__":
    for path, content in generated().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
