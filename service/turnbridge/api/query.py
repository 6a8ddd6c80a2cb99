"""Query strings, held to the same standard as bodies: an unknown or bad value is named."""

from typing import TypeVar

import msgspec
from aiohttp import web

from turnbridge.errors import InvalidRequest
from turnbridge.limits import invalid_request

T = TypeVar("T", bound=msgspec.Struct)


def read_query(request: web.Request, shape: type[T]) -> T:
    """A list field takes a repeated key, and a dict field takes keys of the form `FIELD.KEY`."""
    kinds = {field.encode_name: field.default_factory for field in msgspec.structs.fields(shape)}
    values: dict[str, object] = {}
    nested: dict[str, dict[str, str]] = {}
    for key in request.query:
        given = request.query.getall(key)
        name, dot, inner = key.partition(".")
        if kinds.get(key) is list:
            values[key] = given
        elif len(given) > 1:
            raise InvalidRequest(f"{key[:100]!a} is given more than once.")
        elif dot and kinds.get(name) is dict:
            nested.setdefault(name, {})[inner] = given[0]
        else:
            values[key] = given[0]
    try:
        msgspec.json.encode([values, nested])  # refuses bytes that were not UTF-8
        return msgspec.convert(values | nested, shape, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise invalid_request(str(error)) from error
