"""Tools: methods that the model may call."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, Self, TypeVar

from attrs import frozen
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from gym_core import DeclarationError, strict_json, unicode
from gym_core.strict_json import JsonObject

_Method = TypeVar("_Method", bound=Callable[..., Any])

_MARK = "__gym_tool__"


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
        return cls(name, {"type": "function", **described, "strict": False}, arguments)

    def keywords(self, arguments: JsonObject) -> dict[str, Any]:
        """The model's arguments, checked and converted."""
        try:
            checked = self._arguments.model_validate_json(strict_json.dumps(arguments))
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise ToolError(f"Invalid tool call arguments: {faults}") from None
        return {str(info.alias): getattr(checked, name) for name, info in self._arguments.model_fields.items()}


def error_output(message: str) -> str:
    return strict_json.dumps({"error": unicode.valid(message)}).decode()
