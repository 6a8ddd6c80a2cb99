"""The text of a tool call to a `Call`, with types that follow the tool's schema."""

import ast
import json
from collections.abc import Sequence
from typing import Any

import regex
from transformers.utils.chat_parsing.content_parsers import process_field

from turnbridge.chat import Call
from turnbridge.render.reply.syntax import Region
from turnbridge.wire.tokens import ToolCallError

JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
MAX_SCHEMA_DEPTH = 8
MAX_DETAIL_CHARS = 200


class MalformedCall(Exception):
    pass


def read_calls(
    body: str, region: Region, captures: dict[str, str], tools: list[dict[str, Any]]
) -> tuple[list[Call], list[ToolCallError]]:
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    field: Any = region.field
    # In tags, `7` and `"7"` look the same, unless the format has its own way to tell them apart.
    untyped = field.content in ("xml-inline", "kv-lines") and "value_parser_by" not in field.content_args
    try:
        if field.content == "xml-inline":
            _check_tags(body, field.content_args["tag_pattern"])
        if field.content_args.get("unquoted_keys"):
            body = _quote_keys(body, field.content_args.get("string_delims", ()))
        parsed = process_field(body, field, captures)
        calls = [_call(each, schemas, untyped) for each in (parsed if isinstance(parsed, list) else [parsed])]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        detail = str(error).partition("\n")[0][:MAX_DETAIL_CHARS].encode(errors="replace").decode()
        raise MalformedCall(f"The tool call cannot be read: {detail}") from error
    if not calls:
        raise MalformedCall("The list of tool calls is empty.")
    unknown = [call.name[:MAX_DETAIL_CHARS] for call in calls if call.name not in schemas]
    return calls, [ToolCallError("unknown_tool", f"There is no tool named {name!r}.") for name in unknown]


def _check_tags(body: str, tag_pattern: str) -> None:
    """The tag parser passes over what it cannot read, which would turn a broken argument into a missing one."""
    rest = regex.sub(tag_pattern, "", body, flags=regex.DOTALL)
    if regex.search(r"<[^>]{0,32}(?:param|arg)", rest):
        raise ValueError("an argument's tags are incomplete")


def _quote_keys(body: str, string_delims: Sequence[Sequence[str]]) -> str:
    """transformers quotes only keys that are words, and tools have arguments such as `-i`."""
    strings = [f"{regex.escape(open)}.*?{regex.escape(close)}" for open, close in string_delims]
    pattern = "|".join([*strings, r'"(?:\\.|[^"\\])*+"', r"""(?<=[{,])(?P<key>[^"'{}[\],:<]++)(?=:)"""])
    return regex.sub(pattern, lambda m: json.dumps(m["key"].strip()) if m["key"] else m[0], body, flags=regex.DOTALL)


def _call(parsed: Any, schemas: dict[str, Any], untyped: bool) -> Call:
    function = parsed.get("function", parsed) if isinstance(parsed, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name.strip():
        raise ValueError("it names no tool")
    arguments = function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    schema = schemas.get(name, {})
    properties = schema.get("properties") or {}
    cast = {key: _cast(value, properties.get(key), schema, untyped) for key, value in arguments.items()}
    id = parsed.get("id")
    call = Call(id if isinstance(id, str) else "", name, json.dumps(cast, ensure_ascii=False, allow_nan=False))
    (call.id + call.name + call.arguments).encode()  # JSON can spell half a surrogate pair, which nothing can store
    return call


def _types(schema: Any, root: dict[str, Any], depth: int = 0) -> set[str]:
    """The JSON types that a schema allows. Empty if it does not say."""
    if not isinstance(schema, dict) or depth > MAX_SCHEMA_DEPTH:
        return set()
    declared = schema.get("type")
    types = {name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)}
    types |= {JSON_TYPES[type(value)] for value in _list(schema.get("enum"))}
    if schema.get("nullable"):
        types.add("null")
    choices = [choice for key in ("anyOf", "oneOf", "allOf") for choice in _list(schema.get(key))]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        choices.append(target)
    return types.union(*(_types(choice, root, depth + 1) for choice in choices))


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _cast(value: Any, schema: Any, root: dict[str, Any], untyped: bool) -> Any:
    types = _types(schema, root)
    if not isinstance(value, str):
        # A checkpoint's own response template may have guessed the type.
        return json.dumps(value, ensure_ascii=False) if untyped and types == {"string"} else value
    if not untyped and (not types or "string" in types):
        return value
    if types == {"string"}:
        choices = _list(schema.get("enum"))  # a grammar allows whitespace around one
        return value.strip() if value not in choices and value.strip() in choices else value
    literal = _literal(value.strip())
    kind = JSON_TYPES.get(type(literal))
    if kind == "number" and "number" not in types and "integer" in types and literal.is_integer():
        return int(literal)
    fits = not types or kind in types or (kind == "integer" and "number" in types)
    return literal if fits and kind not in (None, "string") else value


def _literal(text: str) -> Any:
    """Templates print values as JSON or as Python does. Returns the text itself if it is neither."""
    pythonic = text in ("True", "False", "None") or text.startswith(("[", "{"))
    for read in (json.loads, ast.literal_eval) if pythonic else (json.loads,):
        try:
            return json.loads(json.dumps(read(text), allow_nan=False))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
    return text
