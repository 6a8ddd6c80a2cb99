"""Bounds on JSON from callers, and the one function that decodes it."""

import re
from typing import Any, TypeVar

import msgspec

from turnbridge.errors import InvalidRequest, TooLarge
from turnbridge.settings import Settings

T = TypeVar("T")

_WINDOW = 16384
_PLACE = re.compile(r" - at (?:`key` in )?`\$\.?(.*)`$")
_HALF_PAIR = re.compile(rb"\\u(?<!\\\\u)[dD][89abAB]\w\w(?!\\u[dD][c-fC-F])")
_FIELD = re.compile(r"(?:unknown|missing required) field `(.*?)`")


def decode_json(data: bytes | msgspec.Raw, shape: type[T], settings: Settings, origin: str = "") -> T:
    """`origin` is where `data` stands in its request. Values left as `Raw` are not checked for depth."""
    if isinstance(data, bytes):  # a `Raw` is a piece of a body that has been counted
        _check_breadth(data, settings)
    try:
        value = msgspec.json.decode(data, type=shape)
    except msgspec.ValidationError as error:
        raise invalid_request(str(error), origin) from error
    except (msgspec.DecodeError, UnicodeError) as error:
        # Text cut inside an emoji has one, and msgspec may call that a truncated body.
        half = _HALF_PAIR.search(memoryview(data))
        cause = f"{half[0].decode()} at byte {half.start()} is half of a surrogate pair." if half else error
        raise InvalidRequest(f"The body is not valid JSON: {cause}", origin or None) from error
    except RecursionError as error:
        raise _too_deep(settings, origin) from error
    _check_depth(value, settings, origin)
    return value


def invalid_request(message: str, origin: str = "") -> InvalidRequest:
    """From a message of msgspec."""
    place, field = _PLACE.search(message), _FIELD.search(message)
    steps = (origin, place and place[1], field and field[1][:100])
    param = ".".join(step for step in steps if step).replace(".[", "[")
    problem = _PLACE.sub("", message)[:300]
    return InvalidRequest(f"{param}: {problem}" if param else problem, param or None)


def _too_deep(settings: Settings, origin: str) -> TooLarge:
    return TooLarge(f"JSON may nest {settings.max_json_depth} levels deep (max_json_depth).", origin or None)


def _check_depth(value: Any, settings: Settings, origin: str = "") -> None:
    level = [value]
    for _ in range(settings.max_json_depth + 1):
        containers = [item for item in level if isinstance(item, (dict, list, msgspec.Struct))]
        if not containers:
            return
        level = []
        for item in containers:
            if isinstance(item, msgspec.Struct):
                level += msgspec.structs.astuple(item)
            elif isinstance(item, dict):
                level += item.values()
            elif item and not isinstance(item[0], msgspec.Raw):
                level += item
    raise _too_deep(settings, origin)


def _check_breadth(body: bytes, settings: Settings) -> None:
    """Refuse a body that would decode into millions of objects, before decoding it."""
    room = settings.max_json_values
    if len(body) <= room:
        return
    for mark in b",[{":
        at = body.find(mark)  # find() crosses base64 many times faster than count()
        while at >= 0:
            room -= body.count(mark, at, at + _WINDOW)
            if room < 0:
                raise TooLarge(
                    f"A body may hold {settings.max_json_values} commas and opening brackets (max_json_values)."
                )
            at = body.find(mark, at + _WINDOW)
