"""The fields of a `response_template`: their tags, and how the text between the tags becomes a value.

The format is transformers'. It is read here because trainers pin versions of transformers that do not have it yet.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
import regex
from msgspec import Meta, Struct

Args = dict[str, Any]
Tag = Annotated[str, Meta(min_length=1)]
Tags = Tag | Annotated[list[Tag], Meta(min_length=1)] | None

_REFERENCE = regex.compile(r"\{(\w+(?:\.\w+)*)\}")
"""In a `transform`, as in `{content.args}`."""


class Field(Struct, frozen=True, forbid_unknown_fields=True):
    open: Tags = None
    open_pattern: str | None = None
    close: Tags = None
    close_pattern: str | None = None
    content: str = "text"
    """A key of `_READERS`."""
    content_args: Args = {}
    transform: Any = None
    transform_each: bool = False
    # These three change nothing here: any field may be absent or repeat.
    optional: bool = True
    repeats: bool = False
    join: str | None = None

    def __post_init__(self) -> None:
        if self.content not in _READERS:
            raise ValueError(f"content is {self.content!r}, which is not one of: {', '.join(_READERS)}")
        if self.content == "xml-inline" and "tag_pattern" not in self.content_args:
            raise ValueError("xml-inline needs content_args.tag_pattern")
        groups = [name for pattern in self.patterns if pattern for name in pattern.groupindex]
        if self.transform is None and (groups or self.transform_each):
            raise ValueError("named groups and transform_each need a transform")
        for text in _strings_in(self.transform):
            if _REFERENCE.search(text) and not _REFERENCE.fullmatch(text):
                raise ValueError(f"in a transform, a reference must be the whole string, unlike in {text!r}")

    @property
    def open_literals(self) -> list[str]:
        return _as_list(self.open)

    @property
    def close_literals(self) -> list[str]:
        return _as_list(self.close)

    @property
    def patterns(self) -> tuple[regex.Pattern[str] | None, regex.Pattern[str] | None]:
        """What opens it and what closes it."""
        return _pattern(self.open_literals, self.open_pattern), _pattern(self.close_literals, self.close_pattern)

    def read(self, text: str, captures: dict[str, str]) -> Any:
        """`captures` are the named groups of its tags. Bad text raises ValueError, KeyError or TypeError."""
        value = _READERS[self.content](text, self.content_args)
        if self.transform is None:
            return value
        if not self.transform_each:
            return _filled(self.transform, captures | {"content": value})
        if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
            raise ValueError("it is not a list of objects")
        return [_filled(self.transform, captures | item) for item in value]


class _Template(Struct, forbid_unknown_fields=True):
    fields: Annotated[dict[str, Field], Meta(min_length=1)]
    version: Literal[1] = 1
    defaults: Args = {}
    # An anchor finds the generation prompt in a whole chat. The renderer knows where that is.
    start_anchor: Tags = None
    start_anchor_pattern: str | None = None


def read_fields(response_template: dict[str, Any]) -> dict[str, Field]:
    """Raises ValueError if the template is not valid."""
    try:
        fields = msgspec.convert(response_template, _Template).fields
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error
    unopened = [name for name, field in fields.items() if field.patterns[0] is None]
    if "tool_calls" in unopened:
        raise ValueError("tool_calls needs an open or an open_pattern.")
    if len(unopened) > 1:
        raise ValueError(f"only one field may lack an open and an open_pattern, not {' and '.join(unopened)}.")
    return fields


def _as_list(tags: Tags) -> list[str]:
    return [tags] if isinstance(tags, str) else tags or []


def _pattern(literals: list[str], pattern: str | None) -> regex.Pattern[str] | None:
    if literals and pattern is not None:
        raise ValueError("a tag is given both as text and as a pattern")
    if literals:  # the longest first, in case another is its beginning
        pattern = "|".join(map(regex.escape, sorted(literals, key=len, reverse=True)))
    try:
        return None if pattern is None else regex.compile(pattern, regex.DOTALL)
    except regex.error as error:
        raise ValueError(f"{pattern!r} is not a valid pattern: {error}") from error


def _strings_in(shape: Any) -> Iterator[str]:
    if isinstance(shape, str):
        yield shape
    elif isinstance(shape, dict | list):
        for inner in shape.values() if isinstance(shape, dict) else shape:
            yield from _strings_in(inner)


def _filled(shape: Any, values: dict[str, Any]) -> Any:
    """The shape, with each reference replaced by its value."""
    match shape:
        case dict():
            return {key: _filled(inner, values) for key, inner in shape.items()}
        case list():
            return [_filled(inner, values) for inner in shape]
        case str() if reference := _REFERENCE.fullmatch(shape):
            found: Any = values
            for key in reference[1].split("."):
                if not (isinstance(found, dict) and key in found):
                    raise ValueError(f"it has no {key!r}")
                found = found[key]
            return found
    return shape


def _plain(text: str, args: Args) -> str:
    return text.strip() if args.get("strip", True) else text


def _inner_value(text: str, reader: Args | None) -> Any:
    return text if reader is None else _READERS[reader.get("name", "text")](text, reader.get("args", {}))


def _json(text: str, args: Args) -> Any:
    delimiters, has_bare_keys = args.get("string_delims", ()), args.get("unquoted_keys", False)
    try:
        return json.loads(_standard_json(text, delimiters, has_bare_keys) if delimiters or has_bare_keys else text)
    except json.JSONDecodeError as error:
        if args.get("allow_non_json"):
            return _plain(text, args)
        raise ValueError(f"it is not JSON: {error}") from error


def _standard_json(text: str, delimiters: Sequence[Sequence[str]], has_bare_keys: bool) -> str:
    """Quotes the strings that stand between a model's own delimiters, and bare keys, which can be such as `-i`."""
    choices = [f"{regex.escape(open)}(?P<string>.*?){regex.escape(close)}" for open, close in delimiters]
    choices.append(r'"(?:\\.|[^"\\])*+"')  # what looks like a key inside a JSON string stays as it is
    if has_bare_keys:
        choices.append(r"""(?<=[{,])(?P<key>[^"'{}[\],:<]++)(?=:)""")

    def quoted(match: regex.Match[str]) -> str:
        if match.lastgroup is None:
            return match[0]
        return json.dumps(match["key"].strip() if match.lastgroup == "key" else match["string"])

    return regex.sub("|".join(choices), quoted, text, flags=regex.DOTALL)


