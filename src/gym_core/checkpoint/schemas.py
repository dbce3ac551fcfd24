"""The JSON Schema of each message, record and file of the protocol, by its path under `schemas/`."""

from pydantic import BaseModel, create_model

from gym_core.checkpoint import data_plane, files, settings
from gym_core.checkpoint.messages import EXTENDED, ROUTES, Extension
from gym_core.checkpoint.replies import REPLIES, ErrorReply, ParticipantManifest
from gym_core.checkpoint.root import Checkpoint
from gym_core.strict_json import JsonObject

DIALECT = "https://json-schema.org/draft/2020-12/schema"


def schemas() -> dict[str, JsonObject]:
    models: dict[str, type[BaseModel]] = {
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
    return {
        f"checkpoint/{name}.json": {"$schema": DIALECT, **model.model_json_schema()} for name, model in models.items()
    }


def body_at(route: str) -> type[BaseModel]:
    stock = ROUTES[route]
    if not route.startswith(EXTENDED):
        return stock
    return create_model(f"Extended{stock.__name__}", __base__=stock, extension=(Extension, ...))
