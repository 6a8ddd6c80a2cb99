"""Recognise, by its hash, the part of a body's history that an earlier request had, and parse only the rest."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from blake3 import blake3
from msgspec import Raw, Struct

from turnbridge.api.dialects.fields import Fields
from turnbridge.bridge.shortcuts import Checkpoint
from turnbridge.limits import decode_json
from turnbridge.settings import Settings

_COMMA = re.compile(rb"[ \t\r\n]*,[ \t\r\n]*")


@cache
def _opening(field: str) -> re.Pattern[bytes]:
    return re.compile(rb'"%s"[ \t\r\n]*:[ \t\r\n]*\[[ \t\r\n]*' % field.encode())


class Hit(Struct, frozen=True):
    key: bytes
    checkpoint: Checkpoint
    hasher: blake3
    """As it stood at the checkpoint."""


class Body:
    def __init__(self, data: bytes, field: str, dialect: str) -> None:
        self.data = data
        self._field = field
        self._hasher = blake3(dialect.encode())
        # A guess, since the same text can stand deeper in the JSON. Whatever relies on it checks it.
        opening = _opening(field).search(data)
        self._start = opening.end() if opening else len(data)

    def hits(self, checkpoints: Mapping[bytes, Checkpoint]) -> list[Hit]:
        """The checkpoints that the history starts with and goes on from, the longest first."""
        hits, hasher, at = [], self._hasher.copy(), self._start
        for end in sorted({self._start + checkpoint.size for checkpoint in checkpoints.values()}):
            if _COMMA.match(self.data, end):
                hasher.update(memoryview(self.data)[at:end])
                at, key = end, hasher.digest()
                if key in checkpoints:
                    hits.append(Hit(key, checkpoints[key], hasher.copy()))
        return hits[::-1]

    def fields_after(self, hit: Hit, settings: Settings) -> Fields | None:
        """The body without the items that the hit covers."""
        view, stand_in = memoryview(self.data), b'"%s"' % secrets.token_hex(8).encode()
        rest = b"".join((view[: self._start], stand_in, view[self._start + hit.checkpoint.size :]))
        fields = decode_json(rest, Fields, settings)
        items = fields.get(self._field)
        return fields if isinstance(items, list) and items and items.pop(0) == Raw(stand_in) else None

    def keys(self, hit: Hit | None, items: Sequence[Raw], counts: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        """The history's size and key after each of these rising counts of `items`, which follow the hit."""
        hasher = (hit.hasher if hit else self._hasher).copy()
        at = hashed = self._start + (hit.checkpoint.size if hit else 0)
        for count, item in enumerate(items, start=1):
            if at > self._start:
                comma = _COMMA.match(self.data, at)
                at = comma.end() if comma else len(self.data)
            if not self.data.startswith(item, at):
                return
            at += len(item)
            if count in counts:
                hasher.update(memoryview(self.data)[hashed:at])
                hashed = at
                yield at - self._start, hasher.digest()
