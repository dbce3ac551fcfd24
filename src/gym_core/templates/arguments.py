"""A tool call's arguments, from the notations that are not JSON. Each reader raises `ValueError` for bad text."""

import ast
import json
import re
from typing import Any

from gym_core.strict_json import JsonObject

QUOTE = '<|"|>'
_BARE_KEY = re.compile(r"([{,])\s*([^{}\[\],:]+?)\s*:")
_JSON_WORDS = {"true": True, "false": False, "null": None}
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MAX_NESTED_SCHEMAS = 8


def typed(text: str, key: str, parameters: Any) -> Any:
    """A value that was written with no quotes. Only the tool's schema tells the number 3 from the text "3"."""
    schema = _member(_member(parameters, "properties"), key)
    allowed = _types_of(schema, parameters, _MAX_NESTED_SCHEMAS)
    if allowed == {"string"}:
        return text
    try:
        value = _literal(text.strip())
    except ValueError:
        return text
    kind = _JSON_TYPES.get(type(value))
    if kind is None:  # Text in quotes keeps them.
        return text
    fits = kind in allowed or (kind == "integer" and "number" in allowed)
    return value if fits or "string" not in allowed else text


def from_bare_keys(text: str) -> Any:
    """JSON whose keys have no quotes, and whose strings stand between markers with nothing escaped."""
    pieces = text.split(QUOTE)
    pieces[1::2] = map(json.dumps, pieces[1::2])
    for index in range(0, len(pieces), 2):
        quoted = _BARE_KEY.sub(lambda found: f"{found[1]}{json.dumps(found[2])}:", pieces[index])
        pieces[index] = re.sub(r'\bNone\b(?!")', "null", quoted)
    return json.loads("".join(pieces))


def from_python(text: str) -> list[tuple[str, JsonObject]]:
    """Calls such as `f(a=1)`, in a list or one to a line. Nothing is run."""
    calls = []
    for statement in _syntax_tree(text.strip()).body:
        value = getattr(statement, "value", None)
        for call in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
                raise ValueError("not a call with keyword arguments")
            calls.append((ast.unparse(call.func), {str(each.arg): _value_of(each.value) for each in call.keywords}))
    return calls


def _literal(text: str) -> Any:
    """Templates write nested values as JSON or as Python prints them, and their models do the same."""
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        if text not in ("True", "False", "None") and not text.startswith(("[", "{")):
            raise
    match _syntax_tree(text).body:
        case [ast.Expr(value)]:
            return _value_of(value)
    raise ValueError("not one value")


def _syntax_tree(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, MemoryError) as error:  # The second is how the parser refuses deep nesting.
        raise ValueError(error) from None


def _value_of(node: ast.expr | None) -> Any:
    match node:
        case ast.Name(word) if word in _JSON_WORDS:
            return _JSON_WORDS[word]
        case ast.Constant(None | str() | int() | float() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(members) | ast.Tuple(members):
            return [_value_of(each) for each in members]
        case ast.Dict(keys, values):
            return {str(_value_of(key)): _value_of(each) for key, each in zip(keys, values, strict=True)}
    raise ValueError("not a JSON value")


def _types_of(schema: Any, root: Any, depth: int) -> set[str]:
    """The JSON types that a schema names. None means that any will do."""
    if not isinstance(schema, dict) or not depth:
        return set()
    if named := schema.get("type"):
        names = named if isinstance(named, list) else [named]
        return {"string" if name in ("str", "text") else str(name).lower() for name in names}
    if values := schema.get("enum", [schema["const"]] if "const" in schema else None):
        return {_JSON_TYPES.get(type(value), "string") for value in values}
    options = [option for key in ("anyOf", "oneOf", "allOf") for option in schema.get(key) or ()]
    if isinstance(path := schema.get("$ref"), str):
        target = root
        for name in path.split("/")[1:]:
            target = _member(target, name)
        options.append(target)
    return {name for option in options for name in _types_of(option, root, depth - 1)}


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None
