"""The export route. It makes and sends one sample at a time, so memory does not grow with their number."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

import pybase64
from aiohttp import web

from turnbridge.api.errors import report
from turnbridge.api.query import read_query
from turnbridge.api.routes import BRIDGE, Doc, Route
from turnbridge.bridge.export import Exporter
from turnbridge.errors import BridgeError, TurnNotFound
from turnbridge.wire.arrays import to_json, to_msgpack
from turnbridge.wire.rollouts import SamplesQuery
from turnbridge.wire.tokens import Export

_BATCH = 2**20

Pieces = Iterator[bytes | memoryview]


def _as_json(exporter: Exporter, *, table: bool) -> Pieces:
    yield b'{"samples":['
    for index, (sample, routing) in enumerate(exporter.samples()):
        head, rest = sample.json_around_routing()
        yield from (b"," * bool(index), head)
        yield from _base64(routing)
        yield rest
    yield b'],"media":{' if table else b"]"
    for index, media_hash in enumerate(exporter.media_hashes if table else ()):
        yield from (b"," * bool(index), to_json(media_hash), b":", to_json(exporter.url(media_hash)))
    yield b"}}" if table else b"}"


def _base64(pieces: Pieces) -> Pieces:
    """Base64 joins only at multiples of three bytes."""
    left = b""
    for piece in pieces:
        data = memoryview(left + piece if left else piece)
        cut = len(data) - len(data) % 3
        left = bytes(data[cut:])
        yield pybase64.b64encode(data[:cut])
    yield pybase64.b64encode(left)


def _as_msgpack(exporter: Exporter, *, table: bool) -> Pieces:
    # The headers of MessagePack's fixmap, array 32 and map 32, whose items follow one by one.
    yield bytes([0x81 + table]) + to_msgpack("samples") + b"\xdd" + exporter.num_samples.to_bytes(4)
    for sample, routing in exporter.samples():
        head, rest = sample.msgpack_around_routing()
        yield head
        yield from routing
        yield rest
    if table:
        yield to_msgpack("media") + b"\xdf" + len(exporter.media_hashes).to_bytes(4)
        for media_hash in exporter.media_hashes:
            yield from (to_msgpack(media_hash), to_msgpack(exporter.url(media_hash)))


def _batches(pieces: Pieces) -> Iterator[bytes]:
    """Large enough to be worth a trip to a thread, and small enough to write without holding up the loop."""
    batch: list[memoryview] = []
    size = 0
    for piece in pieces:
        for at in range(0, len(piece), _BATCH):
            batch.append(memoryview(piece)[at : at + _BATCH])
            size += len(batch[-1])
            if size >= _BATCH:
                yield b"".join(batch)
                batch, size = [], 0
    yield b"".join(batch)


async def samples(request: web.Request) -> web.StreamResponse:
    bridge, query = request.app[BRIDGE], read_query(request, SamplesQuery)
    is_msgpack = "msgpack" in request.headers.get("Accept", "").lower()
    response = web.StreamResponse(headers={"Content-Type": f"application/{'msgpack' if is_msgpack else 'json'}"})
    with bridge.rollouts.use(request.match_info["id"]) as rollout, suppress(ConnectionError):
        exporter = Exporter(rollout, query, bridge.store, bridge.renderer.mm_token_type_id_map)
        batches = _batches((_as_msgpack if is_msgpack else _as_json)(exporter, table=query.media == "table"))
        try:
            while request.method != "HEAD" and (batch := await asyncio.to_thread(next, batches, b"")):
                await response.prepare(request)
                await response.write(batch)
        except BridgeError as error:
            if not response.prepared:
                raise
            report(request, error)
            if request.transport:
                request.transport.abort()  # the status has gone out, and a broken body is how HTTP takes it back
    return response


_DOC = Doc("Export a sample for each branch", Export, query=SamplesQuery, msgpack=True, errors=(TurnNotFound,))
ROUTES = (Route("GET", "/rollouts/{id}/samples", samples, doc=_DOC),)
