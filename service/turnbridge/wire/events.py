"""Bodies that come in pieces, and server-sent events, which both the engine and the service stream."""

import io
from collections.abc import AsyncIterable, AsyncIterator

from turnbridge.wire.arrays import to_json

KEEPALIVE = b": keep-alive\n\n"
_MOST_JOINED, _MOST_PIECES = 2**24, 2**12


class Received:
    """Bytes that come in pieces. Most are joined once, at their end, which is the fewest copies.

    Joining hundreds of megabytes would hold up the event loop and double the memory, so those grow in a buffer.
    """

    def __init__(self, expected_size: int | None = None) -> None:
        self.size = 0
        self._is_large = (expected_size or 0) > _MOST_JOINED
        self._pieces: list[bytes] = []
        self._buffer = io.BytesIO()

    def add(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self.size += len(piece)
        if self._is_large or self.size > _MOST_JOINED or len(self._pieces) > _MOST_PIECES:
            self._buffer.writelines(self._pieces)
            self._pieces.clear()

    def take_pieces(self) -> list[bytes]:
        """Like `take`, with no copy."""
        if self._buffer.tell():
            return [self.take()]
        pieces, self._pieces, self.size = self._pieces, [], 0
        return pieces

    def take(self) -> bytes:
        """All of them. It is empty afterwards."""
        pieces, buffer = self._pieces, self._buffer
        self.size, self._pieces, self._buffer = 0, [], io.BytesIO()
        if not buffer.tell():
            return b"".join(pieces)
        buffer.writelines(pieces)
        return buffer.getvalue()


def event(data: object, name: str | None = None) -> bytes:
    """One event. `bytes` are taken as ready JSON."""
    head = b"event: %s\n" % name.encode() if name else b""
    return b"%sdata: %s\n\n" % (head, data if isinstance(data, bytes) else to_json(data))


async def read_events(stream: AsyncIterable[bytes]) -> AsyncIterator[tuple[bytes, bytes]]:
    """Each event's name and JSON. A line can have hundreds of megabytes, and is not copied once it is whole."""
    name, line, is_data = b"", Received(), False
    async for received in stream:
        at = 0
        while at < len(received):
            end = received.find(b"\n", at)  # many times as fast as `split` on a long line
            piece, at = (received[at:], len(received)) if end < 0 else (received[at:end], end + 1)
            if not is_data:  # the field's name comes off while the line is still short
                is_data = (piece := line.take() + piece).startswith(b"data:")
                piece = piece[5:] if is_data else piece
            line.add(piece)
            del piece
            if end >= 0 and is_data:
                is_data = False
                yield name, line.take()
            elif end >= 0 and (field := line.take()).startswith(b"event:"):
                name = field[6:].strip()
        del received
