"""The OpenAPI description of each kind of server. Control routes and typed bodies come from their own models."""

from typing import Any

from pydantic import BaseModel, create_model
from pydantic.json_schema import models_json_schema

from gym_core.checkpoint import data_plane
from gym_core.checkpoint.declarations import Kind
from gym_core.checkpoint.messages import CONTROL_PATH, EXTENDED, ROUTES, Extension
from gym_core.checkpoint.replies import REPLIES, ErrorReply
from gym_core.checkpoint.wire import LEDGER_CONTROL
from gym_core.identity import NAME
from gym_core.rollout.task import PARAMS
from gym_core.strict_json import JsonObject

_TEXT, _OBJECT = {"type": "string"}, {"type": "object"}


def _with(required: JsonObject, **optional: Any) -> JsonObject:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def _list(item: JsonObject, least: int = 0) -> JsonObject:
    return {"type": "array", "items": item, "minItems": least}


_KEY = {"type": "string", "pattern": f"^{NAME.pattern}$"}
_CONTENT = {"anyOf": [_TEXT, _list(_with({"type": _TEXT}, text=_TEXT))]}
_MESSAGE = _with({"role": {"enum": ["system", "user", "assistant"]}, "content": _CONTENT})
_SAMPLING = {"temperature": {"type": "number", "minimum": 0}, "tools": _list(_OBJECT), "stream": {"type": "boolean"}}
_REQUEST = _with({"input": {"anyOf": [_TEXT, _list(_MESSAGE, 1)]}}, **_SAMPLING) | {"additionalProperties": False}
_ROW = _with({PARAMS: _REQUEST}, _ng_rollout_id=_KEY, _ng_attempt_index={"type": "integer", "minimum": 0})
_CHAT = _with({"messages": _list(_MESSAGE, 1)}, **_SAMPLING)
_KEYS = [_with({name: _list(_KEY, 1)}) for name in ("rollout_ids", "capture_keys")]
_RESULTS = _with({"verify_responses": _list(_with({}, reward={"type": "number"}))})

Body = JsonObject | type[BaseModel]

_POSTS: dict[Kind, dict[str, list[Body]]] = {
    Kind.RESOURCES: {
        "/seed_session": [_ROW, data_plane.ResourcesSeed],
        "/verify": [_with({"response": _with({"output": _list(_OBJECT)})})],
        "/close_session": [data_plane.ResourcesClose],
        "/{tool}": [_OBJECT],
    },
    Kind.AGENT: {
        "/run": [_ROW],
        "/v1/responses": [_REQUEST],
        "/v1/agent_sessions": [data_plane.AgentSeed],
        "/v1/agent_sessions/close": [data_plane.AgentClose],
    },
    Kind.ENVIRONMENT: {"/run": [_ROW, data_plane.EnvironmentRun]},
    Kind.MODEL: {"/v1/responses": [_REQUEST], "/v1/chat/completions": [_CHAT], "/v1/messages": [_CHAT]},
}


def body_at(route: str) -> type[BaseModel]:
    stock = ROUTES[route]
    if not route.startswith(EXTENDED):
        return stock
    return create_model(f"Extended{stock.__name__}", __base__=stock, extension=(Extension, ...))


def description_of(kind: Kind) -> JsonObject:
    """Only the commonest fields of OpenAI's and Anthropic's bodies are listed."""
    models: list[type[BaseModel]] = []

    def schema(body: Body) -> JsonObject:
        if isinstance(body, dict):
            return body
        models.append(body)
        return {"$ref": f"#/components/schemas/{body.__name__}"}

    def operation(path: str, *bodies: Body, reply: Body | None = None, is_control: bool = False) -> JsonObject:
        def content(given: JsonObject) -> JsonObject:
            return {"content": {"application/json": {"schema": given}}}

        named = [name for name in ("key", "tool") if f"{{{name}}}" in path]
        described: JsonObject = {
            "parameters": [{"name": name, "in": "path", "required": True, "schema": _KEY} for name in named],
            "responses": {
                "200": {"description": "Done."} | (content(schema(reply)) if reply else {}),
                "default": {"description": "Refused."} | content(schema(ErrorReply)),
            },
        }
        if is_control:
            described["security"] = [{"token": []}]
        if bodies:
            described["requestBody"] = {"required": True} | content({"anyOf": list(map(schema, bodies))})
        return {path: {"post" if bodies else "get": described}}

    paths = operation("/health")
    for path, bodies in _POSTS[kind].items():
        paths |= operation(path, *bodies) | operation("/ng-rollout/{key}" + path, *bodies)
    if kind is Kind.RESOURCES:
        paths |= operation("/reverify_mode")
    if kind is Kind.MODEL:
        for name in ("{key}/rows", "{key}/calls", "{key}/manifest"):
            paths |= operation(f"{LEDGER_CONTROL}/{name}", is_control=True)
        for name in ("retire", "delete"):
            paths |= operation(f"{LEDGER_CONTROL}/{name}", *_KEYS, is_control=True)
    else:
        paths |= operation("/aggregate_metrics", _RESULTS)
    paths |= operation(f"{CONTROL_PATH}/status", reply=REPLIES["status"], is_control=True)
    for route in ROUTES:
        reply = REPLIES[route.removeprefix(EXTENDED)]
        paths |= operation(f"{CONTROL_PATH}/{route}", body_at(route), reply=reply, is_control=True)
    _, defined = models_json_schema(
        [(each, "validation") for each in models], ref_template="#/components/schemas/{model}"
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": f"gym-core's {kind} server", "version": "1"},
        "paths": paths,
        "components": {"schemas": defined["$defs"], "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }
