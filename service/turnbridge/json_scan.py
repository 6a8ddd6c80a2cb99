"""Looks through JSON without decoding it: how many values it has, and where the media of a large body is.

The decoder keeps the GIL for a whole document, and a text with one emoji takes four bytes for each character. So it is
given only a bounded amount, and everything here works in steps of a millisecond or so.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate

import msgspec

from turnbridge.errors import InvalidMedia, TooLarge
from turnbridge.settings import Settings

STRUCTURE_WEIGHT = 5
"""A comma or bracket outside strings makes an object. One inside does so only where the string holds JSON itself."""
_WINDOW = 4096
_STRIDE = 2**20


def _windows(json: bytes, start: int, end: int) -> Iterator[tuple[int, int, bytes | None]]:
    """Consecutive spans. Each has its bytes, with every escaped quote blanked out, or None if it has no quote."""
    while start < end:
        quote = json.find(b'"', start, stop := min(start + _STRIDE, end))
        stop = (stop if quote < 0 else quote) - 1
        if stop - start >= _WINDOW and json[stop - 1] != ord("\\"):  # or it might end inside an escape
            yield start, stop, None
        else:
            window = json[start : min(start + _WINDOW, end)].replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
            if window.endswith(b"\\") and start + len(window) < end:
                window = window[:-1]
            yield start, (stop := start + len(window)), window
        start = stop


def _count_marks(json: bytes, start: int, end: int) -> int:
    # find() crosses base64 many times faster than count()
    return sum(json.count(mark, at, end) for mark in b",[{" if (at := json.find(mark, start, end)) >= 0)


def count_values(json: bytes, start: int, end: int) -> int:
    """The weighted commas and opening brackets in a span that starts outside any string."""
    count, is_inside = 0, False
    for at, stop, window in _windows(json, start, end):
        if window is None:
            count += _count_marks(json, at, stop) * (1 if is_inside else STRUCTURE_WEIGHT)
            continue
        parts = window.split(b'"')
        outside = b"".join(parts[is_inside::2])
        count += _count_marks(window, 0, len(window)) + _count_marks(outside, 0, len(outside)) * (STRUCTURE_WEIGHT - 1)
        is_inside ^= len(parts) % 2 == 0
    return count


def check_breadth(json: bytes, settings: Settings, num_counted: int = 0) -> None:
    """Refuses a body that would decode into too many objects. `num_counted` are those of a part left out."""
    room = settings.max_json_values - num_counted
    if STRUCTURE_WEIGHT * len(json) > room and count_values(json, 0, len(json)) > room:
        raise TooLarge(
            f"A body may hold {settings.max_json_values} commas and opening brackets, where each outside a string "
            f"counts as {STRUCTURE_WEIGHT} (max_json_values)."
        )


def long_strings(json: bytes) -> Iterator[tuple[int, int]]:
    """The spans of the strings that are longer than 4 KiB, without their quotes."""
    opened: int | None = None
    for at, _, window in _windows(json, 0, len(json)):
        if window and (num_quotes := window.count(b'"')):
            if opened is not None and (closed := at + window.index(b'"')) - opened > _WINDOW:
                yield opened, closed
            is_inside = (opened is not None) ^ (num_quotes % 2 == 1)
            opened = at + window.rindex(b'"') + 1 if is_inside else None


class Body:
    """A request's body, in the pieces that it came in. Most of a resent history is only hashed, and never joined."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces or [b""]
        self._starts = [0, *accumulate(map(len, self.pieces))]

    def __len__(self) -> int:
        return self._starts[-1]

    def views(self, start: int, end: int) -> Iterator[memoryview]:
        """The bytes of this span, as far as the body goes."""
        for at in range(bisect_right(self._starts, start) - 1, min(bisect_left(self._starts, end), len(self.pieces))):
            yield memoryview(self.pieces[at])[max(start - self._starts[at], 0) : end - self._starts[at]]

    def span(self, start: int, end: int) -> bytes:
        return b"".join(self.views(start, end))

    def joined(self) -> bytes:
        if len(self.pieces) > 1:
            self.pieces, self._starts = [b"".join(self.pieces)], [0, len(self)]
        return self.pieces[0]


class SplitBody(bytes):
    """A body whose long media strings are replaced by names. The same string always gets the same name."""

    media: Mapping[str, memoryview] = {}
    """Each as it stood between its quotes."""

    def pieces(self, name: str, origin: str) -> Iterator[str]:
        """The string that a name stands for. No piece ends inside an escape."""
        left = self.media[name]
        while left:
            piece = bytes(left[:_STRIDE])
            if len(left) > _STRIDE and (at := piece.find(b"\\", -6)) >= 0:
                piece = piece[:at]
            left = left[len(piece) :]
            try:
                yield msgspec.json.decode(b'"%s"' % piece, type=str)
            except (msgspec.DecodeError, UnicodeError):
                raise InvalidMedia("The data is not valid base64.", origin) from None
