"""Receives a request's body: counted as it arrives, decompressed in steps, and within its limits."""

import asyncio
import secrets
import zlib
from collections.abc import Iterator
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from xxhash import xxh3_128_hexdigest

from turnbridge.api.access import ADMISSION, TICKET
from turnbridge.concurrency import offload
from turnbridge.errors import BridgeError, InvalidRequest, TooLarge
from turnbridge.intake import decode_json
from turnbridge.json_scan import Body, SplitBody, count_values, long_strings
from turnbridge.settings import Settings
from turnbridge.wire.events import Received

_STEP = 2**18  # bytes to take or to inflate before other callers get a turn
_INPUT_STEP = 2**14
_BOM = b"\xef\xbb\xbf"  # editors on Windows start a file with this mark
_GZIP_MAGIC = b"\x1f\x8b"
_URL_FIELDS = ("image_url", "audio_url", "video_url")
# The memory that a byte of the body takes, with what it is decoded to. One emoji makes a text four times its size.
_TEXT_WEIGHT, _MEDIA_WEIGHT = 5, 2
_VALUE_BYTES = 128  # more than it takes, since each live list also lengthens the garbage collector's pauses


async def receive(request: web.Request, settings: Settings, too_much_text: type[BridgeError]) -> Body:
    """The body in UTF-8. One above `max_text_bytes` has a `SplitBody` as its only piece."""
    body = await _upload(request, settings)
    if (size := len(body)) > settings.max_text_bytes:
        body = Body([await offload(size, split_media, body.joined(), settings, too_much_text)])
    ticket, kept = request[TICKET], 0
    if ticket.is_one_of_many:  # tools and template arguments live as long as the turn does
        kept = len(body) + _VALUE_BYTES * await offload(2 * len(body), count_values, body.joined(), 0, len(body))
    ticket.weigh(_MEDIA_WEIGHT + (_TEXT_WEIGHT - _MEDIA_WEIGHT) * len(body) // max(size, 1), kept)
    return body


async def _upload(request: web.Request, settings: Settings) -> Body:
    ticket, pacer = request[TICKET], request.app[ADMISSION].pacer
    limit = min(settings.max_body_bytes, settings.max_bytes_in_flight)
    inflater = _inflater(request)
    body, num_sent, pause_at = Received(request.content_length), 0, _STEP

    def check(size: int) -> None:
        if size > limit:
            raise TooLarge(f"A request's body may have {limit:d} bytes (max_body_bytes).")

    check(request.content_length or 0)
    try:
        async with asyncio.timeout(settings.body_timeout) as timeout:
            ticket.begin_upload(timeout)
            if not inflater:  # its bytes are taken as they come, so the socket need not be paused after each read
                request.content.set_read_chunk_size(_STEP)
            while not request.content.at_eof():
                sent, _ = await request.content.readchunk()  # unlike `readany`, it does not join and copy
                check(num_sent := num_sent + len(sent))
                for piece in inflater.pieces(sent) if inflater else (sent,):
                    check(size := body.size + len(piece))
                    ticket.grow_to(size)
                    body.add(piece if body.size >= len(_BOM) else (body.take() + piece).removeprefix(_BOM))
                    # Taking bytes costs a tenth of inflating them, and a tiny chunk takes time too.
                    pause_at -= max(len(piece) // (1 if inflater else 10), _INPUT_STEP)
                    if pause_at < 0:
                        pause_at = _STEP
                        await pacer.wait()
        if inflater and num_sent:
            inflater.finish()
        return _as_utf8(Body(body.take_pieces()))
    except TimeoutError:
        late = InvalidRequest(f"The body did not arrive in {settings.body_timeout:g} s (body_timeout).")
        raise ticket.dropped_for or late from None
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise InvalidRequest("The body does not fit its Content-Length or its chunks' lengths.") from error
    finally:
        ticket.end_upload()
        body.take()  # an error's traceback would keep it


def _as_utf8(body: Body) -> Body:
    """JSON starts with an ASCII character, so its first bytes tell the usual mistakes apart."""
    start = body.span(0, 4)
    if start.startswith(_GZIP_MAGIC):
        raise InvalidRequest("The body is gzip, so it needs Content-Encoding: gzip.", "Content-Encoding")
    if start.startswith((b"\xff\xfe", b"\xfe\xff")) or (0 in start[:2] and any(start)):
        raise InvalidRequest("The body looks like UTF-16 or UTF-32. JSON must be sent as UTF-8.")
    return body


def _inflater(request: web.Request) -> "_Inflater | None":
    name = ",".join(request.headers.getall("Content-Encoding", ())).strip().lower()
    if name in ("", "identity"):
        return None
    if name not in ("gzip", "x-gzip", "deflate"):
        raise InvalidRequest(
            f"A body with Content-Encoding {name[:100]!a} cannot be read. Use gzip, deflate or none.",
            "Content-Encoding",
        )
    return _Inflater(name.removeprefix("x-"))


class _Inflater:
    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._stream: zlib._Decompress | None = None

    def pieces(self, sent: bytes) -> Iterator[bytes]:
        """Each is a small amount of work, whatever was sent. Some are empty."""
        for at in range(0, len(sent), _INPUT_STEP):
            left, is_full = sent[at : at + _INPUT_STEP], False
            while left or is_full:
                if self._stream is None or self._stream.eof:  # gzip files can be joined end to end
                    self._stream = zlib.decompressobj(self._window_bits(left[0]))
                try:
                    piece = self._stream.decompress(left, _STEP)
                except zlib.error as error:
                    raise self._unreadable(str(error).rpartition(": ")[2]) from None
                left = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
                is_full = len(piece) == _STEP and not self._stream.eof
                yield piece

    def finish(self) -> None:
        if not (self._stream and self._stream.eof):
            raise self._unreadable("it breaks off before its end")

    def _window_bits(self, first: int) -> int:
        """Some clients send deflate without zlib's header, which starts with the method, 8."""
        if self._encoding == "gzip":
            return 16 + zlib.MAX_WBITS
        return zlib.MAX_WBITS if first & 0xF == 8 else -zlib.MAX_WBITS

    def _unreadable(self, cause: str) -> InvalidRequest:
        return InvalidRequest(f"The body is not valid {self._encoding}: {cause}.", "Content-Encoding")


def split_media(json: bytes, settings: Settings, too_much_text: type[BridgeError]) -> SplitBody:
    """Takes out every long string to see where each stands, and puts back those that are not media."""
    view, limit, mark = memoryview(json), settings.max_text_bytes, secrets.token_hex(8)
    spans = {f"{mark}{number}": span for number, span in enumerate(long_strings(json))}

    def replaced(names: dict[str, str]) -> bytes:
        parts, at = list[bytes | memoryview](), 0
        for key, (start, end) in spans.items():
            if key in names:
                parts += view[at:start], names[key].encode()
                at = end
        if sum(map(len, parts)) + len(json) - at > limit:
            raise too_much_text(f"A request's body may have {limit:d} bytes beside its media (max_text_bytes).")
        return b"".join((*parts, view[at:]))

    outline = decode_json(replaced({key: key for key in spans}), object, settings)
    history = [outline.get("messages"), outline.get("input")] if isinstance(outline, dict) else None
    found = {key: view[slice(*spans[key])] for key in _media_in(history) if key in spans}
    names = {key: f"media:{xxh3_128_hexdigest(data)}" for key, data in found.items()}
    body = SplitBody(replaced(names))
    body.media = {names[key]: data for key, data in found.items()}
    return body


def _media_in(part: Any) -> Iterator[str]:
    """The strings that stand where some dialect has a file. No dialect may read one of these places as text."""
    if isinstance(part, list):
        for each in part:
            yield from _media_in(each)
    elif isinstance(part, dict):
        source = part.get("source")
        places = [*((part.get(field), "url") for field in _URL_FIELDS), (part.get("input_audio"), "data")]
        places += [(source, "data"), (source, "url")] if part.get("type") == "image" else []
        values = (value.get(key) if isinstance(value, dict) else value for value, key in places)
        yield from (value for value in values if isinstance(value, str))
        for inner in (part.get("content"), part.get("output"), isinstance(source, dict) and source.get("content")):
            yield from _media_in(inner)