def _tagged(text: str, args: Args) -> dict[str, Any]:
    """`value_parser_by` lets a group of the pattern choose how the value is read, as `string="false"` does."""
    choice = args.get("value_parser_by") or {"group": None, "parsers": {}}
    found: dict[str, list[Any]] = {}
    for match in regex.finditer(args["tag_pattern"], text, flags=regex.DOTALL):
        groups = match.groupdict()
        if groups.get("key") is None:
            raise ValueError("an argument has no name")
        reader = choice["parsers"].get(choice["group"] and groups[choice["group"]], args.get("value_parser"))
        found.setdefault(groups["key"], []).append(_inner_value(groups.get("value", ""), reader))
    return {key: each if each[1:] and args.get("merge_duplicates") else each[-1] for key, each in found.items()}


def _lines(text: str, args: Args) -> dict[str, Any]:
    pairs = [_plain(line, args).partition(args.get("kv_sep", ":")) for line in text.split(args.get("line_sep", "\n"))]
    reader = args.get("value_parser")
    return {_plain(key, args): _inner_value(_plain(value, args), reader) for key, sign, value in pairs if sign}


_NAME = r"[A-Za-z_][A-Za-z0-9_]*+(?:[-.][A-Za-z0-9_]++)*+"
_STRING = r"""(?:'(?:[^'\\\n\r]|\\.)*+'|"(?:[^"\\\n\r]|\\.)*+")"""
_NUMBER = r"-?[0-9][-+.0-9eE]*+"  # loosely, since JSON's parser reads it afterwards
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def _enclosed(open: str, item: str, close: str) -> str:
    return rf"\{open}\s*+(?:{item}\s*+(?:,\s*+{item}\s*+)*+)?+\{close}"


_VALUE = "|".join(
    [
        f"{_STRING}|{_NUMBER}|[Tt]rue|[Ff]alse|None|null",
        _enclosed("[", "(?&value)", "]"),
        _enclosed("{", rf"{_STRING}\s*+:\s*+(?&value)", "}"),
    ]
)
_CALL = rf"{_NAME}\s*+" + _enclosed("(", rf"{_NAME}\s*+=\s*+(?&value)", ")")
_CALLS = regex.compile(rf"(?(DEFINE)(?P<value>(?>{_VALUE})))\s*+{_enclosed('[', _CALL, ']')}\s*+")
_PIECE = regex.compile(rf"(?P<string>{_STRING})|{_NUMBER}|(?P<name>{_NAME})\s*+(?P<sign>[(=])?|\)")


def _python_calls(text: str, args: Args) -> Any:
    """`[find(city='Oslo')]`. Python's own parser would refuse names such as `get-time` and `from`."""
    if not _CALLS.fullmatch(text):
        raise ValueError("it is not a list of calls with keyword arguments and literal values")
    return json.loads(_PIECE.sub(_as_json, text), object_pairs_hook=_without_repeats, strict=False)


def _as_json(piece: regex.Match[str]) -> str:
    if string := piece["string"]:
        changes = {"\\'": "'", '"': '\\"'}
        return '"' + regex.sub(r'\\.|"', lambda found: changes.get(found[0], found[0]), string[1:-1]) + '"'
    if name := piece["name"]:
        by_sign = {"(": f'{{"name": "{name}", "arguments": {{', "=": f'"{name}":'}
        return by_sign.get(piece["sign"]) or _CONSTANTS.get(name, name)
    return "}}" if piece[0] == ")" else piece[0]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a name is given twice")
    return found


_READERS: dict[str, Callable[[str, Args], Any]] = {
    "text": _plain,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, args: _plain(text, args).lower() in ("1", "true"),
    "json": _json,
    "xml-inline": _tagged,
    "kv-lines": _lines,
    "python-call-list": _python_calls,
}
