"""Tools that the model may call: methods, and those that are given as schemas."""

import inspect
import typing
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self, TypeVar

from attrs import frozen
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from gym_core import DeclarationError, chat, strict_json, unicode
from gym_core.strict_json import JsonObject

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_Method = TypeVar("_Method", bound=Callable[..., Any])

_MARK = "__gym_tool__"
_MOST_FAULTS = 10


class ToolError(Exception):
    """Raise it in a tool to tell the model what it did wrong. The rollout goes on."""


def tool(method: _Method) -> _Method:
    """Offer a method of `Resources` to the model. Its signature is the schema, its docstring the description."""
    if not callable(method):
        raise DeclarationError("Write @tool directly above a method, with no arguments.")
    setattr(method, _MARK, True)
    return method


def is_tool(member: object) -> bool:
    return getattr(member, _MARK, False) is True


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@frozen
class Tool:
    name: str
    schema: JsonObject
    _arguments: type[BaseModel]
    _parameters: dict[str, str]
    """By the name of their field in `_arguments`."""

    @classmethod
    def from_method(cls, name: str, method: Callable[..., Any]) -> Self:
        try:
            hints = typing.get_type_hints(method, include_extras=True)
            fields: dict[str, Any] = {}
            for index, parameter in enumerate(list(inspect.signature(method).parameters.values())[1:]):
                if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                    raise TypeError(f"the model passes arguments by name, so {parameter} cannot be one")
                hint = typing.Annotated[hints.get(parameter.name, Any), Field(alias=parameter.name)]  # type: ignore[valid-type]
                # Fields go by alias, so that a parameter may be called `json`, `schema` or `_x`.
                fields[f"argument_{index}"] = (hint, ... if parameter.default is parameter.empty else parameter.default)
            arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
            parameters = arguments.model_json_schema(schema_generator=_WithoutTitles)
        except (TypeError, NameError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise DeclarationError(
                f"The signature of the tool {method.__qualname__} has no JSON schema: {cause}"
            ) from None
        del parameters["title"]
        described = {"name": name, "description": inspect.getdoc(method) or "", "parameters": parameters}
        names = {field: str(info.alias) for field, info in arguments.model_fields.items()}
        return cls(name, {"type": "function", **described, "strict": False}, arguments, names)

    def keywords(self, arguments: JsonObject) -> dict[str, Any]:
        """The model's arguments, checked and converted."""
        try:
            checked = self._arguments.model_validate_json(strict_json.dumps(arguments))
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise ToolError(f"Invalid tool call arguments: {faults}") from None
        return {parameter: getattr(checked, field) for field, parameter in self._parameters.items()}


class SchemaTool:
    """A tool that is given as a JSON Schema at run time. `run` takes its name and its checked arguments."""

    def __init__(self, given: object, run: Callable[[str, JsonObject], Awaitable[Any]]) -> None:
        described = chat.tool_from_chat(dict(given)) if isinstance(given, Mapping) else {}
        if not (isinstance(described.get("name"), str) and described["name"]):
            raise TypeError(f"a tool must be a dict with a name, a description and parameters, not {given!r:.100}")
        if unknown := described.keys() - {"type", "name", "description", "parameters", "strict"}:
            raise TypeError(f"the tool {described['name']} has {min(unknown)!r}; its schema goes in 'parameters'")
        self.name: str = described["name"]
        self._run = run
        parameters = strict_json.dumps(described.get("parameters") or {"type": "object", "properties": {}})
        self.schema = {"type": "function", "name": self.name, "description": described.get("description") or ""}
        self.schema |= {"parameters": strict_json.loads(parameters), "strict": bool(described.get("strict"))}
        self._validator = _validator_of(self.name, parameters)

    async def call(self, arguments: JsonObject) -> Any:
        faults = [
            f"{'.'.join(map(str, fault.absolute_path)) or 'arguments'}: {fault.message:.300}"
            for fault in self._validator.iter_errors(arguments)
        ]
        if faults:
            raise ToolError(f"Invalid tool call arguments: {'; '.join(sorted(faults)[:_MOST_FAULTS])}")
        return await self._run(self.name, arguments)


@lru_cache(maxsize=1024)  # Checking a schema takes milliseconds, and most sessions have the same ones.
def _validator_of(name: str, parameters: bytes) -> "Validator":
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    schema = strict_json.loads(parameters)
    kind = validators.validator_for(schema, default=Draft202012Validator)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise TypeError(f"the parameters of the tool {name} are no JSON Schema: {error.message:.200}") from None
    return kind(schema, registry=Registry())  # An empty one, so that no `$ref` is fetched from the network.


def error_output(message: str) -> str:
    return strict_json.dumps({"error": unicode.valid(message)}).decode()
