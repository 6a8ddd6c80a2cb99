"""The text of a tool call to a `Call`, with types that follow the tool's schema."""

import ast
import json
from typing import Any

import regex
from msgspec import Struct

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
MAX_SCHEMA_STEPS = 50_000
"""How many schemas and listed values one reply may look at. That takes some tens of milliseconds."""
_LISTS = ("anyOf", "oneOf", "allOf", "enum", "type")
MAX_DETAIL_CHARS = 200
SPARE_CLOSING_TAG = regex.compile(r"</(?![^>]*(?:param|arg))[^<>]+>")
"""A closing tag that is not an argument's. A response template may leave `</function>` inside the call's text."""


class MalformedCall(Exception):
    pass


class Allowed(Struct, frozen=True):
    """What a tool's schema says of one argument."""

    types: set[str]
    """JSON's names. It is empty if the schema names none."""
    strings: set[str]
    """Those that it lists as values."""


class Tools:
    """The tools' schemas, as one reply needs them. Each answer is worked out once, however many calls ask for it."""

    def __init__(self, tools: list[dict[str, Any]]) -> None:
        self.schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        self._arguments: dict[str, dict[str | None, list[Any]]] = {}
        self._allowed: dict[tuple[str, str | None], Allowed] = {}
        self._steps = 0

    def allowed(self, name: str, key: str) -> Allowed:
        root = self.schemas.get(name, {})
        if name not in self._arguments:
            self._arguments[name] = _argument_schemas(root)
        place = key if key in self._arguments[name] else None
        if (name, place) not in self._allowed:
            # Thousands of arguments can each refer to the same huge schema.
            if self._steps > MAX_SCHEMA_STEPS:
                raise ValueError("the schemas of this reply's arguments are too large to check")
            schemas = _alternatives(self._arguments[name][place], root)
            self._steps += sum(len(_list(each.get(key))) for each in schemas for key in _LISTS) + len(schemas)
            self._allowed[name, place] = _allowed(schemas)
        return self._allowed[name, place]


def read_calls(
    body: str,
    region: Region,
    separator: regex.Pattern[str] | None,
    captures: dict[str, str],
    tools: Tools,
) -> tuple[list[Call], list[ToolCallError]]:
    """Read all the calls between one pair of tags, or raise. `captures` are the named groups of the tags."""
    field: Any = region.field
    # In tags, `7` and `"7"` look the same, unless the format has its own way to tell them apart.
    untyped = field.content in ("xml-inline", "kv-lines") and "value_parser_by" not in field.content_args
    calls, start = [], 0
    try:
        for cut in [*(separator.finditer(body) if separator else ()), None]:
            text = body[start : cut.start() if cut else None]
            if field.content == "xml-inline" and region.value:
                _check_tags(text, region.value)
            parsed = field.read(text, captures)
            calls += [_call(each, tools, untyped) for each in (parsed if isinstance(parsed, list) else [parsed])]
            if cut:
                start, captures = cut.end(), captures | cut.groupdict()
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        detail = str(error).partition("\n")[0][:MAX_DETAIL_CHARS].encode(errors="replace").decode()
        raise MalformedCall(f"The tool call cannot be read: {detail}") from error
    if not calls:
        raise MalformedCall("The list of tool calls is empty.")
    unknown = [call.name[:MAX_DETAIL_CHARS] for call in calls if call.name not in tools.schemas]
    return calls, [ToolCallError("unknown_tool", f"There is no tool named {name!r}.") for name in unknown]


def _check_tags(body: str, argument: regex.Pattern[str]) -> None:
    """Text that the pattern does not match is skipped, so a broken tag would lose an argument or merge two into one."""
    if SPARE_CLOSING_TAG.sub("", argument.sub("", body)).strip():
        raise ValueError("it has text outside its arguments' tags")
    matches = list(argument.finditer(body))
    for match in matches:
        inner = argument.finditer(body, match.start() + 1, match.end())
        if any(each.end() == match.end() for each in inner):
            raise ValueError("an argument is not closed before the next one")
    if len({match.groupdict().get("key") for match in matches}) < len(matches):
        raise ValueError("an argument is given twice")


def _call(parsed: Any, tools: Tools, untyped: bool) -> Call:
    function = parsed.get("function", parsed) if isinstance(parsed, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name.strip():
        raise ValueError("it names no tool")
    if function.keys().isdisjoint(("arguments", "parameters")) and function.keys() - {"name", "id", "type"}:
        raise ValueError('its arguments are not under "arguments"')
    arguments = function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("its arguments are not an object")
    cast = {key: _cast(value, tools.allowed(name, key), untyped) for key, value in arguments.items()}
    id = parsed.get("id")
    call = Call(id if isinstance(id, str) else "", name, json.dumps(cast, ensure_ascii=False, allow_nan=False))
    (call.id + call.name + call.arguments).encode()  # JSON can spell half a surrogate pair, which nothing can store
    return call


def _argument_schemas(root: dict[str, Any]) -> dict[str | None, list[Any]]:
    """The schemas of each named argument, and under None those of any other."""
    objects = _alternatives([root], root)
    found: dict[str | None, list[Any]] = {None: [each.get("additionalProperties") for each in objects]}
    for table in (each["properties"] for each in objects if isinstance(each.get("properties"), dict)):
        for key, schema in table.items():
            found.setdefault(key, []).append(schema)
    return found


def _alternatives(schemas: list[Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """These schemas, and those that they combine or refer to. Each comes once, so references may form cycles."""
    found: dict[int, dict[str, Any]] = {}
    waiting = list(schemas)
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        waiting += [choice for key in ("anyOf", "oneOf", "allOf") for choice in _list(schema.get(key))]
        if isinstance(reference := schema.get("$ref"), str):
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            waiting.append(target)
    return list(found.values())


def _allowed(schemas: list[dict[str, Any]]) -> Allowed:
    types, values = set(), []
    for schema in schemas:
        declared = schema.get("type", "string" if schema.keys() & {"pattern", "minLength", "maxLength"} else None)
        types |= {name for name in _list(declared) or [declared] if isinstance(name, str)}
        values += [schema["const"]] if "const" in schema else _list(schema.get("enum"))
        if schema.get("nullable"):
            types.add("null")
    types |= {JSON_TYPES[type(value)] for value in values}
    return Allowed(types, {value for value in values if isinstance(value, str)})


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _cast(value: Any, allowed: Allowed, untyped: bool) -> Any:
    types, listed = allowed.types, allowed.strings
    if not isinstance(value, str):
        # A checkpoint's own response template may have guessed the type.
        return json.dumps(value, ensure_ascii=False) if untyped and types == {"string"} else value
    if not untyped and (not types or "string" in types):
        return value
    if value not in listed and value.strip() in listed:  # a grammar allows whitespace around a listed value
        return value.strip()
    if value in listed or types == {"string"}:
        return value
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
