"""A tool's result travels as one string, through workers, servers and the journal. This fits images into it.

A result with images is packed as content parts under one key. So is text that merely looks like such a package,
which therefore stays text.
"""

from gym_core import items, strict_json
from gym_core.strict_json import JsonObject

_KEY = "_gym_parts"
_START = f'{{"{_KEY}":'
_IMAGE_KEYS = {"type", "image_url", "detail", "source", "data", "mimeType"}


def from_text(text: str) -> str:
    return _packed([_text_part(text)]) if text.startswith(_START) else text


def from_json(text: str) -> str:
    """A value's JSON. It has images if it is an image part, or a list with one."""
    if '"image' not in text and '"input_image"' not in text:  # Spares most results the parsing.
        return from_text(text)
    try:
        value = strict_json.loads(text)
    except ValueError:
        return from_text(text)
    members = value if isinstance(value, list) else [value]
    if not any(map(_image_part, members)):
        return from_text(text)
    return _packed([_image_part(member) or _text_part(member) for member in members])


def from_mcp(content: list[JsonObject], structured: object) -> str | list[JsonObject]:
    """An MCP result as a tool would return it: text, or a list of parts if it has images."""
    parts = list(map(_mcp_part, content))
    if not parts and structured is not None:
        parts = [_text_part(structured)]
    return text_in(parts) if all(map(items.is_text_part, parts)) else parts


def text_in(output: str | list[JsonObject]) -> str:
    return output if isinstance(output, str) else "\n".join(part.get("text", "[an image]") for part in output)


def _mcp_part(block: JsonObject) -> JsonObject:
    if image := _image_part({key: block.get(key) for key in ("type", "mimeType", "data")}):
        return image
    match block:
        case {"type": "text", "text": str(text)} | {"type": "resource", "resource": {"text": str(text)}}:
            return _text_part(text)
        case {"type": "resource_link", "uri": uri}:
            return _text_part(f"[a link to {uri}]")
    return _text_part(f"[{block.get('type')} content, which cannot be shown]")


def output_of(result: str) -> str | list[JsonObject]:
    """As the `output` of a Responses item: text, or content parts."""
    if not result.startswith(_START):
        return result
    try:
        parts: list[JsonObject] = strict_json.loads(result)[_KEY]
    except ValueError:
        return result
    output: str | list[JsonObject] = items.as_text_if_all_is(parts)
    return output


def text_of(result: str) -> str:
    """For callers that take only text. Content parts are given as JSON."""
    output = output_of(result)
    return output if isinstance(output, str) else strict_json.dumps(output).decode()


def _packed(parts: list[JsonObject]) -> str:
    return strict_json.dumps({_KEY: parts}).decode()


def _text_part(member: object) -> JsonObject:
    match member:
        case {"type": "text" | "input_text", "text": str(text), **rest} if not any(rest.values()):
            member = text
    return {"type": "input_text", "text": member if isinstance(member, str) else strict_json.dumps(member).decode()}


def _image_part(member: object) -> JsonObject | None:
    """From the spelling of the Responses API, Chat Completions, MCP or Anthropic. With other fields it is data."""
    if not isinstance(member, dict) or any(value for key, value in member.items() if key not in _IMAGE_KEYS):
        return None
    detail = member.get("detail")
    match member:
        case {"type": "input_image" | "image_url", "image_url": str(url)}:
            pass
        case {"type": "image_url", "image_url": {"url": str(url), **rest}}:
            detail = rest.get("detail")
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            pass
        case {"type": "image", "mimeType": str(kind), "data": str(data)}:
            url = f"data:{kind};base64,{data}"
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            url = f"data:{kind};base64,{data}"
        case _:
            return None
    return {"type": "input_image", "image_url": url, "detail": detail or "auto"}
