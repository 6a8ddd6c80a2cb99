"""Server-sent events, which both the engine and the service stream."""

import io
from collections.abc import AsyncIterable, AsyncIterator

from turnbridge.wire.arrays import to_json

KEEPALIVE = b": keep-alive\n\n"


def event(data: object, name: str | None = None) -> bytes:
    """One event. `bytes` are taken as ready JSON."""
    head = b"event: %s\n" % name.encode() if name else b""
    return b"%sdata: %s\n\n" % (head, data if isinstance(data, bytes) else to_json(data))


async def read_events(stream: AsyncIterable[bytes]) -> AsyncIterator[tuple[bytes, bytes]]:
    """Each event's name and JSON. A line can have hundreds of megabytes, and is not copied once it is whole."""
    name, line = b"", io.BytesIO()
    async for received in stream:
        *ends, rest = received.split(b"\n")
        for end in ends:
            if line.tell():
                line.write(end)
                line.seek(0)
                if is_data := line.read(5) == b"data:":
                    line.seek(0)
                    line.write(b"     ")  # JSON may start with spaces, and cutting these off would copy the rest
                whole, line = line.getvalue(), io.BytesIO()
                if is_data:
                    yield name, whole
                    continue
            else:
                whole = end
            if whole.startswith(b"event:"):
                name = whole[6:].strip()
            elif whole.startswith(b"data:"):
                yield name, whole[5:]
        line.write(rest)
