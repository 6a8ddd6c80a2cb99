"""Reading a request's body and headers, within the limits."""

import asyncio
import re
import time
from typing import TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError

from turnbridge.api.admission import ADMISSION, TICKET
from turnbridge.api.routes import BRIDGE
from turnbridge.errors import InvalidRequest, TooLarge
from turnbridge.limits import decode_json

T = TypeVar("T")

RECEIVED = web.RequestKey("received", float)
"""When the body had arrived, by `perf_counter`."""

_HEADER_TEXT = re.compile(r"[ -~]{1,512}")


async def read_body(request: web.Request) -> bytes:
    """aiohttp has undone any `Content-Encoding`, a bounded piece at a time."""
    settings, ticket = request.app[BRIDGE].settings, request[TICKET]
    limit = min(settings.max_body_bytes, settings.max_bytes_in_flight)

    def make_room(size: int) -> None:
        if size > limit:
            raise TooLarge(f"A request's body may have {limit:d} bytes (max_body_bytes).")
        ticket.grow_to(size)

    make_room(request.content_length or 0)
    pieces, size = [], 0
    try:
        async with asyncio.timeout(settings.body_timeout):
            while not request.content.at_eof():
                piece, _ = await request.content.readchunk()  # unlike `readany`, it does not join and copy
                size += len(piece)
                make_room(size)
                pieces.append(piece)
    except TimeoutError:
        raise InvalidRequest(f"The body did not arrive in {settings.body_timeout:g} s (body_timeout).") from None
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise InvalidRequest("The body does not fit its Content-Encoding or its length.") from error
    request[RECEIVED] = time.perf_counter()
    await request.app[ADMISSION].pacer.wait()
    return b"".join(pieces).removeprefix(b"\xef\xbb\xbf")  # editors on Windows start a file with this mark


async def read_json(request: web.Request, shape: type[T]) -> T:
    """No body reads as `{}`."""
    return decode_json(await read_body(request) or b"{}", shape, request.app[BRIDGE].settings)


def idempotency_key(request: web.Request) -> str | None:
    key = request.headers.get("Idempotency-Key")
    if key is not None and not _HEADER_TEXT.fullmatch(key):
        raise InvalidRequest("Idempotency-Key must be 1 to 512 printable ASCII characters.", "Idempotency-Key")
    return key


def trace_headers(request: web.Request) -> dict[str, str]:
    """W3C trace context has a receiver drop what it cannot parse."""
    headers = request.headers
    return {
        name: headers[name] for name in ("traceparent", "tracestate") if _HEADER_TEXT.fullmatch(headers.get(name, ""))
    }
