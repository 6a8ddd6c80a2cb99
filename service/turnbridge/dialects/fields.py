"""The top level of a request. Each field is honoured, ignored for a stated reason, or refused by name."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from turnbridge.chat import Setup
from turnbridge.errors import InvalidRequest, UnsupportedContent
from turnbridge.intake import decode_json
from turnbridge.rollout.tree import Digest
from turnbridge.settings import Settings

T = TypeVar("T")

Fields = dict[str, list[Raw] | dict[str, Raw] | str | int | float | bool | None]
"""A body decoded one level deep. Its `Raw` values are views that keep the whole body alive."""


class Alias(Struct, frozen=True):
    """A tool as its harness knows it, where the model sees a plain function in its place."""

    namespace: str | None
    name: str
    is_custom: bool


class ToolSet(Struct, frozen=True):
    """A request's tools and template arguments, translated and checked."""

    setup: Setup
    digest: Digest
    aliases: dict[str, Alias]
    weight: int
    """About how much memory it holds."""

    @property
    def names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.setup.tools]


class Unsupported(Struct, frozen=True):
    why: str
    unless: tuple[Any, ...] = ()
    """The values that ask for nothing. So do null and the empty ones."""


def read_fields(
    fields: Fields, shape: type[T], ignored: frozenset[str], refused: Mapping[str, Unsupported], settings: Settings
) -> T:
    """The result holds no view of the body."""
    kept = {name: value for name, value in fields.items() if value is not None and name not in ignored}
    for name in [name for name in kept if name in refused]:
        value = decode_json(msgspec.json.encode(kept.pop(name)), object, settings, name)
        if value not in ("", [], {}, *refused[name].unless):
            raise unsupported(name, refused[name].why)
    return decode_json(msgspec.json.encode(kept), shape, settings)


def unsupported(param: str, why: str) -> InvalidRequest:
    return InvalidRequest(f"{param} is not supported: {why}.", param)


def need(value: T | None, origin: str, field: str) -> T:
    if value is None:
        raise InvalidRequest(f"{origin} needs the field {field!r}.", f"{origin}.{field}")
    return value


def unusable(what: str, kind: str, origin: str, advice: str) -> UnsupportedContent:
    return UnsupportedContent(f"This {what}'s type, {kind[:100]!r}, cannot be used. {advice}", origin)
