"""Server-sent events, which both the engine and the service stream."""

from collections.abc import AsyncIterable, AsyncIterator

from turnbridge.wire.arrays import to_json

KEEPALIVE = b": keep-alive\n\n"


def event(data: object, name: str | None = None) -> bytes:
    """One event. `bytes` are taken as ready JSON."""
    head = b"event: %s\n" % name.encode() if name else b""
    return b"%sdata: %s\n\n" % (head, data if isinstance(data, bytes) else to_json(data))


async def read_events(stream: AsyncIterable[bytes]) -> AsyncIterator[tuple[bytes, bytes]]:
    """Each event's name and data. A line can be megabytes long, so its pieces are joined only when it is whole."""
    name, pieces = b"", list[bytes]()
    async for received in stream:
        *ends, rest = received.split(b"\n")
        for end in ends:
            line, pieces = b"".join([*pieces, end]), []
            if line.startswith(b"event:"):
                name = line[6:].strip()
            elif line.startswith(b"data:"):
                yield name, line[5:]
        pieces.append(rest)
