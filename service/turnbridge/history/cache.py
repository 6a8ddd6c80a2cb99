"""Remembers what the start of a history was translated to, so that resent bytes are only hashed.

An entry is found by the hash of the bytes that it was made from, and holds only what follows from those bytes. It
knows nothing of stored turns. Matching always starts from the root, so the cache cannot change which turn is found.

The hash has 128 bits and is not cryptographic. Each rollout has its own cache, so a caller who forged a collision would
get only what sending the other bytes gets it.
"""

import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import TypeVar

from msgspec import Raw, Struct
from xxhash import xxh3_128

from turnbridge.chat import Message
from turnbridge.dialects.fields import Fields, ToolSet
from turnbridge.history.match import History
from turnbridge.intake import decode_json, without_half_pairs
from turnbridge.json_scan import Body, count_values
from turnbridge.settings import Settings

T = TypeVar("T")

_MAX_PREFIXES = 24
_MAX_TOOL_SETS = 4
_MAX_MEDIA = 64
_MAX_INDENT = 256
_COMMA = re.compile(rb"[ \t\r\n]*,[ \t\r\n]*")


class Prefix(Struct, frozen=True, kw_only=True):
    """The first items of a history. They end in a user message or a tool result, which nothing later can join."""

    size: int
    text_size: int
    """`size` without its media."""
    num_items: int
    num_values: int
    num_media: int
    head: bytes
    """A hash of the tools and the system prompt that it was read under."""
    history: History
    item_tools: dict[int, Raw]
    """The lists of tools that its items add, by the item's index."""
    messages: list[Message] | None
    """Kept only for a harness that edits its history, since a fork's tail can start inside the prefix."""


class HistoryCache:
    """One for each rollout. Its dictionaries have their oldest entry first."""

    def __init__(self) -> None:
        self.prefixes: dict[bytes, Prefix] = {}
        self.tool_sets: dict[bytes, ToolSet] = {}
        self.media: dict[bytes, str] = {}
        """The SHA-256 of recent files, by a hash of their base64. Such a harness sends each a few times."""
        self.keeps_messages = False
        self.weight = 0
        """About how much memory it holds."""

    def add_prefix(self, key: bytes, prefix: Prefix) -> None:
        _put(self.prefixes, key, prefix, _MAX_PREFIXES)
        self._weigh()

    def add_media(self, key: bytes, media_hash: str) -> None:
        _put(self.media, key, media_hash, _MAX_MEDIA)

    def add_tool_set(self, key: bytes, tool_set: ToolSet) -> None:
        is_new = key not in self.tool_sets
        _put(self.tool_sets, key, tool_set, _MAX_TOOL_SETS)
        if is_new:
            self._weigh()

    def _weigh(self) -> None:
        # The prefixes of one history share their digests, so only the longest counts in full.
        lengths = [len(prefix.history.digests) for prefix in self.prefixes.values()]
        tools = sum(tool_set.weight for tool_set in self.tool_sets.values())
        texts = 2 * max((prefix.text_size for prefix in self.prefixes.values() if prefix.messages), default=0)
        self.weight = 512 * max(lengths, default=0) + 24 * sum(lengths) + 1024 * len(lengths) + tools + texts


def _put(entries: dict[bytes, T], key: bytes, value: T, capacity: int) -> None:
    entries.pop(key, None)
    entries[key] = value
    if len(entries) > capacity:
        del entries[next(iter(entries))]


@cache
def _opening(field: str) -> re.Pattern[bytes]:
    return re.compile(rb'"%s"[ \t\r\n]*:[ \t\r\n]*\[[ \t\r\n]*' % field.encode())


class Hit(Struct, frozen=True):
    key: bytes
    prefix: Prefix
    hasher: xxh3_128
    """As it stood at the prefix's end."""


class RequestBytes:
    """A request's body, whose history is the list `field`."""

    def __init__(self, data: Body, field: str, dialect: str) -> None:
        self.data = data
        self._field = field
        self._hasher = xxh3_128(dialect.encode())
        self._stand_in = b'"%s"' % secrets.token_hex(8).encode()
        self._rests: dict[int, bytes] = {}
        # A guess, since the same text can stand deeper in the JSON. Both methods that rely on it check it.
        opening = _opening(field).search(data.pieces[0]) or _opening(field).search(data.joined())
        self._start = opening.end() if opening else len(data)

    def hits(self, prefixes: Mapping[bytes, Prefix]) -> list[Hit]:
        """The prefixes that the history starts with and goes on from, the longest first."""
        hits, hasher, at = [], self._hasher.copy(), self._start
        for end in sorted({self._start + prefix.size for prefix in prefixes.values()}):
            if _COMMA.match(self.data.span(end, end + _MAX_INDENT)):
                for view in self.data.views(at, end):
                    hasher.update(view)
                at, key = end, hasher.digest()
                if key in prefixes:
                    hits.append(Hit(key, prefixes[key], hasher.copy()))
        return hits[::-1]

    def fields_after(self, prefix: Prefix, settings: Settings) -> Fields | None:
        """The body without the prefix's items. None if they were not the start of the history after all."""
        rest, _ = self._without(prefix)
        fields = decode_json(rest, Fields, settings, num_counted=prefix.num_values)
        items = fields.get(self._field)
        return fields if isinstance(items, list) and items and items.pop(0) == Raw(self._stand_in) else None

    def _without(self, prefix: Prefix | None) -> tuple[bytes, int]:
        """The body with one string in place of the prefix's items, and where the other items start in it."""
        data, start = self.data, self._start
        if prefix is None:
            return data.joined(), start
        if prefix.size not in self._rests:
            after = data.views(start + prefix.size, len(data))
            self._rests[prefix.size] = b"".join((*data.views(0, start), self._stand_in, *after))
        return self._rests[prefix.size], start + len(self._stand_in)

    def measure(
        self, hit: Hit | None, items: Sequence[Raw], counts: Collection[int]
    ) -> Iterator[tuple[bytes, int, int]]:
        """The key, size and number of values of the prefix that ends after each of `counts` items beyond the hit."""
        hasher = (hit.hasher if hit else self._hasher).copy()
        skipped, num_values = (hit.prefix.size, hit.prefix.num_values) if hit else (0, 0)
        data, start = self._without(hit.prefix if hit else None)
        at = hashed = start
        for count, item in enumerate(items, start=1):
            if hit or at > start:
                comma = _COMMA.match(data, at)
                at = comma.end() if comma else len(data)
            if not data.startswith(item, at) and Raw(without_half_pairs(data[at : at + len(item)])) != item:
                return
            at += len(item)
            if count in counts:
                hasher.update(memoryview(data)[hashed:at])
                num_values += count_values(data, hashed, at)
                hashed = at
                yield hasher.digest(), skipped + at - start, num_values
